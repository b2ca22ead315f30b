//! A profile's defaults must not be worse for a job than the engine's defaults.
#![cfg(test)]

use std::fs;

use serde_json::{Value, json};
use statestore::{
    api::{StateStoreProfile, validation, yaml},
    engine::{ConfigFiles, validate_profile},
    mutation::{MutatedPod, Platform, mutate_pod_unconstrained, templates},
};

fn read_example(name: &str) -> Value {
    yaml::parse_documents(&fs::read_to_string(format!("examples/{name}.yaml")).unwrap()).unwrap().remove(0)
}

/// Returns a profile with only the required fields and those in `spec_patch`.
fn build_profile(spec_patch: Value) -> StateStoreProfile {
    let mut spec = json!({"engine": "Flink", "checkpoints": {"location": "s3://state/orders"}});
    json_patch::merge(&mut spec, &spec_patch);
    StateStoreProfile::new("orders", serde_json::from_value(spec).unwrap())
}

fn build_pod(example_name: &str, container_patch: Value) -> Value {
    let mut pod = read_example(example_name);
    json_patch::merge(&mut pod["spec"]["containers"][0], &container_patch);
    pod
}

fn mutate_pod(spec_patch: Value, pod: &Value, flink_config: &str) -> MutatedPod {
    let config: ConfigFiles = [("config.yaml".to_owned(), flink_config.to_owned())].into();
    mutate_pod_unconstrained(&build_profile(spec_patch), pod, Some(&config), &Platform::default()).unwrap()
}

fn get_container(mutated: &MutatedPod) -> &Value {
    &mutated.pod["spec"]["containers"][0]
}

#[test]
fn memory_limit_of_zero_stays_unlimited() {
    let resources = json!({"requests": {"cpu": "1", "memory": "0"}, "limits": {"memory": "0"}});
    let pod = build_pod("taskmanager-pod", json!({"resources": resources}));
    for flink_config in ["a: b", "taskmanager.memory.process.size: 4g"] {
        let mutated = mutate_pod(json!({}), &pod, flink_config);
        assert_eq!(get_container(&mutated)["resources"], resources, "{flink_config}");
        assert!(mutated.warnings[0].contains("resources.limits.memory is 0"));
    }
}

fn get_arguments(mutated: &MutatedPod) -> String {
    get_container(mutated)["args"].to_string()
}

/// Returns `pod` with the volume `scratch` of type `source` mounted at `mount_path`.
fn add_volume(mut pod: Value, source: &Value, mount_path: &str) -> Value {
    pod["spec"]["volumes"] = json!([source]);
    pod["spec"]["volumes"][0]["name"] = "scratch".into();
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "scratch", "mountPath": mount_path}]);
    pod
}

fn list_disk_sources() -> [Value; 6] {
    [
        json!({"persistentVolumeClaim": {"claimName": "scratch"}}),
        json!({"hostPath": {"path": "/mnt/disk"}}),
        json!({"ephemeral": {"volumeClaimTemplate": {"spec": {}}}}),
        json!({"csi": {"driver": "lvm.example.com"}}),
        json!({"nfs": {"server": "nfs", "path": "/"}}),
        json!({"emptyDir": {"medium": "Memory"}}),
    ]
}

#[test]
fn incremental_checkpoints_are_injected_only_when_set_explicitly() {
    for (rocksdb, expected) in
        [(json!({}), false), (json!({"preset": "HeavyWrites"}), false), (json!({"incremental": true}), true)]
    {
        let spec = json!({"rocksdb": rocksdb});
        for script in ["kubernetes-jobmanager.sh kubernetes-application", "kubernetes-taskmanager.sh"] {
            let pod = build_pod("taskmanager-pod", json!({"args": ["bash", "-c", script]}));
            let arguments = get_arguments(&mutate_pod(spec.clone(), &pod, "a: b"));
            assert_eq!(arguments.contains("checkpointing.incremental"), expected, "{arguments}");
        }
        let files = templates::render_template_files(&build_profile(spec), &Platform::default()).unwrap();
        assert_eq!(files["config.yaml"].contains("checkpointing.incremental"), expected);
    }
}

