//! The state that a job's coordinator reports, and the routes that are sent to it.

use std::collections::{BTreeMap, BTreeSet};

use super::notation::Version;
use crate::protocol::{flink_job_manager::ReportedCheckpoint, route_table::RouteTable};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobView {
    /// The directories in which the job writes its new checkpoints.
    pub checkpoint_directories: Vec<String>,
    /// For each entry of `checkpoint_directories`, an opaque value that changes when the job commits new state
    /// there.
    pub revisions: BTreeMap<String, String>,
    /// For Spark, the checkpoint directory of each query that has loaded state, with any state store provider.
    pub query_directories: Vec<String>,
    /// For Flink, the URI of the checkpoint or savepoint that each job last restored, and the time of that
    /// restore.
    pub restored_checkpoints: Vec<(String, jiff::Timestamp)>,
    /// The savepoint that the job's configuration names as its initial state.
    pub configured_restore_path: Option<String>,
    pub errors: Vec<String>,
    pub version: Option<Version>,
    /// Whether all of the job's state is on the JVM's heap. `None` if unknown.
    pub is_state_on_heap: Option<bool>,
    /// Whether every checkpoint uploads all of the state. `None` if unknown.
    pub has_full_checkpoints: Option<bool>,
    /// The pod names of the workers that hold no state. `None` unless every task is running.
    pub idle_workers: Option<BTreeSet<String>>,
    /// Whether every job has tasks that wait for a slot, so that none runs without another worker.
    pub is_missing_workers: bool,
    /// Whether a lost coordinator would be restarted from the newest checkpoint.
    pub survives_coordinator_loss: Option<bool>,
    /// `None` if the coordinator did not report them.
    pub partitions: Option<Partitions>,
}

/// The state of a triggered checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CheckpointProgress {
    /// The checkpoint failed, or the engine needs none because it commits every batch.
    #[default]
    NotTaken,
    Completed(i64),
    InProgress,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Partitions {
    /// For each of Spark's stateful operators, its partitions in order of index. A Flink cluster has one entry.
    pub operators: Vec<Vec<Partition>>,
    /// The engine's id of each worker, by pod name.
    pub worker_ids: BTreeMap<String, String>,
    /// False while a partition waits for a worker or is being loaded.
    pub is_stable: bool,
    pub routes_version: String,
    /// `None` if a worker can run any number of partitions.
    pub slots: Option<Slots>,
}

/// The state of an engine whose workers run one partition in each slot.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Slots {
    /// The reason why surviving workers cannot take over partitions.
    pub takeover_obstacle: Option<String>,
    /// Whether the coordinator's hook gave no report, so that the use of reserve slots is unknown.
    pub is_hook_unreachable: bool,
    /// The number of reserve slots of each worker that has any, by worker id.
    pub reserve_counts: BTreeMap<String, usize>,
    /// The directories of the partitions that run in reserve slots.
    pub displaced_partitions: BTreeSet<String>,
    pub free_slots: Vec<FreeSlot>,
    /// The newest checkpoint of a job that has displaced partitions and a long checkpoint interval.
    pub infrequent_checkpoint: Option<ReportedCheckpoint>,
    /// The size of the newest checkpoints.
    pub state_bytes: u64,
    /// By directory, how the hook identifies each partition. Empty if the coordinator has no hook.
    pub route_keys: BTreeMap<String, RouteKey>,
    pub restarting_jobs: Vec<RestartingJob>,
}

/// A job whose partitions are unknown until it runs again.
#[derive(Clone, Debug, PartialEq)]
pub struct RestartingJob {
    pub directory_prefix: String,
    /// The start of each `RouteKey::partition` of the job.
    pub route_prefix: String,
}

/// A regular slot that a job has and does not use.
#[derive(Clone, Debug, PartialEq)]
pub struct FreeSlot {
    pub worker: String,
    /// The directories of the job's partitions start with this.
    pub directory_prefix: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RouteKey {
    pub partition: String,
    /// The slot in which the partition runs.
    pub owner: String,
}

impl Partitions {
    /// Returns `routes` in the hook's terms. A restarting job keeps its routes from `previous`.
    pub fn build_route_table(&self, routes: &[Route], previous: Option<&RouteTable>) -> RouteTable {
        let mut table = RouteTable::default();
        let Some(slots) = &self.slots else {
            routes.iter().for_each(|route| table.insert(&route.directory, &route.owner, &route.workers));
            return table;
        };
        for (key, route) in
            routes.iter().filter_map(|route| Some((slots.route_keys.get(&route.directory)?, route)))
        {
            table.insert(&key.partition, &key.owner, &route.workers);
        }
        if let Some(previous) = previous {
            slots.restarting_jobs.iter().for_each(|job| table.copy_routes(previous, &job.route_prefix));
        }
        table
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Partition {
    pub directory: String,
    /// The id of the worker that last loaded the partition. That worker may no longer exist.
    pub owner: String,
}

/// Runs the partition in `directory` on the first live entry of `workers`, as long as `owner` is still its
/// owner.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub directory: String,
    pub owner: String,
    pub workers: Vec<String>,
}

/// RocksDB's native metrics, aggregated over all of a job's instances.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RocksDbMetrics {
    pub key_count: f64,
    pub sst_bytes: f64,
    /// This counter and the next two start at zero with each Flink task or Spark driver.
    pub cache_hits: f64,
    pub cache_misses: f64,
    pub stalled_seconds: f64,
    pub compaction: BackgroundActivity,
    pub flush: BackgroundActivity,
}

/// The compactions or flushes of an average RocksDB instance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BackgroundActivity {
    /// The number that are running now.
    Sample(f64),
    /// Their cumulative duration in seconds.
    Total(f64),
}

impl Default for BackgroundActivity {
    fn default() -> Self {
        Self::Total(0.0)
    }
}

impl BackgroundActivity {
    /// Returns the cumulative duration, given that it was `previous_seconds` at `elapsed_seconds` before now.
    pub fn accumulate_seconds(self, previous_seconds: f64, elapsed_seconds: f64) -> f64 {
        match self {
            Self::Sample(running_count) => previous_seconds + running_count * elapsed_seconds,
            Self::Total(seconds) => seconds,
        }
    }
}
