//! The RocksDB options of each preset. docs/performance.md has their measurements.

use crate::api::{ByteSize, Compaction, Preset, RocksDb};

/// These write buffers absorb a burst until the disk catches up. They are few and large, because the memtable
/// limit can seal a buffer early but cannot limit how many buffers wait for their flush.
const BURST_BUFFERS: [(&str, u64); 3] = [
    ("buffer.setWriteBufferSize", 256 << 20),
    ("buffer.setMaxWriteBufferNumber", 3),
    // By default, Flink 1.20's RocksDB allocates an eighth of the buffer up front, for each column family.
    ("buffer.setArenaBlockSize", 1 << 20),
];
/// More sorted runs make wider merges, so each byte is rewritten less often and flushes get more disk bandwidth.
const LATE_COMPACTION: [(&str, u64); 3] = [
    ("column.setLevel0FileNumCompactionTrigger", 12),
    ("column.setLevel0SlowdownWritesTrigger", 48),
    ("column.setLevel0StopWritesTrigger", 64),
];

/// Returns the hook's setters for the preset's options that `RocksDb` has no field for.
pub fn list_setters(user_fields: &RocksDb) -> impl Iterator<Item = (&'static str, u64)> + use<> {
    let is_heavy_writes = user_fields.preset == Some(Preset::HeavyWrites);
    let has_user_buffers = has_memory_fields(user_fields)
        || user_fields.settings.keys().any(|key| key.to_lowercase().contains("writebuffer"));
    let is_universal = user_fields.compaction != Some(Compaction::Level)
        && user_fields.settings.keys().all(|key| !key.ends_with("compaction.style"));
    let buffers = (is_heavy_writes && !has_user_buffers).then_some(BURST_BUFFERS);
    buffers.into_iter().chain((is_heavy_writes && is_universal).then_some(LATE_COMPACTION)).flatten()
}

/// Returns whether `user_fields` sets any field that divides the memory budget.
fn has_memory_fields(user_fields: &RocksDb) -> bool {
    user_fields.write_buffer_ratio.or(user_fields.high_priority_ratio).is_some()
        || user_fields.block_cache_size.or(user_fields.write_buffer_size).is_some()
        || user_fields.write_buffer_count.is_some()
}

/// Returns `balanced` with the fields of the preset that `user_fields` selects. The preset's memory fields are
/// omitted if `user_fields` has any, because their sum could exceed the budget.
pub fn build_fields(user_fields: &RocksDb, balanced: RocksDb) -> RocksDb {
    let can_divide_budget = !has_memory_fields(user_fields);
    let get_ratio = |ratio: f64| can_divide_budget.then_some(ratio);
    match user_fields.preset.unwrap_or_default() {
        Preset::Balanced => balanced,
        Preset::PointLookup => {
            RocksDb { write_buffer_ratio: get_ratio(0.3), high_priority_ratio: get_ratio(0.5), ..balanced }
        }
        Preset::HeavyWrites => RocksDb {
            write_buffer_ratio: get_ratio(0.7),
            background_threads: Some(4),
            compaction: Some(Compaction::Universal),
            ..balanced
        },
        Preset::LowMemory => RocksDb {
            write_buffer_size: can_divide_budget.then_some(ByteSize::mebibytes(16)),
            block_size: Some(ByteSize(16 << 10)),
            high_priority_ratio: get_ratio(0.3),
            ..balanced
        },
    }
}
