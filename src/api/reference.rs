//! Generates `docs/api.md` from the CustomResourceDefinitions.

use serde_json::{Value, json};

pub fn render_markdown() -> String {
    let mut page = String::from(
        "# API reference\n\n<!-- Generated from src/api by `make generate`. -->\n\n\
         `kubectl explain` shows the same text. A size is a Kubernetes quantity such as `512Mi`, `2Gi` or `2G`.\n",
    );
    for definition in super::build_crds() {
        let version = &definition.spec.versions[0];
        let schema = &json!(version.schema)["openAPIV3Schema"];
        page += &format!(
            "\n## {}\n\n`{}/{}`, namespaced. {}\n",
            definition.spec.names.kind,
            definition.spec.group,
            version.name,
            get_description(schema)
        );
        for section in ["spec", "status"] {
            page += &format!("\n| Field of `{section}` | Type | Default | Meaning |\n|---|---|---|---|\n");
            add_rows(&schema["properties"][section], "", &mut page);
        }
    }
    page
}

fn add_rows(schema: &Value, prefix: &str, page: &mut String) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let is_required = schema["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
        let default = match &field["default"] {
            _ if is_required => "required".to_owned(),
            Value::Null | Value::Object(_) => String::new(),
            Value::String(text) => format!("`{text}`"),
            other => format!("`{other}`"),
        };
        *page += &format!(
            "| `{prefix}{name}` | {} | {default} | {} |\n",
            format_type(field),
            get_description(field)
        );
        add_rows(field, &format!("{prefix}{name}."), page);
        // Conditions have the standard Kubernetes fields.
        if name != "conditions" {
            add_rows(&field["items"], &format!("{prefix}{name}[]."), page);
        }
    }
}

fn format_type(field: &Value) -> String {
    if let Some(values) = field["enum"].as_array() {
        let values: Vec<_> =
            values.iter().filter_map(Value::as_str).map(|value| format!("`{value}`")).collect();
        return values.join(", ");
    }
    match (field["type"].as_str(), field["minimum"].as_f64().zip(field["maximum"].as_f64())) {
        (_, Some((min, max))) => format!("{min} to {max}"),
        _ if field["format"] == "date-time" => "time".to_owned(),
        (Some("array"), _) => "list".to_owned(),
        (name, _) => name.unwrap_or("size").to_owned(),
    }
}

fn get_description(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().replace('\n', " ")
}
