//! Matches a JobManager's TaskManagers with their pods. No I/O.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Deserialize;

use super::partitions::WorkerPods;
use crate::protocol::flink_job_manager::JobManagerReport;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskManager {
    /// The pod's name in native mode. Otherwise it is `ADDRESS:PORT-RANDOM`, or an id that the job defines.
    id: String,
    /// The RPC address, such as `pekko.tcp://flink@10.0.0.1:6122/user/rpc/taskmanager_0`.
    #[serde(default)]
    path: String,
    slots_number: u32,
    free_slots: u32,
}

impl TaskManager {
    /// Returns an IP address, or the pod's name with an optional domain.
    fn parse_host(&self) -> Option<&str> {
        let authority = self.path.split_once('@')?.1.split('/').next()?;
        Some(authority.rsplit_once(':')?.0.trim_matches(['[', ']']))
    }
}

/// Omits a TaskManager whose id cannot be part of a route.
pub fn match_pods<'a>(managers: &'a [TaskManager], workers: &'a [Arc<Pod>]) -> WorkerPods<'a> {
    // If several pods have the same key, the oldest is inserted last and wins.
    let index_pods = |get_key: fn(&Pod) -> Option<&str>| -> HashMap<&'a str, &'a Pod> {
        workers.iter().rev().filter_map(|pod| Some((get_key(pod)?, &**pod))).collect()
    };
    let pods_by_name = index_pods(|pod| pod.metadata.name.as_deref());
    let pods_by_address = index_pods(|pod| pod.status.as_ref()?.pod_ip.as_deref());
    let find_pod = |manager: &'a TaskManager| {
        let pod = pods_by_name.get(manager.id.as_str()).or_else(|| {
            let host = manager.parse_host()?;
            pods_by_address.get(host).or(pods_by_name.get(host.split('.').next()?))
        })?;
        Some((manager.id.as_str(), *pod))
    };
    let is_routable = |manager: &&TaskManager| !manager.id.contains([',', ' ', '\n', '\r']);
    managers.iter().filter(is_routable).filter_map(find_pod).collect()
}

/// Returns the names of the `workers` without an allocated slot, including those that have not registered yet.
/// Returns `None` if `report` has a partition on a worker that is no longer live, whose loss Flink has yet to handle.
pub fn find_idle_workers(
    managers: &[TaskManager],
    report: Option<&JobManagerReport>,
    workers: &[Arc<Pod>],
) -> Option<BTreeSet<String>> {
    let pods = match_pods(managers, workers);
    let jobs = report.into_iter().flat_map(|report| &report.jobs);
    // The ResourceManager does not count reserve slots.
    let owners = jobs.flat_map(|job| &job.partitions).map(|slot| pods.get(slot.worker.as_str()));
    let owners: Vec<_> = if pods.is_empty() { Vec::new() } else { owners.collect::<Option<_>>()? };
    let busy_managers = managers.iter().filter(|manager| manager.free_slots < manager.slots_number);
    let busy_pods = busy_managers.filter_map(|manager| pods.get(manager.id.as_str())).chain(owners);
    let busy_names: BTreeSet<_> = busy_pods.map(|pod| pod.name_any()).collect();
    let names = workers.iter().map(|pod| pod.name_any());
    // If no TaskManager matches a pod, nothing is known about any of them.
    Some(names.filter(|name| !busy_names.is_empty() && !busy_names.contains(name)).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_pods() -> [Arc<Pod>; 5] {
        let pod = |(name, ip)| json!({"metadata": {"name": name}, "status": {"podIP": ip}});
        let pods =
            [("a", "10.0.0.1"), ("b", "10.0.0.2"), ("c", "10.0.0.22"), ("d", "fd00::4"), ("starting", "-")];
        pods.map(|worker| Arc::new(serde_json::from_value(pod(worker)).unwrap()))
    }

    fn build_manager((id, host, free_slots): (&str, &str, u32)) -> TaskManager {
        let path = format!("pekko.tcp://flink@{host}:6122/user/rpc/taskmanager_0");
        TaskManager { id: id.into(), path, slots_number: 2, free_slots }
    }

    #[test]
    fn worker_is_idle_unless_a_busy_task_manager_has_its_name_or_address() {
        let managers =
            [("a", "other", 1), ("b", "b.svc", 2), ("custom", "10.0.0.22", 0), ("v6", "[fd00::4]", 0)];
        let idle_workers = find_idle_workers(&managers.map(build_manager), None, &build_pods());
        assert_eq!(idle_workers, Some(["b".into(), "starting".into()].into()));
        let unknown = [build_manager(("custom", "proxy", 0))];
        assert_eq!(find_idle_workers(&unknown, None, &build_pods()), Some(BTreeSet::new()));
    }

    #[test]
    fn reserve_slot_makes_a_worker_busy_and_a_lost_owner_makes_the_result_unknown() {
        let managers = [("a", "", 2), ("lost", "10.0.0.9", 0)].map(build_manager);
        let find_with_owner = |worker: &str| {
            let slot = json!({"allocation": "1", "worker": worker, "isReserve": true, "subtasks": [0]});
            let report = serde_json::from_value(json!({"jobs": [{"partitions": [slot]}]})).unwrap();
            find_idle_workers(&managers, Some(&report), &build_pods()[..2])
        };
        assert_eq!((find_with_owner("a"), find_with_owner("lost")), (Some(["b".into()].into()), None));
    }
}
