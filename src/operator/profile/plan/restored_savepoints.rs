//! Tracks the savepoints that a Flink job was restored from, whose SSTs its checkpoints may share.

use crate::{
    engine::{Engine, JobView},
    store::Location,
};

/// Allows one savepoint for each followed job of a session cluster.
const MAX_SAVEPOINTS: usize = 32;
pub const MAX_URI_LENGTH: usize = 2048;

/// Returns the next value of `JobStatus::restored_savepoints`, given the `stored` one.
pub fn track_savepoints(engine: &dyn Engine, view: &JobView, stored: &[String]) -> Vec<String> {
    // A change restarts the followers, which must not happen during the restore before the first checkpoint.
    if view.checkpoint_directories.is_empty() {
        return stored.to_vec();
    }
    let uris = view.restored_checkpoints.iter().map(|(uri, _)| uri).chain(&view.configured_restore_path);
    let (checkpoints, mut savepoints): (Vec<_>, Vec<_>) = uris
        .filter_map(|uri| parse_directory(engine, uri))
        .partition(|uri| engine.is_checkpoint_directory(uri));
    // After a failover, Flink reports the checkpoint that it restored and no longer the savepoint.
    if !checkpoints.is_empty() {
        savepoints.extend_from_slice(stored);
    }
    let mut unique = Vec::new();
    for savepoint in savepoints {
        if unique.len() < MAX_SAVEPOINTS && !unique.contains(&savepoint) {
            unique.push(savepoint);
        }
    }
    unique.sort();
    unique
}

/// Returns None for a URI that no follower can read, which includes one with credentials.
fn parse_directory(engine: &dyn Engine, uri: &str) -> Option<String> {
    let location: Location =
        uri.parse().ok().filter(|_| uri.len() <= MAX_URI_LENGTH && !uri.contains('?'))?;
    let is_metadata = engine.is_metadata_file(&location);
    Some(if is_metadata { location.parent() } else { location }.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::build_timestamp;

    const SAVEPOINT: &str = "s3://backups/shop/web/snapshots/a/savepoint-1f";

    fn track_savepoints(view: &JobView, stored: &[String]) -> Vec<String> {
        super::track_savepoints(crate::api::EngineKind::Flink.implementation(), view, stored)
    }

    fn build_view(restored: &[&str]) -> JobView {
        JobView {
            checkpoint_directories: vec!["s3://state/orders/1f".into()],
            restored_checkpoints: restored.iter().map(|uri| (uri.to_string(), build_timestamp(0))).collect(),
            ..JobView::default()
        }
    }

    #[test]
    fn savepoint_is_remembered_through_failovers_and_jobmanager_restarts() {
        let stored = track_savepoints(&build_view(&[SAVEPOINT]), &[]);
        assert_eq!(stored, [SAVEPOINT]);
        assert_eq!(track_savepoints(&JobView::default(), &stored), stored);
        assert_eq!(track_savepoints(&build_view(&["s3://state/orders/1f/chk-9"]), &stored), stored);
    }

    #[test]
    fn savepoint_is_dropped_when_the_job_starts_from_another_or_from_nothing() {
        let stored = [SAVEPOINT.to_owned()];
        assert_eq!(track_savepoints(&build_view(&["s3://b/other"]), &stored), ["s3://b/other"]);
        assert_eq!(track_savepoints(&build_view(&[]), &stored), [""; 0]);
    }

    #[test]
    fn configured_path_is_normalized_and_credentials_are_never_stored() {
        let view = JobView {
            configured_restore_path: Some(format!("{SAVEPOINT}/_metadata")),
            ..build_view(&[SAVEPOINT, "s3://key:hunter2@b/savepoint"])
        };
        assert_eq!(track_savepoints(&view, &[]), [SAVEPOINT]);
    }
}
