"""Stub pods, for tests that need no engine. statestore detects them as Flink pods, and they start in a
second.
"""

from harness.namespace import PROFILE_NAME, Namespace


def build_worker_pod(name, job="web", profile=PROFILE_NAME, **spec):
    container = {
        "name": "flink-main-container",
        "image": "debian:bookworm-slim",
        "command": ["sh", "-c", "exec sleep infinity", "-"],
        "args": ["taskmanager"],
        "resources": {"limits": {"memory": "1Gi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    security_context = {"runAsNonRoot": True, "runAsUser": 9999, "seccompProfile": {"type": "RuntimeDefault"}}
    labels = {"app": job} | ({"statestore.dev/profile": profile} if profile else {})
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "containers": [container],
            "securityContext": security_context,
            "terminationGracePeriodSeconds": 1,
        }
        | spec,
    }


def build_coordinator_pod(name):
    pod = build_worker_pod(name)
    pod["spec"]["containers"][0]["args"] = ["jobmanager"]
    return pod


def start_pod(namespace: Namespace, pod):
    """Creates `pod`, waits until it is ready, and returns the stored pod."""
    name = pod["metadata"]["name"]
    namespace.apply_manifests(pod)
    namespace.run_kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=60s")
    return namespace.get_resource("pod", name)
