//! Applies a profile without the additions that the cluster cannot grant.

use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::{
    error::MutationError,
    mutate::{MutatedPod, mutate_pod},
    platform::{Constraints, Platform},
};
use crate::{
    api::{
        StateStoreProfile,
        names::{DISK_RESOURCE, EPHEMERAL_STORAGE, MEMORY_RESOURCE},
    },
    engine::ConfigFiles,
};

/// Calls [`mutate_pod`], and adds denials to `constraints` until the pod fits. The reserve slots are dropped before
/// the other added memory.
///
/// `find_denial` receives the original pod, a mutated pod and the name of a resource.
pub fn mutate_within_capacity(
    profile: &StateStoreProfile,
    original: &Value,
    config: Option<&ConfigFiles>,
    platform: &Platform,
    mut constraints: Constraints,
    find_denial: impl Fn(&Pod, &Pod, &str) -> Option<String>,
) -> Result<MutatedPod, MutationError> {
    let original_pod: Pod = serde_path_to_error::deserialize(original)?;
    let mutate = |constraints: &Constraints| -> Result<(Pod, MutatedPod), MutationError> {
        let mutated = mutate_pod(profile, original, config, platform, constraints)?;
        Ok((serde_path_to_error::deserialize(&mutated.pod)?, mutated))
    };
    let (pod, mutated) = mutate(&constraints)?;
    constraints.disk_denial = [EPHEMERAL_STORAGE, DISK_RESOURCE]
        .into_iter()
        .find_map(|resource| find_denial(&original_pod, &pod, resource));
    constraints.reserve_denial = find_denial(&original_pod, &pod, MEMORY_RESOURCE);
    if constraints.disk_denial.is_none() && constraints.reserve_denial.is_none() {
        return Ok(mutated);
    }
    let (pod, mutated) = mutate(&constraints)?;
    constraints.memory_denial = find_denial(&original_pod, &pod, MEMORY_RESOURCE);
    if constraints.memory_denial.is_none() {
        return Ok(mutated);
    }
    mutate_pod(profile, original, config, platform, &constraints)
}
