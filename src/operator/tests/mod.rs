//! Runs the watches and the reconcilers against a fake API server.
//!
//! A test with a paused clock waits for no timeout in real time. A test with a stub HTTP server needs the real clock,
//! because the paused one advances while a socket is awaited.

mod api_server;
mod invalid_objects;
mod preemption;
mod write_failures;

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use axum::Router;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    time::{Instant, sleep, timeout},
};

use self::api_server::{ApiServer, Fault};
use super::{Context, Options, controller::RECONCILE_TIMEOUT, run_controllers};
use crate::{api::names::PROFILE_LABEL, fixtures, protocol::route_table::COORDINATOR_HOOK_PORT};

const PROFILES: &str = "statestoreprofiles";
const RESTORES: &str = "staterestores";
const SNAPSHOTS: &str = "statesnapshots";
const SPOT_TAINT: &str = "aws-node-termination-handler/spot-itn";
const FAULTS: [Fault; 4] = [Fault::Status(403), Fault::Status(409), Fault::Status(500), Fault::Timeout];

/// Returns a server that has the profile `orders` and its job `web`.
/// The coordinator `manager` runs on `n0`, and the worker `a` on `n1`.
fn create_cluster() -> ApiServer {
    let server = ApiServer::default();
    server.put(PROFILES, fixtures::build_profile(json!({})));
    for node in ["n0", "n1", "n2"] {
        server.put("nodes", &*fixtures::build_node_with(node, json!({})));
    }
    put_pod(&server, &fixtures::build_coordinator(), json!({}));
    put_pod(&server, &fixtures::build_worker("a", "n1"), json!({}));
    server
}

/// Stores `pod` with the label of the profile `orders`, and then merges `patch` into it.
fn put_pod(server: &ApiServer, pod: &k8s_openapi::api::core::v1::Pod, patch: Value) {
    let mut pod = json!(pod);
    let metadata = json!({"labels": {PROFILE_LABEL: "orders"}, "creationTimestamp": get_past_time(3600)});
    json_patch::merge(&mut pod, &json!({"metadata": metadata}));
    json_patch::merge(&mut pod, &patch);
    server.put("pods", pod);
}

fn get_past_time(seconds_ago: i64) -> Timestamp {
    Timestamp::now() - SignedDuration::from_secs(seconds_ago)
}

fn build_taint_patch(key: &str) -> Value {
    json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}})
}

/// Returns a restore or a snapshot of the job `web`.
fn build_resource(name: &str, mut spec: Value) -> Value {
    json_patch::merge(&mut spec, &json!({"profile": "orders", "job": "web"}));
    json!({"metadata": {"name": name, "namespace": "shop", "uid": name}, "spec": spec})
}

/// Starts the watches and the leader's controllers. They stop with the test's runtime.
async fn start_operator(server: &ApiServer) -> Arc<Context> {
    let mut signals =
        crate::api::yaml::parse_documents(include_str!("../../../charts/statestore/signals.yaml")).unwrap();
    signals[0]["immediate"] = json!({"severity": "Imminent", "taint": "immediate", "noticeSeconds": 0});
    let signals = signals[0].to_string().parse().unwrap();
    let options =
        Options { namespace: "system".into(), image: "statestore".into(), signals, ..Options::default() };
    let (context, triggers, watches) = Context::new(options, server.create_client(), Vec::new()).unwrap();
    tokio::spawn(watches);
    let ready = timeout(Duration::from_secs(10), context.cache.wait_until_ready()).await;
    ready.expect("the initial lists did not complete").unwrap();
    let controller_context = context.clone();
    tokio::spawn(async move { run_controllers(&controller_context, triggers).await });
    context
}

/// The timeout is shorter than that of a reconcile, so a reconcile that hangs fails the test.
async fn wait_until(description: &str, predicate: impl FnMut() -> bool) {
    wait_with_timeout(description, RECONCILE_TIMEOUT - Duration::from_secs(5), predicate).await;
}

async fn wait_with_timeout(description: &str, max_duration: Duration, mut predicate: impl FnMut() -> bool) {
    let deadline = Instant::now() + max_duration;
    while !predicate() {
        assert!(Instant::now() < deadline, "timed out after {max_duration:?} waiting for {description}");
        sleep(Duration::from_millis(50)).await;
    }
}

/// The ports of agents and hooks are fixed, so each stub binds a separate loopback address.
fn generate_loopback_address() -> Ipv4Addr {
    Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}

/// Serves `routes` on the loopback interface, with a hook port that returns 404. Returns the patch that makes a
/// JobManager's pod point to them.
async fn start_job_manager(routes: Router) -> Value {
    let address = generate_loopback_address();
    let hook_listener = TcpListener::bind((address, COORDINATOR_HOOK_PORT)).await.unwrap();
    tokio::spawn(async { axum::serve(hook_listener, Router::new()).await });
    let listener = TcpListener::bind((address, 0)).await.unwrap();
    let ports = json!([{"name": "rest", "containerPort": listener.local_addr().unwrap().port()}]);
    tokio::spawn(async { axum::serve(listener, routes).await });
    let container = json!({"name": "flink", "args": ["jobmanager"], "ports": ports});
    json!({"spec": {"containers": [container]}, "status": {"podIP": address}})
}

fn get_condition(object: &Value, condition_type: &str) -> Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == condition_type).cloned().unwrap_or_default()
}

fn is_evicted(server: &ApiServer, pod: &str) -> bool {
    server.get("pods", pod)["metadata"]["deletionTimestamp"].is_string()
}
