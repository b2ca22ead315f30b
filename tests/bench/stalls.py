"""Measures write stalls and checkpoint durations of a Flink job with tenfold bursts, on a throttled disk."""

import math
import time
from itertools import pairwise
from statistics import median

from harness.cluster import Json, install_statestore, wait_until
from harness.flink import FlinkJob
from harness.job import Workload

from .results import Target, format_median_and_range, print_table
from .scenario import RUN_COUNT, list_worker_processes, throttle_disk_writes
from .tuning import EQUAL_DISK_POOL, STOCK, create_namespace

HEAVY_WRITES = "HeavyWrites"
# Writes 4 MB per second, and 40 MB per second during a burst.
WORKLOAD = Workload(key_count=1 << 30, value_bytes=4096, writes_per_second=1000)
WINDOW_SECONDS = 60
BUDGET_MIB = 1024
STALL_METRIC_SETTING = "state.backend.rocksdb.metrics.stall-micros"


def run_benchmark() -> list[Target]:
    install_statestore()
    runs = {name: measure_preset(name) for name in (STOCK, HEAVY_WRITES)}
    print_table([format_row(name, *values) for name, values in runs.items()])
    stock_stall_seconds, stock_checkpoint_seconds = runs[STOCK]
    stall_seconds, checkpoint_seconds = runs[HEAVY_WRITES]
    return [
        Target("Windows with a stall under Flink's defaults", sum(map(bool, stock_stall_seconds)), 1, ""),
        Target(f"Windows without a stall under {HEAVY_WRITES}", stall_seconds.count(0), RUN_COUNT, ""),
        Target(
            "The defaults' p99 checkpoint time against the preset's",
            compute_p99(stock_checkpoint_seconds) / compute_p99(checkpoint_seconds),
            1,
            "x",
        ),
    ]


def compute_p99(values: list[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


def format_row(name: str, stall_seconds: list[float], checkpoint_seconds: list[float]) -> dict[str, str]:
    checkpoints = {
        "Checkpoints": str(len(checkpoint_seconds)),
        "Median": f"{median(checkpoint_seconds):.1f}",
        "p99": f"{compute_p99(checkpoint_seconds):.1f}",
    }
    return {"Run": name, "Stalled": format_median_and_range(stall_seconds)} | checkpoints


def measure_preset(preset: str) -> tuple[list[float], list[float]]:
    """Returns the stall time of each window and the duration of each checkpoint, in seconds."""
    settings: Json = {
        "kubernetes.taskmanager.node-selector": f"pool:{EQUAL_DISK_POOL}",
        "taskmanager.memory.process.size": f"{1024 + BUDGET_MIB + 256 * (preset == STOCK)}m",
        "taskmanager.memory.managed.size": f"{BUDGET_MIB}m",
        "execution.checkpointing.incremental": True,
        # With this interval, checkpoints fall in every part of the job's 30 s burst cycle.
        "execution.checkpointing.interval": "11s",
        "web.checkpoints.history": 1000,
        "metrics.fetcher.update-interval": "1s",
        STALL_METRIC_SETTING: True,
    }
    if preset == STOCK:
        settings["kubernetes.jobmanager.labels"] = None
    with create_namespace("profile", preset) as namespace:
        job = FlinkJob(namespace, workload=WORKLOAD, settings=settings, parallelism=1, main_class="Bursts")
        job.submit()
        job.wait_for_checkpoints()
        throttle_disk_writes(*list_worker_processes())
        start_time, totals = time.time(), [fetch_stall_seconds(job)]
        for _ in range(RUN_COUNT):
            time.sleep(WINDOW_SECONDS)
            totals.append(fetch_stall_seconds(job))
        job.wait_for_checkpoints()
        history = [
            checkpoint
            for checkpoint in job.fetch_rest_api("/checkpoints")["history"]
            if checkpoint["trigger_timestamp"] > 1000 * start_time
        ]
        job.stop()
        job.delete_checkpoints()
    checkpoint_seconds = [
        checkpoint["end_to_end_duration"] / 1000
        for checkpoint in history
        if checkpoint["status"] == "COMPLETED"
    ]
    return [after - before for before, after in pairwise(totals)], checkpoint_seconds


def fetch_stall_seconds(job: FlinkJob) -> float:
    path = f"/vertices/{job.fetch_rest_api()['vertices'][-1]['id']}/metrics"
    metric_id = wait_until(
        "the stall metric",
        lambda: [metric["id"] for metric in job.fetch_rest_api(path) if "stall" in metric["id"]],
    )[0]
    # A request only triggers Flink's metric fetch. The next request returns the new value.
    time.sleep(1)
    return float(job.fetch_rest_api(f"{path}?get={metric_id}")[0]["value"]) / 1e6
