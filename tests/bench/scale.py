"""Measures the operator's resource usage and latency with 1,000 profiles and 10,000 pods, and a tenth of
that.
"""

import http.client
import json
import os
import re
import ssl
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

import yaml

from harness import cluster
from harness.cluster import (
    REPO,
    SYSTEM_NAMESPACE,
    Json,
    fetch_metrics,
    install_statestore,
    list_system_pods,
    run_kubectl,
    wait_for_leader,
    wait_until,
)
from harness.namespace import Namespace

from .results import Target, print_table

PROFILE_COUNTS = (100, 1000)
PODS_PER_PROFILE, PROFILES_PER_NAMESPACE, PROFILES_PER_NODE = 10, 20, 10
ADMISSION_COUNT, SIGNAL_COUNT, MOUNT_COUNT, IDLE_SECONDS = 1000, 3, 10, 60
NOTICE_TAINT = {"key": "aws-node-termination-handler/rebalance-recommendation", "effect": "NoSchedule"}
PROFILE, WORKER_POD = (
    yaml.safe_load((REPO / f"examples/{example}.yaml").read_text())
    for example in ("profile", "taskmanager-pod")
)
API_GROUP_PATH = "/apis/statestore.dev/v1alpha1"


class ApiClient(threading.local):
    """An API server client with one connection per thread. Starting kubectl takes longer than a request."""

    def __init__(self) -> None:
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls_context.load_verify_locations(Path(os.environ["KUBECONFIG"]).with_name("pki") / "ca.crt")
        address = config["clusters"][0]["cluster"]["server"].removeprefix("https://")
        self.connection = http.client.HTTPSConnection(address, context=tls_context, timeout=120)
        self.token = config["users"][0]["user"]["token"]

    def open(self, method: str, path: str, body: Json = None) -> http.client.HTTPResponse:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        self.connection.request(method, path, body and json.dumps(body), headers)
        response = self.connection.getresponse()
        assert response.status < 300, response.read()
        return response

    def __call__(self, method: str, path: str, body: Json = None) -> Json:
        return json.load(self.open(method, path, body))


def run_benchmark() -> list[Target]:
    install_statestore()
    api, rows = ApiClient(), []
    max_mount_ms = measure_max_mount_ms()
    for previous_count, profile_count in zip((0, *PROFILE_COUNTS), PROFILE_COUNTS, strict=False):
        create_profiles(api, range(previous_count, profile_count))
        rows.append(measure_operator(api, profile_count))
        print_table([{name: f"{value:.4g}" for name, value in row.items()} for row in rows])
    small_row, large_row = rows

    def build_limit_target(description: str, limit: float, value: float) -> Target:
        return Target(
            f"{description}: the limit of {limit:g} against {value:.3g}", limit / max(value, 1e-3), 1, "x"
        )

    return [
        Target("Admissions within 5 ms", large_row["Admitted in 5 ms, %"], 99, "%"),
        build_limit_target("From a signal to its first restore, ms", 200, large_row["First restore, ms"]),
        build_limit_target("From a signal to its 100th restore, ms", 200, large_row["100th restore, ms"]),
        build_limit_target("The operator's memory, MiB", 100, large_row["Operator, MiB"]),
        build_limit_target("An agent's memory, MiB", 20, large_row["Agent, MiB"]),
        build_limit_target("Writes while nothing changes", 0.5, large_row["Idle writes"]),
        build_limit_target("The growth of idle CPU", 10, large_row["Idle CPU, %"] / small_row["Idle CPU, %"]),
        build_limit_target("The slowest mount, ms", 50, max_mount_ms),
    ]


def get_namespace_name(profile_index: int) -> str:
    return f"scale-{profile_index // PROFILES_PER_NAMESPACE}"


def build_pod(profile_index: int, index: int) -> Json:
    """Pod 0 of a profile is its JobManager. A profile's pods are on ten consecutive nodes."""
    role, job = "taskmanager" if index else "jobmanager", f"job-{profile_index}"
    manifest: Json = json.loads(json.dumps(WORKER_POD).replace("orders", job).replace("taskmanager", role))
    manifest["metadata"]["name"] = f"{job}-{index}"
    manifest["spec"]["nodeName"] = (
        f"scale-{profile_index // (PODS_PER_PROFILE * PROFILES_PER_NODE) * PODS_PER_PROFILE + index}"
    )
    manifest["spec"]["volumes"] = [{"name": "flink-config-volume", "configMap": {"name": "flink-config"}}]
    mounts = [{"name": "flink-config-volume", "mountPath": "/opt/flink/conf"}]
    manifest["spec"]["containers"][0]["volumeMounts"] = mounts
    return manifest


