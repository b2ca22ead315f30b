//! The input of a profile's plan and status: cached objects, and what agents and coordinators report.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Node, Pod, ResourceQuota},
};
use kube::ResourceExt;

use crate::{
    api::{
        LocalDisk, RestorePhase, Signal, StateRestore, StateSnapshot, StateStoreProfile, truncate_message,
    },
    engine::{JobView, job_pods::JobPods},
    jobs::{archive_job::ArchiveJob, placeholder::Placeholder},
    kubernetes::{resources::NodeUsage, scheduling},
    operator::{
        Context,
        cache::{agents::NodeReports, reachability::Unreachability},
    },
    protocol::{DiskReport, FollowerStatus, JobReport, hash_directories, route_table::RouteTable},
};

/// The time that an agent on a new node gets to pull its image and start.
pub const AGENT_STARTUP_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);
/// If polling the coordinators takes longer than this, the pods are listed again.
const MAX_POD_LIST_AGE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct ProfileObservation {
    /// Every pod with the profile's label.
    pub pods: Vec<Arc<Pod>>,
    /// The `pods` that belong to a job, keyed by job name.
    pub jobs: BTreeMap<String, JobPods>,
    /// Each coordinator's view or the error from polling it, keyed by job name.
    pub views: BTreeMap<String, Result<JobView, String>>,
    /// The last routes of the jobs whose slots outlive their coordinator, keyed by job name.
    pub route_tables: BTreeMap<String, Arc<RouteTable>>,
    /// The nodes that have the labels that the profile's volume requires.
    pub nodes: Vec<Arc<Node>>,
    /// Keyed by node name.
    pub signals: HashMap<String, Signal>,
    /// Keyed by node name.
    pub unreachable_nodes: HashMap<String, Unreachability>,
    pub has_karpenter: Option<bool>,
    /// The quotas of the profile's namespace.
    pub quotas: Vec<Arc<ResourceQuota>>,
    pub node_usage: Arc<NodeUsage>,
    pub reports: NodeReports,
    pub has_agent_grace_period_elapsed: bool,
    pub uses_empty_dir: bool,
    /// The last known state of the workers that were recently OOM-killed.
    pub oom_killed_workers: Vec<Arc<Pod>>,
    pub followers: Vec<Arc<Job>>,
    /// Oldest first.
    pub placeholders: Vec<Placeholder>,
    /// The automatic restores, oldest first.
    pub recoveries: Vec<Arc<StateRestore>>,
    /// The requested restores that have not finished.
    pub restore_requests: Vec<Arc<StateRestore>>,
    pub snapshots: Vec<Arc<StateSnapshot>>,
    /// The ids of the snapshots that any profile's jobs were started from.
    pub snapshots_in_use: Arc<BTreeSet<String>>,
    pub prune_jobs: Vec<ArchiveJob>,
}

impl ProfileObservation {
    pub fn is_terminating(&self, node: &str) -> bool {
        self.signals.get(node).is_some_and(Signal::is_terminating)
    }

    /// Returns whether new workers should prefer other nodes to `node`.
    pub fn is_avoided(&self, profile: &StateStoreProfile, node: &str) -> bool {
        self.is_terminating(node)
            || self.unreachable_nodes.contains_key(node)
            || self.get_usable_disk(profile, node).is_none()
    }

    /// Returns the name of the newest live worker that has the denial `annotation`, and the cause in it.
    pub fn find_denial(&self, annotation: &str) -> Option<(String, String)> {
        let denials =
            self.iter_live_workers().filter_map(|pod| Some((pod, pod.annotations().get(annotation)?)));
        let (pod, cause) = denials.max_by_key(|(pod, _)| pod.creation_timestamp())?;
        Some((pod.name_any(), truncate_message(cause)))
    }

    /// Returns the recoveries of `job` in which a worker is lost. A recovery without a status was just opened.
    pub fn list_active_recoveries(&self, job: &str) -> impl Iterator<Item = &Arc<StateRestore>> {
        let is_restoring = |recovery: &StateRestore| {
            recovery.status.is_none() || recovery.phase() == RestorePhase::Restoring
        };
        self.recoveries.iter().filter(move |recovery| recovery.spec.job == job && is_restoring(recovery))
    }

    pub fn is_recovering(&self, job: &str) -> bool {
        self.list_active_recoveries(job).next().is_some()
    }

    /// Returns `None` if `job` has no coordinator, or if the poll failed.
    pub fn get_view(&self, job: &str) -> Option<&JobView> {
        self.views.get(job)?.as_ref().ok()
    }

    pub fn iter_live_workers(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.jobs.values().flat_map(|pods| pods.iter_live_workers())
    }

    /// Returns the disk of `node`, if a worker can mount its volume there.
    pub fn get_usable_disk(&self, profile: &StateStoreProfile, node: &str) -> Option<&DiskReport> {
        let disk = &self.reports.get(node)?.disk;
        (disk.is_dedicated || profile.spec.volume.local_disk == LocalDisk::Preferred).then_some(disk)
    }

