//! Tests that run the planner against a simulated job until its placement converges.

use std::collections::BTreeSet;

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

use super::*;
use crate::engine::{FreeSlot, Partition, Slots};

/// Simulates a job with one operator. Its engine follows the routes.
#[derive(Default)]
struct JobSimulator {
    partitions: Vec<Partition>,
    /// The id and the node of each worker.
    workers: Vec<(String, String)>,
    replica_count: usize,
    slots: Option<Slots>,
    placement: Placement,
    /// A follower becomes warm one reconcile after it is assigned a partition.
    warm_partitions: PartitionAssignments,
    download_count: usize,
    /// The number of times that partitions moved between live workers.
    rebalance_count: usize,
}

impl JobSimulator {
    fn new(nodes: &[usize], owners: impl Iterator<Item = usize>, replica_count: usize) -> Self {
        let build_partition = |(index, owner): (usize, usize)| Partition {
            directory: index.to_string(),
            owner: owner.to_string(),
        };
        let workers =
            nodes.iter().enumerate().map(|(id, node)| (id.to_string(), format!("n{node}"))).collect();
        Self {
            partitions: owners.enumerate().map(build_partition).collect(),
            workers,
            replica_count,
            ..Self::default()
        }
    }

    /// Returns a job whose workers each have `slot_count` regular slots, all in use, and twice as many in reserve.
    fn with_slots(nodes: &[usize], slot_count: usize) -> Self {
        let owners = (0..nodes.len() * slot_count).map(|index| index / slot_count);
        let reserve_counts = (0..200).map(|id: usize| (id.to_string(), 2 * slot_count)).collect();
        Self { slots: Some(Slots { reserve_counts, ..Slots::default() }), ..Self::new(nodes, owners, 1) }
    }

    fn find_node(&self, id: &str) -> Option<&String> {
        self.workers.iter().find(|(worker_id, _)| worker_id == id).map(|(_, node)| node)
    }

    fn list_replica_nodes(&self, partition: &Partition) -> Vec<&String> {
        let assignments = self.placement.assignments.iter();
        assignments
            .filter(|(_, directories)| directories.contains(&partition.directory))
            .map(|(node, _)| node)
            .collect()
    }

    /// Follows the routes, and asserts that every partition that moves has a warm replica on its new node.
    fn apply_routes(&mut self) {
        let mut has_rebalanced = false;
        for route in &self.placement.routes {
            let index: usize = route.directory.parse().unwrap();
            let next_owner = route.workers.iter().find(|id| self.find_node(id).is_some()).unwrap();
            if *next_owner == self.partitions[index].owner {
                continue;
            }
            assert!(self.warm_partitions[self.find_node(next_owner).unwrap()].contains(&route.directory));
            let is_lost = self.find_node(&self.partitions[index].owner).is_none();
            has_rebalanced |= !is_lost;
            self.partitions[index].owner = next_owner.clone();
            match &mut self.slots {
                Some(slots) if is_lost => drop(slots.displaced_partitions.insert(route.directory.clone())),
                Some(slots) => {
                    assert!(slots.displaced_partitions.remove(&route.directory));
                    let position = slots.free_slots.iter().position(|slot| slot.worker == *next_owner);
                    slots.free_slots.remove(position.unwrap());
                }
                None => {}
            }
        }
        self.rebalance_count += usize::from(has_rebalanced);
    }

    fn call_planner<T>(&self, call: impl FnOnce(PlacementInput) -> T) -> T {
        let workers: Vec<_> = (self.workers.iter())
            .map(|(id, node)| Worker { id, node, has_cache: true, can_take_over: true, is_spare: false })
            .collect();
        let names: BTreeSet<_> = workers.iter().map(|worker| worker.node).collect();
        let to_node = |name| ReplicaNode { name, zone: None, suitability: Suitability::Preferred };
        call(PlacementInput {
            operators: &[&self.partitions],
            workers: &workers,
            nodes: &names.into_iter().map(to_node).collect::<Vec<_>>(),
            replica_count: self.replica_count,
            keeps_replicas_together: false,
            assignments: &self.placement.assignments,
            warm_partitions: &self.warm_partitions,
            uncacheable_partitions: &PartitionAssignments::new(),
            slots: self.slots.as_ref(),
            allows_rebalance: true,
        })
    }

