//! Translates `spec.rocksdb` into Spark's keys, and into the hook's setters where Spark has no key.

use crate::{
    api::{ByteSize, Indexes, ProfileSpec},
    engine::{
        Setting, Tuning,
        budget::MemoryBudget,
        tuning::{get_compaction_name, get_compression_name},
    },
};

pub const STATE_STORE_PREFIX: &str = "spark.sql.streaming.stateStore.";
pub const CHANGELOG_KEY: &str = "rocksdb.changelogCheckpointing.enabled";
const ROCKSDB_PREFIX: &str = "spark.sql.streaming.stateStore.rocksdb.";

pub fn translate_fields(spec: &ProfileSpec, tuning: &mut Tuning) {
    let (rocksdb, budget) = (&spec.rocksdb, MemoryBudget::from_spec(spec));
    let is_partitioned = rocksdb.indexes.map(|indexes| indexes == Indexes::Partitioned);
    let index_type = is_partitioned
        .map(|is_partitioned| if is_partitioned { "kTwoLevelIndexSearch" } else { "kBinarySearch" });
    // Spark's keys for these two options accept only whole MiB and whole KiB.
    tuning.add_setter("setWriteBufferSize", rocksdb.write_buffer_size.map(|size| size.0));
    tuning.add_setter("table.setBlockSize", rocksdb.block_size.map(|size| size.0));
    tuning.add_setting(ROCKSDB_PREFIX, "maxWriteBufferNumber", rocksdb.write_buffer_count);
    tuning.add_setter("setMinWriteBufferNumberToMerge", rocksdb.write_buffers_to_merge);
    tuning.add_setting(ROCKSDB_PREFIX, "writeBufferCacheRatio", budget.write_ratio);
    tuning.add_setting(ROCKSDB_PREFIX, "highPriorityPoolRatio", rocksdb.high_priority_ratio);
    tuning.add_setter("table.setFilterPolicy", rocksdb.bloom_filter_bits);
    tuning.add_setter("index.setIndexType", index_type);
    tuning.add_setter("index.setPartitionFilters", is_partitioned);
    tuning.add_setter("setMaxBackgroundJobs", rocksdb.background_threads);
    tuning.add_setter("setCompactionStyle", rocksdb.compaction.map(get_compaction_name));
    tuning.add_setter("setCompressionType", rocksdb.compression.map(get_compression_name));
    tuning.add_setter("setPeriodicCompactionSeconds", rocksdb.periodic_compaction_seconds);
    tuning.add_setting(STATE_STORE_PREFIX, CHANGELOG_KEY, rocksdb.changelog);
    tuning.add_setting(
        STATE_STORE_PREFIX,
        "maintenanceInterval",
        rocksdb.snapshot_seconds.map(|seconds| format!("{seconds}s")),
    );
    tuning.add_setting(STATE_STORE_PREFIX, "minDeltasForSnapshot", rocksdb.snapshot_batches);

    for (field, is_set) in [
        ("writeBufferSize", rocksdb.write_buffer_size.is_some()),
        ("writeBufferCount", rocksdb.write_buffer_count.is_some()),
    ] {
        let cause = "needs memory.rocksdb in Spark, which the write buffers must fit in";
        tuning.reject_if(field, is_set && budget.total.is_none(), cause);
    }
    let cause = "is for Flink; Spark expires state without a compaction filter";
    tuning.reject_if("ttlFilterEntries", rocksdb.ttl_filter_entries.is_some(), cause);
    let cause = "is for Flink; a Spark task moves one file at a time";
    tuning.reject_if("transferThreads", rocksdb.transfer_threads.is_some(), cause);
    for (field, value) in [("incremental", rocksdb.incremental), ("metrics", rocksdb.metrics)] {
        tuning.reject_if(field, value == Some(false), "cannot be switched off in Spark");
    }
}

/// Returns a quarter of `heap`, and at least 512Mi. Without a budget, RocksDB's memory grows with each
/// partition that an executor takes over.
pub fn get_default_budget(heap: Option<u64>) -> ByteSize {
    ByteSize::mebibytes((heap.unwrap_or(0) >> 22).max(512))
}

/// Returns half of Spark's default memory overhead, which is a tenth of `heap` and at least 384Mi.
pub fn get_overhead_budget(heap: Option<u64>) -> ByteSize {
    ByteSize::mebibytes(((heap.unwrap_or(0) >> 20) / 10).max(384) / 2)
}

/// Returns the keys that size RocksDB's memory. The default budget does not apply to a job that sets one.
pub fn list_memory_keys() -> [String; 5] {
    [
        "boundedMemoryUsage",
        "maxMemoryUsageMB",
        "blockCacheSizeMB",
        "writeBufferSizeMB",
        "maxWriteBufferNumber",
    ]
    .map(|name| format!("{ROCKSDB_PREFIX}{name}"))
}

pub fn build_bounded_memory_settings(budget: ByteSize) -> [Setting; 2] {
    [
        (format!("{ROCKSDB_PREFIX}boundedMemoryUsage"), "true".to_owned()),
        (format!("{ROCKSDB_PREFIX}maxMemoryUsageMB"), (budget.0 >> 20).to_string()),
    ]
}

/// Returns whether only executors read `key`. Set on the driver, such a key would also reach unmutated
/// executors, which lack the memory for it.
pub fn is_executor_only((key, _): &&Setting) -> bool {
    key.starts_with(ROCKSDB_PREFIX) && !key.ends_with(CHANGELOG_KEY)
}
