//! Predicts the driver pod and an executor pod of a SparkApplication, for Kubeflow's and for Apache's operator.

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::pod_detection::OPERATOR_LABELS;
use crate::{
    api::{ByteSize, names::PROFILE_LABEL},
    engine::pod_template::{format_scalar, merge_pod_templates, parse_size_field},
};

const MIN_OVERHEAD_BYTES: u64 = 384 << 20;

pub fn preview_kubeflow_pods(name: &str, spec: &Value) -> Result<[Value; 2]> {
    let mut settings = spec["sparkConf"].as_object().cloned().unwrap_or_default();
    let mut add_setting =
        |key: String, value: &Value| settings.extend(format_scalar(value).map(|text| (key, text.into())));
    add_setting("spark.kubernetes.container.image".into(), &spec["image"]);
    let templates = ["driver", "executor"].map(|role| {
        let role_spec = &spec[role];
        add_setting(format!("spark.{role}.memoryOverheadFactor"), &spec["memoryOverheadFactor"]);
        ["memory", "memoryOverhead", "cores"].iter().for_each(|field| add_setting(format!("spark.{role}.{field}"), &role_spec[field]));
        let container = json!({"name": format!("spark-kubernetes-{role}"), "env": role_spec["env"].as_array().unwrap_or(&Vec::new())});
        merge_pod_templates(name, &[&role_spec["template"], &json!({"metadata": {"labels": role_spec["labels"]}, "spec": {"containers": [container]}})])
    });
    build_pods((OPERATOR_LABELS[0], name), &spec["sparkVersion"], &settings, templates.each_ref())
}

pub fn preview_apache_pods(name: &str, spec: &Value) -> Result<[Value; 2]> {
    let settings = spec["sparkConf"].as_object().cloned().unwrap_or_default();
    let templates = ["driverSpec", "executorSpec"].map(|role| &spec[role]["podTemplateSpec"]);
    build_pods((OPERATOR_LABELS[1], name), &spec["runtimeVersions"]["sparkVersion"], &settings, templates)
}

fn build_pods(
    (name_label, name): (&str, &str),
    version: &Value,
    settings: &Map<String, Value>,
    [driver, executor]: [&Value; 2],
) -> Result<[Value; 2]> {
    let get_setting = |key: &str| settings.get(key).and_then(format_scalar);
    // A number without a unit is in MiB.
    let get_size = |key: &str| {
        let add_default_unit = |text: String| {
            if text.ends_with(|character: char| character.is_ascii_digit()) { text + "m" } else { text }
        };
        get_setting(key).map(|text| parse_size_field(&add_default_unit(text), key)).transpose()
    };
    let build_pod = |role: &str, template: &Value, profile: &Value| -> Result<Value> {
        let heap = get_size(&format!("spark.{role}.memory"))?.unwrap_or(1 << 30);
        let factor =
            get_setting(&format!("spark.{role}.memoryOverheadFactor")).and_then(|factor| factor.parse().ok());
        let default_overhead =
            (ByteSize(heap).scale(factor.unwrap_or(0.1)).0 >> 20 << 20).max(MIN_OVERHEAD_BYTES);
        let memory =
            ByteSize(heap.saturating_add(
                get_size(&format!("spark.{role}.memoryOverhead"))?.unwrap_or(default_overhead),
            ));
        let cpu = get_setting(&format!("spark.{role}.cores")).unwrap_or_else(|| "1".to_owned());

        let mut labels = json!({name_label: name, "spark-role": role, "spark-version": format_scalar(version), PROFILE_LABEL: profile});
        let prefix = format!("spark.kubernetes.{role}.label.");
        settings
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?, format_scalar(value)?)))
            .for_each(|(key, value)| {
                labels[key] = value.into();
            });
        // Spark runs in the template's first container.
        let container_name = template["spec"]["containers"][0]["name"].as_str().map(str::to_owned);
        let container = json!({
            "name": container_name.unwrap_or_else(|| format!("spark-kubernetes-{role}")),
            "image": get_setting("spark.kubernetes.container.image").unwrap_or_else(|| "spark".to_owned()),
            "args": [role],
            "env": [{"name": format!("SPARK_{}_MEMORY", role.to_uppercase()), "value": format!("{}m", heap >> 20)}],
            "resources": {"requests": {"cpu": cpu, "memory": memory}, "limits": {"memory": memory}},
        });
        let generated = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
        Ok(merge_pod_templates(&format!("{name}-{role}"), &[template, &generated]))
    };
    let driver = build_pod("driver", driver, &Value::Null)?;
    // The driver passes the profile label to its executors.
    let executor = build_pod("executor", executor, &driver["metadata"]["labels"][PROFILE_LABEL])?;
    Ok([driver, executor])
}
