//! Sends the requests and writes that `plan` returns. Every side effect of a recovery's reconcile is here.

use std::time::Duration;

use anyhow::Result;
use futures::future::{join, join_all};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, runtime::controller::Action};
use tokio::time::timeout;
use tracing::warn;

use super::plan::{Preparation, RecoveryPlan, RecoveryUpdate};
use crate::{
    api::{EventReason, StateRestore},
    engine::CheckpointProgress,
    kubernetes::eviction,
    operator::{
        context::Context,
        restore::ReasonChange,
        writes::{ignore_conflict_or_not_found, run_with_timeout},
    },
    protocol::AgentCommand,
};

/// How long evictions wait for the status write that records them.
const EVICTION_STATUS_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns the progress of the checkpoint, or `NotTaken` if `preparation` triggers none.
pub async fn apply_preparation(
    restore: &StateRestore,
    preparation: &Preparation,
    context: &Context,
) -> CheckpointProgress {
    let Preparation { profile, standby_nodes, checkpoint, .. } = preparation;
    let is_standby = |node: &str| standby_nodes.iter().any(|standby| standby == node);
    let mut progress =
        checkpoint.as_ref().map_or(CheckpointProgress::NotTaken, |request| request.last_known_progress);

    let unthrottle =
        context.agents.send_command(profile, &restore.spec.job, &AgentCommand::Unthrottle, is_standby);
    let trigger_checkpoint = async {
        let Some(request) = checkpoint else { return };
        let (engine, request_id) = (profile.spec.engine.implementation(), restore.uid().unwrap_or_default());
        match engine.trigger_checkpoint(&context.http, &request.coordinator, &request_id).await {
            Ok(response) => progress = response,
            Err(error) => warn!(
                restore = restore.name_any(),
                error = format!("{error:#}"),
                "cannot trigger or poll the checkpoint"
            ),
        }
        // These reports show whether the checkpoint is cached. Fetching them must not exceed the timeout either.
        context.agents.refresh_reports(is_standby).await;
    };
    if timeout(preparation.timeout, join(unthrottle, trigger_checkpoint)).await.is_err() {
        warn!(restore = restore.name_any(), timeout = ?preparation.timeout, "the coordinator or an agent timed out");
    }
    progress
}

pub async fn apply_plan(restore: &StateRestore, plan: RecoveryPlan, context: &Context) -> Result<Action> {
    match plan {
        RecoveryPlan::Update(update) => {
            apply_update(restore, &update, context).await.map(|()| Action::requeue(update.requeue_delay))
        }
        RecoveryPlan::Delete => context.delete_object(restore).await.map(|_| Action::await_change()),
    }
}

/// Writes the status before it evicts, so that a restarted operator does not evict the replacements too.
async fn apply_update(restore: &StateRestore, update: &RecoveryUpdate, context: &Context) -> Result<()> {
    let RecoveryUpdate { status, workers_to_evict, .. } = update;
    let write_result = if restore.status.as_ref() == Some(status) {
        Ok(true)
    } else if workers_to_evict.is_empty() {
        context.write_status(restore, status).await
    } else {
        run_with_timeout(EVICTION_STATUS_TIMEOUT, context.write_status(restore, status)).await.flatten()
    };
    // A conflict means that the plan is outdated. After an error, the plan and the node's deadline still apply.
    if !matches!(write_result, Ok(false)) {
        join_all(workers_to_evict.iter().map(|pod| evict_worker(restore, pod, context))).await;
    }
    if write_result? && let Some(change) = ReasonChange::from_status(restore, status) {
        if status.phase.is_final() {
            context.metrics.count_recovery(status);
        }
        change.publish_event(restore, context).await;
    }
    Ok(())
}

/// If a disruption budget rejects every retry of the eviction, the worker runs until its node is drained.
async fn evict_worker(restore: &StateRestore, pod: &Pod, context: &Context) {
    let name = pod.name_any();
    match eviction::evict_pod(&context.get_api(pod), pod).await.and_then(ignore_conflict_or_not_found) {
        Ok(_) => {
            let note = format!("evicted {name} before its node terminates");
            context.events.publish_normal(restore, EventReason::WorkerMoved, &note).await;
        }
        Err(error) => {
            let note = format!("cannot evict {name}: {error}");
            context.events.publish_warning(restore, EventReason::WorkerNotMoved, &note).await;
        }
    }
}
