//! Accessors for a pod, and the subset of its fields that the operator caches.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Affinity, NodeAffinity, Pod, PodSpec, PodStatus};
use kube::ResourceExt;

use crate::api::names::{
    CSI_DRIVER, DISK_DENIAL_ANNOTATION, DO_NOT_DISRUPT_ANNOTATION, MEMORY_ANNOTATION,
    MEMORY_DENIAL_ANNOTATION, RESERVE_DENIAL_ANNOTATION, RESERVE_VARIABLE, VERSION_ANNOTATION,
};

const RETAINED_ANNOTATIONS: [&str; 6] = [
    VERSION_ANNOTATION,
    DO_NOT_DISRUPT_ANNOTATION,
    MEMORY_ANNOTATION,
    MEMORY_DENIAL_ANNOTATION,
    RESERVE_DENIAL_ANNOTATION,
    DISK_DENIAL_ANNOTATION,
];
const RETAINED_VARIABLES: [&str; 2] = ["LD_PRELOAD", RESERVE_VARIABLE];

pub trait PodExt {
    fn node_name(&self) -> Option<&str>;
    /// Whether the pod has neither terminated nor been marked for deletion.
    fn is_live(&self) -> bool;
    /// Whether the condition has the status `True`.
    fn has_condition(&self, condition_type: &str) -> bool;
    /// Returns the latest start time of a container, or `None` if none has ever started.
    fn started_at(&self) -> Option<Timestamp>;
}

impl PodExt for Pod {
    fn node_name(&self) -> Option<&str> {
        self.spec.as_ref()?.node_name.as_deref()
    }

    fn is_live(&self) -> bool {
        let phase = self.status.as_ref().and_then(|status| status.phase.as_deref());
        self.metadata.deletion_timestamp.is_none() && !matches!(phase, Some("Failed" | "Succeeded"))
    }

    fn has_condition(&self, condition_type: &str) -> bool {
        let mut conditions = self.status.iter().flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|condition| condition.type_ == condition_type && condition.status == "True")
    }

    fn started_at(&self) -> Option<Timestamp> {
        let containers = self.status.as_ref()?.container_statuses.iter().flatten();
        let states = containers.flat_map(|container| container.state.iter().chain(&container.last_state));
        let start_times = states.filter_map(|state| match (&state.running, &state.terminated) {
            (Some(running), _) => running.started_at.as_ref(),
            (_, terminated) => terminated.as_ref()?.started_at.as_ref(),
        });
        start_times.map(|time| time.0).max()
    }
}

/// Removes the fields that no reconciler reads, which make up most of a pod.
pub fn strip_unused_fields(mut pod: Pod) -> Pod {
    pod.annotations_mut().retain(|key, _| RETAINED_ANNOTATIONS.contains(&key.as_str()));
    pod.spec.iter_mut().for_each(strip_spec);
    pod.status.iter_mut().for_each(strip_status);
    pod
}

fn strip_spec(spec: &mut PodSpec) {
    spec.affinity = spec.affinity.take().and_then(extract_required_node_affinity);
    spec.topology_spread_constraints = None;
    if let Some(volumes) = &mut spec.volumes {
        volumes.retain(|volume| volume.csi.as_ref().is_some_and(|csi| csi.driver == CSI_DRIVER));
        volumes.truncate(1);
    }
    for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
        if let Some(env) = &mut container.env {
            env.retain(|variable| RETAINED_VARIABLES.contains(&variable.name.as_str()));
        }
        (container.volume_mounts, container.lifecycle) = (None, None);
        (container.liveness_probe, container.readiness_probe, container.startup_probe) = (None, None, None);
    }
}

fn extract_required_node_affinity(affinity: Affinity) -> Option<Affinity> {
    let required = affinity.node_affinity?.required_during_scheduling_ignored_during_execution?;
    let node_affinity = NodeAffinity {
        required_during_scheduling_ignored_during_execution: Some(required),
        ..NodeAffinity::default()
    };
    Some(Affinity { node_affinity: Some(node_affinity), ..Affinity::default() })
}

fn strip_status(status: &mut PodStatus) {
    status.init_container_statuses = None;
    for condition in status.conditions.iter_mut().flatten() {
        (condition.last_transition_time, condition.message) = (None, None);
    }
    for container in status.container_statuses.iter_mut().flatten() {
        (container.volume_mounts, container.resources, container.allocated_resources) = (None, None, None);
    }
}
