//! Reclaims added memory when it keeps another worker of the job from starting.
//!
//! Admission sees one pod at a time, so the first workers can take the memory that the last one needs.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::{
        batch::v1::Job,
        core::v1::{Node, Pod},
    },
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;

use crate::{
    api::{JobStatus, MemoryPlan, condition::to_stored_time, names::MEMORY_DENIAL_ANNOTATION},
    engine::job_pods::JobPods,
    kubernetes::{capacity::quota::get_memory_deficit, pod::PodExt, resources::ResourceVector, scheduling},
    operator::profile::observation::{ProfileObservation, get_age},
};

/// How long workers are admitted without the reclaimed memory after a shortage.
const SHORTAGE_TTL: SignedDuration = SignedDuration::from_mins(5);
/// The time that the scheduler and the quota controller get to account for a deleted pod.
const SCHEDULING_TIMEOUT: SignedDuration = SignedDuration::from_secs(15);
/// The time that an autoscaler gets to add a node.
const PROVISIONING_TIMEOUT: SignedDuration = SignedDuration::from_mins(3);
/// The time that a started worker gets to register with its coordinator.
const REGISTRATION_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);

/// The part of the workers' added memory that is reclaimed.
#[derive(Clone, Copy, PartialEq)]
enum ReclaimScope {
    ReserveSlots,
    AllAddedMemory,
}

impl ReclaimScope {
    fn get_bytes(self, pod: &Pod) -> u64 {
        let plan =
            MemoryPlan::from_pod(pod).filter(|_| !pod.annotations().contains_key(MEMORY_DENIAL_ANNOTATION));
        plan.map_or(0, |plan| match self {
            Self::ReserveSlots => plan.get_reserve_size().0,
            Self::AllAddedMemory => plan.get_added_size().0,
        })
    }

    fn get_reduced_size(self, pod: &Pod) -> ResourceVector {
        ResourceVector::from_pod_requests(pod).subtract_memory(self.get_bytes(pod))
    }
}

/// Updates the shortage times in `job`, and returns the enlarged workers to delete. Only the memory of reserve slots
/// is reclaimed if that ends the shortage.
pub fn plan_downsizing(
    observed: &ProfileObservation,
    pods: &JobPods,
    previous: Option<&JobStatus>,
    job: &mut JobStatus,
    now: Timestamp,
) -> Vec<Arc<Pod>> {
    let is_current = |time: &Time| now.duration_since(time.0) < SHORTAGE_TTL;
    job.memory_shortage_time =
        previous.and_then(|status| status.memory_shortage_time.clone()).filter(is_current);
    job.reserve_shortage_time =
        previous.and_then(|status| status.reserve_shortage_time.clone()).filter(is_current);
    let list_workers = |scope| {
        let workers = list_unschedulable_workers(observed, pods, scope, now);
        if workers.is_empty() {
            list_blocking_workers(observed, &job.name, pods, scope, now)
        } else {
            workers
        }
    };
    let workers = list_workers(ReclaimScope::AllAddedMemory);
    if workers.is_empty() {
        return workers;
    }
    let (workers, shortage_time) = match list_workers(ReclaimScope::ReserveSlots) {
        reserve_workers if reserve_workers.is_empty() => (workers, &mut job.memory_shortage_time),
        reserve_workers => (reserve_workers, &mut job.reserve_shortage_time),
    };
    // Admission reads the stored status. Before that has the time, a replacement would be enlarged again.
    if shortage_time.replace(to_stored_time(now)).is_some() { workers } else { Vec::new() }
}

/// Returns the name of a quota that has no memory for `follower`. While the job may be missing a worker,
/// the memory for that worker is not free.
pub fn find_exhausted_quota(
    observed: &ProfileObservation,
    job: &str,
    pods: &JobPods,
    follower: &Job,
) -> Option<String> {
    let follower = Pod { spec: follower.spec.as_ref()?.template.spec.clone(), ..Pod::default() };
    let view = observed.get_view(job);
    let is_complete = view.is_some_and(|view| view.idle_workers.is_some()) && !observed.is_recovering(job);
    let has_replacement = pods.iter_live_workers().any(|pod| pod.started_at().is_none());
    let missing_worker = pods.workers.last().filter(|_| !is_complete && !has_replacement);
    let required: Vec<_> = [&follower].into_iter().chain(missing_worker.map(|pod| &**pod)).collect();
    observed
        .quotas
        .iter()
        .find(|quota| get_memory_deficit(quota, &required) > 0)
        .map(|quota| quota.name_any())
}

