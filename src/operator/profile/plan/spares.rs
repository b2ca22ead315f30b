//! Identifies a job's spare workers, and those of them that should move to a standby node.

use std::{collections::BTreeSet, sync::Arc};

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::job_input::JobInput;
use crate::{api::JobStatus, jobs::follower_job, kubernetes::pod::PodExt};

/// The time from the creation of a follower Job until its pod is on the node, where it attracts workers by affinity.
const FOLLOWER_SCHEDULING_DELAY: SignedDuration = SignedDuration::from_secs(5);

/// Returns the names of the idle workers. Returns `None` during a recovery, which may assign tasks to one of them.
fn get_idle_workers<'a>(job: &JobInput<'a>) -> Option<&'a BTreeSet<String>> {
    job.get_view()?.idle_workers.as_ref().filter(|_| !job.is_recovering())
}

/// A terminating spare stays in the list, so that its deletion does not count as a worker loss.
pub fn list_spare_names(job: &JobInput) -> Vec<String> {
    let previous_names = job.previous_status.map_or(&[][..], |status| &status.spare_workers);
    let is_spare = |pod: &&Arc<Pod>| match get_idle_workers(job) {
        Some(idle_workers) if pod.is_live() => idle_workers.contains(&pod.name_any()),
        _ => previous_names.contains(&pod.name_any()),
    };
    job.pods.workers.iter().filter(is_spare).map(|pod| pod.name_any()).collect()
}

/// Returns the spares to delete, so that the engine replaces them on a standby node.
pub fn list_misplaced_spares(job: &JobInput, status: &JobStatus) -> Vec<Arc<Pod>> {
    let desired_count = job.profile.spec.recovery.spare_workers.unwrap_or(0) as usize;
    // More than `desired_count` idle workers means that the job is being rescaled.
    let Some(idle_workers) = get_idle_workers(job).filter(|names| names.len() <= desired_count) else {
        return Vec::new();
    };
    let (spares, active_workers): (Vec<_>, Vec<_>) =
        job.pods.iter_live_workers().partition(|pod| idle_workers.contains(&pod.name_any()));
    let is_idle_standby = |node: &str| {
        status.standbys.iter().any(|standby| standby.node == node && standby.checkpoint.is_some())
            && active_workers.iter().all(|pod| pod.node_name() != Some(node))
    };
    let affinity_start_time = job
        .followers
        .iter()
        .filter(|follower| follower_job::get_node_name(follower).is_some_and(is_idle_standby))
        .filter_map(|follower| Some(follower.creation_timestamp()?.0 + FOLLOWER_SCHEDULING_DELAY))
        .max();
    // A spare that was created later was scheduled with the affinity, so its replacement would get the same node.
    let predates_affinity = |pod: &Pod| {
        affinity_start_time.is_some_and(|start_time| {
            start_time < job.now && pod.creation_timestamp().is_some_and(|created| created.0 < start_time)
        })
    };
    let is_misplaced = |pod: &&Arc<Pod>| {
        pod.node_name().is_some_and(|node| {
            job.observed.is_terminating(node) && pod.started_at().is_some()
                || !is_idle_standby(node) && predates_affinity(pod)
        })
    };
    spares.into_iter().filter(is_misplaced).cloned().collect()
}
