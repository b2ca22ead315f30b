//! Selects the nodes that prefetch the snapshot of a requested restore.

use std::cmp::Reverse;

use k8s_openapi::api::core::v1::{Pod, PodSpec};

use super::job_input::JobInput;

/// Returns sorted node names, or none if `job` has no requested restore. Any worker may receive any part of the
/// state, so each node prefetches the whole snapshot.
pub fn select_restore_nodes(job: &JobInput) -> Vec<String> {
    let Some(snapshot) = job.find_requested_snapshot() else { return Vec::new() };
    let previous_nodes = job.previous_status.map_or(&[][..], |status| &status.restore_nodes);
    let was_selected = |node: &str| previous_nodes.iter().any(|previous_node| previous_node == node);

    let (worker, default_pod) =
        (job.find_oldest_worker(), Pod { spec: Some(PodSpec::default()), ..Pod::default() });
    let mut candidates: Vec<_> =
        job.observed.list_eligible_nodes(job.profile, worker.or(Some(&default_pod))).collect();
    if worker.is_none() {
        // The job was stopped for the restore, and its next workers will have the same tolerations as its last.
        for (node, disk) in job.observed.list_eligible_nodes(job.profile, None) {
            if was_selected(node) && candidates.iter().all(|(candidate, _)| *candidate != node) {
                candidates.push((node, disk));
            }
        }
    }
    candidates.sort_by_key(|(node, disk)| {
        let rank = (was_selected(node), job.has_worker_with_cache(node), disk.is_dedicated, disk.free_bytes);
        (Reverse(rank), *node)
    });
    // A worker on an unselected node adds that node, so that its files are fetched while its JVM starts.
    let is_selected = |(index, (node, _)): &(i32, (&str, _))| {
        *index < snapshot.nodes || job.has_worker_with_cache(node) || was_selected(node)
    };
    let mut nodes: Vec<_> =
        (0..).zip(candidates).filter(is_selected).map(|(_, (node, _))| node.to_owned()).collect();
    nodes.sort();
    nodes
}
