//! Tests how a profile mutates Flink pods.
#![cfg(test)]

use std::{fs, process::Command};

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use statestore::{
    api::{StateStoreProfile, yaml},
    engine::ConfigFiles,
    mutation::{MutatedPod, MutationError, Platform, mutate_pod_unconstrained, templates},
};

const HOOK: &str = "-javaagent:/opt/statestore/statestore-hook.jar=/statestore/cache,/statestore/pods/$(STATESTORE_POD_UID)/hook.json";
const JEMALLOC: &str = "/opt/statestore/libjemalloc.so.2";

fn read_example(name: &str) -> Value {
    yaml::parse_documents(&fs::read_to_string(format!("examples/{name}.yaml")).unwrap()).unwrap().remove(0)
}

fn build_profile(spec: Value) -> StateStoreProfile {
    let mut profile = read_example("profile");
    json_patch::merge(&mut profile["spec"], &spec);
    serde_json::from_value(profile).unwrap()
}

/// Returns the example TaskManager pod, with the JSON merge patch `container` applied to its container.
fn build_pod(container: Value) -> Value {
    let mut pod = read_example("taskmanager-pod");
    json_patch::merge(&mut pod["spec"]["containers"][0], &container);
    pod
}

fn build_coordinator() -> Value {
    build_pod(json!({"args": ["bash", "-c", "kubernetes-jobmanager.sh kubernetes-application "]}))
}

fn apply_profile(spec: Value, pod: &Value, config: Option<(&str, &str)>) -> MutatedPod {
    let config: Option<ConfigFiles> = config.map(|(name, text)| [(name.to_owned(), text.to_owned())].into());
    mutate_pod_unconstrained(&build_profile(spec), pod, config.as_ref(), &Platform::default()).unwrap()
}

fn get_container(mutated: &MutatedPod) -> &Value {
    &mutated.pod["spec"]["containers"][0]
}

fn get_script(mutated: &MutatedPod) -> &str {
    get_container(mutated)["args"][2].as_str().unwrap()
}

fn get_variable<'a>(mutated: &'a MutatedPod, name: &str) -> Option<&'a str> {
    get_container(mutated)["env"].as_array()?.iter().rfind(|entry| entry["name"] == name)?["value"].as_str()
}

#[test]
fn worker_gets_the_volume_hook_jemalloc_memory_and_settings() {
    let mutated = apply_profile(json!({"memory": {"rocksdb": "1Gi"}}), &build_pod(json!({})), None);
    let attributes = &mutated.pod["spec"]["volumes"][0]["csi"]["volumeAttributes"];
    assert_eq!(*attributes, json!({"contents": "state", "profile": "orders", "job": "orders"}));
    assert_eq!(
        get_variable(&mutated, "JAVA_TOOL_OPTIONS").unwrap(),
        format!("-XX:+ExitOnOutOfMemoryError {HOOK}")
    );
    assert_eq!(get_variable(&mutated, "LD_PRELOAD"), Some(JEMALLOC));
    assert_eq!(get_variable(&mutated, "DISABLE_JEMALLOC"), Some("true"));
    let memory = json!({"requests": {"cpu": "1", "memory": "3380Mi"}, "limits": {"memory": "3380Mi"}});
    assert_eq!(get_container(&mutated)["resources"], memory);
    for setting in [
        "-Dprocess.taskmanager.working-dir='/statestore/pods/$(STATESTORE_POD_UID)'",
        "-Dexecution.checkpointing.incremental=true",
        "-Dexecution.state-recovery.from-local=true",
        "-Dstate.backend.rocksdb.memory.fixed-per-tm=1073741824b",
    ] {
        assert!(get_script(&mutated).contains(setting), "{setting}");
    }
    assert_eq!(mutated.warnings, [""; 0]);
}

