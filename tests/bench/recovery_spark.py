"""Measures how long a Spark query with 4 GiB of state per executor pauses after an eviction."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

from harness.cluster import Json, install_statestore, run_command
from harness.job import Workload
from harness.namespace import Namespace
from harness.spark import SparkJob, get_executor_id

from .results import Target
from .scenario import (
    BACKLOG_TIMEOUT_SECONDS,
    CAPPED,
    SHAPED,
    TIMEOUT_SECONDS,
    UNSHAPED,
    WORKLOAD,
    Run,
    Runs,
    Variant,
    get_median_pause,
    inject_worker_failure,
    limit_bandwidth,
    measure_cache_usage,
    print_runs,
    repeat_runs,
)

STATE_STORE_PREFIX = "spark.sql.streaming.stateStore."
# The settings that a profile applies to Spark 4.1, and that version's handling of stale files.
CHANGELOG_SETTINGS: Json = {
    f"{STATE_STORE_PREFIX}rocksdb.changelogCheckpointing.enabled": True,
    f"{STATE_STORE_PREFIX}maintenanceInterval": "10s",
    f"{STATE_STORE_PREFIX}rocksdb.checkStaleReusedFilesInSnapshot": False,
}
SCENARIO_SETTINGS: Json = {
    "spark.sql.shuffle.partitions": 16,
    "spark.executor.memory": "1536m",
    # Old state versions would fill the disk.
    "spark.sql.streaming.minBatchesToRetain": 10,
}
STOCK_SETTINGS: Json = {
    "spark.kubernetes.driver.label.statestore.dev/profile": None,
    "spark.executor.memoryOverhead": "1g",
    f"{STATE_STORE_PREFIX}providerClass": "org.apache.spark.sql.execution.streaming.state.RocksDBStateStoreProvider",
}
# The settings that a profile applies, with Spark's own fast failure detection instead of the hook's.
TUNED_SETTINGS = STOCK_SETTINGS | {
    "spark.decommission.enabled": True,
    "spark.test.executor.decommission.initial.sleep.millis": 10000,
    "spark.storage.blockManagerHeartbeatTimeoutMs": "10s",
    "spark.network.timeoutInterval": "1s",
    "spark.executor.heartbeatInterval": "2s",
    "spark.shuffle.io.connectionTimeout": "10s",
    "spark.shuffle.io.connectionCreationTimeout": "2s",
    "spark.shuffle.io.retryWait": "1s",
    "spark.shuffle.io.maxRetries": 15,
    f"{STATE_STORE_PREFIX}rocksdb.boundedMemoryUsage": True,
    f"{STATE_STORE_PREFIX}rocksdb.maxMemoryUsageMB": 512,
}

STATESTORE = Variant("statestore", {}, (SHAPED, UNSHAPED), recovery={})
NO_STANDBY = Variant("statestore, no standby", {}, (CAPPED,), recovery={"standbyNodes": 0})
BASELINE = Variant("Tuned", TUNED_SETTINGS, (SHAPED, UNSHAPED, CAPPED))
WITH_CHANGELOGS = Variant("statestore, with changelogs", CHANGELOG_SETTINGS, recovery={})
# Without decommissioning, an eviction ends the query.
DEFAULTS = Variant("Defaults, with decommissioning", STOCK_SETTINGS | {"spark.decommission.enabled": True})


def run_benchmark() -> list[Target]:
    install_statestore("agent.cacheRetentionSeconds=30")
    namespace = Namespace("bench-spark")
    with create_initial_checkpoint(namespace) as checkpoint_uri:
        runs = measure_variants(
            namespace, checkpoint_uri, STATESTORE, NO_STANDBY, BASELINE, WITH_CHANGELOGS, DEFAULTS
        )
    print_runs(runs)
    cold_speedup = get_median_pause(runs, BASELINE, link=CAPPED) / get_median_pause(
        runs, NO_STANDBY, link=CAPPED
    )
    return [
        Target(
            "Spark's pause against tuned stock, at 1 Gbit/s",
            get_median_pause(runs, BASELINE) / get_median_pause(runs, STATESTORE),
            3,
            "x",
        ),
        Target(
            "Spark's pause against tuned stock, without a standby and with capped connections",
            cold_speedup,
            1.5,
            "x",
        ),
    ]


@contextmanager
def create_initial_checkpoint(namespace: Namespace, workload: Workload = WORKLOAD) -> Iterator[str]:
    limit_bandwidth(UNSHAPED)
    seed_job = SparkJob(namespace, workload=workload, settings=SCENARIO_SETTINGS | TUNED_SETTINGS)
    seed_job.submit()
    seed_job.wait_until_filled(TIMEOUT_SECONDS)
    seed_job.stop()
    yield seed_job.checkpoint_uri
    seed_job.delete_checkpoints()


def measure_variants(namespace: Namespace, checkpoint_uri: str, *variants: Variant) -> Runs:
    runs: Runs = {}
    for variant in variants:
        limit_bandwidth(UNSHAPED)
        if variant.recovery is not None:
            namespace.apply_profile("spark-profile", recovery=variant.recovery)
        job = SparkJob(namespace, workload=variant.workload, settings=SCENARIO_SETTINGS | variant.settings)
        run_command("s5cmd", "cp", f"{checkpoint_uri}/*", f"{job.checkpoint_uri}/")
        job.submit()
        job.wait_until_filled(TIMEOUT_SECONDS)
        runs |= repeat_runs(variant, partial(measure_recovery, job, variant))
        job.stop()
        job.delete_checkpoints()
        namespace.run_kubectl("delete", "statestoreprofiles", "--all")
    return runs


def measure_recovery(job: SparkJob, variant: Variant, link: str, failure_kind: str) -> Run:
    limit_bandwidth(UNSHAPED)
    if variant.is_warm:
        job.wait_for_standby(TIMEOUT_SECONDS)
    elif variant.recovery is not None:
        job.wait_until_balanced(TIMEOUT_SECONDS)
        job.wait_until(
            "empty caches",
            lambda: not job.namespace.get_profile_status()["jobs"][0].get("standbys"),
            TIMEOUT_SECONDS,
            1,
        )
    # Stock Spark does not rebalance partitions, so the query is restarted until they are balanced.
    while not is_balanced(job):
        job.stop()
        job.submit()
        job.wait_until_filled(TIMEOUT_SECONDS)
    limit_bandwidth(link)
    # Skips the first five batches, which clear a backlog on JVMs that are not yet warm.
    steady_batches = [job.wait_for_batch("a batch", bool, TIMEOUT_SECONDS) for _ in range(10)][5:]
    median_row_count = median(batch.spark["numInputRows"] for batch in steady_batches)
    time.sleep(random.uniform(0, 10))

    worker = job.list_workers()[0]
    partition_count = job.batches[-1].executors.count(get_executor_id(worker))
    with inject_worker_failure(job, worker, failure_kind) as recovery:
        recovery_metrics = [
            batch.state_metrics
            for batch in job.batches
            if recovery.failure_time < batch.commit_time <= recovery.resume_time
        ]
        try:
            catch_up_time = job.wait_for_batch(
                "the backlog to be cleared",
                lambda batch: batch.spark["numInputRows"] < 2 * median_row_count,
                BACKLOG_TIMEOUT_SECONDS,
            ).commit_time
        except TimeoutError:
            catch_up_time = math.inf
        return {
            "Pause": recovery.pause_seconds,
            "Partitions lost": partition_count,
            "Load": sum(metrics["rocksdbLoadLatencyMs"] for metrics in recovery_metrics) / 1000,
            "Of which replay": sum(metrics["rocksdbReplayChangeLogLatencyMs"] for metrics in recovery_metrics)
            / 1000,
            "Backlog cleared": catch_up_time - recovery.failure_time,
            "Median batch": median(batch.duration_seconds for batch in steady_batches),
            "Commit per store, ms": median(
                batch.state_metrics["commitTimeMs"] / len(batch.executors) for batch in steady_batches
            ),
        } | ({} if variant.recovery is None else measure_cache_usage(job, recovery))


def is_balanced(job: SparkJob) -> bool:
    executors = job.batches[-1].executors
    return all(7 <= executors.count(executor_id) <= 9 for executor_id in executors)
