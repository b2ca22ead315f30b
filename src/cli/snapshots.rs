//! `statestore snapshot` and `statestore restore`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{
    ResourceExt,
    api::{ObjectMeta, PostParams},
};

use super::{
    cluster::{ClusterArguments, PollResult, convert_api_error, describe_progress, poll_until_done},
    output::strip_control_characters,
};
use crate::api::{
    FileSink, Incident, Reason, RestorePhase, RestoreReason, RestoreRequest, RestoreSpec, SavepointFormat,
    SnapshotPhase, SnapshotSpec, StateRestore, StateSnapshot, names::build_child_name,
};

/// How long a restore waits for a node to prefetch onto, before it continues without a cache.
const NODE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
struct JobArguments {
    /// The job's name, as shown by `status`
    job: String,
    /// The job's profile; required if the job does not identify one
    #[arg(long)]
    profile: Option<String>,
    /// The name of the new object
    #[arg(long)]
    name: Option<String>,
    /// Return immediately; the operation continues in the cluster, as it does after Ctrl-C
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    target: ClusterArguments,
}

impl JobArguments {
    fn build_metadata(&self, role: &str) -> ObjectMeta {
        let name = self
            .name
            .clone()
            .unwrap_or_else(|| build_child_name(&self.job, role, &Timestamp::now().to_string()));
        ObjectMeta { name: Some(name), ..ObjectMeta::default() }
    }
}

#[derive(clap::Args)]
pub struct SnapshotArguments {
    #[command(flatten)]
    job: JobArguments,
    /// For Flink, take a canonical savepoint, which can be restored with another state backend
    #[arg(long)]
    canonical: bool,
}

#[derive(clap::Args)]
pub struct RestoreArguments {
    #[command(flatten)]
    job: JobArguments,
    /// The snapshot's name; by default the newest
    #[arg(long, value_name = "NAME")]
    snapshot: Option<String>,
    /// Select the newest snapshot taken before this time, such as 2027-01-05T18:00:00Z
    #[arg(long, value_name = "TIME", conflicts_with = "snapshot")]
    before: Option<Timestamp>,
    /// The archive of another job, to migrate that job's state
    #[arg(long, value_name = "DIRECTORY")]
    archive: Option<String>,
    /// For Spark, the new and empty checkpoint location
    #[arg(long, value_name = "DIRECTORY")]
    into: Option<String>,
    /// Accept that Spark repeats all output that it wrote after the snapshot
    #[arg(long)]
    accept_rewind: bool,
    /// For Spark, the new path of a file sink, where its log is initialized; repeat for each sink
    #[arg(long = "file-sink", value_name = "[QUERY=]PATH", requires = "into")]
    file_sinks: Vec<FileSink>,
    /// The number of nodes to prefetch the snapshot onto; by default as many as the job ran on
    #[arg(long)]
    nodes: Option<u16>,
}

pub async fn take_snapshot(SnapshotArguments { job, canonical }: SnapshotArguments) -> Result<()> {
    let cluster = job.target.connect().await?;
    let profile = cluster.find_profile(&job.job, job.profile.as_deref()).await?;
    let name = profile.name_any();
    ensure!(profile.spec.snapshots.is_some(), "profile {name} has no spec.snapshots.location");
    let jobs: Vec<_> =
        profile.status.iter().flat_map(|status| &status.jobs).map(|job| job.name.as_str()).collect();
    ensure!(jobs.contains(&&*job.job), "profile {name} has no job {}; its jobs are {jobs:?}", job.job);

    let format = canonical.then_some(SavepointFormat::Canonical);
    let spec =
        SnapshotSpec { profile: name, job: job.job.clone(), format, is_pinned: true, scheduled_for: None };
    let (snapshots, resource) =
        (cluster.get_api(), StateSnapshot { metadata: job.build_metadata("snapshot"), spec, status: None });
    let name =
        snapshots.create(&PostParams::default(), &resource).await.map_err(convert_api_error)?.name_any();
    let snapshot = poll_until_done(async || {
        let snapshot = snapshots.get(&name).await?;
        Ok(match snapshot.phase() {
            SnapshotPhase::Failed => bail!("{name} has failed: {}", describe_progress(snapshot.condition())),
            phase if job.no_wait || phase == SnapshotPhase::Ready => PollResult::Done(snapshot),
            _ => PollResult::Waiting(describe_progress(snapshot.condition())),
        })
    });
    let snapshot = snapshot.await?;
    job.target.output.print(&snapshot, || {
        match snapshot.status.as_ref().and_then(|status| status.size.as_ref().zip(status.seconds)) {
            Some((size, seconds)) => format!("{name} is ready: {size} in {seconds} s"),
            None => format!("{name} is being taken"),
        }
    })
}

pub async fn restore_snapshot(
    RestoreArguments { job, snapshot, before, archive, into, accept_rewind, file_sinks, nodes }: RestoreArguments,
) -> Result<()> {
    let cluster = job.target.connect().await?;
    let profile = cluster.find_profile(&job.job, job.profile.as_deref()).await?.name_any();
    let (before, nodes) = (before.map(Time), nodes.map(i32::from));
    let request = RestoreRequest {
        name: snapshot,
        before,
        archive,
        checkpoint_location: into,
        accept_rewind,
        file_sinks,
        nodes,
    };
    let spec =
        RestoreSpec { profile, job: job.job.clone(), snapshot: Some(request), incident: Incident::default() };
    let (restores, resource) =
        (cluster.get_api(), StateRestore { metadata: job.build_metadata("restore"), spec, status: None });
    let name =
        restores.create(&PostParams::default(), &resource).await.map_err(convert_api_error)?.name_any();
    let started_at = Instant::now();
    let restore = poll_until_done(async || {
        let restore = restores.get(&name).await?;
        let condition = restore.status.as_ref().and_then(|status| status.conditions.first());
        let has_reason = |reason: RestoreReason| condition.is_some_and(|condition| reason.matches(condition));
        let progress = describe_progress(condition);
        Ok(match restore.phase() {
            RestorePhase::Failed | RestorePhase::Cancelled => bail!("{name} has failed: {progress}"),
            phase if job.no_wait || matches!(phase, RestorePhase::Ready | RestorePhase::Completed) => {
                PollResult::Done(restore)
            }
            // The job can start without a cache, so a stalled prefetch must not extend its downtime.
            RestorePhase::Warming
                if has_reason(RestoreReason::PrefetchFailing)
                    || has_reason(RestoreReason::NoNode) && started_at.elapsed() > NODE_TIMEOUT =>
            {
                eprintln!("warning: the snapshot is not prefetched: {}", strip_control_characters(&progress));
                PollResult::Done(restore)
            }
            _ => PollResult::Waiting(progress),
        })
    });
    let restore = restore.await.context("the job was not changed")?;
    job.target.output.print(&restore, || match restore.selected_snapshot() {
        Some(snapshot) => format!(
            "# {name}: {} from {} is verified. Apply this change to the job:\n{}",
            snapshot.id,
            snapshot.taken_at.0,
            snapshot.manifest_change.trim_end()
        ),
        None => format!("{name} is being prepared"),
    })
}
