//! The StateRestore resource.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{RestoreRequest, SelectedSnapshot, condition::Condition, snapshot::build_job_name_rule};

/// The spec contains either the snapshot that a user requests, or the incident that the operator recorded.
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "statestore.dev",
    version = "v1alpha1",
    kind = "StateRestore",
    namespaced,
    status = "RestoreStatus",
    category = "statestore",
    doc = "A StateRestore is either a requested restore of one job from a snapshot, or the automatic recovery of a job that lost its workers on one node.",
    printcolumn = r#"{"name":"Job","type":"string","jsonPath":".spec.job"}"#,
    printcolumn = r#"{"name":"Cause","type":"string","jsonPath":".spec.incident.cause"}"#,
    printcolumn = r#"{"name":"Signal","type":"string","priority":1,"jsonPath":".status.signal.name"}"#,
    printcolumn = r#"{"name":"From","type":"string","jsonPath":".spec.incident.node"}"#,
    printcolumn = r#"{"name":"To","type":"string","jsonPath":".status.replacements[0].node"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Cached%","type":"integer","jsonPath":".status.files.percentFromCache"}"#,
    printcolumn = r#"{"name":"Seconds","type":"integer","jsonPath":".status.seconds"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("self == oldSelf").message("a restore's spec cannot be changed"))]
#[x_kube(validation = Rule::new("has(self.snapshot) != has(self.incident)")
    .message("is required, and cannot go with an incident; `snapshot: {}` takes the newest").field_path(".snapshot"))]
pub struct RestoreSpec {
    /// Names the StateStoreProfile that the job uses.
    #[schemars(length(min = 1, max = 63))]
    pub profile: String,
    /// Names the job, as it appears in `status.jobs` of the profile.
    #[schemars(length(min = 1, max = 63))]
    #[x_kube(validation = build_job_name_rule())]
    pub job: String,
    /// Selects the snapshot to restore.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<RestoreRequest>,
    /// Describes the loss of workers for which the operator created this restore.
    #[serde(default, skip_serializing_if = "Incident::is_absent")]
    pub incident: Incident,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Incident {
    /// Names the node that the workers ran on.
    #[schemars(length(min = 1, max = 253))]
    pub node: String,
    /// Gives the first indication of the loss. `WorkerStopped` means that the pod terminated with no other
    /// indication.
    pub cause: Cause,
    /// Lists the workers that are lost or about to be lost.
    #[schemars(length(min = 1, max = 256))]
    pub workers: Vec<LostWorker>,
}

impl Incident {
    pub fn is_absent(&self) -> bool {
        self.workers.is_empty()
    }

    pub fn subtasks(&self) -> impl Iterator<Item = u32> {
        self.workers.iter().flat_map(|worker| &worker.subtasks).map(|index| index.unsigned_abs())
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
pub enum Cause {
    TerminationTaint,
    NodeCordoned,
    NodeNotice,
    NodeLost,
    Evicted,
    #[default]
    WorkerStopped,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct LostWorker {
    /// Gives the name of the pod.
    #[schemars(length(max = 253))]
    pub name: String,
    /// Gives the UID of the pod.
    #[schemars(length(max = 64))]
    pub uid: String,
    /// Lists the indexes of the Flink subtasks whose state the worker held, if they are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub subtasks: Vec<i32>,
}

/// The status reports the progress and the result of the restore.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct RestoreStatus {
    /// Gives the generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Reports the phase of the restore. In `Noticed`, the workers are still running. In `Restoring`, at least one
    /// has stopped. In `Completed`, the engine runs every task again. In `Cancelled`, the signal was withdrawn or
    /// has expired, or the job no longer exists. In `Failed`, the job was not running again after 15 minutes. A
    /// restore from a snapshot is first `Verifying`, then `Warming`, and then `Ready` until you start the job from
    /// the snapshot, for at most one day.
    #[serde(default)]
    pub phase: RestorePhase,
    /// Contains the condition `Restored`, which is true when the engine runs every task again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Describes the snapshot that was selected and verified.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SelectedSnapshot>,
    /// Describes the most severe signal of the node, or its last signal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<Signal>,
    /// Gives the ID of the Flink checkpoint that was triggered by an imminent signal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<i64>,
    /// Lists the workers that took over the lost state. For Spark, these are the executors that loaded state.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replacements: Vec<Replacement>,
    /// Records the time of each step. With several workers, a step is recorded when the last worker completes it.
    #[serde(default)]
    pub timeline: Timeline,
    /// Gives the number of seconds from `timeline.workerStopped` to `timeline.restored`. This excludes the time
    /// taken to detect a loss that had no signal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<i64>,
    /// Reports where the replacements got their RocksDB files, as counted by the hook. The field is absent without
    /// the hook.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files: Option<FileCounts>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Signal {
    /// Gives the name of the signal in the Helm chart's signal table.
    pub name: String,
    /// Distinguishes this signal from a later signal with the same name.
    pub id: String,
    /// Gives the severity of the signal. `Advisory` means that the node may terminate, so a standby node is warmed.
    /// `Imminent` means that the node will terminate, so the workers are evicted. `Gone` means that the node has
    /// terminated.
    pub severity: Severity,
    /// Gives the category of the signal.
    pub cause: Cause,
    /// Gives the time at which the signal was raised or, if that is unknown, first observed.
    pub since: Time,
    /// Gives the time at which the node is expected to terminate, for an imminent signal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Time>,
}

impl Signal {
    pub fn is_terminating(&self) -> bool {
        self.severity > Severity::Advisory
    }
}

#[derive(
    JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display,
)]
pub enum Severity {
    Advisory,
    Imminent,
    Gone,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
pub enum RestorePhase {
    #[default]
    Noticed,
    Restoring,
    Verifying,
    Warming,
    Ready,
    Completed,
    Cancelled,
    Failed,
}

impl RestorePhase {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Cancelled | Self::Failed)
    }
}

