"""Measures de-duplication throughput with each preset and with the engines' defaults, at equal pod memory."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

from harness.cluster import Json, install_statestore
from harness.flink import FlinkJob
from harness.job import Workload
from harness.namespace import Namespace
from harness.spark import SparkJob

from . import recovery_spark as spark
from .results import Target, format_median_and_range, print_table
from .scenario import RUN_COUNT, TIMEOUT_SECONDS

STOCK, DEFAULT_PRESET = "Stock", "Balanced"
PRESETS = (DEFAULT_PRESET, "PointLookup", "HeavyWrites", "LowMemory")
WINDOW_SECONDS = 15
# Spark compacts after every fourth batch.
WINDOW_BATCHES = 4
# 4 GiB of state. These jobs read the third value as the percentage of duplicates (Flink) or as the rows per
# batch (Spark).
FLINK_WORKLOAD, SPARK_WORKLOAD = Workload(8 << 20, 512, 5), Workload(4 << 20, 1024, 1 << 17)
LOOKUP_WORKLOAD = Workload(8 << 20, 512, 99)
# In this pool every worker uses the machine's own disk. In the spot pool, only stock workers do.
EQUAL_DISK_POOL = "system"


def run_flink_benchmark() -> list[Target]:
    install_statestore()
    rates = report_rates({name: measure_flink_rates(name) for name in (STOCK, *PRESETS)})
    report_rates(
        {
            f"{name}, look-ups": measure_flink_rates(name, LOOKUP_WORKLOAD)
            for name in (STOCK, DEFAULT_PRESET, "PointLookup")
        }
    )
    return [
        Target("De-duplication on Flink, against its defaults", rates[DEFAULT_PRESET] / rates[STOCK], 3, "x")
    ]


def run_spark_benchmark() -> list[Target]:
    install_statestore()
    rates = report_rates({name: measure_spark_rates(name) for name in (STOCK, DEFAULT_PRESET)})
    return [
        Target("De-duplication on Spark, against its defaults", rates[DEFAULT_PRESET] / rates[STOCK], 1, "x")
    ]


def report_rates(rates: dict[str, list[float]]) -> dict[str, float]:
    print_table(
        [
            {"Run": name, "Records a second": format_median_and_range(values, 0)}
            for name, values in rates.items()
        ]
    )
    return {name: median(values) for name, values in rates.items()}


@contextmanager
def create_namespace(example: str, preset: str, **spec: Json) -> Iterator[Namespace]:
    namespace = Namespace(f"{preset.lower()}-{uuid.uuid4().hex[:8]}")
    if preset != STOCK:
        rocksdb = {} if preset == DEFAULT_PRESET else {"preset": preset}
        namespace.apply_profile(example, **({"rocksdb": rocksdb, "recovery": {"standbyNodes": 0}} | spec))
    try:
        yield namespace
    finally:
        namespace.delete()


def measure_flink_rates(preset: str, workload: Workload = FLINK_WORKLOAD) -> list[float]:
    # The profile adds 256Mi.
    settings: Json = {"taskmanager.memory.process.size": "1024m", "execution.checkpointing.interval": None}
    if preset == STOCK:
        settings |= {"taskmanager.memory.process.size": "1280m", "kubernetes.jobmanager.labels": None}
    with create_namespace("profile", preset) as namespace:
        job = FlinkJob(
            namespace, workload=workload, settings=settings, parallelism=1, main_class="Deduplicate"
        )
        job.submit()
        job.wait_until_filled(TIMEOUT_SECONDS)
        # The first window fills the caches.
        time.sleep((1 + RUN_COUNT) * WINDOW_SECONDS)
        (reports,) = job.wait_for_progress("a progress report", bool)
        window_ends = reports[::-WINDOW_SECONDS][: RUN_COUNT + 1]
        pairs = pairwise(window_ends)
        return [
            1000 * (end["offset"] - start["offset"]) / (end["at_ms"] - start["at_ms"]) for end, start in pairs
        ]


def measure_spark_rates(preset: str) -> list[float]:
    settings: Json = {"spark.executor.instances": 1, "spark.executor.memory": "600m"}
    settings |= {"spark.sql.shuffle.partitions": 2, "spark.sql.streaming.minBatchesToRetain": 2}
    settings |= {"spark.kubernetes.executor.node.selector.pool": EQUAL_DISK_POOL}
    if preset == STOCK:
        settings |= spark.STOCK_SETTINGS | {"spark.executor.memoryOverhead": f"{384 + 256 + 256}m"}
    with create_namespace("spark-profile", preset, memory={"rocksdb": "256Mi"}) as namespace:
        job = SparkJob(namespace, workload=SPARK_WORKLOAD, settings=settings, main_class="DeduplicateQuery")
        job.submit()
        job.wait_until_filled(TIMEOUT_SECONDS)
        batches = [
            job.wait_for_batch("a batch", bool, TIMEOUT_SECONDS) for _ in range(RUN_COUNT * WINDOW_BATCHES)
        ]
        job.stop()
        job.delete_checkpoints()
        windows = (
            batches[index : index + WINDOW_BATCHES] for index in range(0, len(batches), WINDOW_BATCHES)
        )
        return [
            sum(batch.spark["numInputRows"] for batch in window)
            / sum(batch.duration_seconds for batch in window)
            for window in windows
        ]
