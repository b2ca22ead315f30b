//! Tests how a profile mutates Spark pods.
#![cfg(test)]

use std::fs;

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use statestore::{
    api::yaml,
    mutation::{MutatedPod, Platform, mutate_pod_unconstrained},
};

fn read_example(name: &str, patch: Value) -> Value {
    let mut object = yaml::parse_documents(&fs::read_to_string(format!("examples/{name}.yaml")).unwrap())
        .unwrap()
        .remove(0);
    json_patch::merge(&mut object, &patch);
    object
}

fn build_executor(container: Value) -> Value {
    let mut pod = read_example("executor-pod", json!({}));
    json_patch::merge(&mut pod["spec"]["containers"][0], &container);
    pod
}

fn build_driver(version: &str, env: Value) -> Value {
    let mut pod = build_executor(json!({"name": "spark", "args": ["driver", "--class", "A"], "env": env}));
    pod["metadata"]["labels"]["spark-version"] = version.into();
    pod
}

fn apply_profile(pod: &Value, status: Value) -> MutatedPod {
    let profile = serde_json::from_value(read_example("spark-profile", json!({"status": status}))).unwrap();
    mutate_pod_unconstrained(&profile, pod, None, &Platform::default()).unwrap()
}

fn build_heap_state_status() -> Value {
    json!({"templates": "t", "jobs": [{"name": "orders", "workers": 1, "workersWithJemalloc": 1, "stateOnHeap": true}]})
}

fn get_variable<'a>(mutated: &'a MutatedPod, name: &str) -> &'a str {
    let env = mutated.pod["spec"]["containers"][0]["env"].as_array().unwrap();
    env.iter().rfind(|entry| entry["name"] == name).map_or("", |entry| entry["value"].as_str().unwrap())
}

#[test]
fn executor_gets_the_volume_as_local_directory_and_memory_for_its_rocksdb_budget() {
    let mutated = apply_profile(&build_executor(json!({})), Value::Null);
    assert_eq!(get_variable(&mutated, "SPARK_LOCAL_DIRS"), "/statestore/pods/$(STATESTORE_POD_UID)");
    assert!(get_variable(&mutated, "SPARK_JAVA_OPT_9751").starts_with("-javaagent:"));
    assert!(get_variable(&mutated, "STATESTORE_SPARK_WRITTEN").ends_with("rocksdb.maxMemoryUsageMB=512"));
    assert_eq!(get_variable(&mutated, "SPARK_EXECUTOR_MEMORY"), "2048m");
    assert_eq!(mutated.pod["spec"]["containers"][0]["resources"]["limits"]["memory"], "3239Mi");
    assert_eq!(mutated.warnings, [""; 0]);
}

#[test]
fn limit_from_a_later_webhook_is_kept_unless_below_the_memory_plan() {
    let readmit_with_limit = |limit: &str| {
        let mut pod = apply_profile(&build_executor(json!({})), Value::Null).pod;
        pod["spec"]["containers"][0]["resources"]["limits"]["memory"] = limit.into();
        apply_profile(&pod, Value::Null).pod["spec"]["containers"][0]["resources"]["limits"]["memory"].take()
    };
    assert_eq!([readmit_with_limit("3Gi"), readmit_with_limit("4Gi")], ["3239Mi", "4Gi"]);
}

#[test]
fn rocksdb_is_bounded_without_a_budget_unless_the_job_sizes_it() {
    let profile = read_example("spark-profile", json!({"spec": {"memory": null}}));
    let pod = build_executor(
        json!({"env": [{"name": "SPARK_EXECUTOR_MEMORY", "value": "8g"}], "resources": {"limits": {"memory": "9Gi"}}}),
    );
    let mutated =
        mutate_pod_unconstrained(&serde_json::from_value(profile).unwrap(), &pod, None, &Platform::default())
            .unwrap();
    assert!(get_variable(&mutated, "STATESTORE_SPARK_CONF").ends_with("maxMemoryUsageMB=2048"));
    assert!(get_variable(&mutated, "STATESTORE_SPARK_CONF_UNLESS").contains("blockCacheSizeMB"));
    assert_eq!(mutated.pod["spec"]["containers"][0]["resources"]["limits"]["memory"], "12391Mi");
}

#[test]
fn budget_is_added_to_the_heap_for_a_job_with_heap_state() {
    let mutated = apply_profile(&build_executor(json!({})), build_heap_state_status());
    assert_eq!(
        (get_variable(&mutated, "SPARK_EXECUTOR_MEMORY"), get_variable(&mutated, "STATESTORE_SPARK_WRITTEN")),
        ("2560m", "")
    );
}

#[test]
fn user_defined_local_volume_is_kept() {
    let volumes = json!([{"name": "spark-local-dir-1", "persistentVolumeClaim": {"claimName": "own"}}]);
    let mutated =
        apply_profile(&read_example("executor-pod", json!({"spec": {"volumes": volumes}})), Value::Null);
    assert_eq!(get_variable(&mutated, "SPARK_LOCAL_DIRS"), "/var/data/spark-1");
    assert!(mutated.warnings[0].contains("spark-local-dir-1"));
}