    /// Returns whether some job's workers can run only on nodes without an agent, and one of those nodes has
    /// exceeded `AGENT_STARTUP_TIMEOUT`. `was_missing` is the result in the stored status.
    pub fn is_missing_agents(&self, was_missing: bool, now: Timestamp) -> bool {
        let has_no_report = |node: &Arc<Node>| !self.reports.contains_key(&node.name_any());
        let is_overdue = |node: &Arc<Node>| {
            has_no_report(node)
                && !self.signals.contains_key(&node.name_any())
                && get_ready_duration(node, now) > AGENT_STARTUP_TIMEOUT
        };
        let has_no_agent_for = |worker: Option<&Arc<Pod>>| {
            let mut nodes = self
                .nodes
                .iter()
                .filter(|node| worker.is_none_or(|worker| scheduling::is_schedulable_on(node, worker)));
            nodes.clone().all(has_no_report) && nodes.any(is_overdue)
        };
        let mut workers = self.jobs.values().filter_map(|job| job.workers.last()).peekable();
        (self.has_agent_grace_period_elapsed || was_missing)
            && match workers.peek() {
                Some(_) => workers.any(|worker| has_no_agent_for(Some(worker))),
                // The result must stay true after the blocked worker is deleted, or its replacement would block too.
                None => has_no_agent_for(None) || was_missing && self.nodes.iter().any(is_overdue),
            }
    }

    pub fn get_job_report(&self, profile: &StateStoreProfile, job: &str, node: &str) -> Option<&JobReport> {
        self.reports.get(node)?.find_job(&profile.namespace()?, &profile.name_any(), job)
    }

    /// Returns the report of the follower on `node`, unless it is from a previous follower with another `assignment`.
    pub fn get_follower_status(
        &self,
        profile: &StateStoreProfile,
        job: &str,
        node: &str,
        assignment: Option<&BTreeSet<String>>,
    ) -> Option<&FollowerStatus> {
        self.get_job_report(profile, job, node)?
            .follower
            .as_ref()
            .filter(|report| report.assignment_hash == assignment.map(hash_directories))
    }

    /// Returns the healthy nodes on which a pod like `worker` could run and mount its volume, with their disks.
    pub fn list_eligible_nodes<'a>(
        &'a self,
        profile: &'a StateStoreProfile,
        worker: Option<&'a Pod>,
    ) -> impl Iterator<Item = (&'a str, &'a DiskReport)> {
        let is_eligible = move |node: &&Arc<Node>| {
            let name = node.name_any();
            !self.is_terminating(&name)
                && self.unreachable_nodes.get(&name) != Some(&Unreachability::Prolonged)
                && worker.is_none_or(|worker| scheduling::is_schedulable_on(node, worker))
        };
        self.nodes.iter().filter(is_eligible).filter_map(|node| {
            let name = node.metadata.name.as_deref()?;
            Some((name, self.get_usable_disk(profile, name)?))
        })
    }
}

/// Polls the coordinators and reads the caches. Performs no write.
pub async fn observe_profile(profile: &StateStoreProfile, context: &Context) -> ProfileObservation {
    let cache = &context.cache;
    let (mut pods, read_at) = (cache.list_pods(profile), Instant::now());
    let views = context.views.fetch_views(profile, JobPods::group_by_job(profile, &pods)).await;

    // The caches are read after the coordinators respond, so that the plan does not use stale data.
    if read_at.elapsed() > MAX_POD_LIST_AGE {
        pods = cache.list_pods(profile);
    }
    let labels = context.options.platform.get_required_node_labels(profile);
    let mut nodes = cache.nodes.state();
    let uses_empty_dir = context.options.platform.empty_dir;
    nodes.retain(|node| !uses_empty_dir && scheduling::has_labels(node, &labels));
    let jobs = JobPods::group_by_job(profile, &pods);
    let get_route_table =
        |job: &String| Some((job.clone(), context.route_tables.get(&(profile.uid(), job.clone()))?.value));
    ProfileObservation {
        route_tables: jobs.keys().filter_map(get_route_table).collect(),
        jobs,
        views,
        signals: cache.signals.list_signals_for_pods(&pods),
        unreachable_nodes: context.agents.list_unreachable_nodes(),
        has_karpenter: context.karpenter.is_installed(),
        quotas: cache.list_quotas(&profile.namespace().unwrap_or_default()),
        node_usage: cache.get_node_usage(),
        reports: context.agents.list_reports(),
        has_agent_grace_period_elapsed: context.agents.has_grace_period_elapsed(),
        uses_empty_dir,
        oom_killed_workers: context.oom_kills.list_killed_pods(profile),
        recoveries: cache.list_recoveries(profile),
        restore_requests: cache.list_requested_restores(profile),
        snapshots_in_use: cache.list_snapshots_in_use(),
        prune_jobs: cache.list_archive_jobs(profile),
        snapshots: cache.list_snapshots(profile),
        followers: cache.list_followers(profile),
        placeholders: cache.list_placeholders(profile),
        nodes,
        pods,
    }
}

/// Returns the time since `node` became ready, before which its agent cannot start.
fn get_ready_duration(node: &Node, now: Timestamp) -> SignedDuration {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let ready = conditions.find(|condition| condition.type_ == "Ready");
    ready
        .and_then(|condition| condition.last_transition_time.as_ref())
        .map_or(get_age(node, now), |time| now.duration_since(time.0))
}

pub fn get_age<K: ResourceExt>(object: &K, now: Timestamp) -> SignedDuration {
    object.creation_timestamp().map_or(SignedDuration::ZERO, |created| now.duration_since(created.0))
}
