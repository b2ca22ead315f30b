//! Plans a job's follower Jobs, one for each standby node and restore node, and the commands for them.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;

use super::{
    job_input::JobInput,
    memory_shortage,
    standbys::{PartitionAssignment, StandbyPlan},
};
use crate::{
    api::{ByteSize, JobStatus, StandbyStatus, truncate_message},
    jobs::{
        JobSettings,
        follower_job::{self, FollowerJobBuilder},
    },
    kubernetes::pod::PodExt,
    operator::profile::disk,
    protocol::{AgentCommand, Announcement, FollowerStatus, compute_percent},
};

/// A command for the follower of `job` on `node`.
#[derive(Clone)]
pub struct FollowerCommand {
    pub job: String,
    pub node: String,
    pub command: AgentCommand,
}

impl FollowerCommand {
    pub fn new(job: &str, node: &str, command: AgentCommand) -> Self {
        Self { job: job.to_owned(), node: node.to_owned(), command }
    }
}

#[derive(Default)]
pub struct FollowerPlan {
    /// The names of the follower Jobs that should exist. All others are deleted.
    pub desired_names: BTreeSet<String>,
    pub jobs_to_create: Vec<Job>,
    /// The desired state of the existing Jobs whose assignment has changed.
    pub jobs_to_update: Vec<Job>,
    pub commands: Vec<FollowerCommand>,
    /// Errors for the job's status.
    pub errors: Vec<String>,
}

struct FollowerPlanner<'a> {
    job: &'a JobInput<'a>,
    status: &'a JobStatus,
    standby_plan: &'a StandbyPlan<'a>,
    settings: &'a JobSettings,
}

pub fn plan_followers(
    job: &JobInput,
    status: &JobStatus,
    standby_plan: &StandbyPlan,
    settings: &JobSettings,
) -> FollowerPlan {
    let planner = FollowerPlanner { job, status, standby_plan, settings };
    let restore_nodes = status.restore_nodes.iter().map(String::as_str);
    let nodes: BTreeSet<_> = restore_nodes.chain(standby_plan.followers.keys().copied()).collect();
    let pinned_followers = job.followers.iter().filter(|follower| planner.is_pinned(follower));
    let mut plan = FollowerPlan {
        desired_names: pinned_followers.map(|follower| follower.name_any()).collect(),
        commands: planner.list_commands(&nodes),
        ..FollowerPlan::default()
    };
    for node in nodes {
        if planner.keeps_existing_follower(node) {
            plan.desired_names.extend(job.list_followers_on(node).map(ResourceExt::name_any));
            let assignment = job.list_followers_on(node).find_map(follower_job::get_assignment);
            plan.commands.extend(planner.build_assignment_command(node, assignment.as_ref()));
        } else {
            planner.plan_desired_follower(node, &mut plan);
            let assignment = standby_plan.followers.get(node).and_then(Option::as_ref);
            plan.commands.extend(planner.build_assignment_command(node, assignment));
        }
    }
    plan
}

