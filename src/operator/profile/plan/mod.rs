//! Computes a profile's `ProfilePlan` from a `ProfileObservation`. No I/O.

mod followers;
mod job_input;
mod job_status;
mod memory_shortage;
mod placeholders;
mod replica_nodes;
mod restore_nodes;
mod restored_savepoints;
mod routes;
mod spares;
mod standbys;
mod takeover;
mod unstarted_workers;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Node, Pod},
};
use kube::ResourceExt;

use self::job_input::JobInput;
pub use self::{followers::FollowerCommand, routes::RouteUpdate};
use super::{disk, observation::ProfileObservation};
use crate::{
    api::{
        ByteSize, JobStatus, StateRestore, StateStoreProfile,
        names::{NODE_ID_LABEL, compute_short_hash},
    },
    engine::Route,
    jobs::JobSettings,
    operator::snapshot::schedule::{self, SchedulerInput, SnapshotPlan},
};

const MAX_NODE_LABELS_PER_RECONCILE: usize = 64;
const MAX_FINISHED_RECOVERIES: usize = 50;

#[derive(Default)]
pub struct ProfilePlan {
    /// Each job's status, without the measurements that `build_status` adds.
    pub jobs: Vec<JobStatus>,
    /// Followers and placeholders.
    pub jobs_to_create: Vec<Job>,
    pub followers_to_update: Vec<Job>,
    /// Followers and placeholders.
    pub jobs_to_delete: Vec<Arc<Job>>,
    /// Keyed by job name.
    pub routes: BTreeMap<String, Vec<Route>>,
    pub route_updates: Vec<RouteUpdate>,
    pub commands: Vec<FollowerCommand>,
    /// Whether a job will need new routes within seconds, without a Kubernetes event.
    pub is_job_changing: bool,
    /// By job name, the id of a checkpoint that is too old for a rebalance.
    pub outdated_checkpoints: BTreeMap<String, i64>,
    /// The workers that cannot mount their volume on their node.
    pub mount_blocked_workers: Vec<Arc<Pod>>,
    /// The workers that never started on a dead node. They are deleted without a grace period.
    pub stranded_workers: Vec<Arc<Pod>>,
    /// The workers whose added memory keeps a worker from starting.
    pub oversized_workers: Vec<Arc<Pod>>,
    pub misplaced_spares: Vec<Arc<Pod>>,
    pub workers_over_volume_size: Vec<Arc<Pod>>,
    /// The nodes that need `NODE_ID_LABEL`.
    pub nodes_to_label: Vec<String>,
    /// Node names, each with the capacity to advertise as `DISK_RESOURCE`.
    pub disks_to_advertise: Vec<(String, ByteSize)>,
    pub expired_restores: Vec<Arc<StateRestore>>,
    pub snapshots: SnapshotPlan,
}

pub fn plan_profile(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
    settings: &JobSettings,
    now: Timestamp,
) -> ProfilePlan {
    let mut plan = ProfilePlan {
        workers_over_volume_size: disk::list_workers_to_replace(profile, observed),
        disks_to_advertise: disk::list_disks_to_advertise(profile, observed),
        stranded_workers: unstarted_workers::list_stranded_workers(profile, observed, now),
        nodes_to_label: list_nodes_to_label(profile, observed),
        expired_restores: list_expired_recoveries(observed),
        ..ProfilePlan::default()
    };
    let mut desired_jobs = BTreeSet::new();
    for name in list_job_names(profile, observed) {
        let pods = observed.jobs.get(name).cloned().unwrap_or_default();
        let job = JobInput::new(profile, observed, name, &pods, now);
        plan_job(&job, settings, &mut plan, &mut desired_jobs);
    }
    plan.jobs_to_delete = list_jobs_to_delete(observed, &desired_jobs);
    plan.route_updates = routes::plan_route_updates(observed, &plan.routes);
    plan.snapshots =
        schedule::plan_snapshots(profile, &build_scheduler_input(observed), &mut plan.jobs, settings, now);
    plan
}

/// Returns the jobs that have pods, are in the stored status, or have a requested restore.
fn list_job_names<'a>(
    profile: &'a StateStoreProfile,
    observed: &'a ProfileObservation,
) -> BTreeSet<&'a String> {
    let stored_names = profile.status.iter().flat_map(|status| &status.jobs).map(|job| &job.name);
    let requested_names = observed.restore_requests.iter().map(|restore| &restore.spec.job);
    observed.jobs.keys().chain(stored_names).chain(requested_names).collect()
}

