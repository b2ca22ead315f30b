//! Adds required and preferred affinity to a pod.

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde_json::{Value, json};

use super::{edit, platform::Platform, spread::SpreadRule};
use crate::api::{
    StateStoreProfile,
    names::{
        HOSTNAME_LABEL, JOB_LABEL, NODE_ID_LABEL, SPREAD_GROUP_LABEL, STANDBY_FOR_LABEL, compute_short_hash,
    },
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
/// Karpenter puts at most this many workers on a node. kube-scheduler prefers the emptiest node at any value.
const TEMPLATE_MAX_SKEW: u8 = 4;

/// How Karpenter, EKS, GKE and AKS label spot nodes.
const SPOT_LABELS: [(&str, &str); 6] = [
    ("karpenter.sh/capacity-type", "spot"),
    ("eks.amazonaws.com/capacityType", "SPOT"),
    ("cloud.google.com/gke-spot", "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("kubernetes.azure.com/priority", "spot"),
    ("kubernetes.azure.com/scalesetpriority", "spot"),
];

pub fn is_spot_node(node_labels: &BTreeMap<String, String>) -> bool {
    SPOT_LABELS.iter().any(|(key, value)| node_labels.get(*key).is_some_and(|actual| actual == value))
}

/// Prefers nodes that are not spot nodes, because the loss of a coordinator restarts every worker's tasks.
pub fn add_coordinator_affinity(pod: &mut Value, has_karpenter: Option<bool>) {
    // Karpenter copies a preference into its NodeClaim. EKS Auto Mode rejects a NodeClaim with a key in its
    // own domain, and then provisions no node for any pod of that batch.
    let is_safe = |key: &str| match has_karpenter {
        Some(true) => key.starts_with("karpenter.sh/"),
        Some(false) => true,
        None => !key.starts_with("eks.amazonaws.com/") && !key.starts_with("kubernetes.azure.com/"),
    };
    let rules: Vec<_> = (SPOT_LABELS.iter().filter(|(key, _)| is_safe(key)))
        .map(|(key, value)| json!({"key": key, "operator": "NotIn", "values": [value]}))
        .collect();
    add_node_preference(&mut pod["spec"]["affinity"], json!({"matchExpressions": rules}), has_karpenter);
}

fn add_node_preference(affinity: &mut Value, preference: Value, has_karpenter: Option<bool>) {
    let terms = edit::ensure_array(&mut affinity["nodeAffinity"][PREFERRED]);
    // Karpenter provisions for only the first term with the highest weight, which must remain the user-defined one.
    let max_weight = terms.iter().filter_map(|term| term["weight"].as_u64()).max();
    let weight = max_weight.filter(|_| has_karpenter == Some(true)).unwrap_or(100);
    if terms.iter().all(|term| term["preference"] != preference) {
        terms.push(json!({"weight": weight, "preference": preference}));
    }
}

pub fn add_worker_affinity(
    pod: &mut Value,
    profile: &StateStoreProfile,
    job: Option<&str>,
    spread_rule: &SpreadRule,
    platform: &Platform,
    has_karpenter: Option<bool>,
) {
    let affinity = &mut pod["spec"]["affinity"];

    for (key, value) in platform.get_required_node_labels(profile) {
        // Terms are alternatives, so each one must carry the requirement.
        let terms = edit::ensure_array(&mut affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]);
        if terms.is_empty() {
            terms.push(json!({}));
        }
        for term in terms {
            edit::push_if_absent(
                &mut term["matchExpressions"],
                json!({"key": key, "operator": "In", "values": [value]}),
            );
        }
    }

    // Only a preference: the node may be usable again by the time that the pod is scheduled.
    let nodes = profile.status.iter().flat_map(|status| &status.nodes);
    let avoided: Vec<_> = nodes.filter(|node| node.is_avoided()).map(|node| &node.name).collect();
    let avoided_ids: Vec<_> = avoided.iter().map(compute_short_hash).collect();
    let is_not_avoided = json!({"key": NODE_ID_LABEL, "operator": "NotIn", "values": avoided_ids});
    let mut follower_rules = Vec::new();
    if !avoided.is_empty() {
        let preference = if has_karpenter == Some(false) {
            let exclude = |name| json!({"key": "metadata.name", "operator": "NotIn", "values": [name]});
            json!({"matchFields": avoided.iter().map(exclude).collect::<Vec<_>>()})
        } else {
            // Karpenter up to 1.4 ignores a pod that prefers by `matchFields` or by `kubernetes.io/hostname`.
            json!({"matchExpressions": [is_not_avoided]})
        };
        add_node_preference(affinity, preference, has_karpenter);
        // A follower's pod stays on a dead node until the node is deleted, and must not attract workers.
        follower_rules.push(is_not_avoided);
    }
    let job_with_loss =
        job.and_then(|job| profile.find_job(job)).filter(|job| !job.preferred_nodes.is_empty());
    if let Some(job) = job_with_loss {
        let landing_ids: Vec<_> = job.preferred_nodes.iter().map(compute_short_hash).collect();
        follower_rules.push(json!({"key": NODE_ID_LABEL, "operator": "In", "values": landing_ids}));
    }

    // The affinity is to the follower's pod and not to a node name, so that the scheduler uses the current
    // standby node. That also works from a template, and while the operator is down.
    let mut follower_selector = json!({"matchLabels": {STANDBY_FOR_LABEL: profile.name_any()}});
    if let Some(job) = job {
        follower_selector["matchLabels"][JOB_LABEL] = job.into();
    }
    if !follower_rules.is_empty() {
        follower_selector["matchExpressions"] = follower_rules.into();
    }
    edit::push_if_absent(
        &mut affinity["podAffinity"][PREFERRED],
        build_same_node_term(100, &follower_selector),
    );
    // The other followers are on the nodes of the job's current or previous workers.
    follower_selector["matchLabels"][STANDBY_FOR_LABEL] = "".into();
    let takeover = job_with_loss.and_then(|job| job.takeover.as_ref());
    let weight = match takeover.is_some_and(|takeover| !takeover.available) {
        // The job waits for this pod, so a node with the lost state outweighs the anti-affinity.
        true => Some(50),
        // A restarted job returns to its replicas. On a node with a worker, the anti-affinity cancels this term.
        false => spread_rule.allows_follower_affinity().then_some(1),
    };
    if let Some(weight) = weight {
        edit::push_if_absent(
            &mut affinity["podAffinity"][PREFERRED],
            build_same_node_term(weight, &follower_selector),
        );
    }
}

pub fn add_spread_rule(pod: &mut Value, rule: &SpreadRule) {
    if let Some(selector) = rule.build_anti_affinity_selector() {
        // The scheduler normalizes scores, so a weight of 1 decides among nodes that follower affinity ranks equally.
        edit::push_if_absent(
            &mut pod["spec"]["affinity"]["podAntiAffinity"][PREFERRED],
            build_same_node_term(1, &selector),
        );
    }
    match rule {
        SpreadRule::OtherGroups { group, .. } => {
            pod["metadata"]["labels"][SPREAD_GROUP_LABEL] = group.as_str().into()
        }
        SpreadRule::MaxSkew { labels } => {
            let constraint = json!({
                "topologyKey": HOSTNAME_LABEL,
                "maxSkew": TEMPLATE_MAX_SKEW,
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": labels},
            });
            edit::push_if_absent(&mut pod["spec"]["topologySpreadConstraints"], constraint);
        }
        SpreadRule::None | SpreadRule::AllWorkers { .. } => {}
    }
}

fn build_same_node_term(weight: u8, selector: &Value) -> Value {
    let term = json!({"labelSelector": selector, "topologyKey": HOSTNAME_LABEL});
    json!({"weight": weight, "podAffinityTerm": term})
}
