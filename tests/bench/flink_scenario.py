"""The stock Flink baselines, and the measurement of a recovery onto a spare worker or a new pod."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

from harness.cluster import Json, wait_until
from harness.flink import PARALLELISM, FlinkJob
from harness.job import Recovery, Workload
from harness.namespace import Namespace

from .scenario import (
    BACKLOG_TIMEOUT_SECONDS,
    TIMEOUT_SECONDS,
    UNSHAPED,
    WORKLOAD,
    Run,
    Runs,
    Variant,
    inject_worker_failure,
    limit_bandwidth,
    measure_cache_usage,
    repeat_runs,
)

CHECKPOINT_INTERVAL_SECONDS = 10

SCENARIO_SETTINGS: Json = {
    "execution.checkpointing.interval": f"{CHECKPOINT_INTERVAL_SECONDS}s",
    # With one key group each, workers rewrite their keys in RocksDB's order. Scattered over 64 groups,
    # the same writes need more compaction than two cores can do, and checkpoints take 20 to 50 s.
    "pipeline.max-parallelism": PARALLELISM,
}
STOCK_SETTINGS: Json = {"kubernetes.jobmanager.labels": None}
# The settings that a profile applies, with Flink's own fast failure detection instead of the hook's.
TUNED_SETTINGS = STOCK_SETTINGS | {
    "execution.checkpointing.incremental": True,
    "execution.state-recovery.from-local": True,
    "heartbeat.interval": "2s",
    "heartbeat.timeout": "10s",
    "heartbeat.rpc-failure-threshold": -1,
    "restart-strategy.type": "exponential-delay",
    "restart-strategy.exponential-delay.initial-backoff": "100ms",
    "restart-strategy.exponential-delay.reset-backoff-threshold": "5min",
}
S5CMD_SETTINGS = {
    "s3.s5cmd.path": "/usr/local/bin/s5cmd",
    "s3.s5cmd.batch.max-size": "8gb",
    "s3.s5cmd.batch.max-files": 1000,
}
SPARE_SETTINGS = {"slotmanager.redundant-taskmanager-num": 1}
FORST_SETTINGS = {
    "state.backend.type": "forst",
    # The job uses the synchronous state API, for which ForSt would otherwise keep its state on the worker.
    "state.backend.forst.sync.enforce-local": False,
    # Each open file holds a connection, and the job hangs once they run out.
    "s3.connection.maximum": 4000,
}

DEFAULTS = Variant("Defaults", STOCK_SETTINGS)

# Each of these phases ends at the first line of the replacement's log that contains its marker.
PHASE_END_MARKERS = {
    "Pod start": "Starting kubernetes-taskmanager",
    "JVM start": "switched from DEPLOYING to INITIALIZING",
    "Files": "Finished downloading remote state",
}


def start_job(namespace: Namespace, settings: Json, workload: Workload) -> FlinkJob:
    limit_bandwidth(UNSHAPED)
    job = FlinkJob(namespace, workload=workload, settings=SCENARIO_SETTINGS | settings)
    job.submit()
    job.wait_until_filled(TIMEOUT_SECONDS)
    return job


@contextmanager
def create_initial_checkpoint(
    namespace: Namespace, settings: Json = TUNED_SETTINGS, workload: Workload = WORKLOAD
) -> Iterator[str]:
    seed_job = start_job(namespace, settings, workload)
    seed_job.wait_for_checkpoints(2, TIMEOUT_SECONDS)
    yield seed_job.stop()
    seed_job.delete_checkpoints()


@contextmanager
def run_restored_job(namespace: Namespace, variant: Variant, checkpoint_uri: str) -> Iterator[FlinkJob]:
    if variant.recovery is not None:
        namespace.apply_profile(recovery=variant.recovery)
    # LEGACY reuses the checkpoint's files and never deletes them, so all variants start from the same state.
    restore_settings = {
        "execution.state-recovery.path": checkpoint_uri,
        "execution.state-recovery.claim-mode": "LEGACY",
    }
    job = start_job(namespace, variant.settings | restore_settings, variant.workload)
    yield job
    job.stop()
    job.delete_checkpoints()
    namespace.run_kubectl("delete", "statestoreprofiles", "--all")


def measure_variants(namespace: Namespace, checkpoint_uri: str, *variants: Variant) -> Runs:
    runs: Runs = {}
    for variant in variants:
        with run_restored_job(namespace, variant, checkpoint_uri) as job:
            runs |= repeat_runs(variant, partial(measure_recovery, job, variant))
    return runs


def measure_recovery(job: FlinkJob, variant: Variant, link: str, failure_kind: str) -> Run:
    if variant.is_warm:
        limit_bandwidth(UNSHAPED)
        job.wait_for_standby(TIMEOUT_SECONDS)
    limit_bandwidth(link)
    wait_until(
        "every worker to register",
        lambda: len(job.list_task_managers(False)) + PARALLELISM == len(job.list_workers()),
    )
    job.wait_for_checkpoints(2, TIMEOUT_SECONDS)
    time.sleep(random.uniform(0, CHECKPOINT_INTERVAL_SECONDS))
    with inject_worker_failure(job, job.list_busy_workers()[0], failure_kind) as recovery:
        if recovery.offset < job.workload.key_count:
            raise RuntimeError("the job restarted with empty state")
        measurements = {"Pause": recovery.pause_seconds} | measure_phases(job, recovery)
        measurements["Backlog cleared"] = wait_until_caught_up(job) - recovery.failure_time
        return measurements | ({} if variant.recovery is None else measure_cache_usage(job, recovery))


def wait_until_caught_up(job: FlinkJob) -> float:
    """Returns the time at which every subtask's lag had fallen below 1 s, or infinity after a timeout."""

    def find_catch_up_time(reports: list[Json]) -> float:
        return float(next((report["at_ms"] / 1000 for report in reports if report["lag_ms"] < 1000), 0))

    try:
        return max(
            map(
                find_catch_up_time,
                job.wait_for_progress(
                    "the backlog to be cleared",
                    lambda reports: find_catch_up_time(reports) > 0,
                    BACKLOG_TIMEOUT_SECONDS,
                    5,
                ),
            )
        )
    except TimeoutError:
        return math.inf


def measure_phases(job: FlinkJob, recovery: Recovery) -> Run:
    log = [entry for entry in job.read_log(recovery.replacement) if entry[0] > recovery.failure_time]
    end_times = {
        "": recovery.failure_time,
        "Detection": job.fetch_rest_api()["timestamps"]["RESTARTING"] / 1000,
    }
    for phase, marker in PHASE_END_MARKERS.items():
        end_times[phase] = next(
            (timestamp for timestamp, text in log if marker in text), max(end_times.values())
        )
    end_times["Open"] = recovery.resume_time
    return {phase: end - start for (_, start), (phase, end) in pairwise(end_times.items())}
