//! Plans the request that advances a snapshot. No I/O.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use kube::ResourceExt;

use super::observation::SnapshotObservation;
use crate::{
    api::{SnapshotPhase, SnapshotStatus, StateSnapshot, StateStoreProfile, names::SNAPSHOTS_DIRECTORY},
    engine::{SavepointRequest, SnapshotStrategy, job_pods::JobPods},
    jobs::archive_job::JobOutcome,
    kubernetes::pod::PodExt,
    protocol::SnapshotReport,
};

/// Both requests are idempotent, so a reconcile that fails before its status write can be repeated.
#[derive(Debug, PartialEq)]
pub enum SnapshotRequest {
    /// Queries the coordinator for the snapshot's sources. For Flink, this triggers savepoints in `directory`.
    PollSources { directory: String },
    /// Creates the Job that completes the snapshot from its sources and verifies it.
    CreateArchiveJob { arguments: Vec<String> },
}

/// Returns whether the archive Job must be deleted. A Job whose report is lost is deleted so that it runs again.
pub fn is_archive_job_obsolete(
    snapshot: &StateSnapshot,
    outcome: Option<&JobOutcome<SnapshotReport>>,
) -> bool {
    !snapshot.is_active() || outcome == Some(&JobOutcome::ReportLost)
}

pub fn plan_request(
    snapshot: &StateSnapshot,
    observation: &SnapshotObservation,
    now: Timestamp,
) -> Option<SnapshotRequest> {
    let (profile, status) = observation.profile.as_ref().zip(snapshot.status.as_ref())?;
    if !status.sources.is_empty() {
        return observation.outcome.is_none().then(|| SnapshotRequest::CreateArchiveJob {
            arguments: build_job_arguments(snapshot, status, profile, &observation.pods),
        });
    }
    // The status records the archive before anything is written there, so that a failed snapshot can be deleted.
    let directory = format!("{}/{SNAPSHOTS_DIRECTORY}/{}", status.archive.as_ref()?, snapshot.id());
    let is_due = status.retry_at.as_ref().is_none_or(|retry_at| retry_at.0 <= now);
    is_due.then_some(SnapshotRequest::PollSources { directory })
}

pub fn build_savepoint_request<'a>(
    snapshot: &StateSnapshot,
    profile: &StateStoreProfile,
    siblings: &[Arc<StateSnapshot>],
    directory: &'a str,
) -> SavepointRequest<'a> {
    let status = snapshot.status.clone().unwrap_or_default();
    let format = snapshot.spec.format.or(profile.spec.snapshots.as_ref().and_then(|spec| spec.format));
    SavepointRequest {
        // Flink caches a failure, so each attempt needs a new id.
        attempt_id: format!("{:?} {}", snapshot.uid(), status.failures),
        directory,
        format: format.unwrap_or_default(),
        interrupted_since: status.interrupted.then(|| snapshot.created_at()),
        allows_unverified_access: allows_unverified_access(snapshot, siblings),
    }
}

/// Workers that cannot be probed get a scheduled savepoint only after one has succeeded in the same archive.
/// A manual snapshot is how a user provides that proof without replacing the workers.
fn allows_unverified_access(snapshot: &StateSnapshot, siblings: &[Arc<StateSnapshot>]) -> bool {
    let archive = snapshot.status.as_ref().and_then(|status| status.archive.as_deref()).unwrap_or_default();
    snapshot.spec.scheduled_for.is_none()
        || siblings
            .iter()
            .any(|sibling| sibling.phase() == SnapshotPhase::Ready && sibling.is_in_archive(archive))
}

/// Returns the arguments of `statestore archive`.
fn build_job_arguments(
    snapshot: &StateSnapshot,
    status: &SnapshotStatus,
    profile: &StateStoreProfile,
    pods: &JobPods,
) -> Vec<String> {
    let command = match profile.spec.engine.implementation().snapshot_strategy() {
        SnapshotStrategy::Savepoint(_) => "adopt",
        SnapshotStrategy::CheckpointCopy(_) => "copy",
    };
    let nodes: BTreeSet<_> = pods.iter_live_workers().filter_map(|pod| pod.node_name()).collect();
    let mut arguments = vec![
        command.to_owned(),
        format!("--id={}", snapshot.id()),
        format!("--name={}", snapshot.name_any()),
        format!("--nodes={}", nodes.len().max(1)),
        "--with-idle".to_owned(),
    ];
    arguments.extend(status.archive.iter().chain(&status.sources).cloned());
    arguments
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::build_snapshot;

    #[test]
    fn scheduled_snapshot_needs_a_probe_or_an_earlier_success_in_its_archive() {
        let scheduled = build_snapshot("a", 0, json!({"status": {"phase": "Running"}}));
        let build_sibling = |status| [Arc::new(build_snapshot("b", 0, json!({"status": status})))];
        assert!(allows_unverified_access(&scheduled, &build_sibling(json!({}))));
        assert!(!allows_unverified_access(&scheduled, &build_sibling(json!({"phase": "Failed"}))));
        assert!(!allows_unverified_access(
            &scheduled,
            &build_sibling(json!({"archive": "s3://old/shop/web"}))
        ));
        let manual = build_snapshot("manual", 0, json!({"spec": {"scheduledFor": null}}));
        assert!(allows_unverified_access(&manual, &[]));
    }
}
