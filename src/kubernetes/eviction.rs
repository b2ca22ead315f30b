//! Removes a pod through the eviction API, which respects PodDisruptionBudgets.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, EvictParams, Preconditions},
};

/// Without a timeout, the client keeps retrying an eviction that a PodDisruptionBudget rejects.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(3);

/// Evicts `pod` by uid, and not a later pod of the same name. The outer error is a timeout, and the inner result is
/// the API server's response.
pub async fn evict_pod(pods: &Api<Pod>, pod: &Pod) -> Result<kube::Result<()>> {
    let delete_options =
        DeleteParams::default().preconditions(Preconditions { uid: pod.uid(), resource_version: None });
    let parameters = EvictParams { delete_options: Some(delete_options), ..EvictParams::default() };
    let response = tokio::time::timeout(EVICTION_TIMEOUT, pods.evict(&pod.name_any(), &parameters)).await;
    Ok(response.context("the eviction timed out; a disruption budget may be blocking it")?.map(drop))
}
