//! Builds and inspects the placeholder Job, whose low-priority pod reserves a worker's capacity on an empty node.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Pod, ResourceRequirements},
};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::{JobSettings, store_pod::build_restricted_security_context};
use crate::api::{StateStoreProfile, names::*, parse_quantity};

/// On a pinned placeholder, the name of its node.
const NODE_ANNOTATION: &str = "statestore.dev/pinned-node";
/// A hash of the pod's resources.
const SIZE_ANNOTATION: &str = "statestore.dev/size-hash";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
/// A process with PID 1 ignores a signal without a handler, and a shell runs its handler only during `wait`.
const SLEEP_SCRIPT: &str = "trap 'exit 0' TERM; sleep infinity & wait";

pub struct Placeholder {
    pub job: Arc<Job>,
    /// The node that the Job's pod is scheduled on.
    pub scheduled_node: Option<String>,
}

impl Placeholder {
    /// Returns `None` while an unpinned placeholder waits for a node.
    pub fn get_node_name(&self) -> Option<&str> {
        self.job.annotations().get(NODE_ANNOTATION).or(self.scheduled_node.as_ref()).map(String::as_str)
    }

    pub fn is_pinned(&self) -> bool {
        self.job.annotations().contains_key(NODE_ANNOTATION)
    }
}

pub struct PlaceholderBuilder<'a> {
    pub profile: &'a StateStoreProfile,
    pub job: &'a str,
    /// The worker whose size, node selector, node affinity and tolerations the placeholder copies.
    pub worker: &'a Pod,
    pub priority_class: &'a str,
    pub settings: &'a JobSettings,
}

impl PlaceholderBuilder<'_> {
    pub fn build_pinned(&self, node: &str) -> serde_json::Result<Job> {
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let mut job = self.build_job(vec![term], node)?;
        job.annotations_mut().insert(NODE_ANNOTATION.to_owned(), node.to_owned());
        Ok(job)
    }

    /// Returns a placeholder for any of the worker's nodes but `excluded_nodes`, which must have `NODE_ID_LABEL`.
    ///
    /// A required anti-affinity to the workers would be symmetric, and would keep a worker off the placeholder's
    /// node. Karpenter ignores a pod that selects nodes by name.
    pub fn build_unpinned(&self, excluded_nodes: &BTreeSet<&str>, index: usize) -> serde_json::Result<Job> {
        let affinity = json!(self.worker.spec.as_ref().map(|spec| &spec.affinity));
        let terms = affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"].as_array();
        let mut terms = terms.cloned().unwrap_or_else(|| vec![json!({})]);
        let ids: Vec<_> = excluded_nodes.iter().map(compute_short_hash).collect();
        // Terms are alternatives, so each one must carry the requirement.
        for term in &mut terms {
            let mut rules = term["matchExpressions"].as_array().cloned().unwrap_or_default();
            rules.push(json!({"key": NODE_ID_LABEL, "operator": "NotIn", "values": ids}));
            term["matchExpressions"] = rules.into();
        }
        self.build_job(terms, &index.to_string())
    }

    /// Returns whether `placeholder` has the size of the worker.
    pub fn has_current_size(&self, placeholder: &Placeholder) -> bool {
        placeholder.job.annotations().get(SIZE_ANNOTATION) == Some(&self.compute_size_hash())
    }

    fn compute_size_hash(&self) -> String {
        compute_short_hash(self.build_resources().to_string())
    }

    /// A Job's template is immutable, so the name includes a hash of the template and of `discriminator`.
    fn build_job(&self, node_selector_terms: Vec<Value>, discriminator: &str) -> serde_json::Result<Job> {
        let labels = json!({
            PLACEHOLDER_FOR_LABEL: self.profile.name_any(),
            JOB_LABEL: self.job,
            "app.kubernetes.io/managed-by": "statestore",
        });
        let worker = self.worker.spec.as_ref();
        let other_placeholders =
            json!({"labelSelector": {"matchLabels": labels}, "topologyKey": HOSTNAME_LABEL});
        let template = json!({"metadata": {"labels": labels}, "spec": {
            "restartPolicy": "Never",
            "priorityClassName": self.priority_class,
            // A worker that preempts the pod waits until it is deleted.
            "terminationGracePeriodSeconds": 0,
            "enableServiceLinks": false,
            "automountServiceAccountToken": false,
            "serviceAccountName": worker.map(|spec| &spec.service_account_name),
            "imagePullSecrets": worker.map(|spec| &spec.image_pull_secrets),
            "nodeSelector": worker.map(|spec| &spec.node_selector),
            "tolerations": worker.map(|spec| &spec.tolerations),
            "affinity": {
                "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": node_selector_terms}},
                "podAntiAffinity": {REQUIRED: [other_placeholders]},
            },
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "placeholder",
                "image": self.settings.image,
                "imagePullPolicy": self.settings.image_pull_policy,
                "command": ["sh", "-c", SLEEP_SCRIPT],
                "resources": self.build_resources(),
                "securityContext": build_restricted_security_context(),
            }],
        }});
        let identity = format!("{:?} {template} {discriminator}", self.profile.uid());
        serde_json::from_value(json!({
            "metadata": {
                "name": build_child_name(self.job, "placeholder", &identity),
                "labels": labels,
                "annotations": {SIZE_ANNOTATION: self.compute_size_hash()},
                "ownerReferences": self.profile.owner_ref(&()).as_slice(),
            },
            // Only the operator replaces a preempted pod, because only it knows whether the node is still empty.
            "spec": {"backoffLimit": 0, "template": template},
        }))
    }

    /// Returns the CPU and memory of the worker's containers and sidecars. A ResourceQuota may require the limits.
    fn build_resources(&self) -> Value {
        let containers = self.worker.spec.iter().flat_map(|spec| {
            let init_containers = spec.init_containers.iter().flatten();
            spec.containers
                .iter()
                .chain(init_containers.filter(|container| container.restart_policy.is_some()))
        });
        let requirements: Vec<_> = containers.filter_map(|container| container.resources.as_ref()).collect();
        let mut resources = json!({});
        for (name, scale, suffix) in [("cpu", 1000.0, "m"), (MEMORY_RESOURCE, 1.0, "")] {
            let get_request =
                |sizes: &&ResourceRequirements| parse_quantity(&sizes.requests.as_ref()?.get(name)?.0);
            let get_limit =
                |sizes: &&ResourceRequirements| parse_quantity(&sizes.limits.as_ref()?.get(name)?.0);
            let request: f64 = requirements.iter().filter_map(get_request).sum();
            let limit: f64 = requirements.iter().filter_map(get_limit).sum();
            let format_quantity = |value: f64| format!("{}{suffix}", (value * scale).round() as u64);
            resources["requests"][name] = format_quantity(request).into();
            if limit > 0.0 {
                resources["limits"][name] = format_quantity(limit.max(request)).into();
            }
        }
        resources
    }
}
