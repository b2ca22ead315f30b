//! Plans the requests and writes of one reconcile of a recovery. No I/O.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::{
    observation::{FailoverStrategy, RecoveryObservation},
    preemption, progress,
};
use crate::{
    api::{RestorePhase, RestoreStatus, StateRestore, StateStoreProfile, condition::to_stored_time},
    engine::CheckpointProgress,
};

const MIN_PREPARATION_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_PREPARATION_TIMEOUT: Duration = Duration::from_secs(15);
/// Applies while the job restores or is about to fail over.
const URGENT_POLL_INTERVAL: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// The requests that warm the standby nodes for a failover. All of them are idempotent, so they need no record in
/// the status, and each reconcile repeats them.
pub struct Preparation {
    pub profile: Arc<StateStoreProfile>,
    /// The nodes on which the follower's bandwidth limit is lifted.
    pub standby_nodes: Vec<String>,
    pub checkpoint: Option<CheckpointRequest>,
    /// Limits all requests together, so that a slow coordinator or agent does not delay the eviction.
    pub timeout: Duration,
}

/// A request that triggers a checkpoint, or polls the one that an earlier reconcile triggered.
pub struct CheckpointRequest {
    pub coordinator: Arc<Pod>,
    /// The result if the request fails or times out, in which case the checkpoint may still be in progress.
    pub last_known_progress: CheckpointProgress,
}

#[expect(clippy::large_enum_variant, reason = "a reconcile has one plan")]
pub enum RecoveryPlan {
    Update(RecoveryUpdate),
    /// Deletes the StateRestore, because no worker was lost: the job was stopped or scaled down.
    Delete,
}

pub struct RecoveryUpdate {
    pub status: RestoreStatus,
    /// The workers to evict after `status` is written.
    pub workers_to_evict: Vec<Arc<Pod>>,
    pub requeue_delay: Duration,
}

/// Returns `None` if there is nothing to prepare.
pub fn plan_preparation(
    restore: &StateRestore,
    observation: &RecoveryObservation,
    now: Timestamp,
) -> Option<Preparation> {
    let is_preparing = preemption::is_preparing(restore, observation.signal.as_ref(), &observation.restores);
    let is_restoring = restore.phase() == RestorePhase::Restoring;
    // When surviving workers take over, their cache requests already lift the bandwidth limit.
    let is_awaiting_replacement = is_restoring && observation.failover_strategy == FailoverStrategy::Replace;
    if !is_preparing && !is_awaiting_replacement {
        return None;
    }
    let checkpoint_id = restore.status.as_ref().and_then(|status| status.checkpoint);
    let coordinator = observation.pods.find_coordinator().filter(|_| !is_restoring);
    let timeout = match preemption::merge_signals(restore.signal(), observation.signal.as_ref()) {
        Some(signal) if is_preparing => {
            preemption::compute_time_until_eviction(&signal, now).try_into().unwrap_or(Duration::ZERO)
        }
        _ => MAX_PREPARATION_TIMEOUT,
    };
    Some(Preparation {
        profile: observation.profile.clone()?,
        standby_nodes: observation.standby_nodes.clone(),
        checkpoint: coordinator.map(|coordinator| CheckpointRequest {
            coordinator: coordinator.clone(),
            last_known_progress: checkpoint_id
                .map_or(CheckpointProgress::InProgress, CheckpointProgress::Completed),
        }),
        timeout: timeout.clamp(MIN_PREPARATION_TIMEOUT, MAX_PREPARATION_TIMEOUT),
    })
}

