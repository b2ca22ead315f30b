//! Merges pod templates and reads scalar fields, as the engines' operators do.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{notation::parse_memory_size, pod::ConfigFiles};

/// A pod that a manifest would create, with only the fields that a pod mutation depends on.
pub struct PodPreview {
    pub pod: Value,
    /// The job's configuration, if the manifest contains it.
    pub config: Option<ConfigFiles>,
}

impl PodPreview {
    pub fn from_pod(pod: Value) -> Self {
        Self { pod, config: None }
    }
}

/// Returns a pod named `name`. Each of `templates` overrides those before it.
pub fn merge_pod_templates(name: &str, templates: &[&Value]) -> Value {
    let mut pod = json!({});
    templates.iter().for_each(|template| merge_values(&mut pod, template));
    merge_values(&mut pod, &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}));
    pod
}

/// Merges `patch` into `base`. List items are matched by `name`, and a null in `patch` changes nothing.
fn merge_values(base: &mut Value, patch: &Value) {
    match (base, patch) {
        (_, Value::Null) => {}
        (base, Value::Object(fields)) => {
            if !base.is_object() {
                *base = json!({});
            }
            for (key, field) in fields.iter().filter(|(_, field)| !field.is_null()) {
                merge_values(&mut base[key], field);
            }
        }
        (Value::Array(items), Value::Array(patches)) if patches.iter().all(Value::is_object) => {
            for patch in patches {
                match items.iter_mut().find(|item| patch["name"].is_string() && item["name"] == patch["name"])
                {
                    Some(item) => merge_values(item, patch),
                    None => items.push(patch.clone()),
                }
            }
        }
        (base, patch) => *base = patch.clone(),
    }
}

/// Returns a number or a string as the text that an engine would read, and `None` for any other `value`.
pub fn format_scalar(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned).or_else(|| value.as_number().map(ToString::to_string))
}

/// Parses `text` into bytes. The error names `field`.
pub fn parse_size_field(text: &str, field: &str) -> Result<u64> {
    parse_memory_size(text).with_context(|| format!("{field}: {text:?} is not a size such as 2048m or 2g"))
}
