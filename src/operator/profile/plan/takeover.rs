//! Decides whether a job's surviving workers take over, and when its displaced partitions may move back.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    sync::Arc,
};

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::job_input::JobInput;
use crate::{
    api::{JobStatus, TakeoverStatus},
    engine::{FreeSlot, Partitions, Slots},
    kubernetes::pod::PodExt,
    placement::PartitionAssignments,
};

/// If a job's checkpoints are infrequent, its partitions move only while the newest has this age in seconds. The
/// followers have then reported on that checkpoint, and the next one has few new files.
const REBALANCE_CHECKPOINT_AGE: RangeInclusive<u64> = 10..=70;
/// For this long after a pod of a job has started, its routes may have to change at short notice.
const SETTLING_PERIOD: SignedDuration = SignedDuration::from_mins(1);

/// Returns whether `partitions` is stable and each owner is live. The pods are listed after the coordinator responds,
/// so a stable report can name a worker that has just been lost.
pub fn are_partitions_running(job: &JobInput, partitions: &Partitions) -> bool {
    let live_ids: BTreeSet<_> =
        job.pods.iter_live_workers().filter_map(|pod| job.get_worker_id(pod)).collect();
    partitions.is_stable
        && partitions.operators.iter().flatten().all(|partition| live_ids.contains(&partition.owner))
}

/// Returns `None` while the job's partitions are unknown.
pub fn build_takeover_status(job: &JobInput, status: &JobStatus) -> Option<TakeoverStatus> {
    let partitions = job.get_partitions()?;
    let Some(slots) = &partitions.slots else {
        return Some(TakeoverStatus { available: true, ..TakeoverStatus::default() });
    };
    let missing_replica_causes = [
        (status.state_on_heap, "the job's state is on the heap"),
        (status.full_checkpoints, "the job's checkpoints are not incremental"),
        (job.observed.uses_empty_dir, "there is no node agent"),
    ];
    let nodes: BTreeSet<_> = job.pods.iter_live_workers().filter_map(|pod| pod.node_name()).collect();
    let reason = if let Some((_, cause)) = missing_replica_causes.iter().find(|(applies, _)| *applies) {
        Some(format!("{cause}, so the job has no replicas"))
    } else if !job.profile.spec.recovery.is_takeover_enabled() {
        Some("recovery.takeover is false, or recovery.standbyNodes is 0".to_owned())
    } else if slots.takeover_obstacle.is_some() {
        slots.takeover_obstacle.clone()
    } else if !are_partitions_running(job, partitions) {
        return None;
    } else {
        let is_on_one_node = nodes.len() < 2 && slots.displaced_partitions.is_empty();
        is_on_one_node.then(|| "all of the job's workers are on one node".to_owned())
    };
    let reserve_slots_in_use = slots.displaced_partitions.len() as i32;
    Some(TakeoverStatus { available: reason.is_none(), reason, reserve_slots_in_use })
}

/// Returns `slots` without the free slots on terminating nodes, and with those that the starting workers will have,
/// so that their nodes fetch the displaced partitions meanwhile. A starting worker's id is its pod's name.
pub fn predict_free_slots(job: &JobInput, partitions: &Partitions, slots: &Slots) -> Slots {
    let mut slots = slots.clone();
    if slots.displaced_partitions.is_empty() {
        return slots;
    }
    let mut slot_counts = BTreeMap::<_, usize>::new();
    for partition in partitions.operators.iter().flatten() {
        *slot_counts.entry(&partition.owner).or_default() +=
            usize::from(!slots.displaced_partitions.contains(&partition.directory));
    }
    let slots_per_worker = slot_counts.into_values().fold(1, usize::max);
    let mut missing_count = slots.displaced_partitions.len().saturating_sub(slots.free_slots.len());
    for pod in job.pods.iter_live_workers() {
        let Some(node) = pod.node_name() else { continue };
        if job.observed.is_terminating(node) {
            slots.free_slots.retain(|slot| Some(&slot.worker) != job.get_worker_id(pod));
        } else if job.is_starting(pod) {
            let count = slots_per_worker.min(missing_count);
            missing_count -= count;
            slots
                .free_slots
                .extend(vec![FreeSlot { worker: pod.name_any(), directory_prefix: String::new() }; count]);
        }
    }
    slots
}

/// A rebalance waits for the starting workers, so that it takes only one restart.
pub fn allows_rebalance(job: &JobInput, slots: &Slots, assignments: &PartitionAssignments) -> bool {
    let is_target_ready = |(node, directories): (&String, &BTreeSet<String>)| {
        let follower = job.observed.get_follower_status(job.profile, job.name, node, Some(directories));
        directories.is_disjoint(&slots.displaced_partitions)
            || follower.is_none_or(|follower| follower.is_ready() || follower.error.is_some())
    };
    let has_recent_checkpoint = slots.infrequent_checkpoint.is_none_or(|checkpoint| {
        REBALANCE_CHECKPOINT_AGE.contains(&checkpoint.age_seconds) && assignments.iter().all(is_target_ready)
    });
    has_recent_checkpoint && !job.pods.iter_live_workers().any(|pod| job.is_starting(pod))
}

/// Returns the id of the newest checkpoint, if a rebalance needs a newer one.
pub fn find_outdated_checkpoint(slots: &Slots) -> Option<i64> {
    let checkpoint = slots.infrequent_checkpoint?;
    (checkpoint.age_seconds > *REBALANCE_CHECKPOINT_AGE.end()).then_some(checkpoint.id)
}

/// Returns whether a new coordinator is about to schedule the job, or a new worker is about to be ready for a rebalance.
pub fn is_changing(job: &JobInput, status: &JobStatus) -> bool {
    let is_new =
        |pod: &Arc<Pod>| pod.started_at().is_some_and(|time| job.now.duration_since(time) < SETTLING_PERIOD);
    let Some(takeover) = &status.takeover else { return false };
    job.get_partitions().is_none() && job.pods.coordinators.iter().any(is_new)
        || takeover.reserve_slots_in_use > 0 && job.pods.workers.iter().any(is_new)
}
