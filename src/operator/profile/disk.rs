//! Enforces `volume.size`: as a resource request in scheduling, and by replacing a worker when a disk is nearly full.
//! No I/O.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use crate::{
    api::{
        ByteSize, ConditionType, ProfileReason, StateStoreProfile,
        condition::ConditionUpdate,
        names::{DISK_DENIAL_ANNOTATION, DISK_RESOURCE, EPHEMERAL_STORAGE},
    },
    kubernetes::pod::PodExt,
    operator::profile::observation::ProfileObservation,
    protocol::DiskReport,
};

const KARPENTER_LABEL: &str = "karpenter.sh/nodepool";

fn get_allocatable(node: &Node, resource: &str) -> Option<ByteSize> {
    node.status.as_ref()?.allocatable.as_ref()?.get(resource)?.0.parse().ok()
}

fn compute_reservable_size(disk: &DiskReport) -> ByteSize {
    ByteSize::mebibytes((disk.capacity_bytes - disk.compute_headroom_bytes()) >> 20)
}

/// Returns the nodes whose `DISK_RESOURCE` is missing or outdated, with the size to advertise.
pub fn list_disks_to_advertise(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
) -> Vec<(String, ByteSize)> {
    let get_outdated_disk = |node: &Arc<Node>| {
        let size = compute_reservable_size(&observed.reports.get(&node.name_any())?.disk);
        (get_allocatable(node, DISK_RESOURCE) != Some(size)).then(|| (node.name_any(), size))
    };
    observed
        .nodes
        .iter()
        .filter(|_| profile.spec.volume.size.is_some())
        .filter_map(get_outdated_disk)
        .collect()
}

/// The resource as which new workers request `volume.size`, `None` without a size, or the reason for no request.
type DiskRequest = Result<Option<&'static str>, &'static str>;

/// Selects only a resource that some node can provide, because an unschedulable worker would keep the job down.
pub fn select_disk_resource(profile: &StateStoreProfile, observed: &ProfileObservation) -> DiskRequest {
    let Some(size) = profile.spec.volume.size else { return Ok(None) };
    if observed.uses_empty_dir {
        return Ok(Some(EPHEMERAL_STORAGE));
    }
    let get_local_disk = |node: &'_ Arc<Node>| {
        let disk = &observed.reports.get(&node.name_any())?.disk;
        (disk.is_dedicated && !observed.is_terminating(&node.name_any())).then(|| (node.clone(), disk))
    };
    let local_disks: Vec<_> = observed.nodes.iter().filter_map(get_local_disk).collect();
    let resource = if local_disks.iter().all(|(_, disk)| disk.is_shared_with_kubelet) {
        EPHEMERAL_STORAGE
    } else if observed.nodes.iter().any(|node| node.labels().contains_key(KARPENTER_LABEL)) {
        return Err("Karpenter adds nodes only for the kubelet's own disk; set instanceStorePolicy: RAID0");
    } else {
        DISK_RESOURCE
    };
    let fits = |(node, disk): &(Arc<Node>, &DiskReport)| match resource {
        DISK_RESOURCE => size <= compute_reservable_size(disk),
        _ => Some(size) <= get_allocatable(node, resource),
    };
    if local_disks.iter().any(fits) {
        Ok(Some(resource))
    } else {
        Err("no node has a local disk of that size")
    }
}

pub fn get_disk_usage(observed: &ProfileObservation, pod: &Pod) -> Option<ByteSize> {
    observed.reports.get(pod.node_name()?)?.disk_used_bytes.get(&pod.uid()?).copied().map(ByteSize)
}

/// Returns whether `worker` may run a partition in a reserve slot. While the slots of `job` are unknown, that is any
/// worker of a job that last had a reserve slot in use.
fn may_use_reserve_slot(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
    job: &str,
    worker: &Pod,
) -> bool {
    let partitions = observed.get_view(job).and_then(|view| view.partitions.as_ref());
    let slots = partitions.and_then(|partitions| partitions.slots.as_ref());
    let is_reported = partitions.zip(slots).is_some_and(|(partitions, slots)| {
        let worker_id = partitions.worker_ids.get(&worker.name_any());
        partitions.operators.iter().flatten().any(|partition| {
            Some(&partition.owner) == worker_id && slots.displaced_partitions.contains(&partition.directory)
        })
    });
    let are_slots_unknown = slots.is_none_or(|slots| !slots.restarting_jobs.is_empty());
    let takeover = profile.find_job(job).and_then(|job| job.takeover.as_ref());
    is_reported || are_slots_unknown && takeover.is_some_and(|takeover| takeover.reserve_slots_in_use > 0)
}

