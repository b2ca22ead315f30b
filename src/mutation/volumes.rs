//! Adds a pod's volumes and its disk request.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{edit, error::MutationError};
use crate::api::{ByteSize, LocalDisk, MAX_DISK_SIZE, StateStoreProfile, names::*};

pub const RUNTIME_VOLUME: &str = "statestore-runtime";
const STATE_VOLUME: &str = "statestore";

/// Returns the CSI volume that holds a job's cache and working directories on a node.
pub fn build_state_volume(profile: &StateStoreProfile, job: Option<&str>) -> Value {
    let mut attributes = json!({CONTENTS_ATTRIBUTE: STATE_CONTENTS, PROFILE_ATTRIBUTE: profile.name_any()});
    if let Some(job) = job {
        attributes[JOB_ATTRIBUTE] = job.into();
    }
    if profile.spec.volume.local_disk == LocalDisk::Required {
        attributes[LOCAL_DISK_ATTRIBUTE] = LOCAL_DISK_REQUIRED.into();
    }
    json!({"name": STATE_VOLUME, "csi": {"driver": CSI_DRIVER, "volumeAttributes": attributes}})
}

/// Whether the pod mounts a volume from the node agent.
pub fn has_agent_volume(pod: &Pod) -> bool {
    let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    volumes.any(|volume| volume.csi.as_ref().is_some_and(|csi| csi.driver == CSI_DRIVER))
}

pub fn mount_state_volume(
    pod: &mut Value,
    container_index: usize,
    profile: &StateStoreProfile,
    job: Option<&str>,
    has_agent: bool,
) -> Result<(), MutationError> {
    let volume = if has_agent {
        build_state_volume(profile, job)
    } else {
        let source = get_valid_size(profile).map_or(json!({}), |size| json!({"sizeLimit": size}));
        json!({"name": STATE_VOLUME, "emptyDir": source})
    };
    mount_volume(pod, container_index, volume, STATE_MOUNT)
}

fn get_valid_size(profile: &StateStoreProfile) -> Option<ByteSize> {
    profile.spec.volume.size.filter(|size| *size <= MAX_DISK_SIZE)
}

pub fn request_disk(pod: &mut Value, container_index: usize, profile: &StateStoreProfile, has_agent: bool) {
    let resource = match has_agent {
        true => profile.status.as_ref().and_then(|status| status.disk_resource.as_deref()),
        false => Some(EPHEMERAL_STORAGE),
    };
    if let Some((resource, size)) = resource.zip(get_valid_size(profile)) {
        raise_request(&mut pod["spec"]["containers"][container_index]["resources"], resource, size);
    }
}

/// A coordinator must start on any node, so it never gets the hook from the node agent.
pub fn mount_runtime_volume(
    pod: &mut Value,
    container_index: usize,
    profile: &StateStoreProfile,
    has_agent: bool,
    is_optional: bool,
) -> Result<(), MutationError> {
    let volume = if has_agent {
        let attributes = json!({CONTENTS_ATTRIBUTE: RUNTIME_CONTENTS});
        json!({"name": RUNTIME_VOLUME, "csi": {"driver": CSI_DRIVER, "readOnly": true, "volumeAttributes": attributes}})
    } else {
        let source = json!({"name": profile.get_templates_name(), "items": [{"key": HOOK_JAR, "path": HOOK_JAR}], "optional": is_optional});
        json!({"name": RUNTIME_VOLUME, "configMap": source})
    };
    mount_volume(pod, container_index, volume, RUNTIME_MOUNT)
}

/// Raises the request for the resource `name` to at least `size`. Kubernetes rejects a limit below the request, and
/// requires an equal limit for an extended resource.
fn raise_request(resources: &mut Value, name: &str, size: ByteSize) {
    for kind in ["requests", "limits"] {
        let current = serde_json::from_value::<ByteSize>(
            resources.get(kind).and_then(|quantities| quantities.get(name)).cloned().unwrap_or_default(),
        );
        if current.map_or(kind == "requests" || name == DISK_RESOURCE, |current| current < size) {
            resources[kind][name] = size.to_string().into();
        }
    }
}

fn mount_volume(
    pod: &mut Value,
    container_index: usize,
    volume: Value,
    path: &str,
) -> Result<(), MutationError> {
    let name = volume["name"].clone();
    let mut mount = json!({"name": name, "mountPath": path});
    if volume["csi"]["readOnly"] == true {
        mount["readOnly"] = true.into();
    }
    let volumes = edit::ensure_array(&mut pod["spec"]["volumes"]);
    match volumes.iter_mut().find(|existing| existing["name"] == name) {
        None => volumes.push(volume),
        Some(existing) if existing["csi"]["driver"] == CSI_DRIVER => *existing = volume,
        Some(existing) if existing["configMap"]["items"][0]["key"] == HOOK_JAR => *existing = volume,
        Some(existing) if existing["emptyDir"].is_object() && volume["emptyDir"].is_object() => {
            *existing = volume
        }
        Some(_) => return Err(MutationError::VolumeConflict(name.to_string())),
    }
    let mounts = edit::ensure_array(&mut pod["spec"]["containers"][container_index]["volumeMounts"]);
    let has_same_path = |existing: &&Value| {
        existing["mountPath"].as_str().is_some_and(|mount_path| mount_path.trim_end_matches('/') == path)
    };
    match mounts.iter().find(has_same_path) {
        None => mounts.push(mount),
        Some(existing) if existing["name"] == name => {}
        Some(other) => return Err(MutationError::VolumeConflict(other["name"].to_string())),
    }
    Ok(())
}
