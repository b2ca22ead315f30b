//! The status that a follower writes to `status.json` in its cache directory.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{partition_subset::PartitionSubset, status_format::compute_percent};
use crate::api::names::compute_short_hash;

#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase", default)]
pub struct FollowerStatus {
    /// `hash_directories` of the assigned partitions. `None` if the follower keeps all of the state, or has not
    /// received an assignment yet.
    #[serde(rename = "share")]
    pub assignment_hash: Option<String>,
    /// `hash_directories` of the locations of a requested restore. `None` until all of them have been read.
    #[serde(rename = "also")]
    pub restore_locations_hash: Option<String>,
    pub checkpoint: Option<i64>,
    #[serde(rename = "files")]
    pub file_count: u64,
    /// The size of the files that fit in the cache.
    pub total_bytes: u64,
    /// The size of the files that do not fit.
    pub excess_bytes: u64,
    /// The assigned partitions from which a worker could restore now.
    pub warm_partitions: PartitionSubset,
    /// The assigned partitions that do not fit.
    pub omitted_partitions: PartitionSubset,
    pub cached_bytes: u64,
    /// The bytes received for files that are not complete yet.
    #[serde(rename = "arrivingBytes")]
    pub in_flight_bytes: u64,
    /// The bytes received since the process started.
    pub downloaded_bytes: u64,
    pub lag_seconds: u64,
    pub bytes_per_second: u64,
    #[serde(rename = "problem")]
    pub error: Option<String>,
}

impl FollowerStatus {
    /// Whether at least 99% of `total_bytes` is cached, so that a worker could restore on this node now.
    pub fn is_ready(&self) -> bool {
        self.checkpoint.is_some() && compute_percent(self.cached_bytes, self.total_bytes) >= 99
    }
}

/// The operator and the follower compare this hash, so its input must not change between releases.
pub fn hash_directories(directories: &BTreeSet<String>) -> String {
    compute_short_hash(format!("{directories:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hash_is_unchanged() {
        assert_eq!(hash_directories(&["s3://b/0".into(), "s3://b/1".into()].into()), "94643902e3");
    }
}
