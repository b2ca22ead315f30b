//! Computes the next status of a recovery. No I/O.

use jiff::{SignedDuration, Timestamp};

use super::{
    loss::Loss,
    observation::{FailoverStrategy, RecoveryObservation},
    takeover::Takeover,
};
use crate::{
    api::{
        Cause, Incident, RestorePhase, RestoreReason, RestoreStatus, StateRestore, Timeline,
        condition::to_stored_time,
    },
    engine::CheckpointProgress,
    operator::restore::{PhaseUpdate, format_completion_message},
};

const SIGNAL_TTL: SignedDuration = SignedDuration::from_mins(30);
const RECOVERY_TIMEOUT: SignedDuration = SignedDuration::from_mins(15);
/// An engine requests a replacement within seconds. If there is none after this long, it released the worker.
const REPLACEMENT_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);

/// Returns `None` if no worker was lost, because the job was stopped or scaled down.
pub fn compute_next_status(
    restore: &StateRestore,
    observation: &RecoveryObservation,
    now: Timestamp,
) -> Option<RestoreStatus> {
    let loss = Loss::from_observation(restore, observation, now);
    let takeover = Takeover::from_observation(restore, observation, &loss);
    if is_worker_released(restore, observation, &loss, &takeover, now) {
        return None;
    }
    let update = compute_next_phase(restore, observation, &loss, &takeover, now);
    // With `RestoredOnOtherWorkers`, the time at which the tasks resumed is unknown.
    let restored_at = (update.reason == RestoreReason::Restored).then(|| to_stored_time(now));
    let previous = restore.status.as_ref();
    let status = RestoreStatus {
        seconds: restored_at
            .as_ref()
            .zip(loss.stopped_at)
            .map(|(end, start)| end.0.as_second() - start.as_second()),
        checkpoint: match observation.checkpoint {
            CheckpointProgress::Completed(id) => Some(id),
            _ => previous.and_then(|status| status.checkpoint),
        },
        timeline: Timeline {
            detected: Some(to_stored_time(loss.detected_at)),
            evicted: previous.and_then(|status| status.timeline.evicted.clone()),
            worker_stopped: loss.stopped_at.map(to_stored_time),
            replacement_created: takeover.created_at.map(to_stored_time),
            replacement_started: takeover.started_at.map(to_stored_time),
            files_handled: takeover.last_file_at.map(to_stored_time),
            restored: restored_at,
        },
        signal: loss.signal,
        replacements: takeover.replacements,
        files: takeover.files,
        ..RestoreStatus::default()
    };
    Some(update.into_status(restore, status, now))
}

/// Returns whether the engine deleted the worker on purpose, and does not replace it.
fn is_worker_released(
    restore: &StateRestore,
    observation: &RecoveryObservation,
    loss: &Loss,
    takeover: &Takeover,
    now: Timestamp,
) -> bool {
    restore.spec.incident.cause == Cause::WorkerStopped
        && loss.are_all_pods_deleted
        && takeover.replacements.is_empty()
        && (observation.pods.find_coordinator().is_none()
            || loss.compute_time_since_stop(now) > REPLACEMENT_TIMEOUT)
}

fn compute_next_phase(
    restore: &StateRestore,
    observation: &RecoveryObservation,
    loss: &Loss,
    takeover: &Takeover,
    now: Timestamp,
) -> PhaseUpdate {
    let is_job_deleted = observation.pods.find_coordinator().is_none() && observation.has_job_ended;
    if let Some(completion) = detect_completion(restore, observation, loss, takeover, now) {
        completion
    } else if is_job_deleted && now.duration_since(loss.detected_at) > REPLACEMENT_TIMEOUT {
        PhaseUpdate::new(
            RestorePhase::Cancelled,
            RestoreReason::JobGone,
            "the job no longer has a coordinator",
        )
    } else if loss.stopped_count == 0 {
        compute_phase_before_stop(&restore.spec.incident, loss, now)
    } else if loss.compute_time_since_stop(now) > RECOVERY_TIMEOUT {
        let message = "the engine has not reported every task as running within 15 minutes; \
                       see the job's pods and the profile's status";
        PhaseUpdate::new(RestorePhase::Failed, RestoreReason::TimedOut, message)
    } else {
        describe_restoring(&restore.spec.incident, observation.failover_strategy, takeover)
    }
}

