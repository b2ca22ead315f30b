//! The report of the hook in a JobManager.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Deserialize, Debug, Default)]
#[serde(default)]
pub struct JobManagerReport {
    /// The `EncodedRouteTable::hash` of the routes that the hook enforces.
    #[serde(rename = "routes")]
    pub routes_hash: String,
    #[serde(rename = "problem")]
    pub error: Option<String>,
    /// By job id, the error for which the hook has disabled that job's routes for 30 s.
    #[serde(rename = "jobProblems")]
    pub job_errors: BTreeMap<String, String>,
    /// The jobs that are running. A standby JobManager has none.
    pub jobs: Vec<ReportedJob>,
}

#[derive(Deserialize, Debug, Default)]
#[serde(rename_all = "camelCase", default)]
pub struct ReportedJob {
    pub id: String,
    pub vertices: Vec<ReportedVertex>,
    pub partitions: Vec<ReportedSlot>,
    /// The TaskManager of each regular slot that the job has and does not use.
    pub free_slots: Vec<String>,
    /// Whether the job uses fine-grained resource management.
    pub has_slot_profiles: bool,
    /// Whether the hook has stopped using reserve slots, because the job kept failing in them.
    pub is_suspended: bool,
    /// The newest completed checkpoint.
    pub checkpoint: Option<ReportedCheckpoint>,
}

#[derive(Deserialize, Debug)]
pub struct ReportedVertex {
    pub id: String,
    pub operators: Vec<String>,
}

#[derive(Deserialize, Debug)]
#[serde(rename_all = "camelCase")]
pub struct ReportedSlot {
    pub allocation: String,
    /// The TaskManager's resource id.
    pub worker: String,
    pub is_reserve: bool,
    /// For each entry of `ReportedJob::vertices`, the index of its subtask in this slot, or -1.
    pub subtasks: Vec<i32>,
}

#[derive(Deserialize, Clone, Copy, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ReportedCheckpoint {
    pub id: i64,
    /// The time since the checkpoint completed.
    pub age_seconds: u64,
}
