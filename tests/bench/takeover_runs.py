"""Starts the Flink jobs of the `takeover` benchmark, and measures their recoveries.

The loss is an eviction without a cordon, so the replacement pod starts at once, on any node with room.
"""

import os
import random
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

from harness.cluster import Json, run_kubectl, run_unchecked, wait_until
from harness.flink import Attempt, FlinkJob, FlinkRecovery
from harness.job import Worker, Workload
from harness.namespace import Namespace

from .flink_scenario import CHECKPOINT_INTERVAL_SECONDS
from .scenario import UNSHAPED, Run, limit_bandwidth, measure_cache_usage

GIB = 1 << 30
TIMEOUT_SECONDS = 400
NODE_COUNT = 3
VALUE_BYTES = 16 * 1024
# These three match SelfChecking.java with a parallelism of 3.
KEY_GROUP_COUNT = 128
FIRST_SUBTASK_KEY_GROUP_COUNT = 43
SMALL_VALUE_DIVISOR = 16
# The store, the owner, the replica and the rebalance's target each hold the state, and compaction adds a copy.
STATE_COPY_COUNT = 5
# A task logs this when Flink cancels it, and when it fails.
TASK_STOP_MARKER = "switched from RUNNING to"
TASK_DEPLOYED_MARKER = "switched from DEPLOYING to INITIALIZING"


@dataclass(frozen=True)
class Scenario:
    # If true, subtask 0 has values of full size, and the others have a sixteenth of that.
    is_skewed: bool
    writes_per_second: int
    link: str


@dataclass(frozen=True)
class Variant:
    description: str
    settings: Json
    has_profile: bool
    lost_gib: float = 4
    has_spare: bool = False
    # If true, the job has four TaskManagers of two slots, and the node that runs two of them is drained.
    is_node_drained: bool = False


class InvalidBaselineError(Exception):
    """A stock run restarted more than once, or did not use its spare worker."""


def build_job(
    namespace: Namespace, scenario: Scenario, variant: Variant, snapshot_uri: str | None
) -> FlinkJob:
    settings = {"execution.checkpointing.interval": f"{CHECKPOINT_INTERVAL_SECONDS}s"} | variant.settings
    if snapshot_uri:
        settings["execution.state-recovery.path"] = snapshot_uri
    if variant.is_node_drained:
        settings["taskmanager.numberOfTaskSlots"] = 2
        parallelism, lost_group_count, large_group_count = 8, KEY_GROUP_COUNT // 2, KEY_GROUP_COUNT
    else:
        parallelism, lost_group_count = NODE_COUNT, FIRST_SUBTASK_KEY_GROUP_COUNT
        large_group_count = lost_group_count if scenario.is_skewed else KEY_GROUP_COUNT
    key_count = int(variant.lost_gib * GIB / VALUE_BYTES * KEY_GROUP_COUNT / lost_group_count)
    return FlinkJob(
        namespace,
        workload=Workload(key_count, VALUE_BYTES, scenario.writes_per_second, audits_per_write=1),
        settings=settings,
        parallelism=parallelism,
        extra_arguments=(large_group_count,),
    )


def wait_for_free_disk(job: FlinkJob) -> None:
    """Waits until the disk, which all nodes and the store share, has room for every copy of the job's state."""
    (large_group_count,) = job.extra_arguments
    group_count = large_group_count + (KEY_GROUP_COUNT - large_group_count) / SMALL_VALUE_DIVISOR
    required_bytes = STATE_COPY_COUNT * job.workload.key_count * VALUE_BYTES * group_count / KEY_GROUP_COUNT
    wait_until(
        f"{required_bytes / GIB:.0f} GiB of free disk space",
        lambda: shutil.disk_usage(os.environ["STATESTORE_SANDBOX"]).free >= required_bytes,
        90,
    )


@contextmanager
def run_job(scenario: Scenario, variant: Variant, snapshot_uri: str | None = None) -> Iterator[FlinkJob]:
    """Yields a job that has completed two checkpoints of its full state, and deletes its pods on exit.

    The job restores `snapshot_uri` in Flink's default claim mode, or else fills its state. The caller deletes
    its checkpoints.
    """
    limit_bandwidth(UNSHAPED)
    namespace = Namespace(f"takeover-{uuid.uuid4().hex[:6]}")
    job = build_job(namespace, scenario, variant, snapshot_uri)
    try:
        wait_for_free_disk(job)
        if variant.has_profile:
            namespace.apply_profile()
        job.submit()
        job.wait_until_filled(TIMEOUT_SECONDS)
        job.wait_for_checkpoints(2, TIMEOUT_SECONDS)
        yield job
    except BaseException:
        print(namespace.run_kubectl("get", "pods,staterestores,statestoreprofiles", "--output=wide"))
        namespace.delete()
        delete_checkpoints(job)
        raise
    namespace.delete()


def delete_checkpoints(job: FlinkJob) -> None:
    # Without a URL, `checkpoint_uri` would be the directory of all jobs. s5cmd fails if no object matches.
    if job.url:
        run_unchecked("s5cmd", "rm", f"{job.checkpoint_uri}/*")


