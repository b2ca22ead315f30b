//! The operator: watches the cluster, and runs the reconcilers and the webhook.

mod cache;
mod context;
mod controller;
mod http_server;
mod invalid_objects;
mod leader;
mod metrics;
mod options;
mod pod_events;
mod priority_gate;
mod profile;
mod recovery;
mod restore;
mod snapshot;
pub mod store_probe;
#[cfg(test)]
mod tests;
pub mod uninstall;
mod writes;

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result, anyhow};
use kube::{Client, runtime::controller::Action};

use self::{
    cache::triggers::TriggerReceivers,
    controller::{ControllerLimits, run_controller},
};
pub use self::{context::Context, options::Options};
use crate::{
    api::{
        StateRestore,
        names::{HOOK_JAR, RUNTIME_SOURCE},
    },
    webhook::{self, WebhookIdentity, WebhookInputs},
};

const DEFAULT_LIMITS: ControllerLimits =
    ControllerLimits { max_concurrent_reconciles: 16, retry_delay: Duration::from_secs(5) };
const RESTORE_LIMITS: ControllerLimits = ControllerLimits {
    // Exceeds the number of pods on a node, so that no job's last checkpoint waits for another job's status write.
    max_concurrent_reconciles: 128,
    // A termination notice can be as short as 10 s.
    retry_delay: Duration::from_secs(1),
};

/// Runs the operator until one of its components stops.
pub async fn run(options: Options) -> Result<()> {
    let hook_path = format!("{RUNTIME_SOURCE}/{HOOK_JAR}");
    let hook_jar = std::fs::read(&hook_path).with_context(|| format!("cannot read the hook {hook_path}"))?;
    let (context, triggers, watches) = Context::new(options, Client::try_default().await?, hook_jar)?;
    tokio::select! {
        _ = tokio::spawn(watches) => Err(anyhow!("a watch has stopped")),
        () = context.karpenter.poll_forever(&context.client) => Err(anyhow!("the Karpenter detector has stopped")),
        result = run_as_leader(&context, triggers) => result,
        result = run_webhook(&context) => result,
        result = http_server::serve_http(context.clone()) => result,
    }
}

/// Waits until this replica is the leader, and runs the controllers until it loses the lease.
async fn run_as_leader(context: &Arc<Context>, mut triggers: TriggerReceivers) -> Result<()> {
    context.cache.wait_until_ready().await?;
    let leadership = tokio::select! {
        leadership = leader::acquire_leadership(&context.client, &context.options) => leadership?,
        () = triggers.discard_all() => return Err(anyhow!("a watch has stopped")),
    };
    context.metrics.leader.set(1);
    tokio::select! {
        () = run_controllers(context, triggers) => Err(anyhow!("a controller has stopped")),
        // Returning ends the process, which cancels every reconcile immediately.
        () = leadership.wait_until_lost() => Err(anyhow!("this replica has lost the leader lease")),
    }
}

/// Runs the tasks that only the leader runs, until one of them stops.
async fn run_controllers(context: &Arc<Context>, triggers: TriggerReceivers) {
    // Without the agents' reports, the first plan would find no usable node and remove every standby.
    context.agents.refresh_all_reports().await;
    let (cache, TriggerReceivers { profiles, restores, snapshots, pods }) = (&context.cache, triggers);
    tokio::select! {
        () = run_controller(&cache.profiles, profiles, profile::reconcile_profile, DEFAULT_LIMITS, context) => {}
        () = run_controller(&cache.restores.store, restores, reconcile_restore, RESTORE_LIMITS, context) => {}
        () = run_controller(&cache.snapshots.store, snapshots, snapshot::reconcile_snapshot, DEFAULT_LIMITS, context) => {}
        () = pod_events::handle_pod_events(pods, context) => {}
        () = invalid_objects::report_forever(context) => {}
        () = context.agents.poll_forever() => {}
        () = context.rocksdb_metrics.collect_forever(cache) => {}
    }
}

/// A StateRestore is either a user's request or the operator's record of a recovery.
async fn reconcile_restore(restore: Arc<StateRestore>, context: Arc<Context>) -> Result<Action> {
    match &restore.spec.snapshot {
        Some(request) => restore::reconcile_request(&restore, request, &context).await,
        None => recovery::reconcile_recovery(&restore, &context).await,
    }
}

/// Never returns if the webhook is disabled.
async fn run_webhook(context: &Arc<Context>) -> Result<()> {
    let Some(name) = context.options.webhook.clone() else { return std::future::pending().await };
    context.cache.wait_until_ready().await?;
    let inputs = WebhookInputs {
        profiles: context.cache.profiles.clone(),
        cluster: context.clone(),
        platform: context.options.platform.clone(),
        admission_seconds: context.metrics.admission_seconds.clone(),
    };
    let identity = WebhookIdentity { name, namespace: context.options.namespace.clone() };
    webhook::serve_webhook(inputs, identity).await
}
