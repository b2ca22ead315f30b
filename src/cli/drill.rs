//! `statestore drill`.

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    cluster::{ClusterArguments, PollResult, convert_api_error, describe_progress, poll_until_done},
    output::format_table,
};
use crate::{
    api::{RestorePhase, RestoreStatus, StateRestore, StateStoreProfile, names::PROFILE_LABEL},
    engine::{Role, job_pods::get_job_and_role},
    kubernetes::{eviction::evict_pod, pod::PodExt},
};

/// How long after the eviction the operator may take to create a `StateRestore`.
const OPERATOR_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// The pod of a TaskManager or an executor
    worker: String,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    target: ClusterArguments,
}

pub async fn run(Arguments { worker, yes, target }: Arguments) -> Result<()> {
    let cluster = target.connect().await?;
    let pods = cluster.get_api::<Pod>();
    let pod = pods.get(&worker).await.map_err(convert_api_error)?;
    let profile =
        pod.labels().get(PROFILE_LABEL).with_context(|| format!("{worker} has no label {PROFILE_LABEL}"))?;
    let profile = cluster.get_api::<StateStoreProfile>().get(profile).await.map_err(convert_api_error)?;
    let Some((job, Role::Worker)) = get_job_and_role(&profile, &pod) else {
        bail!("{worker} is not a worker")
    };
    ensure!(pod.is_live() && pod.started_at().is_some(), "{worker} is not running");
    let status = profile
        .find_job(&job)
        .with_context(|| format!("the job {job} is not in the profile's status yet"))?;
    ensure!(
        !status.spare_workers.contains(&worker),
        "{worker} is a spare worker and has no state to recover"
    );

    if !yes {
        ensure!(io::stdin().is_terminal(), "a drill pauses the job; add --yes, or run it in a terminal");
        let cache_state =
            status.get_min_percent_warm().map_or("it has no standby node".to_owned(), |percent| {
                format!("{percent}% of its state is cached")
            });
        eprint!("Evict {}/{worker}? The job {job} will pause; {cache_state}. [y/N] ", cluster.namespace());
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was evicted");
    }
    let earlier_restores: Vec<StateRestore> = cluster.list_objects(false).await?;
    evict_pod(&pods, &pod)
        .await
        .with_context(|| format!("cannot evict {worker}"))?
        .map_err(convert_api_error)?;

    let (evicted_at, uid) = (Instant::now(), pod.uid().unwrap_or_default());
    let was_already_final = |restore: &StateRestore| {
        earlier_restores.iter().any(|earlier| earlier.uid() == restore.uid() && earlier.phase().is_final())
    };
    let restore = poll_until_done(async || {
        let restores: Vec<StateRestore> = cluster.list_objects(false).await?;
        Ok(
            match restores
                .into_iter()
                .find(|restore| restore.has_lost_worker(&uid) && !was_already_final(restore))
            {
                Some(restore) if restore.phase().is_final() => PollResult::Done(restore),
                Some(restore) => PollResult::Waiting(describe_progress(
                    restore.status.as_ref().and_then(|status| status.conditions.first()),
                )),
                None if evicted_at.elapsed() > OPERATOR_TIMEOUT => {
                    bail!("the operator has recorded no recovery; run doctor")
                }
                None => PollResult::Waiting(describe_progress(None)),
            },
        )
    });
    let restore = restore.await?;
    let status = restore.status.clone().unwrap_or_default();
    target.output.print(&restore, || format_timeline(&status))?;
    ensure!(status.phase == RestorePhase::Completed, "{}", describe_progress(status.conditions.first()));
    Ok(())
}

fn format_timeline(status: &RestoreStatus) -> String {
    let times = &status.timeline;
    let replacements: Vec<_> = status
        .replacements
        .iter()
        .map(|pod| format!("{} on {}", pod.name, pod.node.as_deref().unwrap_or("no node")))
        .collect();
    let steps = [
        (&times.worker_stopped, "the worker stopped".to_owned()),
        (&times.replacement_created, "the replacement pod was created".to_owned()),
        (&times.replacement_started, "the replacement's container started".to_owned()),
        (&times.files_handled, "the state files were restored".to_owned()),
        (&times.restored, format!("the job resumed, with {}", replacements.join(", "))),
    ];
    let start = times.worker_stopped.as_ref().map(|time| time.0).unwrap_or_default();
    let mut steps: Vec<_> = steps
        .into_iter()
        .filter_map(|(time, step)| Some((time.as_ref()?.0.duration_since(start).as_secs(), step)))
        .collect();
    steps.sort_by_key(|(second, _)| *second);
    let files = status
        .files
        .as_ref()
        .map(|files| format!("\n\n{}% from the cache: {}", files.percent_from_cache, files.format_sizes()));
    format_table(["SECOND", "STEP"], steps.into_iter().map(|(second, step)| [second.to_string(), step]))
        + &files.unwrap_or_default()
}
