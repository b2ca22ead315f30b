//! Checks a manifest against its generated definition, as the API server would, without a cluster.

use kube::core::cel::{ErrorKind, Validator};
use serde_json::Value;

use super::crds::build_crds;
pub use super::field_error::FieldError;

/// Returns whether `manifest` is intended as a statestore resource, even if its kind or its group is misspelt.
pub fn is_statestore_manifest(manifest: &Value) -> bool {
    manifest["apiVersion"].as_str().is_some_and(|version| version.starts_with("statestore."))
        || build_crds().iter().any(|definition| manifest["kind"] == definition.spec.names.kind)
}

/// Returns every error in `manifest`. Null fields are removed from `manifest` first, as the API server does.
pub fn validate_manifest(manifest: &mut Value) -> Vec<FieldError> {
    let mut errors = Errors::default();
    let definitions = build_crds();
    let Some(definition) = definitions.iter().find(|crd| manifest["kind"] == crd.spec.names.kind) else {
        let kinds: Vec<_> = definitions.iter().map(|crd| crd.spec.names.kind.as_str()).collect();
        errors.add("kind", format!("{} is not one of {}", manifest["kind"], kinds.join(", ")));
        return errors.0;
    };
    let version = &definition.spec.versions[0];
    let api_version = format!("{}/{}", definition.spec.group, version.name);
    if manifest["apiVersion"] != api_version {
        errors.add("apiVersion", format!("must be {api_version}"));
    }
    check_metadata(&manifest["metadata"], &mut errors);

    let mut schema = serde_json::json!(version.schema)["openAPIV3Schema"].take();
    for field in ["apiVersion", "kind", "metadata"] {
        schema["properties"][field] = serde_json::json!({});
    }
    check_structure(&schema, manifest, "", &mut errors);

    let violations = Validator::new().validate(&schema, manifest, None).err();
    for violation in violations.map(|violations| violations.into_vec()).unwrap_or_default() {
        // A rule cannot be evaluated on a field of the wrong type, and that error has already been reported.
        let is_secondary = violation.kind != ErrorKind::ValidationFailure && !errors.0.is_empty();
        if !is_secondary && errors.0.iter().all(|error| error.field != violation.field_path) {
            errors.add(&violation.field_path, violation.message);
        }
    }
    errors.0
}

#[derive(Default)]
struct Errors(Vec<FieldError>);

impl Errors {
    fn add(&mut self, field: &str, cause: impl Into<String>) {
        self.0.push(FieldError { field: field.to_owned(), cause: cause.into() });
    }
}

fn check_metadata(metadata: &Value, errors: &mut Errors) {
    let is_label = |part: &str| {
        !part.is_empty()
            && part.trim_matches('-') == part
            && part.chars().all(|character| {
                character.is_ascii_lowercase() || character.is_ascii_digit() || character == '-'
            })
    };
    if metadata["name"].is_null() {
        errors.add("metadata.name", "is required");
    } else if !metadata["name"].as_str().is_some_and(|name| name.split('.').all(is_label)) {
        errors.add("metadata.name", "must be a string of lower-case letters, digits, '-' and '.'");
    } else if let Err(error) = serde_json::from_value::<kube::api::ObjectMeta>(metadata.clone()) {
        errors.add("metadata", error.to_string());
    }
}

fn check_structure(schema: &Value, value: &mut Value, path: &str, errors: &mut Errors) {
    let (has_expected_type, expected) = match schema["type"].as_str() {
        Some("object") => (value.is_object(), "a mapping"),
        Some("array") => (value.is_array(), "a list"),
        Some("string") => (value.is_string(), "a string (put it in quotes)"),
        Some("integer") => (value.is_i64(), "an integer"),
        Some("number") => (value.is_number(), "a number"),
        Some("boolean") => (value.is_boolean(), "true or false"),
        _ if schema["x-kubernetes-int-or-string"] == true => (value.is_i64() || value.is_string(), "a size"),
        _ => return,
    };
    if !has_expected_type {
        return errors.add(path, format!("must be {expected}"));
    }
    let is_time = |text: &str| text.contains('T') && text.parse::<jiff::Timestamp>().is_ok();
    if schema["format"] == "date-time" && !value.as_str().is_some_and(is_time) {
        return errors.add(path, "must be a timestamp with a time zone, such as 2027-01-31T09:00:00Z");
    }
    if let Some(allowed) = schema["enum"].as_array().filter(|allowed| !allowed.contains(value)) {
        let allowed: Vec<_> = allowed.iter().filter_map(Value::as_str).collect();
        return errors.add(path, format!("{value} is not one of {}", allowed.join(", ")));
    }
    let (magnitude, bounds, unit) = match &*value {
        Value::String(text) => (text.chars().count() as f64, ["minLength", "maxLength"], " characters"),
        Value::Array(items) => (items.len() as f64, ["minItems", "maxItems"], " items"),
        Value::Object(fields) => (fields.len() as f64, ["minProperties", "maxProperties"], " entries"),
        other => (other.as_f64().unwrap_or_default(), ["minimum", "maximum"], ""),
    };
    match bounds.map(|bound| schema[bound].as_f64()) {
        [Some(min), _] if magnitude < min => errors.add(path, format!("must be at least {min}{unit}")),
        [_, Some(max)] if magnitude > max => errors.add(path, format!("must be at most {max}{unit}")),
        _ => check_children(schema, value, path, errors),
    }
}

