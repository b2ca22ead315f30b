//! The eviction of workers before their node terminates, also with a slow or failing coordinator.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use axum::{Json, http::StatusCode, routing::get};

use super::*;
use crate::{
    api::names::{AGENT_PORT, DO_NOT_DISRUPT_ANNOTATION},
    protocol::{DiskReport, FollowerStatus, JobReport, NodeReport},
};

const REAL_TIMEOUT: Duration = Duration::from_secs(15);

/// Returns the routes of a JobManager with one running job, whose id is `1a`, on the worker `a`.
fn build_job_manager_routes() -> Router {
    let job = json!({"jid": "1a", "state": "RUNNING", "tasks": {"total": 1, "running": 1, "finished": 0}});
    let checkpoints = json!({"latest": {"completed": {"external_path": "s3://state/orders/1a/chk-7"}}});
    let manager = json!({"id": "a", "slotsNumber": 1, "freeSlots": 0});
    let subtask = json!({"subtask": 0, "taskmanager-id": "a"});
    Router::new()
        .route("/jobs/1a", get(Json(json!({"vertices": [{"id": "2b", "parallelism": 1}]}))))
        .route("/jobs/1a/vertices/2b", get(Json(json!({"subtasks": [subtask]}))))
        .route("/jobs/overview", get(Json(json!({"jobs": [job]}))))
        .route("/taskmanagers", get(Json(json!({"taskmanagers": [manager]}))))
        .route(
            "/jobs/1a/checkpoints/config",
            get(Json(json!({"state_backend": "EmbeddedRocksDBStateBackend"}))),
        )
        .route("/jobs/1a/checkpoints", get(Json(checkpoints)))
}

/// Starts a stub agent for `n2`, whose follower has all of checkpoint 8.
async fn start_warm_agent(server: &ApiServer) {
    let follower = Some(FollowerStatus { checkpoint: Some(8), ..FollowerStatus::default() });
    let (namespace, profile, job) = ("shop".into(), "orders".into(), "web".into());
    let report = NodeReport {
        disk: DiskReport {
            is_dedicated: true,
            capacity_bytes: 1 << 40,
            free_bytes: 1 << 40,
            ..DiskReport::default()
        },
        jobs: vec![JobReport { namespace, profile, job, follower, ..JobReport::default() }],
        ..NodeReport::default()
    };
    let address = generate_loopback_address();
    let listener = TcpListener::bind((address, AGENT_PORT)).await.unwrap();
    tokio::spawn(async { axum::serve(listener, Router::new().route("/report", get(Json(report)))).await });
    let labels = json!({"app.kubernetes.io/name": "statestore", "app.kubernetes.io/component": "agent"});
    let metadata = json!({"name": "agent", "namespace": "system", "labels": labels});
    server
        .put("pods", json!({"metadata": metadata, "spec": {"nodeName": "n2"}, "status": {"podIP": address}}));
}

#[tokio::test]
async fn failed_checkpoint_poll_evicts_no_worker() {
    let (poll_count, is_complete) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let poll_state = (poll_count.clone(), is_complete.clone());
    let poll = async move || {
        poll_state.0.fetch_add(1, Ordering::Relaxed);
        let response = Json(json!({"status": {"id": "COMPLETED"}, "operation": {"checkpointId": 8}}));
        poll_state.1.load(Ordering::Relaxed).then_some(response).ok_or(StatusCode::SERVICE_UNAVAILABLE)
    };
    let server = create_cluster();
    let routes = build_job_manager_routes().route("/jobs/1a/checkpoints/{trigger}", get(poll));
    server.merge("pods", "manager", start_job_manager(routes).await);
    start_warm_agent(&server).await;
    start_operator(&server).await;
    let has_standby = || server.get(PROFILES, "orders")["status"]["jobs"][0]["standbys"][0]["node"] == "n2";
    wait_with_timeout("the standby", REAL_TIMEOUT, has_standby).await;

    server.merge("nodes", "n1", build_taint_patch(SPOT_TAINT));
    let is_decided = || poll_count.load(Ordering::Relaxed) >= 3 || is_evicted(&server, "a");
    wait_with_timeout("three failed polls", REAL_TIMEOUT, is_decided).await;
    assert!(!is_evicted(&server, "a"));
    is_complete.store(true, Ordering::Relaxed);
    wait_with_timeout("the eviction", REAL_TIMEOUT, || is_evicted(&server, "a")).await;
}

#[tokio::test]
async fn unresponsive_coordinator_delays_neither_its_profile_nor_the_eviction() {
    let server = create_cluster();
    server.merge(
        "pods",
        "manager",
        start_job_manager(Router::new().fallback(std::future::pending::<()>)).await,
    );
    server.merge("nodes", "n1", build_taint_patch("immediate"));
    start_operator(&server).await;
    // One request to the coordinator times out after 5 s.
    let is_done = || server.get(PROFILES, "orders")["status"].is_object() && is_evicted(&server, "a");
    wait_with_timeout("the status and the eviction", Duration::from_millis(4500), is_done).await;
}

