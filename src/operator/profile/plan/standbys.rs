//! Plans the partitions that each of a job's followers caches, and the job's routes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{job_input::JobInput, replica_nodes::NodeSelector, takeover};
use crate::{
    api::{JobStatus, Severity, StateRestore},
    engine::{Partition, Partitions, Route, Slots},
    jobs::follower_job,
    kubernetes::pod::PodExt,
    mutation::has_agent_volume,
    operator::profile::observation::get_age,
    placement::{PartitionAssignments, PlacementInput, Worker, build_initial_routes},
    protocol::{FollowerStatus, PartitionSubset},
};

/// The time that a follower gets to start, and to recover from an error, before routes stop waiting for it.
const FOLLOWER_STARTUP_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);

/// The directories of the partitions that a follower caches. `None` if it serves only a requested restore.
pub type PartitionAssignment = Option<BTreeSet<String>>;

#[derive(Default)]
pub struct StandbyPlan<'a> {
    /// Keyed by node name.
    pub followers: BTreeMap<&'a str, PartitionAssignment>,
    /// The nodes whose follower attracts a new worker although the node already has one.
    pub affinity_nodes: BTreeSet<&'a str>,
    /// Whether no existing follower starts or stops attracting workers, because that would restart it.
    pub keeps_affinity_targets: bool,
    /// The minimum number of replicas of any partition, excluding its owner's node.
    pub replica_count: usize,
    /// `None` leaves the coordinator's routes unchanged.
    pub routes: Option<Vec<Route>>,
    pub expected_partitions: PartitionAssignments,
    /// `None` leaves the status unchanged.
    pub uncovered_nodes: Option<Vec<String>>,
    /// The id of a checkpoint that a rebalance needs a successor of.
    pub outdated_checkpoint: Option<i64>,
    /// Whether the followers should ignore their bandwidth limit.
    pub is_unthrottled: bool,
}

struct StandbyPlanner<'a, 'b> {
    job: &'b JobInput<'a>,
    status: &'b JobStatus,
    /// The assignments of the existing followers on eligible nodes.
    assignments: &'b PartitionAssignments,
    selector: NodeSelector<'a, 'b>,
}

/// Every worker's node gets a follower, even with an empty assignment, because a follower also fetches the
/// unassigned files that a worker requests.
pub fn plan_standbys<'a>(job: &JobInput<'a>, status: &JobStatus) -> StandbyPlan<'a> {
    if status.checkpoint_directories.is_empty() || status.full_checkpoints {
        return StandbyPlan { uncovered_nodes: Some(Vec::new()), ..StandbyPlan::default() };
    }
    let eligible_nodes: BTreeSet<_> = job.list_eligible_nodes().map(|(node, _)| node).collect();
    let get_assignment = |follower: &&_| {
        let node = follower_job::get_node_name(follower).filter(|node| eligible_nodes.contains(node))?;
        Some((node.to_owned(), follower_job::get_assignment(follower)?))
    };
    let assignments = &job.followers.iter().filter_map(get_assignment).collect();
    let planner =
        StandbyPlanner { job, status, assignments, selector: NodeSelector::new(job, status, assignments) };

    let mut plan = StandbyPlan { replica_count: status.replica_count as usize, ..StandbyPlan::default() };
    let new_assignments = match job.get_partitions() {
        Some(partitions)
            if partitions.slots.is_none() || takeover::are_partitions_running(job, partitions) =>
        {
            planner.plan_partitions(partitions, &mut plan)
        }
        // No replica moves while the job restarts, or while its coordinator is too busy to respond.
        _ => {
            plan.is_unthrottled = job.is_recovering();
            plan.keeps_affinity_targets = true;
            None
        }
    };
    let assignments = new_assignments.as_ref().unwrap_or(assignments);
    let has_follower =
        |node: &&str| planner.selector.worker_nodes.contains(node) || assignments.contains_key(*node);
    plan.followers = (eligible_nodes.iter().copied().filter(has_follower))
        .map(|node| (node, Some(assignments.get(node).cloned().unwrap_or_default())))
        .collect();
    plan
}

