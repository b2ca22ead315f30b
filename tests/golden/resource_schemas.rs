//! The fields, enum values, defaults and validation rules of the custom resources.

use serde_json::Value;

use crate::golden_file::assert_matches_golden_file;

/// Adds one line for the field at `path` and one for each field below it. Descriptions and messages may change.
fn collect_fields(path: &str, schema: &Value, lines: &mut Vec<String>) {
    let mut line = path.to_owned();
    let mut children = Vec::new();
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("description" | "title", _) => {}
            ("properties", Value::Object(fields)) => {
                children.extend(fields.iter().map(|(name, field)| (format!("{path}.{name}"), field)));
            }
            ("items" | "additionalProperties", _) => children.push((format!("{path}[]"), value)),
            ("x-kubernetes-validations", Value::Array(rules)) => {
                line.extend(rules.iter().map(|rule| format!(" rule={}", rule["rule"])));
            }
            _ => line += &format!(" {keyword}={value}"),
        }
    }
    lines.push(line);
    for (child_path, child) in children {
        collect_fields(&child_path, child, lines);
    }
}

#[test]
fn custom_resource_fields_are_unchanged() {
    let mut lines = Vec::new();
    for definition in statestore::api::build_crds() {
        let spec = serde_json::to_value(definition.spec).unwrap();
        for version in spec["versions"].as_array().unwrap() {
            let root =
                format!("{}/{}", spec["names"]["kind"].as_str().unwrap(), version["name"].as_str().unwrap());
            lines.push(format!("{root} names={}", spec["names"]));
            for column in version["additionalPrinterColumns"].as_array().unwrap() {
                lines.push(format!("{root} column={} path={}", column["name"], column["jsonPath"]));
            }
            collect_fields(&root, &version["schema"]["openAPIV3Schema"], &mut lines);
        }
    }
    assert_matches_golden_file("resource-fields.txt", lines);
}
