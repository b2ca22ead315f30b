//! Selects the nodes for a set of replicas by local search.
//!
//! A replica moves only if that lowers a cost that depends on nothing but the other replicas. The result is
//! therefore a fixed point, and a change of the nodes moves only the replicas that it must.

use std::collections::{BTreeMap, BTreeSet};

/// For the sake of zones, a node may hold this percentage of the mean number of replicas.
const MAX_LOAD_PERCENT: usize = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Suitability {
    Preferred,
    /// The node is used only for replicas that no preferred node can take.
    LastResort,
    Unsuitable,
}

pub struct Node {
    /// An index that the nodes of one zone share. `None` if the zone is unknown.
    pub zone: Option<usize>,
    pub suitability: Suitability,
}

/// State that is replicated as a whole. All numbers are indexes of nodes.
pub struct Unit {
    /// The node that runs the state, or will run it.
    pub owner: Option<usize>,
    pub warm_nodes: Vec<usize>,
    /// The nodes that are assigned the state, and have not cached it yet.
    pub cold_nodes: Vec<usize>,
}

/// Compared in order of the fields. `Search::list_candidates` depends on this order.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    suitability: Suitability,
    is_overloaded: bool,
    /// The number of the unit's other nodes, including its owner, in the same zone.
    zone_count: usize,
    /// The replicas from the same owner, which this node would take over together.
    sibling_count: u32,
    load: usize,
    needs_download: bool,
}

/// The nodes of one zone, grouped and ordered by suitability and load.
type NodesByLoad = BTreeMap<(Suitability, usize), BTreeSet<usize>>;

struct Search<'a> {
    nodes: &'a [Node],
    units: &'a [Unit],
    selections: Vec<Vec<usize>>,
    loads: Vec<usize>,
    zones: BTreeMap<Option<usize>, NodesByLoad>,
    /// For each owner, the number of its replicas on each node.
    sibling_counts: Vec<BTreeMap<usize, u32>>,
    max_load: usize,
}

/// Returns up to `replica_count` distinct nodes for each of `units`, never its owner.
pub fn spread_replicas(nodes: &[Node], units: &[Unit], replica_count: usize) -> Vec<Vec<usize>> {
    let mut search = Search::new(nodes, units, replica_count);
    // A cold node is the result of the latest plan, so starting from it reproduces that plan.
    let list_assigned = |unit: usize| units[unit].cold_nodes.iter().chain(&units[unit].warm_nodes).copied();
    for unit in 0..units.len() {
        for node in list_assigned(unit) {
            if search.selections[unit].len() < replica_count && search.is_allowed(unit, node) {
                search.add_replica(unit, node);
            }
        }
    }
    while search.improve_replicas(|search, unit| search.find_best_node(unit, list_assigned(unit))) {}

    let find_best_overall = |search: &Search, unit| search.find_best_node(unit, search.list_candidates(unit));
    for unit in 0..units.len() {
        while search.selections[unit].len() < replica_count
            && let Some((_, node)) = find_best_overall(&search, unit)
        {
            search.add_replica(unit, node);
        }
    }
    while search.improve_replicas(find_best_overall) {}
    search.selections
}

impl<'a> Search<'a> {
    fn new(nodes: &'a [Node], units: &'a [Unit], replica_count: usize) -> Self {
        let preferred_count =
            nodes.iter().filter(|node| node.suitability == Suitability::Preferred).count().max(1);
        let total = units.len() * replica_count;
        let mut search = Self {
            nodes,
            units,
            selections: vec![Vec::new(); units.len()],
            loads: vec![0; nodes.len()],
            zones: BTreeMap::new(),
            sibling_counts: vec![BTreeMap::new(); nodes.len()],
            max_load: total.div_ceil(preferred_count).max(total * MAX_LOAD_PERCENT / 100 / preferred_count),
        };
        (0..nodes.len()).for_each(|node| search.set_load(node, 0));
        search
    }

    fn is_allowed(&self, unit: usize, node: usize) -> bool {
        self.nodes[node].suitability != Suitability::Unsuitable
            && self.units[unit].owner != Some(node)
            && !self.selections[unit].contains(&node)
    }

    fn count_siblings(&self, unit: usize, node: usize) -> u32 {
        self.units[unit].owner.and_then(|owner| self.sibling_counts[owner].get(&node)).copied().unwrap_or(0)
    }