#[test]
fn coordinator_gets_only_settings_that_are_valid_for_an_unmutated_worker() {
    let original = build_coordinator();
    let mutated = apply_profile(
        json!({"memory": {"rocksdb": "1Gi"}, "volume": {"nodeSelector": {"a": "b"}}}),
        &original,
        None,
    );
    assert_eq!(
        get_script(&mutated),
        "kubernetes-jobmanager.sh kubernetes-application -Dexecution.state-recovery.from-local=true \
         -Dexecution.checkpointing.incremental=true -Dkubernetes.taskmanager.labels.statestore.dev/profile=orders"
    );
    assert!(get_variable(&mutated, "JAVA_TOOL_OPTIONS").unwrap().ends_with(" $(STATESTORE_HOOK_OPTION)"));
    assert_eq!(get_container(&mutated)["resources"], original["spec"]["containers"][0]["resources"]);
    let affinity = mutated.pod["spec"]["affinity"].to_string();
    assert!(affinity.contains("gke-spot") && !affinity.contains("required"));
    assert!(!mutated.pod.to_string().contains("csi"), "a coordinator must start on a node without an agent");
}

/// Returns the JobManager's start script and the probe timeout of its hook.
fn admit_coordinator(recovery: Value, config: &str) -> (String, Option<String>) {
    let mutated =
        apply_profile(json!({"recovery": recovery}), &build_coordinator(), Some(("config.yaml", config)));
    (
        get_script(&mutated).to_owned(),
        get_variable(&mutated, "STATESTORE_DETECTION_SECONDS").map(str::to_owned),
    )
}

#[test]
fn default_detection_keeps_flinks_heartbeats_and_restart_strategy() {
    let (script, probe_timeout) = admit_coordinator(json!({}), "execution.checkpointing.interval: 10s");
    assert!(!script.contains("heartbeat") && !script.contains("restart"), "{script}");
    assert_eq!(probe_timeout.as_deref(), Some("10"));
    assert_eq!(admit_coordinator(json!({}), "heartbeat.interval: 20s").1, None);
}

#[test]
fn explicit_detection_time_raises_the_heartbeat_timeout_and_never_lowers_it() {
    for (seconds, job_timeout, is_raised) in [
        (30, "null", false),
        (60, "null", true),
        (30, "20 s", true),
        (30, "20000", true),
        (90, "2min", false),
        (90, "120000", false),
        (90, "PT2M", false),
        (90, "120000 ms", false),
    ] {
        let recovery = json!({"detectionSeconds": seconds, "spareWorkers": 2});
        let (script, probe_timeout) =
            admit_coordinator(recovery, &format!("heartbeat.timeout: {job_timeout}"));
        assert_eq!(script.contains("heartbeat.timeout"), is_raised, "{job_timeout}: {script}");
        assert_eq!(script.contains(&format!("heartbeat.timeout={seconds}s")), is_raised);
        assert!(script.contains("redundant-taskmanager-num=2"));
        assert_eq!(probe_timeout, Some(seconds.to_string()));
    }
}

#[test]
fn worker_overrides_an_inherited_short_heartbeat_timeout() {
    let inherited =
        build_pod(json!({"args": ["bash", "-c", "kubernetes-taskmanager.sh -Dheartbeat.timeout=10s"]}));
    let mutated = apply_profile(json!({}), &inherited, Some(("config.yaml", "a: b")));
    assert!(get_script(&mutated).rsplit("heartbeat.timeout=").next().unwrap().starts_with("50000ms"));
}

#[test]
fn user_settings_override_defaults_in_every_syntax() {
    for config in [
        ("config.yaml", "execution:\n  state-recovery:\n    from-local: false\n"),
        ("config.yaml", "state.backend.local-recovery: false\r\n"),
        ("flink-conf.yaml", "state.backend.local-recovery: false # for now\nstate.backend: rocksdb\n"),
    ] {
        let mutated = apply_profile(json!({}), &build_coordinator(), Some(config));
        assert!(!get_script(&mutated).contains("from-local"), "{config:?}");
    }
    let mutated = apply_profile(
        json!({}),
        &build_pod(json!({})),
        Some(("config.yaml", "state.backend.rocksdb.localdir: /own")),
    );
    assert!(!get_script(&mutated).contains("working-dir") && !get_script(&mutated).contains("from-local"));
    assert!(mutated.warnings[0].contains("state.backend.rocksdb.localdir"));
}

