//! Selects the nodes that may hold a job's replicas.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::job_input::JobInput;
use crate::{
    api::JobStatus,
    engine::Slots,
    jobs::follower_job,
    kubernetes::{pod::PodExt, resources::ResourceVector},
    mutation::has_agent_volume,
    placement::{
        PartitionAssignments, ReplicaNode, Suitability,
        standby_nodes::{Candidate, select_standby_nodes},
    },
    protocol::DiskReport,
};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// A standby node is released only if the remaining ones would then be less than this full.
const RELEASE_THRESHOLD_PERCENT: u64 = 70;

pub struct NodeSelector<'a, 'b> {
    job: &'b JobInput<'a>,
    status: &'b JobStatus,
    assignments: &'b PartitionAssignments,
    /// The healthy nodes on which a worker of the job could run and mount its volume.
    eligible_nodes: Vec<(&'a str, &'a DiskReport)>,
    /// The eligible nodes of the workers that mount the cache.
    pub worker_nodes: BTreeSet<&'a str>,
}

pub struct NodeSelection<'a> {
    pub nodes: Vec<ReplicaNode<'a>>,
    /// Whether the nodes have room for a new worker, and must attract it.
    pub has_standby_nodes: bool,
}

impl<'a, 'b> NodeSelector<'a, 'b> {
    pub fn new(job: &'b JobInput<'a>, status: &'b JobStatus, assignments: &'b PartitionAssignments) -> Self {
        let eligible_nodes: Vec<_> = job.list_eligible_nodes().collect();
        let names: BTreeSet<_> = eligible_nodes.iter().map(|(name, _)| *name).collect();
        let workers = job.pods.iter_live_workers().filter(|pod| has_agent_volume(pod));
        let worker_nodes =
            workers.filter_map(|pod| pod.node_name()).filter(|node| names.contains(node)).collect();
        Self { job, status, assignments, eligible_nodes, worker_nodes }
    }

