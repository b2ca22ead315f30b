//! Recognizes a node that is being deleted, but whose Karpenter drain a pod blocks. No I/O.
//!
//! Karpenter's finalizer holds a deleted node until the node is drained, and the drain evicts no pod with an active
//! `karpenter.sh/do-not-disrupt`. Karpenter deletes such a pod itself when the NodePool's `terminationGracePeriod`
//! expires. It cannot delay the cloud, so a spot interruption or a shutdown still terminates the node.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::ResourceExt;

use super::{pod::PodExt, scheduling::tolerates_taint};
use crate::api::{Severity, Signal, names::DO_NOT_DISRUPT_ANNOTATION};

const TERMINATION_FINALIZER: &str = "karpenter.sh/termination";
const DISRUPTED_TAINT: &str = "karpenter.sh/disrupted";

/// Whether Karpenter's drain of `node` waits for one of `pods`.
pub fn is_drain_blocked(node: &Node, pods: &[Arc<Pod>], now: Timestamp) -> bool {
    let is_on_node = |pod: &&Arc<Pod>| pod.is_live() && pod.node_name() == node.metadata.name.as_deref();
    node.metadata.deletion_timestamp.is_some()
        && node.finalizers().iter().any(|finalizer| finalizer == TERMINATION_FINALIZER)
        && pods.iter().filter(is_on_node).any(|pod| blocks_drain(pod, now))
}

/// Returns the signal of a node whose drain is blocked. `other_signal` is the node's signal if its deletion is ignored.
pub fn select_signal(signal: Signal, other_signal: Option<Signal>) -> Signal {
    let advisory = Signal { severity: Severity::Advisory, deadline: None, ..signal };
    other_signal.filter(Signal::is_terminating).unwrap_or(advisory)
}

fn blocks_drain(pod: &Pod, now: Timestamp) -> bool {
    let is_protected = match pod.annotations().get(DO_NOT_DISRUPT_ANNOTATION).map(String::as_str) {
        None => false,
        Some("true") => true,
        // A duration such as `1h30m` counts from the start of the pod.
        Some(value) => value.parse::<SignedDuration>().is_ok_and(|duration| {
            let start_time = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
            duration.is_positive() && start_time.is_none_or(|time| now.duration_since(time.0) < duration)
        }),
    };
    // The drain neither evicts nor waits for a pod that tolerates its taint.
    let taint = Taint { key: DISRUPTED_TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() };
    let mut tolerations = pod.spec.iter().flat_map(|spec| spec.tolerations.iter().flatten());
    is_protected && !tolerations.any(|toleration| tolerates_taint(toleration, &taint))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{build_node_with, build_timestamp, build_worker_with};

    fn is_blocked(finalizer: &str, annotation: &str, spec: Value) -> bool {
        let node = build_node_with(
            "n1",
            json!({"metadata": {"deletionTimestamp": build_timestamp(0), "finalizers": [finalizer]}}),
        );
        let metadata = json!({"annotations": {DO_NOT_DISRUPT_ANNOTATION: annotation}});
        let pod = json!({"metadata": metadata, "spec": spec, "status": {"startTime": build_timestamp(0)}});
        is_drain_blocked(&node, &[build_worker_with("a", "n1", pod)], build_timestamp(3600))
    }

    #[test]
    fn annotation_blocks_drain_if_true_or_an_unexpired_duration() {
        let results = ["true", "1h30m", "59m", "false", "-2h", ""]
            .map(|annotation| is_blocked(TERMINATION_FINALIZER, annotation, json!({})));
        assert_eq!(results, [true, true, false, false, false, false]);
    }

    #[test]
    fn drain_is_not_blocked_without_karpenter_or_by_a_tolerating_or_remote_pod() {
        assert!(!is_blocked("example.com/other", "true", json!({})));
        assert!(!is_blocked(TERMINATION_FINALIZER, "true", json!({"tolerations": [{"operator": "Exists"}]})));
        assert!(!is_blocked(TERMINATION_FINALIZER, "true", json!({"nodeName": "n2"})));
    }
}
