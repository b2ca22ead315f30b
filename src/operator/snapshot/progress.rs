//! Computes the next status of a snapshot. No I/O.

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::observation::SnapshotObservation;
use crate::{
    api::{
        ByteSize, ConditionType, SnapshotPhase as Phase, SnapshotReason, SnapshotStatus, StateSnapshot,
        StateStoreProfile,
        condition::{ConditionUpdate, to_stored_time},
        truncate_message,
    },
    engine::{SavepointFailure, SnapshotSources, SnapshotStrategy},
    jobs::archive_job::JobOutcome,
    protocol::SnapshotReport,
    store::{Location, strip_credentials},
};

const MAX_FAILURES: i32 = 5;
const RETRY_DELAY: SignedDuration = SignedDuration::from_secs(15);
/// The deadline of a snapshot whose profile does not exist or has no `snapshots` section.
const DEFAULT_DEADLINE: SignedDuration = SignedDuration::from_mins(5);
const MAX_SOURCE_URI_LENGTH: usize = 2048;
const CHECKING_MESSAGE: &str = "a Job is completing the snapshot and verifying its objects";

/// The next phase, with the reason and message of the `Ready` condition.
type PhaseUpdate = (Phase, SnapshotReason, String);

pub fn compute_next_status(
    snapshot: &StateSnapshot,
    observation: &SnapshotObservation,
    now: Timestamp,
) -> SnapshotStatus {
    let mut status = snapshot.status.clone().unwrap_or_default();
    let age = now.duration_since(snapshot.created_at());
    let update = match &observation.outcome {
        Some(JobOutcome::Succeeded(report)) => Some(record_completion(&mut status, report, age)),
        _ => compute_next_phase(snapshot, &mut status, observation, now),
    };
    if let Some((phase, reason, message)) = update {
        set_phase(&mut status, (phase, reason, truncate_message(&message)), now);
    }

    let spec = observation.profile.as_ref().and_then(|profile| profile.spec.snapshots.as_ref());
    // A savepoint cannot be cancelled, and its result decides whether the schedule is held.
    if matches!(status.phase, Phase::Pending | Phase::Running)
        && observation.sources != Some(Ok(SnapshotSources::InProgress))
        && age > spec.map_or(DEFAULT_DEADLINE, |spec| spec.deadline())
    {
        let last_message = status.conditions.first().map_or("", |condition| &condition.message);
        let message = format!("not ready after {} s: {last_message}", age.as_secs());
        set_phase(&mut status, (Phase::Failed, SnapshotReason::DeadlineExceeded, message), now);
    }
    status
}

fn set_phase(status: &mut SnapshotStatus, (phase, reason, message): PhaseUpdate, now: Timestamp) {
    let is_true = reason == SnapshotReason::Complete;
    let condition = ConditionUpdate { condition_type: ConditionType::Ready, is_true, reason, message };
    status.conditions = vec![condition.into_condition(&status.conditions, None, now)];
    status.phase = phase;
}

fn record_completion(
    status: &mut SnapshotStatus,
    report: &SnapshotReport,
    age: SignedDuration,
) -> PhaseUpdate {
    status.taken_at = Some(to_stored_time(report.created_at));
    status.size = Some(ByteSize(report.total_bytes).format_rounded());
    status.copied = Some(ByteSize(report.copied_bytes).format_rounded());
    status.seconds = Some(age.as_secs());
    (Phase::Ready, SnapshotReason::Complete, format!("all {} objects were checked", report.file_count))
}

