//! Whether a node exists, or can be added, for a larger worker.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::increase::{Bound, Increase, get_pod_total};
use crate::{
    api::{Signal, names::MEMORY_RESOURCE},
    kubernetes::{
        resources::{NodeUsage, ResourceVector},
        scheduling,
    },
};

pub(super) fn find_denial(
    nodes: &[Arc<Node>],
    signals: &HashMap<String, Signal>,
    usage: &NodeUsage,
    increase: &Increase,
) -> Option<String> {
    let Increase { original, mutated, resource } = *increase;
    let request = increase.get_raised_total(Bound::Request)?;
    let bound_node = mutated.spec.as_ref()?.node_name.as_ref();
    // A terminating node is tainted, but still indicates the size of its replacement.
    let is_eligible = |node: &&Arc<Node>| match bound_node {
        Some(name) => node.metadata.name.as_ref() == Some(name),
        None => {
            scheduling::matches_selectors(node, mutated)
                && (scheduling::tolerates_taints(node, mutated) || signals.contains_key(&node.name_any()))
        }
    };
    let eligible_nodes = nodes.iter().filter(is_eligible);
    let format_denial =
        |cause: &str| Some(format!("the {resource} request would rise to {request}, and {cause}"));

    // A disk request is a reservation, for which a worker waits.
    if resource == MEMORY_RESOURCE {
        let original_size = ResourceVector::from_pod_requests(original);
        let added_bytes = request.0 - get_pod_total(original, Bound::Request, MEMORY_RESOURCE).0;
        let has_free_node = |size| {
            eligible_nodes.clone().any(|node| {
                scheduling::tolerates_taints(node, mutated) && usage.count_schedulable_pods(node, size) > 0
            })
        };
        if has_free_node(original_size.add_memory(added_bytes)) {
            return None;
        }
        // There may be no autoscaler to add a node.
        if has_free_node(original_size) {
            return format_denial("the nodes have free capacity only for the job's own size");
        }
    }
    // An autoscaler can add a node like an existing one. Nothing shows that it can add a larger one.
    match eligible_nodes.map(|node| usage.get_usable_size(node, resource)).max() {
        Some(size) if size >= request => None,
        Some(size) => {
            format_denial(&format!("the largest eligible node has {} for it", size.format_rounded()))
        }
        None => format_denial("no eligible node exists to show that it would fit"),
    }
}