def create_profiles(api: ApiClient, profile_indexes: range) -> None:
    now = datetime.now(UTC).strftime("%FT%TZ")
    nodes = [
        f"scale-{index}"
        for index in range(
            profile_indexes.start // PROFILES_PER_NODE, profile_indexes.stop // PROFILES_PER_NODE
        )
    ]
    for node in nodes:
        api(
            "POST",
            "/api/v1/nodes",
            {"metadata": {"name": node}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}},
        )
        api(
            "POST",
            "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases",
            {"metadata": {"name": node}},
        )
    threading.Thread(target=renew_node_leases, args=[api, nodes], daemon=True).start()
    for name in sorted({get_namespace_name(profile_index) for profile_index in profile_indexes}):
        api("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        config = {"config.yaml": "taskmanager.memory.process.size: 2g\nstate.backend.type: rocksdb\n"}
        api(
            "POST",
            f"/api/v1/namespaces/{name}/configmaps",
            {"metadata": {"name": "flink-config"}, "data": config},
        )
        run_kubectl("--namespace", name, "wait", "--for=create", "serviceaccount/default")

    container = {
        "name": "flink-main-container",
        "image": "flink",
        "imageID": "flink",
        "ready": True,
        "restartCount": 0,
    }
    condition_types = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    running_status = {
        "phase": "Running",
        "conditions": [
            {"type": condition_type, "status": "True", "lastTransitionTime": now}
            for condition_type in condition_types
        ],
        "containerStatuses": [container | {"state": {"running": {"startedAt": now}}}],
    }

    def create_profile(profile_index: int) -> None:
        namespace_path = f"namespaces/{get_namespace_name(profile_index)}"
        api(
            "POST",
            f"{API_GROUP_PATH}/{namespace_path}/statestoreprofiles",
            PROFILE | {"metadata": {"name": f"job-{profile_index}"}},
        )
        for index in range(PODS_PER_PROFILE):
            name = api("POST", f"/api/v1/{namespace_path}/pods", build_pod(profile_index, index))["metadata"][
                "name"
            ]
            api("PATCH", f"/api/v1/{namespace_path}/pods/{name}/status", {"status": running_status})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create_profile, profile_indexes))


def renew_node_leases(api: ApiClient, nodes: list[str]) -> None:
    """Renews the leases of `nodes` forever, because these nodes have no kubelet."""
    while True:
        for node in nodes:
            renewal = {"spec": {"renewTime": datetime.now(UTC).strftime("%FT%T.%fZ")}}
            api("PATCH", f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}", renewal)
        time.sleep(15)


def measure_operator(api: ApiClient, profile_count: int) -> dict[str, float]:
    def count_unresponsive_jobs() -> int:
        return sum('reason="JobNeedsChange"' in series for series in fetch_metrics())

    # The last status change comes after two minutes, when each profile reports that its JobManager does not
    # respond.
    wait_until("every status to settle", lambda: count_unresponsive_jobs() >= profile_count, 600, 5)
    time.sleep(10)
    restores = ApiClient()("GET", f"{API_GROUP_PATH}/staterestores")["items"]
    assert all(restore["status"]["phase"] == "Cancelled" for restore in restores), (
        "nodes became NotReady; run the benchmark again"
    )
    process = find_process(wait_for_leader(), "operator")
    initial_write_count, initial_cpu_seconds = count_operator_writes(), read_cpu_seconds(process)
    time.sleep(IDLE_SECONDS)
    row = {
        "Profiles": profile_count,
        "Idle CPU, %": 100 * (read_cpu_seconds(process) - initial_cpu_seconds) / IDLE_SECONDS,
        "Idle writes": count_operator_writes() - initial_write_count,
    }
    initial_counters = fetch_admission_counters()
    # The API server has closed the idle connection by now.
    api.connection.close()
    for index in range(ADMISSION_COUNT):
        api(
            "POST",
            f"/api/v1/namespaces/{get_namespace_name(index % profile_count)}/pods?dryRun=All",
            build_pod(index % profile_count, 1)
            | {"metadata": build_pod(index % profile_count, 1)["metadata"] | {"name": "tried"}},
        )
    fast_count, count, total_seconds = (
        current - initial
        for current, initial in zip(fetch_admission_counters(), initial_counters, strict=True)
    )
    assert count >= ADMISSION_COUNT
    row |= {
        "Admitted in 5 ms, %": 100 * fast_count / count,
        "Mean admission, ms": 1000 * total_seconds / count,
    }

    signal_results = [
        measure_signal_latency(api, f"scale-{profile_count // PROFILES_PER_NODE - 1 - index}", process)
        for index in range(SIGNAL_COUNT)
    ]
    print(*signal_results, sep="\n")
    row |= {name: median(result[name] for result in signal_results) for name in signal_results[0]}
    agents = [find_process(pod, "agent") for pod in list_system_pods("agent")]
    return row | {
        "Operator, MiB": read_peak_memory_mib([process]),
        "Agent, MiB": read_peak_memory_mib(agents),
    }