    fn run_until_stable(&mut self) {
        for _ in 0..30 {
            let next = self.call_planner(|input| input.plan_placement());
            let previous = &self.placement;
            if (&next.assignments, &next.routes) == (&previous.assignments, &previous.routes)
                && self.warm_partitions == next.assignments
            {
                return;
            }
            let (mut warm_partitions, no_directories) = (PartitionAssignments::new(), BTreeSet::new());
            for (node, directories) in &next.assignments {
                let kept = directories & previous.assignments.get(node).unwrap_or(&no_directories);
                self.download_count += directories.len() - kept.len();
                warm_partitions.insert(node.clone(), kept);
            }
            (self.placement, self.warm_partitions) = (next, warm_partitions);
            self.apply_routes();
        }
        panic!("the placement did not converge within 30 reconciles");
    }

    fn remove_node(&mut self, node: &str) {
        self.workers.retain(|(_, worker_node)| worker_node != node);
        self.placement.assignments.remove(node);
        self.warm_partitions.remove(node);
        self.apply_routes();
    }

    /// The worker gets one regular slot for each displaced partition that has none, up to `slot_count`.
    fn add_worker(&mut self, id: usize, node: usize, slot_count: usize) {
        self.workers.push((id.to_string(), format!("n{node}")));
        if let Some(slots) = &mut self.slots {
            let count = slot_count.min(slots.displaced_partitions.len() - slots.free_slots.len());
            slots
                .free_slots
                .extend(vec![FreeSlot { worker: id.to_string(), directory_prefix: String::new() }; count]);
        }
    }

    fn compute_imbalance(&self) -> usize {
        let count_partitions = || {
            (self.workers.iter())
                .map(|(id, _)| self.partitions.iter().filter(|partition| partition.owner == *id).count())
        };
        count_partitions().max().unwrap() - count_partitions().min().unwrap()
    }

    fn has_exact_replicas(&self) -> bool {
        self.partitions.iter().all(|partition| {
            let nodes = self.list_replica_nodes(partition);
            nodes.len() == self.replica_count && !nodes.contains(&self.find_node(&partition.owner).unwrap())
        })
    }
}

#[test]
fn only_the_new_node_downloads_after_a_node_loss() {
    let mut simulator = JobSimulator::new(&[1, 2], (0..16).map(|index| index % 2), 1);
    simulator.run_until_stable();
    assert_eq!(std::mem::take(&mut simulator.download_count), 16);
    simulator.remove_node("n1");
    simulator.run_until_stable();
    simulator.add_worker(2, 3, 0);
    simulator.run_until_stable();
    // The new node downloads the eight partitions that it will own, and replicas of the other eight.
    assert_eq!((simulator.download_count, simulator.compute_imbalance()), (16, 0));
}

#[test]
fn partitions_of_a_node_with_two_workers_are_divided_among_all_surviving_workers() {
    let mut simulator = JobSimulator::with_slots(&[1, 1, 2, 2, 3, 3], 2);
    simulator.run_until_stable();
    simulator.remove_node("n1");
    assert_eq!((simulator.compute_imbalance(), simulator.workers.len()), (0, 4));
}

#[test]
fn displaced_partition_stays_while_its_target_is_cold_or_a_rebalance_is_not_allowed() {
    let mut simulator = JobSimulator::with_slots(&[1, 2, 3], 1);
    simulator.run_until_stable();
    simulator.remove_node("n1");
    simulator.add_worker(9, 9, 1);
    let get_first_worker = |simulator: &JobSimulator, allows_rebalance| {
        let placement =
            simulator.call_planner(|input| PlacementInput { allows_rebalance, ..input }.plan_placement());
        (placement.routes[0].workers[0] == "9", placement.is_rebalance_ready)
    };
    simulator.placement = simulator.call_planner(|input| input.plan_placement());
    assert_eq!(get_first_worker(&simulator, true), (false, false));
    simulator.warm_partitions = simulator.placement.assignments.clone();
    assert_eq!(
        [false, true].map(|is_allowed| get_first_worker(&simulator, is_allowed)),
        [(false, true), (true, true)]
    );
}

