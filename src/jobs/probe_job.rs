//! The Job that `statestore doctor` runs to list a profile's checkpoint location with the followers' identity.

use std::time::Duration;

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use serde_json::json;

use super::{JobSettings, archive_job::build_archive_pod_template, store_pod::StorePod};
use crate::api::StateStoreProfile;

/// How long the caller waits for the Job's outcome.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(45);

pub fn build_probe_job(
    profile: &StateStoreProfile,
    worker: Option<&Pod>,
    settings: &JobSettings,
) -> serde_json::Result<Job> {
    let args = ["list".to_owned(), profile.spec.checkpoints.location.clone()];
    let template =
        build_archive_pod_template(&StorePod::new_reader(profile, worker), &args, &json!({}), settings);
    serde_json::from_value(json!({
        "metadata": {"generateName": "statestore-doctor-"},
        "spec": {
            "backoffLimit": 0,
            // With the deadline and the TTL, Kubernetes deletes the Job if the command is interrupted.
            "activeDeadlineSeconds": 2 * PROBE_TIMEOUT.as_secs(),
            "ttlSecondsAfterFinished": 60,
            "template": template,
        },
    }))
}
