//! Builds the route of each partition from the replicas that exist.

use std::collections::{BTreeMap, HashMap};

use super::input::{PartitionAssignments, PlacementInput, Worker};
use crate::engine::{Partition, Route};

/// Builds routes for partitions that have no owner yet. Each route lists one worker on every replica node.
pub fn build_initial_routes(assignments: &PartitionAssignments, workers: &[Worker]) -> Vec<Route> {
    let mut routes = BTreeMap::<&String, Vec<String>>::new();
    for (node, directories) in assignments {
        let local_workers = workers.iter().filter(|worker| worker.has_cache && worker.node == node);
        for (directory, worker) in directories.iter().zip(local_workers.cycle()) {
            routes.entry(directory).or_default().push(worker.id.to_owned());
        }
    }
    routes
        .into_iter()
        .map(|(directory, workers)| Route { directory: directory.clone(), owner: "none".into(), workers })
        .collect()
}

/// Maps the directory of each partition in `assignments` to the nodes that cache it.
pub(super) fn group_nodes_by_partition(assignments: &PartitionAssignments) -> HashMap<&str, Vec<&str>> {
    let mut nodes = HashMap::<_, Vec<_>>::new();
    for (node, directories) in assignments {
        directories
            .iter()
            .for_each(|directory| nodes.entry(directory.as_str()).or_default().push(node.as_str()));
    }
    nodes
}

pub(super) struct RouteBuilder<'a> {
    input: PlacementInput<'a>,
    replica_nodes: HashMap<&'a str, Vec<&'a str>>,
    worker_nodes: HashMap<&'a str, &'a str>,
    /// The workers of each node that can take over partitions.
    local_workers: HashMap<&'a str, Vec<&'a Worker<'a>>>,
}

impl<'a> RouteBuilder<'a> {
    pub fn new(input: PlacementInput<'a>) -> Self {
        let mut local_workers = HashMap::<_, Vec<_>>::new();
        for worker in input.workers.iter().filter(|worker| worker.has_cache && worker.can_take_over) {
            local_workers.entry(worker.node).or_default().push(worker);
        }
        let worker_nodes = input.workers.iter().map(|worker| (worker.id, worker.node)).collect();
        Self {
            input,
            replica_nodes: group_nodes_by_partition(input.assignments),
            worker_nodes,
            local_workers,
        }
    }

    pub fn list_replica_nodes(&self, partition: &Partition) -> &[&'a str] {
        self.replica_nodes.get(partition.directory.as_str()).map_or(&[], Vec::as_slice)
    }

    /// Returns a route for each of `partitions`. It lists the worker that `find_move` returns for the partition's
    /// index, then the owner, and then the workers on the replica nodes.
    pub fn build_routes(
        &self,
        partitions: &[Partition],
        find_move: impl Fn(usize) -> Option<&'a str>,
    ) -> Vec<Route> {
        // The partitions that two nodes share are dealt round robin to the workers on the replica node.
        let mut shared_counts = HashMap::<(Option<&str>, &str), usize>::new();
        let mut build_route = |(index, partition): (usize, &Partition)| {
            let owner_node = self.worker_nodes.get(partition.owner.as_str()).copied();
            let mut replica_nodes = self.list_replica_nodes(partition).to_vec();
            replica_nodes
                .sort_by_key(|node| (Some(*node) == owner_node, !self.input.is_warm(node, partition)));
            let mut ids: Vec<_> = find_move(index).into_iter().chain([partition.owner.as_str()]).collect();
            for node in replica_nodes {
                let Some(mut workers) = self.local_workers.get(node).cloned() else { continue };
                let (count, worker_count) =
                    (shared_counts.entry((owner_node, node)).or_default(), workers.len());
                workers.rotate_left(*count % worker_count);
                *count += 1;
                workers.sort_by_key(|worker| !worker.is_spare);
                // A worker with slots can be full, and then the next one on its node takes the partition.
                let limit = if self.input.slots.is_some() { worker_count } else { 1 };
                ids.extend(workers.iter().take(limit).map(|worker| worker.id));
            }
            let is_first = |(position, id): &(usize, &&str)| !ids[..*position].contains(id);
            let workers = ids.iter().enumerate().filter(is_first).map(|(_, id)| (*id).to_owned()).collect();
            Route { directory: partition.directory.clone(), owner: partition.owner.clone(), workers }
        };
        partitions.iter().enumerate().map(&mut build_route).collect()
    }
}
