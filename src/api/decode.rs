//! Deserializes stored objects one at a time, so that an invalid object fails no list and no watch.
//!
//! The API server accepts values that our types reject: a time in the last day of year 9999, an integer above
//! `i32::MAX`, or `managedFields` nested beyond the recursion limit of `serde_json`.

use std::{borrow::Cow, collections::BTreeMap};

use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};
use serde_path_to_error::Segment;
use tracing::debug;

use super::{StateStoreProfile, message_limit::truncate_message};

/// No field of a Kubernetes type is nested this deep, except in `managedFields`.
const MAX_DEPTH: usize = 32;
/// Each removal deserializes the whole object again. After this many, whole sections are emptied.
const MAX_FIELD_REMOVALS: usize = 16;
/// A section is `spec`, `status`, or a top-level timestamp of an Event.
const MAX_SECTION_REMOVALS: usize = 8;

/// A `K`, or the reason why the stored object is not a valid `K`. Use it as `Api<Decoded<K>>`.
///
/// An object of a built-in kind loses only its invalid fields, because a missing pod or node would change the
/// plans for other objects. A custom resource loses only `managedFields`, because without an invalid field such as
/// `spec.snapshot.before` it would request something else.
#[derive(Clone, Debug)]
pub struct Decoded<K>(pub Result<K, Box<InvalidObject>>);

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{kind} {}/{} is invalid: {cause}",
    metadata.namespace.as_deref().unwrap_or_default(),
    metadata.name.as_deref().unwrap_or_default()
)]
pub struct InvalidObject {
    pub kind: String,
    pub metadata: ObjectMeta,
    /// The stored status, or null.
    pub status: Value,
    /// The field's path, its value and the error.
    pub cause: String,
}

impl<K> Decoded<K> {
    pub fn into_valid(self) -> Option<K> {
        self.0.ok()
    }
}

impl<'de, K: Resource<DynamicType = ()> + DeserializeOwned> Deserialize<'de> for Decoded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        Ok(Self(serde_json::from_str(json.get()).or_else(|_| decode_leniently(&json))))
    }
}

fn decode_leniently<K>(json: &RawValue) -> Result<K, Box<InvalidObject>>
where
    K: Resource<DynamicType = ()> + DeserializeOwned,
{
    let is_custom_resource = K::group(&()) == StateStoreProfile::group(&());
    let (mut object, mut removal_count) = (parse_without_managed_fields(json, 0), 0);
    loop {
        let error = match serde_path_to_error::deserialize(&object) {
            Ok(decoded) => return Ok(decoded),
            Err(error) => error,
        };
        let path: Vec<_> = error.path().iter().map_while(format_pointer_token).collect();
        let path = if removal_count < MAX_FIELD_REMOVALS { &path[..] } else { &path[..path.len().min(1)] };
        if is_custom_resource
            || removal_count >= MAX_FIELD_REMOVALS + MAX_SECTION_REMOVALS
            || remove_field(&mut object, path).is_none()
        {
            let value = object.pointer(&path.concat()).filter(|value| value.is_string() || value.is_number());
            let value = value.map(|value| format!(" {value}")).unwrap_or_default();
            return Err(Box::new(InvalidObject {
                kind: K::kind(&()).into_owned(),
                metadata: read_identity(&object["metadata"]),
                status: object["status"].clone(),
                cause: truncate_message(&format!(
                    "{}: unsupported value{value}: {}",
                    error.path(),
                    error.inner()
                )),
            }));
        }
        debug!(kind = %K::kind(&()), name = %object["metadata"]["name"], %error, "ignored an invalid field");
        removal_count += 1;
    }
}

/// Parses one level at a time, since `RawValue` skips nested values without recursion.
fn parse_without_managed_fields(json: &RawValue, depth: usize) -> Value {
    let (text, parse_child) = (json.get(), |child| parse_without_managed_fields(child, depth + 1));
    match text.as_bytes().first() {
        _ if depth > MAX_DEPTH => Value::Null,
        Some(b'{') => {
            let mut fields: BTreeMap<String, &RawValue> = serde_json::from_str(text).unwrap_or_default();
            fields.retain(|key, value| key != "managedFields" || !value.get().starts_with('['));
            fields.into_iter().map(|(key, value)| (key, parse_child(value))).collect()
        }
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(text).unwrap_or_default();
            items.into_iter().map(parse_child).collect()
        }
        _ => serde_json::from_str(text).unwrap_or_default(),
    }
}

