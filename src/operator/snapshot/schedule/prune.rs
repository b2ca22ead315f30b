//! Plans the expiry of one job's snapshots, and the Job that deletes their data. No I/O.
//!
//! A prune Job runs after every change to the snapshots, so its result also shows whether the store is writable.

use std::sync::Arc;

use jiff::SignedDuration;
use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;

use super::{input::JobInput, retention};
use crate::{
    api::{JobStatus, SnapshotPhase, StateSnapshot, names::build_child_name},
    jobs::{
        JobSettings,
        archive_job::{ArchiveJob, JobOutcome, build_archive_job},
    },
    protocol::PruneReport,
};

/// The `PruneReport`, which has a reason for each retained snapshot, must fit in a termination message.
const MAX_SNAPSHOTS_PER_JOB: usize = 24;
const PRUNE_RETRY_DELAY: SignedDuration = SignedDuration::from_mins(10);

#[derive(Default)]
pub struct PrunePlan {
    pub snapshots_to_expire: Vec<StateSnapshot>,
    /// The objects whose data has been deleted.
    pub snapshots_to_delete: Vec<StateSnapshot>,
    /// The name of the prune Job for the current set of snapshots. Any other prune Job of this job is obsolete.
    pub job_name: String,
    pub job_to_create: Option<Job>,
    /// A Job that left data behind, and is deleted so that it runs again.
    pub job_to_delete: Option<Arc<Job>>,
    pub error: Option<String>,
}

/// `statuses` has the new status of each job of the profile.
pub fn plan_pruning(job: &JobInput, statuses: &[JobStatus], settings: &JobSettings) -> PrunePlan {
    let archive = job.get_archive_uri();
    let is_in_archive = |snapshot: &&StateSnapshot| {
        snapshot.status.as_ref().and_then(|status| status.archive.as_ref()).is_none_or(|uri| *uri == archive)
    };
    let snapshots: Vec<_> = job.snapshots.iter().copied().filter(is_in_archive).collect();
    let is_in_use = |snapshot: &StateSnapshot| is_snapshot_in_use(snapshot, job, statuses);
    let mut plan = PrunePlan::default();
    if !job.spec.suspend {
        let expiring = retention::list_expiring(&snapshots, &job.spec.retention, is_in_use, job.now);
        plan.snapshots_to_expire = expiring.into_iter().cloned().collect();
    }

    let is_prunable = |snapshot: &&StateSnapshot| match snapshot.phase() {
        SnapshotPhase::Expired => !snapshot.spec.is_pinned && !job.spec.suspend && !is_in_use(snapshot),
        phase => phase == SnapshotPhase::Failed,
    };
    let mut targets: Vec<_> = snapshots.iter().copied().filter(is_prunable).collect();
    // A failed snapshot whose object is retained is a target of every Job, so it must not displace the others.
    targets.sort_by_key(|snapshot| !retention::can_delete_object(snapshot, &snapshots));
    targets.truncate(MAX_SNAPSHOTS_PER_JOB);

    let mut arguments = vec!["prune".to_owned(), archive];
    arguments.extend(targets.iter().map(|snapshot| snapshot.id()));
    plan.job_name = build_job_name(job, &arguments, &snapshots);
    match job.scheduler.prune_jobs.iter().find(|prune| prune.job.name_any() == plan.job_name) {
        Some(prune_job) => plan.add_job_outcome(job, prune_job, &targets, &snapshots),
        None if snapshots.iter().any(|snapshot| snapshot.is_active()) => {}
        None => {
            arguments.extend(build_running_arguments(job, statuses));
            plan.add_new_job(job, &arguments, !targets.is_empty(), settings);
        }
    }
    plan
}

impl PrunePlan {
    fn add_new_job(
        &mut self,
        job: &JobInput,
        arguments: &[String],
        has_targets: bool,
        settings: &JobSettings,
    ) {
        let worker = job.find_pods().and_then(|pods| pods.iter_live_workers().next()).map(|pod| &**pod);
        // The Job may need a worker's identity, so without a worker it runs only if there is data to delete.
        if worker.is_some() || has_targets {
            match build_archive_job(&self.job_name, job.profile, (job.profile, worker), arguments, settings) {
                Ok(prune_job) => self.job_to_create = Some(prune_job),
                Err(error) => self.error = Some(error.to_string()),
            }
        }
    }

    fn add_job_outcome(
        &mut self,
        job: &JobInput,
        prune_job: &ArchiveJob,
        targets: &[&StateSnapshot],
        snapshots: &[&StateSnapshot],
    ) {
        let (error, needs_retry) = match prune_job.get_outcome::<PruneReport>() {
            JobOutcome::Succeeded(report) => {
                let is_deletable = |snapshot: &&StateSnapshot| {
                    !report.kept.contains_key(&snapshot.id())
                        && retention::can_delete_object(snapshot, snapshots)
                };
                self.snapshots_to_delete = targets.iter().copied().filter(is_deletable).cloned().collect();
                (None, !report.kept.is_empty())
            }
            JobOutcome::Running(error) => (error, false),
            JobOutcome::Failed(error) => (Some(error), true),
            JobOutcome::ReportLost => (None, true),
        };
        let created_at = prune_job.job.creation_timestamp();
        let is_retry_due = created_at.is_some_and(|time| job.now.duration_since(time.0) > PRUNE_RETRY_DELAY);
        self.job_to_delete = (needs_retry && is_retry_due).then(|| prune_job.job.clone());
        self.error = error;
    }
}

fn can_claim_snapshots(job: &JobInput) -> bool {
    job.profile.spec.engine.implementation().snapshot_strategy().can_jobs_claim_snapshots()
}

fn is_snapshot_in_use(snapshot: &StateSnapshot, job: &JobInput, statuses: &[JobStatus]) -> bool {
    let (id, input) = (snapshot.id(), job.scheduler);
    let is_running =
        statuses.iter().any(|status| status.name == job.name && !status.checkpoint_directories.is_empty())
            || matches!(input.views.get(job.name), Some(Ok(view)) if view.idle_workers.is_some());
    // The last checkpoint of a suspended Flink job may depend on a savepoint that the job has claimed.
    let may_be_claimed = can_claim_snapshots(job) && !is_running;
    // A restore that has not selected its snapshot yet may select any snapshot of its job.
    let is_requested = input.restore_requests.iter().any(|restore| {
        restore.selected_snapshot().map_or(restore.spec.job == job.name, |selected| selected.id == id)
    });
    may_be_claimed
        || is_requested
        || input.snapshots_in_use.contains(&id)
        || statuses.iter().any(|status| status.started_from.contains(&id))
}

/// The name changes with the profile's generation, with `arguments`, and whenever a snapshot ends.
fn build_job_name(job: &JobInput, arguments: &[String], snapshots: &[&StateSnapshot]) -> String {
    let last_ended = snapshots.iter().rfind(|snapshot| !snapshot.is_active()).map(|snapshot| snapshot.id());
    let identity =
        format!("{:?} {:?} {arguments:?} {last_ended:?}", job.profile.uid(), job.profile.metadata.generation);
    build_child_name(job.name, "prune", &identity)
}

/// Returns a `--running` option for each checkpoint directory that may refer to a claimed snapshot.
fn build_running_arguments(job: &JobInput, statuses: &[JobStatus]) -> Vec<String> {
    let statuses = statuses.iter().filter(|_| can_claim_snapshots(job));
    let directories = statuses.flat_map(|status| &status.checkpoint_directories);
    directories.map(|directory| format!("--running={directory}")).collect()
}
