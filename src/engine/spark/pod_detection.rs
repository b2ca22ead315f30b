//! Detects Spark's pods.

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    api::names::JOB_LABEL,
    engine::{JobMember, Role, Version, notation::parse_version},
};

/// The labels in which Kubeflow's and Apache's operator put an application's name.
pub const OPERATOR_LABELS: [&str; 2] = ["sparkoperator.k8s.io/app-name", "spark.operator/spark-app-name"];
/// In order of precedence. The driver passes its name to the executors in `JOB_LABEL`, since a job's code can
/// change the name that they would otherwise get.
const NAME_LABELS: [&str; 4] = [JOB_LABEL, OPERATOR_LABELS[0], OPERATOR_LABELS[1], "spark-app-name"];

fn parse_role(name: &str) -> Option<Role> {
    match name {
        "driver" => Some(Role::Coordinator),
        "executor" => Some(Role::Worker),
        _ => None,
    }
}

pub fn detect_member(pod: &Pod) -> Option<JobMember> {
    let containers = &pod.spec.as_ref()?.containers;
    let get_role_from_args = |container: &Container| parse_role(container.args.as_ref()?.first()?);
    let get_role_from_name =
        |container: &Container| parse_role(container.name.strip_prefix("spark-kubernetes-")?);
    let mut roles = containers
        .iter()
        .map(|container| get_role_from_args(container).or_else(|| get_role_from_name(container)))
        .enumerate();
    let (container, role) = roles.find_map(|(index, role)| Some((index, role?))).or_else(|| {
        // As in Spark's pod templates, the first container runs Spark.
        containers.first().and(Some((0, parse_role(pod.labels().get("spark-role")?)?)))
    })?;
    let job = NAME_LABELS.iter().find_map(|label| pod.labels().get(*label).filter(|name| !name.is_empty()));
    Some(JobMember { role, job: job.cloned(), container_index: container })
}

/// Returns the executor id of `pod`, or `None` if `pod` is not an executor of `driver`.
pub fn get_executor_id<'a>(driver: &Pod, pod: &'a Pod) -> Option<&'a str> {
    let get_application_id = |pod: &Pod| pod.labels().get("spark-app-selector").cloned();
    let id =
        pod.labels().get("spark-exec-id").filter(|_| get_application_id(pod) == get_application_id(driver));
    id.map(String::as_str)
}

/// Returns the Spark version of `pod`, or `None` if the version is uncertain.
pub fn detect_version(pod: &Pod, member: &JobMember) -> Option<Version> {
    // The `spark-version` label has the version of the process that created the pod. For a driver, that can be
    // an operator, which bundles a different Spark.
    if member.role == Role::Coordinator
        && OPERATOR_LABELS.iter().any(|label| pod.labels().contains_key(*label))
    {
        let image = pod.spec.as_ref()?.containers[member.container_index].image.as_ref()?;
        parse_version(image.rsplit_once("spark:")?.1)
    } else {
        parse_version(pod.labels().get("spark-version")?)
    }
}

/// The job is named after `profile`, because no field that a template can reference holds the same job name in
/// both roles.
pub fn build_minimal_pod(role: Role, profile: &str) -> Value {
    let role = if role == Role::Worker { "executor" } else { "driver" };
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"labels": {JOB_LABEL: profile}},
        "spec": {"containers": [{"name": format!("spark-kubernetes-{role}")}]},
    })
}
