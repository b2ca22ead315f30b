//! Decides when to evict the workers of a node that has a termination notice. No I/O.

use std::{ops::Range, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::observation::RecoveryObservation;
use crate::{
    api::{RestoreStatus, Severity, Signal, StateRestore},
    engine::CheckpointProgress,
    kubernetes::pod::PodExt,
    protocol::FollowerStatus,
};

/// Workers are evicted this long before the deadline. A worker that shuts down gracefully notifies its coordinator,
/// and one that terminates with its node does not.
const SHUTDOWN_MARGIN: SignedDuration = SignedDuration::from_secs(10);
/// A recovery that is created more than this long after an eviction is not for a replacement of the evicted workers.
const REPLACEMENT_WINDOW: SignedDuration = SignedDuration::from_mins(15);
/// The time after `timeline.evicted` in which evictions are retried. It starts once the cache shows their result.
const EVICTION_RETRY_WINDOW: Range<SignedDuration> =
    SignedDuration::from_secs(2)..SignedDuration::from_secs(30);

/// Returns the signal to store in the status. `current` replaces `recorded`, unless that would postpone the deadline.
pub fn merge_signals(recorded: Option<&Signal>, current: Option<&Signal>) -> Option<Signal> {
    match (recorded, current) {
        (Some(old), Some(new)) if old.id == new.id => Some(old),
        (Some(old), Some(new)) if old.deadline.is_some() && old.deadline <= new.deadline => Some(old),
        (old, new) => new.or(old),
    }
    .cloned()
}

/// Returns whether `restore` is preparing an eviction, by triggering a checkpoint and prefetching it.
pub fn is_preparing(
    restore: &StateRestore,
    node_signal: Option<&Signal>,
    restores: &[Arc<StateRestore>],
) -> bool {
    let Some(signal) = node_signal.filter(|signal| signal.severity == Severity::Imminent) else {
        return false;
    };
    // Some signals leave the node schedulable, and a replacement that is scheduled there must not be evicted too.
    let has_evicted_predecessor = |other: &Arc<StateRestore>| {
        let Some((evicted_at, other_signal)) = get_eviction_time(other).zip(other.signal()) else {
            return false;
        };
        (&other.spec.job, &other.spec.incident.node) == (&restore.spec.job, &restore.spec.incident.node)
            && other_signal.id == signal.id
            // A recovery that is still open after its eviction also records the signal of a later node of that name.
            && other_signal.since.0 <= evicted_at
            // A taint that is removed and added again has the same id.
            && restore.creation_timestamp().is_none_or(|time| time.0.duration_since(evicted_at) < REPLACEMENT_WINDOW)
    };
    get_eviction_time(restore).is_none() && !restores.iter().any(has_evicted_predecessor)
}

fn get_eviction_time(restore: &StateRestore) -> Option<Timestamp> {
    Some(restore.status.as_ref()?.timeline.evicted.as_ref()?.0)
}

/// Returns the time until the workers are evicted even if no standby node is warm. Negative once that has passed.
pub fn compute_time_until_eviction(signal: &Signal, now: Timestamp) -> SignedDuration {
    let deadline = signal.deadline.as_ref().map_or(now, |time| time.0);
    deadline.duration_since(now) - SHUTDOWN_MARGIN.min(deadline.duration_since(signal.since.0) / 2)
}

/// Returns the workers to evict now. They are evicted together, so that the job fails over only once.
pub fn list_workers_to_evict(
    restore: &StateRestore,
    next_status: &RestoreStatus,
    observation: &RecoveryObservation,
    now: Timestamp,
) -> Vec<Arc<Pod>> {
    let node_signal = observation.signal.as_ref();
    let is_deadline_near = next_status
        .signal
        .as_ref()
        .is_some_and(|signal| !compute_time_until_eviction(signal, now).is_positive());
    let has_failover_started = next_status.timeline.worker_stopped.is_some();
    let is_first_attempt = is_preparing(restore, node_signal, &observation.restores)
        && (is_checkpoint_cached(observation) || is_deadline_near || has_failover_started);
    // The status records the eviction first, so the request may have failed, or the operator may have
    // stopped before sending it.
    let is_retry = node_signal.is_some_and(|signal| signal.severity == Severity::Imminent)
        && get_eviction_time(restore)
            .is_some_and(|time| EVICTION_RETRY_WINDOW.contains(&now.duration_since(time)));
    if next_status.phase.is_final() || !(is_first_attempt || is_retry) {
        return Vec::new();
    }
    let is_affected = |pod: &&Arc<Pod>| {
        pod.node_name() == Some(&restore.spec.incident.node)
            && pod.uid().is_some_and(|uid| restore.has_lost_worker(&uid))
    };
    observation.pods.iter_live_workers().filter(is_affected).cloned().collect()
}

/// Returns whether every standby node has cached the triggered checkpoint, and one of them omits no file.
fn is_checkpoint_cached(observation: &RecoveryObservation) -> bool {
    let min_checkpoint = match observation.checkpoint {
        CheckpointProgress::InProgress => return false,
        CheckpointProgress::Completed(id) => id,
        CheckpointProgress::NotTaken => 0,
    };
    let is_warm =
        |follower: &FollowerStatus| follower.is_ready() && follower.checkpoint >= Some(min_checkpoint);
    observation.followers.iter().flatten().any(|follower| follower.excess_bytes == 0)
        && observation.followers.iter().all(|follower| follower.as_ref().is_some_and(is_warm))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        api::{Cause, condition::to_stored_time},
        fixtures::*,
    };

    #[test]
    fn earlier_eviction_does_not_suppress_a_later_signal_with_the_same_id() {
        let current = build_signal(Severity::Imminent, 100);
        let is_prepared = |signal_second: i64, created_second: i64| {
            let recorded =
                Signal { since: to_stored_time(build_timestamp(signal_second)), ..current.clone() };
            let mut status = RestoreStatus { signal: Some(recorded), ..RestoreStatus::default() };
            status.timeline.evicted = Some(to_stored_time(build_timestamp(101)));
            let earlier = StateRestore {
                status: Some(status),
                ..build_restore("earlier", "z", Cause::NodeNotice, 100)
            };
            let later = build_restore("later", "a", Cause::NodeNotice, created_second);
            is_preparing(&later, Some(&current), &[Arc::new(earlier)])
        };
        assert_eq!(
            [is_prepared(100, 110), is_prepared(100, 3600), is_prepared(300, 300)],
            [false, true, true]
        );
    }

    #[test]
    fn second_notice_does_not_postpone_the_deadline() {
        let [advisory, first, second] =
            [(Severity::Advisory, 0), (Severity::Imminent, 10), (Severity::Imminent, 20)]
                .map(|(severity, second)| Some(build_signal(severity, second)));
        assert_eq!(merge_signals(advisory.as_ref(), first.as_ref()), first);
        assert_eq!(merge_signals(first.as_ref(), second.as_ref()), first);
        assert_eq!(merge_signals(first.as_ref(), advisory.as_ref()), advisory);
    }
}
