"""Raises each preemption signal through the API server, on the node of a stub worker."""

import json
from contextlib import contextmanager

import pytest
from stub_pods import build_coordinator_pod, build_worker_pod, start_pod

from harness.cluster import (
    CommandError,
    get_condition,
    install_statestore,
    run_kubectl,
    scale_operator,
    wait_until,
)

SPOT_NOTICE_TAINT = "aws-node-termination-handler/spot-itn"


def make_taint_action(key, effect="NoSchedule"):
    return lambda node: run_kubectl("taint", "node", node, f"{key}=1:{effect}")


def make_condition_action(condition_type, status="True", message=""):
    patch = json.dumps(
        {"status": {"conditions": [{"type": condition_type, "status": status, "message": message}]}}
    )
    return lambda node: run_kubectl("patch", "node", node, "--subresource=status", f"--patch={patch}")


def make_event_action(reason, event_namespace="default"):
    def create_event(node):
        involved_object = {"kind": "Node", "name": node} | (
            {} if event_namespace == "default" else {"namespace": event_namespace}
        )
        body = {"apiVersion": "v1", "kind": "Event", "involvedObject": involved_object, "reason": reason}
        body["metadata"] = {"generateName": "signal-", "namespace": event_namespace}
        run_kubectl("create", "--filename=-", stdin_text=json.dumps(body))

    return create_event


def make_kubectl_action(verb, *arguments):
    return lambda node: run_kubectl(verb, f"node/{node}", *arguments)


SIGNALS = [
    ("cordon", "Advisory", make_kubectl_action("cordon")),
    ("not-ready", "Gone", make_condition_action("Ready", "False", "container runtime is down")),
    ("unreachable", "Gone", make_condition_action("Ready", "Unknown")),
    ("out-of-service", "Gone", make_taint_action("node.kubernetes.io/out-of-service", "NoExecute")),
    ("shutdown", "Imminent", make_condition_action("Ready", "False", "node is shutting down")),
    ("node-deleting", "Imminent", make_kubectl_action("delete", "--wait=false")),
    ("aws-spot", "Imminent", make_taint_action(SPOT_NOTICE_TAINT)),
    (
        "aws-lifecycle",
        "Imminent",
        make_taint_action("aws-node-termination-handler/asg-lifecycle-termination"),
    ),
    ("aws-maintenance", "Imminent", make_taint_action("aws-node-termination-handler/scheduled-maintenance")),
    ("aws-rebalance", "Advisory", make_taint_action("aws-node-termination-handler/rebalance-recommendation")),
    ("aws-spot-event", "Imminent", make_event_action("SpotInterruption")),
    ("aws-rebalance-event", "Advisory", make_event_action("RebalanceRecommendation")),
    ("karpenter-disruption", "Advisory", make_taint_action("karpenter.sh/disrupted")),
    ("karpenter-disruption-v1beta1", "Advisory", make_taint_action("karpenter.sh/disruption")),
    ("karpenter-spot", "Imminent", make_event_action("SpotInterrupted")),
    ("karpenter-stopping", "Imminent", make_event_action("InstanceStopping")),
    ("karpenter-terminating", "Imminent", make_event_action("InstanceTerminating")),
    ("karpenter-rebalance", "Advisory", make_event_action("SpotRebalanceRecommendation")),
    (
        "autoscaler-candidate",
        "Advisory",
        make_taint_action("DeletionCandidateOfClusterAutoscaler", "PreferNoSchedule"),
    ),
    ("autoscaler-deletion", "Imminent", make_taint_action("ToBeDeletedByClusterAutoscaler")),
    ("gke-termination", "Imminent", make_taint_action("cloud.google.com/impending-node-termination")),
    (
        "gke-maintenance",
        "Advisory",
        make_kubectl_action("label", "cloud.google.com/active-node-maintenance=ONGOING"),
    ),
    ("aks-preemption", "Imminent", make_condition_action("PreemptionScheduled", message="Preempt Started")),
    (
        "aks-rebalance",
        "Advisory",
        make_condition_action("PreemptionScheduled", message="SpotRebalanceRecommendation Advisory"),
    ),
    ("aks-preempt", "Imminent", make_condition_action("PreemptScheduled")),
    ("aks-preempt-event", "Imminent", make_event_action("PreemptScheduled")),
    ("aks-vm-event", "Advisory", make_condition_action("VMEventScheduled", message="Freeze Scheduled")),
    ("aks-vm-preempt", "Imminent", make_condition_action("VMEventScheduled", message="Preempt Scheduled")),
    ("aks-remediation", "Advisory", make_taint_action("remediator.kubernetes.azure.com/unschedulable")),
]


@pytest.fixture(scope="module", autouse=True)
def _job(namespace):
    namespace.apply_profile()
    start_pod(namespace, build_coordinator_pod("manager"))


