"""Compares a Spark snapshot after a 5% state change with s5cmd, and measures its cost to the query."""

import time
import uuid
from collections import defaultdict
from statistics import median

from harness.cluster import extract_binary, install_statestore, run_command
from harness.namespace import Namespace
from harness.spark import Batch, SparkJob

from . import recovery_spark as spark
from .results import Target, format_median_and_range, print_table
from .scenario import RUN_COUNT, TIMEOUT_SECONDS, WORKLOAD

SNAPSHOT_WORKLOAD = WORKLOAD._replace(key_count=WORKLOAD.key_count // 4)
PREFIX = f"s3://backups/bench/{uuid.uuid4().hex[:8]}"
ARCHIVE_URI, MIRROR_URI, COPY_URI = (f"{PREFIX}/{name}" for name in ("archive", "mirror", "copy"))
STATESTORE_COPY, S5CMD_SYNC, S5CMD_CP = "statestore archive copy", "s5cmd sync", "s5cmd cp"
# With these settings Spark keeps almost no old state versions, which s5cmd would also copy.
SETTINGS = {
    "spark.sql.streaming.minBatchesToRetain": 2,
    f"{spark.STATE_STORE_PREFIX}maintenanceInterval": "5s",
}


def run_benchmark() -> list[Target]:
    install_statestore()
    namespace = Namespace("snapshots")
    namespace.apply_profile(
        "spark-profile", snapshots={"location": "s3://backups/bench"}, recovery={"standbyNodes": 0}
    )
    job = SparkJob(namespace, workload=SNAPSHOT_WORKLOAD, settings=spark.SCENARIO_SETTINGS | SETTINGS)
    job.submit()
    job.wait_until_filled(TIMEOUT_SECONDS)
    print_table(measure_query_overhead(job))

    seconds_by_tool = defaultdict(list)
    # The first round makes full copies, which the later rounds update.
    for index in range(RUN_COUNT + 1):
        # s5cmd fails if Spark deletes a file during the copy, so the query is stopped for all three tools.
        job.stop()
        # Waits until the agents have deleted the query's local files, which would slow down the first tool.
        time.sleep(15)
        for tool, arguments in {
            STATESTORE_COPY: [
                str(extract_binary()),
                "archive",
                "copy",
                ARCHIVE_URI,
                job.checkpoint_uri,
                f"--id=run-{index}",
            ],
            S5CMD_SYNC: [
                "s5cmd",
                "--log=error",
                "sync",
                "--delete",
                f"{job.checkpoint_uri}/*",
                f"{MIRROR_URI}/",
            ],
            S5CMD_CP: ["s5cmd", "--log=error", "cp", f"{job.checkpoint_uri}/*", f"{COPY_URI}/"],
        }.items():
            run_command("sync")
            start_time = time.monotonic()
            print(run_command(*arguments), end="")
            seconds_by_tool[tool].append(time.monotonic() - start_time)
            print(f"{tool}: {seconds_by_tool[tool][-1]:.2f} s")
        run_command("s5cmd", "rm", f"{COPY_URI}/*")
        if index < RUN_COUNT:
            modify_state(job)
    print_table(
        [
            {"Tool": tool, "First": f"{first:.2f}", "Later": format_median_and_range(later, 2)}
            for tool, (first, *later) in seconds_by_tool.items()
        ]
    )
    statestore_seconds, sync_seconds, cp_seconds = (
        median(seconds_by_tool[tool][1:]) for tool in (STATESTORE_COPY, S5CMD_SYNC, S5CMD_CP)
    )
    return [
        Target(f"A snapshot against {S5CMD_CP}", cp_seconds / statestore_seconds, 5, "x"),
        Target(f"Against {S5CMD_SYNC}", sync_seconds / statestore_seconds, 1, "x"),
    ]


def modify_state(job: SparkJob) -> None:
    """Rewrites a twentieth of the keys."""
    target_offset = job.batches[-1].offset + SNAPSHOT_WORKLOAD.key_count // 20
    job.submit()
    job.wait_for_batch(
        "5% of the keys to be rewritten", lambda batch: batch.offset >= target_offset, TIMEOUT_SECONDS
    )


def measure_query_overhead(job: SparkJob) -> list[dict[str, str]]:
    """Measures batches with and without a snapshot. The source has a fixed rate, so overhead lengthens
    batches.
    """

    def format_row(label: str, batches: list[Batch]) -> dict[str, str]:
        rate = sum(batch.spark["numInputRows"] for batch in batches) / sum(
            max(2, batch.duration_seconds) for batch in batches
        )
        return {
            "When": label,
            "Rows a second": f"{rate:.0f}",
            "Batch": format_median_and_range([batch.duration_seconds for batch in batches]),
        }

    rows = [
        format_row(
            "No snapshot", [job.wait_for_batch("a batch", bool, TIMEOUT_SECONDS) for _ in range(16)][8:]
        )
    ]
    for name in ("first", "second"):
        start_index = len(job.batches)
        job.namespace.create_from_example("snapshot", name)
        status = job.namespace.wait_for_phase(f"statesnapshot/{name}", "Ready", TIMEOUT_SECONDS)
        job.wait_for_batch("a batch", bool, TIMEOUT_SECONDS)
        rows.append(
            format_row(
                f"The {name} snapshot: {status['copied']} in {status['seconds']} s", job.batches[start_index:]
            )
        )
    return rows
