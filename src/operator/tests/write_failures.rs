//! A write that fails blocks no unrelated write, and is repeated until it succeeds.

use super::*;
use crate::api::names::{ARCHIVE_JOB_LABEL, STANDBY_FOR_LABEL};

/// Defines a test for each scenario, which runs once for each fault, in a new runtime with a paused clock.
macro_rules! test_each_fault {
    ($($scenario:ident),* $(,)?) => {$(
        #[test]
        fn $scenario() {
            for fault in FAULTS {
                println!("injecting {fault:?}");
                let mut builder = tokio::runtime::Builder::new_current_thread();
                builder.enable_all().start_paused(true).build().unwrap().block_on(scenarios::$scenario(fault));
            }
        }
    )*};
}

test_each_fault!(
    failed_follower_deletion_blocks_no_other_write,
    failed_deletion_of_a_stranded_worker_is_retried,
    failed_template_write_blocks_no_other_write,
    failed_profile_status_write_is_retried,
    failed_expiry_blocks_no_other_retention_step,
    failed_restore_creation_is_retried,
    failed_restore_status_write_is_retried,
    failed_job_deletion_does_not_stall_a_requested_restore,
    failed_writes_lose_no_step_of_a_requested_restore,
    failed_job_deletion_does_not_outlast_the_snapshot_deadline,
    failed_job_creation_loses_no_step_of_a_snapshot,
);

mod scenarios {
    use super::*;

    pub async fn failed_follower_deletion_blocks_no_other_write(fault: Fault) {
        let server = create_cluster();
        for name in ["obsolete-1", "obsolete-2"] {
            put_job(&server, name, json!({STANDBY_FOR_LABEL: "orders"}), json!({}));
        }
        server.inject_fault("DELETE jobs/obsolete-1", fault);
        start_operator(&server).await;
        wait_until("the other deletion", || server.get("jobs", "obsolete-2").is_null()).await;
        let expected = if fault == Fault::Status(409) { "InForce" } else { "ApplyFailed" };
        wait_until(expected, || get_ready_reason(&server) == expected).await;

        server.clear_faults();
        wait_until("the retry", || server.list("jobs").is_empty() && get_ready_reason(&server) == "InForce")
            .await;
    }

    pub async fn failed_deletion_of_a_stranded_worker_is_retried(fault: Fault) {
        let server = create_cluster();
        server.merge(
            "nodes",
            "n1",
            json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
        );
        for name in ["stranded-1", "stranded-2"] {
            let status = json!({"phase": "Pending", "containerStatuses": null});
            put_pod(&server, &fixtures::build_worker(name, "n1"), json!({"status": status}));
        }
        server.inject_fault("DELETE pods/stranded-1", fault);
        start_operator(&server).await;
        wait_until("the other deletion", || server.get("pods", "stranded-2").is_null()).await;

        server.clear_faults();
        wait_until("the retry", || server.get("pods", "stranded-1").is_null()).await;
        assert_eq!(server.count_requests("DELETE pods/a/"), 0);
    }

    pub async fn failed_template_write_blocks_no_other_write(fault: Fault) {
        let server = create_cluster();
        put_job(&server, "obsolete", json!({STANDBY_FOR_LABEL: "orders"}), json!({}));
        server.inject_fault("PATCH configmaps/", fault);
        start_operator(&server).await;
        wait_until("the status", || {
            server.list("jobs").is_empty() && get_ready_reason(&server) == "ApplyFailed"
        })
        .await;
        assert!(server.get(PROFILES, "orders")["status"]["templates"].is_null());

        server.clear_faults();
        wait_until("the retry", || server.get(PROFILES, "orders")["status"]["templates"].is_string()).await;
    }

    pub async fn failed_profile_status_write_is_retried(fault: Fault) {
        let server = create_cluster();
        server.put(
            PROFILES,
            fixtures::build_profile(json!({"metadata": {"name": "payments", "uid": "payments"}})),
        );
        server.inject_fault("PATCH statestoreprofiles/orders", fault);
        start_operator(&server).await;
        wait_until("the other profile", || server.get(PROFILES, "payments")["status"].is_object()).await;
        wait_until("the first write", || server.count_requests("PATCH statestoreprofiles/orders") > 0).await;

        server.clear_faults();
        wait_until("the retry", || get_ready_reason(&server) == "InForce").await;
    }

