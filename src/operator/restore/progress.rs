//! Computes the next status of a requested restore, and decides when its archive Job runs. No I/O.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    file_counts::{count_files, format_completion_message},
    observation::RestoreObservation,
    request::ValidatedRequest,
    status::PhaseUpdate,
};
use crate::{
    api::{
        FileCounts, RestorePhase, RestoreReason, RestoreRequest, RestoreStatus, SelectedSnapshot,
        StateRestore, StateStoreProfile, condition::to_stored_time,
    },
    engine::SnapshotStrategy,
    jobs::archive_job::JobOutcome,
    kubernetes::pod::PodExt,
    protocol::{FollowerStatus, SnapshotReport, compute_percent, hash_directories},
    store::Location,
};

/// Limits how long a prefetched snapshot occupies the disks of the nodes.
const RESTORE_TIMEOUT: SignedDuration = SignedDuration::from_hours(24);

pub struct RestorePlan {
    pub status: RestoreStatus,
    /// The arguments of the archive Job to create.
    pub archive_job_arguments: Option<Vec<String>>,
}

/// Returns whether the archive Job must be deleted. A Job whose report is lost is deleted so that it runs again.
pub fn is_archive_job_obsolete(restore: &StateRestore, outcome: Option<&JobOutcome<SnapshotReport>>) -> bool {
    restore.phase().is_final()
        || restore.selected_snapshot().is_some()
        || outcome == Some(&JobOutcome::ReportLost)
}

pub fn plan_restore(
    restore: &StateRestore,
    request: &RestoreRequest,
    observation: &RestoreObservation,
    now: Timestamp,
) -> RestorePlan {
    let mut plan =
        RestorePlan { status: restore.status.clone().unwrap_or_default(), archive_job_arguments: None };
    let requested_at = restore.creation_timestamp().map_or(now, |time| time.0);
    let update = match (observation.profile.as_deref(), restore.selected_snapshot()) {
        _ if now.duration_since(requested_at) > RESTORE_TIMEOUT => {
            let message = "the job has not started from the snapshot within 24 hours";
            PhaseUpdate::new(RestorePhase::Failed, RestoreReason::TimedOut, message)
        }
        // This is not a failure, because a profile and a restore are often applied together.
        (None, snapshot) => {
            let phase = if snapshot.is_some() { RestorePhase::Warming } else { RestorePhase::Verifying };
            let message = format!("the profile {} does not exist", restore.spec.profile);
            PhaseUpdate::new(phase, RestoreReason::ProfileNotFound, message)
        }
        (Some(profile), None) => match ValidatedRequest::new(restore, request, profile) {
            Ok(request) => plan_verification(&request, observation, &mut plan),
            Err(message) => PhaseUpdate::new(RestorePhase::Failed, RestoreReason::Invalid, message),
        },
        (Some(profile), Some(snapshot)) if has_job_started(profile, snapshot, observation, requested_at) => {
            plan.status.files = count_restored_files(restore, observation, requested_at);
            plan.status.timeline.restored = Some(to_stored_time(now));
            let message = format_completion_message(plan.status.files.as_ref());
            PhaseUpdate::new(RestorePhase::Completed, RestoreReason::Restored, message)
        }
        (Some(profile), Some(snapshot)) => {
            match find_pending_prefetch(restore, profile, snapshot, observation) {
                // Starting the job restarts the followers, which must not return the restore to `Warming`.
                Some((reason, message)) if restore.phase() != RestorePhase::Ready => {
                    PhaseUpdate::new(RestorePhase::Warming, reason, message)
                }
                _ => {
                    let message = format!("start the job from {}; see status.snapshot.change", snapshot.id);
                    PhaseUpdate::new(RestorePhase::Ready, RestoreReason::AwaitingJob, message)
                }
            }
        }
    };
    RestorePlan { status: update.into_status(restore, plan.status, now), ..plan }
}

/// Returns the update for an archive Job that could not be created, or whose last attempt failed with `cause`.
pub fn describe_job_error(cause: &str) -> PhaseUpdate {
    PhaseUpdate::new(RestorePhase::Verifying, RestoreReason::StoreFailing, cause)
}

