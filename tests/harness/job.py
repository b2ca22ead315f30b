"""The engine-independent interface of the self-checking test jobs.

Such a job derives each value from its source offset, and audits its state by comparing stored values with the
values that the offset implies.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import ClassVar, NamedTuple

from .cluster import CommandError, Json, wait_until
from .namespace import Namespace


class Workload(NamedTuple):
    key_count: int = 8192
    value_bytes: int = 16384
    writes_per_second: int = 16
    audits_per_write: int = 128

    @property
    def audit_cycle_length(self) -> int:
        """The number of source offsets within which the job audits every key."""
        return self.key_count // self.audits_per_write + 2


@dataclass
class Worker:
    pod: Json

    @property
    def name(self) -> str:
        return str(self.pod["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.pod["metadata"]["uid"])

    @property
    def node(self) -> str:
        return str(self.pod["spec"].get("nodeName"))

    @property
    def working_directory(self) -> str:
        """The worker's working directory, as a path inside its container."""
        return f"/statestore/pods/{self.uid}"


@dataclass
class Recovery:
    """A recovery as the job observed it. Times are in seconds since the epoch."""

    lost_worker: Worker
    # The worker that took over the lost state. If several did, the first of them.
    replacement: Worker
    failure_time: float
    resume_time: float
    # The checkpoint or batch that the job resumed from, and the lowest offset that it resumed at.
    checkpoint_id: int
    offset: int

    @property
    def pause_seconds(self) -> float:
        return self.resume_time - self.failure_time


class InconsistentStateError(Exception):
    """The job's audit found a value that does not match its source offset."""


@dataclass
class Job(ABC):
    WORKER_SELECTOR: ClassVar[str]

    namespace: Namespace
    version: str = ""
    workload: Workload = field(default_factory=Workload)
    # Overrides of the example's settings. A value of None removes the setting.
    settings: dict[str, Json] = field(default_factory=dict)
    worker_template: Json = None
    one_worker_per_node: bool = True
    # Selects a different job class from the same jar.
    main_class: str | None = None

    @abstractmethod
    def submit(self) -> None: ...

    @abstractmethod
    def wait_until_filled(self, timeout_seconds: float = 180) -> None: ...

    @abstractmethod
    def wait_for_audit(self) -> None:
        """Waits until the job has audited every key since the last worker failure."""

    @abstractmethod
    def wait_for_standby(self, timeout_seconds: float = 120) -> str:
        """Waits until the state is fully cached, and returns the standby nodes' names, joined by `and`."""

    @abstractmethod
    def fail_worker(
        self, worker: Worker, inject_failure: Callable[[], object] | None = None, timeout_seconds: float = 180
    ) -> Recovery:
        """Fails `worker`, and waits until the job has processed records with the restored state.

        Calls `inject_failure` if it is given, and otherwise evicts the worker.
        """

    def list_workers(self) -> list[Worker]:
        """Returns the running workers that are not terminating, oldest first."""
        pods = self.namespace.list_resources("pods", f"--selector={self.WORKER_SELECTOR}")
        running_pods = [pod for pod in pods if pod["status"]["phase"] == "Running"]
        return [Worker(pod) for pod in running_pods if "deletionTimestamp" not in pod["metadata"]]

    def list_busy_workers(self) -> list[Worker]:
        """Returns the workers whose failure would interrupt the job, oldest first."""
        return self.list_workers()

    def read_hook_byte_counts(self, worker: Worker) -> tuple[int, int, int]:
        """Returns the bytes that the hook of `worker` has linked, awaited and missed."""
        periods = json.loads(self.run_shell(worker, f"cat {worker.working_directory}/hook.json"))["periods"]
        linked, awaited, missed = (sum(period[index] for period in periods) for index in (1, 2, 3))
        return linked, awaited, missed

    def wait_for_worker(self) -> Worker:
        return wait_until("a running worker", self.list_workers)[0]

    def run_shell(self, worker: Worker, script: str) -> str:
        return self.namespace.run_kubectl("exec", worker.name, "--", "sh", "-c", script)

    def read_log(self, worker: Worker) -> list[tuple[float, str]]:
        """Returns the worker's log as (epoch seconds, text) pairs, or an empty list if it is unavailable."""
        try:
            lines = self.namespace.run_kubectl("logs", "--timestamps", worker.name).splitlines()
        except CommandError:
            return []
        return [
            (datetime.fromisoformat(timestamp).timestamp(), text)
            for timestamp, _, text in (line.partition(" ") for line in lines)
        ]

    def _build_worker_pod(self, pod: Json) -> Json:
        if self.worker_template:
            pod = merge_pod_template(pod, self.worker_template)
        if not self.one_worker_per_node:
            return pod
        worker_selector = {"matchLabels": dict([self.WORKER_SELECTOR.split("=")])}
        spread_constraint = {
            "labelSelector": worker_selector,
            "topologyKey": "kubernetes.io/hostname",
            "maxSkew": 1,
        }
        # Pod anti-affinity would also count a pod that Flink created and immediately cancelled.
        pod["spec"]["topologySpreadConstraints"] = [
            spread_constraint | {"whenUnsatisfiable": "DoNotSchedule"}
        ]
        return pod


def merge_pod_template(pod: Json, template: Json) -> Json:
    container = pod["spec"]["containers"][0] | template["spec"]["containers"][0]
    return template | {"spec": template["spec"] | pod["spec"] | {"containers": [container]}}