#[tokio::test]
async fn late_response_of_a_slow_coordinator_reaches_the_status() {
    let server = create_cluster();
    let request_count = Arc::new(AtomicUsize::new(0));
    let counter = request_count.clone();
    let respond_slowly = async move || {
        counter.fetch_add(1, Ordering::Relaxed);
        sleep(Duration::from_millis(1500)).await;
        Json(json!({}))
    };
    let routes = build_job_manager_routes().route("/config", get(respond_slowly));
    server.merge("pods", "manager", start_job_manager(routes).await);
    start_operator(&server).await;
    let has_directory =
        || server.get(PROFILES, "orders")["status"]["jobs"][0]["checkpointFolders"].is_array();
    wait_with_timeout("the checkpoint directory", Duration::from_millis(5500), has_directory).await;

    server.delete("pods", "a");
    let is_polled_again = || request_count.load(Ordering::Relaxed) > 1;
    wait_with_timeout("a poll after the loss of a worker", Duration::from_secs(3), is_polled_again).await;
}

#[tokio::test]
async fn failed_eviction_is_retried() {
    let server = create_cluster();
    put_pod(&server, &fixtures::build_worker("b", "n1"), json!({}));
    server.merge("nodes", "n1", build_taint_patch("immediate"));
    server.inject_fault("POST pods/a/eviction", Fault::Status(500));
    start_operator(&server).await;
    wait_with_timeout("the other eviction", REAL_TIMEOUT, || is_evicted(&server, "b")).await;
    server.clear_faults();
    wait_with_timeout("the retry", REAL_TIMEOUT, || is_evicted(&server, "a")).await;
    assert_eq!(server.count_requests("POST pods/b/eviction"), 1);
}

#[tokio::test(start_paused = true)]
async fn workers_are_evicted_again_from_a_recreated_or_rebooted_node_with_the_same_taint() {
    let server = create_cluster();
    server.merge("nodes", "n1", build_taint_patch("immediate"));
    start_operator(&server).await;
    wait_until("the first eviction", || is_evicted(&server, "a")).await;

    put_pod(&server, &fixtures::build_worker("same-node", "n1"), json!({}));
    sleep(Duration::from_secs(10)).await;
    assert!(!is_evicted(&server, "same-node"));
    server.delete("pods", "same-node");

    let patches =
        [json!({"metadata": {"uid": "recreated"}}), json!({"status": {"nodeInfo": {"bootID": "2"}}})];
    for (worker, patch) in ["b", "c"].into_iter().zip(patches) {
        server.merge("nodes", "n1", patch);
        sleep(Duration::from_secs(10)).await;
        put_pod(&server, &fixtures::build_worker(worker, "n1"), json!({}));
        wait_until(worker, || is_evicted(&server, worker)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn do_not_disrupt_worker_stays_on_a_deleted_node_until_a_spot_interruption() {
    let server = create_cluster();
    server.merge("pods", "a", json!({"metadata": {"annotations": {DO_NOT_DISRUPT_ANNOTATION: "true"}}}));
    put_pod(&server, &fixtures::build_worker("unprotected", "n2"), json!({}));
    let metadata = json!({
        "creationTimestamp": get_past_time(3600), "deletionTimestamp": get_past_time(300),
        "finalizers": ["karpenter.sh/termination"],
    });
    for node in ["n1", "n2"] {
        server.merge("nodes", node, json!({"metadata": metadata}));
    }
    start_operator(&server).await;
    wait_until("the eviction from n2", || is_evicted(&server, "unprotected")).await;
    sleep(Duration::from_secs(10)).await;
    assert!(!is_evicted(&server, "a"));
    assert!(
        server.list(RESTORES).iter().any(|restore| restore["status"]["signal"]["severity"] == "Advisory")
    );
    let profile = server.list("statestoreprofiles").remove(0);
    let nodes = profile["status"]["nodes"].as_array().unwrap();
    let is_terminating =
        |name: &str| nodes.iter().any(|node| node["name"] == name && !node["doomedBy"].is_null());
    assert!(is_terminating("n2") && !is_terminating("n1"), "{nodes:?}");

    let metadata = json!({"name": "notice", "namespace": "default", "creationTimestamp": get_past_time(115)});
    let node = json!({"kind": "Node", "name": "n1"});
    server.put("events", json!({"metadata": metadata, "involvedObject": node, "reason": "SpotInterrupted"}));
    wait_until("the eviction from n1", || is_evicted(&server, "a")).await;
}
