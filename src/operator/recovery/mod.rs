//! Recoveries: the StateRestores that the operator creates when workers are lost or their node is terminating.
//!
//! A reconcile has two rounds of observe, plan and apply. The first round prepares the job for the failover. The
//! second records the progress and evicts the workers, and needs the coordinator's response from the first.

mod apply;
mod incident;
mod loss;
mod observation;
mod open;
mod plan;
mod preemption;
mod progress;
mod takeover;

use anyhow::Result;
use jiff::Timestamp;
use kube::runtime::controller::Action;

pub use self::open::open_recovery;
use crate::{api::StateRestore, operator::context::Context};

pub async fn reconcile_recovery(restore: &StateRestore, context: &Context) -> Result<Action> {
    if restore.phase().is_final() {
        return Ok(Action::await_change());
    }
    let mut observation = observation::observe_cluster(restore, context);
    if let Some(preparation) = plan::plan_preparation(restore, &observation, Timestamp::now()) {
        observation.checkpoint = apply::apply_preparation(restore, &preparation, context).await;
    }

    observation.observe_progress(restore, context).await;
    let plan = plan::plan_recovery(restore, &observation, Timestamp::now());
    // All recoveries of a node can wait for a status write, and each would keep its job's pods in memory.
    drop(observation);
    apply::apply_plan(restore, plan, context).await
}