#[test]
fn user_worker_labels_are_kept_and_shell_quoted() {
    let config = ("config.yaml", r#"kubernetes.taskmanager.labels: "shop:a b;$(echo x),tier:it's""#);
    let mutated = apply_profile(json!({}), &build_coordinator(), Some(config));
    let print_script = get_script(&mutated).replace("kubernetes-jobmanager.sh", "printf '%s\\n'");
    let printed =
        String::from_utf8(Command::new("bash").args(["-c", &print_script]).output().unwrap().stdout).unwrap();
    let labels = "-Dkubernetes.taskmanager.labels=shop:a b;$(echo x),tier:it's,statestore.dev/profile:orders";
    assert_eq!(printed.lines().last(), Some(labels));
}

#[test]
fn standalone_settings_come_after_the_host_and_before_the_job_arguments() {
    let mutate_args = |args: Value| {
        get_container(&apply_profile(json!({}), &build_pod(json!({"args": args})), None))["args"].clone()
    };
    assert_eq!(
        mutate_args(json!(["jobmanager", "host"])).as_array().unwrap()[..3],
        ["jobmanager", "host", "-D"]
    );
    let job_args = mutate_args(json!(["standalone-job", "--job-classname", "A", "--own"]));
    assert_eq!(
        (&job_args[1], &job_args[5], &job_args[7]),
        (&json!("-D"), &json!("--job-classname"), &json!("--own"))
    );
}

#[test]
fn injected_variables_do_not_shadow_values_from_secrets_or_the_image() {
    let from_secret = json!({"secretKeyRef": {"name": "s", "key": "k"}});
    let env = json!([{"name": "JAVA_TOOL_OPTIONS", "valueFrom": from_secret}, {"name": "LD_PRELOAD", "value": "/own.so"}]);
    let mutated = apply_profile(json!({}), &build_pod(json!({"env": env})), None);
    assert_eq!(get_variable(&mutated, "JAVA_TOOL_OPTIONS").unwrap(), format!("$(JAVA_TOOL_OPTIONS) {HOOK}"));
    assert_eq!(get_variable(&mutated, "LD_PRELOAD").unwrap(), format!("{JEMALLOC}:/own.so"));

    let mutated = apply_profile(json!({}), &build_pod(json!({"env": null})), None);
    assert_eq!(
        (get_variable(&mutated, "JAVA_TOOL_OPTIONS"), get_variable(&mutated, "JVM_ARGS")),
        (None, Some(HOOK))
    );
}

#[test]
fn explicit_jemalloc_field_overrides_the_pod_allocator_and_the_default_does_not() {
    let tcmalloc_pod = build_pod(json!({"env": [{"name": "LD_PRELOAD", "value": "/libtcmalloc.so"}]}));
    assert_eq!(
        get_variable(&apply_profile(json!({}), &tcmalloc_pod, None), "LD_PRELOAD"),
        Some("/libtcmalloc.so")
    );
    let forced = apply_profile(json!({"memory": {"jemalloc": true}}), &tcmalloc_pod, None);
    assert!(get_variable(&forced, "LD_PRELOAD").unwrap().starts_with(JEMALLOC));
    assert_eq!(
        get_variable(
            &apply_profile(json!({"memory": {"jemalloc": false}}), &build_pod(json!({})), None),
            "LD_PRELOAD"
        ),
        None
    );
}

#[test]
fn container_without_memory_is_sized_from_the_flink_config_or_gets_a_warning() {
    let unsized_pod = build_pod(json!({"resources": null}));
    let mutated =
        apply_profile(json!({}), &unsized_pod, Some(("config.yaml", "taskmanager.memory.process.size: 4g")));
    assert_eq!(get_container(&mutated)["resources"]["limits"]["memory"], "4915Mi");
    assert!(apply_profile(json!({}), &unsized_pod, None).warnings[0].contains("no memory request or limit"));
}

#[test]
fn user_settings_override_the_default_tuning_but_not_an_explicit_preset() {
    let render_script = |rocksdb: Value, config: &str| {
        get_script(&apply_profile(
            json!({"rocksdb": rocksdb}),
            &build_pod(json!({})),
            Some(("config.yaml", config)),
        ))
        .to_owned()
    };
    let user_config = "state.backend.rocksdb.use-bloom-filter: false";
    assert!(render_script(json!({}), "a: b").contains("use-bloom-filter=true"));
    assert!(!render_script(json!({}), user_config).contains("rocksdb"));
    let explicit = render_script(json!({"preset": "Balanced", "compression": "Zstd"}), user_config);
    assert!(
        explicit.contains("use-bloom-filter=true") && explicit.contains("ZSTD") && !explicit.contains("LZ4")
    );
}

#[test]
fn stored_profile_with_invalid_tuning_still_applies_its_other_fields() {
    let spec =
        json!({"memory": {"rocksdb": "1Gi"}, "rocksdb": {"blockSize": "8Ki", "blockCacheSize": "2Gi"}});
    let mutated = apply_profile(spec, &build_pod(json!({})), None);
    assert!(
        get_script(&mutated).contains("fixed-per-tm=1073741824b")
            && !get_script(&mutated).contains("blocksize")
    );
}

#[test]
fn user_rocksdb_memory_outside_the_flink_process_size_is_added_to_the_pod() {
    let config = "{taskmanager.numberOfTaskSlots: 4, state.backend.rocksdb.memory.fixed-per-slot: 512m}";
    let mutated = apply_profile(
        json!({"memory": {"headroom": 0}}),
        &build_pod(json!({})),
        Some(("config.yaml", config)),
    );
    assert_eq!(get_container(&mutated)["resources"]["limits"]["memory"], "4Gi");
}

#[test]
fn jemalloc_arena_count_follows_the_cpu_limit_and_user_settings_are_kept() {
    let container_patch = json!({"env": [{"name": "MALLOC_CONF", "value": "narenas:1"}], "resources": {"limits": {"cpu": "2500m"}}});
    let mutated = apply_profile(json!({}), &build_pod(container_patch), None);
    assert_eq!(
        get_variable(&mutated, "MALLOC_CONF"),
        Some("narenas:5,background_thread:true,dirty_decay_ms:1000,narenas:1")
    );
}

#[test]
fn volume_node_selector_is_added_to_every_user_node_selector_term() {
    let build_zone_term =
        |name| json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [name]}]});
    let mut original = build_pod(json!({}));
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    original["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] =
        json!([build_zone_term("a"), build_zone_term("b")]);
    let mutated = apply_profile(json!({"volume": {"nodeSelector": {"disk": "nvme"}}}), &original, None);
    let affinity = &mutated.pod["spec"]["affinity"];
    for term_index in [0, 1] {
        assert_eq!(
            affinity["nodeAffinity"][required]["nodeSelectorTerms"][term_index]["matchExpressions"][1]["key"],
            "disk"
        );
    }
    assert!(
        affinity["podAffinity"][required].is_null(),
        "the affinity for standby nodes must be preferred, not required"
    );
}