#[test]
fn flink_keeps_rocksdb_on_a_user_defined_disk() {
    for source in list_disk_sources() {
        for (flink_config, mount_path) in [
            ("io.tmp.dirs: /data/flink", "/data"),
            ("io.tmp.dirs: /var/a,/data/b", "/data/"),
            ("io: {tmp: {dirs: [/var/a, /data]}}", "/data"),
            ("taskmanager.tmp.dirs: /var/a:/data", "/data"),
            ("env.java.opts.all: -Xss1m -Djava.io.tmpdir=/data/tmp", "/data"),
            ("io.tmp.dirs: ${SCRATCH}", "/data"),
            ("a: b", "/tmp"),
        ] {
            let pod = add_volume(read_example("taskmanager-pod"), &source, mount_path);
            let mutated = mutate_pod(json!({}), &pod, flink_config);
            assert!(!get_arguments(&mutated).contains("working-dir"), "{source} {flink_config}");
            assert!(mutated.warnings[0].contains("volume scratch"));
            assert_eq!(mutate_pod(json!({}), &mutated.pod, flink_config).pod, mutated.pod);
        }
    }
}

#[test]
fn flink_moves_rocksdb_that_is_on_no_user_defined_disk() {
    let claim = &list_disk_sources()[0];
    for (source, flink_config) in
        [(&json!({"emptyDir": {}}), "io.tmp.dirs: /data"), (claim, "io.tmp.dirs: /database"), (claim, "a: b")]
    {
        let pod = add_volume(read_example("taskmanager-pod"), source, "/data");
        let mutated = mutate_pod(json!({}), &pod, flink_config);
        assert!(get_arguments(&mutated).contains("working-dir"), "{source} {flink_config}");
    }
}

#[test]
fn without_visible_configuration_any_disk_but_the_checkpoint_claim_may_hold_rocksdb() {
    let claim = json!({"name": "scratch", "mountPath": "/shared"});
    let profile =
        build_profile(json!({"checkpoints": {"location": "file:///shared/a", "volumeClaim": claim}}));
    for (mount_path, is_moved) in [("/data", false), ("/shared", true)] {
        let pod = add_volume(read_example("taskmanager-pod"), &list_disk_sources()[0], mount_path);
        let mutated = mutate_pod_unconstrained(&profile, &pod, None, &Platform::default()).unwrap();
        assert_eq!(get_arguments(&mutated).contains("working-dir"), is_moved, "{mount_path}");
    }
}

#[test]
fn spark_keeps_rocksdb_on_a_user_defined_disk_of_any_name() {
    for source in list_disk_sources() {
        for name in ["SPARK_LOCAL_DIRS", "SPARK_EXECUTOR_DIRS"] {
            let variable = json!({"name": name, "value": "/data/spark"});
            let pod = add_volume(build_pod("executor-pod", json!({"env": [variable]})), &source, "/data");
            let mutated = mutate_pod(json!({"engine": "Spark"}), &pod, "");
            let variables = get_container(&mutated)["env"].as_array().unwrap();
            let directories =
                variables.iter().filter(|entry| entry["name"].as_str().unwrap().ends_with("_DIRS"));
            assert_eq!(directories.collect::<Vec<_>>(), [&variable], "{source}");
        }
    }
}

const EXCESSIVE_SIZE: &str = "999999999999999Ti";
const SIZE_FIELDS: [(&str, &str); 10] = [
    ("memory", "rocksdb"),
    ("memory", "headroom"),
    ("volume", "size"),
    ("recovery", "bandwidth"),
    ("recovery", "cacheSize"),
    ("rocksdb", "writeBufferSize"),
    ("rocksdb", "blockCacheSize"),
    ("rocksdb", "blockSize"),
    ("rocksdb", "bytesPerSync"),
    ("rocksdb", "compactionRateLimit"),
];

#[test]
fn excessive_sizes_are_rejected_by_the_crd_and_the_webhook() {
    for (section, field) in SIZE_FIELDS {
        for size in [json!(EXCESSIVE_SIZE), json!("5000T")] {
            let mut manifest = read_example("profile");
            manifest["spec"][section][field] = size;
            for errors in [validate_profile(&manifest), validation::validate_manifest(&mut manifest)] {
                let fields: Vec<_> = errors.iter().map(|error| error.field.clone()).collect();
                assert_eq!(fields, [format!("spec.{section}.{field}")], "{errors:?}");
            }
        }
    }
    let mut manifest = read_example("profile");
    manifest["spec"]["rocksdb"]["settings"] = json!({"state.backend.rocksdb.writebuffer.size": "9999999tb"});
    assert!(validate_profile(&manifest)[0].cause.contains("at most 4tb"));
}

