//! Tests how a job's workers are spread over nodes.
#![cfg(test)]

use std::{fs, sync::Arc};

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, from_value, json};
use statestore::{
    api::{StateStoreProfile, names::*, yaml},
    mutation::{Constraints, Platform, mutate_pod, templates},
};

const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
/// The names of each engine's example profile and worker.
const EXAMPLES: [(&str, &str); 2] = [("profile", "taskmanager-pod"), ("spark-profile", "executor-pod")];

fn read_example(name: &str, patch: Value) -> Value {
    let text = fs::read_to_string(format!("examples/{name}.yaml")).unwrap();
    let mut example = yaml::parse_documents(&text).unwrap().remove(0);
    json_patch::merge(&mut example, &patch);
    example
}

fn build_profile(example: &str, recovery: Value) -> StateStoreProfile {
    from_value(read_example(example, json!({"spec": {"recovery": recovery}}))).unwrap()
}

fn build_worker(example: &str, index: usize) -> Value {
    read_example(example, json!({"metadata": {"name": format!("orders-worker-{index}")}}))
}

fn admit_pod(profile: &StateStoreProfile, pod: &Value, has_karpenter: bool, cached_pods: &[Value]) -> Value {
    let profile_pods = cached_pods.iter().map(|pod| Arc::new(from_value(pod.clone()).unwrap())).collect();
    let constraints =
        Constraints { has_karpenter: Some(has_karpenter), profile_pods, ..Constraints::default() };
    mutate_pod(profile, pod, None, &Platform::default(), &constraints).unwrap().pod
}

fn get_anti_affinity_selector(pod: &Value) -> &Value {
    &pod["spec"]["affinity"]["podAntiAffinity"][PREFERRED][0]["podAffinityTerm"]["labelSelector"]
}

fn list_affinity_weights(pod: &Value) -> Vec<u64> {
    let terms = pod["spec"]["affinity"]["podAffinity"][PREFERRED].as_array().unwrap();
    terms.iter().map(|term| term["weight"].as_u64().unwrap()).collect()
}

/// Evaluates the anti-affinity of `pod` against `other`.
fn is_repelled(pod: &Value, other: &Value) -> bool {
    let (selector, labels) = (get_anti_affinity_selector(pod), &other["metadata"]["labels"]);
    let mut not_in_rules = selector["matchExpressions"].as_array().into_iter().flatten();
    selector["matchLabels"]
        .as_object()
        .is_some_and(|expected| expected.iter().all(|(key, value)| labels[key] == *value))
        && not_in_rules.all(|rule| rule["values"][0] != labels[rule["key"].as_str().unwrap()])
}

/// Returns the pod count of each node. Like Karpenter, adds a node only if every existing one repels the pod.
fn provision_nodes(pods: &[Value]) -> Vec<usize> {
    let mut nodes: Vec<Vec<&Value>> = Vec::new();
    for pod in pods {
        match nodes.iter_mut().find(|node| node.iter().all(|other| !is_repelled(pod, other))) {
            Some(node) => node.push(pod),
            None => nodes.push(vec![pod]),
        }
    }
    nodes.iter().map(Vec::len).collect()
}

fn admit_burst(profile: &StateStoreProfile, example: &str, count: usize, has_karpenter: bool) -> Vec<Value> {
    (1..=count).map(|index| admit_pod(profile, &build_worker(example, index), has_karpenter, &[])).collect()
}

#[test]
fn workers_avoid_all_others_without_karpenter_or_with_spare_workers() {
    for (profile, example) in EXAMPLES {
        let pods = admit_burst(&build_profile(profile, json!({})), example, 4, false);
        assert_eq!(provision_nodes(&pods), [1; 4]);
        assert_eq!(list_affinity_weights(&pods[0]), [100, 1]);
    }
    let profile = build_profile("profile", json!({"spareWorkers": 1}));
    assert_eq!(provision_nodes(&admit_burst(&profile, "taskmanager-pod", 4, true)), [1; 4]);
}

#[test]
fn job_without_replicas_is_not_spread() {
    let pod = read_example("taskmanager-pod", json!({}));
    let config = [("config.yaml".to_owned(), "taskmanager.memory.process.size: 2g".to_owned())].into();
    for replica_count in [1, 0] {
        let profile = build_profile("profile", json!({"standbyNodes": replica_count}));
        let mutated =
            mutate_pod(&profile, &pod, Some(&config), &Platform::default(), &Constraints::default());
        assert_eq!(get_anti_affinity_selector(&mutated.unwrap().pod).is_object(), replica_count > 0);
    }
}

