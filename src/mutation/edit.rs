//! Edits raw JSON. The pod has been deserialized once, so each field either has the expected type or is absent.

use serde_json::Value;

/// Returns the array in `field`, and creates it if `field` is absent.
pub fn ensure_array(field: &mut Value) -> &mut Vec<Value> {
    match field {
        Value::Array(items) => items,
        absent => {
            *absent = Value::Array(Vec::new());
            ensure_array(absent)
        }
    }
}

pub fn push_if_absent(field: &mut Value, item: Value) {
    let items = ensure_array(field);
    if !items.contains(&item) {
        items.push(item);
    }
}
