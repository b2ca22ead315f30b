//! Decides whether a signal or a stopped worker opens a recovery. No I/O.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt};

use crate::{
    api::{
        Incident, LostWorker, Reason, RestorePhase, RestoreReason, RestoreSpec, Signal, StateRestore,
        StateStoreProfile,
        names::{JOB_LABEL, build_child_name},
    },
    engine::job_pods::JobPods,
    kubernetes::{pod::PodExt, signals},
    protocol::JobReport,
};

/// The schema's limit for `LostWorker::subtasks`.
const MAX_SUBTASKS: usize = 256;

/// Returns the StateRestore to create for `worker`, if it needs one. If the cause is `node_signal`, the incident
/// also includes the job's other workers on that node.
pub fn build_recovery(
    profile: &StateStoreProfile,
    job: &str,
    pods: &JobPods,
    worker: &Arc<Pod>,
    node_signal: Option<&Signal>,
    restores: &[Arc<StateRestore>],
) -> Option<StateRestore> {
    let is_spare =
        |pod: &Pod| profile.find_job(job).is_some_and(|job| job.spare_workers.contains(&pod.name_any()));
    // A spare worker, or a worker that never started, has no state to lose.
    let needs_recovery = |pod: &Pod| {
        pod.started_at().is_some()
            && !is_spare(pod)
            && list_recoveries(pod, restores).all(|restore| has_survived(pod, restore))
    };
    // Without a coordinator the job is being deleted, and nothing will replace the worker.
    if !needs_recovery(worker) || pods.find_coordinator().is_none() {
        return None;
    }
    let node = worker.node_name()?;
    let node_signal = node_signal
        .filter(|signal| !restores.iter().any(|restore| covers_signal(restore, job, node, signal)));
    let cause = node_signal.map(|signal| signal.cause).or(signals::find_worker_loss_cause(worker))?;
    let other_workers = pods.iter_live_workers().filter(|pod| {
        node_signal.is_some()
            && pod.node_name() == Some(node)
            && pod.uid() != worker.uid()
            && needs_recovery(pod)
    });
    let build_lost_worker = |pod: &Arc<Pod>| LostWorker {
        name: pod.name_any(),
        uid: pod.uid().unwrap_or_default(),
        subtasks: Vec::new(),
    };
    let workers = [worker].into_iter().chain(other_workers).map(build_lost_worker).collect();

    let identity = format!("{:?} {}", worker.uid(), list_recoveries(worker, restores).count());
    let incident = Incident { node: node.to_owned(), cause, workers };
    let spec = RestoreSpec { profile: profile.name_any(), job: job.to_owned(), snapshot: None, incident };
    let mut restore = StateRestore::new(&build_child_name(job, "restore", &identity), spec);
    restore.metadata.namespace = profile.namespace();
    restore.metadata.owner_references = profile.owner_ref(&()).map(|owner| vec![owner]);
    restore.labels_mut().insert(JOB_LABEL.to_owned(), job.to_owned());
    Some(restore)
}

/// Copies the subtasks of each lost worker from `report` into the incident of `restore`.
pub fn record_subtasks(restore: &mut StateRestore, report: &JobReport) {
    for worker in &mut restore.spec.incident.workers {
        let subtasks = report.subtasks.get(&worker.uid).into_iter().flatten();
        worker.subtasks =
            subtasks.filter_map(|index| i32::try_from(*index).ok()).take(MAX_SUBTASKS).collect();
    }
}

/// Returns the `restores` whose incident includes `worker`.
fn list_recoveries<'a>(
    worker: &Pod,
    restores: &'a [Arc<StateRestore>],
) -> impl Iterator<Item = &'a Arc<StateRestore>> {
    let uid = worker.uid().unwrap_or_default();
    restores.iter().filter(move |restore| restore.has_lost_worker(&uid))
}

/// Returns whether `restore` ended without the loss of `worker`, which can therefore be part of a new incident.
fn has_survived(worker: &Pod, restore: &StateRestore) -> bool {
    restore.phase() == RestorePhase::Cancelled
        || restore.phase() == RestorePhase::Completed && worker.is_live()
}

