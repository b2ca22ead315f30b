//! The status of a StateStoreProfile.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{MemoryStatus, SnapshotsStatus, condition::Condition};

/// The status reports what the operator observed.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ProfileStatus {
    /// Gives the generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Lists the conditions of the profile. `Ready` is true when new pods get the profile's settings. `PodsCurrent`
    /// is true when every labelled pod runs the current version of the profile. `LocalDisk` is true when no worker
    /// or replica is on a node's root disk. `JobsConfigured` is true when every job has the settings that
    /// prefetching needs. `Warm` is true when every job has all of its standby nodes, each at least 90% filled.
    /// `CoordinatorsRestart` is true when every job would continue after the loss of its JobManager or driver.
    /// `MemoryFits` is true when no worker was denied its added memory, ran out of memory, or came near its limit.
    /// `DiskFits` is true when `volume.size` is reserved and no worker exceeds it. `Snapshots` is true when no
    /// snapshot is failing or overdue.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Names the ConfigMap that contains the pod templates and engine settings for clusters without the webhook.
    /// Spark drivers load the hook from it. The field is absent until the ConfigMap has been written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub templates: Option<String>,
    /// Names the resource that new workers use to request `volume.size`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_resource: Option<String>,
    /// Counts the workers that have the profile's label.
    #[serde(default)]
    pub workers: i32,
    /// Lists up to 500 labelled pods that were admitted without mutation. They run without the profile's settings.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "missedPods")]
    pub unmutated_pods: Vec<String>,
    /// Lists up to 500 pods that run an older version of the profile. Their replacements get the current version.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outdated_pods: Vec<String>,
    /// Lists the jobs that use the profile.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<JobStatus>,
    /// Describes the disks of up to 64 nodes. Unreachable and terminating nodes are listed first, then nodes in
    /// use, then unusable nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeStatus>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct JobStatus {
    /// Gives the name of the job, which is the cluster ID for Flink and the application name for Spark.
    pub name: String,
    /// Counts the workers of the job.
    pub workers: i32,
    /// Counts the workers that have reported that jemalloc is loaded in their JVM.
    pub workers_with_jemalloc: i32,
    /// Reports how the memory of the job's workers is allocated, and how much of it they used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<MemoryStatus>,
    /// Records the last time that added memory prevented a worker from starting. For five minutes after this time,
    /// new workers get no added memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_shortage_time: Option<Time>,
    /// Records the last time that the memory of reserve slots prevented a worker from starting. For five minutes after
    /// this time, new workers get no reserve slots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserve_shortage_time: Option<Time>,
    /// Gives the highest disk usage of any worker of the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_used: Option<String>,
    /// Lists the workers that run no task and are ready to take over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spare_workers: Vec<String>,
    /// Lists the checkpoint directories that the standby nodes prefetch from, as reported by the engine.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "checkpointFolders")]
    pub checkpoint_directories: Vec<String>,
    /// Lists the IDs of the snapshots that the job was started from and may need again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub started_from: Vec<String>,
    /// Lists the savepoints that a Flink job was restored from. The job's checkpoints share SST files with a
    /// savepoint that it claimed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restored_savepoints: Vec<String>,
    /// Describes the next scheduled snapshot and the last successful snapshot of the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<SnapshotsStatus>,
    /// Lists the nodes that prefetch the snapshot of a requested restore.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restore_nodes: Vec<String>,
    /// Is true if all state of the job is on the JVM heap, where it cannot be prefetched.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub state_on_heap: bool,
    /// Is true if every checkpoint uploads all state of the job. The job then has no standby node, because that
    /// node would download all state for every checkpoint.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub full_checkpoints: bool,
    /// Gives the number of replicas that each part of the job's state has.
    #[serde(default)]
    #[serde(rename = "copies")]
    pub replica_count: i32,
    /// Says whether the surviving workers would take over the partitions of a lost worker. The field is absent while
    /// this is unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub takeover: Option<TakeoverStatus>,
    /// Lists the standby nodes, which hold replicas of the job's state.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub standbys: Vec<StandbyStatus>,
    /// Lists the worker nodes that run a partition whose replica does not fit in any cache, or for which no other
    /// worker has a reserve slot.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub uncovered_nodes: Vec<String>,
    /// Lists the standby nodes that hold the state of the workers that are being lost, if only some standby nodes
    /// hold it. New workers prefer these nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "landingNodes")]
    pub preferred_nodes: Vec<String>,
    /// Is true if the job would continue after the loss of its JobManager or driver. The field is absent while this
    /// is unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outlives_coordinator: Option<bool>,
    /// Lists the problems that prevent a fast recovery of the job, each with the change that fixes it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "problems")]
    pub errors: Vec<String>,
    /// Records when the last pod of the job disappeared. The standby nodes are kept for two more minutes, in case
    /// the job is restarting.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "goneSince")]
    pub absent_since: Option<Time>,
}

impl JobStatus {
    pub fn has_takeover(&self) -> bool {
        self.takeover.as_ref().is_some_and(|takeover| takeover.available)
    }

    /// Returns the lowest `percent_warm` of the job's standby nodes.
    pub fn get_min_percent_warm(&self) -> Option<i32> {
        self.standbys.iter().map(|standby| standby.percent_warm).min()
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct TakeoverStatus {
    /// Is true if the surviving workers take over, and false if the job waits for a replacement pod.
    pub available: bool,
    /// Explains why takeover is not available.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Counts the partitions that run in a reserve slot until they can move to a replacement worker.
    #[serde(default)]
    pub reserve_slots_in_use: i32,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct StandbyStatus {
    /// Gives the name of the node.
    pub node: String,
    /// Counts the state partitions that have a replica on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partitions: Option<i32>,
    /// Gives the ID of the newest checkpoint that the node has read. For Spark, this is the batch ID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<i64>,
    /// Gives the size of the RocksDB files of that checkpoint that the node caches.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<String>,
    /// Gives the size of the files that are excluded because they do not fit in the cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "leftOut")]
    pub excluded_size: Option<String>,
    /// Gives the percentage of `size` that is present on the node.
    pub percent_warm: i32,
    /// Gives the number of seconds for which the node has been missing files of the newest checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lag_seconds: Option<i64>,
    /// Gives the download rate over the last minute, in bytes per second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<String>,
    /// Gives the error that prevents the node from prefetching.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "problem")]
    pub error: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    /// Gives the name of the node.
    pub name: String,
    /// Is true if the node is reachable and a worker can mount its volume there. New workers avoid nodes that are
    /// not usable.
    pub usable: bool,
    /// Names the node's signal if its severity is `Imminent` or `Gone`. New workers avoid such a node.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "doomedBy")]
    pub termination_signal: Option<String>,
    /// Names the device that contains the agent's path. The field is absent when the agent does not respond.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// Is true if the agent's path is a dedicated disk, and false if it is a directory on the root disk.
    pub local_disk: bool,
    /// Gives the free space of the disk, to within 5%.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free: Option<String>,
}

impl NodeStatus {
    pub fn is_avoided(&self) -> bool {
        !self.usable || self.termination_signal.is_some()
    }
}