@contextmanager
def create_node_with_workers(namespace, *names):
    """Creates a Node with one worker pod for each of `names`, and yields the node's name.

    The node has no kubelet, so nothing else writes its status or runs its pods.
    """
    node = names[0]
    metadata = {"name": node, "finalizers": ["test/held"]}
    node_status = {"conditions": [{"type": "Ready", "status": "True"}]}
    pods = [build_worker_pod(name, nodeName=node, tolerations=[{"operator": "Exists"}]) for name in names]
    namespace.apply_manifests(
        {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": node_status}, *pods
    )
    state = {"running": {"startedAt": "2020-01-01T00:00:00Z"}}
    container_status = {"name": "flink-main-container", "state": state, "image": "-", "ready": True}
    status = json.dumps({"status": {"phase": "Running", "containerStatuses": [container_status]}})
    for name in names:
        namespace.run_kubectl("patch", "pod", name, "--subresource=status", f"--patch={status}")
    try:
        yield node
    finally:
        namespace.run_kubectl("delete", "pods", *names, "--force", "--ignore-not-found")
        delete_node(node)
        namespace.run_kubectl("delete", "staterestores", "--all")


def delete_node(node):
    if run_kubectl("get", "node", node, "--ignore-not-found"):
        run_kubectl("delete", "node", node, "--wait=false")
        run_kubectl("patch", "node", node, '--patch={"metadata": {"finalizers": null}}')


def wait_for_signal(namespace, pod, name):
    def find_signal():
        signals = (restore.get("status", {}).get("signal", {}) for restore in namespace.list_restores(pod))
        return next((signal for signal in signals if signal.get("name") == name), None)

    return wait_until(f"the signal {name}", find_signal, 30, 0.1)


def is_terminating(namespace, pod):
    return "deletionTimestamp" in namespace.get_resource("pod", pod)["metadata"]


@pytest.mark.parametrize(("name", "severity", "raise_signal"), SIGNALS, ids=[case[0] for case in SIGNALS])
def test_signal_opens_restore_with_its_severity(namespace, name, severity, raise_signal):
    with create_node_with_workers(namespace, name) as node:
        raise_signal(node)
        assert wait_for_signal(namespace, name, name)["severity"] == severity


def test_deleted_node_has_severity_gone(namespace):
    with create_node_with_workers(namespace, "orphan") as node:
        delete_node(node)
        assert wait_for_signal(namespace, "orphan", "node-deleted")["severity"] == "Gone"


def test_spot_pool_taint_and_tenant_event_are_ignored_and_advisory_signal_evicts_nothing(namespace):
    with create_node_with_workers(namespace, "unaffected") as node:
        make_taint_action("kubernetes.azure.com/scalesetpriority")(node)
        make_event_action("SpotInterrupted", namespace.name)(node)
        run_kubectl("cordon", node)
        wait_for_signal(namespace, "unaffected", "cordon")
        run_kubectl("uncordon", node)
        restore = namespace.wait_for_restore("unaffected", "Cancelled")
        assert restore["spec"]["incident"]["cause"] == "NodeCordoned"
        assert get_condition(restore, "Restored")["reason"] == "SignalWithdrawn"
        assert not is_terminating(namespace, "unaffected")


def test_incident_escalates_and_keeps_its_deadline_across_operator_restart(namespace):
    with create_node_with_workers(namespace, "first", "second") as node:
        run_kubectl("cordon", node)
        wait_for_signal(namespace, "first", "cordon")
        make_taint_action(SPOT_NOTICE_TAINT)(node)
        signal = wait_for_signal(namespace, "first", "aws-spot")
        scale_operator(0)
        scale_operator(2)
        (restore,) = namespace.list_restores("second")
        assert restore["status"]["signal"] == signal
        assert not is_terminating(namespace, "first")

        make_condition_action("Ready", "False", "node is shutting down")(node)
        wait_until(
            "the eviction of both workers",
            lambda: is_terminating(namespace, "first") and is_terminating(namespace, "second"),
            15,
        )
        assert len(namespace.list_restores("first")) == 1


def test_custom_signal_from_helm_values_respects_disruption_budget(namespace):
    with pytest.raises(CommandError, match=r"signals\.custom needs a severity"):
        install_statestore("signals.custom.taint=custom")
    install_statestore(
        "signals.custom.taint=custom", "signals.custom.severity=Imminent", "signals.custom.noticeSeconds=0"
    )
    with create_node_with_workers(namespace, "protected") as node:
        namespace.run_kubectl("create", "pdb", "all", "--selector=app=web", "--min-available=5")
        make_taint_action("custom")(node)
        wait_until("the WorkerNotMoved event", lambda: namespace.list_events("WorkerNotMoved"))
        assert not is_terminating(namespace, "protected")
