//! Reconciles a StateStoreProfile in four stages: `observation`, `plan`, `apply` and `status`.

mod apply;
mod disk;
mod observation;
mod plan;
mod status;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use kube::runtime::controller::Action;

use super::Context;
use crate::api::{ProfileStatus, StateStoreProfile};

/// Checkpoints, disks and followers change without a Kubernetes event, so they are polled.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
const FAST_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub async fn reconcile_profile(profile: Arc<StateStoreProfile>, context: Arc<Context>) -> Result<Action> {
    if profile.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    context.priority_gate.wait_until_idle().await;
    let observed = observation::observe_profile(&profile, &context).await;
    let now = Timestamp::now();
    let plan = plan::plan_profile(&profile, &observed, &context.job_settings, now);
    let poll_interval = if plan.is_job_changing { FAST_POLL_INTERVAL } else { POLL_INTERVAL };
    let outcome = apply::apply_plan(&profile, &observed, &plan, &context).await;
    // The status is written even if a write failed, because the status reports that failure.
    let status = status::build_status(&profile, &observed, plan, &outcome, now);
    let status_result = publish_status(&profile, &status, &context).await;
    if status_result.is_err()
        && let Some(error) = &outcome.error
    {
        apply::log_write_error(&profile, error);
    }
    status_result?;
    outcome.error.map_or(Ok(Action::requeue(poll_interval)), Err)
}

/// Writes `status` if it differs from the stored one, and publishes an event for each new failure in it.
async fn publish_status(
    profile: &StateStoreProfile,
    status: &ProfileStatus,
    context: &Context,
) -> Result<()> {
    if profile.status.as_ref() != Some(status) && context.write_status(profile, status).await? {
        for (reason, message) in status::find_new_failures(profile.status.as_ref(), status) {
            context.events.publish_warning(profile, reason, message).await;
        }
    }
    Ok(())
}
