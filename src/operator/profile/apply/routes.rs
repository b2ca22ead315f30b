//! Sends routes to coordinators. A failure is logged and does not fail the reconcile, because the next reconcile sends
//! the routes again.

use std::sync::Arc;

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::time::timeout;
use tracing::{debug, warn};

use crate::{
    api::StateStoreProfile,
    operator::{Context, cache::job_views::RESPONSE_TIMEOUT, profile::plan::RouteUpdate},
    protocol::{http, route_table::build_hook_url},
};

/// Waits for at most `RESPONSE_TIMEOUT`. A coordinator that is unreachable keeps its previous routes.
pub async fn send_routes(profile: &StateStoreProfile, updates: &[RouteUpdate], context: &Context) {
    let mut requests = Vec::new();
    for update in updates {
        if let Some(table) = &update.table_to_store {
            context.route_tables.insert((profile.uid(), update.job.clone()), table.clone());
        }
        requests.extend(update.coordinators.iter().map(|pod| {
            tokio::spawn(send_table(
                context.http.clone(),
                pod.clone(),
                update.body.clone(),
                update.is_reachable,
            ))
        }));
    }
    if timeout(RESPONSE_TIMEOUT, join_all(requests)).await.is_err() {
        debug!("a coordinator has not acknowledged its routes yet; the request continues in the background");
    }
}

async fn send_table(client: reqwest::Client, coordinator: Arc<Pod>, body: String, is_reachable: bool) {
    let Ok(url) = build_hook_url(&coordinator) else { return };
    match http::send_request(client.put(url).body(body)).await {
        Err(error) if is_reachable => {
            warn!(coordinator = coordinator.name_any(), %error, "cannot send routes")
        }
        Err(error) => debug!(coordinator = coordinator.name_any(), %error, "cannot send routes yet"),
        Ok(()) => {}
    }
}
