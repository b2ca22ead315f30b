//! A client for the JobManager's REST API, which lists jobs and triggers checkpoints.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::workers::TaskManager;
use crate::{api::names::compute_short_hash, engine::CheckpointProgress, protocol::http};

/// The jobs of a session cluster beyond this count are not followed.
const MAX_JOBS: usize = 32;
const SLOT_WAIT_TIMEOUT_MS: i64 = 60_000;

pub struct RestClient<'a> {
    http: &'a reqwest::Client,
    address: SocketAddr,
}

#[derive(Deserialize)]
struct Overview {
    jobs: Vec<Job>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Job {
    pub jid: String,
    pub state: String,
    tasks: Tasks,
    /// This field and the next two are in milliseconds, by the JobManager's clock. `last_modification` is the
    /// time at which `state` last changed.
    #[serde(default)]
    start_time: i64,
    #[serde(default)]
    duration: i64,
    #[serde(default)]
    last_modification: i64,
}

impl Job {
    /// Tasks also wait for slots in every restart, and while workers register with a new JobManager.
    pub fn is_missing_slots(&self) -> bool {
        let now_ms = self.start_time.saturating_add(self.duration);
        self.tasks.scheduled > 0 && now_ms.saturating_sub(self.last_modification) > SLOT_WAIT_TIMEOUT_MS
    }

    pub fn is_running(&self) -> bool {
        self.state == "RUNNING" && self.tasks.running.saturating_add(self.tasks.finished) == self.tasks.total
    }
}

#[derive(Deserialize)]
struct TaskManagers {
    taskmanagers: Vec<TaskManager>,
}

#[derive(Deserialize)]
struct Tasks {
    total: u32,
    running: u32,
    finished: u32,
    #[serde(default)]
    scheduled: u32,
}

impl<'a> RestClient<'a> {
    pub fn new(http: &'a reqwest::Client, coordinator: &Pod) -> Result<Self> {
        let containers = coordinator.spec.iter().flat_map(|spec| &spec.containers);
        let mut ports = containers.flat_map(|container| container.ports.iter().flatten());
        let port =
            ports.find(|port| port.name.as_deref() == Some("rest")).map_or(8081, |port| port.container_port);
        Ok(Self { http, address: http::get_pod_address(coordinator, port.try_into()?)? })
    }

    /// Triggers or polls a checkpoint of each running job. Returns the highest checkpoint id once none is in
    /// progress.
    pub async fn trigger_checkpoint(&self, request_id: &str) -> Result<CheckpointProgress> {
        let (trigger_id, mut progress) =
            (format!("{:0>32}", compute_short_hash(request_id)), CheckpointProgress::NotTaken);
        for job in self.fetch_live_jobs().await?.iter().filter(|job| job.state == "RUNNING") {
            let path = format!("jobs/{}/checkpoints", job.jid);
            progress = progress.max(match self.get::<Value>(&format!("{path}/{trigger_id}")).await? {
                None => {
                    // A full checkpoint would upload every file again, which would invalidate every cache.
                    let body = json!({"checkpointType": "CONFIGURED", "triggerId": trigger_id});
                    http::send_request(self.http.post(format!("http://{}/{path}", self.address)).json(&body))
                        .await?;
                    CheckpointProgress::InProgress
                }
                Some(response) if response["status"]["id"] == "IN_PROGRESS" => CheckpointProgress::InProgress,
                Some(response) => response["operation"]["checkpointId"]
                    .as_i64()
                    .map_or(CheckpointProgress::NotTaken, CheckpointProgress::Completed),
            });
        }
        Ok(progress)
    }

    pub(super) async fn fetch_live_jobs(&self) -> Result<Vec<Job>> {
        let overview: Overview =
            self.get("jobs/overview").await?.context("the JobManager returned 404 for GET /jobs/overview")?;
        let is_live = |job: &Job| !matches!(job.state.as_str(), "FINISHED" | "CANCELED" | "FAILED");
        Ok(overview
            .jobs
            .into_iter()
            .filter(is_live)
            .filter(|job| is_hex_id(&job.jid))
            .take(MAX_JOBS)
            .collect())
    }

    pub async fn fetch_task_managers(&self) -> Result<Vec<TaskManager>> {
        let response: Option<TaskManagers> = self.get("taskmanagers").await?;
        Ok(response.context("the JobManager returned 404 for GET /taskmanagers")?.taskmanagers)
    }

    /// Returns the ids of the jobs whose tasks are all running.
    pub async fn fetch_running_job_ids(&self) -> Result<Vec<String>> {
        Ok(self.fetch_live_jobs().await?.into_iter().filter(Job::is_running).map(|job| job.jid).collect())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        http::get_json(self.http, self.address, path).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<()> {
        Ok(http::send_request(self.http.post(format!("http://{}/{path}", self.address)).json(body)).await?)
    }
}

/// Returns whether `text` has only hexadecimal digits, and so is safe in a URL path.
pub fn is_hex_id(text: &str) -> bool {
    text.chars().all(|character| character.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_is_missing_slots_only_a_minute_after_its_last_state_change() {
        let is_missing_slots = |scheduled: u32, duration_ms: i64| {
            let tasks = json!({"total": 2, "running": 0, "finished": 0, "scheduled": scheduled});
            let job = json!({
                "jid": "a", "state": "RUNNING", "tasks": tasks,
                "start-time": 1_000_000, "duration": duration_ms, "last-modification": 1_500_000,
            });
            Job::deserialize(job).unwrap().is_missing_slots()
        };
        assert!(is_missing_slots(2, 561_000));
        assert!(!is_missing_slots(2, 559_000) && !is_missing_slots(0, 561_000));
    }
}
