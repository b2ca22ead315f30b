//! Derives the partitions of a Flink cluster from the responses of its JobManager. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{partition_name::SubtaskSet, reserve::get_reserve_slot_count};
use crate::{
    api::truncate_message,
    engine::{FreeSlot, Partition, Partitions, RestartingJob, RouteKey, Slots},
    protocol::flink_job_manager::{JobManagerReport, ReportedJob, ReportedSlot},
};

/// With a longer interval, a checkpoint's new files would take too long to download during a rebalance.
const MAX_FREQUENT_INTERVAL_MS: u64 = 60_000;
const NO_HOOK_REASON: &str = "the JobManager's hook does not respond on port 9751; replace a JobManager that \
                              predates the profile, and let the operator reach that port";

/// What the REST API reports about a job that has a checkpoint directory.
#[derive(Default)]
pub struct FollowedJob {
    pub id: String,
    pub directory: String,
    pub is_running: bool,
    pub checkpoint_interval_ms: u64,
    pub state_bytes: u64,
    /// The TaskManager of each subtask index. Read only if the JobManager has no working hook.
    pub subtask_workers: BTreeMap<u32, String>,
}

/// Maps the resource id of each registered TaskManager to its pod, if that is live.
pub type WorkerPods<'a> = BTreeMap<&'a str, &'a Pod>;

/// `report` is `None` if the JobManager has no hook. A job that is restarting has no partitions in the result.
pub fn build_partitions(
    jobs: &[FollowedJob],
    report: Option<&JobManagerReport>,
    pods: &WorkerPods,
) -> Partitions {
    let mut slots = Slots { is_hook_unreachable: report.is_none(), ..Slots::default() };
    let mut partitions = Vec::new();
    for job in jobs {
        slots.state_bytes = slots.state_bytes.saturating_add(job.state_bytes);
        let reported =
            report.into_iter().flat_map(|report| &report.jobs).find(|reported| reported.id == job.id);
        let job_partitions: Vec<_> =
            reported.map_or_else(|| name_subtasks(job), |reported| name_partitions(job, reported));
        let has_live_owner = |partition: &Partition| pods.contains_key(partition.owner.as_str());
        if !job.is_running || job_partitions.is_empty() || !job_partitions.iter().all(has_live_owner) {
            slots.restarting_jobs.push(RestartingJob {
                directory_prefix: format!("{}/", job.directory),
                route_prefix: job.id.clone(),
            });
            continue;
        }
        if let Some(reported) = reported {
            add_slots(job, reported, &job_partitions, &mut slots);
        }
        partitions.extend(job_partitions);
    }
    let count_reserve_slots =
        |(id, pod): (&&str, &&Pod)| Some(((*id).to_owned(), get_reserve_slot_count(pod).ok()?));
    slots.reserve_counts = pods.iter().filter_map(count_reserve_slots).collect();
    slots.takeover_obstacle = find_takeover_obstacle(report, pods);
    Partitions {
        is_stable: !partitions.is_empty(),
        operators: vec![partitions],
        worker_ids: pods.iter().map(|(id, pod)| (pod.name_any(), (*id).to_owned())).collect(),
        routes_version: report.map(|report| report.routes_hash.clone()).unwrap_or_default(),
        slots: Some(slots),
    }
}

fn name_subtasks(job: &FollowedJob) -> Vec<Partition> {
    let to_partition = |(index, worker): (&u32, &String)| Partition {
        directory: SubtaskSet::from_index(*index).format_directory(&job.directory),
        owner: worker.clone(),
    };
    job.subtask_workers.iter().map(to_partition).collect()
}

/// Returns one partition for each entry of `reported.partitions`.
fn name_partitions(job: &FollowedJob, reported: &ReportedJob) -> Vec<Partition> {
    let list_indexes = |slot: &ReportedSlot| -> BTreeSet<u32> {
        slot.subtasks.iter().filter_map(|index| u32::try_from(*index).ok()).collect()
    };
    let mut slot_counts = BTreeMap::<u32, usize>::new();
    reported
        .partitions
        .iter()
        .flat_map(list_indexes)
        .for_each(|index| *slot_counts.entry(index).or_default() += 1);
    let to_partition = |slot: &ReportedSlot| {
        let indexes = list_indexes(slot);
        let subtasks = match indexes.first() {
            Some(index) if indexes.len() == 1 && slot_counts[index] == 1 => SubtaskSet::from_index(*index),
            _ => {
                let mut subtasks = SubtaskSet::default();
                for (vertex, index) in reported.vertices.iter().zip(&slot.subtasks) {
                    let Ok(index) = u32::try_from(*index) else { continue };
                    vertex.operators.iter().for_each(|operator| subtasks.insert(operator, index));
                }
                subtasks
            }
        };
        Partition { directory: subtasks.format_directory(&job.directory), owner: slot.worker.clone() }
    };
    reported.partitions.iter().map(to_partition).collect()
}

fn add_slots(job: &FollowedJob, reported: &ReportedJob, partitions: &[Partition], slots: &mut Slots) {
    for (slot, partition) in reported.partitions.iter().zip(partitions) {
        let first_subtask = reported.vertices.iter().zip(&slot.subtasks).find(|(_, index)| **index >= 0);
        let Some((vertex, index)) = first_subtask else { continue };
        let key = RouteKey {
            partition: format!("{}/{}_{index}", job.id, vertex.id),
            owner: slot.allocation.clone(),
        };
        slots.route_keys.insert(partition.directory.clone(), key);
        if slot.is_reserve {
            slots.displaced_partitions.insert(partition.directory.clone());
            if job.checkpoint_interval_ms > MAX_FREQUENT_INTERVAL_MS {
                slots.infrequent_checkpoint = reported.checkpoint;
            }
        }
    }
    let to_free_slot = |worker: &String| FreeSlot {
        worker: worker.clone(),
        directory_prefix: format!("{}/", job.directory),
    };
    slots.free_slots.extend(reported.free_slots.iter().map(to_free_slot));
}

