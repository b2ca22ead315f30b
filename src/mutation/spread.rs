//! Spreads a job's workers over nodes, so that they can hold each other's replicas and take over from each other.
//!
//! To kube-scheduler, a preferred anti-affinity is a score. Karpenter provisions a node to satisfy it, so an
//! anti-affinity between all workers would cost one node for each. With Karpenter, the workers are therefore divided
//! into equal groups, and avoid only the nodes of the other groups.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::platform::Constraints;
use crate::{
    api::{
        StateStoreProfile,
        names::{HOSTNAME_LABEL, SPREAD_GROUP_LABEL, STANDBY_FOR_LABEL},
    },
    engine::EngineMutation,
    kubernetes::pod::PodExt,
};

pub enum SpreadRule {
    /// The job needs only one node, or the pod has a user-defined rule.
    None,
    /// The pod avoids every worker that has `labels`.
    AllWorkers { labels: BTreeMap<String, String> },
    /// The pod avoids the workers that have `labels` and are not in `group`.
    OtherGroups { labels: BTreeMap<String, String>, group: String, is_job_starting: bool },
    /// The pod prefers the node with the fewest workers that have `labels`. A template cannot name a group.
    MaxSkew { labels: BTreeMap<String, String> },
}

pub fn select_spread_rule(
    profile: &StateStoreProfile,
    pod: &Pod,
    mutation: &EngineMutation,
    is_template: bool,
    constraints: &Constraints,
) -> SpreadRule {
    let (labels, min_node_count) = (mutation.spread.labels.clone(), mutation.spread.min_node_count);
    if mutation.spread.needs_own_node {
        SpreadRule::AllWorkers { labels }
    } else if min_node_count < 2 || has_node_level_rule(pod) {
        SpreadRule::None
    } else if is_template {
        SpreadRule::MaxSkew { labels }
    } else if constraints.has_karpenter == Some(false) {
        SpreadRule::AllWorkers { labels }
    } else {
        let workers = list_remaining_workers(profile, &constraints.profile_pods, &labels);
        let is_job_starting = workers.iter().all(|worker| worker.started_at().is_none());
        let group = match pod.labels().get(SPREAD_GROUP_LABEL) {
            Some(group) => group.clone(),
            None => select_group(pod, &workers, min_node_count, is_job_starting).to_string(),
        };
        SpreadRule::OtherGroups { labels, group, is_job_starting }
    }
}

/// Returns whether `pod` has a spread constraint or a user-defined pod affinity on the node level. Karpenter would
/// give up such an affinity to satisfy an anti-affinity, and the API server rejects a second such constraint.
fn has_node_level_rule(pod: &Pod) -> bool {
    let Some(spec) = &pod.spec else { return false };
    let affinity = spec.affinity.iter().flat_map(|affinity| &affinity.pod_affinity);
    let mut terms = affinity.flat_map(|affinity| {
        let preferred = affinity.preferred_during_scheduling_ignored_during_execution.iter().flatten();
        let required = affinity.required_during_scheduling_ignored_during_execution.iter().flatten();
        preferred.map(|weighted| &weighted.pod_affinity_term).chain(required)
    });
    spec.topology_spread_constraints.iter().flatten().any(|rule| rule.topology_key == HOSTNAME_LABEL)
        || terms.any(|term| {
            let labels = term.label_selector.as_ref().and_then(|selector| selector.match_labels.as_ref());
            term.topology_key == HOSTNAME_LABEL
                && labels.is_none_or(|labels| !labels.contains_key(STANDBY_FOR_LABEL))
        })
}

/// Returns the live `pods` that have `labels`, without those on a node that is terminating or dead.
fn list_remaining_workers<'a>(
    profile: &StateStoreProfile,
    pods: &'a [Arc<Pod>],
    labels: &BTreeMap<String, String>,
) -> Vec<&'a Pod> {
    let nodes = profile.status.iter().flat_map(|status| &status.nodes);
    let avoided: Vec<_> = nodes.filter(|node| node.is_avoided()).map(|node| node.name.as_str()).collect();
    let is_remaining = |pod: &&Pod| {
        pod.is_live()
            && pod.node_name().is_none_or(|node| !avoided.contains(&node))
            && labels.iter().all(|(key, value)| pod.labels().get(key) == Some(value))
    };
    pods.iter().map(Arc::as_ref).filter(is_remaining).collect()
}

/// Returns the group with the fewest `workers`. The first workers of a job are admitted faster than the cache
/// sees them, so they are assigned round robin, by the index at the end of their names.
fn select_group(pod: &Pod, workers: &[&Pod], group_count: usize, is_job_starting: bool) -> usize {
    let name = pod.metadata.name.as_deref().unwrap_or_default();
    let index = name.rsplit('-').next().and_then(|suffix| suffix.parse::<usize>().ok());
    let first_group = index.unwrap_or(0) % group_count;
    if is_job_starting && index.is_some() {
        return first_group;
    }
    let count_members = |group: &usize| {
        let value = group.to_string();
        workers.iter().filter(|worker| worker.labels().get(SPREAD_GROUP_LABEL) == Some(&value)).count()
    };
    (first_group..group_count).chain(0..first_group).min_by_key(count_members).unwrap_or(first_group)
}

impl SpreadRule {
    /// Returns the label selector of the pod's anti-affinity.
    pub fn build_anti_affinity_selector(&self) -> Option<Value> {
        match self {
            Self::None | Self::MaxSkew { .. } => None,
            Self::AllWorkers { labels } => Some(json!({"matchLabels": labels})),
            Self::OtherGroups { labels, group, .. } => {
                let is_other_group =
                    json!({"key": SPREAD_GROUP_LABEL, "operator": "NotIn", "values": [group]});
                Some(json!({"matchLabels": labels, "matchExpressions": [is_other_group]}))
            }
        }
    }

    /// Returns whether the pod may prefer every node that has a follower. Each worker's node has one, so without
    /// an anti-affinity that cancels it, that preference would concentrate a running job.
    pub fn allows_follower_affinity(&self) -> bool {
        matches!(self, Self::AllWorkers { .. } | Self::OtherGroups { is_job_starting: true, .. })
    }
}
