//! The CPU, memory and disk requests of pods, and the free capacity of nodes. No I/O.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Add,
    sync::Arc,
};

use k8s_openapi::{
    api::core::v1::{Node, Pod},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Deserializer};

use crate::api::{
    ByteSize,
    names::{DISK_RESOURCE, EPHEMERAL_STORAGE, MEMORY_RESOURCE, PLACEHOLDER_FOR_LABEL},
    parse_quantity,
};

const RESOURCES: [&str; 4] = ["cpu", MEMORY_RESOURCE, EPHEMERAL_STORAGE, DISK_RESOURCE];
const MEMORY_INDEX: usize = 1;

/// One quantity for each of `RESOURCES`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ResourceVector([f64; RESOURCES.len()]);

/// A pod's identity, node and total requests. Every pod of the cluster is cached, so all other fields are dropped.
#[derive(Resource, Deserialize, Clone, Debug)]
#[resource(inherit = Pod)]
pub struct ScheduledPod {
    #[serde(deserialize_with = "deserialize_identity")]
    metadata: ObjectMeta,
    #[serde(deserialize_with = "deserialize_node_and_requests")]
    spec: (String, ResourceVector),
}

#[derive(Deserialize, Clone, Debug, Default)]
#[serde(rename_all = "camelCase", default)]
struct PodRequests {
    node_name: String,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Deserialize, Clone, Debug, Default)]
#[serde(rename_all = "camelCase", default)]
struct Container {
    #[serde(deserialize_with = "deserialize_requests")]
    resources: ResourceVector,
    /// Set on a sidecar.
    restart_policy: Option<String>,
}

fn deserialize_identity<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    let ObjectMeta { name, namespace, resource_version, owner_references, labels, .. } =
        ObjectMeta::deserialize(deserializer)?;
    // An empty `owner_references` marks a pod that runs on every node of a pool: that of a DaemonSet, or a static
    // pod, whose owner is the Node.
    let is_daemon =
        owner_references.iter().flatten().any(|owner| matches!(owner.kind.as_str(), "DaemonSet" | "Node"));
    let owner_references = is_daemon.then(Vec::new);
    // Empty `labels` mark a placeholder.
    let labels = labels.filter(|labels| labels.contains_key(PLACEHOLDER_FOR_LABEL)).map(|_| BTreeMap::new());
    Ok(ObjectMeta { name, namespace, resource_version, owner_references, labels, ..ObjectMeta::default() })
}

fn deserialize_node_and_requests<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<(String, ResourceVector), D::Error> {
    let requests = PodRequests::deserialize(deserializer)?;
    let total = requests.compute_total();
    Ok((requests.node_name, total))
}

fn deserialize_requests<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ResourceVector, D::Error> {
    let resources = k8s_openapi::api::core::v1::ResourceRequirements::deserialize(deserializer)?;
    Ok(ResourceVector::from_quantities(&resources.requests.unwrap_or_default()))
}

impl ResourceVector {
    fn from_quantities(resources: &BTreeMap<String, Quantity>) -> Self {
        let get_quantity =
            |name: &str| resources.get(name).and_then(|quantity| parse_quantity(&quantity.0)).unwrap_or(0.0);
        Self(RESOURCES.map(get_quantity))
    }

    pub fn from_pod_requests(pod: &Pod) -> Self {
        PodRequests::deserialize(serde_json::json!(pod.spec)).unwrap_or_default().compute_total()
    }

    pub fn add_memory(mut self, bytes: u64) -> Self {
        self.0[MEMORY_INDEX] += bytes as f64;
        self
    }

    pub fn subtract_memory(mut self, bytes: u64) -> Self {
        self.0[MEMORY_INDEX] -= bytes as f64;
        self
    }
}

impl Add for ResourceVector {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] + other.0[index]))
    }
}

impl PodRequests {
    fn compute_total(&self) -> ResourceVector {
        let sidecars = self.init_containers.iter().filter(|container| container.restart_policy.is_some());
        self.containers
            .iter()
            .chain(sidecars)
            .map(|container| container.resources)
            .fold(ResourceVector::default(), ResourceVector::add)
    }
}

/// The sum of the requests on each node, by node name. Placeholders are omitted, because any pod preempts them.
#[derive(Debug, Default)]
pub struct NodeUsage {
    all_pods: HashMap<String, ResourceVector>,
    daemon_pods: HashMap<String, ResourceVector>,
}

