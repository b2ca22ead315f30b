//! Detects Flink's pods.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::command::StartCommand;
use crate::engine::{JobMember, Role};

pub const MAIN_CONTAINER: &str = "flink-main-container";
const CONFIG_DIRECTORY: &str = "/opt/flink/conf";

pub fn detect_member(pod: &Pod) -> Option<JobMember> {
    let containers = &pod.spec.as_ref()?.containers;
    let by_command = containers
        .iter()
        .enumerate()
        .find_map(|(index, container)| Some((StartCommand::from_container(container)?.role, index)));
    let (role, container) = by_command.or_else(|| {
        let role = match pod.labels().get("component")?.as_str() {
            "taskmanager" => Role::Worker,
            "jobmanager" => Role::Coordinator,
            _ => return None,
        };
        let main_index = containers.iter().position(|container| container.name == MAIN_CONTAINER);
        Some((role, main_index.or((containers.len() == 1).then_some(0))?))
    })?;
    let job = ["app", "app.kubernetes.io/instance", "app.kubernetes.io/name"]
        .iter()
        .find_map(|label| pod.labels().get(*label).filter(|name| !name.is_empty()).cloned());
    Some(JobMember { role, job, container_index: container })
}

pub fn find_config_map(pod: &Pod, member: &JobMember) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    let mounts = spec.containers[member.container_index].volume_mounts.as_ref()?;
    let mount = mounts.iter().find(|mount| {
        mount.name == "flink-config-volume" || mount.mount_path.trim_end_matches('/') == CONFIG_DIRECTORY
    })?;
    let volume = spec.volumes.as_ref()?.iter().find(|volume| volume.name == mount.name)?;
    Some(volume.config_map.as_ref()?.name.clone())
}

pub fn build_minimal_pod(role: Role) -> Value {
    let script = if role == Role::Worker { "kubernetes-taskmanager.sh" } else { "kubernetes-jobmanager.sh" };
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "spec": {"containers": [{"name": MAIN_CONTAINER, "args": ["bash", "-c", script]}]},
    })
}

pub fn parse_job_name(pod_name: &str) -> Option<&str> {
    pod_name.rsplit_once("-taskmanager-").map(|(cluster, _)| cluster)
}
