//! Determines which workers of an incident have stopped, and when. No I/O.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{observation::RecoveryObservation, preemption};
use crate::{
    api::{Signal, StateRestore},
    kubernetes::{pod::PodExt, signals},
};

/// The current state of the workers in `spec.incident`.
pub struct Loss {
    /// The signal to store in the status.
    pub signal: Option<Signal>,
    pub detected_at: Timestamp,
    /// When the first worker stopped.
    pub stopped_at: Option<Timestamp>,
    pub stopped_count: usize,
    /// Whether a worker is still running although it or its node has a signal.
    pub has_running_worker_at_risk: bool,
    pub are_all_pods_deleted: bool,
}

impl Loss {
    pub fn from_observation(
        restore: &StateRestore,
        observation: &RecoveryObservation,
        now: Timestamp,
    ) -> Self {
        let workers = observation.pods.workers.iter();
        let pods: Vec<_> =
            workers.filter(|pod| restore.has_lost_worker(&pod.uid().unwrap_or_default())).collect();
        let running_pods: Vec<_> = pods.iter().filter(|pod| pod.is_live()).collect();
        let stopped_count = restore.spec.incident.workers.len() - running_pods.len();

        let detected_at = restore.creation_timestamp().map_or(now, |time| time.0);
        let recorded_stop_time =
            restore.status.as_ref().and_then(|status| status.timeline.worker_stopped.as_ref());
        let stopped_at = recorded_stop_time.map(|time| time.0).or_else(|| {
            // A pod that is already deleted in the first reconcile stopped when the StateRestore was created.
            let default_time = if restore.status.is_none() { detected_at } else { now };
            (stopped_count > 0)
                .then(|| pods.iter().filter_map(|pod| get_stop_time(pod)).min().unwrap_or(default_time))
        });
        let has_signal =
            |pod: &Pod| observation.signal.is_some() || signals::find_worker_loss_cause(pod).is_some();
        Self {
            signal: preemption::merge_signals(restore.signal(), observation.signal.as_ref()),
            has_running_worker_at_risk: running_pods.iter().any(|pod| has_signal(pod)),
            are_all_pods_deleted: pods.is_empty(),
            detected_at,
            stopped_at,
            stopped_count,
        }
    }

    /// Returns zero if no worker has stopped.
    pub fn compute_time_since_stop(&self, now: Timestamp) -> SignedDuration {
        self.stopped_at.map_or(SignedDuration::ZERO, |stopped_at| now.duration_since(stopped_at))
    }
}

/// Returns the start of the pod's grace period, whose end is the deletion timestamp.
fn get_stop_time(pod: &Pod) -> Option<Timestamp> {
    let grace_period = SignedDuration::from_secs(pod.metadata.deletion_grace_period_seconds.unwrap_or(0));
    let time = pod.metadata.deletion_timestamp.as_ref()?.0.checked_sub(grace_period).ok()?;
    // With a grace period above 292 years, the API server overflows when it computes the deletion timestamp.
    Some(time).filter(|time| pod.creation_timestamp().is_none_or(|created| created.0 <= *time))
}
