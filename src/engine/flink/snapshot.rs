//! The names of a savepoint's files, and how a job starts from a savepoint. No I/O.

use serde_json::json;

use super::layout::METADATA_FILE;
use crate::engine::{
    RestoredPart, SavepointLayout,
    notation::{UUID_LENGTH, is_uuid},
};

/// YAML comments. Flink's manual gives this advice for savepoints that did not stop their job.
const SINK_ADVICE: &str = "\
    # If the job kept running after this savepoint, a transactional sink may commit its transactions\n\
    # although the job has since aborted or repeated them. Flink advises dropping such a sink's state:\n\
    # give the sink a new uid, and set this (allowNonRestoredState in a FlinkDeployment's spec.job):\n\
    # execution.state-recovery.ignore-unclaimed-state: true\n\
    # Keep the uid if no checkpoint completed after the savepoint, since its output is then not committed yet.\n";

pub struct FlinkSavepointLayout;

impl SavepointLayout for FlinkSavepointLayout {
    /// The form is `savepoint-<first 6 digits of the job id>-<12 random digits>`, in hexadecimal.
    fn is_savepoint_directory(&self, name: &str) -> bool {
        let is_hex =
            |text: &str, length| text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let suffixes = name.strip_prefix("savepoint-").and_then(|rest| rest.split_once('-'));
        suffixes.is_some_and(|(job_id, random_id)| is_hex(job_id, 6) && is_hex(random_id, 12))
    }

    fn is_savepoint_file(&self, path: &str) -> bool {
        path.split_once('/').is_some_and(|(directory, name)| {
            let has_uuid =
                (0..name.len()).filter_map(|start| name.get(start..start + UUID_LENGTH)).any(is_uuid);
            self.is_savepoint_directory(directory) && (has_uuid || name.contains(METADATA_FILE))
        })
    }
}

pub fn format_restore_instructions(parts: &[RestoredPart]) -> String {
    let format_part = |part: &RestoredPart| {
        let path = json!(part.directory.to_string());
        // NO_CLAIM, because Flink would delete a savepoint that it has claimed.
        format!(
            "# In Flink's configuration, with no high-availability data left from the last run:\n\
             execution.state-recovery.path: {path}\n\
             execution.state-recovery.claim-mode: NO_CLAIM\n\
             # Or in a FlinkDeployment's spec.job, together with a new savepointRedeployNonce:\n\
             # initialSavepointPath: {path}\n"
        )
    };
    parts.iter().map(format_part).collect::<String>() + SINK_ADVICE
}

#[cfg(test)]
mod tests {
    use crate::engine::is_savepoint_file;

    #[test]
    fn only_flink_file_names_are_savepoint_files() {
        let directory = "savepoint-7ec6a5-7f8bfe070061";
        for name in ["_metadata", "._metadata.crc", "0014db1f-3930-4d77-b76e-a316bd150270"] {
            assert!(is_savepoint_file(&format!("{directory}/{name}")), "{name}");
            assert!(!is_savepoint_file(&format!("backup/{name}")), "{name}");
        }
        assert!(!is_savepoint_file(&format!("{directory}/notes.txt")));
    }
}