fn detect_completion(
    restore: &StateRestore,
    observation: &RecoveryObservation,
    loss: &Loss,
    takeover: &Takeover,
    now: Timestamp,
) -> Option<PhaseUpdate> {
    if !observation.are_all_tasks_running() {
        return None;
    }
    // The coordinator's response and the file counts apply to the replacements that the stored status lists.
    let are_replacements_recorded = takeover.replacements == restore.replacements();
    let is_start_recorded =
        restore.status.as_ref().is_some_and(|status| status.timeline.replacement_started.is_some());
    let is_replaced = takeover.started_at.is_some() && are_replacements_recorded && is_start_recorded;
    if !loss.has_running_worker_at_risk
        && (is_replaced || observation.failover_strategy == FailoverStrategy::Redistribute)
    {
        let message = format_completion_message(takeover.files.as_ref());
        return Some(PhaseUpdate::new(RestorePhase::Completed, RestoreReason::Restored, message));
    }
    // The tasks moved to free slots, or the other workers on the node keep running.
    let is_partly_replaced =
        loss.has_running_worker_at_risk || takeover.replacements.len() < loss.stopped_count;
    let message = "every task is running again, although not every worker was replaced";
    (is_partly_replaced
        && are_replacements_recorded
        && loss.compute_time_since_stop(now) > REPLACEMENT_TIMEOUT)
        .then(|| PhaseUpdate::new(RestorePhase::Completed, RestoreReason::RestoredOnOtherWorkers, message))
}

/// Returns the phase of a recovery whose workers are all still running.
fn compute_phase_before_stop(incident: &Incident, loss: &Loss, now: Timestamp) -> PhaseUpdate {
    let node = &incident.node;
    let signalled_at =
        loss.signal.as_ref().map_or(loss.detected_at, |signal| signal.since.0.max(loss.detected_at));
    if !loss.has_running_worker_at_risk {
        let message = format!("the signal was withdrawn, and the workers on {node} keep running");
        PhaseUpdate::new(RestorePhase::Cancelled, RestoreReason::SignalWithdrawn, message)
    } else if now.duration_since(signalled_at) > SIGNAL_TTL {
        let message = format!("the workers on {node} are still running 30 minutes after the signal");
        PhaseUpdate::new(RestorePhase::Cancelled, RestoreReason::SignalExpired, message)
    } else {
        let cause = match &loss.signal {
            Some(signal) => format!("{}, {}", signal.name, signal.severity),
            None => incident.cause.to_string(),
        };
        let message = format!("the workers on {node} are at risk ({cause})");
        PhaseUpdate::new(RestorePhase::Noticed, RestoreReason::LossNoticed, message)
    }
}

