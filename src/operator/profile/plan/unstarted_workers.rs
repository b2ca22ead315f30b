//! Selects the workers that cannot start on their nodes, so that the engine replaces them.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;

use super::job_input::JobInput;
use crate::{
    api::{Severity, StateStoreProfile},
    kubernetes::pod::PodExt,
    mutation::has_agent_volume,
    operator::profile::observation::{AGENT_STARTUP_TIMEOUT, ProfileObservation},
};

/// Limits the deletion rate when an engine puts every replacement on the same unusable node.
const REJECTED_MOUNT_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);
/// A live kubelet reports a new pod within about a second.
const ACKNOWLEDGEMENT_TIMEOUT: SignedDuration = SignedDuration::from_secs(3);

pub fn list_mount_blocked_workers(job: &JobInput) -> Vec<Arc<Pod>> {
    let workers = job.pods.iter_live_workers();
    workers.filter(|pod| is_mount_blocked(job.profile, job.observed, pod, job.now)).cloned().collect()
}

/// Returns whether `pod` cannot mount its volume on its node, while a replacement could start.
fn is_mount_blocked(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
    pod: &Pod,
    now: Timestamp,
) -> bool {
    let Some(node) = pod.node_name().filter(|_| has_agent_volume(pod) && pod.started_at().is_none()) else {
        return false;
    };
    let timeout =
        if observed.reports.contains_key(node) { REJECTED_MOUNT_TIMEOUT } else { AGENT_STARTUP_TIMEOUT };
    // The kubelet creates the pod's sandbox only after its volumes are mounted.
    !pod.has_condition("PodReadyToStartContainers")
        && observed.get_usable_disk(profile, node).is_none()
        // The pod's age would include its wait for an autoscaler to add the node.
        && get_acknowledgement_time(pod).is_some_and(|time| now.duration_since(time) > timeout)
        && (observed.list_eligible_nodes(profile, Some(pod)).next().is_some() || profile.leaves_workers_unchanged())
}

/// Returns the workers that are bound to a dead node whose kubelet never saw them.
///
/// Only a kubelet completes a graceful deletion, and Flink replaces a pod only after it is removed, so these
/// need a forced deletion. That is safe because a kubelet sets `status.startTime` before it mounts a volume
/// or starts a container. A pod with a `startTime` may be running behind a partition and is never returned.
pub fn list_stranded_workers(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
    now: Timestamp,
) -> Vec<Arc<Pod>> {
    let is_stranded = |pod: &&Arc<Pod>| {
        let Some(node) = pod.node_name() else { return false };
        let is_node_lost = observed.signals.get(node).is_some_and(|signal| signal.severity == Severity::Gone);
        // Admission reads the stored status. Until that names the node, a replacement could be scheduled on it.
        let is_avoided = || {
            let mut nodes = profile.status.iter().flat_map(|status| &status.nodes);
            nodes.any(|status| status.name == node && !status.usable)
        };
        let has_alternative = || {
            observed
                .list_eligible_nodes(profile, Some(pod))
                .any(|(name, _)| !observed.unreachable_nodes.contains_key(name))
        };
        let created = pod.metadata.creation_timestamp.as_ref();
        get_acknowledgement_time(pod).is_none()
            && pod
                .status
                .as_ref()
                .is_none_or(|status| status.container_statuses.iter().flatten().next().is_none())
            && created.is_some_and(|time| now.duration_since(time.0) > ACKNOWLEDGEMENT_TIMEOUT)
            && (is_node_lost
                || observed.unreachable_nodes.contains_key(node) && is_avoided() && has_alternative())
    };
    observed.jobs.values().flat_map(|pods| &pods.workers).filter(is_stranded).cloned().collect()
}

fn get_acknowledgement_time(pod: &Pod) -> Option<Timestamp> {
    Some(pod.status.as_ref()?.start_time.as_ref()?.0)
}