/// Returns `segment` as a JSON pointer token with its leading slash.
fn format_pointer_token(segment: &Segment) -> Option<String> {
    match segment {
        Segment::Seq { index } => Some(format!("/{index}")),
        Segment::Map { key } => Some(format!("/{}", key.replace('~', "~0").replace('/', "~1"))),
        Segment::Enum { .. } | Segment::Unknown => None,
    }
}

/// Removes the value at `path`. A top-level object is emptied instead, since `K` may require it.
fn remove_field(object: &mut Value, path: &[String]) -> Option<()> {
    let pointer = path.concat();
    match (path, object.pointer_mut(&pointer)?) {
        ([], _) => None,
        ([section], _) if section == "/metadata" => None,
        ([_], Value::Object(fields)) => (!fields.is_empty()).then(|| fields.clear()),
        _ => {
            let patch: json_patch::Patch =
                serde_json::from_value(json!([{"op": "remove", "path": pointer}])).ok()?;
            json_patch::patch(object, &patch).ok()
        }
    }
}

fn read_identity(metadata: &Value) -> ObjectMeta {
    let get_string = |key: &str| metadata[key].as_str().map(str::to_owned);
    ObjectMeta {
        name: get_string("name"),
        namespace: get_string("namespace"),
        uid: get_string("uid"),
        resource_version: get_string("resourceVersion"),
        generation: metadata["generation"].as_i64(),
        ..ObjectMeta::default()
    }
}

impl<K: Resource> Resource for Decoded<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic_type)
    }

    fn group(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::group(dynamic_type)
    }

    fn version(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::version(dynamic_type)
    }

    fn plural(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic_type)
    }

    fn metadata_api() -> bool {
        K::metadata_api()
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.as_ref().map_or_else(|invalid| &invalid.metadata, K::meta)
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.as_mut().map_or_else(|invalid| &mut invalid.metadata, K::meta_mut)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use kube::{ResourceExt, api::ObjectList};

    use super::*;
    use crate::api::StateRestore;

    const UNSUPPORTED_TIME: &str = "9999-12-31T23:59:59Z";

    fn decode_list<K: Resource<DynamicType = ()> + Clone + DeserializeOwned>(
        items: Value,
    ) -> Vec<Decoded<K>> {
        let list = json!({"kind": "List", "apiVersion": "v1", "items": items}).to_string();
        serde_json::from_str::<ObjectList<Decoded<K>>>(&list).unwrap().items
    }

    fn build_restore(metadata: Value, request: Value) -> Value {
        json!({"metadata": metadata, "spec": {"profile": "orders", "job": "web", "snapshot": request}})
    }

    #[test]
    fn invalid_custom_resource_names_its_field_and_leaves_other_items_valid() {
        let metadata = json!({"name": "a", "namespace": "shop", "resourceVersion": "7"});
        let restores = decode_list::<StateRestore>(json!([
            build_restore(metadata.clone(), json!({"before": UNSUPPORTED_TIME})),
            build_restore(metadata.clone(), json!({"nodes": 1_u64 << 40})),
            build_restore(metadata, json!({})),
        ]));
        let get_message = |index: usize| restores[index].0.as_ref().unwrap_err().to_string();
        let expected = "StateRestore shop/a is invalid: spec.snapshot.before: unsupported value \"9999-12-31";
        assert!(get_message(0).starts_with(expected), "{}", get_message(0));
        assert!(get_message(1).contains("spec.snapshot.nodes: unsupported value 1099511627776"));
        assert_eq!(restores[0].resource_version().as_deref(), Some("7"));
        assert!(restores[2].0.is_ok());
    }

    #[test]
    fn managed_fields_invalidate_no_object() {
        let nested = (0..200).fold(json!({}), |inner, _| json!({"f:a": inner}));
        for entry in [json!({"time": UNSUPPORTED_TIME}), json!({"fieldsV1": nested})] {
            let restore = build_restore(json!({"name": "a", "managedFields": [entry]}), json!({}));
            assert!(decode_list::<StateRestore>(json!([restore]))[0].0.is_ok());
        }
    }

    #[test]
    fn built_in_object_loses_only_invalid_fields_or_their_section() {
        let decode_node = |taint_count: usize| {
            let taint = json!({"key": "a", "effect": "NoExecute", "timeAdded": UNSUPPORTED_TIME});
            let spec = json!({"taints": vec![taint; taint_count]});
            let node = json!({"metadata": {"name": "n1"}, "spec": spec, "status": {"phase": "Running"}});
            decode_list::<Node>(json!([node])).remove(0).0.unwrap()
        };
        assert_eq!(decode_node(2).spec.unwrap().taints.unwrap().len(), 2);
        let node = decode_node(100);
        assert_eq!((node.spec.unwrap().taints, node.status.unwrap().phase), (None, Some("Running".into())));
    }
}