fn describe_restoring(incident: &Incident, strategy: FailoverStrategy, takeover: &Takeover) -> PhaseUpdate {
    let summary = format!("a worker on {} has stopped ({})", incident.node, incident.cause);
    let (reason, message) = match (strategy, takeover.started_at) {
        (FailoverStrategy::Redistribute, _) => {
            (RestoreReason::RestoringState, format!("{summary}; the other workers take over its state"))
        }
        (FailoverStrategy::Replace, None) => {
            (RestoreReason::AwaitingReplacement, format!("{summary}; waiting for its replacement to start"))
        }
        (FailoverStrategy::Replace, Some(_)) => {
            let nodes: Vec<_> =
                takeover.replacements.iter().filter_map(|worker| worker.node.as_deref()).collect();
            (RestoreReason::RestoringState, format!("restoring on {}", nodes.join(", ")))
        }
    };
    PhaseUpdate::new(RestorePhase::Restoring, reason, message)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;

    use super::*;
    use crate::{
        api::Severity,
        fixtures::*,
        protocol::{ActivityPeriod, HookStatus},
    };

    fn build_new_worker(name: &str, second: i64) -> Arc<Pod> {
        build_worker_with(name, "n3", json!({"metadata": {"creationTimestamp": build_timestamp(second)}}))
    }

    fn build_hook(periods: &[(i64, u64, u64, u64)]) -> HookStatus {
        let build_period = |&(second, linked_bytes, awaited_bytes, missed_bytes)| ActivityPeriod {
            last_file_at_ms: build_timestamp(second).as_millisecond(),
            linked_bytes,
            awaited_bytes,
            missed_bytes,
        };
        HookStatus { periods: periods.iter().map(build_period).collect(), ..HookStatus::default() }
    }

    fn observe_workers(workers: Vec<Arc<Pod>>) -> RecoveryObservation {
        RecoveryObservation { pods: build_job_pods(workers), ..RecoveryObservation::default() }
    }

    fn reconcile(restore: &mut StateRestore, observation: &RecoveryObservation, second: i64) -> RestorePhase {
        let status = compute_next_status(restore, observation, build_timestamp(second)).unwrap();
        restore.status = Some(status);
        restore.phase()
    }

    #[test]
    fn drain_is_tracked_from_the_signal_to_the_file_counts() {
        let mut restore = build_restore("r", "a", Cause::NodeCordoned, 100);
        let cordoned = RecoveryObservation {
            signal: Some(build_signal(Severity::Advisory, 100)),
            ..observe_workers(vec![build_worker("a", "n1")])
        };
        assert_eq!(reconcile(&mut restore, &cordoned, 100), RestorePhase::Noticed);
        assert_eq!(
            reconcile(&mut restore, &observe_workers(vec![build_worker("b", "n2")]), 110),
            RestorePhase::Restoring
        );
        assert_eq!(restore.replacements(), []);

        let hook = build_hook(&[(115, 960, 30, 10)]);
        let restored = RecoveryObservation {
            idle_workers: Some([].into()),
            hooks: [("c".to_owned(), hook)].into(),
            ..observe_workers(vec![build_worker("b", "n2"), build_new_worker("c", 111)])
        };
        assert_eq!(reconcile(&mut restore, &restored, 112), RestorePhase::Restoring);
        assert_eq!(reconcile(&mut restore, &restored, 119), RestorePhase::Completed);
        let status = restore.status.unwrap();
        assert_eq!((status.seconds, status.files.unwrap().percent_from_cache), (Some(9), 99));
        assert_eq!(status.replacements[0].node.as_deref(), Some("n3"));
    }

    #[test]
    fn surviving_worker_is_a_replacement_only_if_it_loaded_files_after_the_loss() {
        let mut restore = build_restore("r", "a", Cause::Evicted, 100);
        let hooks = [
            ("b".to_owned(), build_hook(&[(40, 0, 0, 900), (102, 70, 30, 0)])),
            ("c".to_owned(), build_hook(&[(40, 5, 0, 0)])),
        ];
        let mut observation = RecoveryObservation {
            failover_strategy: FailoverStrategy::Redistribute,
            hooks: hooks.into(),
            ..observe_workers(vec![build_worker("b", "n2"), build_worker("c", "n3")])
        };
        assert_eq!(reconcile(&mut restore, &observation, 101), RestorePhase::Restoring);
        observation.idle_workers = Some([].into());
        assert_eq!(reconcile(&mut restore, &observation, 103), RestorePhase::Completed);
        assert_eq!(restore.replacements().iter().map(|worker| &worker.name).collect::<Vec<_>>(), ["b"]);
        let status = restore.status.unwrap();
        assert_eq!((status.seconds, status.files.unwrap().percent_from_cache), (Some(3), 100));
    }

    #[test]
    fn spare_that_the_engine_selected_is_the_replacement() {
        let mut restore = build_restore("r", "a", Cause::Evicted, 100);
        let workers = vec![
            build_worker("b", "n2"),
            build_worker("s1", "n3"),
            build_worker("s2", "n4"),
            build_new_worker("s3", 101),
        ];
        let mut observation =
            RecoveryObservation { spare_workers: vec!["s1".into(), "s2".into()], ..observe_workers(workers) };
        assert_eq!(reconcile(&mut restore, &observation, 101), RestorePhase::Restoring);
        observation.idle_workers = Some(["s1".into(), "s3".into()].into());
        assert_eq!(
            [102, 103].map(|second| reconcile(&mut restore, &observation, second)),
            [RestorePhase::Restoring, RestorePhase::Completed]
        );
        assert_eq!(restore.replacements().iter().map(|worker| &worker.name).collect::<Vec<_>>(), ["s2"]);
    }

    #[test]
    fn signal_expires_30_minutes_after_its_last_escalation() {
        let mut restore = build_restore("r", "a", Cause::NodeCordoned, 0);
        let mut observation = RecoveryObservation {
            signal: Some(build_signal(Severity::Advisory, 0)),
            ..observe_workers(vec![build_worker("a", "n1")])
        };
        assert_eq!(reconcile(&mut restore, &observation, 1700), RestorePhase::Noticed);
        observation.signal = Some(build_signal(Severity::Gone, 1750));
        assert_eq!(
            [1900, 3600].map(|second| reconcile(&mut restore, &observation, second)),
            [RestorePhase::Noticed, RestorePhase::Cancelled]
        );
    }

    #[test]
    fn withdrawn_signal_cancels_the_recovery() {
        let mut restore = build_restore("r", "a", Cause::TerminationTaint, 100);
        assert_eq!(
            reconcile(&mut restore, &observe_workers(vec![build_worker("a", "n1")]), 105),
            RestorePhase::Cancelled
        );
    }

    #[test]
    fn recovery_is_deleted_for_a_released_worker_but_not_for_an_evicted_one() {
        let without_replacement = observe_workers(vec![build_worker("b", "n2")]);
        let mut released = build_restore("r", "a", Cause::WorkerStopped, 100);
        assert_eq!(reconcile(&mut released, &without_replacement, 101), RestorePhase::Restoring);
        assert!(compute_next_status(&released, &without_replacement, build_timestamp(170)).is_none());

        let mut evicted = build_restore("r", "a", Cause::Evicted, 100);
        assert_eq!(reconcile(&mut evicted, &without_replacement, 170), RestorePhase::Restoring);
        assert_eq!(reconcile(&mut evicted, &without_replacement, 1100), RestorePhase::Failed);
    }

    #[test]
    fn job_that_runs_on_its_other_workers_is_restored() {
        let running = RecoveryObservation {
            idle_workers: Some([].into()),
            ..observe_workers(vec![build_worker("b", "n2")])
        };
        let mut restore = build_restore("r", "a", Cause::Evicted, 100);
        assert_eq!(reconcile(&mut restore, &running, 101), RestorePhase::Restoring);
        assert_eq!(reconcile(&mut restore, &running, 170), RestorePhase::Completed);
        assert_eq!(restore.status.unwrap().seconds, None);
    }

    #[test]
    fn missing_coordinator_cancels_the_recovery_only_after_the_job_has_ended() {
        let mut restore = build_restore("r", "a", Cause::NodeCordoned, 100);
        assert_eq!(reconcile(&mut restore, &RecoveryObservation::default(), 300), RestorePhase::Restoring);
        assert_eq!(
            reconcile(
                &mut restore,
                &RecoveryObservation { has_job_ended: true, ..RecoveryObservation::default() },
                430
            ),
            RestorePhase::Cancelled
        );
    }

    #[test]
    fn two_recoveries_do_not_claim_the_same_replacement() {
        let mut observation = observe_workers(vec![build_new_worker("c", 101), build_new_worker("d", 102)]);
        let (mut first, mut second) =
            (build_restore("r1", "a", Cause::Evicted, 100), build_restore("r2", "b", Cause::Evicted, 100));
        reconcile(&mut first, &observation, 103);
        observation.restores = vec![Arc::new(first.clone()), Arc::new(second.clone())];
        reconcile(&mut second, &observation, 103);
        assert_eq!([&first, &second].map(|restore| restore.replacements()[0].name.clone()), ["c", "d"]);
    }
}
