//! Predicts the pods that a manifest would create.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{
    pod_template::{PodPreview, merge_pod_templates},
    registry::list_engines,
};

/// Returns no pod if the kind of `manifest` creates none.
pub fn preview_pods(manifest: &Value) -> Result<Vec<PodPreview>> {
    let (name, spec) = (manifest["metadata"]["name"].as_str().unwrap_or_default(), &manifest["spec"]);
    let api_group = manifest["apiVersion"].as_str().unwrap_or_default().split('/').next().unwrap_or_default();
    let kind = manifest["kind"].as_str().unwrap_or_default();
    if let Some(engine) = list_engines().find(|engine| engine.capabilities().application_kind == kind) {
        ensure!(!name.is_empty(), "metadata.name: is required, since it names the job");
        return engine.preview_pods(api_group, name, spec);
    }
    Ok(match (api_group, kind) {
        (_, "Pod") => vec![PodPreview::from_pod(manifest.clone())],
        ("apps", "Deployment" | "StatefulSet") | ("batch", "Job") => {
            vec![PodPreview::from_pod(merge_pod_templates(name, &[&spec["template"]]))]
        }
        _ => Vec::new(),
    })
}

/// Returns the kinds of custom resource that `preview_pods` accepts.
pub fn list_application_kinds() -> Vec<&'static str> {
    list_engines().map(|engine| engine.capabilities().application_kind).collect()
}
