//! Evaluates `doctor`'s observations of a cluster, and suggests a fix for each failure. No I/O.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Node, Pod},
};
use kube::ResourceExt;
use serde::Serialize;

use crate::{
    api::{ConditionType, ProfileReason, Reason, StateStoreProfile},
    kubernetes::pod::PodExt,
    mutation::is_spot_node,
    protocol::{DiskReport, format_name_list},
};

/// A node with one of these labels gets a termination signal without the AWS node termination handler.
const MANAGED_LABELS: [&str; 4] = [
    "karpenter.sh/nodepool",
    "eks.amazonaws.com/nodegroup",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
];

#[derive(Serialize, Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize, Debug)]
pub struct Check {
    pub name: String,
    pub verdict: Verdict,
    pub finding: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Check {
    fn new_ok(name: &str, finding: impl Into<String>) -> Self {
        Self { name: name.into(), verdict: Verdict::Ok, finding: finding.into(), fix: None }
    }

    fn new_warning(name: &str, finding: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warning, fix: Some(fix.into()), ..Self::new_ok(name, finding) }
    }

    fn new_failed(name: &str, finding: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Failed, ..Self::new_warning(name, finding, fix) }
    }
}

pub fn check_operator(deployment: &Deployment) -> Check {
    let desired = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
    let ready = deployment.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or(0);
    let finding = format!("{ready} of {desired} replicas are ready");
    let describe_command = format!(
        "kubectl -n {} describe deployment {}",
        deployment.namespace().unwrap_or_default(),
        deployment.name_any()
    );
    match ready {
        0 => Check::new_failed("operator", finding, describe_command),
        _ if ready < desired => Check::new_warning("operator", finding, describe_command),
        1 => Check::new_warning(
            "operator",
            finding,
            "set operator.replicas to 2, or pods are admitted without mutation while the operator restarts",
        ),
        _ => Check::new_ok("operator", finding),
    }
}

pub fn check_permissions(missing: Result<Vec<String>>) -> Check {
    const NAME: &str = "permissions";
    match missing {
        Ok(missing) if missing.is_empty() => Check::new_ok(NAME, "the operator has all required permissions"),
        Ok(missing) => Check::new_failed(
            NAME,
            format!("the operator may not {}", missing.join(", ")),
            "restore the chart's ClusterRole and ClusterRoleBinding with helm upgrade",
        ),
        Err(error) => Check::new_warning(
            NAME,
            format!("not checked: {error:#}"),
            "run doctor as a cluster administrator",
        ),
    }
}

pub fn check_disks(agents: &[Pod], disks: Result<BTreeMap<String, DiskReport>>) -> Vec<Check> {
    if agents.is_empty() {
        let fix = "set agent.enabled to true, and agent.nodeSelector to labels that nodes have";
        return vec![Check::new_warning("agents", "no agent is running, so nothing is prefetched", fix)];
    }
    let disks = match disks {
        Ok(disks) => disks,
        Err(error) => {
            let fix = "this check needs the pods/proxy permission in the operator's namespace, and port 8080 open to the API server";
            return vec![Check::new_warning("disks", format!("not checked: {error:#}"), fix)];
        }
    };
    let find_nodes = |predicate: fn(&DiskReport) -> bool| -> Vec<String> {
        disks.iter().filter(|(_, disk)| predicate(disk)).map(|(node, _)| node.clone()).collect()
    };
    let unresponsive_nodes =
        agents.iter().filter_map(|pod| pod.node_name()).filter(|node| !disks.contains_key(*node));
    vec![
        NodeCheck {
            name: "agents",
            success: &format!("{} responding", disks.len()),
            failure: "the agent does not respond to the operator",
            fix: "check the agent's pod: it must be privileged, agent.kubeletPath must be correct, and port 9750 must be open to the operator",
            failure_verdict: Verdict::Failed,
        }.evaluate_nodes(&unresponsive_nodes.map(str::to_owned).collect::<Vec<_>>()),
        NodeCheck {
            name: "disks",
            success: "every agent has a dedicated disk",
            failure: "agent.diskPath is a directory on the root disk",
            fix: "mount the local disk there and restart the agent, or exclude the node with agent.nodeSelector",
            failure_verdict: Verdict::Warning,
        }.evaluate_nodes(&find_nodes(|disk| !disk.is_dedicated)),
        NodeCheck {
            name: "space",
            success: "every disk has free space for caches",
            failure: "the disk is too full for a cache",
            fix: "set volume.size in the profiles, so that workers are spread, or use larger disks",
            failure_verdict: Verdict::Warning,
        }.evaluate_nodes(&find_nodes(|disk| disk.free_bytes < disk.compute_headroom_bytes())),
        NodeCheck {
            name: "links",
            success: "every disk supports hard links",
            failure: "the file system does not support hard links",
            fix: "format the disk as ext4 or XFS",
            failure_verdict: Verdict::Failed,
        }.evaluate_nodes(&find_nodes(|disk| disk.is_missing_hard_links)),
    ]
}

/// The messages of a check that applies to each node.
struct NodeCheck<'a> {
    name: &'a str,
    success: &'a str,
    failure: &'a str,
    fix: &'a str,
    failure_verdict: Verdict,
}

