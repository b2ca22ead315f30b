//! An in-process fake of the Kubernetes API server, with injectable faults. It opens no socket.
//!
//! It stores any resource as JSON, and implements list, watch, create, patch, delete and eviction. It checks
//! resource versions and label selectors, but no schemas and no field selectors.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, channel::mpsc};
use jiff::Timestamp;
use kube::Client;
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Status(u16),
    /// The request is not applied, and gets no response.
    Timeout,
    /// The request is applied, but gets no response.
    LostResponse,
}

#[derive(Clone, Default)]
pub struct ApiServer(Arc<Mutex<Storage>>);

#[derive(Default)]
struct Storage {
    /// Keyed by resource, namespace and name.
    objects: BTreeMap<(String, String, String), Value>,
    /// The resource, event type and object of each change. Its resource version is its index plus 1.
    history: Vec<(String, &'static str, Value)>,
    watchers: Vec<(Selector, mpsc::UnboundedSender<String>)>,
    /// Keyed by the prefix of a request's description, such as `POST jobs/web`.
    faults: Vec<(String, Fault)>,
    requests: Vec<String>,
}

struct Selector {
    resource: String,
    namespace: String,
    labels: String,
}

impl ApiServer {
    pub fn create_client(&self) -> Client {
        Client::new(Router::new().fallback(handle_request).with_state(self.clone()), "default")
    }

    /// Creates or replaces `object`.
    pub fn put(&self, resource: &str, object: impl Serialize) {
        self.lock().store(resource, json!(object));
    }

    pub fn merge(&self, resource: &str, name: &str, patch: Value) {
        let mut object = self.get(resource, name);
        json_patch::merge(&mut object, &patch);
        self.put(resource, object);
    }

    pub fn delete(&self, resource: &str, name: &str) {
        let object = self.get(resource, name);
        self.lock().remove(resource, object);
    }

    /// Returns null if there is no such object in any namespace.
    pub fn get(&self, resource: &str, name: &str) -> Value {
        self.list(resource).into_iter().find(|object| object["metadata"]["name"] == name).unwrap_or_default()
    }

    pub fn list(&self, resource: &str) -> Vec<Value> {
        let storage = self.lock();
        storage
            .objects
            .iter()
            .filter(|(key, _)| key.0 == resource)
            .map(|(_, object)| object.clone())
            .collect()
    }

    /// Fails each request whose description, `METHOD resource/name/subresource`, starts with `prefix`.
    pub fn inject_fault(&self, prefix: &str, fault: Fault) {
        self.lock().faults.push((prefix.to_owned(), fault));
    }

    pub fn clear_faults(&self) {
        self.lock().faults.clear();
    }

    pub fn count_requests(&self, prefix: &str) -> usize {
        self.lock().requests.iter().filter(|request| request.starts_with(prefix)).count()
    }

    fn lock(&self) -> MutexGuard<'_, Storage> {
        self.0.lock()
    }
}

async fn handle_request(
    State(server): State<ApiServer>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    if uri.path() == "/apis" {
        return Json(json!({"groups": []})).into_response();
    }
    let segments: Vec<_> =
        uri.path().split('/').skip(if uri.path().starts_with("/apis") { 4 } else { 3 }).collect();
    let (namespace, path) = match segments.as_slice() {
        ["namespaces", namespace, path @ ..] => (*namespace, path),
        path => ("", path),
    };
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let name = path.get(1).copied().or(body["metadata"]["name"].as_str()).unwrap_or_default().to_owned();
    let (resource, subresource) = (path[0], path.get(2).copied().unwrap_or_default());
    let description = format!("{method} {resource}/{name}/{subresource}");
    let fault = {
        let mut storage = server.lock();
        storage.requests.push(description.clone());
        storage.faults.iter().find(|(prefix, _)| description.starts_with(prefix)).map(|(_, fault)| *fault)
    };
    let response = match fault {
        Some(Fault::Status(code)) => build_error(code),
        Some(Fault::Timeout) => std::future::pending().await,
        _ if method == Method::GET && name.is_empty() => {
            server.lock().list_or_watch(resource, namespace, &uri)
        }
        _ => {
            let is_apply =
                headers.get("content-type").is_some_and(|value| value == "application/apply-patch+yaml");
            let key = (resource.to_owned(), namespace.to_owned(), name);
            let result = server.lock().apply_request(&method, key, subresource, is_apply, body);
            result.map_or_else(build_error, |object| Json(object).into_response())
        }
    };
    if fault == Some(Fault::LostResponse) { std::future::pending().await } else { response }
}

fn build_error(code: u16) -> Response {
    let message = format!("fake error {code}");
    let status =
        json!({"kind": "Status", "status": "Failure", "code": code, "reason": "Fake", "message": message});
    (StatusCode::from_u16(code).unwrap(), Json(status)).into_response()
}

