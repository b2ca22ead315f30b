//! The Jobs that run `statestore archive`, and their outcomes. No I/O.

use std::sync::Arc;

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{JobSettings, store_pod::StorePod};
use crate::{
    api::{
        StateStoreProfile,
        names::{ARCHIVE_JOB_LABEL, PERMANENT_ERROR_EXIT_CODE, escape_variable_references},
        truncate_message,
    },
    kubernetes::pod::PodExt,
    protocol::{DecodeError, decode_message},
};

const CONTAINER_NAME: &str = "archive";

pub fn build_archive_job(
    name: &str,
    owner: &impl Resource<DynamicType = ()>,
    (profile, worker): (&StateStoreProfile, Option<&Pod>),
    args: &[String],
    settings: &JobSettings,
) -> serde_json::Result<Job> {
    let labels = json!({ARCHIVE_JOB_LABEL: owner.uid(), "app.kubernetes.io/managed-by": "statestore"});
    let template =
        build_archive_pod_template(&StorePod::new_writer(profile, worker), args, &labels, settings);
    let failure_rules = json!([
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [PERMANENT_ERROR_EXIT_CODE]}},
    ]);
    serde_json::from_value(json!({
        "metadata": {
            "name": name,
            "namespace": owner.namespace(),
            "labels": labels,
            "ownerReferences": owner.owner_ref(&()).as_slice(),
        },
        "spec": {"backoffLimit": 4, "podFailurePolicy": {"rules": failure_rules}, "template": template},
    }))
}

pub fn build_archive_pod_template(
    store_pod: &StorePod,
    args: &[String],
    labels: &Value,
    settings: &JobSettings,
) -> Value {
    let command =
        ["archive", "--report=/dev/termination-log"].into_iter().chain(args.iter().map(String::as_str));
    let mut template = store_pod.build_template(
        CONTAINER_NAME,
        command.map(escape_variable_references).collect(),
        labels,
        settings,
    );
    template["spec"]["restartPolicy"] = "Never".into();
    template["spec"]["containers"][0]["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
    template
}

#[derive(Clone, Debug, Default)]
pub struct ArchiveJob {
    pub job: Arc<Job>,
    /// Oldest first.
    pub pods: Vec<Arc<Pod>>,
}

#[derive(Debug, PartialEq)]
pub enum JobOutcome<T> {
    /// Holds the error of the last attempt, or the reason why the container is waiting.
    Running(Option<String>),
    Succeeded(T),
    Failed(String),
    /// The Job completed, but its pod, which held the report, has been deleted.
    ReportLost,
}

impl ArchiveJob {
    pub fn get_outcome<T: DeserializeOwned>(&self) -> JobOutcome<T> {
        let statuses = self.pods.iter().filter_map(|pod| pod.status.as_ref()?.container_statuses.as_ref());
        let states = statuses
            .flatten()
            .filter(|status| status.name == CONTAINER_NAME)
            .filter_map(|status| status.state.as_ref());
        let mut last_error = None;
        for state in states {
            match (&state.terminated, &state.waiting) {
                (Some(termination), _) if termination.exit_code == 0 => {
                    return match decode_message(termination.message.as_deref().unwrap_or_default().as_bytes())
                    {
                        Ok(report) => JobOutcome::Succeeded(report),
                        Err(DecodeError::InvalidJson(_)) => JobOutcome::Failed(
                            "the archive Job wrote no report to its termination log".into(),
                        ),
                        Err(error @ DecodeError::UnsupportedVersion(_)) => {
                            JobOutcome::Failed(format!("cannot decode the archive Job's report: {error}"))
                        }
                    };
                }
                (Some(termination), _) => {
                    last_error = termination
                        .message
                        .clone()
                        .filter(|message| !message.is_empty())
                        .or(termination.reason.clone())
                }
                (_, Some(waiting)) => last_error = waiting.message.clone().or(last_error),
                _ => {}
            }
        }
        let last_error = last_error.map(|text| truncate_message(text.trim()));
        let conditions = self.job.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let final_condition = conditions
            .filter(|condition| condition.status == "True")
            .find(|condition| ["Complete", "Failed"].contains(&&*condition.type_));
        match final_condition {
            Some(condition) if condition.type_ == "Failed" => {
                JobOutcome::Failed(last_error.or(condition.message.clone()).unwrap_or_default())
            }
            Some(_) if self.pods.iter().all(|pod| !pod.is_live()) => JobOutcome::ReportLost,
            _ => JobOutcome::Running(last_error),
        }
    }
}
