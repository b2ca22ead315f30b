//! Reassigns the partitions that have lost their owner and have no replica.
//!
//! The engine would download them sequentially, as each task starts. With this plan, every surviving worker's
//! node and the replacement's node download their parts concurrently.

use std::collections::BTreeSet;

use super::{
    input::{Placement, PlacementInput, Worker},
    routes::RouteBuilder,
};
use crate::engine::Partition;

impl PlacementInput<'_> {
    /// Returns the ids of the lost workers that still own a partition.
    pub fn list_lost_workers(&self) -> BTreeSet<&str> {
        self.iter_partitions()
            .filter(|partition| self.find_owner(partition).is_none())
            .map(|partition| partition.owner.as_str())
            .collect()
    }

    /// Plans the placement during a recovery. No existing replica moves, and every reconcile during one
    /// recovery assigns a partition to the same node. Replacement workers will start on `empty_nodes`.
    pub fn plan_reassignment(&self, empty_nodes: &[&str]) -> Placement {
        // A replacement owns only partitions that were assigned to its node.
        let is_survivor = |worker: &&Worker| {
            self.iter_partitions()
                .any(|partition| partition.owner == worker.id && !self.has_replica(worker.node, partition))
        };
        let (survivors, replacements): (Vec<_>, Vec<_>) =
            self.workers.iter().filter(|worker| worker.has_cache).partition(is_survivor);
        let lost_workers = self.list_lost_workers();
        let replacement_nodes =
            replacements.iter().map(|worker| worker.node).chain(empty_nodes.iter().copied());
        let mut replacement_nodes = replacement_nodes.take(lost_workers.len()).filter(|node| {
            survivors.iter().all(|worker| worker.node != *node)
                && self.assignments.get(*node).is_none_or(BTreeSet::is_empty)
        });

        let mut assignments = self.assignments.clone();
        for worker in lost_workers {
            if self
                .iter_partitions()
                .any(|partition| partition.owner == worker && self.has_any_replica(partition))
            {
                continue;
            }
            let Some(node) = replacement_nodes.next() else { break };
            for partitions in self.operators {
                let lost_partitions: Vec<_> =
                    partitions.iter().filter(|partition| partition.owner == worker).collect();
                // Take partitions from the end, which the survivors would load last.
                let reassigned =
                    lost_partitions.iter().rev().take(lost_partitions.len() / (survivors.len() + 1));
                assignments
                    .entry(node.to_owned())
                    .or_default()
                    .extend(reassigned.map(|partition| partition.directory.clone()));
            }
        }

        let updated = PlacementInput { assignments: &assignments, ..*self };
        let mut placement = Placement::default();
        let builder = RouteBuilder::new(updated);
        let routes = (self.operators.iter()).flat_map(|partitions| {
            partitions.iter().enumerate().zip(builder.build_routes(partitions, |_| None))
        });
        for ((index, partition), mut route) in routes {
            let needs_survivor =
                updated.find_owner(partition).is_none() && !updated.has_any_replica(partition);
            if let Some(survivor_index) = index.checked_rem(survivors.len()).filter(|_| needs_survivor) {
                let Worker { id, node, .. } = survivors[survivor_index];
                route.workers.push((*id).to_owned());
                placement
                    .expected_partitions
                    .entry((*node).to_owned())
                    .or_default()
                    .insert(partition.directory.clone());
            }
            placement.routes.extend((route.workers.len() > 1).then_some(route));
        }
        Placement { assignments: assignments.clone(), ..placement }
    }

    fn find_owner(&self, partition: &Partition) -> Option<&Worker<'_>> {
        self.workers.iter().find(|worker| worker.id == partition.owner)
    }

    fn has_any_replica(&self, partition: &Partition) -> bool {
        self.assignments.values().any(|directories| directories.contains(&partition.directory))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::PartitionAssignments;

    /// Each character of `owners` is the id of one partition's owner. A worker's node is named after its id.
    fn plan_reassignment(owners: &str, live_ids: &[&str], assignments: &PartitionAssignments) -> Placement {
        let build_partition =
            |(index, owner): (usize, char)| Partition { directory: index.to_string(), owner: owner.into() };
        let partitions: Vec<_> = owners.chars().enumerate().map(build_partition).collect();
        let workers: Vec<_> = live_ids
            .iter()
            .map(|id| Worker { id, node: id, has_cache: true, can_take_over: true, is_spare: false })
            .collect();
        let empty_nodes: Vec<_> = ["c", "d"].into_iter().filter(|node| !live_ids.contains(node)).collect();
        PlacementInput {
            operators: &[&partitions],
            workers: &workers,
            nodes: &[],
            replica_count: 0,
            keeps_replicas_together: false,
            assignments,
            warm_partitions: &PartitionAssignments::new(),
            uncacheable_partitions: &PartitionAssignments::new(),
            slots: None,
            allows_rebalance: false,
        }
        .plan_reassignment(&empty_nodes)
    }

    fn format_assignments(assignments: &PartitionAssignments) -> String {
        format!("{assignments:?}").replace(['"', '{', '}', ',', ' '], "")
    }

    fn format_new_owners(placement: &Placement) -> String {
        placement.routes.iter().map(|route| format!("{}{}", route.directory, route.workers[1])).collect()
    }

    #[test]
    fn survivor_and_replacement_node_each_fetch_a_stable_half() {
        let first = plan_reassignment("abababab", &["a"], &PartitionAssignments::new());
        assert_eq!(
            [
                format_assignments(&first.assignments),
                format_assignments(&first.expected_partitions),
                format_new_owners(&first)
            ],
            ["c:57", "a:13", "1a3a"]
        );

        let joined = plan_reassignment("aaababab", &["a", "c"], &first.assignments);
        assert_eq!(
            [
                format_assignments(&joined.assignments),
                format_assignments(&joined.expected_partitions),
                format_new_owners(&joined)
            ],
            ["c:57", "a:3", "3a5c7c"]
        );

        let taken_over = plan_reassignment("aaabacac", &["a", "c"], &first.assignments);
        assert_eq!(
            [
                format_assignments(&taken_over.assignments),
                format_assignments(&taken_over.expected_partitions)
            ],
            ["c:57", "a:3"]
        );
    }

    #[test]
    fn running_replacement_is_preferred_to_an_empty_node() {
        assert_eq!(
            format_assignments(
                &plan_reassignment("abab", &["a", "d"], &PartitionAssignments::new()).assignments
            ),
            "d:3"
        );
    }

    #[test]
    fn partition_with_a_replica_is_not_fetched_again() {
        let assignments = [("a".into(), ["1".into(), "3".into()].into())].into();
        let placement = plan_reassignment("abab", &["a"], &assignments);
        assert_eq!(
            [
                format_assignments(&placement.assignments),
                format_assignments(&placement.expected_partitions),
                format_new_owners(&placement)
            ],
            ["a:13", "", "1a3a"]
        );
    }
}
