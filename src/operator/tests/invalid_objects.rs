//! A stored object that cannot be deserialized, or that holds extreme values, affects no other object.

use super::*;
use crate::{api::names::STANDBY_FOR_LABEL, operator::controller::catch_panic};

const UNSUPPORTED_TIME: &str = "9999-12-31T23:59:59Z";

fn build_invalid_restore(name: &str) -> Value {
    build_resource(name, json!({"snapshot": {"before": UNSUPPORTED_TIME}}))
}

#[tokio::test(start_paused = true)]
async fn invalid_restore_fails_at_startup_or_later_and_others_proceed() {
    let server = create_cluster();
    server.put(RESTORES, build_invalid_restore("stored"));
    server.inject_fault("PATCH staterestores/stored", Fault::Status(500));
    start_operator(&server).await;
    server.put(RESTORES, build_invalid_restore("watched"));
    server.put(RESTORES, build_resource("valid", json!({"snapshot": {"archive": "s3://backups/web"}})));
    wait_until("the valid restore", || server.get(RESTORES, "valid")["status"]["phase"] == "Verifying").await;

    server.clear_faults();
    for name in ["stored", "watched"] {
        wait_until(name, || server.get(RESTORES, name)["status"]["phase"] == "Failed").await;
        let condition = get_condition(&server.get(RESTORES, name), "Restored");
        assert_eq!(condition["reason"], "Invalid");
        assert!(condition["message"].as_str().unwrap().starts_with("spec.snapshot.before: "), "{condition}");
    }
    sleep(Duration::from_secs(10)).await;
    assert_eq!(server.count_requests("PATCH staterestores/watched"), 1);
}

#[tokio::test(start_paused = true)]
async fn invalid_profile_keeps_its_snapshots_in_use_and_recovers_when_corrected() {
    let server = create_cluster();
    let job = json!({"name": "web", "workers": 1, "workersWithJemalloc": 0, "startedFrom": ["nightly-1"]});
    server.merge(PROFILES, "orders", json!({"status": {"jobs": [job]}}));
    let context = start_operator(&server).await;
    let get_reason = || get_condition(&server.get(PROFILES, "orders"), "Ready")["reason"].clone();
    wait_until("the first status", || get_reason() == "InForce").await;

    let build_patch = |generation: i64, standby_count: i64| json!({"metadata": {"generation": generation}, "spec": {"recovery": {"standbyNodes": standby_count}}});
    server.merge(PROFILES, "orders", build_patch(4, 1 << 40));
    wait_until("the invalid status", || get_reason() == "Invalid").await;
    assert!(context.cache.profiles.is_empty());
    assert_eq!(context.cache.invalid.list_snapshots_in_use(), ["nightly-1"]);

    server.merge(PROFILES, "orders", build_patch(5, 1));
    wait_until("the corrected status", || get_reason() == "InForce").await;
}

#[tokio::test(start_paused = true)]
async fn ready_snapshot_that_becomes_invalid_gets_an_event_and_keeps_its_status() {
    let server = create_cluster();
    server.put(SNAPSHOTS, fixtures::build_snapshot("nightly", 0, json!({})));
    start_operator(&server).await;
    server.merge(SNAPSHOTS, "nightly", json!({"spec": {"scheduledFor": UNSUPPORTED_TIME}}));
    let is_expected = |event: &Value| event["reason"] == "Invalid" && event["regarding"]["name"] == "nightly";
    wait_until("the event", || server.list("events").iter().any(is_expected)).await;
    assert_eq!(server.count_requests("PATCH statesnapshots/"), 0);
}

#[tokio::test(start_paused = true)]
async fn built_in_objects_with_unsupported_times_are_still_processed() {
    let server = create_cluster();
    let managed_fields = json!([{"manager": "test", "time": UNSUPPORTED_TIME}]);
    let build_metadata = |namespace: &str| {
        let labels = json!({STANDBY_FOR_LABEL: "orders"});
        json!({"name": "extreme", "namespace": namespace, "labels": labels, "managedFields": managed_fields})
    };
    server
        .put("jobs", json!({"metadata": build_metadata("shop"), "status": {"startTime": UNSUPPORTED_TIME}}));
    server.put("limitranges", json!({"metadata": build_metadata("shop")}));
    server.put("events", json!({"metadata": build_metadata("default"), "lastTimestamp": UNSUPPORTED_TIME}));
    let status = json!({"startTime": UNSUPPORTED_TIME});
    server.merge("pods", "a", json!({"metadata": {"managedFields": managed_fields}, "status": status}));
    let taint = json!({"key": "immediate", "effect": "NoExecute", "timeAdded": UNSUPPORTED_TIME});
    server.merge("nodes", "n1", json!({"spec": {"taints": [taint]}}));

    let context = start_operator(&server).await;
    assert_eq!(context.cache.limit_ranges.len(), 1);
    wait_until("the eviction", || is_evicted(&server, "a")).await;
    wait_until("the deletion of the Job", || server.get("jobs", "extreme").is_null()).await;
    assert_eq!(context.metrics.reconcile_failures.get(), 0);
}

#[tokio::test(start_paused = true)]
async fn extreme_grace_period_does_not_distort_the_restore() {
    let server = create_cluster();
    // The deletion time minus this grace period is 1 s after the earliest `Timestamp`.
    let deleted_at = Timestamp::now();
    let grace_seconds = deleted_at.as_second() - Timestamp::MIN.as_second() - 1;
    let metadata = json!({"deletionTimestamp": deleted_at, "deletionGracePeriodSeconds": grace_seconds});
    server.merge("pods", "a", json!({"metadata": metadata}));
    put_pod(&server, &fixtures::build_worker("b", "n2"), json!({}));
    start_operator(&server).await;
    let is_restoring = |restore: &Value| restore["status"]["phase"] == "Restoring";
    wait_until("the restore", || server.list(RESTORES).iter().any(is_restoring)).await;
}

#[tokio::test(start_paused = true)]
async fn old_event_with_a_future_timestamp_is_no_signal() {
    let server = create_cluster();
    server.merge("nodes", "n1", json!({"metadata": {"creationTimestamp": get_past_time(7200)}}));
    let metadata =
        json!({"name": "notice", "namespace": "default", "creationTimestamp": get_past_time(3600)});
    let event = json!({
        "metadata": metadata, "involvedObject": {"kind": "Node", "name": "n1"},
        "reason": "SpotInterrupted", "lastTimestamp": "9000-01-01T00:00:00Z",
    });
    server.put("events", event);
    assert_eq!(start_operator(&server).await.cache.find_node_signal("n1"), None);
}

#[tokio::test]
async fn panic_in_a_reconciler_becomes_an_error() {
    assert!(catch_panic(async { Ok(Timestamp::MAX + SignedDuration::from_secs(1)) }).await.is_err());
}
