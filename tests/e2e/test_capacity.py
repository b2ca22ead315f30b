"""A worker starts even if the cluster cannot grant the memory or disk that its profile adds."""

import json

import pytest
from stub_pods import build_coordinator_pod, build_worker_pod, start_pod

from harness.cluster import run_kubectl, wait_until

MEMORY_DENIAL_ANNOTATION = "statestore.dev/memory-denial"
NODE_ID_LABEL = "statestore.dev/node-id"
# The operator detects Karpenter by its API group.
KARPENTER_DEFINITION = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "nodepools.karpenter.sh"},
    "spec": {
        "group": "karpenter.sh",
        "scope": "Cluster",
        "names": {"kind": "NodePool", "plural": "nodepools"},
        "versions": [
            {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
        ],
    },
}


@pytest.fixture(autouse=True)
def _delete_objects(namespace):
    yield
    namespace.run_kubectl("delete", "pods,resourcequotas", "--all")


def admit_pod(namespace, pod):
    arguments = ["create", "--dry-run=server", "--output=json", "--filename=-"]
    return json.loads(namespace.run_kubectl(*arguments, stdin_text=json.dumps(pod)))


def get_resources(pod):
    return pod["spec"]["containers"][0]["resources"]


def test_worker_larger_than_every_node_starts_at_its_own_size(namespace):
    namespace.apply_profile(memory={"rocksdb": "512Gi"})
    pod = start_pod(namespace, build_worker_pod("fitted"))
    assert get_resources(pod)["limits"] == {"memory": "1Gi"}
    arguments = " ".join(pod["spec"]["containers"][0]["args"])
    assert "working-dir" in arguments
    assert "fixed-per-tm" not in arguments
    assert (
        "fitted keeps the job's own memory"
        in namespace.wait_for_condition("MemoryFits", "NotGranted")["message"]
    )


def test_worker_for_a_pool_without_nodes_keeps_its_own_size(namespace):
    namespace.apply_profile()
    pod = admit_pod(namespace, build_worker_pod("first", nodeSelector={"pool": "scaled-to-zero"}))
    assert get_resources(pod)["limits"] == {"memory": "1Gi"}
    assert "no eligible node exists" in pod["metadata"]["annotations"][MEMORY_DENIAL_ANNOTATION]


def test_quota_grants_memory_and_disk_until_it_is_exhausted(namespace):
    namespace.apply_profile(memory={"rocksdb": "512Mi"}, volume={"size": "1Gi"})
    namespace.wait_for_condition("DiskFits", "Reserved")
    hard_limits = {"limits.memory": "3Gi", "requests.statestore.dev/disk": "1536Mi"}
    namespace.apply_manifests(
        {
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": {"name": "tenant"},
            "spec": {"hard": hard_limits},
        }
    )
    wait_until(
        "the quota's status",
        lambda: namespace.get_resource("resourcequota/tenant")["status"].get("used"),
        interval_seconds=0.2,
    )

    granted, denied = (start_pod(namespace, build_worker_pod(name)) for name in ("granted", "denied"))
    assert get_resources(granted)["limits"] == {"memory": "1792Mi", "statestore.dev/disk": "1Gi"}
    assert get_resources(denied)["limits"] == {"memory": "1Gi"}
    assert (
        "ResourceQuota tenant has 1280Mi free"
        in namespace.wait_for_condition("MemoryFits", "NotGranted")["message"]
    )
    assert (
        "ResourceQuota tenant has 512Mi free"
        in namespace.wait_for_condition("DiskFits", "NotReserved")["message"]
    )


def test_pods_have_only_preferences_that_karpenter_accepts(namespace):
    def has_karpenter_affinity():
        # Either replica of the operator may answer.
        pods = (admit_pod(namespace, build_coordinator_pod("dry-run")) for _ in range(16))
        return all("eks.amazonaws.com" not in json.dumps(pod["spec"]["affinity"]) for pod in pods)

    # n0 has no local disk.
    namespace.apply_profile(volume={"localDisk": "Required"})
    run_kubectl("apply", "--filename=-", stdin_text=json.dumps(KARPENTER_DEFINITION))
    try:
        node_id = wait_until(
            "the node id label",
            lambda: namespace.get_resource("node/n0")["metadata"]["labels"].get(NODE_ID_LABEL),
            30,
        )
        wait_until("both replicas to detect Karpenter", has_karpenter_affinity, 30)
        pod = start_pod(namespace, build_worker_pod("with-affinity"))
    finally:
        run_kubectl("delete", "customresourcedefinition/nodepools.karpenter.sh")
    (term,) = pod["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert node_id in term["preference"]["matchExpressions"][0]["values"]
    assert pod["spec"]["nodeName"] != "n0"
