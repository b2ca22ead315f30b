//! The requests and limits of a pod before and after mutation.

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};

use crate::api::ByteSize;

/// The increase of one resource from the `original` pod to the `mutated` one.
pub struct Increase<'a> {
    pub original: &'a Pod,
    pub mutated: &'a Pod,
    pub resource: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    Request,
    Limit,
}

impl Increase<'_> {
    /// Returns the mutated pod's total, if it exceeds the original pod's.
    pub fn get_raised_total(&self, bound: Bound) -> Option<ByteSize> {
        let [before, after] =
            [self.original, self.mutated].map(|pod| get_pod_total(pod, bound, self.resource));
        (after > before).then_some(after)
    }
}

pub fn get_size(resources: &ResourceRequirements, bound: Bound, resource: &str) -> Option<ByteSize> {
    let sizes = if bound == Bound::Request { &resources.requests } else { &resources.limits };
    sizes.as_ref()?.get(resource)?.0.parse().ok()
}

pub fn get_container_size(container: &Container, bound: Bound, resource: &str) -> ByteSize {
    container
        .resources
        .as_ref()
        .and_then(|resources| get_size(resources, bound, resource))
        .unwrap_or_default()
}

/// Returns the sum of the containers and sidecars or the largest init container, plus the pod's overhead.
pub fn get_pod_total(pod: &Pod, bound: Bound, resource: &str) -> ByteSize {
    let Some(spec) = &pod.spec else { return ByteSize(0) };
    let get_bytes = |container| get_container_size(container, bound, resource).0;
    let init_containers = spec.init_containers.iter().flatten();
    let sidecars = init_containers.clone().filter(|container| container.restart_policy.is_some());
    let running = spec.containers.iter().chain(sidecars).map(get_bytes).fold(0, u64::saturating_add);
    let overhead = spec.overhead.as_ref().and_then(|sizes| sizes.get(resource)?.0.parse::<ByteSize>().ok());
    ByteSize(
        init_containers.map(get_bytes).fold(running, u64::max).saturating_add(overhead.unwrap_or_default().0),
    )
}
