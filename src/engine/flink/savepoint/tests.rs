use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::{
    Json, Router,
    routing::{get, post},
};
use tokio::net::TcpListener;

use super::*;
use crate::api::SavepointFormat;
use crate::protocol::http;

fn build_failed_operation(message: &str) -> Value {
    let trace = format!(
        "java.util.concurrent.CompletionException: CheckpointException: {message}\n\tat a.b(C.java:1)\n\
         Caused by: java.io.IOException: root cause\n\tat d.e(F.java:2)"
    );
    json!({"status": {"id": "COMPLETED"}, "operation": {"failure-cause": {"stack-trace": trace}}})
}

fn build_failure(failure: SavepointFailure) -> SnapshotSources {
    SnapshotSources::SavepointFailed(failure, "java.io.IOException: root cause".into())
}

/// Polls a mock JobManager that has one running job and no savepoint. Returns the result and the trigger count.
async fn poll_mock(exceptions: Value, request: &SavepointRequest<'_>) -> (SnapshotSources, usize) {
    let trigger_count = Arc::new(AtomicUsize::new(0));
    let counter = trigger_count.clone();
    let job = json!({"jid": "1f", "state": "RUNNING", "tasks": {"total": 1, "running": 1, "finished": 0}});
    let routes = Router::new()
        .route("/jobs/overview", get(Json(json!({"jobs": [job]}))))
        .route("/taskmanagers", get(Json(json!({"taskmanagers": []}))))
        .route("/jobs/1f/exceptions", get(Json(exceptions)))
        .route("/jobs/1f/savepoints", post(async move || counter.fetch_add(1, SeqCst).to_string()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let ports = json!([{"name": "rest", "containerPort": listener.local_addr().unwrap().port()}]);
    let coordinator = json!({"spec": {"containers": [{"name": "flink", "ports": ports}]}, "status": {"podIP": "127.0.0.1"}});
    tokio::spawn(axum::serve(listener, routes).into_future());

    let http = http::build_client().unwrap();
    let api = RestClient::new(&http, &serde_json::from_value(coordinator).unwrap()).unwrap();
    (poll_savepoints(&http, &api, &[], request).await.unwrap(), trigger_count.load(SeqCst))
}

fn build_request(allows_unverified_access: bool) -> SavepointRequest<'static> {
    SavepointRequest {
        attempt_id: "1".into(),
        directory: "s3://backups/snapshots/a",
        format: SavepointFormat::Native,
        interrupted_since: None,
        allows_unverified_access,
    }
}

#[test]
fn failures_are_classified_by_flinks_reason() {
    for (message, expected) in [
        ("Asynchronous task checkpoint failed.", SavepointFailure::OnWorker),
        ("Checkpoint was declined.", SavepointFailure::OnWorker),
        ("Checkpoint expired before completing.", SavepointFailure::TimedOut),
        ("Checkpoint Coordinator is suspending.", SavepointFailure::Interrupted),
        ("Checkpoint was declined (tasks not ready)", SavepointFailure::OnCoordinator),
        ("An Exception occurred while triggering the checkpoint.", SavepointFailure::OnCoordinator),
    ] {
        assert_eq!(summarize_operations(&[build_failed_operation(message)]), build_failure(expected));
    }
}

#[test]
fn most_severe_failure_of_a_session_decides_once_all_savepoints_have_ended() {
    let retryable = build_failed_operation("Trigger checkpoint failure.");
    let running = json!({"status": {"id": "IN_PROGRESS"}});
    assert_eq!(summarize_operations(&[retryable.clone(), running]), SnapshotSources::InProgress);
    let on_worker = build_failed_operation("Asynchronous task checkpoint failed.");
    assert_eq!(summarize_operations(&[retryable, on_worker]), build_failure(SavepointFailure::OnWorker));
}

#[tokio::test]
async fn savepoint_is_not_triggered_without_proof_of_access_unless_allowed() {
    let result = poll_mock(json!({}), &build_request(false)).await;
    assert!(matches!(result, (SnapshotSources::AccessUnverified(_), 0)), "{result:?}");
    assert_eq!(poll_mock(json!({}), &build_request(true)).await, (SnapshotSources::InProgress, 1));
}

#[tokio::test]
async fn interrupted_savepoint_is_not_retried_if_it_failed_a_task() {
    let request =
        SavepointRequest { interrupted_since: Timestamp::from_second(5).ok(), ..build_request(true) };
    let build_history = |timestamp: i64, message: &str| {
        let trace = format!("java.io.IOException: {message}\nCaused by: java.io.IOException: root cause");
        json!({"exceptionHistory": {"entries": [{"timestamp": timestamp, "stacktrace": trace}]}})
    };
    let task_failure = "Could not perform checkpoint 7 for operator Map";
    let expected = (build_failure(SavepointFailure::OnWorker), 0);
    assert_eq!(poll_mock(build_history(6000, task_failure), &request).await, expected);
    for history in
        [build_history(4000, task_failure), build_history(6000, "TaskManager is no longer reachable")]
    {
        assert_eq!(poll_mock(history, &request).await, (SnapshotSources::InProgress, 1));
    }
}
