"""The self-checking Flink job, submitted with the manifests in examples/flink-job.yaml."""

import json
import os
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError

import yaml

from .cluster import REPO, Json, run_command, run_kubectl, wait_until
from .job import InconsistentStateError, Job, Recovery, Worker, merge_pod_template

PARALLELISM = 2
ADAPTIVE_SCHEDULER = {"jobmanager.scheduler": "adaptive"}


@dataclass
class Attempt:
    """One deployment of the job's tasks. The lists are indexed by subtask."""

    workers: list[Worker]
    first_reports: list[Json]

    @property
    def number(self) -> int:
        return int(self.first_reports[0]["attempt"])

    @property
    def resume_time(self) -> float:
        """The time at which every subtask had processed a record."""
        return float(max(report["at_ms"] for report in self.first_reports) / 1000)


@dataclass
class FlinkRecovery(Recovery):
    # The first attempt in which every subtask processed a record. A rebalance is a later attempt.
    attempt: Attempt
    restart_count: int
    lost_subtasks: list[int]
    # Every worker that took over lost state: a survivor, a spare worker or a new pod.
    replacements: list[Worker]


@dataclass
class FlinkJob(Job):
    WORKER_SELECTOR = "component=taskmanager"

    version: str = "2.3.0"
    parallelism: int = PARALLELISM
    coordinator_template: Json = None
    url: str = ""
    # The job's arguments after those of `workload`.
    extra_arguments: tuple[int, ...] = ()

    @classmethod
    def get_install_directory(cls) -> Path:
        """Returns the directory on this machine in which the default Flink version is unpacked."""
        return Path(run_command(REPO / "tests/sandbox/images", "flink-home", cls.version).strip())

    def submit(self, in_session: bool = False) -> None:
        manifests = list(yaml.safe_load_all((REPO / "examples/flink-job.yaml").read_text()))
        if in_session:
            manifests[-1] = yaml.safe_load((REPO / "examples/flink-session.yaml").read_text())
        *_, config_map, submission = manifests
        files, image = config_map["data"], f"flink:{self.version}"
        native_settings = {
            "kubernetes.container.image.ref": image,
            "kubernetes.pod-template-file.taskmanager": "/submission/worker.yaml",
        }
        if self.coordinator_template:
            native_settings["kubernetes.pod-template-file.jobmanager"] = "/submission/coordinator.yaml"
            coordinator = merge_pod_template(yaml.safe_load(files["pod.yaml"]), self.coordinator_template)
            files["coordinator.yaml"] = yaml.safe_dump(coordinator)
        files["config.yaml"] = yaml.safe_dump(
            self.build_settings(yaml.safe_load(files["config.yaml"]) | native_settings)
        )
        files["worker.yaml"] = yaml.safe_dump(self._build_worker_pod(yaml.safe_load(files["pod.yaml"])))

        container = submission["spec"]["template"]["spec"]["containers"][0]
        container["image"] = image
        container["args"][1:] = map(str, (*self.workload, *self.extra_arguments))
        if self.main_class:
            container["command"].append(f"--class={self.main_class}")
        if self.version.startswith("1."):
            container["command"][1] = "run-application"
        self.namespace.apply_manifests(*manifests)
        self.reconnect()

    def build_settings(self, example_settings: Json) -> Json:
        """Returns `example_settings`, overridden by the sandbox's settings and then by `self.settings`."""
        sandbox_settings = {
            "s3.endpoint": os.environ["AWS_ENDPOINT_URL"],
            "s3.path.style.access": True,
            "s3.access-key": os.environ["AWS_ACCESS_KEY_ID"],
            "s3.secret-key": os.environ["AWS_SECRET_ACCESS_KEY"],
            "kubernetes.jobmanager.node-selector": "pool:system",
            "kubernetes.taskmanager.node-selector": "pool:spot",
            # All nodes share this machine's cores, so pods have a small CPU request and a large limit.
            **{f"kubernetes.{role}.cpu.amount": 0.1 for role in ("jobmanager", "taskmanager")},
            **{f"kubernetes.{role}.cpu.limit-factor": 20 for role in ("jobmanager", "taskmanager")},
            "parallelism.default": self.parallelism,
            "execution.checkpointing.interval": "3s",
            "execution.checkpointing.externalized-checkpoint-retention": "RETAIN_ON_CANCELLATION",
        }
        return {
            key: value
            for key, value in (example_settings | sandbox_settings | self.settings).items()
            if value is not None
        }

    def reconnect(self) -> None:
        """Waits until a JobManager runs the job, and sets `self.url` to the job's REST URL."""
        self.url = wait_until("a JobManager that runs the job", self.find_job_url, 180)

    def find_job_url(self) -> str | None:
        for pod in self.namespace.list_resources("pods", "--selector=component=jobmanager"):
            if address := pod["status"].get("podIP"):
                try:
                    for job in _fetch_json(f"http://{address}:8081/jobs")["jobs"]:
                        if job["status"] not in ("INITIALIZING", "CREATED"):
                            return f"http://{address}:8081/jobs/{job['id']}"
                except OSError:
                    return None
        return None

    def wait_for_restored_checkpoint(self) -> Json:
        """Waits for a full audit, and returns the checkpoint or savepoint that the job was restored from."""
        self.wait_for_audit()
        assert all(reports[0]["offset"] >= self.workload.key_count for reports in self.read_progress()), (
            "the job started with empty state"
        )
        return self.fetch_rest_api("/checkpoints")["latest"]["restored"]

    def stop(self) -> str:
        """Cancels the job, and returns the `_metadata` URI of its latest retained checkpoint."""
        urllib.request.urlopen(urllib.request.Request(self.url, method="PATCH"), timeout=30).close()
        self.namespace.run_kubectl("delete", "job/orders-submission")
        wait_until(
            "the deletion of the job's pods",
            lambda: not self.namespace.list_resources("pods", "--selector=app=orders"),
        )
        metadata_uris = run_command(
            "s5cmd", "ls", "--show-fullpath", f"{self.checkpoint_uri}/chk-*/_metadata"
        ).split()
        return max(metadata_uris, key=lambda path: int(path.split("/")[-2].removeprefix("chk-")))

    @property
    def checkpoint_uri(self) -> str:
        return f"s3://state/orders/{self.url.rpartition('/')[2]}"

    def delete_checkpoints(self) -> None:
        run_command("s5cmd", "rm", f"{self.checkpoint_uri}/*")

    def fetch_rest_api(self, path: str = "") -> Json:
        return _fetch_json(self.url + path)

    def list_task_managers(self, is_busy: bool = True) -> set[str]:
        """Returns the TaskManagers that have an allocated slot, or the others if `is_busy` is false.

        A TaskManager is identified by its pod name, or in standalone mode by its IP address. A replacement's
        slots are allocated before the rebalance, although they run no task.
        """

        def fetch_task_managers() -> Json:
            # The first request after a JobManager's start can fail to reach its resource manager.
            with suppress(HTTPError):
                return _fetch_json(f"{self.url.partition('/jobs/')[0]}/taskmanagers")

        task_managers = wait_until("the list of TaskManagers", fetch_task_managers, 30)["taskmanagers"]
        return {
            task_manager["id"].partition(":")[0]
            for task_manager in task_managers
            if (task_manager["freeSlots"] < task_manager["slotsNumber"]) == is_busy
        }

    def _fetch_running_subtasks(self) -> list[Json]:
        """Returns the stateful operator's subtasks, or an empty list unless all of them are running."""
        # The adaptive scheduler has no vertices while it waits for slots.
        with suppress(HTTPError):
            for vertex in self.fetch_rest_api()["vertices"][-1:]:
                subtasks = self.fetch_rest_api(f"/vertices/{vertex['id']}")["subtasks"]
                if [subtask["status"] for subtask in subtasks] == ["RUNNING"] * self.parallelism:
                    return sorted(subtasks, key=lambda subtask: subtask["subtask"])
        return []

    def _index_workers_by_id(self) -> dict[str, Worker]:
        """Maps the name and the IP address of each running worker to that worker."""
        return {
            key: worker
            for worker in self.list_workers()
            for key in (worker.name, worker.pod["status"].get("podIP"))
        }

    def list_subtask_workers(self) -> list[Worker]:
        """Waits until every subtask runs, and returns the worker of each, in the order of the subtasks."""

        def find_workers() -> list[Worker] | None:
            ids = [_get_task_manager_id(subtask) for subtask in self._fetch_running_subtasks()]
            workers_by_id = self._index_workers_by_id()
            return [workers_by_id[key] for key in ids] if workers_by_id.keys() >= set(ids) else None

        return wait_until("every subtask to run", find_workers)

    def list_busy_workers(self) -> list[Worker]:
        busy_uids = {worker.uid for worker in self.list_subtask_workers()}
        return [worker for worker in self.list_workers() if worker.uid in busy_uids]

    def count_restarts(self) -> int:
        """Returns the number of restarts, including rebalances, since the JobManager started."""
        subtasks = wait_until("every subtask to run", self._fetch_running_subtasks)
        return int(max(subtask["attempt"] for subtask in subtasks))

    def _read_reports(self, worker: Worker) -> list[Json]:
        lines = (text for _, text in self.read_log(worker) if text.startswith("progress {"))
        return [json.loads(text.partition(" ")[2]) for text in lines]

    def read_progress(self) -> list[list[Json]]:
        """Returns the latest attempt's progress reports, as one list for each subtask that has reported."""

        def get_attempt_key(report: Json) -> tuple[int, int]:
            # A new JobManager numbers the attempts from 0 again. Only SelfChecking reports `opened_ms`.
            return report.get("opened_ms", 0), report["attempt"]

        reports = [report for worker in self.list_workers() for report in self._read_reports(worker)]
        _, attempt_number = max(map(get_attempt_key, reports), default=(0, 0))
        progress = []
        for index in range(self.parallelism):
            own_reports = [report for report in reports if report["subtask"] == index]
            latest_key = max(map(get_attempt_key, own_reports), default=None)
            if latest_key and latest_key[1] == attempt_number:
                progress.append([report for report in own_reports if get_attempt_key(report) == latest_key])
        return progress

    def wait_for_attempt(
        self, start_time: float, excluded_worker: Worker | None = None, timeout_seconds: float = 120
    ) -> Attempt:
        """Returns the first attempt after `start_time` in which every subtask processed a record.

        Ignores the attempts that use `excluded_worker`.
        """

        def find_attempt() -> Attempt | None:
            self._raise_on_failed_audit()
            attempts: dict[int, dict[int, tuple[Worker, Json]]] = {}
            for worker in self.list_workers():
                if excluded_worker and worker.uid == excluded_worker.uid:
                    continue
                for report in self._read_reports(worker):
                    if report["opened_ms"] > start_time * 1000:
                        subtasks = attempts.setdefault(report["attempt"], {})
                        subtasks.setdefault(report["subtask"], (worker, report))
            for _, subtasks in sorted(attempts.items()):
                if len(subtasks) == self.parallelism:
                    entries = [subtasks[index] for index in range(self.parallelism)]
                    return Attempt([worker for worker, _ in entries], [report for _, report in entries])
            return None

        return wait_until("the first record of every subtask", find_attempt, timeout_seconds)

    def _raise_on_failed_audit(self) -> None:
        for failure in self.list_failures():
            if "wrong state" in failure:
                raise InconsistentStateError(failure)

    def wait_for_progress(
        self,
        description: str,
        predicate: Callable[[list[Json]], bool],
        timeout_seconds: float = 120,
        interval_seconds: float = 1,
    ) -> list[list[Json]]:
        """Waits until `predicate` is true for the reports of every subtask, and returns the reports.

        Raises InconsistentStateError as soon as a subtask fails its audit.
        """

        def get_matching_progress() -> list[list[Json]] | None:
            progress = self.read_progress()
            self._raise_on_failed_audit()
            return progress if len(progress) == self.parallelism and all(map(predicate, progress)) else None

        return wait_until(description, get_matching_progress, timeout_seconds, interval_seconds)

    def list_failures(self) -> list[str]:
        """Returns the stack traces in the job's exception history."""
        entries = self.fetch_rest_api("/exceptions?maxExceptions=100")["exceptionHistory"]["entries"]
        return [
            exception["stacktrace"]
            for entry in entries
            for exception in [entry, *entry["concurrentExceptions"]]
        ]

    def wait_until_filled(self, timeout_seconds: float = 180) -> None:
        self.wait_for_progress(
            "the state to be filled",
            lambda reports: reports[-1]["offset"] >= self.workload.key_count,
            timeout_seconds,
            2,
        )

    def wait_for_audit(self) -> None:
        self.wait_for_progress(
            "an audit of every key",
            lambda reports: reports[-1]["offset"] - reports[0]["offset"] > self.workload.audit_cycle_length,
        )

    def wait_for_checkpoints(self, count: int = 1, timeout_seconds: float = 120) -> Json:
        """Waits until `count` more checkpoints have completed, and returns the latest."""
        expected_count = self.fetch_rest_api("/checkpoints")["counts"]["completed"] + count

        def find_latest_checkpoint() -> Json:
            checkpoints = self.fetch_rest_api("/checkpoints")
            return checkpoints["counts"]["completed"] >= expected_count and checkpoints["latest"]["completed"]

        return wait_until(f"{count} checkpoints", find_latest_checkpoint, timeout_seconds, 0.25)

    def get_status(self) -> Json:
        """Returns the job's entry in the profile's status, or an empty dict if there is none."""
        return next(iter(self.namespace.get_profile_status().get("jobs", [])), {})

    def list_standby_nodes(self) -> list[str]:
        return [standby["node"] for standby in self.get_status().get("standbys", [])]

    def wait_for_takeover_status(self, is_available: bool = True) -> Json:
        """Waits until `takeover.available` in the job's status equals `is_available`, and returns `takeover`."""

        def find_takeover() -> Json:
            takeover = self.get_status().get("takeover", {})
            return takeover.get("available") == is_available and takeover

        return wait_until(f"takeover.available to be {is_available}", find_takeover)

    def wait_for_rebalance(self, timeout_seconds: float = 180) -> None:
        """Waits until every subtask runs, and no worker runs more subtasks than it has regular slots."""
        slot_count = self.settings.get("taskmanager.numberOfTaskSlots", 1)

        def is_balanced() -> bool:
            subtask_counts = Counter(map(_get_task_manager_id, self._fetch_running_subtasks()))
            # For 3 s after a loss, the REST API may still return the assignment that includes the lost worker.
            return (
                0 < max(subtask_counts.values(), default=0) <= slot_count
                and subtask_counts.keys() <= self._index_workers_by_id().keys()
            )

        wait_until("the rebalance", is_balanced, timeout_seconds)

    def wait_for_standby(self, timeout_seconds: float = 120) -> str:
        """Waits for a pending rebalance, and then until the replicas have cached a new checkpoint.

        With takeover, returns the names of all standby nodes, joined by `and`. Without it, returns the name of
        a standby node that has no busy worker.
        """
        self.wait_for_rebalance(max(timeout_seconds, 180))
        checkpoint_id = self.wait_for_checkpoints(1, timeout_seconds)["id"]
        busy_nodes = {worker.node for worker in self.list_subtask_workers()}

        def find_warm_nodes() -> str | None:
            status = self.get_status()
            standbys, takeover = status.get("standbys", []), status.get("takeover", {})
            warm_nodes = [
                standby["node"]
                for standby in standbys
                if standby["percentWarm"] == 100 and standby.get("checkpoint", -1) >= checkpoint_id
            ]
            if not takeover.get("available"):
                return next((node for node in warm_nodes if node not in busy_nodes), None)
            is_complete = (
                len(warm_nodes) == len(standbys)
                and sum(standby.get("partitions", 0) for standby in standbys) >= self.parallelism
                and takeover["reserveSlotsInUse"] == 0
            )
            return " and ".join(warm_nodes) if is_complete else None

        return wait_until("a warm replica of each partition", find_warm_nodes, timeout_seconds)

    def wait_for_spare(self, timeout_seconds: float = 120) -> Worker:
        """Waits until a spare worker has registered on a warm standby that has no busy worker."""

        def find_spare() -> Worker | None:
            node, idle_ids = self.wait_for_standby(timeout_seconds), self.list_task_managers(is_busy=False)
            if any(worker.node == node for worker in self.list_subtask_workers()):
                return None
            return next(
                (worker for worker in self.list_workers() if worker.name in idle_ids and worker.node == node),
                None,
            )

        return wait_until("a spare on the standby", find_spare, timeout_seconds)

    def is_running_since(self, start_time: float) -> bool:
        vertices = self.fetch_rest_api()["vertices"]
        return bool(vertices) and all(
            vertex["start-time"] > start_time * 1000 and vertex["tasks"]["RUNNING"] == vertex["parallelism"]
            for vertex in vertices
        )

    def fail_worker(
        self, worker: Worker, inject_failure: Callable[[], object] | None = None, timeout_seconds: float = 180
    ) -> FlinkRecovery:
        """Fails `worker`, and returns after the takeover, without waiting for the rebalance.

        If `inject_failure` returns only after the rebalance, `checkpoint_id` is that of the rebalance.
        """
        previous_uids = [owner.uid for owner in self.list_subtask_workers()]
        assert worker.uid in previous_uids, f"{worker.name} runs no subtask, so its failure restarts nothing"
        previous_restart_count = self.count_restarts()
        failure_time = time.time()
        inject_failure() if inject_failure else self.namespace.evict_pod(worker.name)
        # Polls the REST API first: unlike reading logs, that takes almost no CPU time from the recovery.
        wait_until("the job to run again", lambda: self.is_running_since(failure_time), timeout_seconds)
        attempt = self.wait_for_attempt(failure_time, worker, timeout_seconds)

        def find_restored_checkpoint() -> Json:
            # The REST API caches the checkpoint statistics for 3 s.
            restored = self.fetch_rest_api("/checkpoints")["latest"]["restored"]
            return restored and restored["restore_timestamp"] > failure_time * 1000 and restored

        restored_checkpoint = wait_until("the restored checkpoint", find_restored_checkpoint)
        current_uids = {owner.uid for owner in attempt.workers}
        lost_subtasks = [index for index, uid in enumerate(previous_uids) if uid not in current_uids]
        # New workers come first. Without local recovery, Flink may give them other subtasks than the lost ones.
        new_workers = [owner for owner in attempt.workers if owner.uid not in previous_uids]
        new_owners = [attempt.workers[index] for index in lost_subtasks]
        replacements = list({owner.uid: owner for owner in new_workers + new_owners}.values())
        return FlinkRecovery(
            lost_worker=worker,
            replacement=replacements[0],
            failure_time=failure_time,
            resume_time=attempt.resume_time,
            checkpoint_id=restored_checkpoint["id"],
            offset=min(report["offset"] for report in attempt.first_reports),
            attempt=attempt,
            restart_count=attempt.number - previous_restart_count,
            lost_subtasks=lost_subtasks,
            replacements=replacements,
        )

    def drain_node(self, node: str) -> None:
        """Cordons `node` and evicts the job's workers on it concurrently. The caller must uncordon it."""
        run_kubectl(
            "drain", node, "--force", "--delete-emptydir-data", f"--pod-selector={self.WORKER_SELECTOR}"
        )


def _get_task_manager_id(subtask: Json) -> str:
    """Returns the pod name of the subtask's TaskManager, or in standalone mode its IP address."""
    return str(subtask["taskmanager-id"]).partition(":")[0]


def _fetch_json(url: str) -> Json:
    with urllib.request.urlopen(url, timeout=30) as response:
        return json.load(response)
