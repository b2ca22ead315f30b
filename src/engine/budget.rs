//! Divides a worker's RocksDB memory budget, and checks that the profile's settings fit in it.

use super::presets;
use crate::api::{ByteSize, MemoryPart, ProfileSpec, RocksDb, validation::FieldError};

/// These defaults are the same in every engine.
const DEFAULT_WRITE_RATIO: f64 = 0.5;
const DEFAULT_PRIORITY_RATIO: f64 = 0.1;
const DEFAULT_BUFFER_SIZE: ByteSize = ByteSize::mebibytes(64);
const DEFAULT_BUFFER_COUNT: i32 = 2;

/// All of a worker's RocksDB instances share one block cache of size `total`, to which memtables are charged
/// too.
pub struct MemoryBudget {
    pub total: Option<ByteSize>,
    /// The memtables' share of `total`. `None` if the profile leaves it to the engine.
    pub write_ratio: Option<f64>,
    priority_ratio: f64,
}

impl MemoryBudget {
    pub fn from_spec(spec: &ProfileSpec) -> Self {
        let (total, preset) = (spec.memory.rocksdb, presets::build_fields(&spec.rocksdb, RocksDb::default()));
        let write_ratio = spec.rocksdb.write_buffer_ratio.or(preset.write_buffer_ratio);
        let priority_ratio =
            spec.rocksdb.high_priority_ratio.or(preset.high_priority_ratio).unwrap_or(DEFAULT_PRIORITY_RATIO);
        let (total, write_ratio) = match (total, spec.rocksdb.block_cache_size) {
            (_, None) => (total, write_ratio),
            (Some(total), Some(cache)) => {
                let remaining_ratio = total.0.saturating_sub(cache.0) as f64 / total.0 as f64;
                (Some(total), write_ratio.or(Some((remaining_ratio * 1e4).floor() / 1e4)))
            }
            (None, Some(cache)) => {
                let ratio = write_ratio.unwrap_or(DEFAULT_WRITE_RATIO);
                let mebibytes = (cache.0 as f64 / (1.0 - ratio)).round() / f64::from(1 << 20);
                (Some(ByteSize::mebibytes(mebibytes.ceil() as u64)), Some(ratio))
            }
        };
        Self { total, write_ratio, priority_ratio }
    }

    fn compute_memtable_size(&self, total: ByteSize) -> ByteSize {
        total.scale(self.write_ratio.unwrap_or(DEFAULT_WRITE_RATIO))
    }

    pub fn list_parts(&self) -> Vec<MemoryPart> {
        let Some(total) = self.total else { return Vec::new() };
        let (memtables, indexes) = (self.compute_memtable_size(total).0, total.scale(self.priority_ratio).0);
        vec![
            MemoryPart::new("RocksDB memtables", memtables),
            MemoryPart::new("RocksDB indexes and filters", indexes),
            MemoryPart::new("RocksDB block cache", total.0.saturating_sub(memtables + indexes)),
        ]
    }
}

/// Returns an error for the first constraint between the memory fields of `spec` that is violated.
pub fn validate_budget(spec: &ProfileSpec) -> Option<FieldError> {
    let (rocksdb, budget) = (&spec.rocksdb, MemoryBudget::from_spec(spec));
    let build_error = |field, cause| Some(FieldError::from_rocksdb_field(field, cause));
    let count = rocksdb.write_buffer_count.unwrap_or(DEFAULT_BUFFER_COUNT);
    if let Some(merge_count) = rocksdb.write_buffers_to_merge.filter(|merge_count| *merge_count >= count) {
        let cause =
            format!("{merge_count} to merge + 1 to write to is more than the writeBufferCount of {count}");
        return build_error("writeBuffersToMerge", cause);
    }

    if let Some(total) = budget.total {
        let memtables = budget.compute_memtable_size(total);
        if let Some(cache) = rocksdb.block_cache_size {
            let memtables = memtables.max(total.scale(0.05));
            let sum = ByteSize(cache.0.saturating_add(memtables.0));
            if sum > total {
                let cause = format!(
                    "{cache} of block cache + {} of memtables = {}, but memory.rocksdb is {total}",
                    memtables.format_rounded(),
                    sum.format_rounded()
                );
                return build_error("blockCacheSize", cause);
            }
        }
        let size = rocksdb.write_buffer_size.unwrap_or(DEFAULT_BUFFER_SIZE);
        let sum = ByteSize(size.0.saturating_mul(count.unsigned_abs().into()));
        if (rocksdb.write_buffer_size.is_some() || rocksdb.write_buffer_count.is_some()) && sum > memtables {
            let cause = format!(
                "{count} write buffers x {size} = {sum}, but memtables have {} of RocksDB's {total}; \
                 raise memory.rocksdb or writeBufferRatio",
                memtables.format_rounded()
            );
            return build_error(
                rocksdb.write_buffer_size.map_or("writeBufferCount", |_| "writeBufferSize"),
                cause,
            );
        }
    }

    let (write, priority) = (budget.write_ratio.unwrap_or(DEFAULT_WRITE_RATIO), budget.priority_ratio);
    let cause = format!(
        "{write} of the budget for memtables + {priority} for indexes and filters = {:.2}, which leaves no block cache",
        write + priority
    );
    let field = match (rocksdb.high_priority_ratio, rocksdb.write_buffer_ratio) {
        (Some(_), _) => "highPriorityRatio",
        (_, Some(_)) => "writeBufferRatio",
        _ => "blockCacheSize",
    };
    build_error(field, cause).filter(|_| write + priority >= 1.0)
}
