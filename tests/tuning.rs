//! Tests which engine settings `spec.rocksdb` expands to, and which values are rejected.
#![cfg(test)]

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use statestore::engine::Tuning;

fn build_tuning(engine: &str, budget: Option<&str>, rocksdb: Value) -> Tuning {
    let spec = json!({"engine": engine, "checkpoints": {"location": "s3://a"}, "memory": {"rocksdb": budget}, "rocksdb": rocksdb});
    Tuning::from_spec(&serde_json::from_value(spec).unwrap())
}

fn collect_errors(engine: &str, rocksdb: Value) -> String {
    build_tuning(engine, Some("1Gi"), rocksdb).errors.iter().map(ToString::to_string).collect()
}

#[test]
fn budget_overrun_is_rejected_with_the_calculation() {
    for (rocksdb, expected_message) in [
        (
            json!({"writeBufferSize": "256Mi", "writeBufferCount": 4}),
            "4 write buffers x 256Mi = 1Gi, but memtables have 512Mi",
        ),
        (
            json!({"blockCacheSize": "768Mi", "writeBufferRatio": 0.5}),
            "768Mi of block cache + 512Mi of memtables = 1.25Gi",
        ),
        (json!({"highPriorityRatio": 0.5}), "= 1.00, which leaves no block cache"),
        (json!({"writeBuffersToMerge": 2}), "2 to merge + 1 to write to"),
    ] {
        for engine in ["Flink", "Spark"] {
            let errors = collect_errors(engine, rocksdb.clone());
            assert!(errors.contains(expected_message), "{errors}");
        }
    }
}

#[test]
fn field_of_the_other_engine_is_rejected_by_name() {
    assert!(
        collect_errors("Spark", json!({"transferThreads": 8}))
            .starts_with("spec.rocksdb.transferThreads: is for Flink")
    );
    assert!(
        collect_errors("Flink", json!({"snapshotBatches": 8}))
            .starts_with("spec.rocksdb.snapshotBatches: is for Spark")
    );
}

#[test]
fn nonexistent_or_forbidden_key_is_rejected_with_the_alternative() {
    for (engine, key, expected_message) in [
        ("Flink", "state.backend.rocksdb.compaction.rate-limit", "rocksdb.compactionRateLimit"),
        ("Flink", "state.backend.rocksdb.write-buffer.size", "state.backend.rocksdb.writebuffer.size"),
        ("Flink", "state.backend.type", "canonical savepoint"),
        (
            "Spark",
            "spark.sql.streaming.stateStore.rocksdb.minDeltasForSnapshot",
            "stateStore.minDeltasForSnapshot",
        ),
        ("Spark", "spark.executor.extraJavaOptions", "belong in the job"),
    ] {
        let errors = collect_errors(engine, json!({"settings": {key: "1"}}));
        assert!(errors.contains(expected_message), "{errors}");
    }
}

#[test]
fn heavy_writes_preset_keeps_explicit_buffer_and_compaction_settings() {
    let has_setters = |mut rocksdb: Value| {
        rocksdb["preset"] = "HeavyWrites".into();
        let (_, setters) =
            build_tuning("Flink", Some("1Gi"), rocksdb).build_setters_variable().unwrap_or_default();
        ["buffer.", "column."].map(|prefix| setters.contains(prefix))
    };
    assert_eq!(has_setters(json!({})), [true, true]);
    assert_eq!(has_setters(json!({"writeBufferCount": 5})), [false, true]);
    assert_eq!(
        has_setters(json!({"settings": {"state.backend.rocksdb.writebuffer.size": "8mb"}})),
        [false, true]
    );
    assert_eq!(has_setters(json!({"compaction": "Level"})), [true, false]);
}

#[test]
fn key_that_the_engine_version_does_not_support_is_reported() {
    let tuning = build_tuning("Flink", None, json!({"ttlFilterEntries": 5}));
    let count_ignored =
        |version| tuning.list_ignored_settings(statestore::api::EngineKind::Flink, version).count();
    assert_eq!([count_ignored((1, 20)), count_ignored((2, 0))], [1, 0]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn accepted_value_has_no_whitespace_or_special_characters(
        name in "files.open|write-batch-size|manual-compaction.min-interval|log.level|bloom-filter.bits-per-key",
        value in "[0-9]{1,3} ?(|s|mb|MB|min)|info_level|[0-9]?[ -~\n]{0,6}",
    ) {
        let tuning = build_tuning("Flink", None, json!({"settings": {format!("state.backend.rocksdb.{name}"): value}}));
        prop_assert_eq!(tuning.settings.len() + tuning.errors.len(), 1);
        for (_, normalized_value) in tuning.settings {
            prop_assert!(normalized_value.chars().all(|character| character.is_ascii_alphanumeric() || "._+-".contains(character)), "{}", normalized_value);
        }
    }

    #[test]
    fn preset_sets_no_key_twice_and_leaves_a_block_cache(
        engine in "Flink|Spark",
        preset in "Balanced|PointLookup|HeavyWrites|LowMemory",
        write_ratio in prop::option::of(0.05..0.9f64),
        priority_ratio in prop::option::of(0.01..0.9f64),
        cache_size in prop::option::of("[1-9][0-9]{2}Mi"),
    ) {
        let rocksdb = json!({"preset": preset, "writeBufferRatio": write_ratio, "highPriorityRatio": priority_ratio, "blockCacheSize": cache_size});
        let tuning = build_tuning(&engine, Some("1Gi"), rocksdb);
        let get_ratio = |suffixes: [&str; 2], default| {
            let mut matching_settings = tuning.settings.iter().filter(|(key, _)| suffixes.iter().any(|suffix| key.ends_with(suffix)));
            let ratio = matching_settings.next().map_or(default, |(_, value)| value.parse::<f64>().unwrap());
            assert_eq!(matching_settings.next(), None);
            ratio
        };
        let sum = get_ratio(["write-buffer-ratio", "writeBufferCacheRatio"], 0.5) + get_ratio(["high-prio-pool-ratio", "highPriorityPoolRatio"], 0.1);
        prop_assert!(sum < 1.0 || !tuning.errors.is_empty());
    }
}