impl<'a> StandbyPlanner<'a, '_> {
    /// Returns the new assignments, or `None` if they stay as they are.
    fn plan_partitions(
        &self,
        partitions: &'a Partitions,
        plan: &mut StandbyPlan<'a>,
    ) -> Option<PartitionAssignments> {
        let slots =
            partitions.slots.as_ref().map(|slots| takeover::predict_free_slots(self.job, partitions, slots));
        let slots = slots.as_ref();
        let workers = &self.list_workers(slots);
        // A restarted driver has no owners yet, and should start each partition on a replica node.
        if partitions.operators.is_empty() {
            plan.routes = Some(build_initial_routes(self.assignments, workers));
            return None;
        }
        let followed_partitions = self.list_followed_partitions(partitions);
        let operators = &followed_partitions.iter().map(Vec::as_slice).collect::<Vec<_>>();
        let replica_count = self.get_desired_replica_count();
        let selection = self.selector.select_nodes(slots, replica_count);
        let input = PlacementInput {
            operators,
            workers,
            nodes: &selection.nodes,
            replica_count,
            keeps_replicas_together: selection.has_standby_nodes,
            assignments: self.assignments,
            warm_partitions: &self.list_reported_partitions(|report| &report.warm_partitions),
            uncacheable_partitions: &self.list_uncacheable_partitions(slots),
            slots,
            allows_rebalance: slots
                .is_some_and(|slots| takeover::allows_rebalance(self.job, slots, self.assignments)),
        };
        if !partitions.is_stable {
            return self.reassign_lost_partitions(input, plan);
        }
        let mut placement = input.plan_placement();
        plan.replica_count = placement.replica_count;
        plan.routes = Some(placement.routes);
        plan.outdated_checkpoint =
            slots.filter(|_| placement.is_rebalance_ready).and_then(takeover::find_outdated_checkpoint);
        // A job that lacks replicas has its own reason in the status.
        let uncovered_nodes = match placement.replica_count {
            0 => BTreeSet::new(),
            _ => input.list_uncovered_nodes(&self.remove_omitted_partitions(&placement.assignments)),
        };
        plan.uncovered_nodes = Some(uncovered_nodes.into_iter().map(str::to_owned).collect());
        let nodes = selection.nodes.iter().map(|node| node.name);
        plan.affinity_nodes = nodes
            .filter(|node| selection.has_standby_nodes && placement.assignments.contains_key(*node))
            .collect();
        plan.keeps_affinity_targets =
            !selection.has_standby_nodes && slots.is_some_and(|slots| !slots.displaced_partitions.is_empty());
        self.keep_restarting_jobs(slots, &mut placement.assignments);
        Some(placement.assignments)
    }

    /// Returns `None` if no worker is lost: replicas are in use while partitions load, so they must not move.
    fn reassign_lost_partitions(
        &self,
        input: PlacementInput,
        plan: &mut StandbyPlan,
    ) -> Option<PartitionAssignments> {
        let lost_worker_count = input.list_lost_workers().len();
        plan.is_unthrottled = lost_worker_count > 0 || self.job.is_recovering();
        let placement = (lost_worker_count > 0)
            .then(|| input.plan_reassignment(&self.selector.select_empty_nodes(lost_worker_count)))?;
        plan.expected_partitions = placement.expected_partitions;
        plan.routes = Some(placement.routes);
        Some(placement.assignments)
    }

    /// In a session, a job keeps its replicas while it restarts and the other jobs run.
    fn keep_restarting_jobs(&self, slots: Option<&Slots>, assignments: &mut PartitionAssignments) {
        for job in slots.into_iter().flat_map(|slots| &slots.restarting_jobs) {
            for (node, directories) in self.assignments {
                for directory in
                    directories.iter().filter(|directory| directory.starts_with(&job.directory_prefix))
                {
                    assignments.entry(node.clone()).or_default().insert(directory.clone());
                }
            }
        }
    }

    /// Returns the live workers that are registered with the coordinator, or that will offer it slots soon.
    fn list_workers(&self, slots: Option<&Slots>) -> Vec<Worker<'a>> {
        let to_worker = |pod: &'a Arc<Pod>| {
            let registered_id = self.job.get_worker_id(pod);
            let id = registered_id.or(pod.metadata.name.as_ref().filter(|_| slots.is_some()))?;
            let (node, is_spare) = (pod.node_name()?, self.status.spare_workers.contains(&pod.name_any()));
            let has_room = slots.is_none_or(|slots| {
                is_spare || self.status.has_takeover() && slots.reserve_counts.contains_key(id)
            });
            let has_cache = has_agent_volume(pod) && self.selector.worker_nodes.contains(node);
            Some(Worker { id, node, has_cache, can_take_over: has_room && registered_id.is_some(), is_spare })
        };
        self.job.pods.iter_live_workers().filter_map(to_worker).collect()
    }

    /// Returns each operator's partitions that are below one of the job's checkpoint directories.
    fn list_followed_partitions(&self, partitions: &Partitions) -> Vec<Vec<Partition>> {
        let is_followed = |partition: &&Partition| {
            self.status.checkpoint_directories.iter().any(|directory| {
                partition.directory.strip_prefix(directory).is_some_and(|suffix| suffix.starts_with('/'))
            })
        };
        partitions
            .operators
            .iter()
            .map(|operator| operator.iter().filter(is_followed).cloned().collect())
            .collect()
    }

    /// Returns the partitions in `select_subset` of each follower's report.
    fn list_reported_partitions(
        &self,
        select_subset: fn(&FollowerStatus) -> &PartitionSubset,
    ) -> PartitionAssignments {
        let JobInput { profile, observed, name, .. } = self.job;
        let list_partitions = |(node, assignment): (&String, &BTreeSet<String>)| {
            let report = observed.get_follower_status(profile, name, node, Some(assignment))?;
            Some((node.clone(), select_subset(report).iter_members(assignment).map(str::to_owned).collect()))
        };
        self.assignments.iter().filter_map(list_partitions).collect()
    }

    /// Returns the partitions that a node will never cache: those that do not fit, those of a follower that still
    /// fails after `FOLLOWER_STARTUP_TIMEOUT`, and the displaced ones for a worker without a cache or a follower.
    fn list_uncacheable_partitions(&self, slots: Option<&Slots>) -> PartitionAssignments {
        let JobInput { profile, observed, name, now, .. } = self.job;
        let mut partitions = self.list_reported_partitions(|report| &report.omitted_partitions);
        for (node, assignment) in self.assignments {
            let has_timed_out = self
                .job
                .list_followers_on(node)
                .any(|follower| get_age(follower, *now) > FOLLOWER_STARTUP_TIMEOUT);
            let report = observed.get_job_report(profile, name, node).and_then(|job| job.follower.as_ref());
            if has_timed_out && report.is_none_or(|report| report.error.is_some()) {
                partitions.insert(node.clone(), assignment.clone());
            }
        }
        for pod in self.job.pods.iter_live_workers() {
            let Some((node, slots)) = pod.node_name().zip(slots) else { continue };
            let is_missing_follower =
                !self.assignments.contains_key(node) && get_age(&**pod, *now) > FOLLOWER_STARTUP_TIMEOUT;
            if !has_agent_volume(pod) || is_missing_follower {
                partitions
                    .entry(node.to_owned())
                    .or_default()
                    .extend(slots.displaced_partitions.iter().cloned());
            }
        }
        partitions
    }

    fn remove_omitted_partitions(&self, assignments: &PartitionAssignments) -> PartitionAssignments {
        let mut replicas = assignments.clone();
        for (node, omitted) in self.list_reported_partitions(|report| &report.omitted_partitions) {
            replicas.entry(node).or_default().retain(|directory| !omitted.contains(directory));
        }
        replicas
    }

    /// Returns `recovery.standbyNodes`, but at least 1 while a signal predicts the loss of a worker.
    fn get_desired_replica_count(&self) -> usize {
        let predicts_loss = |recovery: &Arc<StateRestore>| {
            recovery.spec.job == self.job.name
                && !recovery.phase().is_final()
                && recovery.signal().is_some_and(|signal| signal.severity < Severity::Gone)
        };
        let min_replica_count = self.job.observed.recoveries.iter().any(predicts_loss).into();
        (self.job.profile.spec.recovery.standby_nodes as usize).max(min_replica_count)
    }
}

/// Returns the standby nodes that hold the subtasks of the workers that are being lost. Returns none if all standby
/// nodes do, or if the surviving workers take over.
pub fn list_preferred_nodes(job: &JobInput, status: &JobStatus, plan: &StandbyPlan) -> Vec<String> {
    let is_loss = |recovery: &&Arc<StateRestore>| {
        recovery.spec.job == job.name
            && !recovery.phase().is_final()
            && recovery.signal().is_none_or(|signal| signal.is_terminating() || job.is_recovering())
    };
    let recoveries = job.observed.recoveries.iter().filter(is_loss).filter(|_| !status.has_takeover());
    let subtasks: Vec<_> = recoveries.flat_map(|recovery| recovery.spec.incident.subtasks()).collect();
    let engine = job.profile.spec.engine.implementation();
    let has_lost_subtask =
        |directory: &String| subtasks.iter().any(|index| engine.has_subtask(directory, *index));
    let followers =
        plan.followers.iter().filter(|(_, assignment)| assignment.iter().flatten().any(has_lost_subtask));
    let nodes: Vec<_> = followers.map(|(node, _)| (*node).to_owned()).collect();
    if nodes.len() == status.standbys.len() { Vec::new() } else { nodes }
}
