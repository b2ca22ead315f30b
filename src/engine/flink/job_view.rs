//! Builds a `JobView` from a JobManager's REST API and its hook.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{
    config::INCREMENTAL_KEYS,
    full_checkpoints::{self, CheckpointHistory},
    hook_client,
    layout::get_job_directory,
    partitions::{self, FollowedJob},
    rest::{Job, RestClient, is_hex_id},
    revision::CheckpointStatistics,
    workers::{self, TaskManager},
};
use crate::{
    engine::{JobView, job_pods::JobPods, notation::parse_version},
    protocol::flink_job_manager::JobManagerReport,
};

#[derive(Deserialize, Default)]
struct JobDetails {
    vertices: Vec<Vertex>,
}

#[derive(Deserialize)]
struct Vertex {
    id: String,
    parallelism: u32,
}

#[derive(Deserialize, Default)]
struct VertexDetails {
    subtasks: Vec<Subtask>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Subtask {
    subtask: u32,
    taskmanager_id: String,
}

#[derive(Deserialize)]
struct ConfigEntry {
    key: String,
    value: String,
}

impl ConfigEntry {
    fn is_high_availability(&self) -> bool {
        ["high-availability.type", "high-availability"].contains(&self.key.as_str())
            && !self.value.eq_ignore_ascii_case("none")
    }
}

#[derive(Deserialize)]
struct CheckpointConfig {
    state_backend: Option<String>,
    #[serde(default, rename = "interval")]
    interval_ms: u64,
}

impl CheckpointConfig {
    fn has_backend(&self, name: &str) -> bool {
        self.state_backend.as_ref().is_some_and(|backend| backend.to_lowercase().contains(name))
    }
}

#[derive(Deserialize)]
struct Checkpoints {
    latest: LatestCheckpoints,
    #[serde(flatten)]
    history: CheckpointHistory,
}

#[derive(Deserialize)]
struct LatestCheckpoints {
    completed: Option<CompletedCheckpoint>,
    restored: Option<RestoredCheckpoint>,
}

#[derive(Deserialize)]
struct RestoredCheckpoint {
    external_path: Option<String>,
    restore_timestamp: i64,
}

#[derive(Deserialize)]
struct CompletedCheckpoint {
    external_path: Option<String>,
    #[serde(flatten)]
    statistics: CheckpointStatistics,
}

/// The jobs and workers of a cluster at one time.
struct ClusterState {
    jobs: Vec<Job>,
    managers: Vec<TaskManager>,
    report: Result<Option<JobManagerReport>>,
}

impl ClusterState {
    async fn fetch(http: &reqwest::Client, client: &RestClient<'_>, pods: &JobPods) -> Result<Self> {
        let jobs = client.fetch_live_jobs().await?;
        if !jobs.iter().any(Job::is_running) {
            return Ok(Self {
                jobs,
                managers: Vec::new(),
                report: Err(anyhow::anyhow!("no job is running")),
            });
        }
        let (managers, report) =
            tokio::join!(client.fetch_task_managers(), hook_client::fetch_report(http, &pods.coordinators));
        Ok(Self { jobs, managers: managers?, report })
    }