fn list_workers_over_size<'a>(
    profile: &'a StateStoreProfile,
    observed: &'a ProfileObservation,
) -> impl Iterator<Item = &'a Arc<Pod>> {
    let size = profile.spec.volume.size;
    observed.jobs.iter().flat_map(move |(job, pods)| {
        pods.iter_live_workers()
            .filter(move |pod| size.is_some() && get_disk_usage(observed, pod) > size)
            // A worker that has taken over partitions holds more than its own state until the rebalance.
            .filter(move |pod| !may_use_reserve_slot(profile, observed, job, pod))
    })
}

/// Returns the worker that exceeds `volume.size` the most on each shared disk that is still nearly full after its
/// caches have shrunk.
pub fn list_workers_to_replace(profile: &StateStoreProfile, observed: &ProfileObservation) -> Vec<Arc<Pod>> {
    let is_on_full_shared_disk = |pod: &&Arc<Pod>| {
        pod.node_name().and_then(|node| observed.reports.get(node)).is_some_and(|report| {
            report.disk.free_bytes < report.disk.compute_headroom_bytes() / 3 * 2
                && report.disk_used_bytes.values().filter(|bytes| **bytes > 0).count() > 1
        })
    };
    // A terminating worker that exceeds `volume.size` is about to free disk space.
    let has_pending_release = |pod: &Pod| {
        observed.pods.iter().any(|other| {
            !other.is_live()
                && other.node_name() == pod.node_name()
                && get_disk_usage(observed, other) > profile.spec.volume.size
        })
    };
    let mut workers: Vec<_> = list_workers_over_size(profile, observed)
        .filter(is_on_full_shared_disk)
        .filter(|pod| !has_pending_release(pod))
        .collect();
    workers.sort_by_key(|pod| (pod.node_name(), std::cmp::Reverse(get_disk_usage(observed, pod))));
    workers.dedup_by_key(|pod| pod.node_name().map(str::to_owned));
    workers.into_iter().cloned().collect()
}

