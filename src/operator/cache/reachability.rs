//! Decides which nodes are unreachable from rounds of TCP probes of their agents. No I/O.
//!
//! Kubernetes marks a dead node NotReady after about 50 s, and schedules pods onto it until then.

use std::{collections::HashMap, time::Duration};

pub const MIN_PROBE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBES_PER_SECOND: u32 = 100;
const SILENT_FAILURE_COUNT: u32 = 3;
/// Moving a standby costs a download of the whole state, which a short network stall does not justify.
const PROLONGED_FAILURE_COUNT: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreachability {
    /// New workers avoid the node.
    Recent,
    /// Standbys also leave the node.
    Prolonged,
}

#[derive(Debug, Default)]
pub struct Reachability {
    /// Consecutive failed probes, by node name.
    failure_counts: HashMap<String, u32>,
    probed_count: usize,
    /// The unreachable nodes of the last round, if they were the majority.
    partitioned_nodes: Vec<String>,
}

impl Reachability {
    /// Records one round. Each result is a node name and whether that node's kernel responded.
    pub fn record_probe_results(&mut self, results: Vec<(String, bool)>) {
        self.probed_count = results.len();
        let unreachable: Vec<_> =
            results.into_iter().filter(|(_, is_reachable)| !is_reachable).map(|(node, _)| node).collect();
        let previous_counts = std::mem::take(&mut self.failure_counts);
        // When most nodes fail, the likelier cause is the operator's own network.
        if 2 * unreachable.len() > self.probed_count {
            self.partitioned_nodes = unreachable;
            return;
        }
        self.partitioned_nodes.clear();
        for node in unreachable {
            let count = previous_counts.get(&node).map_or(1, |count| count.saturating_add(1));
            self.failure_counts.insert(node, count);
        }
    }

    pub fn list_unreachable_nodes(&self) -> HashMap<String, Unreachability> {
        let classify = |(node, count): (&String, &u32)| match *count {
            PROLONGED_FAILURE_COUNT.. => Some((node.clone(), Unreachability::Prolonged)),
            SILENT_FAILURE_COUNT.. => Some((node.clone(), Unreachability::Recent)),
            _ => None,
        };
        self.failure_counts.iter().filter_map(classify).collect()
    }

    /// Returns the nodes whose state is unknown because the operator cannot reach most nodes.
    pub fn partitioned_nodes(&self) -> &[String] {
        &self.partitioned_nodes
    }

    /// Returns the time between rounds, which grows with the cluster unless a failure awaits confirmation.
    pub fn get_probe_interval(&self) -> Duration {
        if self.failure_counts.values().any(|count| *count < PROLONGED_FAILURE_COUNT) {
            return MIN_PROBE_INTERVAL;
        }
        (Duration::from_secs(self.probed_count as u64) / PROBES_PER_SECOND)
            .clamp(MIN_PROBE_INTERVAL, MAX_PROBE_INTERVAL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record_rounds(reachability: &mut Reachability, round_count: u32, unreachable: &[&str]) {
        for _ in 0..round_count {
            let results = ["n0", "n1", "n2", "n3"].map(|node| (node.into(), !unreachable.contains(&node)));
            reachability.record_probe_results(results.into());
        }
    }

    #[test]
    fn node_is_silent_after_three_consecutive_failures_until_it_responds() {
        let mut reachability = Reachability::default();
        for (round_count, unreachable, expected) in [
            (2, &["n1"][..], None),
            (1, &[], None),
            (2, &["n1"], None),
            (1, &["n1"], Some(Unreachability::Recent)),
            (7, &["n1", "n2"], Some(Unreachability::Prolonged)),
            (1, &[], None),
        ] {
            record_rounds(&mut reachability, round_count, unreachable);
            assert_eq!(reachability.list_unreachable_nodes().get("n1").copied(), expected);
        }
    }

    #[test]
    fn partitioned_operator_reports_no_silent_node_during_or_after_the_partition() {
        let mut reachability = Reachability::default();
        record_rounds(&mut reachability, 100, &["n1", "n2", "n3"]);
        assert!(reachability.list_unreachable_nodes().is_empty());
        assert_eq!(reachability.partitioned_nodes(), ["n1", "n2", "n3"]);
        // The partition ends in the middle of a round.
        record_rounds(&mut reachability, 1, &["n1"]);
        assert!(reachability.list_unreachable_nodes().is_empty());
    }

    #[test]
    fn large_cluster_is_probed_less_often_until_a_probe_fails() {
        let get_interval = |failure_count| {
            let mut reachability = Reachability::default();
            reachability.record_probe_results(
                (0..1000).map(|index| (format!("n{index}"), index >= failure_count)).collect(),
            );
            reachability.get_probe_interval()
        };
        assert_eq!([get_interval(0), get_interval(1)], [MAX_PROBE_INTERVAL, MIN_PROBE_INTERVAL]);
    }
}
