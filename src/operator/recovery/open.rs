//! Creates the StateRestore of a recovery in response to a change of a pod or its node.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, runtime::reflector::ObjectRef};
use tokio::time::{sleep, timeout};

use super::incident;
use crate::{
    api::{StateRestore, StateStoreProfile},
    engine::{
        Role,
        job_pods::{JobPods, get_job_and_role},
    },
    kubernetes::{pod::PodExt, signals},
    operator::{cache::cluster::get_profile_reference, context::Context},
};

const CREATE_TIMEOUT: Duration = Duration::from_secs(5);
const CACHE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Creates a StateRestore if `pod` is a worker that is lost or about to be lost, and no recovery covers it yet.
pub async fn open_recovery(pod: &Arc<Pod>, context: &Context) -> Result<()> {
    let cache = &context.cache;
    let Some(node) = pod.node_name() else { return Ok(()) };
    if cache.find_node_signal(node).is_none() && signals::find_worker_loss_cause(pod).is_none() {
        return Ok(());
    }
    let Some(profile) = get_profile_reference(pod).and_then(|profile| cache.profiles.get(&profile)) else {
        return Ok(());
    };
    let Some((job, Role::Worker)) = get_job_and_role(&profile, pod) else { return Ok(()) };
    let pods = JobPods::group_by_job(&profile, &cache.list_pods(&profile)).remove(&job).unwrap_or_default();
    let (signal, restores) =
        (cache.signals.find_signal_for_pods(node, &pods.workers), cache.list_recoveries(&profile));
    let Some(mut restore) = incident::build_recovery(&profile, &job, &pods, pod, signal.as_ref(), &restores)
    else {
        return Ok(());
    };
    // The agent stops reporting a worker's subtasks when the pod is deleted, so they are copied into the spec now.
    if let Some(node_report) = context.agents.list_reports().get(node)
        && let Some(report) =
            node_report.find_job(&pod.namespace().unwrap_or_default(), &restore.spec.profile, &job)
    {
        incident::record_subtasks(&mut restore, report);
    }
    timeout(CREATE_TIMEOUT, create_restore(&profile, &restore, context))
        .await
        .with_context(|| format!("timed out creating StateRestore {}", restore.name_any()))?
}

/// Returns only when the cache contains `restore`. Otherwise the node's next worker would open a second recovery.
async fn create_restore(
    profile: &StateStoreProfile,
    restore: &StateRestore,
    context: &Context,
) -> Result<()> {
    if context.create_object(profile, restore).await? {
        while context.cache.restores.store.get(&ObjectRef::from_obj(restore)).is_none() {
            sleep(CACHE_POLL_INTERVAL).await;
        }
    }
    Ok(())
}
