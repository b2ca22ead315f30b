//! Sends the request that `plan` returns, and writes the status of a snapshot.

use anyhow::Result;
use kube::ResourceExt;

use super::{
    observation::SnapshotObservation,
    plan::{self, SnapshotRequest},
};
use crate::{
    api::{
        Reason, SnapshotPhase, SnapshotReason, SnapshotStatus, StateSnapshot, StateStoreProfile,
        names::build_child_name,
    },
    engine::{SavepointRequest, SnapshotSources, job_pods::JobPods},
    jobs::archive_job::{JobOutcome, build_archive_job},
    operator::context::Context,
};

/// Sends `request` and adds its result to `observation`, so that the next status also reports an error.
pub async fn send_request(
    snapshot: &StateSnapshot,
    request: SnapshotRequest,
    observation: &mut SnapshotObservation,
    context: &Context,
) {
    let Some(profile) = &observation.profile else { return };
    match request {
        SnapshotRequest::PollSources { directory } => {
            let savepoint =
                plan::build_savepoint_request(snapshot, profile, &observation.siblings, &directory);
            observation.sources = Some(poll_sources(profile, &observation.pods, &savepoint, context).await);
        }
        SnapshotRequest::CreateArchiveJob { arguments } => {
            let result = create_archive_job(snapshot, profile, &observation.pods, &arguments, context).await;
            observation.outcome = Some(JobOutcome::Running(result.err().map(|error| format!("{error:#}"))));
        }
    }
}

async fn poll_sources(
    profile: &StateStoreProfile,
    pods: &JobPods,
    savepoint: &SavepointRequest<'_>,
    context: &Context,
) -> Result<SnapshotSources, String> {
    let coordinator = pods.find_coordinator().ok_or("no coordinator pod is running")?;
    let workers: Vec<_> = pods.iter_live_workers().cloned().collect();
    let engine = profile.spec.engine.implementation();
    let sources = engine.poll_snapshot_sources(&context.http, coordinator, &workers, savepoint).await;
    sources.map_err(|error| error.root_cause().to_string())
}

async fn create_archive_job(
    snapshot: &StateSnapshot,
    profile: &StateStoreProfile,
    pods: &JobPods,
    arguments: &[String],
    context: &Context,
) -> Result<()> {
    let name = build_child_name(&snapshot.name_any(), "snapshot", &snapshot.id());
    let worker = pods.iter_live_workers().next().map(|pod| &**pod);
    let job = build_archive_job(&name, snapshot, (profile, worker), arguments, &context.job_settings)?;
    context.create_object(snapshot, &job).await.map(drop)
}

/// Writes `status` if it has changed, and publishes an event if its reason is a new failure or the completion.
pub async fn write_status(
    snapshot: &StateSnapshot,
    status: &SnapshotStatus,
    context: &Context,
) -> Result<()> {
    if snapshot.status.as_ref() != Some(status)
        && context.write_status(snapshot, status).await?
        && let Some(condition) = status.conditions.first()
        && let Some(reason) = SnapshotReason::from_condition(condition)
        && snapshot.condition().is_none_or(|stored| !reason.matches(stored))
    {
        if reason.is_failure() {
            context.events.publish_warning(snapshot, reason, &condition.message).await;
        } else if status.phase == SnapshotPhase::Ready {
            context.events.publish_normal(snapshot, reason, &condition.message).await;
        }
    }
    Ok(())
}