pub fn build_condition(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
    request: DiskRequest,
) -> ConditionUpdate {
    match (list_workers_over_size(profile, observed).next(), request) {
        (Some(pod), _) => ConditionUpdate::new_false(
            ConditionType::DiskFits,
            ProfileReason::Outgrown,
            format!("{} uses more than volume.size; raise it", pod.name_any()),
        ),
        (None, Err(cause)) => ConditionUpdate::new_false(
            ConditionType::DiskFits,
            ProfileReason::NotReserved,
            format!("workers do not request volume.size: {cause}"),
        ),
        (None, Ok(Some(_))) if let Some((pod, cause)) = observed.find_denial(DISK_DENIAL_ANNOTATION) => {
            ConditionUpdate::new_false(
                ConditionType::DiskFits,
                ProfileReason::NotReserved,
                format!("{pod} does not request volume.size: {cause}"),
            )
        }
        (None, Ok(None)) => ConditionUpdate::new_true(
            ConditionType::DiskFits,
            ProfileReason::NoSize,
            "the profile has no volume.size",
        ),
        (None, Ok(Some(resource))) => ConditionUpdate::new_true(
            ConditionType::DiskFits,
            ProfileReason::Reserved,
            format!("new workers request volume.size as {resource}"),
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        engine::{JobView, Partition, Partitions, Slots},
        fixtures::*,
        protocol::NodeReport,
    };

    fn build_profile_with_size(size: &str) -> StateStoreProfile {
        build_profile(json!({"spec": {"volume": {"size": size}}}))
    }

    /// Returns one node with a disk of 100Gi, and a worker for each value in `used_gibibytes`.
    fn build_observation(
        node: Value,
        is_shared_with_kubelet: bool,
        free_gibibytes: u64,
        used_gibibytes: &[u64],
    ) -> ProfileObservation {
        let disk = DiskReport {
            is_dedicated: true,
            is_shared_with_kubelet,
            capacity_bytes: 100 << 30,
            free_bytes: free_gibibytes << 30,
            ..DiskReport::default()
        };
        let disk_used_bytes = used_gibibytes.iter().map(|size| (format!("w{size}"), size << 30)).collect();
        let pods: Vec<_> =
            used_gibibytes.iter().map(|size| build_worker(&format!("w{size}"), "n1")).collect();
        ProfileObservation {
            nodes: vec![build_node_with("n1", node)],
            reports: [("n1".into(), Arc::new(NodeReport { disk, disk_used_bytes, ..NodeReport::default() }))]
                .into(),
            jobs: [("web".into(), build_job_pods(pods.clone()))].into(),
            pods,
            ..ProfileObservation::default()
        }
    }

    #[test]
    fn size_is_requested_only_as_a_resource_that_a_node_provides() {
        let build_karpenter_node = || json!({"metadata": {"labels": {KARPENTER_LABEL: "a"}}, "status": {"allocatable": {EPHEMERAL_STORAGE: "90Gi"}}});
        assert_eq!(
            select_disk_resource(
                &build_profile_with_size("85Gi"),
                &build_observation(json!({}), false, 99, &[])
            ),
            Ok(Some(DISK_RESOURCE))
        );
        assert_eq!(
            select_disk_resource(
                &build_profile_with_size("85Gi"),
                &build_observation(build_karpenter_node(), true, 99, &[])
            ),
            Ok(Some(EPHEMERAL_STORAGE))
        );
        assert!(
            select_disk_resource(
                &build_profile_with_size("85Gi"),
                &build_observation(build_karpenter_node(), false, 99, &[])
            )
            .is_err()
        );
        assert!(
            select_disk_resource(
                &build_profile_with_size("86Gi"),
                &build_observation(json!({}), false, 99, &[])
            )
            .is_err()
        );
        assert!(
            select_disk_resource(&build_profile_with_size("1Gi"), &ProfileObservation::default()).is_err()
        );
    }

    #[test]
    fn worker_is_replaced_only_if_it_exceeds_its_size_on_a_full_shared_disk() {
        let list_replaced = |free_gibibytes, used_gibibytes: &[u64]| -> Vec<_> {
            list_workers_to_replace(
                &build_profile_with_size("20Gi"),
                &build_observation(json!({}), false, free_gibibytes, used_gibibytes),
            )
            .iter()
            .map(|pod| pod.name_any())
            .collect()
        };
        assert_eq!(list_replaced(9, &[25, 60, 6]), ["w60"]);
        assert_eq!(
            [list_replaced(11, &[83, 6]), list_replaced(1, &[99, 0]), list_replaced(1, &[20, 19])],
            [[""; 0]; 3]
        );
    }

    #[test]
    fn only_a_worker_that_may_use_a_reserve_slot_is_exempt_from_its_size() {
        let takeover = json!({"available": true, "reserveSlotsInUse": 1});
        let job = json!({"name": "web", "workers": 2, "workersWithJemalloc": 2, "takeover": takeover});
        let profile = build_profile(json!({"spec": {"volume": {"size": "20Gi"}}, "status": {"jobs": [job]}}));
        let mut observed = build_observation(json!({}), false, 9, &[60, 30]);
        assert_eq!(list_workers_to_replace(&profile, &observed), [], "the slots are unknown");

        let partitions = Partitions {
            operators: vec![
                ["0", "1"]
                    .map(|index| Partition { directory: index.into(), owner: format!("id{index}") })
                    .into(),
            ],
            worker_ids: [("w60".into(), "id0".into()), ("w30".into(), "id1".into())].into(),
            slots: Some(Slots { displaced_partitions: ["0".into()].into(), ..Slots::default() }),
            ..Partitions::default()
        };
        observed
            .views
            .insert("web".into(), Ok(JobView { partitions: Some(partitions), ..JobView::default() }));
        let names: Vec<_> =
            list_workers_to_replace(&profile, &observed).iter().map(|pod| pod.name_any()).collect();
        assert_eq!(names, ["w30"]);
    }
}
