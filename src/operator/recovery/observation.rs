//! Reads the state of a recovery from the cache, the coordinator and the agents. Nothing here has a side effect.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tracing::debug;

use crate::{
    api::{JobStatus, RestorePhase, Signal, StateRestore, StateStoreProfile},
    engine::{CheckpointProgress, job_pods::JobPods},
    kubernetes::pod::PodExt,
    operator::context::Context,
    protocol::{FollowerStatus, HookStatus},
};

/// Where the state of a lost worker is restored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FailoverStrategy {
    /// On a replacement or a spare worker, which the job waits for.
    #[default]
    Replace,
    /// On the surviving workers, without waiting for a new pod.
    Redistribute,
}

#[derive(Default)]
pub struct RecoveryObservation {
    /// `None` if the profile was deleted.
    pub profile: Option<Arc<StateStoreProfile>>,
    pub failover_strategy: FailoverStrategy,
    pub pods: JobPods,
    /// The current signal of the incident's node.
    pub signal: Option<Signal>,
    /// All recoveries of the profile, oldest first.
    pub restores: Vec<Arc<StateRestore>>,
    /// Whether the job is absent from the profile's status, which happens two minutes after its last pod is deleted.
    pub has_job_ended: bool,
    /// The names of the workers that the profile's status lists as spares.
    pub spare_workers: Vec<String>,
    /// The job's standby nodes that are not terminating.
    pub standby_nodes: Vec<String>,

    /// The state of the checkpoint that the `Preparation` triggered.
    pub checkpoint: CheckpointProgress,

    /// For each entry of `standby_nodes`, the status of its follower.
    pub followers: Vec<Option<FollowerStatus>>,
    /// The names of the workers that run no task. `None` unless the phase is `Restoring` and every task is running.
    pub idle_workers: Option<BTreeSet<String>>,
    /// By pod uid, the hook status of each worker that may take over the lost state.
    pub hooks: HashMap<String, HookStatus>,
}

/// Reads the cache only. `observe_progress` adds `followers`, `idle_workers` and `hooks`.
pub fn observe_cluster(restore: &StateRestore, context: &Context) -> RecoveryObservation {
    let cache = &context.cache;
    let Some((profile, pods)) = cache.find_job(restore, &restore.spec.profile, &restore.spec.job) else {
        return RecoveryObservation { has_job_ended: true, ..RecoveryObservation::default() };
    };
    let job = profile.find_job(&restore.spec.job);
    let is_terminating =
        |node: &str| cache.find_node_signal(node).is_some_and(|signal| signal.is_terminating());
    let standby_nodes = job.iter().flat_map(|job| &job.standbys).map(|standby| &standby.node);
    RecoveryObservation {
        failover_strategy: match job.is_some_and(JobStatus::has_takeover) {
            true => FailoverStrategy::Redistribute,
            false => FailoverStrategy::Replace,
        },
        signal: cache.signals.find_signal_for_pods(&restore.spec.incident.node, &pods.workers),
        restores: cache.list_recoveries(&profile),
        has_job_ended: job.is_none(),
        spare_workers: job.map(|job| job.spare_workers.clone()).unwrap_or_default(),
        standby_nodes: standby_nodes.filter(|node| !is_terminating(node)).cloned().collect(),
        profile: Some(profile),
        pods,
        ..RecoveryObservation::default()
    }
}

impl RecoveryObservation {
    pub fn are_all_tasks_running(&self) -> bool {
        self.idle_workers.is_some()
    }

    /// Adds what the coordinator and the agents report about the job.
    pub async fn observe_progress(&mut self, restore: &StateRestore, context: &Context) {
        let Some(profile) = &self.profile else { return };
        let pods = self.pods.select_live_pods();
        let can_take_over = |pod: &Pod| {
            self.failover_strategy == FailoverStrategy::Redistribute
                || restore.has_replacement(&pod.uid().unwrap_or_default())
        };
        let candidates: Vec<_> =
            pods.workers.iter().filter(|pod| can_take_over(pod) && pod.started_at().is_some()).collect();

        if restore.phase() == RestorePhase::Restoring
            && let Some(coordinator) = self.pods.find_coordinator()
        {
            let engine = profile.spec.engine.implementation();
            match engine.fetch_idle_workers(&context.http, coordinator, &pods).await {
                Ok(idle_workers) => self.idle_workers = idle_workers,
                Err(error) => debug!(
                    restore = restore.name_any(),
                    error = format!("{error:#}"),
                    "cannot fetch the idle workers"
                ),
            }
            // The reports are fetched after the coordinator's response, so that a finished restore has final counts.
            context
                .agents
                .refresh_reports(|node| candidates.iter().any(|pod| pod.node_name() == Some(node)))
                .await;
        }

        let (reports, namespace) = (context.agents.list_reports(), restore.namespace().unwrap_or_default());
        let find_report =
            |node: &str| reports.get(node)?.find_job(&namespace, &restore.spec.profile, &restore.spec.job);
        let find_hook =
            |pod: &Pod| Some((pod.uid()?, find_report(pod.node_name()?)?.hooks.get(&pod.uid()?)?.clone()));
        self.hooks = candidates.iter().filter_map(|pod| find_hook(pod)).collect();
        self.followers = self.standby_nodes.iter().map(|node| find_report(node)?.follower.clone()).collect();
    }
}