fn check_children(schema: &Value, value: &mut Value, path: &str, errors: &mut Errors) {
    for (index, item) in value.as_array_mut().into_iter().flatten().enumerate() {
        check_structure(&schema["items"], item, &format!("{path}[{index}]"), errors);
    }
    let Some(fields) = value.as_object_mut() else { return };
    let get_child_path =
        |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
    fields.retain(|_, field| !field.is_null());
    for name in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        if !fields.contains_key(name) {
            errors.add(&get_child_path(name), "is required");
        }
    }
    for (name, field) in fields {
        match schema["properties"].get(name).or(schema.get("additionalProperties")) {
            Some(schema) => check_structure(schema, field, &get_child_path(name), errors),
            None => {
                let known_fields: Vec<_> = schema["properties"]
                    .as_object()
                    .into_iter()
                    .flat_map(|properties| properties.keys())
                    .cloned()
                    .collect();
                errors.add(
                    &get_child_path(name),
                    format!("is not a field; the fields here are {}", known_fields.join(", ")),
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::StateStoreProfile;

    fn validate_spec(spec: Value) -> Vec<String> {
        let mut manifest = json!({
            "apiVersion": "statestore.dev/v1alpha1", "kind": "StateStoreProfile",
            "metadata": {"name": "orders"}, "spec": spec,
        });
        let errors: Vec<_> = validate_manifest(&mut manifest).iter().map(ToString::to_string).collect();
        if errors.is_empty() {
            serde_json::from_value::<StateStoreProfile>(manifest).expect("a valid profile must deserialize");
        }
        errors
    }

    #[test]
    fn common_size_formats_and_null_sections_are_valid() {
        for size in [json!("2Gi"), json!("2G"), json!("1.5Gi"), json!(2_000_000_000)] {
            let spec = json!({
                "engine": "Flink", "checkpoints": {"location": "s3a://state/orders/"},
                "memory": {"rocksdb": size, "headroom": 0}, "volume": null,
            });
            assert_eq!(validate_spec(spec), [""; 0]);
        }
    }

    #[test]
    fn all_errors_are_reported_together_with_their_fields() {
        let errors = validate_spec(json!({
            "engine": "flink",
            "checkpoints": {"location": "s3://key:secret@state", "secretName": "a", "serviceAccountName": "b"},
            "memory": {"rocksdb": 2048, "headroom": "512m"},
            "volume": {"sise": "1Gi", "nodeSelector": {"disk": "two words"}},
            "recovery": {"standbyNodes": -1},
        }));
        let mut fields: Vec<_> = errors.iter().map(|error| error.split(':').next().unwrap()).collect();
        fields.sort_unstable();
        assert_eq!(
            fields,
            [
                "spec.checkpoints",
                "spec.checkpoints.location",
                "spec.engine",
                "spec.memory.headroom",
                "spec.memory.rocksdb",
                "spec.recovery.standbyNodes",
                "spec.volume.nodeSelector",
                "spec.volume.sise",
            ],
            "{errors:#?}"
        );
        assert!(!errors.concat().contains("key:secret"));
    }

    #[test]
    fn missing_or_mistyped_field_is_reported_once() {
        assert_eq!(validate_spec(json!({"engine": "Flink"})), ["spec.checkpoints: is required"]);
        assert_eq!(
            validate_spec(json!({"engine": "Flink", "checkpoints": {"location": 3}})),
            ["spec.checkpoints.location: must be a string (put it in quotes)"]
        );
    }
}