fn find_takeover_obstacle(report: Option<&JobManagerReport>, pods: &WorkerPods) -> Option<String> {
    // One worker that was denied its memory must not move all of the job's replicas.
    let denials: Vec<_> =
        pods.values().filter_map(|pod| Some((pod.name_any(), get_reserve_slot_count(pod).err()?))).collect();
    if let Some((name, reason)) = denials.first().filter(|_| 2 * denials.len() > pods.len()) {
        return Some(truncate_message(&format!("{name} has no reserve slots: {reason}")));
    }
    let Some(report) = report else { return Some(NO_HOOK_REASON.to_owned()) };
    if let Some(error) = &report.error {
        Some(truncate_message(&format!("the JobManager's hook: {error}")))
    } else if report.jobs.iter().any(|job| job.has_slot_profiles) {
        Some("the job uses fine-grained resource management, which reserve slots do not support".to_owned())
    } else {
        let reason =
            "the job failed twice in reserve slots without a checkpoint, so they are unused for 10 minutes";
        report.jobs.iter().any(|job| job.is_suspended).then(|| reason.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{super::reserve::RESERVE_VARIABLE, *};

    fn build_pod(name: &str, has_reserve: bool) -> Pod {
        let env = Vec::from_iter(has_reserve.then(|| json!({"name": RESERVE_VARIABLE, "value": "2 1 1"})));
        let pod =
            json!({"metadata": {"name": name}, "spec": {"containers": [{"name": "flink", "env": env}]}});
        serde_json::from_value(pod).unwrap()
    }

    fn build_job() -> FollowedJob {
        FollowedJob {
            id: "1f".into(),
            directory: "s3://b/1f".into(),
            is_running: true,
            ..FollowedJob::default()
        }
    }

    /// Each of `slots` is a worker, whether the slot is a reserve slot, and the subtasks of two vertices.
    fn build_report(slots: &[(&str, bool, [i32; 2])]) -> JobManagerReport {
        let to_json = |(worker, is_reserve, subtasks): &(&str, bool, [i32; 2])| json!({"allocation": format!("in-{worker}"), "worker": worker, "isReserve": is_reserve, "subtasks": subtasks});
        let vertices = json!([{"id": "v0", "operators": ["aa"]}, {"id": "v1", "operators": ["bb", "cc"]}]);
        let partitions: Vec<Value> = slots.iter().map(to_json).collect();
        let job = json!({"id": "1f", "vertices": vertices, "partitions": partitions, "freeSlots": ["b"]});
        serde_json::from_value(json!({"jobs": [job]})).unwrap()
    }

    fn derive(job: FollowedJob, report: Option<&JobManagerReport>, reserves: [bool; 2]) -> Partitions {
        let pods = [build_pod("a", reserves[0]), build_pod("b", reserves[1])];
        build_partitions(&[job], report, &["a", "b"].into_iter().zip(&pods).collect())
    }

    fn list_names(partitions: &Partitions) -> Vec<&str> {
        partitions.operators[0]
            .iter()
            .map(|partition| partition.directory.rsplit('/').next().unwrap())
            .collect()
    }

    #[test]
    fn slot_is_named_by_its_index_unless_it_mixes_or_shares_indexes() {
        let report = build_report(&[("a", false, [0, 0]), ("b", true, [-1, 1])]);
        let partitions = derive(build_job(), Some(&report), [true; 2]);
        assert_eq!(list_names(&partitions), ["0", "1"]);
        let slots = partitions.slots.unwrap();
        assert_eq!(slots.displaced_partitions, ["s3://b/1f/slots/1".to_owned()].into());
        let key = &slots.route_keys["s3://b/1f/slots/1"];
        assert_eq!((&*key.partition, &*key.owner, slots.takeover_obstacle), ("1f/v1_1", "in-b", None));

        let report = build_report(&[("a", false, [0, 1]), ("b", false, [-1, 0])]);
        assert_eq!(list_names(&derive(build_job(), Some(&report), [true; 2])), ["0.aa_1.bb.cc", "0.bb.cc"]);
    }

    #[test]
    fn job_with_a_lost_worker_is_restarting() {
        let report = build_report(&[("a", false, [0, 0]), ("lost", false, [-1, 1])]);
        let partitions = derive(build_job(), Some(&report), [true; 2]);
        assert!(!partitions.is_stable && list_names(&partitions).is_empty());
        assert_eq!(partitions.slots.unwrap().restarting_jobs[0].route_prefix, "1f");
    }

    #[test]
    fn job_manager_without_the_hook_has_partitions_but_no_takeover() {
        let job = FollowedJob { subtask_workers: [(0, "b".into()), (1, "a".into())].into(), ..build_job() };
        let partitions = derive(job, None, [true; 2]);
        assert_eq!(list_names(&partitions), ["0", "1"]);
        let slots = partitions.slots.unwrap();
        assert_eq!(
            (slots.takeover_obstacle.as_deref(), slots.is_hook_unreachable),
            (Some(NO_HOOK_REASON), true)
        );
    }

    #[test]
    fn takeover_needs_reserve_slots_on_half_of_the_workers() {
        let report = build_report(&[("a", false, [0, 0])]);
        let find_obstacle = |reserves| derive(build_job(), Some(&report), reserves).slots?.takeover_obstacle;
        assert_eq!(find_obstacle([true, false]), None);
        assert!(find_obstacle([false, false]).unwrap().starts_with("a has no reserve slots"));
    }
}
