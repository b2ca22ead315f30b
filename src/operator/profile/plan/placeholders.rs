//! Plans the placeholders that hold an empty node, or make an autoscaler add one, for a job on too few nodes.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::ResourceExt;

use super::job_input::JobInput;
use crate::{
    api::{
        JobStatus,
        names::{JOB_LABEL, NODE_ID_LABEL, compute_short_hash},
    },
    jobs::{
        JobSettings, follower_job,
        placeholder::{Placeholder, PlaceholderBuilder},
    },
    kubernetes::{capacity::quota::count_admissible_pods, pod::PodExt},
    mutation::has_agent_volume,
    operator::profile::observation::ProfileObservation,
};

#[derive(Debug, Default)]
pub struct PlaceholderPlan {
    pub to_create: Vec<Job>,
    /// The names of `to_create` and of the placeholders to keep.
    pub desired_names: Vec<String>,
    /// The nodes that need `NODE_ID_LABEL` before an unpinned placeholder can exclude them.
    pub nodes_to_label: Vec<String>,
}

/// Plans the placeholders for the standby nodes and the missing replicas in `status`.
pub fn plan_for_standbys(job: &JobInput, status: &JobStatus, settings: &JobSettings) -> PlaceholderPlan {
    let standby_nodes = status.standbys.iter().map(|standby| standby.node.as_str());
    let empty_nodes: Vec<_> = standby_nodes.filter(|node| !job.has_worker(node)).collect();
    // The replica count is also 0 for a job that has nothing to replicate, or whose partitions are not known yet.
    let needs_replicas =
        !status.checkpoint_directories.is_empty() && !status.full_checkpoints && status.takeover.is_some();
    let missing_count = (job.profile.spec.recovery.standby_nodes - status.replica_count).max(0) as usize;
    let has_agent =
        !job.observed.uses_empty_dir && job.pods.iter_live_workers().any(|pod| has_agent_volume(pod));
    plan_placeholders(
        job,
        &empty_nodes,
        if needs_replicas && has_agent { missing_count } else { 0 },
        settings,
    )
}

/// Plans one placeholder on each of `empty_nodes`, and `missing_node_count` on nodes that the job does not use yet.
pub fn plan_placeholders(
    job: &JobInput,
    empty_nodes: &[&str],
    missing_node_count: usize,
    settings: &JobSettings,
) -> PlaceholderPlan {
    let (Some(priority_class), Some(worker)) =
        (&settings.placeholder_priority_class, job.find_oldest_worker())
    else {
        return PlaceholderPlan::default();
    };
    if may_need_new_worker(job) {
        return PlaceholderPlan::default();
    }
    let builder =
        PlaceholderBuilder { profile: job.profile, job: job.name, worker, priority_class, settings };
    let reusable = list_reusable_placeholders(job, &builder);
    let mut plan = PlaceholderPlan::default();
    for node in empty_nodes {
        match reusable.iter().find(|placeholder| placeholder.get_node_name() == Some(node)) {
            Some(placeholder) => plan.desired_names.push(placeholder.job.name_any()),
            None => plan.to_create.extend(builder.build_pinned(node)),
        }
    }

    let worker_nodes = job.pods.iter_live_workers().filter_map(|pod| pod.node_name());
    let used_nodes: BTreeSet<_> = worker_nodes.chain(empty_nodes.iter().copied()).collect();
    let is_seeking_node = |placeholder: &&&Placeholder| {
        !placeholder.is_pinned() && placeholder.get_node_name().is_none_or(|node| !used_nodes.contains(node))
    };
    let unpinned: Vec<_> = reusable.iter().filter(is_seeking_node).take(missing_node_count).collect();
    plan.desired_names.extend(unpinned.iter().map(|placeholder| placeholder.job.name_any()));
    if unpinned.len() < missing_node_count {
        plan.nodes_to_label = list_unlabelled_nodes(job.observed, &used_nodes);
    }
    if plan.nodes_to_label.is_empty() {
        let candidates = (0..).map_while(|index| builder.build_unpinned(&used_nodes, index).ok());
        let candidates = candidates.filter(|candidate| !plan.desired_names.contains(&candidate.name_any()));
        plan.to_create.extend(candidates.take(missing_node_count - unpinned.len()));
    }

    // One worker must always fit in the quotas.
    let Some(max_new_count) = count_admissible_placeholders(job.observed, &builder).checked_sub(1) else {
        return PlaceholderPlan::default();
    };
    plan.to_create.truncate(max_new_count);
    // A finished Job has the name of its replacement, so it is deleted, and a later reconcile creates it again.
    plan.to_create.retain(|new| {
        let existing =
            job.observed.placeholders.iter().find(|old| old.job.metadata.name == new.metadata.name);
        if existing.is_none_or(|old| !follower_job::is_finished(&old.job)) {
            plan.desired_names.push(new.name_any());
        }
        existing.is_none()
    });
    plan
}

/// kube-scheduler preempts no pod while another node has capacity, so a placeholder would send a new worker to a
/// node without replicas.
fn may_need_new_worker(job: &JobInput) -> bool {
    job.is_recovering()
        || job.get_view().is_some_and(|view| view.is_missing_workers)
        || job
            .pods
            .iter_live_workers()
            .any(|pod| pod.node_name().is_none_or(|node| is_failing(job.observed, node)))
}

fn is_failing(observed: &ProfileObservation, node: &str) -> bool {
    observed.is_terminating(node) || observed.unreachable_nodes.contains_key(node)
}

fn list_reusable_placeholders<'a>(job: &JobInput<'a>, builder: &PlaceholderBuilder) -> Vec<&'a Placeholder> {
    let is_reusable = |placeholder: &&Placeholder| {
        placeholder.job.labels().get(JOB_LABEL).is_some_and(|name| name == job.name)
            && !follower_job::is_finished(&placeholder.job)
            && builder.has_current_size(placeholder)
            && placeholder.get_node_name().is_none_or(|node| !is_failing(job.observed, node))
    };
    job.observed.placeholders.iter().filter(is_reusable).collect()
}

fn list_unlabelled_nodes(observed: &ProfileObservation, names: &BTreeSet<&str>) -> Vec<String> {
    let nodes = observed.nodes.iter().map(|node| (node.name_any(), node.labels().get(NODE_ID_LABEL)));
    nodes
        .filter(|(name, id)| names.contains(name.as_str()) && *id != Some(&compute_short_hash(name)))
        .map(|(name, _)| name)
        .collect()
}

/// Returns how many more pods of the worker's size the quotas that apply to a placeholder admit.
fn count_admissible_placeholders(observed: &ProfileObservation, builder: &PlaceholderBuilder) -> usize {
    let spec = builder.build_pinned("").ok().and_then(|job| job.spec?.template.spec);
    let pod = Pod { spec, ..Pod::default() };
    observed.quotas.iter().map(|quota| count_admissible_pods(quota, &pod)).min().unwrap_or(usize::MAX)
}