impl FollowerPlanner<'_> {
    /// A follower with unknown partitions stays until they can be assigned again, because a replacement with an empty
    /// assignment would delete the node's cache.
    fn is_pinned(&self, follower: &Job) -> bool {
        let is_assignment_pending =
            self.standby_plan.routes.is_none() && self.standby_plan.followers.values().any(Option::is_some);
        is_assignment_pending
            && follower_job::has_unknown_partitions(follower)
            && !follower_job::is_finished(follower)
    }

    /// Returns the directories of the requested restore, if `node` prefetches it.
    fn get_restore_directories(&self, node: &str) -> Option<&[String]> {
        let is_restore_node = self.status.restore_nodes.iter().any(|restore_node| restore_node == node);
        Some(&self.job.find_requested_snapshot().filter(|_| is_restore_node)?.directories)
    }

    /// While the job has no worker, there is no pod from which to copy an identity and tolerations. The
    /// follower on `node` then changes only to add a requested restore.
    fn keeps_existing_follower(&self, node: &str) -> bool {
        let is_missing_restore = self.get_restore_directories(node).is_some_and(|directories| {
            !self
                .job
                .list_followers_on(node)
                .filter(|follower| !follower_job::is_finished(follower))
                .any(|follower| follower_job::has_restore_directories(follower, directories))
        });
        self.job.find_oldest_worker().is_none() && !is_missing_restore
            || self.job.list_followers_on(node).any(|follower| self.is_pinned(follower))
    }

    /// Adds the desired follower on `node` to `plan`, and creates or updates it.
    fn plan_desired_follower(&self, node: &str, plan: &mut FollowerPlan) {
        let desired = match self.build_desired_follower(node) {
            Ok(follower) => follower,
            Err(error) => return plan.errors.push(format!("cannot build the prefetch Job: {error}")),
        };
        let JobInput { observed, name, pods, .. } = self.job;
        let existing = self.find_existing_follower(node, &desired);
        // While no placement is planned, a failed Job has the only record of its assignment until its successor exists.
        if self.standby_plan.routes.is_none() && existing.is_none_or(follower_job::is_finished) {
            let failed =
                self.job.list_followers_on(node).filter(|follower| follower_job::is_finished(follower));
            plan.desired_names
                .extend(failed.map(ResourceExt::name_any).filter(|name| *name != desired.name_any()));
        }
        match existing {
            // The Job is deleted, and a later reconcile creates it again.
            Some(follower)
                if !follower_job::has_readable_arguments(follower) || follower_job::is_finished(follower) => {
            }
            Some(follower) => {
                plan.desired_names.insert(desired.name_any());
                if !follower_job::has_same_arguments(follower, &desired) {
                    plan.jobs_to_update.push(desired);
                }
            }
            None => {
                plan.desired_names.insert(desired.name_any());
                // A Job whose pod is rejected keeps retrying, and would take a lost worker's quota.
                match memory_shortage::find_exhausted_quota(observed, name, pods, &desired) {
                    None => plan.jobs_to_create.push(desired),
                    Some(quota) => plan.errors.push(format!(
                        "ResourceQuota {quota} has no memory free for a prefetch Job on {node}; raise it"
                    )),
                }
            }
        }
    }

    /// Returns `None` once the follower on `node` reports `assignment`. A follower that has not started yet finds
    /// the control file at its start, if a worker of the job has created the directory.
    fn build_assignment_command(
        &self,
        node: &str,
        assignment: Option<&BTreeSet<String>>,
    ) -> Option<FollowerCommand> {
        let (JobInput { profile, observed, name, .. }, directories) = (self.job, assignment?);
        let is_applied = observed.get_follower_status(profile, name, node, assignment).is_some();
        (!is_applied)
            .then(|| FollowerCommand::new(name, node, AgentCommand::AssignPartitions(directories.clone())))
    }

    /// Returns, by node, the part of `volume.size` that the profile's workers do not use yet. A spare or new worker
    /// is excluded, because it links its state from the cache that its reservation would evict.
    fn sum_unused_reservations(&self) -> BTreeMap<&str, u64> {
        let JobInput { profile, observed, .. } = self.job;
        let mut reserved_bytes = BTreeMap::<_, u64>::new();
        let Some(size) = profile.spec.volume.size else { return reserved_bytes };
        for pod in
            observed.iter_live_workers().filter(|pod| !self.status.spare_workers.contains(&pod.name_any()))
        {
            if let Some((node, usage)) = pod.node_name().zip(disk::get_disk_usage(observed, pod)) {
                *reserved_bytes.entry(node).or_default() += size.0.saturating_sub(usage.0);
            }
        }
        reserved_bytes
    }

    fn find_existing_follower(&self, node: &str, desired: &Job) -> Option<&Job> {
        self.job.list_followers_on(node).find(|follower| follower.metadata.name == desired.metadata.name)
    }

    /// The successor of a failed Job has the other of two names, so it is created from that Job's assignment.
    fn build_desired_follower(&self, node: &str) -> serde_json::Result<Job> {
        let primary = self.build_follower(node, false)?;
        let existing_primary = self.find_existing_follower(node, &primary);
        if existing_primary.is_some_and(|follower| !follower_job::is_finished(follower)) {
            return Ok(primary);
        }
        let alternate = self.build_follower(node, true)?;
        let uses_alternate = match self.find_existing_follower(node, &alternate) {
            Some(follower) => !follower_job::is_finished(follower),
            None => existing_primary.is_some(),
        };
        Ok(if uses_alternate { alternate } else { primary })
    }

    fn build_follower(&self, node: &str, has_alternate_name: bool) -> serde_json::Result<Job> {
        let JobInput { profile, observed, name, .. } = self.job;
        let is_standby = self.standby_plan.followers.contains_key(node);
        let assignment = self.standby_plan.followers.get(node).unwrap_or(&None);
        FollowerJobBuilder {
            profile,
            job: name,
            node,
            has_local_disk: observed.get_usable_disk(profile, node).is_some_and(|disk| disk.is_dedicated),
            checkpoint_directories: if is_standby { &self.status.checkpoint_directories } else { &[] },
            claimed_savepoints: if is_standby { &self.status.restored_savepoints } else { &[] },
            restore_directories: self.get_restore_directories(node).unwrap_or_default(),
            assignment,
            is_affinity_target: self.is_affinity_target(node, assignment),
            worker: self.job.find_oldest_worker(),
            has_alternate_name,
        }
        .build(self.settings)
    }

    /// Partition replicas on a worker's node serve that worker, and must not attract a second one.
    fn is_affinity_target(&self, node: &str, assignment: &PartitionAssignment) -> bool {
        let Some(directories) = assignment else { return true };
        let is_target = self.job.list_followers_on(node).any(follower_job::is_affinity_target);
        if self.standby_plan.keeps_affinity_targets && self.job.list_followers_on(node).next().is_some() {
            return is_target;
        }
        // A change during a recovery would restart the follower in the middle of its download.
        let must_remain_target = self.standby_plan.is_unthrottled && is_target;
        // A node that has lost its worker and holds no replica must not compete with the standby nodes.
        !directories.is_empty() && !self.job.has_worker(node)
            || must_remain_target
            || self.standby_plan.affinity_nodes.contains(node)
    }

    /// Returns the commands for the followers on `nodes`.
    fn list_commands(&self, nodes: &BTreeSet<&str>) -> Vec<FollowerCommand> {
        let mut commands = Vec::new();
        let mut add_command =
            |node: &str, command| commands.push(FollowerCommand::new(self.job.name, node, command));
        for (node, partitions) in &self.standby_plan.expected_partitions {
            add_command(node, AgentCommand::ExpectPartitions(partitions.clone()));
        }
        for node in self.standby_plan.followers.keys().filter(|_| self.standby_plan.is_unthrottled) {
            add_command(node, AgentCommand::Unthrottle);
        }
        let follower_count = nodes.len().try_into().unwrap_or(u16::MAX);
        let revisions = self.job.get_view().map(|view| view.revisions.clone()).unwrap_or_default();
        let reservations = self.sum_unused_reservations();
        for node in nodes {
            let reserved_bytes = reservations.get(node).copied().unwrap_or(0);
            let announcement = Announcement { follower_count, revisions: revisions.clone(), reserved_bytes };
            add_command(node, AgentCommand::Announce(announcement));
            // The bandwidth limit protects a running job, so it does not apply to the restore of a stopped one.
            if self.get_restore_directories(node).is_some() && self.status.checkpoint_directories.is_empty() {
                add_command(node, AgentCommand::Unthrottle);
            }
        }
        commands
    }
}