    /// `node` must not be selected for `unit`.
    fn compute_cost(&self, unit: usize, node: usize) -> Cost {
        let (Unit { owner, warm_nodes, .. }, zone) = (&self.units[unit], self.nodes[node].zone);
        let other_nodes = owner.iter().chain(&self.selections[unit]);
        Cost {
            suitability: self.nodes[node].suitability,
            is_overloaded: self.loads[node] >= self.max_load,
            zone_count: other_nodes
                .filter(|other| zone.is_some() && self.nodes[**other].zone == zone)
                .count(),
            sibling_count: self.count_siblings(unit, node),
            load: self.loads[node],
            needs_download: !warm_nodes.contains(&node),
        }
    }

    /// Returns a few nodes that include the cheapest one for `unit`. The scan of a zone ends at the first allowed
    /// node without siblings, because a later node can cost less only if it is warm.
    fn list_candidates(&self, unit: usize) -> Vec<usize> {
        let start = self.units[unit].owner.unwrap_or(0);
        let mut candidates = self.units[unit].warm_nodes.clone();
        for zone in self.zones.values() {
            for &node in zone.values().flat_map(|nodes| nodes.range(start..).chain(nodes.range(..start))) {
                candidates.push(node);
                if self.is_allowed(unit, node) && self.count_siblings(unit, node) == 0 {
                    break;
                }
            }
        }
        // Ties go to the next node after the owner, so that different owners choose different nodes.
        candidates.sort_unstable_by_key(|node| (*node < start, *node));
        candidates
    }

    fn find_best_node(
        &self,
        unit: usize,
        candidates: impl IntoIterator<Item = usize>,
    ) -> Option<(Cost, usize)> {
        let allowed = candidates.into_iter().filter(|node| self.is_allowed(unit, *node));
        allowed.map(|node| (self.compute_cost(unit, node), node)).min_by(|left, right| left.0.cmp(&right.0))
    }

    /// Moves each replica to the node that `find_best` returns for its unit, if that costs less. Returns whether
    /// any moved.
    fn improve_replicas(&mut self, find_best: impl Fn(&Self, usize) -> Option<(Cost, usize)>) -> bool {
        let preferred_loads =
            self.nodes.iter().zip(&self.loads).filter(|(node, _)| node.suitability == Suitability::Preferred);
        let min_load = preferred_loads.map(|(_, load)| *load).min().unwrap_or(0);
        let mut has_moved = false;
        for unit in 0..self.units.len() {
            for _ in 0..self.selections[unit].len() {
                let current = self.remove_first_replica(unit);
                let cost = self.compute_cost(unit, current);
                // In a plan without changes, this skips the search for most replicas.
                let is_optimal = (cost.suitability, cost.zone_count, cost.sibling_count)
                    == (Suitability::Preferred, 0, 0)
                    && cost.load <= min_load
                    && (!cost.needs_download || self.units[unit].warm_nodes.is_empty());
                let best = if is_optimal { None } else { find_best(self, unit) };
                let better = best.filter(|(best_cost, _)| *best_cost < cost);
                has_moved |= better.is_some();
                self.add_replica(unit, better.map_or(current, |(_, node)| node));
            }
        }
        has_moved
    }

    fn add_replica(&mut self, unit: usize, node: usize) {
        self.selections[unit].push(node);
        self.set_load(node, self.loads[node] + 1);
        if let Some(owner) = self.units[unit].owner {
            *self.sibling_counts[owner].entry(node).or_default() += 1;
        }
    }

    fn remove_first_replica(&mut self, unit: usize) -> usize {
        let node = self.selections[unit].remove(0);
        self.set_load(node, self.loads[node] - 1);
        if let Some(owner) = self.units[unit].owner {
            *self.sibling_counts[owner].entry(node).or_default() -= 1;
        }
        node
    }

