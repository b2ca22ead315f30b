//! The agent's HTTP API: reports and commands for the operator, and probes for the kubelet.

use std::{
    io::ErrorKind,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::Result;
use axum::{
    Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, Path, Request, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::{Next, from_fn_with_state},
    response::Response,
    routing::{get, put},
};
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::{request::JobKey, state::Agent};
use crate::{
    api::names::AGENT_PORT,
    protocol::{AgentCommand, COMMAND_ROUTE, MAX_COMMAND_BYTES, NodeReport, REPORT_PATH, Versioned, http},
};

type ErrorResponse = (StatusCode, String);

pub async fn serve(agent: Arc<Agent>) -> Result<()> {
    let routes = Router::new()
        .route(REPORT_PATH, get(handle_report))
        .route(COMMAND_ROUTE, put(handle_command).layer(DefaultBodyLimit::max(MAX_COMMAND_BYTES)))
        .route_layer(from_fn_with_state(agent.clone(), authorize_request))
        .route("/readyz", get(async |agent| handle_report(agent).await.map(drop)))
        .route("/healthz", get(async || "ok"))
        .with_state(agent);
    Ok(axum::serve(http::bind_listener(AGENT_PORT).await?, routes).await?)
}

/// Requires the pod's uid as the bearer token, because not every network enforces the chart's NetworkPolicy.
async fn authorize_request(
    State(agent): State<Arc<Agent>>,
    request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    // Digests are compared, so that the response time reveals nothing about the token.
    let header_digest = request.headers().get(AUTHORIZATION).map(Sha256::digest);
    if header_digest != Some(Sha256::digest(format!("Bearer {}", agent.options.pod_uid))) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    Ok(next.run(request).await)
}

async fn handle_report(
    State(agent): State<Arc<Agent>>,
) -> Result<Json<Versioned<NodeReport>>, ErrorResponse> {
    if !agent.is_registered.load(Relaxed) {
        return Err((StatusCode::SERVICE_UNAVAILABLE, "the kubelet has not registered the driver".into()));
    }
    match spawn_blocking(move || agent.build_report()).await.unwrap_or_else(|error| Err(error.into())) {
        Ok(report) => Ok(Json(Versioned::new(report))),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    }
}

async fn handle_command(
    State(agent): State<Arc<Agent>>,
    Path([namespace, profile, job, file]): Path<[String; 4]>,
    body: Bytes,
) -> Result<StatusCode, ErrorResponse> {
    let reject = |message| (StatusCode::BAD_REQUEST, message);
    let job_key = JobKey::new(&namespace, &profile, &job).map_err(reject)?;
    let control_file = file.parse().map_err(|_| reject(format!("unknown control file {file:?}")))?;
    let command = AgentCommand::decode_body(control_file, &body)
        .map_err(|error| reject(format!("invalid body for {file}: {error}")))?;
    let write = spawn_blocking(move || agent.directories.write_control_file(&job_key, &command));
    match write.await.unwrap_or_else(|error| Err(error.into())) {
        Ok(()) => Ok(StatusCode::NO_CONTENT),
        // No pod of the job has mounted its volume on this node yet.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(StatusCode::NOT_FOUND),
        Err(error) => {
            warn!(namespace, profile, job, file, %error, "cannot write a control file");
            Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
        }
    }
}