#[test]
fn detection_time_never_shortens_sparks_heartbeat_timeout() {
    let pod = build_driver("4.3.0", Value::Null);
    let mutated = apply_profile(&pod, Value::Null);
    let defaults = get_variable(&mutated, "STATESTORE_SPARK_CONF");
    assert!(
        defaults.contains("statestore.detectionSeconds=10") && !defaults.contains("eartbeat"),
        "{defaults}"
    );
    for (seconds, expected_timeout) in [(5, "120s"), (300, "300s")] {
        let profile =
            read_example("spark-profile", json!({"spec": {"recovery": {"detectionSeconds": seconds}}}));
        let mutated = mutate_pod_unconstrained(
            &serde_json::from_value(profile).unwrap(),
            &pod,
            None,
            &Platform::default(),
        )
        .unwrap();
        let explicit_settings = get_variable(&mutated, "STATESTORE_SPARK_WRITTEN");
        assert!(explicit_settings.contains(&format!("detectionSeconds={seconds} ")), "{explicit_settings}");
        assert!(
            explicit_settings.contains(&format!("HeartbeatTimeoutMs={expected_timeout}")),
            "{explicit_settings}"
        );
    }
}

#[test]
fn driver_gets_no_csi_volume_and_no_setting_that_needs_a_mutated_executor() {
    let mutated = apply_profile(&build_driver("4.1.4", Value::Null), Value::Null);
    let (pod, options) = (mutated.pod.to_string(), get_variable(&mutated, "SPARK_SUBMIT_OPTS"));
    assert!(!pod.contains("csi") && !pod.contains("MemoryUsage") && !pod.contains("/statestore/pods"));
    for setting in [
        "label.statestore.dev/profile=orders",
        "RocksDBStateStoreProvider",
        "decommission.enabled=true",
        "=coordinator",
    ] {
        assert!(options.contains(setting), "{setting}");
    }
}

#[test]
fn changelogs_are_never_a_default_and_the_maintenance_interval_depends_on_them() {
    for (version, has_interval) in
        [("3.5.10", true), ("4.0.5", true), ("4.1.0", true), ("4.2.0", false), ("4.10.1", false), ("", false)]
    {
        let mutated = apply_profile(&build_driver(version, Value::Null), Value::Null);
        let options = get_variable(&mutated, "SPARK_SUBMIT_OPTS");
        assert!(!options.contains("changelog") && !options.contains("maintenanceInterval"), "{version}");
        let conditional_defaults = get_variable(&mutated, "STATESTORE_SPARK_CONF_IF");
        assert_eq!(conditional_defaults.ends_with("maintenanceInterval=10s"), has_interval, "{version}");
    }
}

#[test]
fn spark_operator_version_label_is_not_used_as_the_job_version() {
    for (image, expected) in
        [("spark:4.3.0", false), ("orders:4.1", false), ("apache/spark:4.1-java21", true)]
    {
        let mut pod = build_driver("4.1.4", Value::Null);
        pod["metadata"]["labels"]["sparkoperator.k8s.io/app-name"] = "orders".into();
        pod["spec"]["containers"][0]["image"] = image.into();
        assert_eq!(
            get_variable(&apply_profile(&pod, Value::Null), "STATESTORE_SPARK_CONF_IF").contains("changelog"),
            expected,
            "{image}"
        );
    }
}

#[test]
fn user_driver_properties_take_precedence_and_the_app_name_cannot_inject_an_option() {
    let mut pod = build_driver(
        "4.1.4",
        json!([{"name": "JAVA_TOOL_OPTIONS", "value": "-Dspark.decommission.enabled=false"}]),
    );
    pod["metadata"]["labels"]["spark-app-name"] = "a -Xmx1m".into();
    let mutated = apply_profile(&pod, Value::Null);
    let options = get_variable(&mutated, "JAVA_TOOL_OPTIONS");
    assert!(
        options.contains("providerClass")
            && !options.contains("decommission.enabled=true")
            && !options.contains("-Xmx")
    );
}

#[test]
fn driver_does_not_mount_a_config_map_that_could_not_be_written() {
    let mutated = apply_profile(&build_driver("4.1.4", Value::Null), json!({"workers": 0}));
    assert!(!mutated.pod.to_string().contains("hook.jar") && mutated.warnings[0].contains("no hook"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn mutation_is_idempotent(
        role in "driver|executor",
        uid in prop::option::of(184..187i64),
        env in prop::collection::vec(
            ("JAVA_TOOL_OPTIONS|SPARK_SUBMIT_OPTS|SPARK_LOCAL_DIRS|SPARK_EXECUTOR_MEMORY|LD_PRELOAD", prop::option::of("1g|[ -~]{0,9}")),
            0..5,
        ),
        is_on_heap: bool,
    ) {
        let build_entry = |(name, value): &(String, Option<String>)| match value {
            Some(value) => json!({"name": name, "value": value}),
            None => json!({"name": name, "valueFrom": {"configMapKeyRef": {"name": "c", "key": "k"}}}),
        };
        let env: Vec<_> = env.iter().map(build_entry).collect();
        let pod = build_executor(json!({"args": [role], "env": env, "securityContext": {"runAsUser": uid}}));
        let status = if is_on_heap { build_heap_state_status() } else { Value::Null };
        let mutated_pod = apply_profile(&pod, status.clone()).pod;
        prop_assert_eq!(apply_profile(&mutated_pod, status).pod, mutated_pod);
    }
}