/// Returns `None` if the stored phase and condition still apply.
fn compute_next_phase(
    snapshot: &StateSnapshot,
    status: &mut SnapshotStatus,
    observation: &SnapshotObservation,
    now: Timestamp,
) -> Option<PhaseUpdate> {
    let (profile_name, job) = (&snapshot.spec.profile, &snapshot.spec.job);
    let profile = observation.profile.as_deref();
    let Some((profile, spec)) = profile.and_then(|profile| Some((profile, profile.spec.snapshots.as_ref()?)))
    else {
        let message = format!("the profile {profile_name} does not exist or has no snapshots.location");
        return Some((status.phase, SnapshotReason::NoLocation, message));
    };
    let engine = profile.spec.engine.implementation();
    let coordinator = engine.capabilities().coordinator_name;
    if !engine.snapshot_strategy().is_savepoint() && snapshot.spec.format.is_some() {
        return Some((
            Phase::Failed,
            SnapshotReason::Invalid,
            "spec.format applies only to Flink's savepoints".into(),
        ));
    }
    if status.archive.is_none() {
        return Some(if let Some(name) = observation.find_blocking_snapshot(snapshot) {
            (Phase::Pending, SnapshotReason::Queued, format!("waiting for {name}"))
        } else if observation.pods.find_coordinator().is_none() {
            let message = format!("{job} has no {coordinator} that uses the profile {profile_name}");
            (Phase::Pending, SnapshotReason::JobNotRunning, message)
        } else {
            status.archive = Some(spec.get_archive_uri(&snapshot.namespace().unwrap_or_default(), job));
            (
                Phase::Running,
                SnapshotReason::Started,
                format!("requesting the snapshot from the {coordinator}"),
            )
        });
    }
    Some(match (&observation.outcome, &observation.sources) {
        (Some(JobOutcome::Failed(cause)), _) => (Phase::Failed, SnapshotReason::NotCompleted, cause.clone()),
        (Some(JobOutcome::Running(Some(cause))), _) => {
            (Phase::Running, SnapshotReason::StoreFailing, cause.clone())
        }
        (Some(_), _) => (Phase::Running, SnapshotReason::Checking, CHECKING_MESSAGE.into()),
        (None, None) => return None,
        (None, Some(Err(cause))) => {
            let message = format!("the {coordinator} of {job} does not respond: {cause}");
            (Phase::Running, SnapshotReason::CoordinatorUnreachable, message)
        }
        (None, Some(Ok(sources))) => record_response(status, sources, profile, job, now)?,
    })
}

/// Records the coordinator's response in `status`. Returns `None` if the stored phase and condition still apply.
fn record_response(
    status: &mut SnapshotStatus,
    sources: &SnapshotSources,
    profile: &StateStoreProfile,
    job: &str,
    now: Timestamp,
) -> Option<PhaseUpdate> {
    Some(match sources {
        SnapshotSources::NotRunning(cause) => {
            (Phase::Running, SnapshotReason::JobNotRunning, format!("{job}: {cause}"))
        }
        // During a retry, the condition keeps the cause of the last failure.
        SnapshotSources::InProgress | SnapshotSources::VerifyingAccess(_) if status.failures > 0 => {
            return None;
        }
        SnapshotSources::VerifyingAccess(state) => {
            (Phase::Running, SnapshotReason::VerifyingAccess, state.clone())
        }
        SnapshotSources::AccessDenied(cause) => {
            (record_retryable_failure(status, now), SnapshotReason::AccessDenied, cause.clone())
        }
        SnapshotSources::AccessUnverified(cause) => {
            let message = format!(
                "write access to snapshots.location is unverified: {cause}; replace outdated pods and open that \
                 port to the operator, or verify access with `kubectl statestore snapshot {job}`"
            );
            (record_retryable_failure(status, now), SnapshotReason::AccessUnverified, message)
        }
        SnapshotSources::InProgress => (
            Phase::Running,
            SnapshotReason::Writing,
            format!("{} is writing the snapshot", profile.spec.engine),
        ),
        SnapshotSources::Failed(cause) => {
            (record_retryable_failure(status, now), SnapshotReason::SavepointFailed, cause.clone())
        }
        SnapshotSources::SavepointFailed(failure, cause) => {
            let (phase, message) = record_savepoint_failure(status, *failure, cause, now);
            (phase, SnapshotReason::SavepointFailed, message)
        }
        SnapshotSources::Found(uris) => record_sources(status, uris, profile),
    })
}

