"""Runs kubectl, Helm and the sandbox's scripts, and polls for conditions."""

import json
import os
import subprocess
import time
import urllib.request
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

REPO = Path(__file__).resolve().parents[2]
SYSTEM_NAMESPACE = "statestore-system"

type Json = Any


class CommandError(Exception):
    pass


def run_unchecked(*command: str | Path, stdin_text: str | None = None) -> subprocess.CompletedProcess[str]:
    """Runs `command` and returns its result, whatever the exit code."""
    return subprocess.run(
        command, input=stdin_text or "", capture_output=True, text=True, timeout=300, check=False
    )


def run_command(*command: str | Path, stdin_text: str | None = None) -> str:
    """Runs `command` and returns its stdout. Raises CommandError if the exit code is not 0."""
    result = run_unchecked(*command, stdin_text=stdin_text)
    if result.returncode:
        raise CommandError(f"{' '.join(map(str, command))}: {result.stderr}")
    return result.stdout


def wait_until[T](
    description: str,
    predicate: Callable[[], T | None],
    timeout_seconds: float = 120,
    interval_seconds: float = 1,
) -> T:
    """Polls `predicate` and returns its first truthy result.

    Raises TimeoutError, with `description` in the message, after `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout_seconds} s waiting for {description}")
        time.sleep(interval_seconds)
    return result


def run_kubectl(*arguments: str, stdin_text: str | None = None) -> str:
    return run_command("kubectl", *arguments, stdin_text=stdin_text)


def run_cluster_script(*arguments: str) -> str:
    return run_command(REPO / "tests/sandbox/cluster", *arguments)


@cache
def extract_binary() -> Path:
    """Extracts the `statestore` binary from the image, and returns its path on this machine."""
    path = Path(os.environ["KUBECONFIG"]).with_name("statestore")
    run_command(REPO / "tests/sandbox/images", "statestore-file", "/usr/local/bin/statestore", path)
    return path


def list_objects(prefix_uri: str) -> list[str]:
    """Returns the URIs of all MinIO objects under `prefix_uri`."""
    listing = run_unchecked("s5cmd", "ls", "--show-fullpath", f"{prefix_uri}/*")
    if listing.returncode and "no object found" not in listing.stderr:
        raise CommandError(listing.stderr)
    return listing.stdout.split()


def run_on_node(node: str, script: str) -> str:
    """Runs a shell script in the node's mount, PID and network namespaces, and returns its stdout."""
    return run_cluster_script("run-on-node", node.removeprefix("n"), "sh", "-c", script)


def kill_node(node: str) -> None:
    """Kills the node's processes and deletes its disk, without notifying Kubernetes."""
    run_cluster_script("kill-node", node.removeprefix("n"))


def remove_node(node: str) -> None:
    """Deletes the Node and Pod objects of a killed node."""
    run_kubectl("delete", "pods", "--all-namespaces", "--force", f"--field-selector=spec.nodeName={node}")
    run_kubectl("delete", "node", node)


def replace_node(node: str) -> None:
    """Replaces a killed node with an empty node of the same name."""
    remove_node(node)
    run_cluster_script("start-node", node.removeprefix("n"))
    wait_for_statestore()


def install_statestore(*values: str, chart: Path = REPO / "charts/statestore") -> None:
    """Installs or upgrades the chart with the `KEY=VALUE` overrides in `values`, and waits for a leader."""
    values = (
        "image.repository=statestore",
        "image.tag=sandbox",
        "operator.nodeSelector.pool=system",
        *values,
    )
    options = [
        f"--namespace={SYSTEM_NAMESPACE}",
        "--create-namespace",
        *(f"--set={value}" for value in values),
    ]
    run_command("helm", "upgrade", "--install", "statestore", chart, "--force-conflicts", *options)
    wait_for_statestore()
    wait_for_leader()


def wait_for_statestore() -> None:
    for workload in run_kubectl(
        "--namespace", SYSTEM_NAMESPACE, "get", "deployments,daemonsets", "--output=name"
    ).split():
        run_kubectl("--namespace", SYSTEM_NAMESPACE, "rollout", "status", workload, "--timeout=120s")


def scale_operator(replica_count: int) -> None:
    run_kubectl(
        "--namespace",
        SYSTEM_NAMESPACE,
        "scale",
        "deployment/statestore-operator",
        f"--replicas={replica_count}",
    )
    list_arguments = ["get", "pods", "--output=name", "--selector=app.kubernetes.io/component=operator"]
    wait_until(
        "the operator's replica count",
        lambda: len(run_kubectl("--namespace", SYSTEM_NAMESPACE, *list_arguments).split()) == replica_count,
    )
    wait_for_statestore()
    if replica_count:
        wait_for_leader()


def list_system_pods(component: str) -> list[Json]:
    """Returns the pods of `component` ("operator" or "agent") that are not terminating."""
    selector = f"--selector=app.kubernetes.io/component={component}"
    pods = json.loads(run_kubectl("--namespace", SYSTEM_NAMESPACE, "get", "pods", selector, "--output=json"))[
        "items"
    ]
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def wait_for_leader() -> Json:
    """Waits until an operator pod holds the leader lease, and returns that pod."""

    def find_leader_pod() -> Json:
        lease_arguments = ["get", "lease/statestore-operator", "--output=jsonpath={.spec.holderIdentity}"]
        leader_name = run_kubectl("--namespace", SYSTEM_NAMESPACE, *lease_arguments)
        return next(
            (pod for pod in list_system_pods("operator") if pod["metadata"]["name"] == leader_name), None
        )

    return wait_until("an operator pod to hold the leader lease", find_leader_pod, interval_seconds=0.5)


def fetch_metrics(pod: Json = None) -> dict[str, float]:
    """Returns the metrics of an operator pod (default: the leader), keyed by `name{labels}`."""
    with urllib.request.urlopen(
        f"http://{(pod or wait_for_leader())['status']['podIP']}:8080/metrics", timeout=30
    ) as response:
        samples = [
            line.rsplit(" ", 1) for line in response.read().decode().splitlines() if not line.startswith("#")
        ]
    return {series: float(value) for series, value in samples}


def get_condition(resource: Json, condition_type: str) -> Json:
    """Returns the status condition of `condition_type`, or an empty dict if there is none."""
    return next(
        (
            condition
            for condition in resource.get("status", {}).get("conditions", [])
            if condition["type"] == condition_type
        ),
        {},
    )


def serialize_manifests(manifests: list[Json]) -> str:
    """Returns `manifests` as a JSON `List`, for `kubectl --filename=-`."""
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
