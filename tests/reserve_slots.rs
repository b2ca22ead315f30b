//! Tests which TaskManagers get reserve slots, and the memory that these add.
#![cfg(test)]

use std::fs;

use k8s_openapi::api::core::v1::Pod;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, from_value, json};
use statestore::{
    api::{MemoryPlan, StateStoreProfile, names::*, yaml},
    engine::{ConfigFiles, flink::reserve::get_reserve_slot_count},
    mutation::{Constraints, Platform, mutate_pod_unconstrained, mutate_within_capacity, templates},
};

const MIB: u64 = 1 << 20;
const PROCESS_SIZE: &str = "taskmanager.memory.process.size: 2g";

fn read_example(name: &str) -> Value {
    yaml::parse_documents(&fs::read_to_string(format!("examples/{name}.yaml")).unwrap()).unwrap().remove(0)
}

fn build_profile(patch: Value) -> StateStoreProfile {
    let mut profile = read_example("profile");
    json_patch::merge(&mut profile, &patch);
    from_value(profile).unwrap()
}

fn build_pod(container_patch: Value) -> Value {
    let mut pod = read_example("taskmanager-pod");
    pod["spec"]["containers"][0]["args"] = json!(["taskmanager"]);
    json_patch::merge(&mut pod["spec"]["containers"][0], &container_patch);
    pod
}

fn build_config(text: &str) -> ConfigFiles {
    [("config.yaml".to_owned(), text.to_owned())].into()
}

fn admit_pod(profile_patch: Value, pod: &Value, config: Option<&str>) -> Value {
    let (profile, config) = (build_profile(profile_patch), config.map(build_config));
    mutate_pod_unconstrained(&profile, pod, config.as_ref(), &Platform::default()).unwrap().pod
}

fn get_slot_count(pod: &Value) -> Result<usize, String> {
    get_reserve_slot_count(&from_value(pod.clone()).unwrap())
}

fn get_plan(pod: &Value) -> MemoryPlan {
    MemoryPlan::from_pod(&from_value(pod.clone()).unwrap()).unwrap()
}

fn get_hook_input(pod: &Value) -> Option<Vec<u64>> {
    let variables = pod["spec"]["containers"][0]["env"].as_array()?;
    let value = variables.iter().find(|entry| entry["name"] == RESERVE_VARIABLE)?["value"].as_str()?;
    Some(value.split(' ').map(|number| number.parse().unwrap()).collect())
}

#[test]
fn default_taskmanager_gets_two_reserve_slots_for_each_slot() {
    for (slot_count, network_mebibytes, managed_mebibytes) in [(1, 153, 51), (2, 79, 125), (3, 105, 99)] {
        let config = format!("{PROCESS_SIZE}\ntaskmanager.numberOfTaskSlots: {slot_count}");
        let pod = admit_pod(json!({}), &build_pod(json!({})), Some(&config));
        let expected = [2 * slot_count, managed_mebibytes * MIB / (2 * slot_count), network_mebibytes * MIB];
        assert_eq!(get_hook_input(&pod).unwrap(), expected);
        assert_eq!(get_slot_count(&pod), Ok(2 * slot_count as usize));
        assert_eq!(pod["spec"]["containers"][0]["resources"]["limits"]["memory"], "2508Mi");
        assert_eq!(get_plan(&pod).get_added_size().0, (204 + 256) * MIB);
    }
}

#[test]
fn slot_count_variable_applies_only_without_a_config_map() {
    let pod = build_pod(json!({"env": [
        {"name": "TASK_MANAGER_NUMBER_OF_TASK_SLOTS", "value": "3"},
        {"name": "FLINK_PROPERTIES", "value": PROCESS_SIZE},
    ]}));
    let counts = [None, Some("a: b")].map(|config| get_slot_count(&admit_pod(json!({}), &pod, config)));
    assert_eq!(counts, [Ok(6), Ok(2)]);
}

