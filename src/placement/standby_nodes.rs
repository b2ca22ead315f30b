//! Selects the nodes that hold replicas for a replacement pod or a spare worker.

use std::cmp::Reverse;

/// A healthy node on which a worker of the job could run and mount its volume.
#[derive(Clone, Debug, Default)]
pub struct Candidate<'a> {
    pub name: &'a str,
    /// The number of the job's workers that run tasks on this node.
    pub worker_count: usize,
    pub has_spare: bool,
    /// If the job's node with the most workers is lost, the number of those workers for which this node has
    /// neither free capacity nor a spare worker.
    pub capacity_deficit: usize,
    /// Whether the node has an advisory signal.
    pub is_at_risk: bool,
    pub has_local_disk: bool,
    pub free_bytes: u64,
    /// The number of partitions that the node already caches.
    pub replica_count: usize,
}

/// Returns the best `count` of `candidates` for a job that has `active_worker_count` workers, spares excluded.
pub fn select_standby_nodes(
    mut candidates: Vec<Candidate<'_>>,
    active_worker_count: usize,
    count: usize,
) -> Vec<&str> {
    // A replica on the node that runs all workers would be lost with them. A replica on a node that runs only
    // some of the workers still covers the others.
    candidates.retain(|node| node.worker_count == 0 || node.worker_count < active_worker_count);
    // Moving a standby costs a download of its replicas, so only the three keys before `replica_count` cause a move.
    candidates.sort_by_key(|node| {
        (
            node.worker_count > 0,
            node.is_at_risk,
            !node.has_local_disk,
            Reverse(node.replica_count),
            !node.has_spare,
            node.capacity_deficit,
            node.worker_count,
            Reverse(node.free_bytes),
            node.name,
        )
    });
    candidates.into_iter().take(count).map(|node| node.name).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

    fn build_candidate(name: &str, worker_count: usize) -> Candidate<'_> {
        Candidate { name, worker_count, has_local_disk: true, free_bytes: 100, ..Candidate::default() }
    }

    #[test]
    fn standby_moves_from_a_worker_node_to_an_empty_node() {
        let colocated_standby = Candidate { replica_count: 1, ..build_candidate("a", 1) };
        assert_eq!(
            select_standby_nodes(vec![colocated_standby.clone(), build_candidate("b", 1)], 2, 1),
            ["a"]
        );
        assert_eq!(
            select_standby_nodes(
                vec![colocated_standby, build_candidate("b", 1), build_candidate("c", 0)],
                2,
                1
            ),
            ["c"]
        );
    }

    #[test]
    fn node_that_runs_all_workers_is_not_selected() {
        assert_eq!(select_standby_nodes(vec![build_candidate("a", 2)], 2, 1), [""; 0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn selection_is_stable_when_free_space_changes(
            nodes in prop::collection::vec((0..3usize, any::<bool>(), any::<u64>(), any::<u64>()), 0..=6),
            count in 0..4usize,
        ) {
            let worker_count = nodes.iter().map(|node| node.0).sum();
            let build_candidates = |previous_selection: Option<&[&str]>| {
                let to_candidate = |(&(worker_count, has_local_disk, first_free_bytes, second_free_bytes), name)| Candidate {
                    name, worker_count, has_local_disk,
                    free_bytes: if previous_selection.is_some() { second_free_bytes } else { first_free_bytes },
                    replica_count: previous_selection.is_some_and(|selected| selected.contains(&name)).into(),
                    ..Candidate::default()
                };
                nodes.iter().zip(NAMES).map(to_candidate).collect()
            };
            let mut first = select_standby_nodes(build_candidates(None), worker_count, count);
            let mut second = select_standby_nodes(build_candidates(Some(&first)), worker_count, count);
            first.sort_unstable();
            second.sort_unstable();
            prop_assert!(first.len() <= count);
            prop_assert_eq!(first, second);
        }
    }
}
