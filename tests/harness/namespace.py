"""A test's Kubernetes namespace, and the operations on its resources."""

import json
import os

import yaml

from .cluster import (
    REPO,
    Json,
    extract_binary,
    fetch_metrics,
    get_condition,
    run_command,
    run_kubectl,
    serialize_manifests,
    wait_until,
)

PROFILE_NAME = "orders"


class Namespace:
    """Creates a namespace with the `restricted` Pod Security Standard and a Secret with MinIO's keys."""

    def __init__(self, name: str) -> None:
        self.name = name
        run_kubectl("create", "namespace", name)
        run_kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        variable_names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "AWS_REGION"]
        secret_data = {key: os.environ[key] for key in [*variable_names, "AWS_EC2_METADATA_DISABLED"]}
        self.apply_manifests(
            {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": "s3-credentials"},
                "stringData": secret_data,
            }
        )
        self.run_kubectl("wait", "--for=create", "serviceaccount/default")

    def run_kubectl(self, *arguments: str, stdin_text: str | None = None) -> str:
        return run_kubectl("--namespace", self.name, *arguments, stdin_text=stdin_text)

    def run_statestore(self, *arguments: str) -> str:
        return run_command(extract_binary(), *arguments, f"--namespace={self.name}")

    def fetch_metrics(self) -> dict[str, float]:
        """Returns the operator's metrics for this namespace, keyed by name without labels."""
        return {
            series.partition("{")[0]: value
            for series, value in fetch_metrics().items()
            if f'namespace="{self.name}"' in series
        }

    def apply_manifests(self, *manifests: Json) -> None:
        self.run_kubectl("apply", "--filename=-", stdin_text=serialize_manifests(list(manifests)))

    def get_resource(self, *arguments: str) -> Json:
        return json.loads(self.run_kubectl("get", "--output=json", *arguments))

    def list_resources(self, *arguments: str) -> list[Json]:
        """Returns the resources that `kubectl get` lists for `arguments`, oldest first."""
        return sorted(
            self.get_resource(*arguments)["items"],
            key=lambda resource: resource["metadata"]["creationTimestamp"],
        )

    def list_events(self, reason: str) -> list[Json]:
        return self.list_resources("events", f"--field-selector=reason={reason}")

    def evict_pod(self, pod_name: str) -> None:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod_name}}
        path = f"/api/v1/namespaces/{self.name}/pods/{pod_name}/eviction"
        run_kubectl("create", "--raw", path, "--filename=-", stdin_text=json.dumps(eviction))

    def delete(self) -> None:
        self.run_kubectl("delete", "deployments,statefulsets,jobs,statestoreprofiles", "--all")
        self.run_kubectl("delete", "pods", "--all", "--grace-period=1")
        run_kubectl("delete", "namespace", self.name, "--wait=false")

    def apply_profile(self, example: str = "profile", **spec: Json) -> None:
        """Applies `examples/<example>.yaml` with the overrides in `spec`, and waits for its status."""
        profile = yaml.safe_load((REPO / f"examples/{example}.yaml").read_text())
        if "rocksdb" in spec:
            # Keeps the example's `incremental`, without which a Flink job gets no standby.
            spec["rocksdb"] = profile["spec"].get("rocksdb", {}) | spec["rocksdb"]
        profile["spec"] |= spec
        self.apply_manifests(profile)
        generation = self.get_profile()["metadata"]["generation"]
        wait_until(
            "the profile's observedGeneration",
            lambda: self.get_profile_status().get("observedGeneration") == generation,
        )

    def get_profile(self) -> Json:
        return self.get_resource("statestoreprofile", PROFILE_NAME)

    def get_profile_status(self) -> Json:
        return self.get_profile().get("status", {})

    def wait_for_condition(self, condition_type: str, reason: str) -> Json:
        def find_condition() -> Json:
            condition = get_condition(self.get_profile(), condition_type)
            return condition.get("reason") == reason and condition

        return wait_until(f"condition {condition_type} to have reason {reason}", find_condition)

    def list_restores(self, pod_name_or_uid: str) -> list[Json]:
        """Returns the StateRestores whose incident includes the pod `pod_name_or_uid`.

        A redeployed job and a StatefulSet reuse pod names, so only the uid identifies one of their pods.
        """
        restores = self.list_resources("staterestores")
        return [
            restore
            for restore in restores
            if any(
                pod_name_or_uid in (pod["name"], pod["uid"])
                for pod in restore["spec"].get("incident", {}).get("workers", [])
            )
        ]

    def wait_for_restore(self, pod_name_or_uid: str, phase: str = "Completed") -> Json:
        def find_restore() -> Json:
            return next(
                (
                    restore
                    for restore in self.list_restores(pod_name_or_uid)
                    if restore.get("status", {}).get("phase") == phase
                ),
                None,
            )

        return wait_until(
            f"the restore of {pod_name_or_uid} to be {phase}", find_restore, interval_seconds=0.5
        )

    def create_from_example(self, example: str, name: str, **spec: Json) -> None:
        """Creates a StateSnapshot or StateRestore from `examples/<example>.yaml`, overridden by `spec`."""
        manifest = yaml.safe_load((REPO / f"examples/{example}.yaml").read_text())
        self.apply_manifests(manifest | {"metadata": {"name": name}, "spec": manifest["spec"] | spec})

    def wait_for_phase(self, resource: str, phase: str, timeout_seconds: float = 120) -> Json:
        """Waits until a StateSnapshot or StateRestore is in `phase`, and returns its status.

        Raises AssertionError as soon as the resource fails, unless `phase` is "Failed".
        """

        def get_status_in_phase() -> Json:
            status = self.get_resource(resource).get("status", {})
            if status.get("phase") == "Failed" != phase:
                raise AssertionError(status["conditions"])
            return status.get("phase") == phase and status

        return wait_until(f"{resource} to be {phase}", get_status_in_phase, timeout_seconds, 0.5)