    /// With takeover, the replicas are on the job's own nodes. Otherwise they are on as few standby nodes as can hold
    /// them, because a replacement pod may be scheduled before it is known which worker it replaces.
    pub fn select_nodes(&self, slots: Option<&Slots>, replica_count: usize) -> NodeSelection<'a> {
        let standby_count =
            slots.map_or(0, |slots| self.count_standby_nodes(slots.state_bytes, replica_count));
        let spare_count = self.job.profile.spec.recovery.spare_workers.unwrap_or(0) as usize;
        let has_takeover = self.status.has_takeover();
        // A spare worker is the fastest way to recover, if the spares' nodes can hold all of the state.
        let standby_nodes = match !has_takeover || spare_count * replica_count >= standby_count.max(1) {
            true => {
                select_standby_nodes(self.list_candidates(), self.count_active_workers(), 2 * standby_count)
            }
            false => Vec::new(),
        };
        let has_standby_nodes = !has_takeover || !standby_nodes.is_empty();
        let (preferred, last_resort): (BTreeSet<_>, BTreeSet<_>) = if has_standby_nodes {
            // The partitions that run on a standby node need their replicas on another.
            let (best, others) = standby_nodes.split_at(standby_count.min(standby_nodes.len()));
            let survivor_nodes = self.worker_nodes.iter().filter(|_| has_takeover);
            (best.iter().copied().collect(), others.iter().chain(survivor_nodes).copied().collect())
        } else {
            let own_nodes = self.list_takeover_nodes(slots);
            let missing_count = (replica_count + 1).saturating_sub(own_nodes.len().max(1));
            (own_nodes, self.select_empty_nodes(missing_count).into_iter().collect())
        };
        let used_nodes: BTreeSet<_> =
            self.job.pods.iter_live_workers().filter_map(|pod| pod.node_name()).collect();
        let to_replica_node = |node: &'a Arc<Node>| {
            let name = node.metadata.name.as_deref()?;
            let suitability = match (preferred.contains(name), last_resort.contains(name)) {
                (true, _) => Suitability::Preferred,
                (_, true) => Suitability::LastResort,
                _ => used_nodes.contains(name).then_some(Suitability::Unsuitable)?,
            };
            Some(ReplicaNode { name, zone: node.labels().get(ZONE_LABEL).map(String::as_str), suitability })
        };
        let mut nodes: Vec<_> = self.job.observed.nodes.iter().filter_map(to_replica_node).collect();
        nodes.sort_by_key(|node| node.name);
        NodeSelection { nodes, has_standby_nodes }
    }

    /// Returns the best `count` candidates that run no active worker of the job.
    pub fn select_empty_nodes(&self, count: usize) -> Vec<&'a str> {
        if count == 0 {
            return Vec::new();
        }
        let mut candidates = self.list_candidates();
        candidates.retain(|candidate| candidate.worker_count == 0);
        select_standby_nodes(candidates, self.count_active_workers(), count)
    }

    fn list_takeover_nodes(&self, slots: Option<&Slots>) -> BTreeSet<&'a str> {
        let Some(slots) = slots else { return self.worker_nodes.clone() };
        let can_take_over = |pod: &&Arc<Pod>| {
            self.job.get_worker_id(pod).is_none_or(|id| slots.reserve_counts.contains_key(id))
        };
        let nodes = self.job.pods.iter_live_workers().filter(can_take_over).filter_map(|pod| pod.node_name());
        // A node that has lost its worker keeps its replicas for now, because the replacement often returns to it.
        let awaits_replacement = !slots.displaced_partitions.is_empty()
            && self
                .job
                .pods
                .iter_live_workers()
                .any(|pod| pod.node_name().is_none() && self.job.is_starting(pod));
        let replica_nodes = self.eligible_nodes.iter().map(|(name, _)| *name);
        let replica_nodes = replica_nodes.filter(|name| awaits_replacement && self.count_replicas(name) > 0);
        nodes.filter(|node| self.worker_nodes.contains(node)).chain(replica_nodes).collect()
    }

    /// Returns how many nodes are needed to hold `replica_count` replicas of `state_bytes`.
    fn count_standby_nodes(&self, state_bytes: u64, replica_count: usize) -> usize {
        let get_usable_bytes = |(_, disk): &(&str, &DiskReport)| {
            disk.capacity_bytes / 100 * u64::from(100 - DiskReport::get_headroom_percent(disk.is_dedicated))
        };
        let disk_bytes = self.eligible_nodes.iter().map(get_usable_bytes).max().unwrap_or(0);
        let cache_size = self.job.profile.spec.recovery.cache_size;
        let cache_bytes = cache_size.map_or(disk_bytes, |size| size.0.min(disk_bytes)).max(1);
        let count_nodes =
            |bytes: u64| (bytes.div_ceil(cache_bytes).min(1 << 16) as usize).max(1) * replica_count;
        let max_count = count_nodes((state_bytes / RELEASE_THRESHOLD_PERCENT).saturating_mul(100));
        let current_count = self.assignments.values().filter(|directories| !directories.is_empty()).count();
        current_count.clamp(count_nodes(state_bytes).min(max_count), max_count)
    }

    /// Unknown partitions count as one replica, so that an upgrade keeps the standby node and its cache.
    fn count_replicas(&self, node: &str) -> usize {
        match self.assignments.get(node) {
            Some(directories) => directories.len(),
            None => self.job.list_followers_on(node).any(follower_job::has_unknown_partitions).into(),
        }
    }

    fn is_spare(&self, worker: &Pod) -> bool {
        self.status.spare_workers.contains(&worker.name_any())
    }

    fn count_active_workers(&self) -> usize {
        self.job.pods.iter_live_workers().filter(|pod| !self.is_spare(pod)).count()
    }

    /// Returns the eligible nodes that have a spare worker, or free capacity for one more worker.
    fn list_candidates(&self) -> Vec<Candidate<'a>> {
        let JobInput { observed, pods, .. } = self.job;
        let (mut active_counts, mut spare_counts) = (HashMap::<&str, usize>::new(), HashMap::new());
        for pod in pods.iter_live_workers() {
            let Some(node) = pod.node_name() else { continue };
            let counts = if self.is_spare(pod) { &mut spare_counts } else { &mut active_counts };
            *counts.entry(node).or_default() += 1;
        }
        let worker_size = pods
            .iter_live_workers()
            .last()
            .map(|pod| ResourceVector::from_pod_requests(pod))
            .unwrap_or_default();
        let count_schedulable = |node: &'a Arc<Node>| {
            Some((
                node.metadata.name.as_deref()?,
                observed.node_usage.count_schedulable_pods(node, worker_size),
            ))
        };
        let schedulable_counts: HashMap<_, _> = observed.nodes.iter().filter_map(count_schedulable).collect();
        let max_workers_per_node = active_counts.values().copied().max().unwrap_or(1);
        let to_candidate = |&(name, disk): &(&'a str, &DiskReport)| {
            let [worker_count, spare_count, schedulable_count] =
                [&active_counts, &spare_counts, &schedulable_counts]
                    .map(|counts| counts.get(name).copied().unwrap_or(0));
            (schedulable_count > 0 || spare_count > 0).then(|| Candidate {
                name,
                worker_count,
                has_spare: spare_count > 0,
                capacity_deficit: max_workers_per_node
                    .saturating_sub(schedulable_count)
                    .saturating_sub(spare_count),
                is_at_risk: observed.signals.contains_key(name),
                has_local_disk: disk.is_dedicated,
                free_bytes: disk.free_bytes,
                replica_count: self.count_replicas(name),
            })
        };
        self.eligible_nodes.iter().filter_map(to_candidate).collect()
    }
}
