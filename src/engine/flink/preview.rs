//! Predicts the JobManager pod and a TaskManager pod of a FlinkDeployment.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Container;
use serde_json::{Map, Value, json};

use super::{
    config::{JobConfig, parse_map_entries},
    pod_detection::MAIN_CONTAINER,
};
use crate::{
    api::{ByteSize, names::PROFILE_LABEL},
    engine::{
        ConfigFiles,
        pod_template::{PodPreview, format_scalar, merge_pod_templates, parse_size_field},
    },
};

pub fn preview_pods(name: &str, spec: &Value) -> Result<Vec<PodPreview>> {
    let is_native = spec["mode"] != "standalone";
    let mut previews: Vec<PodPreview> = Vec::new();
    for (field, role) in [("jobManager", "jobmanager"), ("taskManager", "taskmanager")] {
        let (role_spec, key) = (&spec[field], format!("{role}.memory.process.size"));
        let mut settings = spec["flinkConfiguration"].as_object().cloned().unwrap_or_default();
        let memory_fields = [&role_spec["resource"]["memory"], &role_spec["resources"]["requests"]["memory"]];
        if let Some(memory) = memory_fields.into_iter().find_map(format_scalar) {
            settings.insert(
                key.clone(),
                format!("{}b", parse_size_field(&memory, &format!("spec.{field}.resource.memory"))?).into(),
            );
        }
        let files: ConfigFiles = [("config.yaml".to_owned(), Value::Object(settings).to_string())].into();
        let config = JobConfig::read(Some(&files), &Container::default(), None);
        let memory =
            config.get(&[&key]).with_context(|| format!("spec.{field}.resource.memory: is required"))?;
        let memory = ByteSize(parse_size_field(memory, &key)?);

        let mut labels = Map::from_iter([("app".into(), name.into()), ("component".into(), role.into())]);
        // In native mode, the JobManager passes the profile label to its workers.
        let inherited_profile = previews
            .first()
            .filter(|_| is_native)
            .map(|coordinator| &coordinator.pod["metadata"]["labels"][PROFILE_LABEL]);
        labels.extend(inherited_profile.map(|profile| (PROFILE_LABEL.into(), profile.clone())));
        let configured_labels =
            parse_map_entries(config.get(&[&format!("kubernetes.{role}.labels")]).unwrap_or_default());
        labels.extend(configured_labels.map(|(key, value)| (key.into(), value.into())));
        let args = match role {
            _ if is_native => json!(["bash", "-c", format!("kubernetes-{role}.sh")]),
            "jobmanager" if spec["job"].is_object() => json!(["standalone-job"]),
            _ => json!([role]),
        };
        let cpu = format_scalar(&role_spec["resource"]["cpu"]).unwrap_or_else(|| "1".to_owned());
        let resources = json!({"cpu": cpu, "memory": memory});
        let container = json!({
            "name": MAIN_CONTAINER,
            "image": spec["image"].as_str().unwrap_or("flink"),
            "args": args,
            "resources": {"requests": resources, "limits": resources},
        });
        let generated = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
        let pod = merge_pod_templates(
            &format!("{name}-{role}"),
            &[&spec["podTemplate"], &role_spec["podTemplate"], &generated],
        );
        previews.push(PodPreview { pod, config: Some(files) });
    }
    Ok(previews)
}
