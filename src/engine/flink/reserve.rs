//! A TaskManager's reserve slots, in which it runs the partitions of a lost TaskManager. No I/O.

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;

use super::{
    config::{BACKEND_KEYS, JobConfig},
    memory::ProcessMemory,
};
pub use crate::api::names::RESERVE_VARIABLE;
use crate::{
    api::{
        ByteSize, MemoryPart, RESERVE_MANAGED_PART, RESERVE_NETWORK_PART, names::RESERVE_DENIAL_ANNOTATION,
        truncate_message,
    },
    engine::{ConfigureInput, ReserveSlots},
};

const MIB: u64 = 1 << 20;
const SLOT_COUNT_KEY: &str = "taskmanager.numberOfTaskSlots";
/// The official image's entry point writes this variable to the configuration file, as `SLOT_COUNT_KEY`.
const SLOT_COUNT_VARIABLE: &str = "TASK_MANAGER_NUMBER_OF_TASK_SLOTS";
/// The hash table of one SQL window operator starts at 1 MiB, and gets only a fraction of its slot's memory.
const MIN_SLOT_MANAGED_SIZE: ByteSize = ByteSize::mebibytes(4);

/// Returns the number of reserve slots that `worker` got at admission, or the reason why it got none.
pub fn get_reserve_slot_count(worker: &Pod) -> Result<usize, String> {
    let containers = worker.spec.iter().flat_map(|spec| &spec.containers);
    let variables = containers.flat_map(|container| container.env.iter().flatten());
    let value = variables
        .rev()
        .find(|variable| variable.name == RESERVE_VARIABLE)
        .and_then(|variable| variable.value.as_ref());
    let count = value.and_then(|value| value.split(' ').next()?.parse().ok());
    count.ok_or_else(|| match worker.annotations().get(RESERVE_DENIAL_ANNOTATION) {
        Some(reason) => truncate_message(reason),
        None => "the pod was admitted without reserve slots; its replacement gets them".to_owned(),
    })
}

/// Returns the reserve slots of the TaskManager in `container`, or the cause and the fix if it can have none.
pub(super) fn plan_reserve_slots(
    input: &ConfigureInput,
    container: &Container,
    config: &JobConfig,
    is_state_on_heap: bool,
) -> Result<ReserveSlots, String> {
    let has_value = |keys, value| config.get(keys).is_some_and(|actual| actual.eq_ignore_ascii_case(value));
    let exclusions = [
        (
            !input.spec.recovery.is_takeover_enabled(),
            "recovery.takeover was false or recovery.standbyNodes was 0 when the pod was created; remove that field and \
             replace the pod",
        ),
        (
            input.is_template,
            "the pod was created from a template, which cannot size reserve slots; enable the webhook",
        ),
        (
            is_state_on_heap,
            "the job's state is on the heap, which has no space for more partitions; set state.backend.type to rocksdb",
        ),
        (
            has_value(BACKEND_KEYS, "forst"),
            "the ForSt backend needs a cache of its own in each slot; set state.backend.type to rocksdb",
        ),
        (
            has_value(&["scheduler-mode"], "reactive"),
            "scheduler-mode is reactive, in which removing a TaskManager scales the job in; remove that setting",
        ),
    ];
    if let Some((_, reason)) = exclusions.into_iter().find(|(applies, _)| *applies) {
        return Err(reason.to_owned());
    }
    let process = ProcessMemory::from_config(config).ok_or(
        "the TaskManager's memory layout is unknown; set taskmanager.memory.process.size in the job's \
         ConfigMap or in FLINK_PROPERTIES",
    )?;
    let slot_count = read_slot_count(container, config, input.config.is_some()).ok_or_else(|| {
        format!("the TaskManager's slot count is unknown; set {SLOT_COUNT_KEY} to a positive number")
    })?;
    size_reserve_slots(&process, slot_count.into())
}

fn read_slot_count(container: &Container, config: &JobConfig, has_config_map: bool) -> Option<u16> {
    // The entry point cannot write to a configuration file that is mounted from a ConfigMap.
    let mut variables = container.env.iter().flatten().filter(|_| !has_config_map);
    let variable = variables.rfind(|variable| variable.name == SLOT_COUNT_VARIABLE);
    let text = match (config.get(&[SLOT_COUNT_KEY]), variable) {
        (Some(text), _) => text,
        (None, Some(variable)) => variable.value.as_deref()?,
        (None, None) => "1",
    };
    text.trim_matches(['\'', '"']).parse().ok().filter(|count| *count > 0)
}

/// The reserve has the network and managed memory of half of the `slot_count` regular slots, up to a tenth of the
/// process size. Network memory comes first, because a task fails without its buffers.
fn size_reserve_slots(process: &ProcessMemory, slot_count: u64) -> Result<ReserveSlots, String> {
    let get_desired_mebibytes = |bytes: u64| bytes / MIB * slot_count.div_ceil(2) / slot_count;
    let max_mebibytes = MemoryPart::sum_bytes(&process.list_parts()) / 10 / MIB;
    let network_mebibytes = get_desired_mebibytes(process.network).min(max_mebibytes * 3 / 4);
    let managed_mebibytes = get_desired_mebibytes(process.managed).min(max_mebibytes - network_mebibytes);
    let (network_bytes, managed_bytes) = (network_mebibytes * MIB, managed_mebibytes * MIB);

    let reserve_count = 2 * slot_count;
    let slot_managed_bytes = managed_bytes / reserve_count;
    // A job without managed memory has no operator that needs any.
    if process.managed > 0 && slot_managed_bytes < MIN_SLOT_MANAGED_SIZE.0 {
        return Err(format!(
            "each of {reserve_count} reserve slots would have {} of managed memory, and needs \
             {MIN_SLOT_MANAGED_SIZE}; raise the TaskManager's process and managed sizes, or lower {SLOT_COUNT_KEY}",
            ByteSize(slot_managed_bytes).format_rounded()
        ));
    }
    Ok(ReserveSlots {
        variable_value: format!("{reserve_count} {slot_managed_bytes} {network_bytes}"),
        parts: vec![
            MemoryPart::new(RESERVE_NETWORK_PART, network_bytes),
            MemoryPart::new(RESERVE_MANAGED_PART, managed_bytes),
        ],
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{fixtures::build_worker_with, kubernetes::pod::strip_unused_fields};

    #[test]
    fn cached_pod_retains_its_slot_count_or_denial() {
        let read_cached = |patch| {
            get_reserve_slot_count(&strip_unused_fields(Pod::clone(&build_worker_with("a", "n1", patch))))
        };
        let container = json!({"name": "flink", "env": [{"name": RESERVE_VARIABLE, "value": "4 1 1"}]});
        assert_eq!(read_cached(json!({"spec": {"containers": [container]}})), Ok(4));
        let annotations = json!({RESERVE_DENIAL_ANNOTATION: "no quota"});
        assert_eq!(
            read_cached(json!({"metadata": {"annotations": annotations}})),
            Err("no quota".to_owned())
        );
    }
}