#[test]
fn every_size_and_count_in_a_spec_has_an_upper_bound() {
    fn assert_bounded(schema: &Value, path: &str) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let path = format!("{path}.{name}");
            if field["type"] == "integer" || field["type"] == "number" {
                assert!(field["minimum"].is_number() && field["maximum"].is_number(), "{path}");
            } else if field["x-kubernetes-int-or-string"] == true {
                assert!(
                    SIZE_FIELDS.iter().any(|(section, name)| path == format!(".{section}.{name}")),
                    "{path}"
                );
            }
            assert_bounded(field, &path);
            assert_bounded(&field["items"], &path);
        }
    }
    for definition in statestore::api::build_crds() {
        assert_bounded(
            &json!(definition.spec.versions[0].schema)["openAPIV3Schema"]["properties"]["spec"],
            "",
        );
    }
}

#[test]
fn stored_excessive_size_deserializes_and_does_not_affect_pods() {
    let (pod, platform) =
        (read_example("taskmanager-pod"), Platform { empty_dir: true, ..Platform::default() });
    let mutate_spec = |spec| {
        mutate_pod_unconstrained(&build_profile(spec), &pod, None, &platform).unwrap().pod["spec"].take()
    };
    for (section, field) in SIZE_FIELDS {
        assert_eq!(
            mutate_spec(json!({section: {field: EXCESSIVE_SIZE}})),
            mutate_spec(json!({})),
            "{section}.{field}"
        );
    }
}

fn get_selinux_level(parent: &Value) -> &Value {
    &parent["securityContext"]["seLinuxOptions"]["level"]
}

#[test]
fn workers_and_templates_share_an_selinux_level_that_differs_between_namespaces() {
    for (engine, example_name) in [("Flink", "taskmanager-pod"), ("Spark", "executor-pod")] {
        let levels = ["team-a", "team-b"].map(|namespace| {
            let mut profile = build_profile(json!({"engine": engine}));
            profile.metadata.namespace = Some(namespace.to_owned());
            let pod =
                mutate_pod_unconstrained(&profile, &read_example(example_name), None, &Platform::default())
                    .unwrap()
                    .pod;
            let files = templates::render_template_files(&profile, &Platform::default()).unwrap();
            let template = yaml::parse_documents(&files["worker-pod-template.yaml"]).unwrap().remove(0);
            assert_eq!(get_selinux_level(&template["spec"]), get_selinux_level(&pod["spec"]));
            get_selinux_level(&pod["spec"]).as_str().unwrap().to_owned()
        });
        assert_ne!(levels[0], levels[1]);
        // Running pods keep their level through an upgrade, so the derivation must never change.
        assert_eq!(levels[0], "s0:c117,c449,c678,c779");
    }
}

#[test]
fn user_defined_selinux_options_are_kept() {
    let mutate_spec = |pod_options: Value, container_options: Value| {
        let mut pod =
            build_pod("taskmanager-pod", json!({"securityContext": {"seLinuxOptions": container_options}}));
        pod["spec"]["securityContext"]["seLinuxOptions"] = pod_options;
        mutate_pod(json!({}), &pod, "a: b").pod["spec"].take()
    };
    let (with_level, with_type) = (json!({"level": "s0:c1,c2"}), json!({"type": "container_t"}));
    assert_eq!(get_selinux_level(&mutate_spec(with_level.clone(), Value::Null)), "s0:c1,c2");
    assert_eq!(get_selinux_level(&mutate_spec(Value::Null, with_level.clone())["containers"][0]), "s0:c1,c2");
    assert_eq!(
        mutate_spec(with_level, with_type)["containers"][0]["securityContext"]["seLinuxOptions"],
        json!({"type": "container_t", "level": "s0:c1,c2"})
    );
}

#[test]
fn derived_selinux_level_does_not_change_how_claims_are_mounted() {
    let pod = add_volume(read_example("taskmanager-pod"), &list_disk_sources()[0], "/shared");
    assert_eq!(
        mutate_pod(json!({}), &pod, "a: b").pod["spec"]["securityContext"]["seLinuxChangePolicy"],
        "Recursive"
    );
}

#[test]
fn no_selinux_level_is_derived_without_a_shared_directory_or_on_openshift() {
    for platform in [
        Platform { empty_dir: true, ..Platform::default() },
        Platform { cluster_assigns_selinux_level: true, ..Platform::default() },
    ] {
        let mutated = mutate_pod_unconstrained(
            &build_profile(json!({})),
            &read_example("taskmanager-pod"),
            None,
            &platform,
        )
        .unwrap();
        assert!(get_selinux_level(&mutated.pod["spec"]).is_null());
    }
}
