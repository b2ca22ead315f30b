//! The condition types, and the reasons of conditions and events.
//!
//! A variant's name is the string in the status or the event, so renaming a variant changes the public API.
//! `docs/status.md` documents each reason. A stored condition keeps its type and reason as strings, so a status
//! that another release wrote still deserializes.

use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use strum::{EnumString, IntoStaticStr};

#[derive(IntoStaticStr, Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConditionType {
    /// A condition of a profile, and the only condition of a snapshot.
    Ready,
    PodsCurrent,
    LocalDisk,
    JobsConfigured,
    Warm,
    MemoryFits,
    DiskFits,
    Snapshots,
    CoordinatorsRestart,
    /// The only condition of a restore.
    Restored,
}

impl ConditionType {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Returns whether `condition` has this type.
    pub fn matches(self, condition: &Condition) -> bool {
        condition.type_ == self.as_str()
    }
}

/// The reason of a condition or an event.
pub trait Reason: Copy + Send + FromStr + Into<&'static str> {
    fn as_str(self) -> &'static str {
        self.into()
    }

    /// Returns the reason of `condition`, or `None` if this release does not know it.
    fn from_condition(condition: &Condition) -> Option<Self> {
        condition.reason.parse().ok()
    }

    /// Returns whether `condition` has this reason.
    fn matches(self, condition: &Condition) -> bool {
        condition.reason == self.as_str()
    }
}

impl Reason for ProfileReason {}
impl Reason for RestoreReason {}
impl Reason for SnapshotReason {}
impl Reason for EventReason {}

/// The reasons of a StateStoreProfile's conditions, grouped by condition type.
#[derive(EnumString, IntoStaticStr, Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProfileReason {
    // Ready. `Invalid` is also a reason of `Snapshots`.
    InForce,
    ApplyFailed,
    NoAgent,
    Invalid,
    // PodsCurrent
    Current,
    Missed,
    Outdated,
    // LocalDisk
    OnLocalDisks,
    OnRootDisk,
    // JobsConfigured
    NothingMissing,
    JobNeedsChange,
    // Warm
    Warm,
    Off,
    NoJobs,
    NoCheckpoint,
    Starting,
    Filling,
    NoStandbyNode,
    PrefetchFailing,
    StateTooLarge,
    StateOnHeap,
    FullCheckpoints,
    // MemoryFits
    WithinLimit,
    NearLimit,
    OutOfMemory,
    NotGranted,
    // DiskFits
    NoSize,
    Reserved,
    NotReserved,
    Outgrown,
    // Snapshots
    OnTime,
    NoSnapshotYet,
    StoreFailing,
    SnapshotFailing,
    ScheduleHeld,
    Overdue,
    // CoordinatorsRestart
    NoneAtRisk,
    NotRestarted,
}

impl ProfileReason {
    /// Returns whether the reason reports an operation that fails with an error.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::PrefetchFailing | Self::StoreFailing | Self::SnapshotFailing)
    }

    /// Returns whether a false condition with this reason occurs in normal operation, and so gets no warning event.
    pub fn is_routine(self) -> bool {
        matches!(
            self,
            Self::Off
                | Self::NoJobs
                | Self::NoCheckpoint
                | Self::Starting
                | Self::Filling
                | Self::StateOnHeap
                | Self::FullCheckpoints
                | Self::NoSnapshotYet
        )
    }
}

/// The reasons of a StateRestore's `Restored` condition.
#[derive(EnumString, IntoStaticStr, Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestoreReason {
    // Recoveries and requested restores
    Restored,
    TimedOut,
    Invalid,
    // Recoveries
    LossNoticed,
    AwaitingReplacement,
    RestoringState,
    RestoredOnOtherWorkers,
    SignalWithdrawn,
    SignalExpired,
    JobGone,
    // Requested restores
    ProfileNotFound,
    Queued,
    Verifying,
    Verified,
    NotRestorable,
    StoreFailing,
    NoNode,
    Prefetching,
    PrefetchFailing,
    AwaitingJob,
}

/// The reasons of a StateSnapshot's `Ready` condition.
#[derive(EnumString, IntoStaticStr, Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnapshotReason {
    Queued,
    Started,
    VerifyingAccess,
    Writing,
    Checking,
    Complete,
    Expired,
    NoLocation,
    JobNotRunning,
    CoordinatorUnreachable,
    AccessDenied,
    AccessUnverified,
    SavepointFailed,
    StoreFailing,
    NotCompleted,
    DeadlineExceeded,
    Invalid,
}

impl SnapshotReason {
    /// Returns false for the steps in the lifecycle of a successful snapshot, and true for every other reason.
    pub fn is_failure(self) -> bool {
        !matches!(
            self,
            Self::Queued
                | Self::Started
                | Self::VerifyingAccess
                | Self::Writing
                | Self::Checking
                | Self::Complete
                | Self::Expired
        )
    }
}

/// The reasons of the events that do not report a change of a condition.
#[derive(EnumString, IntoStaticStr, Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventReason {
    // On a pod
    ProfileNotFound,
    // On a custom resource of any kind that cannot be deserialized, whose condition gets this reason too
    Invalid,
    // On a profile
    #[strum(serialize = "OOMKilled")]
    OomKilled,
    Prefetching,
    SpareMisplaced,
    VolumeOutgrown,
    WorkerCannotMount,
    WorkerDownsized,
    WorkerStranded,
    // On a restore
    WorkerMoved,
    WorkerNotMoved,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{build_snapshot, build_timestamp};

    #[test]
    fn status_with_an_unknown_reason_deserializes_and_counts_as_a_failure() {
        let condition = json!({
            "type": "Ready", "status": "False", "reason": "FromALaterRelease", "message": "",
            "lastTransitionTime": build_timestamp(0),
        });
        let snapshot = build_snapshot("a", 0, json!({"status": {"conditions": [condition]}}));
        assert_eq!(SnapshotReason::from_condition(snapshot.condition().unwrap()), None);
        assert!(snapshot.find_failure().is_some());
    }
}