#[test]
fn pod_with_a_conflicting_mount_is_not_mutated() {
    let conflicting_pod = build_pod(json!({"volumeMounts": [{"name": "own", "mountPath": "/statestore/"}]}));
    let result =
        mutate_pod_unconstrained(&build_profile(json!({})), &conflicting_pod, None, &Platform::default());
    assert!(matches!(result, Err(MutationError::VolumeConflict(_))));
}

#[test]
fn pod_from_the_template_gets_no_duplicate_volume() {
    let files = templates::render_template_files(&build_profile(json!({})), &Platform::default()).unwrap();
    let mut template_pod = yaml::parse_documents(&files["worker-pod-template.yaml"]).unwrap().remove(0);
    assert!(files["config.yaml"].contains("working-dir='/statestore/pods/$(STATESTORE_POD_UID)'"));
    template_pod["metadata"]["name"] = "orders-taskmanager-1-1".into();
    template_pod["spec"]["containers"][0]["args"] = json!(["taskmanager"]);
    let mutated = apply_profile(json!({}), &template_pod, None);
    assert_eq!(mutated.pod["spec"]["volumes"].as_array().unwrap().len(), 2);
    assert_eq!(get_container(&mutated)["env"], template_pod["spec"]["containers"][0]["env"]);
}

fn generate_pod() -> impl Strategy<Value = Value> {
    let names = prop::sample::select(vec![
        "JAVA_TOOL_OPTIONS",
        "JVM_ARGS",
        "LD_PRELOAD",
        "DISABLE_JEMALLOC",
        "OTHER",
    ]);
    let entry = (names, prop::option::of("true|false|[ -~]{0,12}")).prop_map(|(name, value)| match value {
        Some(value) => json!({"name": name, "value": value}),
        None => json!({"name": name, "valueFrom": {"configMapKeyRef": {"name": "c", "key": "k"}}}),
    });
    let args = prop::sample::select(vec![
        json!(["bash", "-c", "kubernetes-taskmanager.sh -Da='b c'\n"]),
        json!(["bash", "-c", "kubernetes-jobmanager.sh kubernetes-session"]),
        json!(["taskmanager", "-Dstate.backend.rocksdb.memory.managed=true"]),
        json!(["standalone-job", "--job-classname", "A"]),
        json!(["something-else"]),
    ]);
    let generate_memory = || prop::option::of("[1-9][0-9]{0,3}(Mi|Gi|M|G)");
    (prop::collection::vec(entry, 0..5), args, generate_memory(), generate_memory()).prop_map(
        |(env, args, request, limit)| {
            let resources = json!({"requests": {"memory": request}, "limits": {"memory": limit}});
            let mut pod =
                build_pod(json!({"env": env, "args": args, "resources": resources, "newField": {"a": [1]}}));
            pod["spec"]["newField"] = "kept".into();
            pod["spec"]["containers"]
                .as_array_mut()
                .unwrap()
                .push(json!({"name": "sidecar", "image": "proxy"}));
            pod
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn mutation_is_idempotent_and_preserves_unknown_fields(
        original in generate_pod(),
        rocksdb in prop::option::of(Just("512Mi")),
        jemalloc: Option<bool>,
        detection in prop::option::of(5..60),
        preset in prop::option::of("Balanced|PointLookup|HeavyWrites|LowMemory"),
        backend in "rocksdb|hashmap",
    ) {
        let spec = json!({"memory": {"rocksdb": rocksdb, "jemalloc": jemalloc}, "rocksdb": {"preset": preset, "changelog": true, "bytesPerSync": "1Mi"}, "volume": {"nodeSelector": {"a": "b"}}, "recovery": {"spareWorkers": 1, "detectionSeconds": detection}});
        let config = format!("{{execution.checkpointing: {{interval: 1s, dir: 's3://a/$b c'}}, state.backend: {backend}, taskmanager.memory.process.size: 2g}}");
        let config = Some(("config.yaml", config.as_str()));
        let mutated_pod = apply_profile(spec.clone(), &original, config).pod;
        prop_assert_eq!(&apply_profile(spec, &mutated_pod, config).pod, &mutated_pod);
        for pointer in ["/spec/newField", "/spec/containers/0/newField", "/spec/containers/1", "/metadata/labels"] {
            prop_assert_eq!(mutated_pod.pointer(pointer), original.pointer(pointer));
        }
    }
}