impl StateRestore {
    pub fn phase(&self) -> RestorePhase {
        self.status.as_ref().map(|status| status.phase).unwrap_or_default()
    }

    pub fn selected_snapshot(&self) -> Option<&SelectedSnapshot> {
        self.status.as_ref()?.snapshot.as_ref()
    }

    pub fn signal(&self) -> Option<&Signal> {
        self.status.as_ref()?.signal.as_ref()
    }

    pub fn replacements(&self) -> &[Replacement] {
        self.status.as_ref().map_or(&[], |status| &status.replacements)
    }

    pub fn has_replacement(&self, pod_uid: &str) -> bool {
        self.replacements().iter().any(|replacement| replacement.uid == pod_uid)
    }

    pub fn has_lost_worker(&self, pod_uid: &str) -> bool {
        self.spec.incident.workers.iter().any(|worker| worker.uid == pod_uid)
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Replacement {
    /// Gives the name of the pod.
    pub name: String,
    /// Gives the UID of the pod.
    pub uid: String,
    /// Names the node that the pod was scheduled to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Timeline {
    /// Records when the operator observed the first indication of the loss.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "noticed")]
    pub detected: Option<Time>,
    /// Records when the operator evicted the workers, before the deadline of an imminent signal.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "moved")]
    pub evicted: Option<Time>,
    /// Records when the first lost worker began to terminate, or was found to have terminated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker_stopped: Option<Time>,
    /// Records when the replacement pod was created. For a spare worker, this is before the loss. Spark does not
    /// wait for a replacement pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replacement_created: Option<Time>,
    /// Records when the container of the replacement pod started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replacement_started: Option<Time>,
    /// Records when the hook handled the last file, by linking it from the cache or leaving it for the engine to
    /// download.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files_handled: Option<Time>,
    /// Records when the engine reported every task as running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restored: Option<Time>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct FileCounts {
    /// Counts the bytes that were already in the cache.
    pub linked_bytes: i64,
    /// Counts the bytes that arrived in the cache while the engine waited.
    pub awaited_bytes: i64,
    /// Counts the bytes that the engine downloaded itself.
    pub missed_bytes: i64,
    /// Gives the linked and awaited bytes as a percentage of all bytes, rounded down.
    pub percent_from_cache: i32,
}

impl FileCounts {
    pub fn format_sizes(&self) -> String {
        let [linked, awaited, missed] = [self.linked_bytes, self.awaited_bytes, self.missed_bytes]
            .map(|bytes| super::ByteSize(bytes.unsigned_abs()).format_rounded());
        format!("{linked} linked, {awaited} awaited, {missed} missed")
    }
}
