//! The input and the result of the placement planner.

use std::collections::{BTreeMap, BTreeSet};

use super::spread::Suitability;
use crate::engine::{Partition, Route, Slots};

/// Maps a node name to the directories of the partitions that the node caches.
pub type PartitionAssignments = BTreeMap<String, BTreeSet<String>>;

#[derive(Clone, Debug, Default)]
pub struct Worker<'a> {
    pub id: &'a str,
    pub node: &'a str,
    /// Whether the worker can read the files that are prefetched on its node.
    pub has_cache: bool,
    /// Whether a route may send another worker's partition to this worker.
    pub can_take_over: bool,
    /// Whether the worker runs no partition, and so is the first choice on its node.
    pub is_spare: bool,
}

#[derive(Clone, Debug)]
pub struct ReplicaNode<'a> {
    pub name: &'a str,
    pub zone: Option<&'a str>,
    pub suitability: Suitability,
}

#[derive(Clone, Copy)]
pub struct PlacementInput<'a> {
    /// The partitions of each stateful operator.
    pub operators: &'a [&'a [Partition]],
    pub workers: &'a [Worker<'a>],
    /// The nodes of `workers`, and all other nodes that may hold replicas.
    pub nodes: &'a [ReplicaNode<'a>],
    /// The desired number of replicas of each partition.
    pub replica_count: usize,
    /// Whether the partitions of one node must have their replicas together, because one pod replaces their worker.
    pub keeps_replicas_together: bool,
    /// The assignments of the running followers.
    pub assignments: &'a PartitionAssignments,
    /// The partitions that each node has cached.
    pub warm_partitions: &'a PartitionAssignments,
    /// The partitions that each node will never cache. They move there cold, or its worker would stay idle.
    pub uncacheable_partitions: &'a PartitionAssignments,
    /// `None` if a worker can run any number of partitions.
    pub slots: Option<&'a Slots>,
    /// Whether displaced partitions may leave their reserve slots now.
    pub allows_rebalance: bool,
}

#[derive(Debug, Default)]
pub struct Placement {
    pub assignments: PartitionAssignments,
    pub routes: Vec<Route>,
    /// The partitions that each node's worker will load next. The node fetches them immediately, but does not
    /// need to keep them.
    pub expected_partitions: PartitionAssignments,
    /// The minimum number of replicas of any partition, excluding its owner's node.
    pub replica_count: usize,
    /// Whether displaced partitions have target workers, and all of those are warm.
    pub is_rebalance_ready: bool,
}

impl PlacementInput<'_> {
    pub(super) fn iter_partitions(&self) -> impl Iterator<Item = &Partition> {
        self.operators.iter().copied().flatten()
    }

    pub(super) fn has_replica(&self, node: &str, partition: &Partition) -> bool {
        self.assignments.get(node).is_some_and(|directories| directories.contains(&partition.directory))
    }

    pub(super) fn is_warm(&self, node: &str, partition: &Partition) -> bool {
        self.warm_partitions.get(node).is_some_and(|directories| directories.contains(&partition.directory))
    }

    pub(super) fn is_ready_for_move(&self, node: &str, partition: &Partition) -> bool {
        let uncacheable = self.uncacheable_partitions.get(node);
        self.is_warm(node, partition)
            || uncacheable.is_some_and(|directories| directories.contains(&partition.directory))
    }

    pub(super) fn is_displaced(&self, partition: &Partition) -> bool {
        self.slots.is_some_and(|slots| slots.displaced_partitions.contains(&partition.directory))
    }
}