#[test]
fn replacement_joins_the_group_of_the_lost_worker() {
    let profile = build_profile("profile", json!({}));
    let mut pods = admit_burst(&profile, "taskmanager-pod", 2, true);
    let state = json!({"running": {"startedAt": "2027-01-01T00:00:00Z"}});
    pods[0]["status"] = json!({"containerStatuses": [{"state": state}]});
    pods[1]["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z".into();
    let replacement = admit_pod(&profile, &build_worker("taskmanager-pod", 3), true, &pods);
    assert!(is_repelled(&replacement, &pods[0]));
    assert_eq!(list_affinity_weights(&replacement), [100]);
    assert_eq!(admit_pod(&profile, &replacement, true, &pods[..1]), replacement);
}

#[test]
fn workers_without_an_index_join_the_smallest_group() {
    let profile = build_profile("profile", json!({}));
    let pod = read_example("taskmanager-pod", json!({"metadata": {"name": null, "generateName": "orders-"}}));
    let mut pods = Vec::new();
    for _ in 0..4 {
        pods.push(admit_pod(&profile, &pod, true, &pods));
    }
    assert_eq!(provision_nodes(&pods), [2, 2]);
}

#[test]
fn user_defined_rule_on_the_node_level_replaces_the_default() {
    let admit_with = |spec: Value| {
        let pod = read_example("taskmanager-pod", json!({"spec": spec}));
        get_anti_affinity_selector(&admit_pod(&build_profile("profile", json!({})), &pod, false, &[]))
            .is_object()
    };
    for (key, is_default_added) in [(HOSTNAME_LABEL, false), ("topology.kubernetes.io/zone", true)] {
        let constraint = json!({"topologyKey": key, "maxSkew": 3, "whenUnsatisfiable": "ScheduleAnyway"});
        assert_eq!(admit_with(json!({"topologySpreadConstraints": [constraint]})), is_default_added);
        let term = json!({"weight": 5, "podAffinityTerm": {"topologyKey": key}});
        assert_eq!(admit_with(json!({"affinity": {"podAffinity": {PREFERRED: [term]}}})), is_default_added);
    }
}

#[test]
fn template_has_a_soft_spread_constraint_and_no_anti_affinity() {
    for (profile, _) in EXAMPLES {
        let files =
            templates::render_template_files(&build_profile(profile, json!({})), &Platform::default());
        let pod = yaml::parse_documents(&files.unwrap()["worker-pod-template.yaml"]).unwrap().remove(0);
        assert_eq!(pod["spec"]["topologySpreadConstraints"][0]["whenUnsatisfiable"], "ScheduleAnyway");
        assert!(get_anti_affinity_selector(&pod).is_null());
    }
}

#[test]
fn replacement_of_a_job_without_takeover_prefers_the_node_of_its_replica() {
    for (is_available, expected) in [(false, [100, 50]), (true, [100, 1])] {
        let job = json!({"name": "orders", "workers": 2, "workersWithJemalloc": 2, "landingNodes": ["n2"], "takeover": {"available": is_available}});
        let profile = from_value(read_example("profile", json!({"status": {"jobs": [job]}}))).unwrap();
        let pod = admit_pod(&profile, &build_worker("taskmanager-pod", 3), false, &[]);
        assert_eq!(list_affinity_weights(&pod), expected);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(17), cases: 32, ..ProptestConfig::default() })]

    #[test]
    fn karpenter_provisions_one_more_node_than_replicas_and_fills_them_evenly(
        (profile, example) in prop::sample::select(EXAMPLES.to_vec()),
        worker_count in 1..24usize,
        replica_count in 1..4usize,
    ) {
        let profile = build_profile(profile, json!({"standbyNodes": replica_count}));
        let pod_counts = provision_nodes(&admit_burst(&profile, example, worker_count, true));
        prop_assert_eq!(pod_counts.len(), worker_count.min(replica_count + 1));
        prop_assert!(pod_counts.iter().all(|count| *count <= worker_count.div_ceil(replica_count + 1)));
    }
}