/// Adds the archive Job to `plan`, or the snapshot that the Job has verified.
fn plan_verification(
    request: &ValidatedRequest,
    observation: &RestoreObservation,
    plan: &mut RestorePlan,
) -> PhaseUpdate {
    match &observation.outcome {
        Some(JobOutcome::Succeeded(report)) => {
            plan.status.snapshot = Some(request.build_selected_snapshot(report));
            let message = format!("every object of {} exists", report.id);
            PhaseUpdate::new(RestorePhase::Warming, RestoreReason::Verified, message)
        }
        Some(JobOutcome::Failed(cause)) => {
            PhaseUpdate::new(RestorePhase::Failed, RestoreReason::NotRestorable, cause)
        }
        Some(JobOutcome::Running(Some(cause))) => describe_job_error(cause),
        None if let Some(name) = &observation.blocking_restore => {
            let message = format!(
                "waiting for {name}, an earlier restore of the same job; delete it if it is not needed"
            );
            PhaseUpdate::new(RestorePhase::Verifying, RestoreReason::Queued, message)
        }
        outcome @ (None | Some(JobOutcome::Running(None) | JobOutcome::ReportLost)) => {
            plan.archive_job_arguments = outcome.is_none().then(|| request.build_job_arguments());
            let message = format!("verifying the snapshot in {}", request.archive);
            PhaseUpdate::new(RestorePhase::Verifying, RestoreReason::Verifying, message)
        }
    }
}

/// Returns whether every task is running, and the job has restored every directory of `snapshot`.
fn has_job_started(
    profile: &StateStoreProfile,
    snapshot: &SelectedSnapshot,
    observation: &RestoreObservation,
    requested_at: Timestamp,
) -> bool {
    let Some(view) = observation.view.as_ref().filter(|view| view.idle_workers.is_some()) else {
        return false;
    };
    let restored_uris: Vec<_> = match profile.spec.engine.implementation().snapshot_strategy() {
        // The checkpoint location is new, so no earlier run has used it.
        SnapshotStrategy::CheckpointCopy(_) => view.query_directories.iter().collect(),
        // An earlier run may have started from the same savepoint.
        SnapshotStrategy::Savepoint(_) => {
            let restores = view.restored_checkpoints.iter();
            restores.filter(|(_, restored_at)| *restored_at >= requested_at).map(|(uri, _)| uri).collect()
        }
    };
    let is_restored =
        |directory: Location| restored_uris.iter().any(|uri| directory.get_relative_path(uri).is_some());
    snapshot.directories.iter().all(|directory| directory.parse().is_ok_and(is_restored))
}

fn count_restored_files(
    restore: &StateRestore,
    observation: &RestoreObservation,
    requested_at: Timestamp,
) -> Option<FileCounts> {
    let find_hook =
        |pod: &Pod| observation.find_job_report(restore, pod.node_name()?)?.hooks.get(&pod.uid()?);
    let periods = observation.workers.iter().filter_map(|pod| find_hook(pod)).flat_map(|hook| &hook.periods);
    let periods: Vec<_> =
        periods.filter(|period| period.last_file_at_ms >= requested_at.as_millisecond()).collect();
    count_files(&periods)
}

/// Returns the reason and message for the first node that has not cached `snapshot` yet.
fn find_pending_prefetch(
    restore: &StateRestore,
    profile: &StateStoreProfile,
    snapshot: &SelectedSnapshot,
    observation: &RestoreObservation,
) -> Option<(RestoreReason, String)> {
    let nodes = profile.find_job(&restore.spec.job).map_or(&[][..], |job| &job.restore_nodes);
    if nodes.is_empty() {
        // If any node is eligible, the profile reconciler selects the nodes within seconds.
        let has_usable_node = profile.status.iter().flat_map(|status| &status.nodes).any(|node| node.usable);
        let message = "no node has been selected for prefetching yet; the job can start without the cache";
        return (snapshot.nodes > 0 && has_usable_node).then(|| (RestoreReason::NoNode, message.to_owned()));
    }
    let expected_hash = Some(hash_directories(&snapshot.directories.iter().cloned().collect()));
    let is_current = |follower: &FollowerStatus| follower.restore_locations_hash == expected_hash;
    nodes.iter().find_map(|node| {
        match observation.find_job_report(restore, node).and_then(|report| report.follower.as_ref()) {
            Some(follower) if is_current(follower) && follower.is_ready() => None,
            Some(FollowerStatus { error: Some(error), .. }) => {
                Some((RestoreReason::PrefetchFailing, format!("on {node}: {error}")))
            }
            follower => {
                let follower = follower.filter(|follower| is_current(follower));
                let percent = follower
                    .map_or(0, |follower| compute_percent(follower.cached_bytes, follower.total_bytes));
                Some((RestoreReason::Prefetching, format!("{node} is {percent}% warm")))
            }
        }
    })
}

#[cfg(test)]
mod tests;
