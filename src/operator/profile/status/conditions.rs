//! Builds a profile's conditions, except `MemoryFits` (`memory`), `DiskFits` (`disk`) and `Snapshots` (`schedule`).

use std::fmt::Display;

use crate::{
    api::{
        ConditionType, JobStatus, ProfileReason, StateStoreProfile, condition::ConditionUpdate,
        truncate_message,
    },
    engine::Tuning,
    operator::profile::observation::ProfileObservation,
    protocol::format_name_list,
};

/// Each checkpoint adds files, so a standby node is rarely at 100%.
const MIN_WARM_PERCENT: i32 = 90;

/// Returns a message about the first part of the spec that admission ignores because it is invalid.
pub fn find_spec_error(size_errors: &[impl Display], tuning: &Tuning) -> Option<String> {
    if let Some(error) = size_errors.first() {
        return Some(format!("pods get the profile without this size: {error}"));
    }
    tuning
        .errors
        .first()
        .map(|error| truncate_message(&format!("pods get none of the rocksdb settings: {error}")))
}

pub fn build_ready_condition(
    is_missing_agents: bool,
    spec_error: Option<String>,
    apply_error: Option<&anyhow::Error>,
) -> ConditionUpdate {
    let new_false =
        |reason, message: String| ConditionUpdate::new_false(ConditionType::Ready, reason, message);
    if is_missing_agents {
        let message =
            "no agent responds on the nodes that workers can run on; see the DaemonSet statestore-agent";
        new_false(ProfileReason::NoAgent, message.to_owned())
    } else if let Some(error) = apply_error {
        new_false(ProfileReason::ApplyFailed, truncate_message(&error.to_string()))
    } else if let Some(message) = spec_error {
        new_false(ProfileReason::Invalid, message)
    } else {
        let message = "new pods with the profile's label get its settings";
        ConditionUpdate::new_true(ConditionType::Ready, ProfileReason::InForce, message)
    }
}

pub fn build_pods_current_condition(unmutated_pods: &[String], outdated_pods: &[String]) -> ConditionUpdate {
    if !unmutated_pods.is_empty() {
        let message =
            format!("running without the profile until replaced: {}", format_name_list(unmutated_pods));
        ConditionUpdate::new_false(ConditionType::PodsCurrent, ProfileReason::Missed, message)
    } else if !outdated_pods.is_empty() {
        let message = format!("running an older version until replaced: {}", format_name_list(outdated_pods));
        ConditionUpdate::new_false(ConditionType::PodsCurrent, ProfileReason::Outdated, message)
    } else {
        let message = "every labelled pod runs this version of the profile";
        ConditionUpdate::new_true(ConditionType::PodsCurrent, ProfileReason::Current, message)
    }
}

pub fn build_local_disk_condition(root_disk_nodes: &[String]) -> ConditionUpdate {
    if root_disk_nodes.is_empty() {
        let message = "no worker or standby is on a node's root disk";
        return ConditionUpdate::new_true(ConditionType::LocalDisk, ProfileReason::OnLocalDisks, message);
    }
    let nodes = format_name_list(root_disk_nodes);
    let message =
        format!("no disk is mounted at the agent's path on {nodes}; mount one, or set volume.nodeSelector");
    ConditionUpdate::new_false(ConditionType::LocalDisk, ProfileReason::OnRootDisk, message)
}

pub fn build_jobs_configured_condition(jobs: &[JobStatus]) -> ConditionUpdate {
    match jobs.iter().find_map(|job| Some(format!("{}: {}", job.name, job.errors.first()?))) {
        Some(message) => {
            ConditionUpdate::new_false(ConditionType::JobsConfigured, ProfileReason::JobNeedsChange, message)
        }
        None => ConditionUpdate::new_true(
            ConditionType::JobsConfigured,
            ProfileReason::NothingMissing,
            "every job has the configuration that prefetching needs",
        ),
    }
}

pub fn build_coordinators_restart_condition(
    profile: &StateStoreProfile,
    jobs: &[JobStatus],
) -> ConditionUpdate {
    let hint = profile.spec.engine.implementation().capabilities().unprotected_coordinator_hint;
    match jobs.iter().find(|job| job.outlives_coordinator == Some(false)) {
        Some(job) => ConditionUpdate::new_false(
            ConditionType::CoordinatorsRestart,
            ProfileReason::NotRestarted,
            format!("{}: {hint}", job.name),
        ),
        None => ConditionUpdate::new_true(
            ConditionType::CoordinatorsRestart,
            ProfileReason::NoneAtRisk,
            "no job is known to terminate when its coordinator's node is lost",
        ),
    }
}