/// A signal opens one recovery for each job, and opens no second one after that recovery has expired.
fn covers_signal(restore: &StateRestore, job: &str, node: &str, signal: &Signal) -> bool {
    let mut conditions = restore.status.iter().flat_map(|status| &status.conditions);
    let has_expired = conditions.any(|condition| RestoreReason::SignalExpired.matches(condition));
    restore.spec.job == job
        && restore.spec.incident.node == node
        && (restore.phase() == RestorePhase::Noticed
            || has_expired && restore.signal().is_some_and(|recorded| recorded.id == signal.id))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        api::{Cause, ConditionType, RestoreStatus, Severity, condition::ConditionUpdate},
        fixtures::*,
    };

    fn build_first_worker_recovery(
        pods: &JobPods,
        severity: Option<Severity>,
        restores: &[Arc<StateRestore>],
    ) -> Option<StateRestore> {
        let spare = json!({"name": "web", "workers": 1, "workersWithJemalloc": 1, "spareWorkers": ["spare"]});
        let signal = severity.map(|severity| build_signal(severity, 0));
        build_recovery(
            &build_profile(json!({"status": {"jobs": [spare]}})),
            "web",
            pods,
            &pods.workers[0],
            signal.as_ref(),
            restores,
        )
    }

    fn list_lost_workers(restore: &StateRestore) -> Vec<&str> {
        restore.spec.incident.workers.iter().map(|worker| worker.name.as_str()).collect()
    }

    #[test]
    fn node_signal_opens_one_recovery_for_all_of_the_jobs_workers_on_the_node() {
        let pods = build_job_pods(vec![
            build_worker("a", "n1"),
            build_worker("b", "n1"),
            build_worker("spare", "n1"),
            build_worker("c", "n2"),
        ]);
        let restore = build_first_worker_recovery(&pods, Some(Severity::Advisory), &[]).unwrap();
        assert_eq!(list_lost_workers(&restore), ["a", "b"]);
        assert!(build_first_worker_recovery(&pods, Some(Severity::Gone), &[Arc::new(restore)]).is_none());
    }

    #[test]
    fn eviction_opens_a_recovery_for_only_the_evicted_worker() {
        let evicted = json!({"status": {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}});
        let restore = build_first_worker_recovery(
            &build_job_pods(vec![build_worker_with("a", "n1", evicted), build_worker("b", "n1")]),
            None,
            &[],
        )
        .unwrap();
        assert_eq!((list_lost_workers(&restore), restore.spec.incident.cause), (vec!["a"], Cause::Evicted));
    }

    #[test]
    fn second_signal_after_a_withdrawn_one_opens_a_new_recovery() {
        let pods = build_job_pods(vec![build_worker("a", "n1")]);
        let mut first = build_first_worker_recovery(&pods, Some(Severity::Advisory), &[]).unwrap();
        first.status = Some(RestoreStatus { phase: RestorePhase::Cancelled, ..RestoreStatus::default() });
        let second =
            build_first_worker_recovery(&pods, Some(Severity::Advisory), &[Arc::new(first.clone())]).unwrap();
        assert_ne!(second.metadata.name, first.metadata.name);
    }

    #[test]
    fn expired_signal_opens_no_second_recovery_but_a_more_severe_signal_or_the_loss_does() {
        let pods = build_job_pods(vec![build_worker("a", "n1")]);
        let mut first = build_first_worker_recovery(&pods, Some(Severity::Advisory), &[]).unwrap();
        first.status = Some(RestoreStatus {
            phase: RestorePhase::Cancelled,
            signal: Some(build_signal(Severity::Advisory, 0)),
            conditions: vec![
                ConditionUpdate::new_false(ConditionType::Restored, RestoreReason::SignalExpired, "")
                    .into_condition(&[], None, build_timestamp(0)),
            ],
            ..RestoreStatus::default()
        });
        let expired = [Arc::new(first)];
        assert!(build_first_worker_recovery(&pods, Some(Severity::Advisory), &expired).is_none());
        assert!(build_first_worker_recovery(&pods, Some(Severity::Imminent), &expired).is_some());
        let stopped =
            build_job_pods(vec![build_worker_with("a", "n1", json!({"status": {"phase": "Failed"}}))]);
        assert!(build_first_worker_recovery(&stopped, Some(Severity::Advisory), &expired).is_some());
    }

    #[test]
    fn no_recovery_is_opened_for_a_healthy_worker_an_unstarted_worker_or_a_deleted_job() {
        assert!(
            build_first_worker_recovery(&build_job_pods(vec![build_worker("a", "n1")]), None, &[]).is_none()
        );
        let unstarted = build_worker_with("a", "n1", json!({"status": {"containerStatuses": null}}));
        assert!(
            build_first_worker_recovery(&build_job_pods(vec![unstarted]), Some(Severity::Gone), &[])
                .is_none()
        );
        let deleted = JobPods { coordinators: Vec::new(), ..build_job_pods(vec![build_worker("a", "n1")]) };
        assert!(build_first_worker_recovery(&deleted, Some(Severity::Gone), &[]).is_none());
    }
}