    pub async fn failed_expiry_blocks_no_other_retention_step(fault: Fault) {
        let server = create_cluster_with_snapshots();
        // Retention of Spark's snapshots does not depend on a running job.
        let patch = json!({"spec": {"engine": "Spark", "snapshots": {"retention": {"count": 1}}}});
        server.merge(PROFILES, "orders", patch);
        for (name, age_seconds) in [("first", 300), ("second", 200), ("newest", 100)] {
            let patch = json!({"metadata": {"creationTimestamp": get_past_time(age_seconds)}});
            server.put(SNAPSHOTS, fixtures::build_snapshot(name, 0, patch));
        }
        server.inject_fault("PATCH statesnapshots/second", fault);
        start_operator(&server).await;
        let get_phase = |name| server.get(SNAPSHOTS, name)["status"]["phase"].clone();
        let is_pruned = |name: &str| {
            let prefix = format!("\"{name}-");
            server.list("jobs").iter().any(|job| job["spec"].to_string().contains(&prefix))
        };
        wait_until("the other expiry", || get_phase("first") == "Expired").await;
        wait_until("a second attempt", || server.count_requests("PATCH statesnapshots/second") > 1).await;
        // A conflict is temporary in a real cluster, so the prune waits for it.
        wait_until("the prune Job", || is_pruned("first") || fault == Fault::Status(409)).await;
        assert!(!is_pruned("second"));

        server.clear_faults();
        wait_until("the retry", || is_pruned("second")).await;
        assert_eq!([get_phase("second"), get_phase("newest")], ["Expired", "Ready"]);
    }

    pub async fn failed_restore_creation_is_retried(fault: Fault) {
        let server = create_cluster();
        server.put(
            PROFILES,
            fixtures::build_profile(json!({"metadata": {"name": "payments", "uid": "payments"}})),
        );
        let labels = json!({PROFILE_LABEL: "payments", "app": "pay"});
        put_pod(
            &server,
            &fixtures::build_coordinator(),
            json!({"metadata": {"name": "m", "uid": "m", "labels": labels}}),
        );
        put_pod(&server, &fixtures::build_worker("b", "n2"), json!({"metadata": {"labels": labels}}));
        server.inject_fault("POST staterestores/web", fault);
        start_operator(&server).await;
        server.merge("nodes", "n1", build_taint_patch(SPOT_TAINT));
        wait_until("the first attempt", || server.count_requests("POST staterestores/web") > 0).await;
        server.merge("nodes", "n2", build_taint_patch(SPOT_TAINT));
        let has_restore = || server.list(RESTORES).len() == 1;
        wait_with_timeout("the other profile's restore", Duration::from_secs(1), has_restore).await;

        server.clear_faults();
        wait_until("the retry", || server.list(RESTORES).len() == 2).await;
    }

    pub async fn failed_restore_status_write_is_retried(fault: Fault) {
        let server = create_cluster();
        server.merge("nodes", "n1", build_taint_patch("immediate"));
        server.inject_fault("PATCH staterestores/", fault);
        start_operator(&server).await;
        wait_until("a second attempt", || server.count_requests("PATCH staterestores/") > 1).await;
        assert_eq!(is_evicted(&server, "a"), fault != Fault::Status(409));

        server.clear_faults();
        let is_restoring = |restore: &Value| restore["status"]["phase"] == "Restoring";
        wait_until("the retry", || server.list(RESTORES).iter().any(is_restoring)).await;
        assert_eq!((server.list(RESTORES).len(), server.count_requests("POST pods/a/eviction")), (1, 1));
    }

    pub async fn failed_job_deletion_does_not_stall_a_requested_restore(fault: Fault) {
        let server = create_cluster_with_snapshots();
        server.put(RESTORES, build_resource("rollback", json!({"snapshot": {}})));
        server.inject_fault("DELETE jobs/rollback", fault);
        start_operator(&server).await;
        complete_archive_job(&server, "rollback").await;
        wait_until("Ready", || server.get(RESTORES, "rollback")["status"]["phase"] == "Ready").await;

        server.clear_faults();
        wait_until("the retry", || find_archive_job(&server, "rollback").is_none()).await;
    }

    pub async fn failed_writes_lose_no_step_of_a_requested_restore(fault: Fault) {
        let server = create_cluster_with_snapshots();
        server.put(RESTORES, build_resource("rollback", json!({"snapshot": {}})));
        server.inject_fault("POST jobs/rollback", fault);
        start_operator(&server).await;
        let expected = if fault == Fault::Status(409) { "Verifying" } else { "StoreFailing" };
        let get_reason = || get_condition(&server.get(RESTORES, "rollback"), "Restored")["reason"].clone();
        wait_until(expected, || get_reason() == expected).await;

        server.clear_faults();
        server.inject_fault("PATCH staterestores/", fault);
        complete_archive_job(&server, "rollback").await;
        sleep(Duration::from_secs(30)).await;
        assert!(find_archive_job(&server, "rollback").is_some(), "the Job's report is not recorded yet");
        server.clear_faults();
        wait_until("AwaitingJob", || get_reason() == "AwaitingJob").await;
    }

