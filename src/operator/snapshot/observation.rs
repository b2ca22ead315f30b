//! Reads the state of a snapshot from the cache.

use std::sync::Arc;

use kube::ResourceExt;

use crate::{
    api::{SnapshotPhase, StateSnapshot, StateStoreProfile},
    engine::{SnapshotSources, job_pods::JobPods},
    jobs::archive_job::JobOutcome,
    operator::context::Context,
    protocol::SnapshotReport,
};

#[derive(Default)]
pub struct SnapshotObservation {
    pub profile: Option<Arc<StateStoreProfile>>,
    pub pods: JobPods,
    /// All snapshots of the profile, oldest first.
    pub siblings: Vec<Arc<StateSnapshot>>,
    /// The state of the archive Job. `None` if that Job does not exist.
    pub outcome: Option<JobOutcome<SnapshotReport>>,
    /// The result of `SnapshotRequest::PollSources`, if this reconcile sent it.
    pub sources: Option<Result<SnapshotSources, String>>,
}

impl SnapshotObservation {
    /// Returns the name of another active snapshot of the same job that must end before `snapshot` starts.
    pub fn find_blocking_snapshot(&self, snapshot: &StateSnapshot) -> Option<String> {
        let active =
            self.siblings.iter().filter(|other| other.spec.job == snapshot.spec.job && other.is_active());
        // Snapshots from the same second are sorted by name, so the later one in that order may already be running.
        let first = active.min_by_key(|other| other.phase() != SnapshotPhase::Running)?;
        Some(first.name_any()).filter(|name| *name != snapshot.name_any())
    }
}

pub fn observe_snapshot(
    snapshot: &StateSnapshot,
    outcome: Option<JobOutcome<SnapshotReport>>,
    context: &Context,
) -> SnapshotObservation {
    let Some((profile, pods)) = context.cache.find_job(snapshot, &snapshot.spec.profile, &snapshot.spec.job)
    else {
        return SnapshotObservation { outcome, ..SnapshotObservation::default() };
    };
    let siblings = context.cache.list_snapshots(&profile);
    SnapshotObservation { profile: Some(profile), pods, siblings, outcome, sources: None }
}
