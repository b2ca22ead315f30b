//! Validates `spec.snapshot`, and translates it to and from the archive Job. No I/O.

use kube::ResourceExt;

use crate::{
    api::{
        ByteSize, RestoreRequest, SelectedSnapshot, StateRestore, StateStoreProfile,
        condition::to_stored_time,
    },
    engine::SnapshotStrategy,
    protocol::SnapshotReport,
    store::Location,
};

/// A `RestoreRequest` whose locations are valid for its profile.
pub struct ValidatedRequest<'a> {
    request: &'a RestoreRequest,
    pub archive: Location,
    /// The new checkpoint location that the snapshot is copied to. `None` if the job starts from the archive.
    destination: Option<Location>,
}

impl<'a> ValidatedRequest<'a> {
    /// Returns the message for the status if `request` is invalid.
    pub fn new(
        restore: &StateRestore,
        request: &'a RestoreRequest,
        profile: &StateStoreProfile,
    ) -> Result<Self, String> {
        let namespace = restore.namespace().unwrap_or_default();
        let default_archive =
            profile.spec.snapshots.as_ref().map(|spec| spec.get_archive_uri(&namespace, &restore.spec.job));
        let archive = request
            .archive
            .clone()
            .or(default_archive)
            .ok_or("spec.snapshot.archive is required, because the profile has no snapshots.location")?;
        Ok(Self {
            request,
            archive: parse_location(&archive)?,
            destination: validate_destination(request, profile)?,
        })
    }

    /// Returns the arguments of `statestore archive`.
    pub fn build_job_arguments(&self) -> Vec<String> {
        let Self { request, archive, destination } = self;
        let options = [
            request.name.as_ref().map(|name| format!("--name={name}")),
            request.before.as_ref().map(|time| format!("--before={}", time.0)),
            destination.as_ref().map(|destination| format!("--into={destination}")),
            request.accept_rewind.then(|| "--accept-rewind".to_owned()),
        ];
        let file_sinks = request.file_sinks.iter().map(|sink| format!("--file-sink={sink}"));
        let options = options.into_iter().flatten().chain(file_sinks);
        ["restore".to_owned(), archive.to_string()].into_iter().chain(options).collect()
    }

    /// Returns `status.snapshot` for the snapshot that the archive Job selected and verified.
    pub fn build_selected_snapshot(&self, report: &SnapshotReport) -> SelectedSnapshot {
        let directories = report.list_restored_directories(&self.archive, self.destination.as_ref());
        SelectedSnapshot {
            id: report.id.clone(),
            taken_at: to_stored_time(report.created_at),
            size: ByteSize(report.total_bytes).format_rounded(),
            nodes: if report.has_rocksdb_files {
                self.request.nodes.unwrap_or(report.node_count.into())
            } else {
                0
            },
            manifest_change: report.format_restore_instructions(&directories, &self.request.file_sinks),
            directories: directories.iter().map(Location::to_string).collect(),
        }
    }
}

fn parse_location(uri: &str) -> Result<Location, String> {
    uri.parse::<Location>().map_err(|error| error.to_string())
}

fn validate_destination(
    request: &RestoreRequest,
    profile: &StateStoreProfile,
) -> Result<Option<Location>, String> {
    let checkpoint_root = parse_location(&profile.spec.checkpoints.location)?;
    let destination = request.checkpoint_location.as_deref().map(parse_location).transpose()?;
    let engine = profile.spec.engine;
    let cause = match (destination, engine.implementation().snapshot_strategy()) {
        (None, SnapshotStrategy::Savepoint(_)) => return Ok(None),
        (None, SnapshotStrategy::CheckpointCopy(_)) => format!("is required for {engine}"),
        (Some(_), SnapshotStrategy::Savepoint(_)) => {
            format!("is for Spark; {engine} starts from the snapshot itself")
        }
        (Some(destination), _) if !checkpoint_root.contains(&destination) => {
            format!("must be below the profile's checkpoints.location, {checkpoint_root}")
        }
        (Some(destination), _) if overlaps_running_job(&destination, profile) => {
            "overlaps the checkpoint location of a running query; use a new location".to_owned()
        }
        (destination, _) => return Ok(destination),
    };
    Err(format!("spec.snapshot.checkpointLocation {cause}"))
}

fn overlaps_running_job(destination: &Location, profile: &StateStoreProfile) -> bool {
    let jobs = profile.status.iter().flat_map(|status| &status.jobs);
    let mut directories =
        jobs.flat_map(|job| &job.checkpoint_directories).filter_map(|uri| parse_location(uri).ok());
    directories.any(|directory| directory.contains(destination) || destination.contains(&directory))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn file_sinks_are_passed_to_the_job_and_printed_in_the_instructions() {
        let sinks = json!([{"query": "b", "path": "s3a://output/day=2"}]);
        let request = serde_json::from_value(json!({"acceptRewind": true, "fileSinks": sinks})).unwrap();
        let [archive, destination] =
            ["s3://backups/orders", "s3a://state/new"].map(|uri| uri.parse().unwrap());
        let request = ValidatedRequest { request: &request, archive, destination: Some(destination) };
        assert_eq!(request.build_job_arguments().last().unwrap(), "--file-sink=b=s3a://output/day=2");

        let report = serde_json::from_value(json!({
            "id": "a", "name": "a", "engine": "Spark", "takenAt": "2027-01-05T12:00:00Z", "nodes": 1,
            "hasRocksdbFiles": true, "parts": [["a", 3], ["b", 7]], "files": 1, "bytes": 1, "copiedBytes": 0,
        }));
        let instructions = request.build_selected_snapshot(&report.unwrap()).manifest_change;
        let lines: Vec<_> = instructions.lines().collect();
        assert!(
            lines[1].contains("s3a://state/new/b") && lines[2].contains("s3a://output/day=2"),
            "{instructions}"
        );
    }
}