pub fn build_warm_condition(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
    jobs: &[JobStatus],
) -> ConditionUpdate {
    let running_jobs: Vec<_> = jobs.iter().filter(|job| job.absent_since.is_none()).collect();
    let desired_replica_count = profile.spec.recovery.standby_nodes as usize;
    let cause = if observed.uses_empty_dir {
        Some((ProfileReason::Off, "there is no node agent, so nothing is prefetched".to_owned()))
    } else if desired_replica_count == 0 {
        Some((ProfileReason::Off, "recovery.standbyNodes is 0".to_owned()))
    } else if running_jobs.is_empty() {
        Some((ProfileReason::NoJobs, "no running job has the profile's label".to_owned()))
    } else {
        find_cold_cause(&running_jobs, desired_replica_count)
    };
    match cause {
        Some((reason, message)) => ConditionUpdate::new_false(ConditionType::Warm, reason, message),
        None => ConditionUpdate::new_true(
            ConditionType::Warm,
            ProfileReason::Warm,
            "every standby holds the newest checkpoint of its job",
        ),
    }
}

/// Returns the first reason, in order of precedence, for which one of `jobs` is not warm, and its message.
fn find_cold_cause(jobs: &[&JobStatus], desired_replica_count: usize) -> Option<(ProfileReason, String)> {
    let iter_standbys =
        || jobs.iter().flat_map(|job| job.standbys.iter().map(|standby| (&job.name, standby)));
    if let Some((job, node, error)) =
        iter_standbys().find_map(|(job, standby)| Some((job, &standby.node, standby.error.as_ref()?)))
    {
        return Some((ProfileReason::PrefetchFailing, format!("{job} on {node}: {error}")));
    }
    if let Some(job) = jobs.iter().find(|job| job.state_on_heap) {
        let message = format!("{} keeps its state on the heap, so there is nothing to prefetch", job.name);
        return Some((ProfileReason::StateOnHeap, message));
    }
    if let Some(job) = jobs.iter().find(|job| job.full_checkpoints) {
        let message = format!("{} has no standby, because its checkpoints are not incremental", job.name);
        return Some((ProfileReason::FullCheckpoints, message));
    }
    if let Some(job) = jobs.iter().find(|job| job.checkpoint_directories.is_empty()) {
        return Some((ProfileReason::NoCheckpoint, format!("{} has no checkpoint to follow yet", job.name)));
    }
    if let Some(job) = jobs.iter().find(|job| (job.replica_count as usize) < desired_replica_count) {
        let message = format!(
            "{} has {} of {desired_replica_count} standbys: no other healthy node has free capacity for one of its workers",
            job.name, job.replica_count
        );
        return Some((ProfileReason::NoStandbyNode, message));
    }
    if let Some((job, standby)) = iter_standbys().find(|(_, standby)| standby.checkpoint.is_none()) {
        let node = &standby.node;
        let message =
            format!("the prefetch Job of {job} on {node} has not reported; if this persists, check its pod");
        return Some((ProfileReason::Starting, message));
    }
    if let Some((job, standby)) = iter_standbys().find(|(_, standby)| standby.excluded_size.is_some()) {
        let remedy = "raise recovery.cacheSize if it is set, or use larger disks or more nodes";
        let message = format!("the replicas of {job} do not fit on {}; {remedy}", standby.node);
        return Some((ProfileReason::StateTooLarge, message));
    }
    if let Some(job) = jobs.iter().find(|job| !job.uncovered_nodes.is_empty()) {
        let nodes = format_name_list(&job.uncovered_nodes);
        let message = format!(
            "the other workers of {} have too few reserve slots for the partitions on {nodes}; spread the workers over more nodes",
            job.name
        );
        return Some((ProfileReason::NoStandbyNode, message));
    }
    let (job, standby) = iter_standbys().find(|(_, standby)| standby.percent_warm < MIN_WARM_PERCENT)?;
    Some((ProfileReason::Filling, format!("{job} is {}% warm on {}", standby.percent_warm, standby.node)))
}
