"""Measures the pause after each kind of worker failure, and a follower's overhead for a running job."""

import time
from collections import defaultdict
from dataclasses import replace
from statistics import median

from harness.cluster import install_statestore
from harness.flink import FlinkJob
from harness.namespace import Namespace

from . import flink_scenario as flink
from . import recovery_spark as spark
from .results import Target, format_median_and_range, print_table
from .scenario import (
    CAPPED,
    EVICTION,
    NODE_KILL,
    SHAPED,
    TIMEOUT_SECONDS,
    WORKLOAD,
    Runs,
    Variant,
    get_median_pause,
    list_worker_processes,
    print_runs,
)

SMALL_WORKLOAD = WORKLOAD._replace(key_count=WORKLOAD.key_count // 8)
# With this limit the next standby is warm sooner, which shortens the wait between runs.
HIGH_BANDWIDTH = {"bandwidth": "1Gi"}


def run_flink_benchmark() -> list[Target]:
    install_statestore("agent.cacheRetentionSeconds=30")
    namespace = Namespace("preempted-flink")
    statestore_variant = Variant(
        "statestore, spare",
        {},
        recovery={"spareWorkers": 1} | HIGH_BANDWIDTH,
        failure_kinds=(EVICTION, NODE_KILL),
    )
    tuned = Variant(
        "Tuned, spare",
        flink.TUNED_SETTINGS | flink.S5CMD_SETTINGS | flink.SPARE_SETTINGS,
        failure_kinds=(EVICTION, NODE_KILL),
    )
    cold = Variant("statestore, no standby", {}, recovery={"standbyNodes": 0, "takeover": False})
    tuned_cold = Variant("Tuned", flink.TUNED_SETTINGS | flink.S5CMD_SETTINGS)

    with flink.create_initial_checkpoint(namespace) as checkpoint_uri:
        runs = flink.measure_variants(namespace, checkpoint_uri, statestore_variant, tuned, cold, tuned_cold)
        with flink.run_restored_job(namespace, cold, checkpoint_uri) as job:
            slowdown = measure_follower_overhead(job)
    disaggregated = Variant(
        "ForSt, spare", flink.TUNED_SETTINGS | flink.FORST_SETTINGS | flink.SPARE_SETTINGS
    )
    with flink.create_initial_checkpoint(namespace, disaggregated.settings) as checkpoint_uri:
        runs |= flink.measure_variants(namespace, checkpoint_uri, disaggregated)
    with flink.create_initial_checkpoint(namespace, workload=SMALL_WORKLOAD) as checkpoint_uri:
        runs |= flink.measure_variants(
            namespace,
            checkpoint_uri,
            with_small_state(statestore_variant),
            with_small_state(tuned),
            with_small_state(flink.DEFAULTS, NODE_KILL),
        )
    print_runs(runs)
    return [
        Target(
            "Flink, eviction, against tuned stock",
            get_median_pause(runs, tuned) / get_median_pause(runs, statestore_variant),
            10,
            "x",
        ),
        evaluate_pause_growth("Flink", runs, statestore_variant, tuned),
        Target(
            "Flink, killed node",
            get_median_pause(runs, tuned, NODE_KILL) / get_median_pause(runs, statestore_variant, NODE_KILL),
            2.5,
            "x",
        ),
        Target(
            "Flink, no standby", get_median_pause(runs, tuned_cold) / get_median_pause(runs, cold), 1, "x"
        ),
        Target("Flink's throughput with a follower", 100 / slowdown, 97, "%"),
    ]


def run_spark_benchmark() -> list[Target]:
    install_statestore("agent.cacheRetentionSeconds=30")
    namespace = Namespace("preempted-spark")
    statestore_variant = replace(
        spark.STATESTORE, links=(SHAPED,), recovery=HIGH_BANDWIDTH, failure_kinds=(EVICTION, NODE_KILL)
    )
    tuned = replace(spark.BASELINE, links=(SHAPED,), failure_kinds=(EVICTION, NODE_KILL))
    capped = replace(spark.BASELINE, links=(CAPPED,))
    cold = replace(spark.NO_STANDBY, recovery={"standbyNodes": 0} | HIGH_BANDWIDTH)

    with spark.create_initial_checkpoint(namespace) as checkpoint_uri:
        runs = spark.measure_variants(namespace, checkpoint_uri, statestore_variant, tuned, capped, cold)
    with spark.create_initial_checkpoint(namespace, SMALL_WORKLOAD) as checkpoint_uri:
        runs |= spark.measure_variants(
            namespace,
            checkpoint_uri,
            with_small_state(statestore_variant),
            with_small_state(tuned),
            with_small_state(spark.DEFAULTS, NODE_KILL),
        )
    print_runs(runs)
    cold_speedup = get_median_pause(runs, capped, link=CAPPED) / get_median_pause(runs, cold, link=CAPPED)
    return [
        Target(
            "Spark, eviction, against tuned stock",
            get_median_pause(runs, tuned) / get_median_pause(runs, statestore_variant),
            8,
            "x",
        ),
        evaluate_pause_growth("Spark", runs, statestore_variant, tuned),
        Target(
            "Spark, killed node",
            get_median_pause(runs, tuned, NODE_KILL) / get_median_pause(runs, statestore_variant, NODE_KILL),
            2.5,
            "x",
        ),
        Target("Spark, no standby, capped connections", cold_speedup, 2, "x"),
    ]


def with_small_state(variant: Variant, failure_kind: str = EVICTION) -> Variant:
    return replace(
        variant, name=f"{variant.name}, 0.5 GiB", workload=SMALL_WORKLOAD, failure_kinds=(failure_kind,)
    )


def evaluate_pause_growth(engine: str, runs: Runs, statestore_variant: Variant, tuned: Variant) -> Target:
    """Plots the pause against the state size, and returns the target that limits its growth."""

    def list_pauses(variant: Variant) -> list[float]:
        return [get_median_pause(runs, with_small_state(variant)), get_median_pause(runs, variant)]

    print(f'```mermaid\nxychart-beta\n  title "{engine}: tuned stock above, statestore below"')
    print('  x-axis "GiB on the lost worker" [0.5, 4]\n  y-axis "Pause, s" 0 --> 70')
    print(f"  line {list_pauses(tuned)}\n  line {list_pauses(statestore_variant)}\n```\n")
    small_state_pause, large_state_pause = list_pauses(statestore_variant)
    return Target(
        f"{engine}, the allowed pause at 4 GiB against the measured",
        max(1.25 * small_state_pause, small_state_pause + 1) / large_state_pause,
        1,
        "x",
    )


def measure_follower_overhead(job: FlinkJob) -> float:
    """Returns the workers' CPU time per record with a follower, divided by that without a follower.

    Records per second would be misleading: in the sandbox, unlike on a real cluster, the follower and the
    object store share the workers' cores.
    """
    cpu_ms_per_record = defaultdict(list)
    for standby_count in (0, 0, 1, 1, 1, 0):
        job.namespace.apply_profile(
            recovery={"standbyNodes": standby_count, "takeover": False} | HIGH_BANDWIDTH
        )
        job.wait_for_standby(TIMEOUT_SECONDS) if standby_count else job.wait_for_checkpoints(
            1, TIMEOUT_SECONDS
        )
        initial_counters = read_work_counters(job)
        time.sleep(3 * flink.CHECKPOINT_INTERVAL_SECONDS)
        cpu_seconds, record_count = (
            current - initial
            for current, initial in zip(read_work_counters(job), initial_counters, strict=True)
        )
        cpu_ms_per_record[standby_count].append(1000 * cpu_seconds / record_count)
    print_table(
        [
            {
                "Standbys": str(standby_count),
                "CPU ms per record": format_median_and_range(cpu_ms_per_record[standby_count], 3),
            }
            for standby_count in cpu_ms_per_record
        ]
    )
    return median(cpu_ms_per_record[1]) / median(cpu_ms_per_record[0])


def read_work_counters(job: FlinkJob) -> tuple[float, float]:
    """Returns the workers' total CPU seconds, and the number of records processed."""
    ticks = 0
    for process in list_worker_processes():
        ticks += sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:13]))
    return ticks / 100, job.wait_for_progress("a progress report", bool)[0][-1]["offset"]
