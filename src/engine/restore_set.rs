//! The objects that a restore reads, in any engine.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

/// An operator id and a subtask index. The files of one subtask are restored together.
pub type SubtaskId = (String, u32);

/// The files that a restore from one checkpoint reads.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RestoreSet {
    pub checkpoint_id: i64,
    pub format_version: i32,
    pub files: Vec<StateFile>,
    /// For Flink, the names of those `files` that are in a claimed savepoint whose directory the checkpoint
    /// omits. Their URIs point below the checkpoint's directory until `ClaimedFileResolver` corrects them.
    pub claimed_file_names: BTreeSet<String>,
    /// By directory, the subtasks of each partition that was read. Empty if the search had no `PartitionScope`.
    pub partitions: BTreeMap<String, BTreeSet<SubtaskId>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StateFile {
    /// Exactly as the engine writes it, since the cache key is derived from this text.
    pub uri: String,
    pub extent: Extent,
    pub kind: FileKind,
    /// Whether the engine may write other bytes under the same name. Such a file is never cached.
    pub may_change: bool,
    /// Flink's operator id in hexadecimal, or Spark's operator number followed by the name of the state store.
    pub operator: String,
    /// The subtask index in Flink, and the partition index in Spark.
    pub subtask: u32,
}

impl StateFile {
    pub fn get_subtask_id(&self) -> SubtaskId {
        (self.operator.clone(), self.subtask)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// The whole object, of this size.
    Whole(u64),
    /// The whole object, which may be longer than the checkpoint says.
    AtLeast(u64),
    /// One of several files that were merged into an object.
    Segment { offset: u64, size: u64 },
}

impl Extent {
    /// Returns the byte range of the object that the checkpoint references.
    pub fn range(self) -> std::ops::Range<u64> {
        match self {
            Self::Whole(size) | Self::AtLeast(size) => 0..size,
            Self::Segment { offset, size } => offset..offset + size,
        }
    }

    /// Returns the name by which a hook requests this extent of the object `uri`.
    pub fn format_request_name(self, uri: &str) -> Cow<'_, str> {
        match self {
            Self::Segment { offset, .. } => format!("{uri}#{offset}").into(),
            Self::Whole(_) | Self::AtLeast(_) => uri.into(),
        }
    }

    pub fn size(self) -> u64 {
        self.range().end - self.range().start
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub enum FileKind {
    Sst,
    /// RocksDB's other files, such as MANIFEST and OPTIONS.
    RocksdbOther,
    KeyedState,
    OperatorState,
    InFlightData,
    Changelog,
    /// Spark's zip of RocksDB's small files, which also lists the SSTs.
    Snapshot,
    Checksum,
}

impl FileKind {
    /// Returns whether this is a RocksDB file. The hook serves only those from the cache.
    pub fn is_rocksdb(self) -> bool {
        matches!(self, Self::Sst | Self::RocksdbOther)
    }
}
