//! Adds to a job's status what its workers' hooks and their nodes' agents report.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::memory::{self, MemorySample};
use crate::{
    api::{ByteSize, JobStatus, StateStoreProfile, truncate_message},
    engine::{Tuning, job_pods::get_job_and_role},
    kubernetes::pod::PodExt,
    mutation::is_jemalloc_preloaded,
    operator::profile::{disk, observation::ProfileObservation},
};

pub fn add_measurements(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
    tuning: &Tuning,
    job: &mut JobStatus,
    now: Timestamp,
) {
    let job_pods = observed.jobs.get(&job.name);
    let workers: Vec<_> =
        job_pods.into_iter().flat_map(|pods| pods.iter_live_workers()).map(Arc::as_ref).collect();
    add_hook_reports(profile, observed, &workers, job);
    if let Some(version) = observed.get_view(&job.name).and_then(|view| view.version) {
        job.errors.extend(tuning.list_ignored_settings(profile.spec.engine, version));
    }
    let samples = list_memory_samples(profile, observed, &workers, &job.name);
    let previous_memory = profile.find_job(&job.name).and_then(|previous| previous.memory.as_ref());
    job.memory = memory::build_memory_status(&samples, previous_memory, now);
    job.disk_used = workers
        .iter()
        .filter_map(|pod| disk::get_disk_usage(observed, pod))
        .max()
        .map(ByteSize::format_rounded);
}

/// Counts the workers that use jemalloc, and adds errors for the first failed hook and the first failed preload.
fn add_hook_reports(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
    workers: &[&Pod],
    job: &mut JobStatus,
) {
    let get_hook =
        |pod: &Pod| observed.get_job_report(profile, &job.name, pod.node_name()?)?.hooks.get(&pod.uid()?);
    let hooks: Vec<_> = workers.iter().filter_map(|pod| Some((pod, get_hook(pod)?))).collect();
    job.workers_with_jemalloc = hooks.iter().filter(|(_, hook)| hook.uses_jemalloc).count() as i32;
    if let Some((pod, error)) = hooks.iter().find_map(|(pod, hook)| Some((pod, hook.error.as_ref()?))) {
        job.errors.push(truncate_message(&format!("the hook in {}: {error}", pod.name_any())));
    }
    if let Some((pod, _)) = hooks.iter().find(|(pod, hook)| !hook.uses_jemalloc && is_jemalloc_preloaded(pod))
    {
        job.errors.push(format!(
            "{} runs without jemalloc: its image cannot load it, or replaces LD_PRELOAD; fix that, or set memory.jemalloc: false",
            pod.name_any()
        ));
    }
}

/// Returns a sample for each of `workers`, and for each worker of `job` that was recently OOM-killed.
fn list_memory_samples<'a>(
    profile: &StateStoreProfile,
    observed: &'a ProfileObservation,
    workers: &[&'a Pod],
    job: &str,
) -> Vec<MemorySample<'a>> {
    let get_peak_bytes =
        |pod: &Pod| observed.reports.get(pod.node_name()?)?.peak_memory_bytes.get(&pod.uid()?).copied();
    let build_sample =
        |pod: &'a Pod, was_killed| MemorySample { pod, peak_bytes: get_peak_bytes(pod), was_killed };
    let killed_workers = observed
        .oom_killed_workers
        .iter()
        .filter(|pod| get_job_and_role(profile, pod).is_some_and(|(pod_job, _)| pod_job == job));
    let live_samples = workers.iter().map(|pod| build_sample(pod, false));
    live_samples.chain(killed_workers.map(|pod| build_sample(pod, true))).collect()
}
