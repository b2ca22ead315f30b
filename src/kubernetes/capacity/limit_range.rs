//! The maximum sizes of a LimitRange.

use k8s_openapi::api::core::v1::{LimitRange, Pod};
use kube::ResourceExt;

use super::increase::{Bound, Increase, get_container_size, get_pod_total};
use crate::api::ByteSize;

pub(super) fn find_denial(range: &LimitRange, increase: &Increase) -> Option<String> {
    let resource = increase.resource;
    range.spec.iter().flat_map(|spec| &spec.limits).find_map(|rule| {
        let max: ByteSize = rule.max.as_ref()?.get(resource)?.0.parse().ok()?;
        let get_max_size = |pod: &Pod| {
            let sizes = [Bound::Request, Bound::Limit].map(|bound| match rule.type_.as_str() {
                "Pod" => Some(get_pod_total(pod, bound, resource)),
                "Container" => (pod.spec.iter().flat_map(|spec| &spec.containers))
                    .map(|container| get_container_size(container, bound, resource))
                    .max(),
                _ => None,
            });
            sizes.into_iter().flatten().max()
        };
        let (before, after) = (get_max_size(increase.original)?, get_max_size(increase.mutated)?);
        (after > before.max(max)).then(|| {
            format!("{resource} would rise to {after}, and LimitRange {} allows {max}", range.name_any())
        })
    })
}
