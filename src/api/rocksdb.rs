//! The `spec.rocksdb` section of a profile.

use std::collections::BTreeMap;

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    ByteSize, MAX_BLOCK_SIZE, MAX_BYTES_PER_SYNC, MAX_COMPACTION_RATE, MAX_MEMORY_SIZE,
    MAX_WRITE_BUFFER_SIZE, byte_size::build_max_rule,
};

// As in `Memory`, no field has a schema default.
#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = build_max_rule("writeBufferSize", MAX_WRITE_BUFFER_SIZE))]
#[x_kube(validation = build_max_rule("blockCacheSize", MAX_MEMORY_SIZE))]
#[x_kube(validation = build_max_rule("blockSize", MAX_BLOCK_SIZE))]
#[x_kube(validation = build_max_rule("bytesPerSync", MAX_BYTES_PER_SYNC))]
#[x_kube(validation = build_max_rule("compactionRateLimit", MAX_COMPACTION_RATE))]
pub struct RocksDb {
    /// Selects a preset, which supplies values for the fields that are not set. Without a preset, the values of
    /// `Balanced` apply to the settings that the job does not configure itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preset: Option<Preset>,
    /// Specifies the size at which a memtable is flushed to disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_buffer_size: Option<ByteSize>,
    /// Specifies how many memtables a column family may have before its writes stall.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 2, max = 64))]
    pub write_buffer_count: Option<i32>,
    /// Specifies how many full memtables are merged into one file.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 63))]
    pub write_buffers_to_merge: Option<i32>,
    /// Specifies the fraction of RocksDB's memory budget that all memtables together may use. The default is 0.5.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0.05, max = 0.9))]
    pub write_buffer_ratio: Option<f64>,
    /// Specifies the fraction of the block cache in which index and filter blocks have priority over data blocks.
    /// The default is 0.1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0.01, max = 0.9))]
    pub high_priority_ratio: Option<f64>,
    /// Specifies the part of a worker's memory budget that memtables cannot use. If `memory.rocksdb` is set, this
    /// field determines `writeBufferRatio`. Otherwise it determines the budget.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_cache_size: Option<ByteSize>,
    /// Specifies the size of a data block before compression.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_size: Option<ByteSize>,
    /// Specifies the number of Bloom filter bits per key. The value 0 disables the filter.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 32))]
    pub bloom_filter_bits: Option<i32>,
    /// Selects how indexes and filters are cached. With `Pinned`, the index and filter of a file are cached whole,
    /// and those of level 0 are never evicted. With `Partitioned`, they are cached in small blocks, which suits
    /// state that is much larger than memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub indexes: Option<Indexes>,
    /// Specifies how many flushes and compactions a RocksDB instance runs concurrently.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 64))]
    pub background_threads: Option<i32>,
    /// Selects the compaction style. `Universal` writes less than `Level`, but needs up to twice the disk space.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compaction: Option<Compaction>,
    /// Selects the compression algorithm for new files on every level.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compression: Option<Compression>,
    /// Specifies how many bytes are written to a file between two syncs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_sync: Option<ByteSize>,
    /// Limits the total write rate of a worker's compactions and flushes, in bytes per second. Flushes have
    /// priority.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compaction_rate_limit: Option<ByteSize>,
    /// Specifies after how many entries the TTL compaction filter reads the clock again, for Flink 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub ttl_filter_entries: Option<i32>,
    /// Specifies the age in seconds at which a file is compacted again. The value 0 disables periodic compaction.
    /// In Flink, the field applies to state with a TTL and requires version 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 315_360_000))]
    pub periodic_compaction_seconds: Option<i32>,
    /// Specifies how many files a RocksDB instance uploads or downloads concurrently, for Flink.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 128))]
    pub transfer_threads: Option<i32>,
    /// If true, a checkpoint uploads only new files. Prefetching requires this, and Spark always does it. By
    /// default, a Flink job keeps its own setting. If the value is `true`, no bucket lifecycle rule may expire the
    /// job's checkpoint files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub incremental: Option<bool>,
    /// If true, checkpoints upload a changelog, and RocksDB's files are uploaded only in periodic snapshots. A
    /// restore then replays the changelog.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changelog: Option<bool>,
    /// Specifies the number of seconds between RocksDB snapshots when changelogs are enabled. In Spark, this is the
    /// maintenance interval.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 86_400))]
    pub snapshot_seconds: Option<i32>,
    /// Specifies the minimum number of batches between RocksDB snapshots, for Spark with changelogs.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10_000))]
    pub snapshot_batches: Option<i32>,
    /// If true, the engine reports RocksDB's metrics for stalls, compactions and memory. Spark always reports them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<bool>,
    /// Sets the engine's own configuration keys for state and checkpoints.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 128, "additionalProperties" = {"x-kubernetes-preserve-unknown-fields": true}))]
    pub settings: BTreeMap<String, Value>,
}

impl RocksDb {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Preset {
    #[default]
    Balanced,
    PointLookup,
    HeavyWrites,
    LowMemory,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Indexes {
    Pinned,
    Partitioned,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compaction {
    Level,
    Universal,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    None,
    Snappy,
    Lz4,
    Zstd,
}