impl NodeUsage {
    pub fn from_pods(pods: &[Arc<ScheduledPod>]) -> Self {
        let mut usage = Self::default();
        let pods = pods.iter().map(|pod| &**pod).filter(|pod| pod.metadata.labels.is_none());
        for ScheduledPod { metadata, spec: (node, total) } in pods {
            let daemon_pods = metadata.owner_references.is_some().then_some(&mut usage.daemon_pods);
            for sums in [&mut usage.all_pods].into_iter().chain(daemon_pods) {
                let sum = sums.entry(node.clone()).or_default();
                *sum = *sum + *total;
            }
        }
        usage
    }

    /// Returns the allocatable `resource` of `node`, minus the requests of its DaemonSet and static pods.
    pub fn get_usable_size(&self, node: &Node, resource: &str) -> ByteSize {
        let get_bytes = || {
            let allocatable = parse_quantity(&node.status.as_ref()?.allocatable.as_ref()?.get(resource)?.0)?;
            let index = RESOURCES.iter().position(|name| *name == resource)?;
            Some(
                allocatable
                    - self.daemon_pods.get(node.metadata.name.as_ref()?).map_or(0.0, |sum| sum.0[index]),
            )
        };
        ByteSize(get_bytes().unwrap_or(0.0) as u64)
    }

    /// Returns how many more pods with `requests` fit on `node`, or `usize::MAX` if the node has no
    /// `status.allocatable`.
    pub fn count_schedulable_pods(&self, node: &Node, requests: ResourceVector) -> usize {
        let Some(allocatable) = node
            .status
            .as_ref()
            .and_then(|status| status.allocatable.as_ref())
            .map(ResourceVector::from_quantities)
        else {
            return usize::MAX;
        };
        let used =
            node.metadata.name.as_ref().and_then(|name| self.all_pods.get(name)).copied().unwrap_or_default();
        // The epsilon compensates for rounding, because millicores are not exact in binary floating point.
        let count_fitting = |free: f64, request: f64| {
            if request > 0.0 { (free / request + 1e-6) as usize } else { usize::MAX }
        };
        (0..RESOURCES.len())
            .map(|index| count_fitting(allocatable.0[index] - used.0[index], requests.0[index]))
            .fold(usize::MAX, usize::min)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{build_node_with, build_worker_with};

    #[test]
    fn placeholder_does_not_count_as_used_capacity() {
        let node = build_node_with("n1", json!({"status": {"allocatable": {"cpu": "2"}}}));
        let pod_counts = ["app", PLACEHOLDER_FOR_LABEL].map(|label| {
            let container = json!({"name": "c", "resources": {"requests": {"cpu": "1"}}});
            let patch =
                json!({"metadata": {"labels": {label: "orders"}}, "spec": {"containers": [container]}});
            let pod = build_worker_with("p", "n1", patch);
            let usage = NodeUsage::from_pods(&[Arc::new(serde_json::from_value(json!(*pod)).unwrap())]);
            usage.count_schedulable_pods(&node, ResourceVector::from_pod_requests(&pod))
        });
        assert_eq!(pod_counts, [1, 2]);
    }

    #[test]
    fn scarcest_resource_limits_the_pod_count_and_sidecars_count_as_used() {
        let build_container =
            |cpu, memory| json!({"name": "c", "resources": {"requests": {"cpu": cpu, "memory": memory}}});
        let mut sidecar = build_container("100m", "1Gi");
        sidecar["restartPolicy"] = "Always".into();
        let spec = json!({"nodeName": "n1", "containers": [build_container("1", "1Gi")], "initContainers": [sidecar, build_container("4", "8Gi")]});
        let usage = NodeUsage::from_pods(&[Arc::new(
            serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap(),
        )]);
        let node = build_node_with("n1", json!({"status": {"allocatable": {"cpu": "2", "memory": "8Gi"}}}));
        let count_pods = |cpu, memory| {
            let pod =
                build_worker_with("w", "n2", json!({"spec": {"containers": [build_container(cpu, memory)]}}));
            usage.count_schedulable_pods(&node, ResourceVector::from_pod_requests(&pod))
        };
        assert_eq!([count_pods("300m", "1Gi"), count_pods("0", "3Gi"), count_pods("1", "1Gi")], [3, 2, 0]);
    }
}