/// Returns the enlarged workers that wait for a node, and that fit one without the memory in `scope`. After
/// `PROVISIONING_TIMEOUT`, no size is known to fit, so a worker loses all of its added memory.
fn list_unschedulable_workers(
    observed: &ProfileObservation,
    pods: &JobPods,
    scope: ReclaimScope,
    now: Timestamp,
) -> Vec<Arc<Pod>> {
    let is_too_large = |pod: &&Arc<Pod>| {
        let fits_at_reduced_size = || {
            let has_free_capacity = |node: &Arc<Node>| {
                scheduling::is_schedulable_on(node, pod)
                    && observed.node_usage.count_schedulable_pods(node, scope.get_reduced_size(pod)) > 0
                    && observed
                        .node_usage
                        .count_schedulable_pods(node, ResourceVector::from_pod_requests(pod))
                        == 0
            };
            observed.nodes.iter().any(has_free_capacity)
        };
        let age = get_age(pod.as_ref(), now);
        let has_timed_out = scope == ReclaimScope::AllAddedMemory && age > PROVISIONING_TIMEOUT;
        is_unschedulable(pod)
            && scope.get_bytes(pod) > 0
            && (has_timed_out || age > SCHEDULING_TIMEOUT && fits_at_reduced_size())
    };
    pods.iter_live_workers().filter(is_too_large).cloned().collect()
}

/// Returns the enlarged workers of a job that is missing a worker, if that worker would fit without their memory
/// in `scope`.
fn list_blocking_workers(
    observed: &ProfileObservation,
    job: &str,
    pods: &JobPods,
    scope: ReclaimScope,
    now: Timestamp,
) -> Vec<Arc<Pod>> {
    // A pod that is terminating is about to free memory, and one that is starting may be the missing worker.
    let is_stable = |pod: &Arc<Pod>| {
        let has_registered =
            pod.started_at().is_some_and(|time| now.duration_since(time) > REGISTRATION_TIMEOUT);
        pod.is_live() && (is_unschedulable(pod) || has_registered)
    };
    let view = observed.get_view(job);
    let is_down = view.is_some_and(|view| view.is_missing_workers) && pods.workers.iter().all(is_stable);
    let Some(newest) = pods.workers.last().filter(|_| is_down) else { return Vec::new() };
    let enlarged = pods.workers.iter().filter(|pod| pod.node_name().is_some() && scope.get_bytes(pod) > 0);

    if let Some(pending) = pods.workers.iter().find(|pod| is_unschedulable(pod)) {
        let size = scope.get_reduced_size(pending);
        let list_on_node = |node: &Arc<Node>| {
            let workers: Vec<_> = enlarged
                .clone()
                .filter(|pod| pod.node_name() == node.metadata.name.as_deref())
                .cloned()
                .collect();
            let freed_bytes = workers.iter().map(|pod| scope.get_bytes(pod)).fold(0, u64::saturating_add);
            let would_fit = observed.node_usage.count_schedulable_pods(node, size) == 0
                && observed.node_usage.count_schedulable_pods(node, size.subtract_memory(freed_bytes)) > 0;
            (would_fit && scheduling::is_schedulable_on(node, pending)).then_some(workers)
        };
        let has_timed_out = get_age(pending.as_ref(), now) > PROVISIONING_TIMEOUT;
        let workers = observed.nodes.iter().filter(|_| has_timed_out).find_map(list_on_node);
        // An enlarged `pending` would take the memory that the replacements of `workers` need.
        let enlarged_pending = (scope.get_bytes(pending) > 0).then(|| pending.clone());
        return workers
            .map_or_else(Vec::new, |workers| workers.into_iter().chain(enlarged_pending).collect());
    }
    let deficit = observed.quotas.iter().map(|quota| get_memory_deficit(quota, &[newest])).max().unwrap_or(0);
    let deficit = deficit.saturating_sub(scope.get_bytes(newest));
    let (mut freed_bytes, mut workers) = (0, Vec::new());
    for pod in enlarged.rev() {
        if freed_bytes < deficit {
            freed_bytes = scope.get_bytes(pod).saturating_add(freed_bytes);
            workers.push(pod.clone());
        }
    }
    if freed_bytes < deficit { Vec::new() } else { workers }
}

