//! Tests how autoscalers, unresponsive nodes and denied resources constrain a mutated pod.
#![cfg(test)]

use std::fs;

use serde_json::{Value, json};
use statestore::{
    api::{
        MemoryPlan, StateStoreProfile,
        names::{DISK_DENIAL_ANNOTATION, MEMORY_DENIAL_ANNOTATION, NODE_ID_LABEL, compute_short_hash},
        yaml,
    },
    mutation::{Constraints, Platform, mutate_pod},
};

const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

fn read_example(name: &str) -> Value {
    yaml::parse_documents(&fs::read_to_string(format!("examples/{name}.yaml")).unwrap()).unwrap().remove(0)
}

fn build_profile(example: &str, patch: Value) -> StateStoreProfile {
    let mut profile = read_example(example);
    json_patch::merge(&mut profile, &patch);
    serde_json::from_value(profile).unwrap()
}

/// Returns a profile whose status lists `n2` as the job's landing node and `n1` as unusable.
fn build_profile_with_node_status() -> StateStoreProfile {
    let job = json!({"name": "orders", "workers": 1, "workersWithJemalloc": 1, "landingNodes": ["n2"]});
    let node = json!({"name": "n1", "usable": false, "localDisk": true});
    build_profile("profile", json!({"status": {"jobs": [job], "nodes": [node]}}))
}

fn apply_profile(profile: &StateStoreProfile, pod: &Value, constraints: &Constraints) -> Value {
    mutate_pod(profile, pod, None, &Platform::default(), constraints).unwrap().pod
}

fn get_affinity(pod: &Value, has_karpenter: Option<bool>) -> Value {
    let constraints = Constraints { has_karpenter, ..Constraints::default() };
    apply_profile(&build_profile_with_node_status(), pod, &constraints)["spec"]["affinity"].take()
}

fn build_memory_denial() -> Constraints {
    Constraints { memory_denial: Some("no quota".into()), ..Constraints::default() }
}

fn get_resources(pod: &Value) -> &Value {
    &pod["spec"]["containers"][0]["resources"]
}

#[test]
fn worker_has_no_node_preference_that_karpenter_rejects() {
    let pod = read_example("taskmanager-pod");
    let rule = json!({"key": NODE_ID_LABEL, "operator": "NotIn", "values": [compute_short_hash("n1")]});
    for has_karpenter in [Some(true), None] {
        let expected = json!([{"weight": 100, "preference": {"matchExpressions": [rule]}}]);
        assert_eq!(get_affinity(&pod, has_karpenter)["nodeAffinity"][PREFERRED], expected);
    }
    let term = &get_affinity(&pod, Some(false))["nodeAffinity"][PREFERRED][0];
    assert_eq!(term["preference"]["matchFields"][0]["values"], json!(["n1"]));
}

