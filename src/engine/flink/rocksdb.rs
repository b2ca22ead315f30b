//! Translates `spec.rocksdb` into Flink's keys. Each is also valid on an unmutated worker, where RocksDB stays
//! within managed memory.

use super::config::{CHECKPOINT_DIRECTORY_KEYS, INCREMENTAL_KEYS, JobConfig, build_setting};
use crate::{
    api::{ByteSize, Compression, Indexes, ProfileSpec, RocksDb, names::escape_variable_references},
    engine::{
        Setting, Tuning,
        budget::MemoryBudget,
        tuning::{get_compaction_name, get_compression_name},
    },
    store::strip_credentials,
};

const ROCKSDB_PREFIX: &str = "state.backend.rocksdb.";
const CHANGELOG_PREFIX: &str = "state.changelog.";
const METRICS: [&str; 18] = [
    "is-write-stopped",
    "actual-delayed-write-rate",
    "stall-micros",
    "estimate-pending-compaction-bytes",
    "compaction-pending",
    "num-running-compactions",
    "num-running-flushes",
    "mem-table-flush-pending",
    "background-errors",
    "block-cache-usage",
    "block-cache-pinned-usage",
    "block-cache-capacity",
    "block-cache-hit",
    "block-cache-miss",
    "size-all-mem-tables",
    "estimate-table-readers-mem",
    "live-sst-files-size",
    "estimate-num-keys",
];

pub fn translate_fields(spec: &ProfileSpec, tuning: &mut Tuning) {
    let rocksdb = &spec.rocksdb;
    let (format_bytes, format_seconds) =
        (|size: ByteSize| format!("{}b", size.0), |count: i32| format!("{count}s"));
    let (bits, is_partitioned) =
        (rocksdb.bloom_filter_bits, rocksdb.indexes.map(|indexes| indexes == Indexes::Partitioned));
    tuning.add_setting(ROCKSDB_PREFIX, "writebuffer.size", rocksdb.write_buffer_size.map(format_bytes));
    tuning.add_setting(ROCKSDB_PREFIX, "writebuffer.count", rocksdb.write_buffer_count);
    tuning.add_setting(ROCKSDB_PREFIX, "writebuffer.number-to-merge", rocksdb.write_buffers_to_merge);
    tuning.add_setting(
        ROCKSDB_PREFIX,
        "memory.write-buffer-ratio",
        MemoryBudget::from_spec(spec).write_ratio,
    );
    tuning.add_setting(ROCKSDB_PREFIX, "memory.high-prio-pool-ratio", rocksdb.high_priority_ratio);
    tuning.add_setting(ROCKSDB_PREFIX, "memory.partitioned-index-filters", is_partitioned);
    tuning.add_setting(ROCKSDB_PREFIX, "block.blocksize", rocksdb.block_size.map(format_bytes));
    tuning.add_setting(ROCKSDB_PREFIX, "use-bloom-filter", bits.map(|bits| bits > 0));
    tuning.add_setting(ROCKSDB_PREFIX, "bloom-filter.bits-per-key", bits.filter(|bits| *bits > 0));
    tuning.add_setting(ROCKSDB_PREFIX, "thread.num", rocksdb.background_threads);
    tuning.add_setting(ROCKSDB_PREFIX, "compaction.style", rocksdb.compaction.map(get_compaction_name));
    tuning.add_setting(
        ROCKSDB_PREFIX,
        "compression.per.level",
        rocksdb.compression.map(get_compression_name),
    );
    tuning.add_setting(
        ROCKSDB_PREFIX,
        "compaction.filter.query-time-after-num-entries",
        rocksdb.ttl_filter_entries,
    );
    let period = rocksdb.periodic_compaction_seconds.map(format_seconds);
    tuning.add_setting(ROCKSDB_PREFIX, "compaction.filter.periodic-compaction-time", period);
    tuning.add_setting(ROCKSDB_PREFIX, "checkpoint.transfer.thread.num", rocksdb.transfer_threads);
    tuning.add_setting("", INCREMENTAL_KEYS[0], rocksdb.incremental);
    tuning.add_setting(
        CHANGELOG_PREFIX,
        "periodic-materialize.interval",
        rocksdb.snapshot_seconds.map(format_seconds),
    );
    for metric in METRICS {
        tuning.add_setting(ROCKSDB_PREFIX, &format!("metrics.{metric}"), rocksdb.metrics);
    }

    let cause = "must be 10 or 0 with partitioned indexes, for which Flink makes a filter of its own";
    tuning.reject_if(
        "bloomFilterBits",
        is_partitioned == Some(true) && !matches!(bits, None | Some(0 | 10)),
        cause,
    );
    let cause = "is for Spark; Flink spaces its snapshots by snapshotSeconds";
    tuning.reject_if("snapshotBatches", rocksdb.snapshot_batches.is_some(), cause);
}

pub fn build_balanced_preset(user_fields: &RocksDb) -> RocksDb {
    // With partitioned indexes, Flink replaces the Bloom filter with one of 10 bits per key.
    let has_custom_filter = !matches!(user_fields.bloom_filter_bits, None | Some(0 | 10));
    RocksDb {
        bloom_filter_bits: Some(10),
        compression: Some(Compression::Lz4),
        indexes: (!has_custom_filter).then_some(Indexes::Partitioned),
        ..RocksDb::default()
    }
}

/// Returns whether `config` sets any of the options that the default preset affects. The defaults work only in
/// combination, so none of them is applied to such a job.
pub fn is_tuned(config: &JobConfig) -> bool {
    [
        "predefined-options",
        "options-factory",
        "use-bloom-filter",
        "bloom-filter",
        "memory.partitioned",
        "compression",
    ]
    .iter()
    .any(|name| config.has_key_with_prefix(&format!("{ROCKSDB_PREFIX}{name}")))
}

/// The changelog is stored below the job's checkpoint directory, where the job is known to have write access.
/// The error is a warning for the user.
pub fn build_changelog_settings(spec: &ProfileSpec, config: &JobConfig) -> Result<Vec<Setting>, String> {
    let build_key = |name: &str| format!("{CHANGELOG_PREFIX}{name}");
    let Some(is_enabled) = spec.rocksdb.changelog else { return Ok(Vec::new()) };
    let mut settings = vec![build_setting(&build_key("enabled"), is_enabled.to_string())];
    if is_enabled
        && config
            .get(&[&build_key("storage"), "state.backend.changelog.storage"])
            .is_none_or(|storage| storage == "memory")
    {
        let directory = config.get(CHECKPOINT_DIRECTORY_KEYS).filter(|directory| strip_credentials(directory) == *directory).ok_or(
            "rocksdb.changelog is not applied, since the job's execution.checkpointing.dir is not readable or holds credentials",
        )?;
        let path = format!("{}/changelog", escape_variable_references(directory.trim_end_matches('/')));
        settings.extend([
            build_setting(&build_key("storage"), "filesystem"),
            build_setting(&build_key("dstl.dfs.base-path"), path),
        ]);
    }
    Ok(settings)
}