fn is_unschedulable(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.node_name().is_none()
        && conditions.any(|condition| condition.reason.as_deref() == Some("Unschedulable"))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::{
        api::{HEADROOM_PART, MemoryPart, RESERVE_MANAGED_PART, names::MEMORY_ANNOTATION},
        engine::JobView,
        fixtures::{build_job_pods, build_node_with, build_timestamp, build_worker_with},
        kubernetes::resources::NodeUsage,
    };

    /// Returns a worker whose original size is 4Gi. Without `node`, it is unschedulable.
    fn build_worker(name: &str, node: Option<&str>, added_gibibytes: u64) -> Arc<Pod> {
        build_worker_with_reserve(name, node, added_gibibytes, 0)
    }

    fn build_worker_with_reserve(
        name: &str,
        node: Option<&str>,
        headroom_gibibytes: u64,
        reserve_gibibytes: u64,
    ) -> Arc<Pod> {
        let plan = MemoryPlan(vec![
            MemoryPart::new("heap", 4 << 30),
            MemoryPart::new(RESERVE_MANAGED_PART, reserve_gibibytes << 30),
            MemoryPart::new(HEADROOM_PART, headroom_gibibytes << 30),
        ]);
        let container = json!({"name": "flink", "resources": {"requests": {"memory": plan.total()}}});
        let conditions = node
            .is_none()
            .then(|| json!([{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]));
        let patch = json!({
            "metadata": {"annotations": {MEMORY_ANNOTATION: plan.to_string()}},
            "spec": {"nodeName": node, "containers": [container]},
            "status": {"conditions": conditions},
        });
        build_worker_with(name, "", patch)
    }

    fn build_observation(
        workers: Vec<Arc<Pod>>,
        node_memory: &str,
        free_quota: &str,
        is_running: bool,
    ) -> ProfileObservation {
        let scheduled_pods: Vec<_> =
            workers.iter().map(|pod| Arc::new(from_value(json!(**pod)).unwrap())).collect();
        let quota = json!({"metadata": {"name": "shop"}, "status": {"hard": {"memory": free_quota}}});
        let view = JobView {
            idle_workers: is_running.then(Default::default),
            is_missing_workers: !is_running,
            ..JobView::default()
        };
        ProfileObservation {
            nodes: vec![build_node_with("n1", json!({"status": {"allocatable": {"memory": node_memory}}}))],
            node_usage: Arc::new(NodeUsage::from_pods(&scheduled_pods)),
            quotas: vec![Arc::new(from_value(quota).unwrap())],
            views: [("web".into(), Ok(view))].into(),
            jobs: [("web".into(), build_job_pods(workers))].into(),
            ..ProfileObservation::default()
        }
    }

    /// Returns the names of the workers that the second of two reconciles deletes.
    fn get_deleted_names(observed: &ProfileObservation, second: i64) -> String {
        let [mut first, mut next] =
            [(); 2].map(|()| JobStatus { name: "web".into(), ..JobStatus::default() });
        let pods = &observed.jobs["web"];
        assert!(plan_downsizing(observed, pods, None, &mut first, build_timestamp(second)).is_empty());
        plan_downsizing(observed, pods, Some(&first), &mut next, build_timestamp(second))
            .iter()
            .map(|pod| pod.name_any())
            .collect()
    }

    #[test]
    fn unschedulable_enlarged_worker_is_deleted_early_only_if_its_original_size_fits() {
        let get_deleted = |node_memory, second| {
            get_deleted_names(
                &build_observation(vec![build_worker("a", None, 1)], node_memory, "1Ti", false),
                second,
            )
        };
        assert_eq!([get_deleted("4Gi", 5), get_deleted("4Gi", 20)], ["", "a"]);
        assert_eq!([get_deleted("3Gi", 20), get_deleted("3Gi", 200)], ["", "a"]);
    }

    #[test]
    fn enlarged_workers_of_a_job_that_is_down_return_the_quota_that_another_needs() {
        let get_deleted = |free_quota, is_running, second| {
            let workers = vec![build_worker("a", Some("n1"), 1), build_worker("b", Some("n1"), 1)];
            get_deleted_names(&build_observation(workers, "64Gi", free_quota, is_running), second)
        };
        assert_eq!(get_deleted("2Gi", false, 200), "ba");
        assert_eq!(get_deleted("3Gi", false, 200), "b");
        assert_eq!([get_deleted("2Gi", true, 200), get_deleted("2Gi", false, 60)], ["", ""]);
        assert_eq!([get_deleted("4Gi", false, 200), get_deleted("1Gi", false, 200)], ["", ""]);
    }

    #[test]
    fn enlarged_worker_of_a_job_that_is_down_returns_the_node_memory_that_another_needs() {
        let get_deleted = |node_memory, is_running| {
            let workers = vec![build_worker("a", Some("n1"), 1), build_worker("b", None, 0)];
            get_deleted_names(&build_observation(workers, node_memory, "1Ti", is_running), 200)
        };
        assert_eq!(
            [get_deleted("8Gi", false), get_deleted("8Gi", true), get_deleted("7Gi", false)],
            ["a", "", ""]
        );
        let workers = vec![build_worker("a", Some("n1"), 1), build_worker("b", None, 0)];
        let observed = build_observation(workers, "8Gi", "1Ti", false);
        assert_eq!(get_deleted_names(&observed, 170), "", "an autoscaler may still add a node");
    }

    #[test]
    fn only_the_memory_of_reserve_slots_is_reclaimed_if_that_ends_the_shortage() {
        // Returns the deleted workers, and whether the reserve and the memory shortage times are set.
        let plan_shortage = |nodes: &[Option<&str>], node_memory, free_quota| {
            let workers =
                ["a", "b"].iter().zip(nodes).map(|(name, node)| build_worker_with_reserve(name, *node, 1, 1));
            let observed = build_observation(workers.collect(), node_memory, free_quota, false);
            let mut job = JobStatus { name: "web".into(), ..JobStatus::default() };
            plan_downsizing(&observed, &observed.jobs["web"], None, &mut job, build_timestamp(200));
            (
                get_deleted_names(&observed, 200),
                job.reserve_shortage_time.is_some(),
                job.memory_shortage_time.is_some(),
            )
        };
        assert_eq!(plan_shortage(&[None], "5Gi", "1Ti"), ("a".into(), true, false));
        assert_eq!(plan_shortage(&[None], "4Gi", "1Ti"), ("a".into(), false, true));
        assert_eq!(plan_shortage(&[None], "3Gi", "1Ti"), ("a".into(), false, true));
        assert_eq!(plan_shortage(&[Some("n1"), None], "10Gi", "1Ti"), ("ab".into(), true, false));
        let nodes = &[Some("n1"); 2];
        assert_eq!(plan_shortage(nodes, "64Gi", "4Gi"), (String::new(), false, false));
        assert_eq!(plan_shortage(nodes, "64Gi", "3Gi"), ("ba".into(), true, false));
        assert_eq!(plan_shortage(nodes, "64Gi", "2Gi"), ("b".into(), false, true));
    }

    #[test]
    fn follower_does_not_take_the_quota_of_a_missing_worker() {
        let spec =
            json!({"containers": [{"name": "prefetch", "resources": {"requests": {"memory": "1Gi"}}}]});
        let follower: Job =
            from_value(json!({"metadata": {}, "spec": {"template": {"spec": spec}}})).unwrap();
        let is_blocked = |free_quota, is_running| {
            let observed =
                build_observation(vec![build_worker("a", Some("n1"), 0)], "64Gi", free_quota, is_running);
            find_exhausted_quota(&observed, "web", &observed.jobs["web"], &follower).is_some()
        };
        assert!(is_blocked("512Mi", true) && is_blocked("4Gi", false));
        assert!(!is_blocked("1Gi", true) && !is_blocked("5Gi", false));
    }
}
