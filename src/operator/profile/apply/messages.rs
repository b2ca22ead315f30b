//! Sends commands to followers and checkpoint requests to coordinators. A failure does not fail the reconcile, because
//! the next reconcile sends the message again.

use std::sync::Arc;

use tracing::warn;

use crate::{
    api::StateStoreProfile,
    operator::{
        Context,
        profile::{
            observation::ProfileObservation,
            plan::{FollowerCommand, ProfilePlan},
        },
    },
};

/// Triggers one successor of each outdated checkpoint, without waiting for it.
pub fn spawn_checkpoint_requests(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
    plan: &ProfilePlan,
    context: &Context,
) {
    for (job, checkpoint_id) in plan.outdated_checkpoints.clone() {
        let Some(coordinator) = observed.jobs.get(&job).and_then(|pods| pods.find_coordinator().cloned())
        else {
            continue;
        };
        let (engine, http) = (profile.spec.engine.implementation(), context.http.clone());
        tokio::spawn(async move {
            if let Err(error) =
                engine.trigger_checkpoint(&http, &coordinator, &format!("rebalance-{checkpoint_id}")).await
            {
                warn!(job, error = format!("{error:#}"), "cannot trigger the checkpoint for a rebalance");
            }
        });
    }
}

/// Does not wait for the responses: every follower gets a command, and a dead node's timeout would delay a recovery.
pub fn spawn_follower_commands(profile: &Arc<StateStoreProfile>, plan: &ProfilePlan, context: &Arc<Context>) {
    for FollowerCommand { job, node, command } in plan.commands.iter().cloned() {
        let (profile, context) = (profile.clone(), context.clone());
        tokio::spawn(async move {
            context.agents.send_command(&profile, &job, &command, |name| name == node).await
        });
    }
}
