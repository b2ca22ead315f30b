//! The free capacity of a ResourceQuota.

use k8s_openapi::api::core::v1::{Container, Pod, ResourceQuota};
use kube::ResourceExt;

use super::increase::{Bound, Increase, get_pod_total};
use crate::api::{ByteSize, names::MEMORY_RESOURCE, parse_quantity};

pub(super) fn find_denial(quota: &ResourceQuota, increase: &Increase) -> Option<String> {
    list_free_sizes(quota, increase.mutated, increase.resource).into_iter().find_map(|(key, bound, free)| {
        let total = increase.get_raised_total(bound).filter(|total| *total > free)?;
        Some(format!("{key} would rise to {total}, and ResourceQuota {} has {free} free", quota.name_any()))
    })
}

/// Returns by how many bytes the memory of all `pods` exceeds what is free in `quota`, or 0 if they fit.
pub fn get_memory_deficit(quota: &ResourceQuota, pods: &[&Pod]) -> u64 {
    let pods: Vec<_> = pods.iter().filter(|pod| is_in_scope(quota, pod)).collect();
    let free_sizes = pods.first().map(|pod| list_free_sizes(quota, pod, MEMORY_RESOURCE)).unwrap_or_default();
    let get_deficit = |(_, bound, free): (String, Bound, ByteSize)| {
        let sizes = pods.iter().map(|pod| get_pod_total(pod, bound, MEMORY_RESOURCE).0);
        sizes.fold(0, u64::saturating_add).saturating_sub(free.0)
    };
    free_sizes.into_iter().map(get_deficit).max().unwrap_or(0)
}

/// Returns how many more pods like `pod` fit in the CPU, memory and pod count that are free in `quota`.
pub fn count_admissible_pods(quota: &ResourceQuota, pod: &Pod) -> usize {
    let Some(status) = quota.status.as_ref().filter(|_| is_in_scope(quota, pod)) else { return usize::MAX };
    let count_for_key = |key: &String| {
        let [hard, used] =
            [&status.hard, &status.used].map(|sizes| parse_quantity(&sizes.as_ref()?.get(key)?.0));
        let (free, charge) = (hard? - used.unwrap_or(0.0), get_charge(pod, key));
        // The epsilon compensates for rounding, because millicores are not exact in binary floating point.
        (charge > 0.0).then(|| (free / charge + 1e-9) as usize)
    };
    status.hard.iter().flat_map(|hard| hard.keys()).filter_map(count_for_key).min().unwrap_or(usize::MAX)
}

/// Returns the amount that the containers of `pod` add to the quota key `key`.
fn get_charge(pod: &Pod, key: &str) -> f64 {
    if matches!(key, "pods" | "count/pods") {
        return 1.0;
    }
    let get_amount = |container: &Container| {
        let resources = container.resources.as_ref()?;
        let quantity = match key.strip_prefix("limits.") {
            Some(name) => resources.limits.as_ref()?.get(name),
            None => resources.requests.as_ref()?.get(key.trim_start_matches("requests.")),
        };
        parse_quantity(&quantity?.0)
    };
    pod.spec.iter().flat_map(|spec| &spec.containers).filter_map(get_amount).sum()
}

/// Returns each key of `quota` that limits the `resource` of `pod`, with `hard` minus `used`.
fn list_free_sizes(quota: &ResourceQuota, pod: &Pod, resource: &str) -> Vec<(String, Bound, ByteSize)> {
    let keys = [
        (resource.to_owned(), Bound::Request),
        (format!("requests.{resource}"), Bound::Request),
        (format!("limits.{resource}"), Bound::Limit),
    ];
    let get_free_size = |(key, bound): (String, Bound)| {
        // The API server enforces the status, which can lag behind the spec.
        let status = quota.status.as_ref()?;
        let [hard, used] =
            [&status.hard, &status.used].map(|sizes| sizes.as_ref()?.get(&key)?.0.parse::<ByteSize>().ok());
        Some((key, bound, ByteSize(hard?.0.saturating_sub(used.unwrap_or_default().0))))
    };
    keys.into_iter().filter_map(get_free_size).filter(|_| is_in_scope(quota, pod)).collect()
}

fn is_in_scope(quota: &ResourceQuota, pod: &Pod) -> bool {
    let (Some(quota), Some(pod)) = (&quota.spec, &pod.spec) else { return true };
    let priority_class = pod.priority_class_name.as_ref().filter(|name| !name.is_empty());
    let matches_scope = |scope: &str, operator: &str, values: &[String]| match (scope, operator) {
        ("Terminating", _) => pod.active_deadline_seconds.is_some(),
        ("NotTerminating", _) => pod.active_deadline_seconds.is_none(),
        ("BestEffort" | "VolumeAttributesClass", _) => false,
        ("PriorityClass", "In") => priority_class.is_some_and(|name| values.contains(name)),
        ("PriorityClass", "NotIn") => priority_class.is_none_or(|name| !values.contains(name)),
        ("PriorityClass", "DoesNotExist") => priority_class.is_none(),
        ("PriorityClass", _) => priority_class.is_some(),
        // Assuming that any other scope applies can only withhold an addition.
        _ => true,
    };
    let mut expressions =
        quota.scope_selector.iter().flat_map(|selector| selector.match_expressions.iter().flatten());
    quota.scopes.iter().flatten().all(|scope| matches_scope(scope, "Exists", &[]))
        && expressions.all(|rule| {
            matches_scope(&rule.scope_name, &rule.operator, rule.values.as_deref().unwrap_or_default())
        })
}
