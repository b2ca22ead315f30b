"""Counts OOM kills of workers, with the settings that published articles recommend and with a profile."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from harness.cluster import Json, install_statestore
from harness.flink import FlinkJob
from harness.job import Job, Workload
from harness.namespace import Namespace
from harness.spark import QueryTerminatedError, SparkJob

from . import recovery_spark as spark
from .results import Target, print_table
from .scenario import list_worker_processes, throttle_disk_writes

# Filling the state writes 2 GiB at full speed.
WORKLOAD = Workload(key_count=128 * 1024, value_bytes=16 * 1024, writes_per_second=256, audits_per_write=4)
FAILURE_COUNT, TIMEOUT_SECONDS, SAMPLE_INTERVAL_SECONDS = 2, 180, 0.5
MIN_INSTANCE_COUNT, MAX_INSTANCE_COUNT = 1, 8
FLINK_PREFIX, SPARK_PREFIX = "state.backend.rocksdb.", f"{spark.STATE_STORE_PREFIX}rocksdb."
ARTICLE_SETTINGS: Json = {
    "Flink": {
        f"{FLINK_PREFIX}memory.managed": False,
        f"{FLINK_PREFIX}writebuffer.size": "128m",
        f"{FLINK_PREFIX}writebuffer.count": 4,
        f"{FLINK_PREFIX}block.cache-size": "256m",
        "taskmanager.memory.process.size": "1g",
        "taskmanager.memory.managed.size": 0,
    },
    "Spark": {
        f"{SPARK_PREFIX}writeBufferSizeMB": 128,
        f"{SPARK_PREFIX}maxWriteBufferNumber": 4,
        f"{SPARK_PREFIX}blockCacheSizeMB": 64,
        # Without changelogs, each batch flushes the write buffers.
        f"{SPARK_PREFIX}changelogCheckpointing.enabled": True,
    },
}


@dataclass(frozen=True)
class Case:
    engine: str
    instance_count: int
    has_profile: bool = True
    allocator: str = "jemalloc"
    # Uses the preset with the largest write buffers, and throttles the disk so that all of them fill.
    has_write_backlog: bool = False
    # Touches the whole heap, as a job does after days. A job that runs for minutes leaves much untouched.
    uses_whole_heap: bool = False


def run_benchmark() -> list[Target]:
    install_statestore("agent.cacheRetentionSeconds=30")
    targets = []
    for engine in ARTICLE_SETTINGS:
        stock_result = measure_case(Case(engine, MAX_INSTANCE_COUNT, False, "glibc"))
        profile_results = [
            measure_case(Case(engine, MIN_INSTANCE_COUNT)),
            measure_case(Case(engine, MAX_INSTANCE_COUNT)),
            measure_case(
                Case(engine, MAX_INSTANCE_COUNT, has_write_backlog=True, uses_whole_heap=engine == "Flink")
            ),
            measure_case(Case(engine, MAX_INSTANCE_COUNT, allocator="glibc")),
        ]
        print_table(
            [
                {key: str(value) for key, value in result.items()}
                for result in (stock_result, *profile_results)
            ]
        )
        highest_peak_result = max(profile_results[:-1], key=lambda result: result["Peak, MiB"])
        targets += [
            Target(f"{engine}, OOM kills of stock workers", stock_result["OOM kills"], 1, ""),
            Target(
                f"{engine}, cases without an OOM kill under a profile",
                sum(not result["OOM kills"] for result in profile_results),
                len(profile_results),
                "",
            ),
            Target(
                f"{engine}, peak memory as a percentage of the limit",
                100 * highest_peak_result["Peak, MiB"] / highest_peak_result["Limit, MiB"],
                77,
                "%",
            ),
        ]
    return targets


def measure_case(case: Case) -> Json:
    namespace = Namespace("-".join(map(str, astuple(case))).lower())
    job, initial_kill_count = create_job(namespace, case), count_oom_kills()
    with sample_worker_memory(case.has_write_backlog) as samples:
        job.submit()
        limit = job.wait_for_worker().pod["spec"]["containers"][0]["resources"]["limits"]["memory"]
        # A stock job that is OOM-killed repeatedly may never fill its state.
        with suppress(*([] if case.has_profile else [TimeoutError, QueryTerminatedError])):
            job.wait_until_filled(TIMEOUT_SECONDS)
            for _ in range(FAILURE_COUNT * case.has_profile):
                job.wait_until_balanced(TIMEOUT_SECONDS) if isinstance(
                    job, SparkJob
                ) else job.wait_for_standby(TIMEOUT_SECONDS)
                job.fail_worker(job.list_workers()[0])
            time.sleep(20)
    namespace.delete()
    interval_length = len(samples) // 10
    result = {
        "Run": f"{case.engine}, {'profile' if case.has_profile else 'stock'}, {case.allocator}"
        + ", HeavyWrites on a slow disk" * case.has_write_backlog
        + ", whole heap" * case.uses_whole_heap,
        "Instances": case.instance_count,
        "OOM kills": count_oom_kills() - initial_kill_count,
        "Limit, MiB": int(limit[:-2]) << (10 if limit.endswith("Gi") else 0),
        "Peak, MiB": max(samples),
        "Peak in each tenth of the run": [
            max(samples[index * interval_length : (index + 1) * interval_length]) for index in range(10)
        ],
    }
    print(json.dumps(result), flush=True)
    return result


def create_job(namespace: Namespace, case: Case) -> Job:
    memory = {"rocksdb": "512Mi", "jemalloc": case.allocator == "jemalloc"}
    if case.has_profile:
        tuning = {"rocksdb": {"preset": "HeavyWrites"}} if case.has_write_backlog else {}
        namespace.apply_profile(
            "profile" if case.engine == "Flink" else "spark-profile", memory=memory, **tuning
        )
    settings = dict(ARTICLE_SETTINGS[case.engine])
    if case.engine == "Spark":
        settings |= {
            "spark.sql.shuffle.partitions": 2 * case.instance_count,
            "spark.sql.streaming.minBatchesToRetain": 5,
        }
        return SparkJob(
            namespace,
            workload=WORKLOAD,
            settings=settings
            | ({} if case.has_profile else spark.STOCK_SETTINGS | {"spark.executor.memoryOverhead": None}),
        )
    settings |= {
        "taskmanager.numberOfTaskSlots": case.instance_count,
        "execution.checkpointing.interval": "10s",
    }
    if case.uses_whole_heap:
        settings["env.java.opts.taskmanager"] = "-XX:+AlwaysPreTouch"
    if not case.has_profile:
        settings |= {"kubernetes.jobmanager.labels": None, "execution.checkpointing.incremental": True}
    return FlinkJob(namespace, workload=WORKLOAD, settings=settings, parallelism=2 * case.instance_count)


def count_oom_kills() -> int:
    """Reads the kernel's OOM kill counter, because both engines delete a killed pod immediately."""
    return int(Path("/proc/vmstat").read_text().partition("oom_kill ")[2].split()[0])


@contextmanager
def sample_worker_memory(is_throttled: bool) -> Iterator[list[int]]:
    """Yields a list that receives samples of the largest worker's anonymous memory, in MiB."""
    samples: list[int] = []
    stop_event = threading.Event()

    def collect_samples() -> None:
        while not stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            sizes_mib = []
            for process in list_worker_processes():
                with suppress(OSError, IndexError):
                    if is_throttled:
                        throttle_disk_writes(process)
                    sizes_mib.append(
                        int((process / "status").read_text().partition("RssAnon:")[2].split()[0]) >> 10
                    )
            samples.extend([max(sizes_mib)] if sizes_mib else [])

    threading.Thread(target=collect_samples, daemon=True).start()
    try:
        yield samples
    finally:
        stop_event.set()