/// Rejects `uris` outside the expected directory. The job's own pod reported them, and the identity of the archive
/// Job may have more access than that pod.
fn record_sources(status: &mut SnapshotStatus, uris: &[String], profile: &StateStoreProfile) -> PhaseUpdate {
    let root = match profile.spec.engine.implementation().snapshot_strategy() {
        SnapshotStrategy::Savepoint(_) => status.archive.as_deref().unwrap_or_default(),
        SnapshotStrategy::CheckpointCopy(_) => &profile.spec.checkpoints.location,
    };
    let is_allowed = |uri: &str| {
        uri.len() <= MAX_SOURCE_URI_LENGTH
            && root.parse::<Location>().is_ok_and(|root| root.get_relative_path(uri).is_some())
    };
    if let Some(uri) = uris.iter().find(|uri| !is_allowed(uri)) {
        return (
            Phase::Failed,
            SnapshotReason::Invalid,
            format!("{} is not below {root}", strip_credentials(uri)),
        );
    }
    (status.sources, status.retry_at) = (uris.to_vec(), None);
    (Phase::Running, SnapshotReason::Checking, CHECKING_MESSAGE.into())
}

fn record_retryable_failure(status: &mut SnapshotStatus, now: Timestamp) -> Phase {
    status.failures += 1;
    status.retry_at = Some(to_stored_time(now + RETRY_DELAY));
    if status.failures < MAX_FAILURES { Phase::Running } else { Phase::Failed }
}

