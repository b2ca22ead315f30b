//! One SELinux level for all pods that share a job's directory.
//!
//! Where SELinux is enabled, the runtime gives each pod random categories, and relabels a writable CSI volume
//! recursively whenever a container starts. Pods with different levels would lock each other out. Nodes without
//! SELinux ignore the level.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use kube::ResourceExt;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::api::StateStoreProfile;

/// The categories are c0 to c1023. Each of a level's four comes from its own quarter of them.
const CATEGORY_RANGE_SIZE: usize = 256;
/// A runtime assigns two categories, so no pod with an automatic level dominates a level of four.
const CATEGORY_COUNT: usize = 4;

/// Returns the level for the pods of `profile` that specify none.
pub fn derive_level(profile: &StateStoreProfile) -> String {
    let digest =
        Sha256::digest(format!("{}/{}", profile.namespace().unwrap_or_default(), profile.name_any()));
    let categories: Vec<_> = (0..CATEGORY_COUNT)
        .map(|index| format!("c{}", index * CATEGORY_RANGE_SIZE + usize::from(digest[index])))
        .collect();
    format!("s0:{}", categories.join(","))
}

/// Returns the level that `container` or its `pod` specifies.
pub fn get_level<'a>(pod: &'a PodSpec, container: &'a Container) -> Option<&'a str> {
    let container_options =
        container.security_context.as_ref().and_then(|context| context.se_linux_options.as_ref());
    let pod_options = pod.security_context.as_ref().and_then(|context| context.se_linux_options.as_ref());
    let mut levels =
        container_options.into_iter().chain(pod_options).filter_map(|options| options.level.as_deref());
    levels.find(|level| !level.is_empty())
}

/// Gives the container at `container_index` of the pod `spec` the level `default_level`, unless it or the pod has one.
pub fn set_default_level(spec: &mut Value, container_index: usize, default_level: &str) {
    let read_level = |parent: &Value| {
        let level = parent["securityContext"]["seLinuxOptions"]["level"].as_str();
        level.filter(|level| !level.is_empty()).map(str::to_owned)
    };
    if read_level(&spec["containers"][container_index]).is_some() {
        return;
    }
    let level = read_level(spec).unwrap_or_else(|| {
        spec["securityContext"]["seLinuxOptions"]["level"] = default_level.into();
        force_recursive_relabeling(spec);
        default_level.to_owned()
    });
    // A container's options replace the pod's as a whole.
    if let Some(Value::Object(options)) =
        spec["containers"][container_index].pointer_mut("/securityContext/seLinuxOptions")
    {
        options.insert("level".to_owned(), level.into());
    }
}

/// With a level, the kubelet may mount a claim with `-o context`, and then denies that claim to the node's pods
/// that have no level, such as the coordinator.
fn force_recursive_relabeling(spec: &mut Value) {
    let mut volumes = spec["volumes"].as_array().into_iter().flatten();
    if volumes.any(|volume| volume["persistentVolumeClaim"].is_object())
        && spec["securityContext"]["seLinuxChangePolicy"].is_null()
    {
        spec["securityContext"]["seLinuxChangePolicy"] = "Recursive".into();
    }
}
