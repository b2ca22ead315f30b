"""The admission webhook: pod mutation, warnings and availability."""

import json
import ssl

import pytest
from stub_pods import build_coordinator_pod, build_worker_pod, start_pod

from harness.cluster import (
    SYSTEM_NAMESPACE,
    fetch_metrics,
    get_condition,
    list_system_pods,
    run_kubectl,
    run_unchecked,
    scale_operator,
    wait_for_leader,
    wait_for_statestore,
    wait_until,
)


def test_unknown_profile_label_produces_warning_and_event(namespace):
    pod = json.dumps(build_worker_pod("typo", profile="ordres"))
    result = run_unchecked("kubectl", "--namespace", namespace.name, "create", "--filename=-", stdin_text=pod)
    assert result.returncode == 0
    assert '"ordres"' in result.stderr
    (event,) = wait_until("the ProfileNotFound event", lambda: namespace.list_events("ProfileNotFound"))
    assert event["involvedObject"]["name"] == "typo"


def test_mutated_worker_runs_under_restricted_policy_with_added_memory_and_jemalloc(namespace):
    namespace.apply_profile(memory={"rocksdb": "512Mi"})
    pod = start_pod(namespace, build_worker_pod("mutated"))
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"memory": "1792Mi"}
    assert "/opt/statestore/libjemalloc" in namespace.run_kubectl(
        "exec", "mutated", "--", "cat", "/proc/1/maps"
    )


def test_status_lists_outdated_and_missed_pods_without_restarting_them(namespace):
    namespace.apply_profile(memory={"rocksdb": "512Mi"})
    outdated_pod = start_pod(namespace, build_worker_pod("outdated"))
    namespace.apply_profile(memory={"rocksdb": "1Gi"})
    namespace.wait_for_condition("PodsCurrent", "Outdated")
    start_pod(namespace, build_worker_pod("current"))
    scale_operator(0)
    try:
        missed_pod = start_pod(namespace, build_worker_pod("missed"))
    finally:
        scale_operator(2)

    namespace.wait_for_condition("PodsCurrent", "Missed")
    status = namespace.get_profile_status()
    assert status["missedPods"] == ["missed"]
    assert {"outdated", "current"} & set(status["outdatedPods"]) == {"outdated"}
    for pod in (outdated_pod, missed_pod):
        assert namespace.get_resource("pod", pod["metadata"]["name"])["status"] == pod["status"]


def admit_pod(namespace, pod):
    """Creates `pod` in a server-side dry run. Returns the admitted pod and the warnings."""
    arguments = ["create", "--dry-run=server", "--output=json", "--filename=-"]
    result = run_unchecked("kubectl", "--namespace", namespace.name, *arguments, stdin_text=json.dumps(pod))
    return json.loads(result.stdout), result.stderr


def is_new_pod_mutated(namespace):
    return "statestore.dev/profile-version" in admit_pod(namespace, build_worker_pod("dry-run"))[0][
        "metadata"
    ].get("annotations", {})


def test_worker_keeps_its_memory_limit_if_limit_range_would_reject_the_increase(namespace):
    namespace.apply_profile(memory={"rocksdb": "512Mi"})
    limits = {"limits": [{"type": "Container", "max": {"memory": "1500Mi"}}]}
    namespace.apply_manifests(
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "small"}, "spec": limits}
    )
    pod, warnings = admit_pod(namespace, build_worker_pod("large"))
    namespace.run_kubectl("delete", "limitrange/small")
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}
    assert "would rise to 1792Mi, and LimitRange small allows 1500Mi" in warnings
    assert "statestore.dev/profile-version" in pod["metadata"]["annotations"]


def test_pods_are_mutated_during_leader_failover(namespace):
    namespace.apply_profile()
    leader_name = wait_for_leader()["metadata"]["name"]
    (other_replica,) = (pod for pod in list_system_pods("operator") if pod["metadata"]["name"] != leader_name)
    assert fetch_metrics(other_replica)["statestore_leader"] == 0
    run_kubectl("--namespace", SYSTEM_NAMESPACE, "delete", "pod", leader_name, "--wait=false")

    def has_leader():
        assert is_new_pod_mutated(namespace)
        return any(
            fetch_metrics(pod)["statestore_leader"] for pod in list_system_pods("operator") if is_ready(pod)
        )

    wait_until("a new leader", has_leader, 30, 0.2)
    namespace.apply_profile(memory={"rocksdb": "2Gi"})
    wait_for_statestore()


def is_ready(pod):
    return get_condition(pod, "Ready").get("status") == "True"


@pytest.mark.soak
@pytest.mark.parametrize("cause", ["expired", "deleted"])
def test_pods_are_mutated_during_certificate_rotation(namespace, cause):
    def fetch_certificates():
        return {
            ssl.get_server_certificate((pod["status"]["podIP"], 9443)) for pod in list_system_pods("operator")
        }

    namespace.apply_profile()
    old_certificates = fetch_certificates()
    expire_arguments = ["patch", '--patch={"stringData": {"expiry": "2020-01-01T00:00:00Z"}}']
    run_kubectl(
        "--namespace",
        SYSTEM_NAMESPACE,
        *(expire_arguments if cause == "expired" else ["delete"]),
        "secret/statestore-webhook",
    )

    def is_replaced():
        assert is_new_pod_mutated(namespace)
        return len(certificates := fetch_certificates()) == 1 and certificates != old_certificates

    wait_until("both replicas to serve the new certificate", is_replaced, 60, 0.2)
    assert is_new_pod_mutated(namespace)


def test_jobmanager_starts_without_the_hook_after_its_profile_is_deleted(namespace):
    namespace.apply_profile()
    admitted_pod = start_pod(namespace, build_coordinator_pod("with-profile"))
    assert namespace.run_kubectl("exec", "with-profile", "--", "printenv", "JVM_ARGS").startswith(
        "-javaagent:"
    )

    config_map = namespace.get_profile_status()["templates"]
    namespace.run_kubectl("delete", "statestoreprofile", "orders")
    wait_until(
        "the ConfigMap's deletion", lambda: config_map not in namespace.run_kubectl("get", "configmaps")
    )
    # Simulates a node reboot, after which the kubelet starts the same pod spec again.
    start_pod(
        namespace,
        build_coordinator_pod("rebooted") | {"metadata": {"name": "rebooted"}, "spec": admitted_pod["spec"]},
    )
    assert namespace.run_kubectl("exec", "rebooted", "--", "printenv", "JVM_ARGS").strip() == ""