/// Returns the next phase and the condition's message.
fn record_savepoint_failure(
    status: &mut SnapshotStatus,
    failure: SavepointFailure,
    cause: &str,
    now: Timestamp,
) -> (Phase, String) {
    let summary = match failure {
        SavepointFailure::OnWorker => "the savepoint failed on a TaskManager",
        SavepointFailure::TimedOut => "the savepoint exceeded execution.checkpointing.timeout",
        // A worker that runs out of memory during a savepoint is indistinguishable from a preempted worker, so
        // only the second interruption is attributed to the savepoint.
        SavepointFailure::Interrupted if status.interrupted => "the job failed over during two savepoints",
        SavepointFailure::Interrupted | SavepointFailure::OnCoordinator => {
            status.interrupted |= failure == SavepointFailure::Interrupted;
            return (record_retryable_failure(status, now), cause.to_owned());
        }
    };
    status.failures += 1;
    (status.holds_schedule, status.retry_at) = (true, None);
    (Phase::Failed, format!("{summary}: {cause}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{build_job_pods, build_profile, build_snapshot, build_timestamp};
    use crate::operator::snapshot::plan::{SnapshotRequest, plan_request};

    fn observe_sources(sources: Option<Result<SnapshotSources, String>>) -> SnapshotObservation {
        let profile = build_profile(
            json!({"spec": {"snapshots": {"location": "s3://backups/", "deadlineSeconds": 600}}}),
        );
        SnapshotObservation {
            profile: Some(profile.into()),
            pods: build_job_pods(Vec::new()),
            sources,
            ..SnapshotObservation::default()
        }
    }

    fn find_poll_directory(snapshot: &StateSnapshot, now: Timestamp) -> Option<String> {
        match plan_request(snapshot, &observe_sources(None), now)? {
            SnapshotRequest::PollSources { directory } => Some(directory),
            request => panic!("unexpected {request:?}"),
        }
    }

    fn build_started_snapshot() -> StateSnapshot {
        let mut snapshot = build_snapshot("a", 0, json!({"status": null}));
        assert_eq!(find_poll_directory(&snapshot, build_timestamp(0)), None);
        snapshot.status = Some(compute_next_status(&snapshot, &observe_sources(None), build_timestamp(0)));
        snapshot
    }

    #[test]
    fn failed_savepoint_is_retried_after_a_delay_up_to_the_failure_limit() {
        let mut snapshot = build_started_snapshot();
        assert_eq!(
            find_poll_directory(&snapshot, build_timestamp(0)).unwrap(),
            format!("s3://backups/shop/web/snapshots/{}", snapshot.id())
        );
        for second in [0, 20, 40, 60, 80] {
            assert!(
                snapshot.is_active() && find_poll_directory(&snapshot, build_timestamp(second)).is_some()
            );
            snapshot.status = Some(compute_next_status(
                &snapshot,
                &observe_sources(Some(Ok(SnapshotSources::Failed("no bucket".into())))),
                build_timestamp(second),
            ));
            assert_eq!(find_poll_directory(&snapshot, build_timestamp(second + 5)), None);
        }
        assert_eq!(
            (snapshot.phase(), snapshot.condition().unwrap().message.as_str()),
            (Phase::Failed, "no bucket")
        );
    }

    fn observe_failure(failure: SavepointFailure) -> SnapshotObservation {
        observe_sources(Some(Ok(SnapshotSources::SavepointFailed(failure, "root cause".into()))))
    }

    #[test]
    fn worker_failure_and_timeout_are_not_retried_and_hold_the_schedule() {
        for failure in [SavepointFailure::OnWorker, SavepointFailure::TimedOut] {
            let status =
                compute_next_status(&build_started_snapshot(), &observe_failure(failure), build_timestamp(1));
            assert_eq!((status.phase, status.holds_schedule, status.failures), (Phase::Failed, true, 1));
            assert!(status.conditions[0].message.ends_with(": root cause"));
        }
    }

    #[test]
    fn interrupted_savepoint_is_retried_once() {
        let mut snapshot = build_started_snapshot();
        for (failure, expected_phase) in [
            (SavepointFailure::Interrupted, Phase::Running),
            (SavepointFailure::OnCoordinator, Phase::Running),
            (SavepointFailure::Interrupted, Phase::Failed),
        ] {
            snapshot.status =
                Some(compute_next_status(&snapshot, &observe_failure(failure), build_timestamp(1)));
            assert_eq!(snapshot.phase(), expected_phase);
            assert_eq!(snapshot.holds_schedule(), expected_phase == Phase::Failed);
        }
    }

    #[test]
    fn denied_access_is_probed_again_and_does_not_hold_the_schedule() {
        let (mut snapshot, observation) = (
            build_started_snapshot(),
            observe_sources(Some(Ok(SnapshotSources::AccessDenied("403".into())))),
        );
        for _ in 0..MAX_FAILURES {
            assert!(snapshot.is_active());
            snapshot.status = Some(compute_next_status(&snapshot, &observation, build_timestamp(1)));
        }
        assert_eq!((snapshot.phase(), snapshot.holds_schedule()), (Phase::Failed, false));
        assert_eq!(snapshot.condition().unwrap().reason, "AccessDenied");
    }

    #[test]
    fn deadline_waits_for_the_result_of_a_running_savepoint() {
        let status = compute_next_status(
            &build_started_snapshot(),
            &observe_sources(Some(Ok(SnapshotSources::InProgress))),
            build_timestamp(601),
        );
        assert_eq!(status.phase, Phase::Running);
        assert!(
            compute_next_status(
                &build_started_snapshot(),
                &observe_failure(SavepointFailure::TimedOut),
                build_timestamp(900)
            )
            .holds_schedule
        );
    }

    #[test]
    fn deadline_fails_a_snapshot_and_keeps_the_cause() {
        let status = compute_next_status(
            &build_started_snapshot(),
            &observe_sources(Some(Err("refused".into()))),
            build_timestamp(601),
        );
        assert_eq!(status.phase, Phase::Failed);
        assert!(status.conditions[0].message.ends_with("does not respond: refused"));
    }

    #[test]
    fn source_outside_the_archive_fails_the_snapshot() {
        let found = SnapshotSources::Found(vec!["s3://backups/other/web/snapshots/x".into()]);
        let status = compute_next_status(
            &build_started_snapshot(),
            &observe_sources(Some(Ok(found))),
            build_timestamp(1),
        );
        assert_eq!((status.phase, status.sources.len()), (Phase::Failed, 0));
    }
}