#[test]
fn karpenter_still_provisions_for_a_user_defined_preference() {
    let mut pod = read_example("taskmanager-pod");
    let rule = json!({"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["spot"]});
    let user_term = json!({"weight": 50, "preference": {"matchExpressions": [rule]}});
    pod["spec"]["affinity"]["nodeAffinity"][PREFERRED] = json!([user_term]);
    let terms = &get_affinity(&pod, Some(true))["nodeAffinity"][PREFERRED];
    assert_eq!((&terms[0], &terms[1]["weight"]), (&user_term, &json!(50)));
}

#[test]
fn coordinator_names_the_eks_label_only_without_karpenter() {
    let mut pod = read_example("taskmanager-pod");
    pod["spec"]["containers"][0]["args"] = json!(["jobmanager"]);
    let affinities =
        [Some(true), None, Some(false)].map(|has_karpenter| get_affinity(&pod, has_karpenter).to_string());
    assert!(affinities.iter().all(|affinity| affinity.contains("karpenter.sh/capacity-type")));
    assert_eq!(affinities.map(|affinity| affinity.contains("eks.amazonaws.com")), [false, false, true]);
}

#[test]
fn only_followers_on_usable_landing_nodes_attract_a_worker() {
    let term = &get_affinity(&read_example("taskmanager-pod"), Some(false))["podAffinity"][PREFERRED][0];
    let expected = json!([
        {"key": NODE_ID_LABEL, "operator": "NotIn", "values": [compute_short_hash("n1")]},
        {"key": NODE_ID_LABEL, "operator": "In", "values": [compute_short_hash("n2")]},
    ]);
    assert_eq!(term["podAffinityTerm"]["labelSelector"]["matchExpressions"], expected);
}

#[test]
fn denied_taskmanager_keeps_its_size_and_managed_memory_through_a_second_admission() {
    let spec =
        json!({"memory": {"rocksdb": "4Gi"}, "rocksdb": {"writeBufferSize": "512Mi", "blockSize": "8Ki"}});
    let (profile, original) =
        (build_profile("profile", json!({"spec": spec})), read_example("taskmanager-pod"));
    let pod = apply_profile(&profile, &original, &build_memory_denial());
    assert_eq!(get_resources(&pod), get_resources(&original));
    assert_eq!(pod["metadata"]["annotations"][MEMORY_DENIAL_ANNOTATION], "no quota");
    let arguments = pod["spec"]["containers"][0]["args"].to_string();
    assert!(!arguments.contains("fixed-per-tm") && !arguments.contains("writebuffer.size"), "{arguments}");
    assert!(arguments.contains("working-dir") && arguments.contains("blocksize"), "{arguments}");
    assert_eq!(apply_profile(&profile, &pod, &Constraints::default()), pod);

    let granted = apply_profile(&profile, &original, &Constraints::default());
    assert_eq!(apply_profile(&profile, &granted, &build_memory_denial()), granted);
    let [denied_plan, granted_plan] =
        [pod, granted].map(|pod| MemoryPlan::from_pod(&serde_json::from_value(pod).unwrap()).unwrap());
    assert_eq!(granted_plan.total().0 - granted_plan.get_added_size().0, denied_plan.total().0);
}

#[test]
fn denied_executor_bounds_rocksdb_inside_its_overhead() {
    let profile = build_profile("spark-profile", json!({"spec": {"memory": {"rocksdb": "4Gi"}}}));
    let original = read_example("executor-pod");
    let pod = apply_profile(&profile, &original, &build_memory_denial());
    assert_eq!(get_resources(&pod), get_resources(&original));
    let variables = pod["spec"]["containers"][0]["env"].to_string();
    assert!(variables.contains("maxMemoryUsageMB=192"), "{variables}");
}

#[test]
fn job_with_a_memory_shortage_keeps_its_original_worker_size() {
    let job = json!({"name": "orders", "workers": 1, "workersWithJemalloc": 1, "memoryShortageTime": "2027-01-01T00:00:00Z"});
    let (profile, original) =
        (build_profile("profile", json!({"status": {"jobs": [job]}})), read_example("taskmanager-pod"));
    assert_eq!(
        get_resources(&apply_profile(&profile, &original, &Constraints::default())),
        get_resources(&original)
    );
}

#[test]
fn denied_disk_request_is_omitted_and_memory_is_still_added() {
    let patch = json!({"spec": {"volume": {"size": "1Ti"}}, "status": {"diskResource": "ephemeral-storage"}});
    let (profile, original) = (build_profile("profile", patch), read_example("taskmanager-pod"));
    let constraints = Constraints { disk_denial: Some("no quota".into()), ..Constraints::default() };
    let pod = apply_profile(&profile, &original, &constraints);
    assert_eq!(pod["metadata"]["annotations"][DISK_DENIAL_ANNOTATION], "no quota");
    assert!(get_resources(&pod)["requests"]["ephemeral-storage"].is_null());
    assert_ne!(get_resources(&pod), get_resources(&original));
    assert_eq!(apply_profile(&profile, &pod, &Constraints::default()), pod);
}
