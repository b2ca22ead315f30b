//! Prints the coverage, the evenness and the duration of a placement for large Flink jobs, as one JSON object a line.

use std::time::Instant;

use serde_json::{Value, json};
use statestore::{
    engine::{Partition, Slots},
    placement::{PartitionAssignments, PlacementInput, ReplicaNode, Suitability, Worker},
};

const SLOTS_PER_NODE: usize = 8;
const ZONES: [&str; 3] = ["a", "b", "c"];

fn main() {
    for node_count in [50, 500] {
        println!("{}", measure_planner(node_count));
    }
}

/// Each node runs one TaskManager whose slots are all in use. The duration is that of the slower of the first plan
/// and the plan after the loss of a node.
fn measure_planner(node_count: usize) -> Value {
    let names: Vec<_> = (0..node_count).map(|index| format!("ip-10-0-{index}.internal")).collect();
    let build_partition = |index: usize| Partition {
        directory: format!("s3://state/orders/{:032x}/slots/{index}", 1),
        owner: names[index / SLOTS_PER_NODE].clone(),
    };
    let partitions: Vec<_> = (0..node_count * SLOTS_PER_NODE).map(build_partition).collect();
    let workers: Vec<_> = (names.iter())
        .map(|name| Worker { id: name, node: name, has_cache: true, can_take_over: true, is_spare: false })
        .collect();
    let nodes: Vec<_> = (names.iter().zip(ZONES.iter().cycle()))
        .map(|(name, zone)| ReplicaNode { name, zone: Some(zone), suitability: Suitability::Preferred })
        .collect();
    let reserve_counts = names.iter().map(|name| (name.clone(), 2 * SLOTS_PER_NODE)).collect();
    let input = PlacementInput {
        operators: &[&partitions],
        workers: &workers,
        nodes: &nodes,
        replica_count: 1,
        keeps_replicas_together: false,
        assignments: &PartitionAssignments::new(),
        warm_partitions: &PartitionAssignments::new(),
        uncacheable_partitions: &PartitionAssignments::new(),
        slots: Some(&Slots { reserve_counts, ..Slots::default() }),
        allows_rebalance: true,
    };
    let plan_timed = |input: PlacementInput| {
        let start = Instant::now();
        (input.plan_placement().assignments, start.elapsed())
    };
    let (assignments, first_duration) = plan_timed(input);
    let (_, loss_duration) = plan_timed(PlacementInput {
        workers: &workers[1..],
        nodes: &nodes[1..],
        assignments: &assignments,
        warm_partitions: &assignments,
        ..input
    });
    let max_load = assignments.values().map(|directories| directories.len()).max().unwrap_or(0);
    json!({
        "nodes": node_count,
        "coveredPercent": 100 * (node_count - input.list_uncovered_nodes(&assignments).len()) / node_count,
        "maxOverMean": max_load as f64 / SLOTS_PER_NODE as f64,
        "planMilliseconds": first_duration.max(loss_duration).as_secs_f64() * 1e3,
    })
}