/// Adds the status and the actions of `job` to `plan`, and the names of its followers and placeholders to `desired_jobs`.
fn plan_job(
    job: &JobInput,
    settings: &JobSettings,
    plan: &mut ProfilePlan,
    desired_jobs: &mut BTreeSet<String>,
) {
    let Some(mut status) = job_status::build_job_status(job) else { return };
    status.restore_nodes = restore_nodes::select_restore_nodes(job);
    status.spare_workers = spares::list_spare_names(job);
    status.takeover = takeover::build_takeover_status(job, &status).or(status.takeover.take());

    let standby_plan = standbys::plan_standbys(job, &status);
    status.replica_count = standby_plan.replica_count as i32;
    status.standbys = followers::build_standby_statuses(job, &standby_plan);
    status.preferred_nodes = standbys::list_preferred_nodes(job, &status, &standby_plan);
    if let Some(nodes) = &standby_plan.uncovered_nodes {
        status.uncovered_nodes.clone_from(nodes);
    }

    let placeholder_plan = placeholders::plan_for_standbys(job, &status, settings);
    desired_jobs.extend(placeholder_plan.desired_names);
    plan.nodes_to_label.extend(placeholder_plan.nodes_to_label);
    plan.outdated_checkpoints.extend(standby_plan.outdated_checkpoint.map(|id| (job.name.to_owned(), id)));

    let follower_plan = followers::plan_followers(job, &status, &standby_plan, settings);
    status.errors.extend(follower_plan.errors);
    desired_jobs.extend(follower_plan.desired_names);
    plan.jobs_to_create.extend(follower_plan.jobs_to_create.into_iter().chain(placeholder_plan.to_create));
    plan.followers_to_update.extend(follower_plan.jobs_to_update);
    plan.commands.extend(follower_plan.commands);
    plan.routes.extend(standby_plan.routes.map(|routes| (job.name.to_owned(), routes)));

    plan.mount_blocked_workers.extend(unstarted_workers::list_mount_blocked_workers(job));
    plan.oversized_workers.extend(memory_shortage::plan_downsizing(
        job.observed,
        job.pods,
        job.previous_status,
        &mut status,
        job.now,
    ));
    plan.misplaced_spares.extend(spares::list_misplaced_spares(job, &status));
    plan.is_job_changing |= takeover::is_changing(job, &status);
    plan.jobs.push(status);
}

/// Returns the followers and placeholders that are not in `desired_names`.
fn list_jobs_to_delete(observed: &ProfileObservation, desired_names: &BTreeSet<String>) -> Vec<Arc<Job>> {
    let jobs =
        observed.followers.iter().chain(observed.placeholders.iter().map(|placeholder| &placeholder.job));
    jobs.filter(|job| !desired_names.contains(&job.name_any())).cloned().collect()
}

/// Returns the finished recoveries beyond the newest `MAX_FINISHED_RECOVERIES`.
fn list_expired_recoveries(observed: &ProfileObservation) -> Vec<Arc<StateRestore>> {
    // While a lost worker's pod remains on a dead node, its recovery prevents a duplicate from being opened.
    let has_remaining_pod = |recovery: &StateRestore| {
        observed.pods.iter().any(|pod| pod.uid().is_some_and(|uid| recovery.has_lost_worker(&uid)))
    };
    let finished = observed.recoveries.iter().rev().filter(|recovery| recovery.phase().is_final());
    finished.skip(MAX_FINISHED_RECOVERIES).filter(|recovery| !has_remaining_pod(recovery)).cloned().collect()
}

/// With Karpenter, a worker's affinity can identify a node only by `NODE_ID_LABEL`.
fn list_nodes_to_label(profile: &StateStoreProfile, observed: &ProfileObservation) -> Vec<String> {
    let get_unlabelled_name = |node: &Arc<Node>| {
        let name = node.name_any();
        (observed.is_avoided(profile, &name)
            && node.labels().get(NODE_ID_LABEL) != Some(&compute_short_hash(&name)))
        .then_some(name)
    };
    let nodes = observed.nodes.iter().filter(|_| observed.has_karpenter == Some(true));
    nodes.filter_map(get_unlabelled_name).take(MAX_NODE_LABELS_PER_RECONCILE).collect()
}

fn build_scheduler_input(observed: &ProfileObservation) -> SchedulerInput<'_> {
    SchedulerInput {
        pods_by_job: &observed.jobs,
        views: &observed.views,
        snapshots: &observed.snapshots,
        restore_requests: &observed.restore_requests,
        snapshots_in_use: &observed.snapshots_in_use,
        prune_jobs: &observed.prune_jobs,
    }
}
