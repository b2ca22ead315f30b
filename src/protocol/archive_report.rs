//! The results of `statestore archive`. An archive Job writes one to its termination message, with a `version`
//! key. `--output json` prints the same keys without `version`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::EngineKind;

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotReport {
    pub id: String,
    pub name: String,
    pub engine: EngineKind,
    #[serde(rename = "takenAt")]
    pub created_at: Timestamp,
    #[serde(rename = "nodes")]
    pub node_count: u16,
    pub has_rocksdb_files: bool,
    /// The directory of each savepoint or query, and its checkpoint id or batch id.
    pub parts: Vec<(String, i64)>,
    #[serde(rename = "files")]
    pub file_count: u64,
    #[serde(rename = "bytes")]
    pub total_bytes: u64,
    pub copied_bytes: u64,
}

#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct PruneReport {
    /// By snapshot id, the reason why the snapshot was not deleted.
    pub kept: BTreeMap<String, String>,
}
