"""The self-checking Spark query, submitted with the manifests in examples/spark-job.yaml."""

import json
import os
import subprocess
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import IO

import yaml

from .cluster import REPO, Json, run_command, wait_until
from .job import InconsistentStateError, Job, Recovery, Worker, merge_pod_template

# This setting adds a second query, which has two stateful operators.
JOIN_SETTING = "spark.test.join"
# Spark's default log configuration writes several lines for each task.
LOG4J_PROPERTIES = """
rootLogger.level = warn
rootLogger.appenderRef.console.ref = console
appender.console.name = console
appender.console.type = Console
appender.console.layout.type = PatternLayout
appender.console.layout.pattern = %d{ISO8601} %p %c{1} %m%n
logger.cluster.name = org.apache.spark.scheduler.cluster
logger.cluster.level = info
"""


@dataclass
class Batch:
    """One `progress` line of the driver's log. The field names are its JSON keys."""

    # The id of the executor that ran each state partition.
    executors: list[int]
    offset: int
    due_ms: int
    # Spark's own StreamingQueryProgress.
    spark: Json

    @property
    def duration_seconds(self) -> float:
        return float(self.spark["durationMs"]["triggerExecution"] / 1000)

    @property
    def commit_time(self) -> float:
        return datetime.fromisoformat(self.spark["timestamp"]).timestamp() + self.duration_seconds

    @property
    def lag_seconds(self) -> float:
        """The time from when the batch's last record was due until the batch started."""
        return self.commit_time - self.duration_seconds - self.due_ms / 1000

    @property
    def state_metrics(self) -> Json:
        operator = self.spark["stateOperators"][0]
        return operator | operator["customMetrics"]


class QueryTerminatedError(Exception):
    pass


def get_executor_id(worker: Worker) -> int:
    return int(worker.pod["metadata"]["labels"]["spark-exec-id"])