#[test]
fn taskmanager_without_reserve_slots_records_the_cause() {
    let assert_cause = |profile_patch, container_patch, config: &str, cause: &str| {
        let pod = admit_pod(profile_patch, &build_pod(container_patch), Some(config));
        let reason = get_slot_count(&pod).unwrap_err();
        assert!(reason.contains(cause), "{reason}");
        assert!(!pod["metadata"]["annotations"][MEMORY_ANNOTATION].to_string().contains("reserve"));
    };
    for (setting, cause) in [
        ("state.backend.type: hashmap", "on the heap"),
        ("state.backend.type: forst", "ForSt"),
        ("scheduler-mode: REACTIVE", "reactive"),
        ("taskmanager.numberOfTaskSlots: 0", "slot count is unknown"),
        ("taskmanager.numberOfTaskSlots: 16", "each of 32 reserve slots"),
    ] {
        assert_cause(json!({}), json!({}), &format!("{PROCESS_SIZE}\n{setting}"), cause);
    }
    assert_cause(json!({}), json!({}), "a: b", "layout is unknown");
    assert_cause(
        json!({}),
        json!({"resources": {"limits": {"memory": "0"}}}),
        PROCESS_SIZE,
        "no memory limit",
    );
    assert_cause(json!({"spec": {"recovery": {"takeover": false}}}), json!({}), PROCESS_SIZE, "takeover");
    let job = json!({"name": "orders", "workers": 1, "workersWithJemalloc": 1, "memoryShortageTime": "2027-01-01T00:00:00Z"});
    assert_cause(json!({"status": {"jobs": [job]}}), json!({}), PROCESS_SIZE, "not available");
}

#[test]
fn pod_from_the_template_gets_reserve_slots_only_from_the_webhook() {
    let files = templates::render_template_files(&build_profile(json!({})), &Platform::default()).unwrap();
    let mut pod = yaml::parse_documents(&files["worker-pod-template.yaml"]).unwrap().remove(0);
    assert!(get_slot_count(&pod).unwrap_err().contains("enable the webhook"));
    pod["metadata"]["name"] = "orders-taskmanager-1-1".into();
    pod["spec"]["containers"][0]["args"] = json!(["taskmanager"]);
    let pod = admit_pod(json!({}), &pod, Some(PROCESS_SIZE));
    assert_eq!(get_slot_count(&pod), Ok(2));
    assert!(pod["metadata"]["annotations"][RESERVE_DENIAL_ANNOTATION].is_null());
}

#[test]
fn reserve_slots_are_dropped_before_the_other_added_memory() {
    for (max_mebibytes, expected_mebibytes) in [(2508, 2508), (2507, 2304), (2303, 2048)] {
        let find_denial = |_: &Pod, mutated: &Pod, resource: &str| {
            let is_too_large = MemoryPlan::from_pod(mutated)?.total().0 > max_mebibytes * MIB;
            (resource == MEMORY_RESOURCE && is_too_large).then(|| "no quota".to_owned())
        };
        let pod = mutate_within_capacity(
            &build_profile(json!({})),
            &build_pod(json!({})),
            Some(&build_config(PROCESS_SIZE)),
            &Platform::default(),
            Constraints::default(),
            find_denial,
        )
        .unwrap()
        .pod;
        assert_eq!(get_plan(&pod).total().0, expected_mebibytes * MIB);
        assert_eq!(
            get_slot_count(&pod).is_err_and(|reason| reason.contains("no quota")),
            expected_mebibytes < 2508
        );
        let has_memory_denial = pod["metadata"]["annotations"][MEMORY_DENIAL_ANNOTATION].is_string();
        assert_eq!(has_memory_denial, expected_mebibytes == 2048);
        assert_eq!(admit_pod(json!({}), &pod, Some(PROCESS_SIZE)), pod);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(17), ..ProptestConfig::default() })]

    #[test]
    fn reserve_slots_add_at_most_a_tenth_and_fit_in_the_added_memory(
        process_mebibytes in 1024..65536u64,
        slot_count in 1..20u64,
        managed_tenths in 0..4,
        rocksdb in prop::option::of(Just("1Gi")),
    ) {
        let config = format!(
            "taskmanager: {{numberOfTaskSlots: {slot_count}, memory: {{process.size: {process_mebibytes}m, managed.fraction: 0.{managed_tenths}}}}}"
        );
        let original = build_pod(json!({"resources": null}));
        let build_patch = |takeover| json!({"spec": {"recovery": {"takeover": takeover}, "memory": {"rocksdb": rocksdb}}});
        let [with_reserve, without_reserve] =
            [true, false].map(|takeover| admit_pod(build_patch(takeover), &original, Some(&config)));
        let added_bytes = get_plan(&with_reserve).total().0 - get_plan(&without_reserve).total().0;
        prop_assert!(added_bytes <= process_mebibytes * MIB / 10 && added_bytes.is_multiple_of(MIB));
        match get_hook_input(&with_reserve) {
            Some(input) => prop_assert!(input[0] * input[1] + input[2] <= added_bytes),
            None => prop_assert!(added_bytes == 0 && managed_tenths > 0),
        }
        prop_assert_eq!(&admit_pod(build_patch(true), &with_reserve, Some(&config)), &with_reserve);
    }
}
