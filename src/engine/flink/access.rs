//! Makes the TaskManagers' hooks test their write access to a directory. The protocol is in
//! `FlinkAccessProbe.java`.

use std::{net::SocketAddr, sync::Arc};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Deserialize;

use super::redaction::redact_error;
use crate::protocol::http;

const PROBE_PORT: u16 = 9753;
const MAX_CONCURRENT_PROBES: usize = 64;

/// The workers' write access, with a message that names a worker. Of several results, the greatest applies.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WriteAccess {
    Granted,
    /// The worker has no hook that serves probes, or the operator cannot connect to it.
    Unverifiable(String),
    Pending(String),
    Denied(String),
}

#[derive(Deserialize)]
struct ProbeState {
    done: bool,
    error: Option<String>,
}

/// Calls with the same `request_id` poll one probe on each worker.
pub async fn probe_workers(
    http: &reqwest::Client,
    workers: &[Arc<Pod>],
    request_id: &str,
    directory: &str,
) -> WriteAccess {
    let body = format!("{request_id}\n{directory}\n");
    let probe = async |worker: &Arc<Pod>| match http::get_pod_address(worker, PROBE_PORT) {
        Ok(address) => probe_worker(http, worker, address, &body).await,
        Err(_) => WriteAccess::Pending(format!("{} has no IP address yet", worker.name_any())),
    };
    let probes: Vec<_> = workers.iter().map(probe).collect();
    let results: Vec<_> = stream::iter(probes).buffer_unordered(MAX_CONCURRENT_PROBES).collect().await;
    let no_worker = || WriteAccess::Unverifiable("no TaskManager has the profile's label".to_owned());
    results.into_iter().max().unwrap_or_else(no_worker)
}

async fn probe_worker(http: &reqwest::Client, worker: &Pod, address: SocketAddr, body: &str) -> WriteAccess {
    let (name, uid) = (worker.name_any(), worker.uid().unwrap_or_default());
    // A paused JVM accepts the connection and sends no response, which says nothing about its hook.
    match http::fetch_json(http.put(format!("http://{address}/{uid}")).body(body.to_owned())).await {
        Ok(Some(ProbeState { done: false, .. })) => {
            WriteAccess::Pending(format!("{name} is writing a test file"))
        }
        Ok(Some(ProbeState { error: None, .. })) => WriteAccess::Granted,
        Ok(Some(ProbeState { error: Some(error), .. })) => WriteAccess::Denied(format!(
            "{name} cannot write to snapshots.location: {}",
            redact_error(&error)
        )),
        Err(error) if error.is_read_timeout() => {
            WriteAccess::Pending(format!("{name} does not respond on port {}", address.port()))
        }
        _ => WriteAccess::Unverifiable(format!("{name} serves no access probe on port {}", address.port())),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use axum::{Router, routing::put};
    use serde_json::json;
    use tokio::net::TcpListener;

    use super::*;

    async fn bind_local_port() -> (TcpListener, SocketAddr) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    fn build_worker(uid: &str) -> Pod {
        serde_json::from_value(json!({"metadata": {"name": "tm-1", "uid": uid}})).unwrap()
    }

    #[tokio::test]
    async fn only_a_finished_probe_without_error_grants_access() {
        let denied = r#"{"done":true,"error":"403 for https://key:hunter2@store/a?sig=hunter2"}"#;
        let routes = Router::new()
            .route("/granted", put(async || r#"{"done":true,"error":null}"#))
            .route("/running", put(async || r#"{"done":false,"error":null}"#))
            .route("/denied", put(async move || denied));
        let (listener, address) = bind_local_port().await;
        tokio::spawn(axum::serve(listener, routes).into_future());
        let http = http::build_client().unwrap();
        let probe = async |uid| probe_worker(&http, &build_worker(uid), address, "").await;

        assert_eq!(probe("granted").await, WriteAccess::Granted);
        assert!(matches!(probe("running").await, WriteAccess::Pending(_)));
        assert!(matches!(probe("unknown").await, WriteAccess::Unverifiable(_)));
        let expected = "tm-1 cannot write to snapshots.location: 403 for store/a";
        assert_eq!(probe("denied").await, WriteAccess::Denied(expected.into()));
        assert!(matches!(probe_workers(&http, &[], "1", "s3://b").await, WriteAccess::Unverifiable(_)));
    }

    #[tokio::test]
    async fn paused_worker_stays_pending() {
        let (_listener, address) = bind_local_port().await;
        let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        let http = builder.timeout(Duration::from_millis(200)).build().unwrap();
        let access = probe_worker(&http, &build_worker("uid"), address, "").await;
        assert!(matches!(access, WriteAccess::Pending(_)), "{access:?}");
    }
}
