//! Requested restores: the StateRestores that users create to start a job from a snapshot.
//!
//! The modules `file_counts` and `status` also serve recoveries, which are StateRestores too.

mod apply;
mod file_counts;
mod observation;
mod progress;
mod request;
mod status;

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use kube::runtime::controller::Action;

pub(super) use self::{
    file_counts::{count_files, format_completion_message},
    status::{PhaseUpdate, ReasonChange},
};
use crate::{
    api::{RestoreRequest, StateRestore},
    jobs::archive_job::{ArchiveJob, JobOutcome},
    operator::context::Context,
    protocol::SnapshotReport,
};

const VERIFICATION_POLL_INTERVAL: Duration = Duration::from_secs(1);
const PREFETCH_POLL_INTERVAL: Duration = Duration::from_secs(2);
const JOB_DELETION_RETRY_DELAY: Duration = Duration::from_secs(1);

pub async fn reconcile_request(
    restore: &StateRestore,
    request: &RestoreRequest,
    context: &Context,
) -> Result<Action> {
    let archive_job = context.cache.list_archive_jobs(restore).pop();
    let outcome = archive_job.as_ref().map(ArchiveJob::get_outcome);
    let obsolete_job = archive_job.filter(|_| progress::is_archive_job_obsolete(restore, outcome.as_ref()));
    let delete_job = async {
        let Some(obsolete) = obsolete_job else { return Ok(true) };
        context.delete_object(&*obsolete.job).await
    };
    // The restore must progress even if its Job cannot be deleted.
    let (is_deleted, action) = tokio::join!(delete_job, update_status(restore, request, outcome, context));
    // A change of the Job triggers no reconcile, so a deletion that was not applied needs a requeue.
    if is_deleted? { action } else { action.map(|_| Action::requeue(JOB_DELETION_RETRY_DELAY)) }
}

async fn update_status(
    restore: &StateRestore,
    request: &RestoreRequest,
    outcome: Option<JobOutcome<SnapshotReport>>,
    context: &Context,
) -> Result<Action> {
    if restore.phase().is_final() {
        return Ok(Action::await_change());
    }
    let observation = observation::observe_restore(restore, outcome, context).await;
    let plan = progress::plan_restore(restore, request, &observation, Timestamp::now());
    apply::apply_plan(restore, plan, &observation, context).await?;
    let is_verified = restore.selected_snapshot().is_some();
    Ok(Action::requeue(if is_verified { PREFETCH_POLL_INTERVAL } else { VERIFICATION_POLL_INTERVAL }))
}
