//! Triggers savepoints through a JobManager's REST API, and classifies their failures.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    access::{WriteAccess, probe_workers},
    redaction::redact_error,
    rest::RestClient,
    workers::find_idle_workers,
};
use crate::{
    api::{SavepointFormat, names::compute_short_hash},
    engine::{SavepointFailure, SavepointRequest, SnapshotSources},
};

/// The messages of Flink's `CheckpointFailureReason` that each kind is recognized by, most severe first.
const FAILURE_MESSAGES: [(SavepointFailure, &[&str]); 3] = [
    (
        SavepointFailure::OnWorker,
        &[
            "Asynchronous task checkpoint failed.",
            "Checkpoint was declined.",
            "Task local checkpoint failure.",
        ],
    ),
    (SavepointFailure::TimedOut, &["Checkpoint expired before completing."]),
    (
        SavepointFailure::Interrupted,
        &["Checkpoint Coordinator is suspending.", "FailoverRegion is restarting.", "Task has failed."],
    ),
];
/// The messages of a task that fails because the synchronous phase of a savepoint throws.
const TASK_FAILURE_MESSAGES: [&str; 2] = ["Could not perform checkpoint ", "Could not complete snapshot "];

/// Returns the state of the savepoints, and triggers the missing ones if the `workers` can write them.
pub async fn poll_savepoints(
    http: &reqwest::Client,
    api: &RestClient<'_>,
    workers: &[Arc<Pod>],
    request: &SavepointRequest<'_>,
) -> Result<SnapshotSources> {
    let (trigger_id, jobs) =
        (format!("{:0>32}", compute_short_hash(&request.attempt_id)), api.fetch_live_jobs().await?);
    if jobs.is_empty() {
        return Ok(SnapshotSources::NotRunning("the JobManager has no job"));
    }
    let (mut untriggered, mut operations) = (Vec::new(), Vec::new());
    for job in &jobs {
        match api.get::<Value>(&format!("jobs/{}/savepoints/{trigger_id}", job.jid)).await? {
            None => untriggered.push(job),
            Some(operation) => operations.push(operation),
        }
    }
    match summarize_operations(&operations) {
        SnapshotSources::Found(_) if !untriggered.is_empty() => {}
        sources => return Ok(sources),
    }
    if !untriggered.iter().all(|job| job.is_running()) {
        return Ok(SnapshotSources::NotRunning("not all of its tasks are running"));
    }
    // Flink adds a failure to the history only when the job restarts, so the previous attempt could not see it.
    if let Some(since) = request.interrupted_since {
        for job in &untriggered {
            // The history of a large job can exceed the response limit, which must not block the retry.
            let history = api.get(&format!("jobs/{}/exceptions?maxExceptions=8", job.jid)).await;
            if let Some(cause) = history.ok().flatten().and_then(|history| find_task_failure(&history, since))
            {
                return Ok(SnapshotSources::SavepointFailed(SavepointFailure::OnWorker, cause));
            }
        }
    }
    // A spare worker, or one that is still starting, takes no part in the savepoint.
    let idle_names = find_idle_workers(&api.fetch_task_managers().await?, None, workers).unwrap_or_default();
    let busy_workers: Vec<_> =
        workers.iter().filter(|worker| !idle_names.contains(&worker.name_any())).cloned().collect();
    match probe_workers(http, &busy_workers, &trigger_id, request.directory).await {
        WriteAccess::Granted => {}
        WriteAccess::Unverifiable(_) if request.allows_unverified_access => {}
        WriteAccess::Unverifiable(cause) => return Ok(SnapshotSources::AccessUnverified(cause)),
        WriteAccess::Pending(state) => return Ok(SnapshotSources::VerifyingAccess(state)),
        WriteAccess::Denied(cause) => return Ok(SnapshotSources::AccessDenied(cause)),
    }
    let body = json!({
        "target-directory": request.directory,
        "cancel-job": false,
        "formatType": match request.format {
            SavepointFormat::Native => "NATIVE",
            SavepointFormat::Canonical => "CANONICAL",
        },
        "triggerId": trigger_id,
    });
    for job in untriggered {
        api.post(&format!("jobs/{}/savepoints", job.jid), &body).await?;
    }
    Ok(SnapshotSources::InProgress)
}

/// A retry repeats the savepoint of every job, so it waits for all of them, and the most severe failure decides.
fn summarize_operations(operations: &[Value]) -> SnapshotSources {
    let (mut locations, mut failures) = (Vec::new(), Vec::new());
    for operation in operations {
        if operation["status"]["id"] == "IN_PROGRESS" {
            return SnapshotSources::InProgress;
        }
        let result = &operation["operation"];
        match result["location"].as_str() {
            Some(location) => locations.push(location.to_owned()),
            None => failures
                .push(result["failure-cause"]["stack-trace"].as_str().unwrap_or("Flink gave no cause")),
        }
    }
    match failures.into_iter().map(|trace| (classify_failure(trace), trace)).max() {
        Some((failure, trace)) => SnapshotSources::SavepointFailed(failure, extract_root_cause(trace)),
        None => SnapshotSources::Found(locations),
    }
}

fn classify_failure(stack_trace: &str) -> SavepointFailure {
    let matched = FAILURE_MESSAGES.iter().find(|(_, messages)| contains_any(stack_trace, messages));
    matched.map_or(SavepointFailure::OnCoordinator, |(failure, _)| *failure)
}

fn contains_any(stack_trace: &str, messages: &[&str]) -> bool {
    messages.iter().any(|message| stack_trace.contains(message))
}

/// Returns the root cause of a task that failed in a snapshot's synchronous phase at or after `since`.
fn find_task_failure(exceptions: &Value, since: Timestamp) -> Option<String> {
    let entries = exceptions["exceptionHistory"]["entries"].as_array()?;
    entries
        .iter()
        .filter(|entry| entry["timestamp"].as_i64() >= Some(since.as_millisecond()))
        .filter_map(|entry| entry["stacktrace"].as_str())
        .find(|trace| contains_any(trace, &TASK_FAILURE_MESSAGES))
        .map(extract_root_cause)
}

fn extract_root_cause(stack_trace: &str) -> String {
    redact_error(stack_trace.rsplit("\nCaused by: ").next().unwrap_or_default())
}

#[cfg(test)]
mod tests;