def measure_signal_latency(api: ApiClient, node: str, operator: Path) -> dict[str, float]:
    """Measures the time from tainting `node` until its first and its last StateRestore are created."""
    server = Path("/proc", cluster.run_command("pgrep", "--exact", "kube-apiserver").strip())
    resource_version = api("GET", f"{API_GROUP_PATH}/staterestores?limit=1")["metadata"]["resourceVersion"]
    events = ApiClient().open(
        "GET", f"{API_GROUP_PATH}/staterestores?watch=1&resourceVersion={resource_version}"
    )
    initial_cpu_seconds = {process: read_cpu_seconds(process) for process in (operator, server)}
    start_time, durations_ms = time.monotonic(), []
    api("PATCH", f"/api/v1/nodes/{node}", {"spec": {"taints": [NOTICE_TAINT]}})
    for line in events:
        if line.startswith(b'{"type":"ADDED"'):
            durations_ms.append(1000 * (time.monotonic() - start_time))
        if len(durations_ms) == PODS_PER_PROFILE * PROFILES_PER_NODE:
            break
    cpu_ms = {
        process: 1000 * (read_cpu_seconds(process) - initial)
        for process, initial in initial_cpu_seconds.items()
    }
    events.close()
    api("PATCH", f"/api/v1/nodes/{node}", {"spec": {"taints": None}})
    time.sleep(20)
    return {
        "First restore, ms": durations_ms[0],
        "100th restore, ms": durations_ms[-1],
        "Operator CPU during a signal, ms": cpu_ms[operator],
        "API server CPU during a signal, ms": cpu_ms[server],
    }


def fetch_admission_counters() -> list[float]:
    """Returns the admissions within 5 ms, all admissions and their total seconds, over all replicas."""
    names = ('bucket{le="0.005"}', "count", "sum")
    replica_metrics = [fetch_metrics(pod) for pod in list_system_pods("operator")]
    return [
        sum(metrics[f"statestore_admission_seconds_{name}"] for metrics in replica_metrics) for name in names
    ]


def count_operator_writes() -> float:
    """Counts API writes to the kinds that only the operator writes during the measurement."""
    write_pattern = r'resource="(state\w+|configmaps|jobs|events|pods)".*verb="(POST|PUT|PATCH|APPLY|DELETE)"'
    lines = run_kubectl("get", "--raw", "/metrics").splitlines()
    return sum(
        float(line.rpartition(" ")[2])
        for line in lines
        if line.startswith("apiserver_request_total") and re.search(write_pattern, line)
    )


def find_process(pod: Json, role: str) -> Path:
    def list_matching_processes() -> Iterator[Path]:
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_in_pod = pod["metadata"]["uid"] in (process / "cgroup").read_text()
                if is_in_pod and f"statestore\0{role}".encode() in (process / "cmdline").read_bytes():
                    yield process

    return next(list_matching_processes())


def read_cpu_seconds(process: Path) -> float:
    return sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:13])) / 100


def read_peak_memory_mib(processes: Iterable[Path]) -> float:
    return (
        max(int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) for process in processes)
        / 1024
    )


def measure_max_mount_ms() -> float:
    """Starts MOUNT_COUNT workers, and returns the longest mount duration in the agent's log."""
    namespace = Namespace("mounts")
    run_kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    namespace.apply_profile()
    container = {
        "name": "flink",
        "image": "debian:bookworm-slim",
        "command": ["sh", "-c", "sleep infinity"],
        "args": ["taskmanager"],
    }
    spec = {"nodeName": "n1", "containers": [container]}
    namespace.apply_manifests(
        *(
            WORKER_POD | {"metadata": WORKER_POD["metadata"] | {"name": f"worker-{index}"}, "spec": spec}
            for index in range(MOUNT_COUNT)
        )
    )
    namespace.run_kubectl("wait", "--for=condition=Ready", "pods", "--all", "--timeout=120s")
    (agent,) = (
        pod["metadata"]["name"] for pod in list_system_pods("agent") if pod["spec"]["nodeName"] == "n1"
    )
    events = map(json.loads, run_kubectl("--namespace", SYSTEM_NAMESPACE, "logs", agent).splitlines())
    durations_ms: list[float] = [
        1000 * event["seconds"] for event in events if event.get("action") == "mount"
    ][-2 * MOUNT_COUNT :]
    print(
        f"{len(durations_ms)} mounts: median {median(durations_ms):.2f} ms, slowest {max(durations_ms):.2f} ms"
    )
    namespace.delete()
    return max(durations_ms)
