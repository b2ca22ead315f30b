//! Plans the replicas and routes of a job whose partitions are all running.
//!
//! Each partition has a fixed replica count, so traffic grows with the state size and not with the worker count.

use std::collections::HashMap;

use super::{
    input::{Placement, PlacementInput, Worker},
    routes::RouteBuilder,
    spread::{self, Node, Unit},
};
use crate::engine::Partition;

struct Planner<'a> {
    input: PlacementInput<'a>,
    routes: RouteBuilder<'a>,
    nodes: Vec<Node>,
    node_indexes: HashMap<&'a str, usize>,
}

impl PlacementInput<'_> {
    /// Plans each operator separately. Operators in one stage have the same owners, so their placements agree.
    pub fn plan_placement(&self) -> Placement {
        let mut zone_indexes = HashMap::new();
        let mut get_zone_index = |zone| {
            let next_index = zone_indexes.len();
            *zone_indexes.entry(zone).or_insert(next_index)
        };
        let nodes = self.nodes.iter();
        let planner = Planner {
            input: *self,
            routes: RouteBuilder::new(*self),
            nodes: nodes
                .map(|node| Node { zone: node.zone.map(&mut get_zone_index), suitability: node.suitability })
                .collect(),
            node_indexes: self.nodes.iter().enumerate().map(|(index, node)| (node.name, index)).collect(),
        };
        let mut placement = Placement { replica_count: self.replica_count, ..Placement::default() };
        for partitions in self.operators {
            let targets = self.select_target_workers(partitions);
            planner.assign_replicas(partitions, &targets, &mut placement);
            planner.add_routes(partitions, &targets, &mut placement);
        }
        placement
    }
}

impl<'a> Planner<'a> {
    fn assign_replicas(
        &self,
        partitions: &[Partition],
        targets: &[Option<&Worker>],
        placement: &mut Placement,
    ) {
        let owners: Vec<_> =
            targets.iter().map(|target| self.node_indexes.get((*target)?.node).copied()).collect();
        // The first partition of a unit stands for all of them.
        let (mut units, mut units_by_key) = (Vec::new(), HashMap::new());
        let mut get_unit_index = |(index, owner): (usize, &Option<usize>)| {
            let key = owner.filter(|_| self.input.keeps_replicas_together).ok_or(index);
            *units_by_key.entry(key).or_insert_with(|| {
                units.push(self.build_unit(&partitions[index], *owner));
                units.len() - 1
            })
        };
        let unit_indexes: Vec<_> = owners.iter().enumerate().map(&mut get_unit_index).collect();
        let selections = spread::spread_replicas(&self.nodes, &units, self.input.replica_count);
        for ((partition, target), unit) in partitions.iter().zip(targets).zip(unit_indexes) {
            placement.replica_count = placement.replica_count.min(selections[unit].len());
            let selected: Vec<_> = selections[unit].iter().map(|node| self.input.nodes[*node].name).collect();
            for node in
                self.list_transitional_nodes(partition, *target, &selected).into_iter().chain(selected)
            {
                placement.assignments.entry(node.to_owned()).or_default().insert(partition.directory.clone());
            }
        }
    }

    fn build_unit(&self, partition: &Partition, owner: Option<usize>) -> Unit {
        let assigned = self.routes.list_replica_nodes(partition).iter();
        let (warm_nodes, cold_nodes) = assigned
            .filter_map(|node| self.node_indexes.get(node).copied())
            .partition(|node| self.input.is_warm(self.input.nodes[*node].name, partition));
        Unit { owner, warm_nodes, cold_nodes }
    }

    /// Returns the nodes that cache `partition` for now, in addition to its `selected` replica nodes.
    fn list_transitional_nodes(
        &self,
        partition: &Partition,
        target: Option<&Worker<'a>>,
        selected: &[&str],
    ) -> Vec<&'a str> {
        let input = &self.input;
        let mut nodes = Vec::new();
        // A replica that moves stays on its old node until the new one is warm.
        if selected.len() < input.replica_count || !selected.iter().all(|node| input.is_warm(node, partition))
        {
            nodes.extend(
                self.routes.list_replica_nodes(partition).iter().filter(|node| !selected.contains(node)),
            );
            // A copy on the target's own node does not survive the loss of that node.
            let target_node = target.map(|target| target.node);
            nodes.sort_by_key(|node: &&str| (!input.is_warm(node, partition), Some(*node) == target_node));
            nodes.truncate(input.replica_count);
        }
        // The target's node fetches a partition that will move there, also from a reserve slot of the same worker.
        let is_moving = |target: &&Worker| target.id != partition.owner || input.is_displaced(partition);
        nodes.extend(target.filter(|target| target.has_cache).filter(is_moving).map(|target| target.node));
        nodes
    }

    fn add_routes(
        &self,
        partitions: &[Partition],
        targets: &[Option<&Worker<'a>>],
        placement: &mut Placement,
    ) {
        let find_move = |index: usize| targets[index].filter(|target| target.id != partitions[index].owner);
        let is_ready = |index: usize| {
            find_move(index).map(|target| self.input.is_ready_for_move(target.node, &partitions[index]))
        };
        let mut readiness = (0..partitions.len()).filter_map(is_ready).peekable();
        // Each move restarts all tasks of an engine with slots, so its partitions move together.
        placement.is_rebalance_ready =
            self.input.slots.is_some() && readiness.peek().is_some() && readiness.all(|is_ready| is_ready);
        let may_move =
            self.input.slots.is_none() || placement.is_rebalance_ready && self.input.allows_rebalance;
        let routes = self.routes.build_routes(partitions, |index| {
            find_move(index).filter(|_| may_move && is_ready(index) == Some(true)).map(|target| target.id)
        });
        // Without slots, a route that lists only the owner is omitted, which leaves the choice to the engine.
        placement
            .routes
            .extend(routes.into_iter().filter(|route| self.input.slots.is_some() || route.workers.len() > 1));
    }
}
