//! Raises a worker's memory request and limit by the memory that the engine's memory model does not include.

use serde::Deserialize;
use serde_json::Value;

use super::environment;
use crate::{
    api::{
        ByteSize, HEADROOM_PART, MIN_HEADROOM, Memory, MemoryPart, MemoryPlan, Preset, ProfileSpec,
        names::{MEMORY_ANNOTATION, MEMORY_DENIAL_ANNOTATION, MEMORY_RESOURCE},
    },
    engine::{LargerHeap, WorkerMemory},
};

pub const SHORTAGE_CAUSE: &str = "with the added memory, a worker of the job found no node or quota";

/// Returns `spec` without the fields that need memory beyond the job's own limit.
pub fn remove_memory_additions(spec: &ProfileSpec) -> ProfileSpec {
    let mut spec = spec.clone();
    spec.memory.rocksdb = None;
    let rocksdb = &mut spec.rocksdb;
    (rocksdb.block_cache_size, rocksdb.write_buffer_size) = (None, None);
    (rocksdb.write_buffer_count, rocksdb.write_buffers_to_merge) = (None, None);
    rocksdb.preset.take_if(|preset| *preset == Preset::HeavyWrites);
    spec
}

/// Annotates `pod` with `cause` and with the plan of its original memory size, and leaves its resources unchanged.
pub fn annotate_original_plan(pod: &mut Value, container_index: usize, engine: &WorkerMemory, cause: String) {
    let resources = &pod["spec"]["containers"][container_index]["resources"];
    let get_size =
        |kind: &str| ByteSize::deserialize(&resources[kind][MEMORY_RESOURCE]).ok().filter(|size| size.0 > 0);
    let size = get_size("limits").or(get_size("requests")).unwrap_or_default();
    let mut parts = engine.engine_parts.clone();
    parts.push(MemoryPart::new(
        engine.remainder_name,
        size.0.saturating_sub(MemoryPart::sum_bytes(&engine.engine_parts)),
    ));
    parts.retain(|part| part.size.0 > 0);
    let annotations = &mut pod["metadata"]["annotations"];
    annotations[MEMORY_DENIAL_ANNOTATION] = cause.into();
    if !parts.is_empty() {
        annotations[MEMORY_ANNOTATION] = MemoryPlan(parts).to_string().into();
    }
}

/// Raises the memory limit to the total of `plan`. A later webhook, such as the Kubeflow operator's, can lower the
/// limit below that total, and so below the raised request.
pub fn restore_planned_limit(plan: &MemoryPlan, container: &mut Value) {
    if let Some(limit) = container.pointer_mut("/resources/limits/memory")
        && ByteSize::deserialize(&*limit).is_ok_and(|limit| limit < plan.total())
    {
        *limit = plan.total().to_string().into();
    }
}

/// Raises the container's memory and annotates `pod` with the plan. Returns a warning if there is no size to raise.
pub fn raise_memory(
    pod: &mut Value,
    container_index: usize,
    memory: &Memory,
    engine: &WorkerMemory,
    reserve_parts: &[MemoryPart],
) -> Option<String> {
    if !pod["metadata"]["annotations"][MEMORY_ANNOTATION].is_null() {
        return None;
    }
    let get_bytes = |kind: &str| {
        let quantity = &pod["spec"]["containers"][container_index]["resources"][kind]["memory"];
        serde_json::from_value::<ByteSize>(quantity.clone()).ok().map(|size| size.0)
    };
    // The kubelet treats a limit of 0 as no limit, and the API server rejects a request above it.
    if get_bytes("limits") == Some(0) {
        return Some(
            "resources.limits.memory is 0 (unlimited), so no memory was added for RocksDB; set a limit"
                .to_owned(),
        );
    }
    let configured = MemoryPart::sum_bytes(&engine.engine_parts);
    // A request alone may be below what the engine uses, so it cannot become the limit.
    let limit = get_bytes("limits").or(engine.is_complete.then(|| get_bytes("requests").unwrap_or(0)));
    let limit = limit.map(|limit| limit.max(configured));
    let Some(request) = get_bytes("requests").or(limit) else {
        return Some(
            "the container has no memory request or limit, so no memory was added for RocksDB; set a limit"
                .to_owned(),
        );
    };

    let original = limit.unwrap_or(request.max(configured));
    let added = MemoryPart::sum_bytes(&engine.added_parts);
    let tenth = ByteSize::mebibytes(original.saturating_add(added).div_ceil(10 << 20));
    let headroom = memory.headroom.unwrap_or(tenth.max(MIN_HEADROOM));
    let added = added.saturating_add(MemoryPart::sum_bytes(reserve_parts));
    let format_raised_size =
        |bytes: u64| ByteSize(bytes.saturating_add(added).saturating_add(headroom.0)).to_string();

    let container = &mut pod["spec"]["containers"][container_index];
    container["resources"]["requests"]["memory"] =
        format_raised_size(limit.map_or(original, |_| request)).into();
    if let Some(limit) = limit {
        container["resources"]["limits"]["memory"] = format_raised_size(limit).into();
    }
    match &engine.larger_heap {
        Some(LargerHeap::Variable(name, heap)) => environment::set_variable(container, name, heap),
        Some(LargerHeap::Override(heap)) => {
            environment::override_jvm_option(container, &format!("-Xmx{heap}"))
        }
        None => {}
    }
    let remainder_part = [MemoryPart::new(engine.remainder_name, original - configured)];
    let headroom_part = [MemoryPart::new(HEADROOM_PART, headroom.0)];
    let mut parts =
        [&engine.engine_parts[..], &remainder_part, &engine.added_parts, reserve_parts, &headroom_part]
            .concat();
    parts.retain(|part| part.size.0 > 0);
    pod["metadata"]["annotations"][MEMORY_ANNOTATION] = MemoryPlan(parts).to_string().into();
    None
}