def measure_run(job: FlinkJob, scenario: Scenario, variant: Variant) -> Run:
    """Fails a worker at a random moment between checkpoints, and measures the recovery and the rebalance."""
    # Only the recovery and the rebalance are measured, so the replicas may refill at any rate.
    limit_bandwidth(UNSHAPED)
    if variant.has_profile:
        job.wait_for_takeover_status()
        job.wait_for_standby(TIMEOUT_SECONDS)
    else:
        # Local recovery needs a checkpoint of the current attempt.
        job.wait_for_checkpoints(1, TIMEOUT_SECONDS)
    spare_names = set()
    if variant.has_spare:
        spare_names = wait_until("the spare worker", lambda: job.list_task_managers(is_busy=False))
    job.wait_for_progress("a lag below 1 s", lambda reports: reports[-1]["lag_ms"] < 1000)
    limit_bandwidth(scenario.link)

    worker, subtask_bytes = select_worker(job, variant), fetch_subtask_bytes(job)
    time.sleep(random.uniform(0, CHECKPOINT_INTERVAL_SECONDS))
    recovery = fail_worker(job, variant, worker)
    if recovery.offset < job.workload.key_count:
        raise RuntimeError("the job restarted with empty state")
    run = {
        "GiB lost": sum(subtask_bytes[index] for index in recovery.lost_subtasks) / GIB,
        "Pause": recovery.pause_seconds,
        **measure_phases(job, recovery),
        "Restarts": recovery.restart_count,
    }
    if variant.has_profile:
        return (
            run | measure_cache_usage(job, recovery) | {"Rebalance pause": measure_rebalance(job, recovery)}
        )
    if recovery.restart_count != 1 or (variant.has_spare and recovery.replacement.name not in spare_names):
        raise InvalidBaselineError(
            f"{run}, on {recovery.replacement.name}, with the spare workers {spare_names}"
        )
    return run


def select_worker(job: FlinkJob, variant: Variant) -> Worker:
    if not variant.is_node_drained:
        return job.list_subtask_workers()[0]
    workers = job.list_busy_workers()
    nodes = [worker.node for worker in workers]
    return next(worker for worker in workers if nodes.count(worker.node) == 2)


def fail_worker(job: FlinkJob, variant: Variant, worker: Worker) -> FlinkRecovery:
    if not variant.is_node_drained:
        return job.fail_worker(worker, None, TIMEOUT_SECONDS)
    try:
        return job.fail_worker(worker, lambda: job.drain_node(worker.node), TIMEOUT_SECONDS)
    finally:
        run_kubectl("uncordon", worker.node)


def fetch_subtask_bytes(job: FlinkJob) -> dict[int, int]:
    """Returns the size of each stateful subtask in the latest checkpoint."""
    checkpoint_id = job.fetch_rest_api("/checkpoints")["latest"]["completed"]["id"]
    vertex_id = job.fetch_rest_api()["vertices"][-1]["id"]
    details = job.fetch_rest_api(f"/checkpoints/details/{checkpoint_id}/subtasks/{vertex_id}")
    return {subtask["index"]: subtask["state_size"] for subtask in details["subtasks"]}


def list_log_times(
    job: FlinkJob, workers: list[Worker], marker: str, start: float, end: float
) -> list[float]:
    """Returns the times between `start` and `end` at which one of `workers` logged `marker`."""
    return [
        timestamp
        for worker in {worker.uid: worker for worker in workers}.values()
        for timestamp, text in job.read_log(worker)
        if marker in text and start < timestamp < end
    ]


def get_open_time(attempt: Attempt) -> float:
    """Returns the time at which every subtask had restored its state."""
    return float(max(report["opened_ms"] for report in attempt.first_reports) / 1000)


def measure_phases(job: FlinkJob, recovery: FlinkRecovery) -> Run:
    """Returns the durations that add up to the pause. Each column names the event that ends its phase."""
    start, end, workers = recovery.failure_time, recovery.resume_time, recovery.attempt.workers
    end_times = {
        "": start,
        "To restart": min(list_log_times(job, workers, TASK_STOP_MARKER, start, end)),
        "To deployed": max(list_log_times(job, workers, TASK_DEPLOYED_MARKER, start, end)),
        "To restored": get_open_time(recovery.attempt),
        "To first record": end,
    }
    return {phase: later - earlier for (_, earlier), (phase, later) in pairwise(end_times.items())}


def measure_rebalance(job: FlinkJob, recovery: FlinkRecovery) -> float:
    """Returns the seconds from the first task's stop until every subtask has processed a record again."""
    slot_count = job.settings.get("taskmanager.numberOfTaskSlots", 1)
    if len({worker.uid for worker in recovery.attempt.workers}) * slot_count >= job.parallelism:
        raise RuntimeError(
            f"the job waited for the new pod {recovery.replacement.name} instead of taking over"
        )
    job.wait_for_rebalance(TIMEOUT_SECONDS)
    # The last attempt counts, so that a rebalance in several restarts has one long pause.
    attempt, final_number = recovery.attempt, job.count_restarts()
    while attempt.number < final_number:
        attempt = job.wait_for_attempt(attempt.resume_time)
    stop_times = list_log_times(
        job, recovery.attempt.workers, TASK_STOP_MARKER, recovery.resume_time, attempt.resume_time
    )
    return attempt.resume_time - min(stop_times)
