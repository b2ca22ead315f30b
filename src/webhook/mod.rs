//! The admission webhook. It never denies a pod: after any error, the pod is admitted unchanged.

mod certificates;
mod profiles;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    routing::{get, post},
};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, GetParams},
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
    runtime::reflector::{ObjectRef, Store},
};
use prometheus_client::metrics::histogram::Histogram;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tracing::warn;

pub use self::certificates::WebhookIdentity;
use crate::{
    api::{StateStoreProfile, decode::Decoded, names::PROFILE_LABEL},
    engine::{ConfigFiles, Role},
    mutation::{self, Constraints, MutatedPod, Platform},
};

const PORT: u16 = 9443;
/// Exceeds the API server's request size limit of 3 MiB.
const MAX_REVIEW_BYTES: usize = 8 << 20;
const API_TIMEOUT: Duration = Duration::from_millis(500);
/// An engine may create a job's ConfigMap only after the Deployment whose pod is being admitted.
const NEW_CONFIG_TIMEOUT: Duration = Duration::from_secs(3);
const CONFIG_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The operator's cache of the cluster. No method makes an API request.
pub trait ClusterView: Send + Sync {
    /// Returns whether Karpenter is installed, or `None` while that is unknown.
    fn has_karpenter(&self) -> Option<bool>;
    /// Returns the pods that have the label of `profile`.
    fn list_pods(&self, profile: &StateStoreProfile) -> Vec<Arc<Pod>>;
    /// If `mutated` requests more of `resource` than `original` and the cluster cannot grant it, returns the reason.
    fn find_denial(&self, namespace: &str, original: &Pod, mutated: &Pod, resource: &str) -> Option<String>;
}

/// The state that the operator shares with the webhook.
pub struct WebhookInputs {
    pub profiles: Store<StateStoreProfile>,
    pub cluster: Arc<dyn ClusterView>,
    pub platform: Platform,
    pub admission_seconds: Histogram,
}

struct Webhook {
    client: Client,
    inputs: WebhookInputs,
}

/// Serves until an error occurs. Uses a dedicated thread and API client, so that reconciles cannot delay admission.
pub async fn serve_webhook(inputs: WebhookInputs, identity: WebhookIdentity) -> Result<()> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("webhook".into()).spawn(|| sender.send(run_server(inputs, identity)))?;
    receiver.await?
}

/// Binds the port, which makes the operator's pod ready, only after the profiles and the certificate are loaded.
#[tokio::main(flavor = "current_thread")]
async fn run_server(inputs: WebhookInputs, identity: WebhookIdentity) -> Result<()> {
    inputs.profiles.wait_until_ready().await?;
    let client = Client::try_default().await?;
    let (tls, certificate) =
        identity.initialize_tls(&client).await.context("cannot set up the webhook's certificate")?;
    let routes = Router::new()
        .route("/mutate", post(review_pod))
        .route("/profiles", post(profiles::review_profile))
        .route("/healthz", get(async || "ok"))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(Arc::new(Webhook { client: client.clone(), inputs }));
    let listener = crate::protocol::http::bind_listener(PORT).await?.into_std()?;
    let server = axum_server::from_tcp_rustls(listener, tls.clone())?.serve(routes.into_make_service());
    tokio::select! {
        result = server => Ok(result?),
        result = identity.rotate_certificate_forever(&client, &tls, certificate) => result,
    }
}

async fn review_pod(
    State(webhook): State<Arc<Webhook>>,
    Json(review): Json<AdmissionReview<DynamicObject>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let request: AdmissionRequest<DynamicObject> = match review.try_into() {
        Ok(request) => request,
        Err(error) => return Json(AdmissionResponse::invalid(error).into_review()),
    };
    let start_time = Instant::now();
    let (mut response, warnings) = webhook.admit_pod(&request).await.unwrap_or_else(|error| {
        warn!(
            namespace = request.namespace,
            pod = request.name,
            error = format!("{error:#}"),
            "left a pod unchanged"
        );
        (AdmissionResponse::from(&request), vec![format!("the pod is not changed: {error:#}")])
    });
    response.warnings = Some(warnings.iter().map(|warning| format!("statestore: {warning}")).collect());
    webhook.inputs.admission_seconds.observe(start_time.elapsed().as_secs_f64());
    Json(response.into_review())
}

