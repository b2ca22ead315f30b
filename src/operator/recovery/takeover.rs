//! Identifies the workers that take over the lost state, and measures their restore. No I/O.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    loss::Loss,
    observation::{FailoverStrategy, RecoveryObservation},
};
use crate::{
    api::{Cause, FileCounts, Replacement, StateRestore},
    kubernetes::pod::PodExt,
    operator::restore::count_files,
    protocol::ActivityPeriod,
};

/// Stored times are in whole seconds, and come from two different clocks.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_secs(2);
/// An engine that declares a worker lost restores its state immediately, and deletes the pod up to this much later.
const MAX_POD_DELETION_DELAY: SignedDuration = SignedDuration::from_secs(10);

#[derive(Default)]
pub struct Takeover {
    pub replacements: Vec<Replacement>,
    /// When the last replacement was created. `None` until every stopped worker has a replacement, and always
    /// with `FailoverStrategy::Redistribute`.
    pub created_at: Option<Timestamp>,
    /// When the last replacement started. `None` if `created_at` is, or until every replacement has started.
    pub started_at: Option<Timestamp>,
    /// When a hook of a replacement last handled a file.
    pub last_file_at: Option<Timestamp>,
    pub files: Option<FileCounts>,
}

impl Takeover {
    pub fn from_observation(restore: &StateRestore, observation: &RecoveryObservation, loss: &Loss) -> Self {
        let Some(stopped_at) = loss.stopped_at else { return Self::default() };
        let margin = if restore.spec.incident.cause == Cause::Evicted {
            CLOCK_TOLERANCE
        } else {
            MAX_POD_DELETION_DELAY
        };
        let list_periods = |pod: &Pod| -> Vec<&ActivityPeriod> {
            let periods = observation.hooks.get(&get_uid(pod)).into_iter().flat_map(|hook| &hook.periods);
            periods
                .filter(|period| period.last_file_at_ms >= (stopped_at - margin).as_millisecond())
                .collect()
        };
        let pods = match observation.failover_strategy {
            FailoverStrategy::Replace => {
                select_replacements(restore, observation, stopped_at, loss.stopped_count)
            }
            FailoverStrategy::Redistribute => {
                observation.pods.iter_live_workers().filter(|pod| !list_periods(pod).is_empty()).collect()
            }
        };
        let is_complete =
            observation.failover_strategy == FailoverStrategy::Replace && pods.len() == loss.stopped_count;
        let find_latest = |get_time: fn(&Pod) -> Option<Timestamp>| {
            let times: Option<Vec<_>> = pods.iter().map(|pod| get_time(pod)).collect();
            times.filter(|_| is_complete)?.into_iter().max()
        };
        let periods: Vec<_> = pods.iter().flat_map(|pod| list_periods(pod)).collect();
        let file_times =
            periods.iter().filter_map(|period| Timestamp::from_millisecond(period.last_file_at_ms).ok());
        Self {
            replacements: pods.iter().map(|pod| build_replacement(pod)).collect(),
            created_at: find_latest(|pod| Some(pod.creation_timestamp()?.0)),
            started_at: find_latest(|pod| pod.started_at()),
            last_file_at: file_times.max(),
            files: count_files(&periods),
        }
    }
}

fn get_uid(pod: &Pod) -> String {
    pod.uid().unwrap_or_default()
}

fn build_replacement(pod: &Pod) -> Replacement {
    Replacement { name: pod.name_any(), uid: get_uid(pod), node: pod.node_name().map(str::to_owned) }
}

/// Returns up to `count` workers: first the spares, then the earliest that were created after `stopped_at`.
/// If two recoveries are open, the older one selects first.
fn select_replacements<'a>(
    restore: &StateRestore,
    observation: &'a RecoveryObservation,
    stopped_at: Timestamp,
    count: usize,
) -> Vec<&'a Arc<Pod>> {
    let is_other = |other: &&Arc<StateRestore>| other.metadata.name != restore.metadata.name;
    let older = observation.restores.iter().take_while(is_other);
    let finished = observation.restores.iter().filter(|other| is_other(other) && other.phase().is_final());
    let preceding_restores: Vec<_> = older.chain(finished).collect();

    let is_new = |pod: &Pod| {
        pod.creation_timestamp()
            .is_some_and(|created| stopped_at.duration_since(created.0) <= CLOCK_TOLERANCE)
    };
    let was_spare = |pod: &Pod| {
        observation.spare_workers.contains(&pod.name_any()) || restore.has_replacement(&get_uid(pod))
    };
    let is_available = |pod: &Pod| {
        let uid = get_uid(pod);
        !restore.has_lost_worker(&uid)
            && !preceding_restores.iter().any(|other| other.has_replacement(&uid))
            && observation.idle_workers.as_ref().is_none_or(|idle| !idle.contains(&pod.name_any()))
    };
    let workers = observation.pods.iter_live_workers();
    workers.filter(|pod| (is_new(pod) || was_spare(pod)) && is_available(pod)).take(count).collect()
}
