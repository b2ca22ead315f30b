//! The report that an agent serves to the operator.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{follower_status::FollowerStatus, hook_status::HookStatus};

/// The URL path at which an agent serves its `NodeReport`.
pub const REPORT_PATH: &str = "/report";

#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    pub disk: DiskReport,
    pub jobs: Vec<JobReport>,
    /// By worker uid, the highest sampled anonymous memory usage.
    #[serde(default, rename = "peaks")]
    pub peak_memory_bytes: BTreeMap<String, u64>,
    /// By pod uid, the disk usage of the pod's directory.
    #[serde(default, rename = "diskUsed")]
    pub disk_used_bytes: BTreeMap<String, u64>,
}

impl NodeReport {
    pub fn find_job(&self, namespace: &str, profile: &str, job: &str) -> Option<&JobReport> {
        self.jobs
            .iter()
            .find(|report| report.namespace == namespace && report.profile == profile && report.job == job)
    }
}

#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct DiskReport {
    pub device: String,
    pub filesystem: String,
    /// Whether the agent's path is the mount point of a block device.
    #[serde(rename = "dedicated")]
    pub is_dedicated: bool,
    /// Whether the kubelet's pod directories are on the same device.
    #[serde(default, rename = "isTheKubelets")]
    pub is_shared_with_kubelet: bool,
    /// Whether the file system does not support hard links.
    #[serde(default, rename = "lacksLinks")]
    pub is_missing_hard_links: bool,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
}

impl DiskReport {
    /// Returns the percentage of the disk that caches leave free and that workers cannot reserve. On a root
    /// disk, it is well above the kubelet's eviction threshold.
    pub fn get_headroom_percent(is_dedicated: bool) -> u8 {
        if is_dedicated { 15 } else { 30 }
    }

    pub fn compute_headroom_bytes(&self) -> u64 {
        self.capacity_bytes / 100 * u64::from(Self::get_headroom_percent(self.is_dedicated))
    }
}

/// The job's own pods wrote these statuses, so they may be wrong, and are used only for decisions about that job.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct JobReport {
    pub namespace: String,
    pub profile: String,
    pub job: String,
    /// `None` unless a follower is running.
    pub follower: Option<FollowerStatus>,
    /// By pod uid.
    pub hooks: BTreeMap<String, HookStatus>,
    /// By pod uid, the indexes of the Flink subtasks that keep local state in the pod's directory.
    #[serde(default)]
    pub subtasks: BTreeMap<String, BTreeSet<u32>>,
}