impl Storage {
    fn apply_request(
        &mut self,
        method: &Method,
        key: (String, String, String),
        subresource: &str,
        is_apply: bool,
        mut body: Value,
    ) -> Result<Value, u16> {
        let (stored, (resource, namespace, _)) = (self.objects.get(&key).cloned(), &key);
        let Some(mut object) = stored else {
            if !subresource.is_empty() || method != Method::POST && !is_apply {
                return Err(404);
            }
            body["metadata"]["namespace"] = json!(namespace);
            return Ok(self.store(resource, body));
        };
        let version = &body["metadata"]["resourceVersion"];
        match (method.as_str(), subresource) {
            ("GET", _) => return Ok(object),
            ("DELETE", _) => return Ok(self.remove(resource, object)),
            ("POST", "eviction") => {
                object["metadata"]["deletionTimestamp"] = json!(Timestamp::now());
                self.store(resource, object);
                return Ok(json!({"kind": "Status", "status": "Success", "code": 201}));
            }
            ("POST", _) => return Err(409),
            _ if !version.is_null() && *version != object["metadata"]["resourceVersion"] => return Err(409),
            (_, "status") if is_apply => object["status"] = body["status"].take(),
            _ => json_patch::merge(&mut object, &body),
        }
        Ok(self.store(resource, object))
    }

    fn list_or_watch(&mut self, resource: &str, namespace: &str, uri: &Uri) -> Response {
        let url = reqwest::Url::parse(&format!("http://fake{uri}")).unwrap();
        let get_parameter =
            |name: &str| url.query_pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into_owned());
        let labels = get_parameter("labelSelector").unwrap_or_default();
        let selector = Selector { resource: resource.to_owned(), namespace: namespace.to_owned(), labels };
        if get_parameter("watch").is_none() {
            let selected = self.objects.iter().filter(|(key, object)| selector.matches(&key.0, object));
            let items: Vec<_> = selected.map(|(_, object)| object).collect();
            let metadata = json!({"resourceVersion": self.history.len().to_string()});
            return Json(json!({"metadata": metadata, "items": items})).into_response();
        }
        let (sender, receiver) = mpsc::unbounded();
        let version: usize = get_parameter("resourceVersion").unwrap().parse().unwrap();
        self.history[version..].iter().for_each(|change| selector.send_event(&sender, change));
        self.watchers.push((selector, sender));
        Body::from_stream(receiver.map(Ok::<_, Infallible>)).into_response()
    }

    fn store(&mut self, resource: &str, mut object: Value) -> Value {
        let defaults = json!({"uid": format!("uid-{}", self.history.len()), "creationTimestamp": Timestamp::now(), "generation": 1});
        for (field, value) in defaults.as_object().unwrap() {
            object["metadata"].as_object_mut().unwrap().entry(field).or_insert(value.clone());
        }
        let object = self.record_change(resource, "MODIFIED", object);
        self.objects.insert(build_key(resource, &object), object.clone());
        object
    }

    fn remove(&mut self, resource: &str, object: Value) -> Value {
        self.objects.remove(&build_key(resource, &object));
        self.record_change(resource, "DELETED", object)
    }

    fn record_change(&mut self, resource: &str, event_type: &'static str, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = json!((self.history.len() + 1).to_string());
        let change = (resource.to_owned(), event_type, object.clone());
        self.watchers.iter().for_each(|(selector, sender)| selector.send_event(sender, &change));
        self.history.push(change);
        object
    }
}

fn build_key(resource: &str, object: &Value) -> (String, String, String) {
    let get_field = |field: &str| object["metadata"][field].as_str().unwrap_or_default().to_owned();
    (resource.to_owned(), get_field("namespace"), get_field("name"))
}

impl Selector {
    fn matches(&self, resource: &str, object: &Value) -> bool {
        let metadata = &object["metadata"];
        let has_label = |requirement: &str| match requirement.split_once('=') {
            Some((key, value)) => metadata["labels"][key] == value,
            None => metadata["labels"][requirement].is_string(),
        };
        self.resource == resource
            && (self.namespace.is_empty() || metadata["namespace"] == self.namespace)
            && self.labels.split_terminator(',').all(has_label)
    }

    fn send_event(
        &self,
        sender: &mpsc::UnboundedSender<String>,
        (resource, event_type, object): &(String, &str, Value),
    ) {
        if self.matches(resource, object) {
            let line = format!("{{\"type\":\"{event_type}\",\"object\":{object}}}\n");
            if sender.unbounded_send(line).is_err() {
                println!(
                    "dropped a {event_type} event, because the client has closed its watch of {resource}"
                );
            }
        }
    }
}
