//! Runs the probe Job, which tests whether followers can list a profile's checkpoint location.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Container, Pod},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{
    api::{StateStoreProfile, decode::Decoded, names::PROFILE_LABEL},
    engine::job_pods::JobPods,
    jobs::{
        JobSettings,
        archive_job::{ArchiveJob, JobOutcome},
        probe_job::{PROBE_TIMEOUT, build_probe_job},
    },
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Creates the probe Job with the image of `operator_container`, waits for its outcome, and deletes it.
pub async fn probe_checkpoint_location(
    client: &Client,
    profile: &StateStoreProfile,
    operator_container: &Container,
) -> Result<()> {
    let namespace = &profile.namespace().unwrap_or_default();
    let job_api = Api::<Job>::namespaced(client.clone(), namespace);
    let pod_api = Api::<Decoded<Pod>>::namespaced(client.clone(), namespace);
    let selector = ListParams::default().labels(&format!("{PROFILE_LABEL}={}", profile.name_any())).limit(20);
    let worker = JobPods::group_by_job(profile, &list_pods(&pod_api, &selector).await?)
        .into_values()
        .find_map(|pods| pods.iter_live_workers().next().cloned());
    let settings = JobSettings {
        image: operator_container.image.clone().unwrap_or_default(),
        image_pull_policy: operator_container.image_pull_policy.clone().unwrap_or_default(),
        ..JobSettings::default()
    };
    let job = build_probe_job(profile, worker.as_deref(), &settings)?;
    let job = job_api.create(&PostParams::default(), &job).await?;
    let result = wait_for_outcome(&job, &pod_api).await;
    job_api.delete(&job.name_any(), &DeleteParams::background()).await?;
    result
}

async fn wait_for_outcome(job: &Job, pod_api: &Api<Decoded<Pod>>) -> Result<()> {
    let selector = ListParams::default().labels(&format!("batch.kubernetes.io/job-name={}", job.name_any()));
    let deadline = Instant::now() + PROBE_TIMEOUT;
    loop {
        let pods = list_pods(pod_api, &selector).await?;
        match (ArchiveJob { job: job.clone().into(), pods }).get_outcome::<Value>() {
            JobOutcome::Succeeded(_) => return Ok(()),
            JobOutcome::Running(Some(error)) | JobOutcome::Failed(error) => bail!(error),
            _ if Instant::now() > deadline => bail!(
                "no response within {} s from the store, or from the pod of the probe Job {}",
                PROBE_TIMEOUT.as_secs(),
                job.name_any()
            ),
            _ => sleep(POLL_INTERVAL).await,
        }
    }
}

async fn list_pods(pod_api: &Api<Decoded<Pod>>, selector: &ListParams) -> Result<Vec<Arc<Pod>>> {
    Ok(pod_api.list(selector).await?.into_iter().filter_map(Decoded::into_valid).map(Arc::new).collect())
}