impl Webhook {
    async fn admit_pod(
        &self,
        request: &AdmissionRequest<DynamicObject>,
    ) -> Result<(AdmissionResponse, Vec<String>)> {
        let namespace = request.namespace.as_deref().context("the request has no namespace")?;
        let object = request.object.as_ref().context("the request has no pod")?;
        let name = object
            .labels()
            .get(PROFILE_LABEL)
            .with_context(|| format!("the pod has no label {PROFILE_LABEL}"))?;
        let profile = self
            .find_profile(namespace, name)
            .await
            .with_context(|| format_missing_profile_error(namespace, name))?;

        let original = serde_json::to_value(object)?;
        let config = self.fetch_job_config(namespace, &profile, &original).await;
        let mutated = self.mutate_within_capacity(namespace, &profile, &original, config.as_ref())?;
        let response =
            AdmissionResponse::from(request).with_patch(json_patch::diff(&original, &mutated.pod))?;
        Ok((response, mutated.warnings))
    }

    /// Applies `profile` without the additions that the cluster cannot grant.
    fn mutate_within_capacity(
        &self,
        namespace: &str,
        profile: &StateStoreProfile,
        original: &Value,
        config: Option<&ConfigFiles>,
    ) -> Result<MutatedPod> {
        let WebhookInputs { cluster, platform, .. } = &self.inputs;
        let has_karpenter = cluster.has_karpenter();
        let profile_pods = if has_karpenter == Some(false) { Vec::new() } else { cluster.list_pods(profile) };
        let constraints = Constraints { has_karpenter, profile_pods, ..Constraints::default() };
        let find_denial = |original: &Pod, mutated: &Pod, resource: &str| {
            cluster.find_denial(namespace, original, mutated, resource)
        };
        Ok(mutation::mutate_within_capacity(profile, original, config, platform, constraints, find_denial)?)
    }

    async fn find_profile(&self, namespace: &str, name: &str) -> Option<Arc<StateStoreProfile>> {
        if let Some(profile) = self.inputs.profiles.get(&ObjectRef::new(name).within(namespace)) {
            return Some(profile);
        }
        // A profile that was applied together with the job may not be in the cache yet.
        let profiles = Api::<Decoded<StateStoreProfile>>::namespaced(self.client.clone(), namespace);
        timeout(API_TIMEOUT, profiles.get(name)).await.ok()?.ok()?.into_valid().map(Arc::new)
    }

    /// Returns the job's ConfigMap data, or `None` after an error or a timeout. The data may contain credentials,
    /// so it is never cached.
    async fn fetch_job_config(
        &self,
        namespace: &str,
        profile: &StateStoreProfile,
        pod: &Value,
    ) -> Option<ConfigFiles> {
        let (engine, pod) = (profile.spec.engine.implementation(), Pod::deserialize(pod).ok()?);
        let member = engine.detect_member(&pod)?;
        let name = engine.find_config_map(&pod, &member)?;
        let config_maps: Api<Decoded<ConfigMap>> = Api::namespaced(self.client.clone(), namespace);
        let (parameters, fetch_timeout) = match member.role {
            Role::Coordinator => (GetParams::default(), NEW_CONFIG_TIMEOUT),
            // Read from the API server's cache, as the kubelet does when it mounts the ConfigMap for the worker.
            Role::Worker => (GetParams::any(), API_TIMEOUT),
        };
        let fetch = async {
            loop {
                match config_maps.get_with(&name, &parameters).await {
                    Err(kube::Error::Api(status)) if status.code == 404 => sleep(CONFIG_POLL_INTERVAL).await,
                    result => return result.ok()?.into_valid()?.data,
                }
            }
        };
        timeout(fetch_timeout, fetch).await.ok()?
    }
}

pub fn format_missing_profile_error(namespace: &str, name: &str) -> String {
    format!(
        "the pod's label {PROFILE_LABEL} names {name:?}, but namespace {namespace} has no such StateStoreProfile"
    )
}
