//! The StateSnapshot resource, and the snapshot sections of a profile's spec and status.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Reason, SnapshotReason, VolumeClaim,
    condition::Condition,
    location::build_location_rule,
    names::compute_short_hash,
    store_access::{build_object_name_rule, build_single_identity_rule, build_volume_claim_rule},
};

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = build_single_identity_rule())]
#[x_kube(validation = build_volume_claim_rule())]
pub struct Snapshots {
    /// Specifies the directory that stores the snapshots, such as `s3://backups/orders`. The archive of each job is
    /// the subdirectory `NAMESPACE/JOB`.
    #[schemars(length(max = 512))]
    #[x_kube(validation = build_location_rule())]
    pub location: String,
    /// Specifies the schedule as a cron expression with five fields, such as `0 */6 * * *`. Without a schedule,
    /// snapshots are taken only on request.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 200))]
    pub schedule: Option<String>,
    /// Specifies the time zone of the schedule, such as `Europe/Berlin`. The default is UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub time_zone: Option<String>,
    /// If true, the schedule and retention are paused.
    #[serde(default)]
    pub suspend: bool,
    /// Specifies how many seconds a snapshot may take, measured from the creation of its StateSnapshot.
    #[serde(default = "default_deadline_seconds")]
    #[schemars(range(min = 10, max = 86400))]
    pub deadline_seconds: i32,
    /// Selects the format of Flink savepoints. The default is `Native`, which can be prefetched.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<SavepointFormat>,
    /// Selects which snapshots of a job are retained. The newest snapshot is always retained.
    #[serde(default)]
    pub retention: Retention,
    /// Names a Secret with credentials that can read the checkpoints and write the snapshots. For snapshots, it
    /// replaces the identity in `checkpoints`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = build_object_name_rule())]
    pub secret_name: Option<String>,
    /// Names a service account that can read the checkpoints and write the snapshots. For snapshots, it replaces
    /// the identity in `checkpoints`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = build_object_name_rule())]
    pub service_account_name: Option<String>,
    /// Specifies the shared file system that contains a `file` location.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_claim: Option<VolumeClaim>,
}

fn default_deadline_seconds() -> i32 {
    3600
}

impl Snapshots {
    /// Returns the URI of the directory that contains all snapshots of `job`.
    pub fn get_archive_uri(&self, namespace: &str, job: &str) -> String {
        format!("{}/{namespace}/{job}", self.location.trim_end_matches('/'))
    }

