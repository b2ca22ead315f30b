//! Decides whether a worker gets the reserve slots that its engine planned, and records that in the pod.

use serde_json::Value;

use super::environment;
use crate::{
    api::names::{MEMORY_ANNOTATION, RESERVE_DENIAL_ANNOTATION, RESERVE_VARIABLE},
    engine::ReserveSlots,
};

/// Returns `planned`, or the reason why the worker cannot have it. `denial` says why its memory is not available.
pub fn grant_reserve_slots(
    planned: Result<ReserveSlots, String>,
    has_hook: bool,
    denial: Option<&str>,
) -> Result<ReserveSlots, String> {
    let slots = planned?;
    match denial {
        _ if !has_hook => Err("the pod has no hook, because the profile's ConfigMap could not be written; \
                               allow that ConfigMap and replace the pod"
            .to_owned()),
        Some(cause) => Err(format!(
            "the memory for reserve slots was not available: {cause}; provide that memory or make the \
             worker smaller, and replace the pod"
        )),
        None => Ok(slots),
    }
}

/// Sets the hook's variable, or annotates `pod` with the reason. `pod` already has its final memory size.
pub fn record_reserve_slots(pod: &mut Value, container_index: usize, slots: Result<ReserveSlots, String>) {
    let annotations = &mut pod["metadata"]["annotations"];
    match slots {
        Err(reason) => annotations[RESERVE_DENIAL_ANNOTATION] = reason.into(),
        Ok(_) if annotations.get(MEMORY_ANNOTATION).is_none() => {
            annotations[RESERVE_DENIAL_ANNOTATION] =
                "the container has no memory limit to add reserve slots to; set resources.limits.memory"
                    .into();
        }
        Ok(slots) => {
            // A pod template has the annotation.
            if let Some(annotations) = annotations.as_object_mut() {
                annotations.remove(RESERVE_DENIAL_ANNOTATION);
            }
            let container = &mut pod["spec"]["containers"][container_index];
            environment::set_variable(container, RESERVE_VARIABLE, &slots.variable_value);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::{
        fixtures::{build_profile, build_timestamp, build_worker_with},
        mutation::{Platform, mutate_pod_unconstrained},
    };

    #[test]
    fn reserve_shortage_removes_only_the_memory_of_reserve_slots() {
        let container =
            json!({"name": "flink", "args": ["taskmanager"], "resources": {"limits": {"memory": "2Gi"}}});
        let worker = json!(*build_worker_with("a", "n1", json!({"spec": {"containers": [container]}})));
        let config = [("config.yaml".to_owned(), "taskmanager.memory.process.size: 2g".to_owned())].into();
        let get_memory_limit = |time| {
            let job =
                json!({"name": "web", "workers": 1, "workersWithJemalloc": 1, "reserveShortageTime": time});
            let profile = build_profile(json!({"status": {"jobs": [job]}}));
            let mutated =
                mutate_pod_unconstrained(&profile, &worker, Some(&config), &Platform::default()).unwrap();
            mutated.pod["spec"]["containers"][0]["resources"]["limits"]["memory"].clone()
        };
        assert_eq!([None, Some(build_timestamp(0))].map(get_memory_limit), ["2508Mi", "2304Mi"]);
    }
}