impl NodeCheck<'_> {
    fn evaluate_nodes(&self, failing_nodes: &[String]) -> Check {
        if failing_nodes.is_empty() {
            return Check::new_ok(self.name, self.success);
        }
        let finding = format!("{}: {}", format_name_list(failing_nodes), self.failure);
        Check { verdict: self.failure_verdict, ..Check::new_warning(self.name, finding, self.fix) }
    }
}

/// `handler` is a pod of the AWS node termination handler.
pub fn check_signals(nodes: &[Node], handler: Option<&Pod>) -> Check {
    const NAME: &str = "signals";
    let spot_nodes: Vec<_> = nodes.iter().filter(|node| is_spot_node(node.labels())).collect();
    let is_managed = |node: &Node| MANAGED_LABELS.iter().any(|label| node.labels().contains_key(*label));
    let unmanaged: Vec<_> =
        spot_nodes.iter().filter(|node| !is_managed(node)).map(|node| node.name_any()).collect();
    let containers = handler.iter().flat_map(|pod| &pod.spec).flat_map(|spec| &spec.containers);
    let mut variables = containers.flat_map(|container| container.env.iter().flatten());
    let adds_taint =
        variables.any(|variable| variable.name == "TAINT_NODE" && variable.value.as_deref() == Some("true"));
    match handler {
        Some(_) if adds_taint => {
            Check::new_ok(NAME, "the AWS node termination handler taints terminating nodes")
        }
        Some(_) => Check::new_warning(
            NAME,
            "the AWS node termination handler only cordons, which gives no deadline",
            "set taintNode: true in its chart",
        ),
        None if spot_nodes.is_empty() => {
            Check::new_ok(NAME, "no node is labelled as spot; drains and node failures are detected")
        }
        None if unmanaged.is_empty() => {
            Check::new_ok(NAME, "every spot node belongs to Karpenter, EKS, GKE or AKS")
        }
        None => Check::new_warning(
            NAME,
            format!(
                "no known source of termination signals covers {}, so a recovery starts only after failure detection",
                format_name_list(&unmanaged)
            ),
            "install the cloud's termination handler, or add a signal source to the chart's signals",
        ),
    }
}

pub fn check_profile(profile: &StateStoreProfile, probe_result: Result<()>) -> Vec<Check> {
    let name = format!("{}/{}", profile.namespace().unwrap_or_default(), profile.name_any());
    let (bucket, location) = (format!("bucket of {name}"), &profile.spec.checkpoints.location);
    let mut checks = vec![match probe_result {
        Ok(()) => Check::new_ok(&bucket, format!("a pod with the profile's identity can list {location}")),
        Err(error) => Check::new_failed(
            &bucket,
            format!("{error:#}"),
            "correct spec.checkpoints: its location, its endpoint, and its Secret or service account",
        ),
    }];
    let conditions = profile.status.iter().flat_map(|status| &status.conditions);
    let failing =
        conditions.filter(|condition| condition.status == "False" && !ProfileReason::Off.matches(condition));
    checks.extend(failing.map(|condition| {
        let build_check = if ConditionType::Ready.matches(condition)
            || ProfileReason::from_condition(condition).is_some_and(ProfileReason::is_failure)
        {
            Check::new_failed
        } else {
            Check::new_warning
        };
        build_check(&name, condition.message.clone(), format!("see {} in docs/status.md", condition.reason))
    }));
    checks
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn spot_nodes_need_a_node_pool_or_a_handler_that_taints() {
        let get_verdict = |labels: Value, taint_node: Option<&str>| {
            let node = from_value(json!({"metadata": {"name": "n1", "labels": labels}})).unwrap();
            let build_container =
                |value| json!({"name": "c", "env": [{"name": "TAINT_NODE", "value": value}]});
            let handler = taint_node
                .map(|value| from_value(json!({"spec": {"containers": [build_container(value)]}})).unwrap());
            check_signals(&[node], handler.as_ref()).verdict
        };
        let build_spot_labels = || json!({"eks.amazonaws.com/capacityType": "SPOT"});
        assert_eq!(
            [None, Some("false"), Some("true")]
                .map(|taint_node| get_verdict(build_spot_labels(), taint_node)),
            [Verdict::Warning, Verdict::Warning, Verdict::Ok]
        );
        assert_eq!(
            get_verdict(json!({"karpenter.sh/capacity-type": "spot", "karpenter.sh/nodepool": "a"}), None),
            Verdict::Ok
        );
    }

    #[test]
    fn unresponsive_agent_and_disk_without_hard_links_fail_with_their_node_names() {
        let agents = ["n1", "n2"]
            .map(|node| from_value(json!({"spec": {"nodeName": node, "containers": []}})).unwrap());
        let disk = DiskReport { is_dedicated: true, is_missing_hard_links: true, ..DiskReport::default() };
        let checks = check_disks(&agents, Ok([("n1".into(), disk)].into()));
        let failed = checks.iter().filter(|check| check.verdict == Verdict::Failed);
        assert_eq!(
            failed.map(|check| (&*check.name, &check.finding[..2])).collect::<Vec<_>>(),
            [("agents", "n2"), ("links", "n1")]
        );
    }

    #[test]
    fn json_keys_and_verdict_names_are_unchanged() {
        assert_eq!(
            json!(Check::new_warning("disks", "no local disk", "mount one")),
            json!({"name": "disks", "verdict": "Warning", "finding": "no local disk", "fix": "mount one"})
        );
        assert_eq!(json!([Verdict::Ok, Verdict::Failed]), json!(["Ok", "Failed"]));
    }
}
