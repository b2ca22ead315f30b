//! Creates the archive Job of a requested restore, and writes the restore's status.

use anyhow::Result;
use jiff::Timestamp;
use kube::ResourceExt;

use super::{
    observation::RestoreObservation,
    progress::{self, RestorePlan},
    status::ReasonChange,
};
use crate::{
    api::{StateRestore, names::build_child_name},
    jobs::archive_job::build_archive_job,
    operator::context::Context,
};

pub async fn apply_plan(
    restore: &StateRestore,
    plan: RestorePlan,
    observation: &RestoreObservation,
    context: &Context,
) -> Result<()> {
    let mut status = plan.status;
    if let Some((arguments, profile)) = plan.archive_job_arguments.zip(observation.profile.as_deref()) {
        let name = build_child_name(&restore.name_any(), "restore", &restore.uid().unwrap_or_default());
        let worker = observation.workers.first().map(|pod| &**pod);
        let job = build_archive_job(&name, restore, (profile, worker), &arguments, &context.job_settings)?;
        if let Err(error) = context.create_object(restore, &job).await {
            status = progress::describe_job_error(&format!("{error:#}")).into_status(
                restore,
                status,
                Timestamp::now(),
            );
        }
    }
    if restore.status.as_ref() != Some(&status)
        && context.write_status(restore, &status).await?
        && let Some(change) = ReasonChange::from_status(restore, &status)
    {
        change.publish_event(restore, context).await;
    }
    Ok(())
}
