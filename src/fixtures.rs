//! Builders of cluster objects for unit tests. A `patch` is a JSON merge patch over a minimal, healthy object.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    api::{
        Cause, Severity, Signal, StateRestore, StateSnapshot, StateStoreProfile, condition::to_stored_time,
    },
    engine::job_pods::JobPods,
};

fn build_object<T: DeserializeOwned>(mut base: Value, patch: Value) -> T {
    json_patch::merge(&mut base, &patch);
    serde_json::from_value(base).unwrap()
}

/// Returns the time `second` seconds after a fixed origin.
pub fn build_timestamp(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

pub fn build_profile(patch: Value) -> StateStoreProfile {
    let spec = json!({"engine": "Flink", "checkpoints": {"location": "s3://state/orders"}});
    build_object(
        json!({"metadata": {"name": "orders", "namespace": "shop", "uid": "p", "generation": 3}, "spec": spec}),
        patch,
    )
}

pub fn build_node_with(name: &str, patch: Value) -> Arc<Node> {
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    Arc::new(build_object(json!({"metadata": {"name": name}, "status": status}), patch))
}

pub fn build_worker(name: &str, node: &str) -> Arc<Pod> {
    build_worker_with(name, node, json!({}))
}

/// Returns a running worker of the job `web`, whose uid is its name.
pub fn build_worker_with(name: &str, node: &str, patch: Value) -> Arc<Pod> {
    let container = json!({
        "name": "flink", "image": "flink", "imageID": "", "ready": true, "restartCount": 0,
        "state": {"running": {"startedAt": build_timestamp(0)}},
    });
    let pod = json!({
        "metadata": {"name": name, "uid": name, "namespace": "shop", "creationTimestamp": build_timestamp(0), "labels": {"app": "web"}},
        "spec": {"nodeName": node, "containers": [{"name": "flink", "args": ["taskmanager"]}]},
        "status": {"phase": "Running", "containerStatuses": [container]},
    });
    Arc::new(build_object(pod, patch))
}

pub fn build_coordinator() -> Arc<Pod> {
    build_worker_with(
        "manager",
        "n0",
        json!({"spec": {"containers": [{"name": "flink", "args": ["jobmanager"]}]}}),
    )
}

pub fn build_job_pods(workers: Vec<Arc<Pod>>) -> JobPods {
    JobPods { coordinators: vec![build_coordinator()], workers }
}

/// An imminent signal has its deadline 120 s after `second`.
pub fn build_signal(severity: Severity, second: i64) -> Signal {
    Signal {
        name: format!("{severity:?}"),
        id: format!("{severity:?} {second}"),
        cause: Cause::TerminationTaint,
        since: to_stored_time(build_timestamp(second)),
        deadline: (severity == Severity::Imminent).then(|| to_stored_time(build_timestamp(second + 120))),
        severity,
    }
}

pub fn build_restore(name: &str, worker: &str, cause: Cause, second: i64) -> StateRestore {
    let incident = json!({"node": "n1", "cause": cause, "workers": [{"name": worker, "uid": worker}]});
    let metadata = json!({"name": name, "namespace": "shop", "creationTimestamp": build_timestamp(second)});
    build_object(
        json!({"metadata": metadata, "spec": {"profile": "orders", "job": "web", "incident": incident}}),
        json!({}),
    )
}

/// Returns a scheduled snapshot in the phase `Ready`.
pub fn build_snapshot(name: &str, second: i64, patch: Value) -> StateSnapshot {
    let metadata =
        json!({"name": name, "uid": name, "namespace": "shop", "creationTimestamp": build_timestamp(second)});
    let spec =
        json!({"profile": "orders", "job": "web", "keep": false, "scheduledFor": build_timestamp(second)});
    let status = json!({"phase": "Ready", "archive": "s3://backups/shop/web"});
    build_object(json!({"metadata": metadata, "spec": spec, "status": status}), patch)
}
