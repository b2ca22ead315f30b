//! Reconciles a StateSnapshot. The `schedule` module creates and expires the snapshots of a profile.
//!
//! A reconcile has two rounds of plan and apply. The first round sends the request that the stored status calls
//! for, and the second records the result. So a request is sent only after the status that leads to it is stored.

mod apply;
mod observation;
mod plan;
mod progress;
pub mod schedule;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use kube::runtime::controller::Action;

pub use self::schedule::apply_snapshot_plan;
use crate::{
    api::StateSnapshot,
    jobs::archive_job::{ArchiveJob, JobOutcome},
    operator::context::Context,
    protocol::SnapshotReport,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub async fn reconcile_snapshot(snapshot: Arc<StateSnapshot>, context: Arc<Context>) -> Result<Action> {
    let archive_job = context.cache.list_archive_jobs(&*snapshot).pop();
    let outcome = archive_job.as_ref().map(ArchiveJob::get_outcome);
    let obsolete_job = archive_job.filter(|_| plan::is_archive_job_obsolete(&snapshot, outcome.as_ref()));
    let delete_job = async {
        let Some(obsolete) = obsolete_job else { return Ok(true) };
        context.delete_object(&*obsolete.job).await
    };
    // The deadline must apply even if the Job cannot be deleted, or this snapshot would block the schedule.
    let (is_deleted, action) = tokio::join!(delete_job, update_status(&snapshot, outcome, &context));
    // A change of the Job triggers no reconcile, so a deletion that was not applied needs a requeue.
    if is_deleted? { action } else { action.map(|_| Action::requeue(POLL_INTERVAL)) }
}

async fn update_status(
    snapshot: &StateSnapshot,
    outcome: Option<JobOutcome<SnapshotReport>>,
    context: &Context,
) -> Result<Action> {
    if !snapshot.is_active() {
        return Ok(Action::await_change());
    }
    let mut observation = observation::observe_snapshot(snapshot, outcome, context);
    if let Some(request) = plan::plan_request(snapshot, &observation, Timestamp::now()) {
        apply::send_request(snapshot, request, &mut observation, context).await;
    }
    let status = progress::compute_next_status(snapshot, &observation, Timestamp::now());
    apply::write_status(snapshot, &status, context).await?;
    Ok(Action::requeue(POLL_INTERVAL))
}