#[test]
fn warm_replica_on_another_node_is_kept_in_preference_to_the_copy_on_the_node_of_the_owner() {
    let mut simulator = JobSimulator::new(&[1, 2, 3], [0].into_iter(), 1);
    let assign = |nodes: &[&str]| nodes.iter().map(|node| (node.to_string(), ["0".into()].into())).collect();
    simulator.placement.assignments = assign(&["n1", "n2", "n3"]);
    simulator.warm_partitions = assign(&["n1", "n2"]);
    let placement = simulator.call_planner(|input| {
        let mut nodes = input.nodes.to_vec();
        nodes[1].suitability = Suitability::LastResort;
        PlacementInput { nodes: &nodes, ..input }.plan_placement()
    });
    assert_eq!(Vec::from_iter(placement.assignments.keys()), ["n2", "n3"]);
}

#[test]
fn replicas_of_one_node_stay_together_for_a_replacement_pod() {
    let simulator = JobSimulator::with_slots(&[1, 1, 2, 3], 2);
    let placement = simulator
        .call_planner(|input| PlacementInput { keeps_replicas_together: true, ..input }.plan_placement());
    let first_node_partitions = ["0", "1", "2", "3"].map(String::from).into();
    assert!(
        placement.assignments.values().any(|directories| directories.is_superset(&first_node_partitions))
    );
}

#[test]
fn node_is_uncovered_if_the_survivors_have_too_few_reserve_slots() {
    let list_uncovered = |nodes: &[usize]| {
        let mut simulator = JobSimulator::with_slots(nodes, 2);
        simulator.run_until_stable();
        simulator.call_planner(|input| Vec::from_iter(input.list_uncovered_nodes(input.assignments)).concat())
    };
    assert_eq!([list_uncovered(&[1, 1, 2]), list_uncovered(&[1, 1, 1, 2])], ["", "n1"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

    #[test]
    fn node_losses_keep_moves_warm_partitions_balanced_and_replica_counts_exact(
        extra_nodes in prop::collection::vec(0..6usize, 0..8),
        owners in prop::collection::vec(any::<Index>(), 1..40),
        replica_count in 1..3usize,
        losses in prop::collection::vec(any::<Index>(), 0..4),
    ) {
        let nodes = [&[0, 1, 2], &extra_nodes[..]].concat();
        let owners = owners.iter().map(|owner| owner.index(nodes.len()));
        let mut simulator = JobSimulator::new(&nodes, owners, replica_count);
        simulator.run_until_stable();
        for (loss, new_id) in losses.iter().zip(100..) {
            simulator.remove_node(&loss.get(&simulator.workers).1.clone());
            simulator.run_until_stable();
            simulator.add_worker(new_id, new_id, 0);
            simulator.run_until_stable();
        }
        prop_assert!(simulator.compute_imbalance() <= 1 && simulator.has_exact_replicas());
    }

    #[test]
    fn each_lost_node_is_taken_over_and_rebalanced_in_one_restart(
        extra_nodes in prop::collection::vec(0..6usize, 0..8),
        slot_count in 1..5usize,
        losses in prop::collection::vec(any::<Index>(), 1..4),
    ) {
        let mut simulator = JobSimulator::with_slots(&[&[0, 1, 2], &extra_nodes[..]].concat(), slot_count);
        simulator.run_until_stable();
        for (loss, new_node) in losses.iter().zip(10..) {
            let worker_count = simulator.workers.len();
            simulator.remove_node(&loss.get(&simulator.workers).1.clone());
            simulator.run_until_stable();
            for offset in simulator.workers.len()..worker_count {
                simulator.add_worker(10 * new_node + offset + new_node, new_node, slot_count);
            }
            simulator.run_until_stable();
            prop_assert!(simulator.compute_imbalance() == 0 && simulator.has_exact_replicas());
        }
        prop_assert_eq!(simulator.rebalance_count, losses.len());
    }
}
