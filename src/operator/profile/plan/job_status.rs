//! Derives a job's status from its pods, its coordinator's view and its stored status.

use std::{collections::BTreeSet, sync::Arc};

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    job_input::JobInput,
    restored_savepoints::{MAX_URI_LENGTH, track_savepoints},
};
use crate::{
    api::{
        JobStatus,
        condition::to_stored_time,
        names::{JOB_LABEL, PROFILE_LABEL, SNAPSHOTS_DIRECTORY},
        truncate_message,
    },
    engine::JobView,
    kubernetes::pod::PodExt,
    operator::profile::observation::get_age,
    store::{Location, strip_credentials},
};

/// How long a job without live pods keeps its status, and so its followers.
const ABSENT_JOB_TTL: SignedDuration = SignedDuration::from_mins(2);
/// The time that a coordinator gets to start before its absence is reported as an error.
const COORDINATOR_STARTUP_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);
const MAX_SNAPSHOT_ID_LENGTH: usize = 99;

/// Returns the job's checkpoint directories, properties and errors. Returns `None` if the job has had no live pod
/// for `ABSENT_JOB_TTL` and has no requested restore.
pub fn build_job_status(job: &JobInput) -> Option<JobStatus> {
    let workers = job.pods.iter_live_workers().count() as i32;
    let is_absent = workers == 0 && job.pods.find_coordinator().is_none();
    let absent_since = is_absent.then(|| {
        job.previous_status.and_then(|status| status.absent_since.clone()).unwrap_or(to_stored_time(job.now))
    });
    let is_tracked = absent_since.as_ref().is_none_or(|since| {
        job.previous_status.is_some() && job.now.duration_since(since.0) <= ABSENT_JOB_TTL
    });
    let mut status = JobStatus { name: job.name.to_owned(), workers, absent_since, ..JobStatus::default() };
    if !is_tracked {
        return job.find_requested_snapshot().map(|_| status);
    }
    if let Some(previous) = job.previous_status {
        copy_last_known_values(previous, &mut status);
    }
    if let Some(view) = job.get_view() {
        merge_view(job, view, &mut status);
    }
    status.errors.extend(find_coordinator_error(job));
    select_checkpoint_directories(job, &mut status);
    status.errors.extend(find_duplicate_name_error(job));
    status.errors.dedup();
    Some(status)
}

/// Copies the fields that stay valid while the coordinator does not report them.
fn copy_last_known_values(previous: &JobStatus, status: &mut JobStatus) {
    status.state_on_heap = previous.state_on_heap;
    status.full_checkpoints = previous.full_checkpoints;
    status.outlives_coordinator = previous.outlives_coordinator;
    status.replica_count = previous.replica_count;
    status.takeover.clone_from(&previous.takeover);
    status.uncovered_nodes.clone_from(&previous.uncovered_nodes);
    status.started_from.clone_from(&previous.started_from);
    status.restored_savepoints.clone_from(&previous.restored_savepoints);
}

fn merge_view(job: &JobInput, view: &JobView, status: &mut JobStatus) {
    status.errors.extend(view.errors.iter().cloned());
    status.state_on_heap = view.is_state_on_heap.unwrap_or(status.state_on_heap);
    status.full_checkpoints = view.has_full_checkpoints.unwrap_or(status.full_checkpoints);
    status.outlives_coordinator = view.survives_coordinator_loss.or(status.outlives_coordinator);
    status.restored_savepoints =
        track_savepoints(job.profile.spec.engine.implementation(), view, &status.restored_savepoints);

    let uris = view.restored_checkpoints.iter().map(|(uri, _)| uri).chain(&view.configured_restore_path);
    let snapshot_ids: BTreeSet<_> =
        uris.chain(&status.restored_savepoints).filter_map(|uri| parse_snapshot_id(uri)).collect();
    // A JobManager that is starting reports no job, which must not clear `started_from`.
    if !snapshot_ids.is_empty() || view.idle_workers.is_some() {
        status.started_from = snapshot_ids.into_iter().map(str::to_owned).collect();
    }
}

fn parse_snapshot_id(uri: &str) -> Option<&str> {
    let (_, relative_path) = uri.rsplit_once(&format!("/{SNAPSHOTS_DIRECTORY}/"))?;
    relative_path.split('/').next().filter(|id| id.len() <= MAX_SNAPSHOT_ID_LENGTH)
}

/// Returns an error if the coordinator is unreachable or missing after `COORDINATOR_STARTUP_TIMEOUT`.
fn find_coordinator_error(job: &JobInput) -> Option<String> {
    let capabilities = job.profile.spec.engine.implementation().capabilities();
    let is_past_startup = |pod: &Arc<Pod>| get_age(&**pod, job.now) > COORDINATOR_STARTUP_TIMEOUT;
    match job.observed.views.get(job.name) {
        Some(Err(error)) if job.pods.find_coordinator().is_some_and(is_past_startup) => {
            Some(truncate_message(&format!("{}: {error}", capabilities.unreachable_coordinator_hint)))
        }
        None if job.pods.iter_live_workers().any(is_past_startup) => Some(format!(
            "the job has no {} with the label `{PROFILE_LABEL}: {}`",
            capabilities.coordinator_name,
            job.profile.name_any()
        )),
        _ => None,
    }
}

/// Sets `status.checkpoint_directories` to those below `checkpoints.location`, and adds an error for any other.
fn select_checkpoint_directories(job: &JobInput, status: &mut JobStatus) {
    let mut directories = job.get_view().map(|view| view.checkpoint_directories.clone()).unwrap_or_default();
    // A restarting coordinator reports no checkpoint for a while, and that is when the cache is needed.
    if directories.is_empty() && !status.state_on_heap {
        directories =
            job.previous_status.map(|previous| previous.checkpoint_directories.clone()).unwrap_or_default();
    }
    let location = &job.profile.spec.checkpoints.location;
    let is_allowed = |directory: &String| match (location.parse::<Location>(), directory.parse()) {
        (Ok(allowed), Ok(parsed)) => allowed.contains(&parsed) && directory.len() <= MAX_URI_LENGTH,
        _ => false,
    };
    let rejected: Vec<_>;
    (status.checkpoint_directories, rejected) = directories.into_iter().partition(is_allowed);
    if let Some(directory) = rejected.first() {
        let directory = strip_credentials(directory);
        status.errors.push(truncate_message(&format!(
            "the job's checkpoints are not below checkpoints.location ({location}) but in {directory}"
        )));
    }
}

/// If a job can have only one coordinator, a second one belongs to another job.
fn find_duplicate_name_error(job: &JobInput) -> Option<String> {
    let capabilities = job.profile.spec.engine.implementation().capabilities();
    let coordinator_count = job.pods.coordinators.iter().filter(|pod| pod.is_live()).count();
    (!capabilities.has_standby_coordinators && coordinator_count > 1).then(|| {
        format!(
            "more than one {} has this name, and only one is polled; name each with the label {JOB_LABEL}",
            capabilities.coordinator_name
        )
    })
}
