use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    api::{
        Severity,
        names::{DISK_RESOURCE, MEMORY_RESOURCE},
    },
    fixtures::{build_node_with, build_signal, build_worker_with},
};

fn build_pod(resource: &str, size: &str, spec: &Value) -> Arc<Pod> {
    let sizes = json!({resource: size});
    let container = json!({"name": "flink", "resources": {"requests": sizes, "limits": sizes}});
    let mut patch = json!({"spec": spec});
    patch["spec"]["nodeName"] = Value::Null;
    patch["spec"]["containers"] = json!([container]);
    build_worker_with("worker", "", patch)
}

fn build_node(name: &str, memory: &str) -> Arc<Node> {
    build_node_with(
        name,
        json!({"status": {"allocatable": {MEMORY_RESOURCE: memory, DISK_RESOURCE: "10Gi"}}}),
    )
}

fn build_capacity(node_memory: &str) -> Capacity {
    Capacity { nodes: vec![build_node("n1", node_memory)], ..Capacity::default() }
}

fn build_usage(owner_kind: &str, memory: &str) -> Arc<NodeUsage> {
    let mut pod = json!(*build_pod(MEMORY_RESOURCE, memory, &json!({})));
    pod["spec"]["nodeName"] = "n1".into();
    pod["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "v1", "kind": owner_kind, "name": "a", "uid": "a"}]);
    Arc::new(NodeUsage::from_pods(&[Arc::new(from_value(pod).unwrap())]))
}

/// Returns the denial of an increase from 4Gi to 5Gi, or an empty string.
fn get_denial(capacity: &Capacity, resource: &str, spec: Value) -> String {
    let [original, mutated] = ["4Gi", "5Gi"].map(|size| build_pod(resource, size, &spec));
    capacity.find_denial(&original, &mutated, resource).unwrap_or_default()
}

#[test]
fn memory_beyond_every_eligible_node_is_denied() {
    assert_eq!(get_denial(&build_capacity("5Gi"), MEMORY_RESOURCE, json!({})), "");
    let mut capacity = Capacity { usage: build_usage("Job", "4Gi"), ..build_capacity("4608Mi") };
    let tainted = json!({"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}, "status": {"allocatable": {MEMORY_RESOURCE: "64Gi"}}});
    capacity.nodes.push(build_node_with("n2", tainted));
    assert_eq!(
        get_denial(&capacity, MEMORY_RESOURCE, json!({})),
        "the memory request would rise to 5Gi, and the largest eligible node has 4.50Gi for it"
    );
    assert_eq!(get_denial(&capacity, MEMORY_RESOURCE, json!({"tolerations": [{"operator": "Exists"}]})), "");
}

#[test]
fn pool_without_nodes_grants_nothing() {
    let denial =
        get_denial(&build_capacity("64Gi"), MEMORY_RESOURCE, json!({"nodeSelector": {"pool": "empty"}}));
    assert!(denial.contains("no eligible node exists"), "{denial}");
}

#[test]
fn full_or_terminating_node_shows_the_size_of_a_new_one_without_its_daemons() {
    let get_node_denial = |owner_kind| {
        let capacity = Capacity { usage: build_usage(owner_kind, "3Gi"), ..build_capacity("6Gi") };
        get_denial(&capacity, MEMORY_RESOURCE, json!({}))
    };
    assert_eq!(get_node_denial("ReplicaSet"), "");
    assert!(get_node_denial("DaemonSet").contains("has 3.00Gi"));

    let cordoned =
        json!({"spec": {"unschedulable": true}, "status": {"allocatable": {MEMORY_RESOURCE: "6Gi"}}});
    let signals = [("n1".into(), build_signal(Severity::Advisory, 0))].into();
    let capacity = Capacity { nodes: vec![build_node_with("n1", cordoned)], signals, ..Capacity::default() };
    assert_eq!(get_denial(&capacity, MEMORY_RESOURCE, json!({})), "");
}

#[test]
fn worker_that_fits_now_only_at_its_original_size_is_not_enlarged() {
    let capacity = Capacity { usage: build_usage("ReplicaSet", "4Gi"), ..build_capacity("8Gi") };
    assert!(get_denial(&capacity, MEMORY_RESOURCE, json!({})).contains("only for the job's own size"));
}

#[test]
fn quota_denies_an_increase_beyond_its_free_size_within_its_scope() {
    let get_quota_denial = |key: &str, used: &str, spec: Value| {
        let quota = json!({"metadata": {"name": "shop"}, "spec": spec, "status": {"hard": {key: "10Gi"}, "used": {key: used}}});
        let capacity =
            Capacity { quotas: vec![Arc::new(from_value(quota).unwrap())], ..build_capacity("64Gi") };
        let resource = if key.ends_with(MEMORY_RESOURCE) { MEMORY_RESOURCE } else { DISK_RESOURCE };
        get_denial(&capacity, resource, json!({"priorityClassName": "high"}))
    };
    for key in ["memory", "requests.memory", "limits.memory", "requests.statestore.dev/disk"] {
        assert_eq!(get_quota_denial(key, "5Gi", json!({})), "");
        let expected = format!("{key} would rise to 5Gi, and ResourceQuota shop has 4Gi free");
        assert_eq!(get_quota_denial(key, "6Gi", json!({})), expected);
    }
    let select_class = |name| json!({"scopeSelector": {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": [name]}]}});
    assert_ne!(get_quota_denial(MEMORY_RESOURCE, "6Gi", select_class("high")), "");
    assert_eq!(get_quota_denial(MEMORY_RESOURCE, "6Gi", select_class("low")), "");
    assert_eq!(get_quota_denial(MEMORY_RESOURCE, "6Gi", json!({"scopes": ["Terminating"]})), "");
}

#[test]
fn limit_range_and_pod_level_resources_deny_an_increase_beyond_their_maximum() {
    let sidecar = json!({"name": "proxy", "restartPolicy": "Always", "resources": {"limits": {MEMORY_RESOURCE: "1Gi"}}});
    let is_denied = |kind: &str, max: &str| {
        let range =
            json!({"metadata": {}, "spec": {"limits": [{"type": kind, "max": {MEMORY_RESOURCE: max}}]}});
        let capacity =
            Capacity { limit_ranges: vec![Arc::new(from_value(range).unwrap())], ..build_capacity("64Gi") };
        get_denial(&capacity, MEMORY_RESOURCE, json!({"initContainers": [sidecar]})).contains("LimitRange")
    };
    assert!(is_denied("Container", "5119Mi") && is_denied("Pod", "5Gi"));
    assert!(!is_denied("Container", "5Gi") && !is_denied("Pod", "6Gi"));
    let denial = get_denial(
        &build_capacity("64Gi"),
        MEMORY_RESOURCE,
        json!({"resources": {"limits": {MEMORY_RESOURCE: "4Gi"}}}),
    );
    assert!(denial.contains("spec.resources allows 4Gi"), "{denial}");
}

#[test]
fn disk_request_needs_an_eligible_node_that_has_the_resource() {
    assert_eq!(get_denial(&build_capacity("1Gi"), DISK_RESOURCE, json!({})), "");
    assert!(
        get_denial(&build_capacity("1Gi"), "ephemeral-storage", json!({})).contains("largest eligible node")
    );
}
