//! Reads the state of a requested restore from the cache, the coordinator and the agents. Nothing here has a side
//! effect.

use std::{sync::Arc, time::Duration};

use anyhow::Context as _;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::time::timeout;
use tracing::debug;

use crate::{
    api::{StateRestore, StateStoreProfile},
    engine::JobView,
    jobs::archive_job::JobOutcome,
    kubernetes::pod::PodExt,
    operator::{cache::agents::NodeReports, context::Context},
    protocol::{JobReport, SnapshotReport},
};

/// Leaves time for the status write within the timeout of a reconcile.
const VIEW_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct RestoreObservation {
    pub profile: Option<Arc<StateStoreProfile>>,
    /// The job's live workers.
    pub workers: Vec<Arc<Pod>>,
    /// The name of an older requested restore of the same job, which must end first.
    pub blocking_restore: Option<String>,
    /// The state of the archive Job that verifies the snapshot. `None` if that Job does not exist.
    pub outcome: Option<JobOutcome<SnapshotReport>>,
    /// The coordinator's response, which is requested only after the snapshot is verified.
    pub view: Option<JobView>,
    pub reports: NodeReports,
}

impl RestoreObservation {
    /// Returns what the agent on `node` reports about the job of `restore`.
    pub fn find_job_report(&self, restore: &StateRestore, node: &str) -> Option<&JobReport> {
        self.reports.get(node)?.find_job(&restore.namespace()?, &restore.spec.profile, &restore.spec.job)
    }
}

pub async fn observe_restore(
    restore: &StateRestore,
    outcome: Option<JobOutcome<SnapshotReport>>,
    context: &Context,
) -> RestoreObservation {
    let Some((profile, pods)) = context.cache.find_job(restore, &restore.spec.profile, &restore.spec.job)
    else {
        return RestoreObservation { outcome, ..RestoreObservation::default() };
    };
    let live_pods = pods.select_live_pods();
    let mut view = None;
    if restore.selected_snapshot().is_some()
        && let Some(coordinator) = pods.find_coordinator()
    {
        let request =
            profile.spec.engine.implementation().fetch_job_view(&context.http, coordinator, &live_pods);
        match timeout(VIEW_TIMEOUT, request).await.context("the coordinator did not respond").flatten() {
            Ok(response) => view = Some(response),
            Err(error) => debug!(
                restore = restore.name_any(),
                error = format!("{error:#}"),
                "cannot fetch the job's state"
            ),
        }
        // The reports are fetched after the coordinator's response, so that a finished restore has final counts.
        context
            .agents
            .refresh_reports(|node| live_pods.workers.iter().any(|pod| pod.node_name() == Some(node)))
            .await;
    }
    let requests = context.cache.list_requested_restores(&profile);
    let oldest = requests.iter().find(|other| other.spec.job == restore.spec.job);
    RestoreObservation {
        blocking_restore: oldest.map(|oldest| oldest.name_any()).filter(|name| *name != restore.name_any()),
        reports: context.agents.list_reports(),
        profile: Some(profile),
        workers: live_pods.workers,
        outcome,
        view,
    }
}
