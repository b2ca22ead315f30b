//! Where a restore puts a snapshot's parts, and how a job starts from them.

use super::snapshot::RestoredPart;
use crate::{
    api::{FileSink, names::SNAPSHOTS_DIRECTORY},
    protocol::SnapshotReport,
    store::Location,
};

impl SnapshotReport {
    /// Returns, for each part, the directory from which a job starts. Without a `target` to copy the parts to,
    /// that is the part's directory in `archive`.
    pub fn list_restored_directories(&self, archive: &Location, target: Option<&Location>) -> Vec<Location> {
        let get_directory = |(name, _): &(String, i64)| match target {
            Some(target) if self.parts.len() == 1 => target.clone(),
            Some(target) => target.child(name),
            None => archive.child(SNAPSHOTS_DIRECTORY).child(&self.id).child(name),
        };
        self.parts.iter().map(get_directory).collect()
    }

    /// Returns what the user must write in the job's manifest to start from the restored `directories`.
    pub fn format_restore_instructions(&self, directories: &[Location], file_sinks: &[FileSink]) -> String {
        let parts: Vec<_> = (directories.iter().zip(&self.parts))
            .map(|(directory, (name, id))| RestoredPart { name, checkpoint_id: *id, directory })
            .collect();
        self.engine.implementation().format_restore_instructions(&parts, file_sinks)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn flink_instructions_advise_on_transactional_sinks_and_set_only_the_savepoint() {
        let report: SnapshotReport = serde_json::from_value(json!({
            "id": "a", "name": "a", "engine": "Flink", "takenAt": "2027-01-05T12:00:00Z", "nodes": 1,
            "hasRocksdbFiles": true, "parts": [["savepoint", 3]], "files": 1, "bytes": 1, "copiedBytes": 0,
        }))
        .unwrap();
        let text = report.format_restore_instructions(&["s3://backups/savepoint".parse().unwrap()], &[]);
        assert!(text.contains("transactional sink") && text.contains("new uid"), "{text}");
        assert_eq!(text.lines().filter(|line| !line.starts_with('#')).count(), 2, "{text}");
    }
}
