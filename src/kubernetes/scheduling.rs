//! Evaluates a pod's scheduling constraints against a node. No I/O.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, NodeSelectorTerm, Pod, Taint, Toleration};
use kube::ResourceExt;

pub const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

/// Includes `CORDON_TAINT` as soon as `spec.unschedulable` is set, although Kubernetes adds it slightly later.
pub fn list_taints(node: &Node) -> impl Iterator<Item = Taint> {
    let is_cordoned = node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
    let cordon = is_cordoned.then(|| Taint {
        key: CORDON_TAINT.into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    });
    node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).cloned().chain(cordon)
}

/// Checks the node selector, required node affinity and taints. Free resources are not checked.
pub fn is_schedulable_on(node: &Node, pod: &Pod) -> bool {
    matches_selectors(node, pod) && tolerates_taints(node, pod)
}

pub fn matches_selectors(node: &Node, pod: &Pod) -> bool {
    let Some(spec) = &pod.spec else { return false };
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required =
        affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    spec.node_selector.as_ref().is_none_or(|labels| has_labels(node, labels))
        && required
            .is_none_or(|required| required.node_selector_terms.iter().any(|term| matches_term(node, term)))
}

pub fn tolerates_taints(node: &Node, pod: &Pod) -> bool {
    let tolerations = pod.spec.iter().flat_map(|spec| spec.tolerations.iter().flatten());
    let is_tolerated =
        |taint: &Taint| tolerations.clone().any(|toleration| tolerates_taint(toleration, taint));
    list_taints(node).all(|taint| taint.effect == "PreferNoSchedule" || is_tolerated(&taint))
}

pub fn has_labels(node: &Node, labels: &BTreeMap<String, String>) -> bool {
    labels.iter().all(|(key, value)| node.labels().get(key) == Some(value))
}

fn matches_term(node: &Node, term: &NodeSelectorTerm) -> bool {
    term.match_expressions
        .iter()
        .flatten()
        .all(|requirement| matches_requirement(requirement, node.labels().get(&requirement.key)))
        && term
            .match_fields
            .iter()
            .flatten()
            .all(|requirement| matches_requirement(requirement, node.metadata.name.as_ref()))
}

fn matches_requirement(requirement: &NodeSelectorRequirement, actual: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let parse_operands = || Some((actual?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match requirement.operator.as_str() {
        "In" => actual.is_some_and(|actual| values.contains(actual)),
        "NotIn" => actual.is_none_or(|actual| !values.contains(actual)),
        "Exists" => actual.is_some(),
        "DoesNotExist" => actual.is_none(),
        "Gt" => parse_operands().is_some_and(|(actual, bound)| actual > bound),
        "Lt" => parse_operands().is_some_and(|(actual, bound)| actual < bound),
        _ => false,
    }
}

pub fn tolerates_taint(toleration: &Toleration, taint: &Taint) -> bool {
    let get_text = |field: &Option<String>| field.clone().unwrap_or_default();
    let is_empty_or_equal =
        |field: &Option<String>, value: &str| get_text(field).is_empty() || get_text(field) == value;
    is_empty_or_equal(&toleration.key, &taint.key)
        && is_empty_or_equal(&toleration.effect, &taint.effect)
        && (get_text(&toleration.operator) == "Exists"
            || get_text(&toleration.value) == get_text(&taint.value))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{build_node_with, build_worker_with};

    fn is_schedulable(spec: Value) -> bool {
        let node = json!({
            "metadata": {"labels": {"pool": "spot", "nvme": "950"}},
            "spec": {"taints": [{"key": "spot", "value": "true", "effect": "NoSchedule"}]},
        });
        let mut patch = json!({"spec": {"tolerations": [{"key": "spot", "value": "true"}]}});
        json_patch::merge(&mut patch["spec"], &spec);
        is_schedulable_on(&build_node_with("n1", node), &build_worker_with("w", "n2", patch))
    }

    fn build_required_affinity(terms: &[(&str, &str, &str)]) -> Value {
        let build_term = |(key, operator, value): &(_, _, _)| json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]});
        let terms: Vec<_> = terms.iter().map(build_term).collect();
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
    }

    #[test]
    fn pod_is_schedulable_only_if_its_selector_affinity_and_tolerations_match() {
        assert!(is_schedulable(json!({"nodeSelector": {"pool": "spot"}})));
        assert!(!is_schedulable(json!({"nodeSelector": {"pool": "system"}})));
        assert!(!is_schedulable(json!({"tolerations": [{"key": "spot", "value": "false"}]})));
        assert!(is_schedulable(json!({"tolerations": [{"operator": "Exists"}]})));
        assert!(is_schedulable(build_required_affinity(&[("pool", "In", "system"), ("nvme", "Gt", "100")])));
        assert!(!is_schedulable(build_required_affinity(&[
            ("pool", "NotIn", "spot"),
            ("nvme", "Lt", "100")
        ])));
    }
}