/// Returns a status for each follower in `standby_plan` that holds a replica.
pub fn build_standby_statuses(job: &JobInput, standby_plan: &StandbyPlan) -> Vec<StandbyStatus> {
    let followers = standby_plan.followers.iter();
    followers
        .filter(|(_, assignment)| assignment.as_ref().is_none_or(|directories| !directories.is_empty()))
        .map(|(node, assignment)| {
            let follower = job.observed.get_follower_status(job.profile, job.name, node, assignment.as_ref());
            build_standby_status(node, assignment, follower)
        })
        .collect()
}

fn build_standby_status(
    node: &str,
    assignment: &PartitionAssignment,
    follower: Option<&FollowerStatus>,
) -> StandbyStatus {
    let progress = follower.filter(|follower| follower.checkpoint.is_some());
    let format_bytes = |bytes| ByteSize(bytes).format_rounded();
    StandbyStatus {
        node: node.to_owned(),
        partitions: assignment.as_ref().map(|directories| directories.len() as i32),
        checkpoint: progress.and_then(|progress| progress.checkpoint),
        size: progress.map(|progress| format_bytes(progress.total_bytes)),
        excluded_size: progress
            .map(|progress| progress.excess_bytes)
            .filter(|bytes| *bytes > 0)
            .map(format_bytes),
        percent_warm: progress
            .map_or(0, |progress| compute_percent(progress.cached_bytes, progress.total_bytes)),
        lag_seconds: progress.and_then(|progress| progress.lag_seconds.try_into().ok()),
        traffic: progress.map(|progress| format_bytes(progress.bytes_per_second)),
        error: follower.and_then(|follower| follower.error.as_deref()).map(truncate_message),
    }
}
