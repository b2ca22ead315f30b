"""The node agent: pod volumes, cleanup and disk reports."""

import shlex

from fault_injection import signal_processes
from stub_pods import build_worker_pod, start_pod

from harness.cluster import run_on_node, wait_for_statestore, wait_until

JOBS_DIRECTORY = "/mnt/nvme/statestore/jobs"


def get_pod_directory(namespace, pod):
    return f"{JOBS_DIRECTORY}/{namespace.name}/orders/web/pods/{pod['metadata']['uid']}"


def path_exists(node, path):
    return bool(run_on_node(node, f"ls -d {path} 2>/dev/null || true"))


def test_pod_directory_is_on_local_disk_and_is_deleted_with_the_pod(namespace):
    namespace.apply_profile()
    pod = start_pod(namespace, build_worker_pod("writer", nodeName="n1"))
    namespace.run_kubectl(
        "exec", "writer", "--", "sh", "-c", "echo state >/statestore/pods/$STATESTORE_POD_UID/file"
    )
    assert run_on_node("n1", f"cat {get_pod_directory(namespace, pod)}/file") == "state\n"
    assert " ro," in namespace.run_kubectl("exec", "writer", "--", "grep", "/opt/statestore", "/proc/mounts")

    namespace.run_kubectl("delete", "pod", "writer")
    wait_until(
        "the deletion of the pod's directory",
        lambda: not path_exists("n1", get_pod_directory(namespace, pod)),
    )


def test_restarted_agent_keeps_directories_of_running_pods_and_deletes_the_others(namespace):
    namespace.apply_profile()
    running_pod, deleted_pod = (
        start_pod(namespace, build_worker_pod(name, nodeName="n1")) for name in ("running", "deleted")
    )
    # Suspends the agent first, so that it cannot answer the kubelet while the pod is deleted.
    assert signal_processes("n1", "agent", "STOP") > 0
    namespace.run_kubectl("delete", "pod", "deleted", "--force")
    orphaned_directory = f"{JOBS_DIRECTORY}/{namespace.name}/orders/web/pods/of-a-pod-before-a-reboot"
    run_on_node("n1", f"mkdir {orphaned_directory}")
    assert signal_processes("n1", "agent", "KILL") > 0

    wait_until(
        "the deletion of both orphaned directories",
        lambda: not path_exists("n1", f"{get_pod_directory(namespace, deleted_pod)} {orphaned_directory}"),
    )
    wait_for_statestore()
    namespace.run_kubectl(
        "exec", "running", "--", "sh", "-c", "touch /statestore/pods/$STATESTORE_POD_UID/file"
    )
    assert path_exists("n1", f"{get_pod_directory(namespace, running_pod)}/file")


def test_pod_cannot_mount_directory_of_another_namespace(namespace):
    def build_pod_with_volume(name, attributes):
        attributes = {"contents": "state", "profile": "orders", "job": "web"} | attributes
        volume = {"name": "state", "csi": {"driver": "statestore.dev", "volumeAttributes": attributes}}
        pod = build_worker_pod(name, profile=None, nodeName="n2", volumes=[volume])
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "state", "mountPath": "/state"}]
        return pod

    pod = start_pod(
        namespace, build_pod_with_volume("spoofed-namespace", {"csi.storage.k8s.io/pod.namespace": "other"})
    )
    assert path_exists("n2", get_pod_directory(namespace, pod))
    namespace.apply_manifests(build_pod_with_volume("path-traversal", {"profile": "../other/orders"}))
    wait_until(
        "a FailedMount event",
        lambda: any("profile must be" in event["message"] for event in namespace.list_events("FailedMount")),
    )
    assert not path_exists("n2", f"{JOBS_DIRECTORY}/other")


def test_worker_on_root_disk_is_reported(namespace):
    namespace.apply_profile()
    start_pod(namespace, build_worker_pod("on-root", nodeName="n0"))
    assert "n0" in namespace.wait_for_condition("LocalDisk", "OnRootDisk")["message"]
    nodes = {node["name"]: node for node in namespace.get_profile_status()["nodes"]}
    assert (nodes["n0"]["localDisk"], nodes["n1"]["localDisk"]) == (False, True)
    assert (
        nodes["n1"]["device"] == run_on_node("n1", "findmnt --noheadings --output SOURCE /mnt/nvme").strip()
    )
    assert nodes["n1"]["free"].endswith("Gi")


def test_worker_that_requires_local_disk_is_deleted_from_node_without_one(namespace):
    namespace.apply_profile(volume={"localDisk": "Required"})
    n0_selector = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n0"]}]}
    preference = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": n0_selector}]
    }
    pod = start_pod(namespace, build_worker_pod("prefers-n0", affinity={"nodeAffinity": preference}))
    assert pod["spec"]["nodeName"] != "n0"

    namespace.apply_manifests(build_worker_pod("stuck", nodeName="n0"))
    (event,) = wait_until("the WorkerCannotMount event", lambda: namespace.list_events("WorkerCannotMount"))
    assert "stuck" in event["message"]
    namespace.run_kubectl("wait", "--for=delete", "pod/stuck")


def test_workers_share_one_selinux_level_and_the_runtime_is_labeled_for_containers(namespace):
    namespace.apply_profile()
    pods = [start_pod(namespace, build_worker_pod(name, nodeName="n1")) for name in ("first", "second")]
    (level,) = {pod["spec"]["securityContext"]["seLinuxOptions"]["level"] for pod in pods}
    assert level.startswith("s0:c")
    script = (
        "import os, sys; print(*{os.getxattr(path, 'security.selinux').decode() for path in sys.argv[1:]})"
    )
    labels = run_on_node("n1", f"python3 -c {shlex.quote(script)} /mnt/nvme/statestore/runtime/*/*")
    assert labels.strip() == "system_u:object_r:container_file_t:s0"