    pub async fn failed_job_deletion_does_not_outlast_the_snapshot_deadline(fault: Fault) {
        let server = create_cluster_with_snapshots();
        put_written_snapshot(&server, "manual", 7200);
        // The Job is complete, but its pod, which held the report, has been deleted.
        let status = json!({"conditions": [{"type": "Complete", "status": "True"}]});
        put_job(&server, "lost", json!({ARCHIVE_JOB_LABEL: "manual"}), status);
        server.inject_fault("DELETE jobs/lost", fault);
        start_operator(&server).await;
        wait_until("Failed", || server.get(SNAPSHOTS, "manual")["status"]["phase"] == "Failed").await;

        server.clear_faults();
        wait_until("the retry", || server.get("jobs", "lost").is_null()).await;
    }

    pub async fn failed_job_creation_loses_no_step_of_a_snapshot(fault: Fault) {
        let server = create_cluster_with_snapshots();
        put_written_snapshot(&server, "manual", 0);
        server.inject_fault("POST jobs/manual", fault);
        start_operator(&server).await;
        let expected = if fault == Fault::Status(409) { "Checking" } else { "StoreFailing" };
        let get_reason = || get_condition(&server.get(SNAPSHOTS, "manual"), "Ready")["reason"].clone();
        wait_until(expected, || get_reason() == expected).await;

        server.clear_faults();
        server.inject_fault("PATCH statesnapshots/", fault);
        complete_archive_job(&server, "manual").await;
        sleep(Duration::from_secs(30)).await;
        assert!(find_archive_job(&server, "manual").is_some(), "the Job's report is not recorded yet");
        server.clear_faults();
        wait_until("Complete", || {
            get_reason() == "Complete" && find_archive_job(&server, "manual").is_none()
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn lost_responses_cause_no_duplicate_restore_and_no_missed_eviction() {
    let server = create_cluster();
    server.merge("nodes", "n1", build_taint_patch("immediate"));
    server.inject_fault("POST staterestores/", Fault::LostResponse);
    server.inject_fault("PATCH staterestores/", Fault::LostResponse);
    start_operator(&server).await;
    wait_until("the eviction", || is_evicted(&server, "a")).await;
    sleep(Duration::from_secs(30)).await;
    assert_eq!(server.list(RESTORES).len(), 1);
}

fn create_cluster_with_snapshots() -> ApiServer {
    let server = create_cluster();
    server.merge(PROFILES, "orders", json!({"spec": {"snapshots": {"location": "s3://backups"}}}));
    server
}

fn get_ready_reason(server: &ApiServer) -> Value {
    get_condition(&server.get(PROFILES, "orders"), "Ready")["reason"].clone()
}

fn put_job(server: &ApiServer, name: &str, labels: Value, status: Value) {
    server.put(
        "jobs",
        json!({"metadata": {"name": name, "namespace": "shop", "labels": labels}, "status": status}),
    );
}

/// Stores a snapshot whose savepoint is written, and that needs only its archive Job.
fn put_written_snapshot(server: &ApiServer, name: &str, age_seconds: i64) {
    let status = json!({"phase": "Running", "sources": ["s3://backups/shop/web/snapshots/id/savepoint-1"]});
    let patch = json!({"metadata": {"creationTimestamp": get_past_time(age_seconds)}, "status": status});
    server.put(SNAPSHOTS, fixtures::build_snapshot(name, 0, patch));
}

fn find_archive_job(server: &ApiServer, owner_uid: &str) -> Option<Value> {
    server.list("jobs").into_iter().find(|job| job["metadata"]["labels"][ARCHIVE_JOB_LABEL] == owner_uid)
}

/// Waits for the Job of the object `owner_uid`, and stores a pod of it that has terminated with a report.
async fn complete_archive_job(server: &ApiServer, owner_uid: &str) {
    wait_until("the archive Job", || find_archive_job(server, owner_uid).is_some()).await;
    let job = &find_archive_job(server, owner_uid).unwrap()["metadata"];
    let report = json!({
        "id": "nightly-0123456789", "name": "nightly", "engine": "Flink", "takenAt": get_past_time(0), "nodes": 1,
        "hasRocksdbFiles": false, "parts": [["savepoint-1", 1]], "files": 1, "bytes": 1, "copiedBytes": 1,
    });
    let state = json!({"terminated": {"exitCode": 0, "message": report.to_string()}});
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job["name"], "uid": job["uid"]});
    let metadata =
        json!({"name": "archive", "namespace": "shop", "labels": job["labels"], "ownerReferences": [owner]});
    let status = json!({"phase": "Succeeded", "containerStatuses": [{"name": "archive", "state": state}]});
    server.put("pods", json!({"metadata": metadata, "spec": {}, "status": status}));
}
