//! Finds the nodes whose loss the job would not recover from through its replicas.

use std::collections::{BTreeSet, HashMap};

use super::{
    input::{PartitionAssignments, PlacementInput},
    routes::group_nodes_by_partition,
};

impl<'a> PlacementInput<'a> {
    /// Returns the nodes that run a partition for which no other node has both a replica in `replicas` and room. A
    /// node that takes over has room for one partition in each unused reserve slot. Any other node gets a new pod.
    pub fn list_uncovered_nodes(&self, replicas: &PartitionAssignments) -> BTreeSet<&'a str> {
        let replica_nodes = group_nodes_by_partition(replicas);
        let worker_nodes: HashMap<_, _> =
            self.workers.iter().map(|worker| (worker.id, worker.node)).collect();
        let capacities = self.count_unused_reserve_slots(&worker_nodes);
        let mut used_counts = HashMap::<(&str, &str), usize>::new();
        let mut uncovered = BTreeSet::new();
        for partition in self.iter_partitions() {
            let Some(&owner) = worker_nodes.get(partition.owner.as_str()) else { continue };
            let has_room = |node: &&&str| {
                let used_count = used_counts.get(&(owner, **node)).copied().unwrap_or(0);
                **node != owner && capacities.get(**node).is_none_or(|capacity| used_count < *capacity)
            };
            match replica_nodes.get(partition.directory.as_str()).into_iter().flatten().find(has_room) {
                Some(node) => *used_counts.entry((owner, node)).or_default() += 1,
                None => drop(uncovered.insert(owner)),
            }
        }
        uncovered
    }

    /// Has no entry for a node whose capacity is not limited by reserve slots.
    fn count_unused_reserve_slots(&self, worker_nodes: &HashMap<&str, &'a str>) -> HashMap<&'a str, usize> {
        let mut counts = HashMap::new();
        let Some(slots) = self.slots.filter(|_| !self.keeps_replicas_together) else { return counts };
        // A worker that is still starting is a new pod.
        for worker in self.workers.iter().filter(|worker| worker.can_take_over) {
            *counts.entry(worker.node).or_default() +=
                slots.reserve_counts.get(worker.id).copied().unwrap_or(0);
        }
        let displaced = self.iter_partitions().filter(|partition| self.is_displaced(partition));
        for node in displaced.filter_map(|partition| worker_nodes.get(partition.owner.as_str())) {
            counts.entry(node).and_modify(|count: &mut usize| *count = count.saturating_sub(1));
        }
        counts
    }
}
