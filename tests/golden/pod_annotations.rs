//! The annotations that the operator reads from pods that an earlier release has mutated.

use serde_json::{Value, from_value, json};
use statestore::api::{ByteSize, MemoryPlan, ProfileSpec};

use crate::{command_line::run_command, golden_file::assert_matches_golden_file};

#[test]
fn memory_annotation_is_unchanged_and_can_be_parsed() {
    let mut lines = Vec::new();
    for (profile, pod, headroom_bytes) in [
        ("profile", "taskmanager-pod", 268_435_456),
        ("profile-eks", "taskmanager-pod", 429_916_160),
        ("spark-profile", "executor-pod", 309_329_920),
    ] {
        let output =
            run_command("examples", &format!("render --profile={profile}.yaml --pod={pod}.yaml -o json"));
        let pod: Value = serde_json::from_str(&output).unwrap();
        let annotation = pod["metadata"]["annotations"]["statestore.dev/memory"].as_str().unwrap().to_owned();
        let plan = MemoryPlan::from_pod(&from_value(pod).unwrap()).unwrap();
        assert_eq!(plan.headroom(), ByteSize(headroom_bytes));
        lines.push(format!("# {profile}.yaml\n{annotation}"));
    }
    assert_matches_golden_file("memory-annotation.txt", lines);
}

/// A different hash for the same spec marks every running pod as outdated.
#[test]
fn profile_version_hashes_are_unchanged() {
    let stored_specs = ["flink", "spark"].map(|engine| {
        let stored = std::fs::read(format!("tests/fixtures/resources/0.1.0/profile-{engine}.json")).unwrap();
        (format!("profile-{engine}.json"), serde_json::from_slice::<Value>(&stored).unwrap()["spec"].take())
    });
    let small_specs = [
        json!({"engine": "Flink"}),
        json!({"engine": "Spark"}),
        json!({"engine": "Spark", "memory": {"rocksdb": "512Mi"}}),
        json!({"engine": "Flink", "volume": {"size": "10Gi"}}),
        json!({"engine": "Flink", "rocksdb": {"preset": "PointLookup", "incremental": true}}),
        json!({"engine": "Flink", "recovery": {"spareWorkers": 1}}),
        json!({"engine": "Flink", "recovery": {"detectionSeconds": 20}}),
    ];
    let specs = stored_specs.into_iter().chain(small_specs.map(|spec| (spec.to_string(), spec)));
    let lines = specs.map(|(label, mut spec)| {
        spec["checkpoints"] = json!({"location": "s3://state/orders"});
        format!("{} {label}", from_value::<ProfileSpec>(spec).unwrap().compute_version())
    });
    assert_matches_golden_file("profile-versions.txt", lines);
}
