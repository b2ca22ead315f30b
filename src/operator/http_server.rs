//! The operator's HTTP endpoints: `/healthz`, `/metrics` and `/disks`.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};

use super::context::Context;
use crate::{
    api::names::OPERATOR_PORT,
    protocol::{DiskReport, http},
};

/// Binds the port only after the initial lists are complete.
pub async fn serve_http(context: Arc<Context>) -> Result<()> {
    context.cache.wait_until_ready().await?;
    let routes = Router::new()
        .route("/healthz", get(async || "ok"))
        .route("/metrics", get(get_metrics))
        .route("/disks", get(list_disks))
        .with_state(context);
    Ok(axum::serve(http::bind_listener(OPERATOR_PORT).await?, routes).await?)
}

async fn get_metrics(State(context): State<Arc<Context>>) -> Result<impl IntoResponse, StatusCode> {
    let body = context.metrics.encode_text(&context.cache, &context.agents, &context.rocksdb_metrics);
    let body = body.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], body))
}

/// Returns the disk of each agent, by node name.
async fn list_disks(State(context): State<Arc<Context>>) -> Json<BTreeMap<String, DiskReport>> {
    let reports = context.agents.list_reports();
    Json(reports.into_iter().map(|(node, report)| (node, report.disk.clone())).collect())
}