    fn find_idle_workers(&self, pods: &JobPods) -> Option<BTreeSet<String>> {
        let report = self.report.as_ref().ok()?.as_ref();
        // A job that has failed since it was listed is absent from the hook's report.
        let is_restarting = report.is_some_and(|report| report.error.is_none() && report.jobs.is_empty());
        let is_running = self.jobs.iter().all(Job::is_running) && !is_restarting;
        workers::find_idle_workers(&self.managers, report, &pods.workers).filter(|_| is_running)
    }
}

pub async fn fetch_idle_workers(
    http: &reqwest::Client,
    client: &RestClient<'_>,
    pods: &JobPods,
) -> Result<Option<BTreeSet<String>>> {
    Ok(ClusterState::fetch(http, client, pods).await?.find_idle_workers(pods))
}

pub async fn fetch_job_view(
    http: &reqwest::Client,
    client: &RestClient<'_>,
    pods: &JobPods,
) -> Result<JobView> {
    let cluster = ClusterState::fetch(http, client, pods).await?;
    let settings: Vec<ConfigEntry> = client.get("jobmanager/config").await?.unwrap_or_default();
    let dashboard: Value = client.get("config").await?.unwrap_or_default();
    let is_restore_path = |setting: &&ConfigEntry| {
        ["execution.state-recovery.path", "execution.savepoint.path"].contains(&&*setting.key)
    };
    let mut view = JobView {
        idle_workers: cluster.find_idle_workers(pods),
        is_missing_workers: !cluster.jobs.is_empty() && cluster.jobs.iter().all(Job::is_missing_slots),
        survives_coordinator_loss: (!settings.is_empty())
            .then(|| settings.iter().any(ConfigEntry::is_high_availability)),
        configured_restore_path: settings.iter().find(is_restore_path).map(|setting| setting.value.clone()),
        version: dashboard["flink-version"].as_str().and_then(parse_version),
        ..JobView::default()
    };
    let is_incremental = settings.iter().any(|setting| {
        INCREMENTAL_KEYS.contains(&&*setting.key) && setting.value.eq_ignore_ascii_case("true")
    });
    let mut followed_jobs = Vec::new();
    // The checkpoint endpoints return 404 or 503 until a job has been scheduled.
    for job in cluster.jobs.iter().filter(|job| !matches!(job.state.as_str(), "INITIALIZING" | "CREATED")) {
        let config = client.get(&format!("jobs/{}/checkpoints/config", job.jid)).await?;
        let checkpoints = client.get(&format!("jobs/{}/checkpoints", job.jid)).await?;
        followed_jobs.extend(add_job(job, config, checkpoints, is_incremental, &mut view));
    }
    view.checkpoint_directories.sort();
    view.checkpoint_directories.dedup();

    if let Ok(report) = &cluster.report {
        view.errors.extend(report.iter().flat_map(|report| &report.job_errors).map(|(job_id, error)| {
            format!(
                "takeover is paused for the job {job_id} after an error in the JobManager's hook: {error}"
            )
        }));
        // A hook that could not instrument this version of Flink reports no jobs.
        let is_reported = |job: &FollowedJob| {
            report.as_ref().is_some_and(|report| {
                report.error.is_none() || report.jobs.iter().any(|reported| reported.id == job.id)
            })
        };
        for job in followed_jobs.iter_mut().filter(|job| job.is_running && !is_reported(job)) {
            job.subtask_workers = fetch_subtask_workers(client, &job.id).await?;
        }
        let worker_pods = workers::match_pods(&cluster.managers, &pods.workers);
        view.partitions = Some(partitions::build_partitions(&followed_jobs, report.as_ref(), &worker_pods));
    }
    Ok(view)
}

/// Adds the checkpoints of `job` to `view`. Returns `None` if the job has no checkpoint that can be prefetched.
fn add_job(
    job: &Job,
    config: Option<CheckpointConfig>,
    checkpoints: Option<Checkpoints>,
    is_incremental: bool,
    view: &mut JobView,
) -> Option<FollowedJob> {
    let is_on_heap = config.as_ref().is_some_and(|config| config.has_backend("hashmap"));
    view.is_state_on_heap = Some(is_on_heap && view.is_state_on_heap != Some(false));
    let latest = checkpoints.as_ref().map(|checkpoints| &checkpoints.latest);
    let restored = latest.and_then(|latest| latest.restored.as_ref());
    view.restored_checkpoints.extend(restored.and_then(|restored| {
        Some((restored.external_path.clone()?, Timestamp::from_millisecond(restored.restore_timestamp).ok()?))
    }));
    let statistics =
        latest.and_then(|latest| latest.completed.as_ref()).map(|completed| &completed.statistics);
    let revision = statistics.and_then(|statistics| {
        statistics.compute_revision(restored.map(|restored| restored.restore_timestamp))
    });
    let state_bytes = statistics.map_or(0, CheckpointStatistics::get_state_bytes);
    let checkpoint_interval_ms = config.as_ref().map_or(0, |config| config.interval_ms);
    let has_full_checkpoints = match is_incremental {
        true => Some(false),
        false => checkpoints.as_ref().and_then(|response| response.history.has_only_full_checkpoints()),
    };
    let directory = find_checkpoint_directory(config, checkpoints)
        .inspect_err(|error| view.errors.push((*error).to_owned()))
        .ok()?;
    view.errors.extend((has_full_checkpoints == Some(true)).then(|| full_checkpoints::ADVICE.to_owned()));
    // In a session, one incremental job is enough for a standby.
    view.has_full_checkpoints = view.has_full_checkpoints.into_iter().chain(has_full_checkpoints).min();
    let directory = directory?;
    view.revisions.extend(revision.map(|revision| (directory.clone(), revision)));
    view.checkpoint_directories.push(directory.clone());
    Some(FollowedJob {
        id: job.jid.clone(),
        is_running: job.is_running(),
        subtask_workers: BTreeMap::new(),
        directory,
        checkpoint_interval_ms,
        state_bytes,
    })
}

/// Reads the vertex with the highest parallelism. Equal subtask indexes of other vertices usually share its slots.
async fn fetch_subtask_workers(client: &RestClient<'_>, job_id: &str) -> Result<BTreeMap<u32, String>> {
    let job: JobDetails = client.get(&format!("jobs/{job_id}")).await?.unwrap_or_default();
    let vertices = job.vertices.iter().filter(|vertex| is_hex_id(&vertex.id));
    let Some(vertex) = vertices.max_by_key(|vertex| vertex.parallelism) else { return Ok(BTreeMap::new()) };
    let details: VertexDetails =
        client.get(&format!("jobs/{job_id}/vertices/{}", vertex.id)).await?.unwrap_or_default();
    Ok(details.subtasks.into_iter().map(|subtask| (subtask.subtask, subtask.taskmanager_id)).collect())
}

/// Returns the job's checkpoint directory, or `None` before its first checkpoint. The error names the setting
/// that the job must add.
fn find_checkpoint_directory(
    config: Option<CheckpointConfig>,
    checkpoints: Option<Checkpoints>,
) -> Result<Option<String>, &'static str> {
    let (Some(config), Some(checkpoints)) = (config, checkpoints) else {
        return Err("the job takes no checkpoints; add `execution.checkpointing.interval: 10s`");
    };
    if config.has_backend("hashmap") || config.has_backend("forst") {
        return Err("the job's state is not in RocksDB, so there is nothing to prefetch; restart it from a \
                    canonical savepoint with `state.backend.type: rocksdb`");
    }
    let Some(completed) = checkpoints.latest.completed else { return Ok(None) };
    match completed.external_path.as_deref().and_then(get_job_directory) {
        Some(directory) => Ok(Some(directory.to_owned())),
        None => Err(
            "the job's checkpoints stay in the JobManager's memory; add `execution.checkpointing.dir: s3://...`",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_directory(backend: &str, path: Option<&str>) -> Result<Option<String>, &'static str> {
        let completed = path.map(|path| CompletedCheckpoint {
            external_path: Some(path.into()),
            statistics: CheckpointStatistics::default(),
        });
        let config = CheckpointConfig { state_backend: Some(backend.into()), interval_ms: 0 };
        let latest = LatestCheckpoints { completed, restored: None };
        find_checkpoint_directory(
            Some(config),
            Some(Checkpoints { latest, history: CheckpointHistory::default() }),
        )
    }

    #[test]
    fn checkpoint_directory_is_parent_of_newest_checkpoint() {
        assert_eq!(find_directory("rocksdb", Some("s3://b/o/1f/chk-12")), Ok(Some("s3://b/o/1f".into())));
        assert_eq!(find_directory("EmbeddedRocksDBStateBackend", None), Ok(None));
    }

    #[test]
    fn error_for_unsupported_job_names_the_setting_to_add() {
        assert!(
            find_checkpoint_directory(None, None).unwrap_err().contains("execution.checkpointing.interval")
        );
        assert!(
            find_directory("HashMapStateBackend", None).unwrap_err().contains("state.backend.type: rocksdb")
        );
        let in_memory = find_directory("rocksdb", Some("<checkpoint-not-externally-addressable>"));
        assert!(in_memory.unwrap_err().contains("execution.checkpointing.dir"));
    }
}
