//! The breakdown of a worker's memory, as stored in its pod's annotation and in the profile's status.

use std::fmt;

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ByteSize, names::MEMORY_ANNOTATION};

/// Part names are parsed from the annotations of running pods, so they must not change.
pub const HEADROOM_PART: &str = "allocator slack and page cache";
/// The name of the part that replaces RocksDB's budget in a job that keeps its state on the heap.
pub const STATE_HEAP_PART: &str = "more heap, for state";
pub const RESERVE_NETWORK_PART: &str = "reserve slots' network";
pub const RESERVE_MANAGED_PART: &str = "reserve slots' managed";
pub const MIN_HEADROOM: ByteSize = ByteSize::mebibytes(256);
const TOTAL_PART: &str = "total";
/// The annotation is untrusted, because the author of a pod can write it.
const MAX_PARTS: usize = 16;
const MAX_LINE_LENGTH: usize = 80;

#[derive(Clone, Debug, PartialEq)]
pub struct MemoryPart {
    pub name: String,
    pub size: ByteSize,
}

impl MemoryPart {
    pub fn new(name: &str, bytes: u64) -> Self {
        Self { name: name.to_owned(), size: ByteSize(bytes) }
    }

    pub fn sum_bytes(parts: &[Self]) -> u64 {
        parts.iter().fold(0, |sum, part| sum.saturating_add(part.size.0))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MemoryPlan(pub Vec<MemoryPart>);

impl MemoryPlan {
    pub fn from_pod(pod: &Pod) -> Option<Self> {
        let parse_part = |line: &str| {
            let (name, sizes) = line.split_once(": ").filter(|_| line.len() <= MAX_LINE_LENGTH)?;
            Some(MemoryPart::new(name, sizes.split_once('(')?.1.strip_suffix(')')?.parse().ok()?))
        };
        let lines = pod.annotations().get(MEMORY_ANNOTATION)?.lines().take(MAX_PARTS);
        let mut parts: Vec<_> = lines.map(parse_part).collect::<Option<_>>()?;
        parts.pop_if(|last| last.name == TOTAL_PART).map(|_| Self(parts))
    }

    pub fn total(&self) -> ByteSize {
        ByteSize(MemoryPart::sum_bytes(&self.0))
    }

    pub fn headroom(&self) -> ByteSize {
        self.0.iter().find(|part| part.name == HEADROOM_PART).map(|part| part.size).unwrap_or_default()
    }

    /// Returns the size of the parts that a profile adds to the job's own memory.
    pub fn get_added_size(&self) -> ByteSize {
        let added_names = [STATE_HEAP_PART, RESERVE_NETWORK_PART, RESERVE_MANAGED_PART, HEADROOM_PART];
        let is_added =
            |part: &MemoryPart| part.name.starts_with("RocksDB") || added_names.contains(&part.name.as_str());
        ByteSize(MemoryPart::sum_bytes(&self.0[self.0.iter().position(is_added).unwrap_or(self.0.len())..]))
    }

    /// Returns the part of `get_added_size` that belongs to the reserve slots.
    pub fn get_reserve_size(&self) -> ByteSize {
        let parts =
            self.0.iter().filter(|part| [RESERVE_NETWORK_PART, RESERVE_MANAGED_PART].contains(&&*part.name));
        ByteSize(parts.fold(0, |sum, part| sum.saturating_add(part.size.0)))
    }

    pub fn format_parts(&self) -> Vec<String> {
        self.0.iter().map(|part| format!("{} {}", part.size.format_rounded(), part.name)).collect()
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let total = MemoryPart::new(TOTAL_PART, self.total().0);
        let mut parts = self.0.iter().chain([&total]);
        parts.try_for_each(|part| {
            writeln!(formatter, "{}: {} ({})", part.name, part.size.format_rounded(), part.size.0)
        })
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct MemoryStatus {
    /// Lists the parts of the newest worker's memory, each with its size.
    pub plan: Vec<String>,
    /// Gives the sum of `plan`, which is the container's memory limit, or its request if it has no limit.
    // The schema is a plain string, because the rule of `ByteSize` in an unbounded list would exceed the API
    // server's CEL cost limit.
    #[schemars(with = "String")]
    pub limit: ByteSize,
    /// Records when the workers first had this plan. `peak`, `oomKilled` and `recommendation` are reset when the
    /// plan changes.
    pub since: Time,
    /// Gives the highest anonymous memory usage that was observed in any worker, rounded up to a whole MiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub peak: Option<ByteSize>,
    /// Names the last worker that the kernel killed because it ran out of memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oom_killed: Option<String>,
    /// Recommends a change to the profile, based on these measurements.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recommendation: Option<String>,
}