@dataclass
class SparkJob(Job):
    WORKER_SELECTOR = "spark-role=executor"

    version: str = "4.3.0"
    driver_template: Json = None
    uid: int = 185
    # Additional lines for log4j2.properties.
    extra_log_config: str = ""
    checkpoint_uri: str = field(default_factory=lambda: f"s3://state/orders/{uuid.uuid4().hex[:8]}")
    # The batches that the current driver has committed, and its other log lines.
    batches: list[Batch] = field(default_factory=list)
    log_lines: list[str] = field(default_factory=list)
    _log_reader: threading.Thread | None = None
    _driver_name: str = ""
    _executor_count: int = 0

    def submit(self) -> None:
        manifests = list(yaml.safe_load_all((REPO / "examples/spark-job.yaml").read_text()))
        *_, config_map, submission = manifests
        files, image = config_map["data"], f"spark:{self.version}"
        settings = self.build_settings(parse_properties(files["spark.properties"]))
        files["spark.properties"] = "".join(f"{key} {value}\n" for key, value in settings.items())
        files["log4j2.properties"] = LOG4J_PROPERTIES + self.extra_log_config
        driver, executor = (yaml.safe_load(files[name]) for name in ("driver.yaml", "executor.yaml"))
        executor["spec"]["securityContext"]["runAsUser"] = self.uid
        files["executor.yaml"] = yaml.safe_dump(self._build_worker_pod(executor))
        if self.driver_template:
            files["driver.yaml"] = yaml.safe_dump(merge_pod_template(driver, self.driver_template))

        container = submission["spec"]["template"]["spec"]["containers"][0]
        container["image"] = image
        container["args"][1:] = self.arguments
        if self.main_class:
            container["command"][-1] = f"--class={self.main_class}"
        container["env"].append({"name": "SPARK_CONF_DIR", "value": "/submission"})
        self.namespace.apply_manifests(*manifests)
        self._follow_driver()

    @property
    def arguments(self) -> list[str]:
        return [self.checkpoint_uri.replace("s3:", "s3a:"), *map(str, self.workload)]

    def build_settings(self, example_settings: Json) -> Json:
        """Returns `example_settings`, overridden by the sandbox's settings and then by `self.settings`."""
        sandbox_settings = {
            "spark.kubernetes.container.image": f"spark:{self.version}",
            "spark.hadoop.fs.s3a.endpoint": os.environ["AWS_ENDPOINT_URL"],
            "spark.hadoop.fs.s3a.endpoint.region": os.environ["AWS_REGION"],
            "spark.hadoop.fs.s3a.path.style.access": True,
            "spark.hadoop.fs.s3a.access.key": os.environ["AWS_ACCESS_KEY_ID"],
            "spark.hadoop.fs.s3a.secret.key": os.environ["AWS_SECRET_ACCESS_KEY"],
            "spark.hadoop.fs.s3a.aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
            "spark.kubernetes.driver.node.selector.pool": "system",
            "spark.kubernetes.executor.node.selector.pool": "spot",
            # All nodes share this machine's cores, so pods have a small CPU request and no limit.
            **{f"spark.kubernetes.{role}.request.cores": "100m" for role in ("driver", "executor")},
            "spark.ui.enabled": False,
        }
        settings = {
            key: value
            for key, value in (example_settings | sandbox_settings | self.settings).items()
            if value is not None
        }
        self._executor_count = int(str(settings["spark.executor.instances"]))
        return settings

    def reconnect(self) -> None:
        """Starts streaming the driver's log, unless the reader thread is still running."""
        if not (self._log_reader and self._log_reader.is_alive()):
            self._follow_driver()

    def _follow_driver(self) -> None:
        def find_started_driver() -> Json:
            drivers = self.namespace.list_resources("pods", "--selector=spark-role=driver")
            return next((driver for driver in drivers if driver["status"]["phase"] != "Pending"), None)

        def read_lines(lines: IO[str]) -> None:
            for line in lines:
                if line.startswith("progress {"):
                    self.batches.append(Batch(**json.loads(line.partition(" ")[2])))
                else:
                    self.log_lines.append(line)

        self._driver_name = wait_until("the driver to start", find_started_driver, 180)["metadata"]["name"]
        self.batches, self.log_lines = [], []
        # Streams the log, because polling it would take CPU time from a recovery.
        command = ["kubectl", "--namespace", self.namespace.name, "logs", "--follow", self._driver_name]
        log_process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self._log_reader = threading.Thread(target=read_lines, args=[log_process.stdout], daemon=True)
        self._log_reader.start()

    def stop(self) -> None:
        self.namespace.run_kubectl("delete", "job/orders-submission", f"pod/{self._driver_name}")
        wait_until(
            "the deletion of the executors",
            lambda: not self.namespace.list_resources("pods", f"--selector={self.WORKER_SELECTOR}"),
        )

    def delete_checkpoints(self) -> None:
        run_command("s5cmd", "rm", f"{self.checkpoint_uri}/*")

    def wait_until[T](
        self,
        description: str,
        predicate: Callable[[], T | None],
        timeout_seconds: float = 120,
        interval_seconds: float = 0.2,
    ) -> T:
        """Like `cluster.wait_until`, but raises as soon as the query fails its audit or terminates."""

        def check_and_poll() -> T | None:
            if audit_errors := [line for line in self.log_lines if "wrong state" in line]:
                raise InconsistentStateError(audit_errors[0])
            if not (self._log_reader and self._log_reader.is_alive()):
                raise QueryTerminatedError(
                    "".join(line for line in self.log_lines if not line.startswith("\t"))[-6000:]
                )
            return predicate()

        return wait_until(description, check_and_poll, timeout_seconds, interval_seconds)

    def wait_for_batch(
        self, description: str, predicate: Callable[[Batch], bool], timeout_seconds: float = 120
    ) -> Batch:
        """Waits for the first new batch for which `predicate` is true, and returns it."""
        start_index = len(self.batches)
        return self.wait_until(
            description, lambda: next(filter(predicate, self.batches[start_index:]), None), timeout_seconds
        )

    def wait_until_filled(self, timeout_seconds: float = 180) -> None:
        self.wait_for_batch(
            "the state to be filled", lambda batch: batch.offset > self.workload.key_count, timeout_seconds
        )

    def wait_for_audit(self) -> None:
        start_offset = self.batches[-1].offset
        self.wait_for_batch(
            "an audit of every key",
            lambda batch: batch.offset - start_offset > self.workload.audit_cycle_length,
        )

    def wait_until_balanced(self, timeout_seconds: float = 120) -> None:
        def is_balanced(batch: Batch) -> bool:
            partition_counts = Counter(batch.executors).values()
            return (
                len(partition_counts) == self._executor_count
                and max(partition_counts) - min(partition_counts) <= 1
            )

        self.wait_for_batch(
            "an even distribution of partitions over the executors", is_balanced, timeout_seconds
        )

    def wait_for_standby(self, timeout_seconds: float = 120) -> str:
        self.wait_until_balanced(timeout_seconds)
        batch, operator_count = self.batches[-1], 3 if JOIN_SETTING in self.settings else 1

        def find_warm_nodes() -> str | None:
            (job,) = self.namespace.get_profile_status()["jobs"]
            standbys = job.get("standbys", [])
            is_warm = all(
                standby["percentWarm"] == 100 and standby["checkpoint"] >= batch.spark["batchId"]
                for standby in standbys
            )
            # A partition has no files to cache before its first snapshot.
            is_warm = is_warm and all(standby["size"].endswith(("Mi", "Gi")) for standby in standbys)
            is_complete = sum(standby["partitions"] for standby in standbys) == operator_count * len(
                batch.executors
            )
            return " and ".join(standby["node"] for standby in standbys) if is_warm and is_complete else None

        return self.wait_until("a warm standby for each partition", find_warm_nodes, timeout_seconds, 1)

    def fail_worker(
        self, worker: Worker, inject_failure: Callable[[], object] | None = None, timeout_seconds: float = 180
    ) -> Recovery:
        lost_id, previous_batch = get_executor_id(worker), self.batches[-1]
        failure_time = time.time()
        inject_failure() if inject_failure else self.namespace.evict_pod(worker.name)
        # A decommissioned executor may still finish the batch that is in progress.
        batch = self.wait_for_batch(
            "a batch without the failed executor",
            lambda batch: lost_id not in batch.executors and batch.commit_time > failure_time,
            timeout_seconds,
        )
        new_owner_ids = [
            owner_id
            for owner_id, previous_owner_id in zip(batch.executors, previous_batch.executors, strict=True)
            if previous_owner_id == lost_id
        ]
        replacement = next(
            candidate
            for candidate in self.list_workers()
            if get_executor_id(candidate) == (new_owner_ids or batch.executors)[0]
        )
        return Recovery(
            worker,
            replacement,
            failure_time,
            batch.commit_time,
            previous_batch.spark["batchId"],
            batch.offset,
        )


def parse_properties(text: str) -> dict[str, Json]:
    return dict(line.split(maxsplit=1) for line in text.splitlines() if not line.startswith("#"))