pub fn plan_recovery(
    restore: &StateRestore,
    observation: &RecoveryObservation,
    now: Timestamp,
) -> RecoveryPlan {
    let Some(mut status) = progress::compute_next_status(restore, observation, now) else {
        return RecoveryPlan::Delete;
    };
    let workers_to_evict = preemption::list_workers_to_evict(restore, &status, observation, now);
    if !workers_to_evict.is_empty() {
        status.timeline.evicted.get_or_insert(to_stored_time(now));
    }
    let is_urgent = status.phase == RestorePhase::Restoring
        || preemption::is_preparing(restore, observation.signal.as_ref(), &observation.restores);
    let requeue_delay = if is_urgent { URGENT_POLL_INTERVAL } else { POLL_INTERVAL };
    RecoveryPlan::Update(RecoveryUpdate { status, workers_to_evict, requeue_delay })
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;
    use serde_json::json;

    use super::*;
    use crate::{
        api::{Cause, LostWorker, Severity},
        fixtures::*,
        protocol::FollowerStatus,
    };

    /// Observes workers `a` and `b` on a node whose notice came at second 100 and has its deadline at second 220.
    fn observe_terminating_node(
        checkpoint: CheckpointProgress,
        cached_checkpoint: i64,
    ) -> RecoveryObservation {
        RecoveryObservation {
            profile: Some(build_profile(json!({})).into()),
            pods: build_job_pods(vec![
                build_worker("a", "n1"),
                build_worker("b", "n1"),
                build_worker("c", "n2"),
            ]),
            signal: Some(build_signal(Severity::Imminent, 100)),
            followers: vec![Some(FollowerStatus {
                checkpoint: Some(cached_checkpoint),
                ..FollowerStatus::default()
            })],
            checkpoint,
            ..RecoveryObservation::default()
        }
    }

    fn plan_evictions(observation: &RecoveryObservation, second: i64) -> Vec<String> {
        let mut restore = build_restore("r", "a", Cause::TerminationTaint, 100);
        restore.spec.incident.workers.push(LostWorker {
            name: "b".into(),
            uid: "b".into(),
            subtasks: Vec::new(),
        });
        let RecoveryPlan::Update(update) = plan_recovery(&restore, observation, build_timestamp(second))
        else {
            panic!("expected an update")
        };
        update.workers_to_evict.iter().map(|pod| pod.name_any()).collect()
    }

    #[test]
    fn workers_are_evicted_together_once_the_standby_node_has_the_new_checkpoint() {
        assert_eq!(
            plan_evictions(&observe_terminating_node(CheckpointProgress::InProgress, 7), 101),
            [""; 0]
        );
        assert_eq!(
            plan_evictions(&observe_terminating_node(CheckpointProgress::Completed(8), 7), 102),
            [""; 0]
        );
        assert_eq!(
            plan_evictions(&observe_terminating_node(CheckpointProgress::Completed(8), 8), 103),
            ["a", "b"]
        );
    }

    #[test]
    fn without_a_warm_standby_node_workers_are_evicted_just_before_the_deadline() {
        let mut observation = observe_terminating_node(CheckpointProgress::Completed(8), 8);
        observation.followers.clear();
        assert_eq!([209, 210].map(|second| plan_evictions(&observation, second).len()), [0, 2]);
    }

    #[test]
    fn remaining_workers_are_evicted_once_a_drain_has_evicted_one() {
        let mut observation = observe_terminating_node(CheckpointProgress::InProgress, 7);
        observation.pods.workers.remove(0);
        assert_eq!(plan_evictions(&observation, 101), ["b"]);
    }

    #[test]
    fn no_worker_is_evicted_for_an_advisory_signal_or_twice_for_one_signal() {
        let mut observation = observe_terminating_node(CheckpointProgress::Completed(8), 8);
        let mut status = RestoreStatus { signal: observation.signal.clone(), ..RestoreStatus::default() };
        status.timeline.evicted = Some(to_stored_time(build_timestamp(101)));
        let earlier =
            StateRestore { status: Some(status), ..build_restore("earlier", "z", Cause::NodeNotice, 100) };
        observation.restores = vec![Arc::new(earlier)];
        assert_eq!(plan_evictions(&observation, 300), [""; 0]);

        let mut observation = observe_terminating_node(CheckpointProgress::NotTaken, 8);
        observation.signal = Some(build_signal(Severity::Advisory, 100));
        assert_eq!(plan_evictions(&observation, 300), [""; 0]);
    }

    #[test]
    fn preparation_triggers_a_checkpoint_and_ends_at_the_time_of_the_eviction() {
        let restore = build_restore("r", "a", Cause::TerminationTaint, 100);
        let observation = observe_terminating_node(CheckpointProgress::NotTaken, 7);
        for (second, expected_timeout) in [(100, 15), (205, 5), (230, 1)] {
            let preparation = plan_preparation(&restore, &observation, build_timestamp(second)).unwrap();
            assert_eq!(preparation.timeout.as_secs(), expected_timeout);
            assert_eq!(preparation.checkpoint.unwrap().last_known_progress, CheckpointProgress::InProgress);
        }
    }

    #[test]
    fn restoring_job_gets_no_checkpoint_and_is_unthrottled_only_for_a_replacement() {
        let mut restore = build_restore("r", "a", Cause::Evicted, 100);
        let mut observation = observe_terminating_node(CheckpointProgress::NotTaken, 7);
        observation.signal = None;
        let now = build_timestamp(101);
        assert!(plan_preparation(&restore, &observation, now).is_none());

        restore.status = Some(RestoreStatus { phase: RestorePhase::Restoring, ..RestoreStatus::default() });
        assert!(plan_preparation(&restore, &observation, now).unwrap().checkpoint.is_none());
        observation.failover_strategy = FailoverStrategy::Redistribute;
        assert!(plan_preparation(&restore, &observation, now).is_none());
    }
}