    pub fn deadline(&self) -> SignedDuration {
        SignedDuration::from_secs(self.deadline_seconds.into())
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Retention {
    /// Specifies the maximum number of snapshots to retain for each job.
    #[serde(default = "default_retention_count")]
    #[schemars(range(min = 1, max = 1000))]
    pub count: i32,
    /// Specifies the age in days after which a snapshot is deleted, even if fewer than `count` remain.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 36500))]
    pub days: Option<i32>,
}

fn default_retention_count() -> i32 {
    10
}

impl Default for Retention {
    fn default() -> Self {
        Self { count: default_retention_count(), days: None }
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SavepointFormat {
    #[default]
    Native,
    Canonical,
}

/// The spec identifies the job to take a snapshot of. Deleting this object deletes no data.
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "statestore.dev",
    version = "v1alpha1",
    kind = "StateSnapshot",
    namespaced,
    status = "SnapshotStatus",
    derive = "PartialEq",
    category = "statestore",
    doc = "A StateSnapshot is one durable snapshot of a job's state, stored in the `snapshots.location` of the job's profile.",
    validation = Rule::new("size(self.metadata.name) <= 63").message("metadata.name must have at most 63 characters"),
    printcolumn = r#"{"name":"Job","type":"string","jsonPath":".spec.job"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[0].reason"}"#,
    printcolumn = r#"{"name":"Size","type":"string","jsonPath":".status.size"}"#,
    printcolumn = r#"{"name":"Seconds","type":"integer","jsonPath":".status.seconds"}"#,
    printcolumn = r#"{"name":"Keep","type":"boolean","jsonPath":".spec.keep"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("self.profile == oldSelf.profile && self.job == oldSelf.job")
    .message("a snapshot's profile and job cannot be changed"))]
pub struct SnapshotSpec {
    /// Names the StateStoreProfile that the job uses.
    #[schemars(length(min = 1, max = 63))]
    pub profile: String,
    /// Names the job, as it appears in `status.jobs` of the profile.
    #[schemars(length(min = 1, max = 63))]
    #[x_kube(validation = build_job_name_rule())]
    pub job: String,
    /// Overrides the savepoint format of the profile, for Flink. A job can change its state backend only by
    /// restoring from a `Canonical` savepoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<SavepointFormat>,
    /// If true, retention never deletes this snapshot. Scheduled snapshots are created with `false`.
    #[serde(default = "default_is_pinned")]
    #[serde(rename = "keep")]
    pub is_pinned: bool,
    /// Records the scheduled time for which this snapshot was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduled_for: Option<Time>,
}

fn default_is_pinned() -> bool {
    true
}

/// Returns the rule for a job name, which is used as a label value and as a path segment.
pub(super) fn build_job_name_rule() -> kube::core::Rule {
    kube::core::Rule::new("self.matches('^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$')")
        .message("must be a job's name: letters, digits, '-', '_' and '.'")
}

/// The status reports the progress and the result of the snapshot.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotStatus {
    /// Reports the phase of the snapshot. In `Pending`, it waits for the job or for an earlier snapshot. In
    /// `Running`, it is being written. In `Ready`, every object has been verified. In `Failed`, the data that it
    /// wrote is deleted. In `Expired`, retention is deleting it.
    #[serde(default)]
    pub phase: SnapshotPhase,
    /// Contains the condition `Ready`, which is true when a job can be restored from the snapshot.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Gives the directory that contains all snapshots of the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<String>,
    /// Lists the savepoints that Flink wrote, or the checkpoint directories of the Spark queries.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<String>,
    /// Counts the attempts that have failed.
    #[serde(default)]
    pub failures: i32,
    /// Is true if the job failed over during an attempt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interrupted: bool,
    /// Is true if another savepoint would probably restart the job or block its checkpoints. The job's schedule is
    /// then held until a later snapshot is ready, this object is deleted, or `snapshots.location` changes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub holds_schedule: bool,
    /// Gives the time of the next attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_at: Option<Time>,
    /// Gives the time of the snapshot. The snapshot contains no state from after this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taken_at: Option<Time>,
    /// Gives the total size of the files that a restore reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<String>,
    /// Gives the size of the files that are not shared with an earlier snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copied: Option<String>,
    /// Gives the number of seconds from the creation of this object until the snapshot was ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<i64>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SnapshotPhase {
    #[default]
    Pending,
    Running,
    Ready,
    Failed,
    Expired,
}

impl StateSnapshot {
    pub fn phase(&self) -> SnapshotPhase {
        self.status.as_ref().map(|status| status.phase).unwrap_or_default()
    }

    pub fn is_active(&self) -> bool {
        matches!(self.phase(), SnapshotPhase::Pending | SnapshotPhase::Running)
    }

    /// Returns the name of the snapshot's directory. It includes a hash of the uid, so a later object with the same
    /// name gets a different directory.
    pub fn id(&self) -> String {
        format!("{}-{}", self.name_any(), compute_short_hash(self.uid().unwrap_or_default()))
    }

    pub fn created_at(&self) -> Timestamp {
        self.creation_timestamp().map(|time| time.0).unwrap_or_default()
    }

    pub fn holds_schedule(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.holds_schedule)
    }

    pub fn is_in_archive(&self, archive: &str) -> bool {
        self.status.as_ref().is_some_and(|status| status.archive.as_deref() == Some(archive))
    }

    pub fn condition(&self) -> Option<&Condition> {
        self.status.as_ref()?.conditions.first()
    }

    /// Returns the condition if its reason is a failure, or is unknown to this release.
    pub fn find_failure(&self) -> Option<&Condition> {
        self.condition().filter(|condition| {
            SnapshotReason::from_condition(condition).is_none_or(SnapshotReason::is_failure)
        })
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotsStatus {
    /// Gives the schedule and the time zone from which `nextRun` was computed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
    /// Gives the time at which the next snapshot is due. The time is in the past while the job is down, another
    /// snapshot is in progress, or the schedule is held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_run: Option<Time>,
    /// Names the failed StateSnapshot that holds the schedule. The condition of that snapshot gives the cause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_by: Option<String>,
    /// Names the newest StateSnapshot that is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_success: Option<String>,
    /// Gives the time at which the `lastSuccess` snapshot was taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taken_at: Option<Time>,
    /// Gives the size of the `lastSuccess` snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<String>,
    /// Gives the number of seconds that the `lastSuccess` snapshot took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<i64>,
}
