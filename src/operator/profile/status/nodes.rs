//! Builds `status.nodes`, which admission reads to keep new workers off unusable nodes.

use std::collections::BTreeSet;

use crate::{
    api::{ByteSize, JobStatus, NodeStatus, StateStoreProfile, parse_quantity},
    kubernetes::pod::PodExt,
    operator::profile::observation::ProfileObservation,
};

const MAX_LISTED_NODES: usize = 64;
/// The relative change in a disk's free space below which the stored value is kept.
const FREE_SPACE_TOLERANCE: f64 = 0.05;

pub struct NodeSummary {
    /// At most `MAX_LISTED_NODES` entries.
    pub statuses: Vec<NodeStatus>,
    /// The nodes without a local disk that run a worker or a standby, including those not in `statuses`.
    pub root_disk_nodes: Vec<String>,
}

pub fn summarize_nodes(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
    jobs: &[JobStatus],
) -> NodeSummary {
    let worker_nodes = observed.iter_live_workers().filter_map(|pod| pod.node_name());
    let standby_nodes = jobs.iter().flat_map(|job| &job.standbys).map(|standby| standby.node.as_str());
    let used_nodes: BTreeSet<_> = worker_nodes.chain(standby_nodes).collect();

    let mut names: Vec<_> = observed.nodes.iter().filter_map(|node| node.metadata.name.as_deref()).collect();
    names.sort_by_cached_key(|name| {
        // Admission avoids only the listed nodes, so terminating and unreachable nodes come first.
        let is_healthy = !observed.is_terminating(name) && !observed.unreachable_nodes.contains_key(*name);
        (is_healthy, !used_nodes.contains(name), observed.get_usable_disk(profile, name).is_some(), *name)
    });
    names.truncate(MAX_LISTED_NODES + used_nodes.len());
    let mut statuses: Vec<_> =
        names.into_iter().map(|name| build_node_status(profile, observed, name)).collect();

    let uses_root_disk = |node: &&NodeStatus| {
        used_nodes.contains(node.name.as_str()) && node.device.is_some() && !node.local_disk
    };
    let root_disk_nodes = statuses.iter().filter(uses_root_disk).map(|node| node.name.clone()).collect();
    statuses.truncate(MAX_LISTED_NODES);
    NodeSummary { statuses, root_disk_nodes }
}

fn build_node_status(profile: &StateStoreProfile, observed: &ProfileObservation, name: &str) -> NodeStatus {
    let disk = observed.reports.get(name).map(|report| &report.disk);
    let termination_signal = observed.signals.get(name).filter(|signal| signal.is_terminating());
    NodeStatus {
        name: name.to_owned(),
        usable: observed.get_usable_disk(profile, name).is_some()
            && !observed.unreachable_nodes.contains_key(name),
        termination_signal: termination_signal.map(|signal| signal.name.clone()),
        device: disk.map(|disk| disk.device.clone()),
        local_disk: disk.is_some_and(|disk| disk.is_dedicated),
        free: disk.map(|disk| format_free_space(profile, name, disk.free_bytes)),
    }
}

/// Returns the stored quantity if it is within `FREE_SPACE_TOLERANCE` of `free_bytes`. Every profile lists the same
/// disks, so each small change would otherwise cause a status write for every profile.
fn format_free_space(profile: &StateStoreProfile, node_name: &str, free_bytes: u64) -> String {
    let stored_node =
        profile.status.iter().flat_map(|status| &status.nodes).find(|node| node.name == node_name);
    let is_within_tolerance = |quantity: &&String| {
        parse_quantity(quantity)
            .is_some_and(|bytes| (bytes / free_bytes as f64 - 1.0).abs() < FREE_SPACE_TOLERANCE)
    };
    let stored_quantity = stored_node.and_then(|node| node.free.as_ref()).filter(is_within_tolerance);
    stored_quantity.cloned().unwrap_or_else(|| ByteSize(free_bytes).format_rounded())
}
