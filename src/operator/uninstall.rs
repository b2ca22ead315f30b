//! The cleanup that runs before the agents are deleted. A pod cannot terminate without the agent that mounted its
//! volume.

use std::{fmt::Debug, future::ready, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use k8s_openapi::api::{
    apps::v1::Deployment,
    batch::v1::Job,
    core::v1::{Node, Pod},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
    runtime::watcher::{Config, Event, watcher},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::writes::{ignore_conflict_or_not_found, send_write};
use crate::{
    api::{decode::Decoded, names::*},
    kubernetes::pod::PodExt,
    mutation::has_agent_volume,
};

const TERMINATION_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The maximum number of pod names in an error message.
const MAX_LISTED_PODS: usize = 10;

#[derive(clap::Args)]
pub struct Options {
    /// The operator's namespace
    #[arg(long)]
    namespace: String,
}

pub async fn run(Options { namespace }: Options) -> Result<()> {
    let client = Client::try_default().await?;
    ensure_volumes_unused(&client).await?;
    wait_until_unmounted(&client, PROFILE_LABEL).await?;

    let deployments = Api::<Deployment>::namespaced(client.clone(), &namespace);
    let replica_count = match deployments.get_scale(OPERATOR_NAME).await {
        Err(kube::Error::Api(status)) if status.code == 404 => 0,
        scale => scale?.spec.and_then(|spec| spec.replicas).unwrap_or(0),
    };
    let cleanup = async {
        // A running operator would recreate its Jobs.
        scale_operator(&deployments, 0).await?;
        wait_until_no_pods(&Api::namespaced(client.clone(), &namespace), OPERATOR_LABELS, |_| true).await?;
        // The webhook may have mutated more pods since the first check.
        ensure_volumes_unused(&client).await?;
        delete_jobs(&client).await?;
        wait_until_unmounted(&client, STANDBY_FOR_LABEL).await?;
        reset_nodes(&client).await
    };
    let result = cleanup.await;
    if result.is_err() {
        scale_operator(&deployments, replica_count).await?;
    }
    result
}

async fn ensure_volumes_unused(client: &Client) -> Result<()> {
    let get_name_if_mounted = |pod: Pod| {
        (pod.is_live() && has_agent_volume(&pod))
            .then(|| format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any()))
    };
    let names = list_objects(&Api::all(client.clone()), PROFILE_LABEL, get_name_if_mounted).await?;
    ensure!(
        names.is_empty(),
        "cannot uninstall statestore, because pods use its volumes and cannot terminate without its agents: {}{}. \
         Stop their jobs, or restart them without the label {PROFILE_LABEL}, and uninstall again",
        names[..names.len().min(MAX_LISTED_PODS)].join(", "),
        if names.len() > MAX_LISTED_PODS { ", and more" } else { "" },
    );
    Ok(())
}

async fn scale_operator(deployments: &Api<Deployment>, replica_count: i32) -> Result<bool> {
    let patch = Patch::Merge(json!({"spec": {"replicas": replica_count}}));
    ignore_conflict_or_not_found(
        deployments.patch_scale(OPERATOR_NAME, &PatchParams::default(), &patch).await,
    )
}

/// Deletes the follower, placeholder and archive Jobs in all namespaces.
async fn delete_jobs(client: &Client) -> Result<()> {
    for label in [STANDBY_FOR_LABEL, PLACEHOLDER_FOR_LABEL, ARCHIVE_JOB_LABEL] {
        for metadata in list_objects(&Api::all(client.clone()), label, |job: Job| Some(job.metadata)).await? {
            let jobs = Api::<Job>::namespaced(client.clone(), &metadata.namespace.unwrap_or_default());
            send_write(jobs.delete(&metadata.name.unwrap_or_default(), &DeleteParams::background())).await?;
        }
    }
    Ok(())
}

/// Removes `NODE_ID_LABEL` and `DISK_RESOURCE` from every node.
async fn reset_nodes(client: &Client) -> Result<()> {
    let nodes = Api::<Decoded<Node>>::all(client.clone());
    let get_name_if_modified = |node: Node| {
        let capacity = node.status.as_ref().and_then(|status| status.capacity.as_ref());
        let has_disk = capacity.is_some_and(|capacity| capacity.contains_key(DISK_RESOURCE));
        (has_disk || node.labels().contains_key(NODE_ID_LABEL)).then(|| node.name_any())
    };
    let patch = Patch::Merge(json!({
        "metadata": {"labels": {NODE_ID_LABEL: null}},
        "status": {"capacity": {DISK_RESOURCE: null}, "allocatable": {DISK_RESOURCE: null}},
    }));
    for node_name in list_objects(&nodes, "", get_name_if_modified).await? {
        ignore_conflict_or_not_found(nodes.patch_status(&node_name, &PatchParams::default(), &patch).await)?;
    }
    Ok(())
}

/// Waits until no pod that has `label` mounts an agent's volume on a ready node.
async fn wait_until_unmounted(client: &Client, label: &str) -> Result<()> {
    let get_name_if_ready = |node: Node| {
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        conditions
            .any(|condition| condition.type_ == "Ready" && condition.status == "True")
            .then(|| node.name_any())
    };
    // On a node that is not ready, no agent would unmount a volume.
    let ready_nodes = list_objects(&Api::all(client.clone()), "", get_name_if_ready).await?;
    let is_mounted = |pod: &Pod| {
        // A terminated pod is already unmounted, unless it is still being deleted.
        (pod.is_live() || pod.metadata.deletion_timestamp.is_some())
            && has_agent_volume(pod)
            && ready_nodes.iter().any(|node| pod.node_name() == Some(node))
    };
    wait_until_no_pods(&Api::all(client.clone()), label, is_mounted).await
}

/// Waits until no pod matches both `label_selector` and `predicate`.
async fn wait_until_no_pods(
    pods: &Api<Decoded<Pod>>,
    label_selector: &str,
    predicate: impl Fn(&Pod) -> bool,
) -> Result<()> {
    let mut remaining_pods = Vec::new();
    let poll = async {
        loop {
            remaining_pods =
                list_objects(pods, label_selector, |pod| predicate(&pod).then(|| pod.name_any())).await?;
            if remaining_pods.is_empty() {
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
        }
    };
    let result = timeout(TERMINATION_TIMEOUT, poll).await;
    result.with_context(|| {
        let (seconds, names) = (TERMINATION_TIMEOUT.as_secs(), remaining_pods.join(", "));
        format!("pods did not terminate within {seconds} s: {names}; delete them, and uninstall again")
    })?
}

/// Lists the valid objects page by page, and retains only the values that `map_object` returns.
async fn list_objects<K, T>(
    api: &Api<Decoded<K>>,
    label_selector: &str,
    map_object: impl Fn(K) -> Option<T>,
) -> Result<Vec<T>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let values = watcher(api.clone(), Config::default().labels(label_selector).page_size(100))
        .try_take_while(|event| ready(Ok(!matches!(event, Event::InitDone))))
        .try_filter_map(|event| match event {
            Event::InitApply(object) => ready(Ok(object.into_valid().and_then(&map_object))),
            _ => ready(Ok(None)),
        });
    Ok(values.try_collect().await?)
}
