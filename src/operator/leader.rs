//! Leader election. Only the leader runs the controllers, and every replica serves the webhook.

use anyhow::Result;
use kube::Client;
use kube_lease_manager::{LeaseCreateMode, LeaseManagerBuilder};
use tokio::sync::watch;
use tracing::{info, warn};

use super::options::Options;
use crate::api::names::OPERATOR_NAME;

/// The maximum time for which a crashed leader blocks its successor.
const LEASE_SECONDS: u64 = 10;
const RENEW_BEFORE_SECONDS: u64 = 6;

pub struct Leadership {
    is_leader: watch::Receiver<bool>,
}

/// Waits until this replica holds the lease.
pub async fn acquire_leadership(client: &Client, options: &Options) -> Result<Leadership> {
    let manager = LeaseManagerBuilder::new(client.clone(), OPERATOR_NAME)
        .with_namespace(&options.namespace)
        .with_identity(&options.replica)
        .with_duration(LEASE_SECONDS)
        .with_grace(RENEW_BEFORE_SECONDS)
        // The chart creates the Lease, so that uninstalling the chart deletes it.
        .with_create_mode(LeaseCreateMode::UseExistent);
    let (mut is_leader, _renewal_task) = manager.build().await?.watch().await;
    is_leader.wait_for(|is_leader| *is_leader).await?;
    info!(replica = options.replica, "acquired the leader lease");
    Ok(Leadership { is_leader })
}

impl Leadership {
    pub async fn wait_until_lost(mut self) {
        if self.is_leader.wait_for(|is_leader| !is_leader).await.is_err() {
            warn!("the task that renews the leader lease has stopped");
        }
    }
}