    fn set_load(&mut self, node: usize, load: usize) {
        let Node { zone, suitability } = self.nodes[node];
        let groups = self.zones.entry(zone).or_default();
        let old_key = (suitability, std::mem::replace(&mut self.loads[node], load));
        if groups.get_mut(&old_key).is_some_and(|nodes| nodes.remove(&node) && nodes.is_empty()) {
            groups.remove(&old_key);
        }
        if suitability != Suitability::Unsuitable {
            groups.entry((suitability, load)).or_default().insert(node);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn build_nodes(count: usize, zone_count: usize) -> Vec<Node> {
        (0..count)
            .map(|index| Node { zone: Some(index % zone_count), suitability: Suitability::Preferred })
            .collect()
    }

    /// Deals the units round robin to `owner_count` nodes, with warm replicas on the nodes in `previous`.
    fn build_units(owner_count: usize, previous: &[Vec<usize>]) -> Vec<Unit> {
        let to_unit = |(index, nodes): (usize, &Vec<usize>)| Unit {
            owner: Some(index % owner_count),
            warm_nodes: nodes.clone(),
            cold_nodes: Vec::new(),
        };
        previous.iter().enumerate().map(to_unit).collect()
    }

    fn spread_new_units(nodes: &[Node], unit_count: usize) -> Vec<Vec<usize>> {
        spread_replicas(nodes, &build_units(nodes.len(), &vec![Vec::new(); unit_count]), 1)
    }

    fn count_changes(before: &[Vec<usize>], after: &[Vec<usize>]) -> usize {
        before.iter().zip(after).filter(|(old, new)| old != new).count()
    }

    #[test]
    fn replicas_of_one_node_are_divided_evenly_among_the_others() {
        let selections = spread_new_units(&build_nodes(5, 1), 200);
        for (owner, node) in (0..5).flat_map(|owner| (0..5).map(move |node| (owner, node))) {
            let count = selections.iter().skip(owner).step_by(5).filter(|nodes| nodes[0] == node).count();
            assert_eq!(count, if owner == node { 0 } else { 10 });
        }
    }

    #[test]
    fn replicas_are_in_other_zones_unless_that_overloads_a_node() {
        let selections = spread_new_units(&build_nodes(12, 3), 120);
        assert!(selections.iter().enumerate().all(|(index, nodes)| nodes[0] % 3 != index % 3));

        let mut nodes = build_nodes(10, 1);
        nodes[0].zone = Some(1);
        let selections = spread_new_units(&nodes, 100);
        assert_eq!(selections.iter().filter(|nodes| nodes[0] == 0).count(), 12);
    }

    #[test]
    fn last_resort_node_gets_only_what_no_preferred_node_can_take() {
        let mut nodes = build_nodes(3, 1);
        (nodes[1].suitability, nodes[2].suitability) = (Suitability::LastResort, Suitability::Unsuitable);
        assert_eq!(spread_new_units(&nodes, 3), [[1], [0], [0]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn candidates_include_the_node_that_a_full_scan_selects(
            nodes in prop::collection::vec((prop::option::of(0..3usize), 0..4usize), 12),
            units in prop::collection::vec((prop::option::of(0..4usize), 0..12usize), 1..40),
        ) {
            use Suitability::{LastResort, Preferred, Unsuitable};
            let suitabilities = [Preferred, Preferred, LastResort, Unsuitable];
            let to_node = |(zone, index): (_, usize)| Node { zone, suitability: suitabilities[index] };
            let to_unit = |(owner, node)| Unit { owner, warm_nodes: vec![node], cold_nodes: Vec::new() };
            let nodes: Vec<_> = nodes.into_iter().map(to_node).collect();
            let units: Vec<_> = units.into_iter().map(to_unit).collect();
            let mut search = Search::new(&nodes, &units, 2);
            for unit in (0..units.len()).chain(0..units.len()) {
                let start = units[unit].owner.unwrap_or(0);
                let expected = search.find_best_node(unit, (start..nodes.len()).chain(0..start));
                prop_assert_eq!(&search.find_best_node(unit, search.list_candidates(unit)), &expected);
                if let Some((_, node)) = expected {
                    search.add_replica(unit, node);
                }
            }
        }

        #[test]
        fn plan_is_even_and_adding_or_losing_a_node_moves_about_its_share(
            node_count in 4..30usize,
            units_per_node in 1..12usize,
        ) {
            let mut nodes = build_nodes(node_count, 1);
            let first = spread_new_units(&nodes, node_count * units_per_node);
            for node in 0..node_count {
                prop_assert!(first.iter().filter(|nodes| nodes[0] == node).count() * 100 <= units_per_node * 120);
            }
            let units = build_units(node_count, &first);
            prop_assert_eq!(&spread_replicas(&nodes, &units, 1), &first);

            let grown = spread_replicas(&build_nodes(node_count + 1, 1), &units, 1);
            prop_assert!(count_changes(&first, &grown) <= 2 * units_per_node);
            nodes[0].suitability = Suitability::Unsuitable;
            prop_assert!(count_changes(&first, &spread_replicas(&nodes, &units, 1)) <= 2 * units_per_node);
        }
    }
}
