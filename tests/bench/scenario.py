"""The workload, variants and measurement loop that the Flink and Spark recovery benchmarks share."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness.cluster import Json, kill_node, replace_node, run_cluster_script
from harness.job import Job, Recovery, Worker, Workload

from .results import format_median_and_range, print_table

# 8 GiB of state in total. Each of the two workers rewrites 4 MB per second.
WORKLOAD = Workload(key_count=512 * 1024, value_bytes=16 * 1024, writes_per_second=488, audits_per_write=1)
RUN_COUNT = 3
TIMEOUT_SECONDS = 900
BACKLOG_TIMEOUT_SECONDS = 60
LINK_RATES = {"1 Gbit/s": ["1gbit"], "unshaped": ["off"], "capped": ["1gbit", "250mbit"]}
SHAPED, UNSHAPED, CAPPED = LINK_RATES
SLOW_DISK_BYTES_PER_SECOND = 24 << 20
EVICTION, NODE_KILL = "eviction", "killed node"
WORKER_COMMAND_PATTERN = re.compile(
    rb"^[^\0]*java\0.*(KubernetesTaskExecutorRunner|KubernetesExecutorBackend)", re.DOTALL
)


@dataclass(frozen=True)
class Variant:
    name: str
    settings: Json
    links: tuple[str, ...] = (SHAPED,)
    # The profile's `spec.recovery`, or None to run without a profile.
    recovery: Json = None
    failure_kinds: tuple[str, ...] = (EVICTION,)
    workload: Workload = WORKLOAD

    @property
    def is_warm(self) -> bool:
        return self.recovery is not None and self.recovery.get("standbyNodes") != 0


Run = dict[str, float]
# Keyed by variant name, link and failure kind.
Runs = dict[tuple[str, str, str], list[Run]]


def limit_bandwidth(link: str) -> None:
    run_cluster_script("limit-bandwidth", *LINK_RATES[link])


def list_worker_processes() -> Iterator[Path]:
    """Yields the /proc directory of each Flink or Spark worker."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if WORKER_COMMAND_PATTERN.search((process / "cmdline").read_bytes()):
                yield process


def throttle_disk_writes(process: Path) -> None:
    """Limits the write rate of a worker's cgroup. The limit applies when RocksDB syncs its files."""
    volume = process / "root/statestore"
    device = (volume if volume.exists() else Path(os.environ["KUBECONFIG"])).stat().st_dev
    cgroups = dict(line.split(":", 2)[1:] for line in (process / "cgroup").read_text().splitlines())
    file = Path(f"/sys/fs/cgroup/blkio{cgroups['blkio']}/blkio.throttle.write_bps_device")
    file.write_text(f"{os.major(device)}:{os.minor(device)} {SLOW_DISK_BYTES_PER_SECOND}")


def repeat_runs(variant: Variant, measure_run: Callable[[str, str], Run]) -> Runs:
    runs: Runs = defaultdict(list)
    for link in variant.links:
        for failure_kind in variant.failure_kinds:
            for _ in range(RUN_COUNT):
                measurements = {
                    name: round(value, 2) for name, value in measure_run(link, failure_kind).items()
                }
                runs[variant.name, link, failure_kind].append(measurements)
                print(variant.name, link, failure_kind, measurements, flush=True)
    return runs


@contextmanager
def inject_worker_failure(job: Job, worker: Worker, failure_kind: str) -> Iterator[Recovery]:
    """Fails `worker` and yields the recovery.

    A killed node is replaced only on exit, so that its startup takes no CPU time from the recovery.
    """
    yield job.fail_worker(
        worker, (lambda: kill_node(worker.node)) if failure_kind == NODE_KILL else None, TIMEOUT_SECONDS
    )
    if failure_kind == NODE_KILL:
        replace_node(worker.node)


def measure_cache_usage(job: Job, recovery: Recovery) -> Run:
    files = job.namespace.wait_for_restore(recovery.lost_worker.name)["status"]["files"]
    total_bytes = files["linkedBytes"] + files["awaitedBytes"] + files["missedBytes"]
    return {
        "% linked": 100 * files["linkedBytes"] / total_bytes,
        "% missed": 100 * files["missedBytes"] / total_bytes,
    }


def get_median_pause(runs: Runs, variant: Variant, failure_kind: str = EVICTION, link: str = SHAPED) -> float:
    return median(run["Pause"] for run in runs[variant.name, link, failure_kind])


def print_runs(runs: Runs) -> None:
    def format_row(key: tuple[str, str, str], variant_runs: list[Run]) -> dict[str, str]:
        cells = {column: f"{median(run[column] for run in variant_runs):.1f}" for column in variant_runs[0]}
        spread = {"Pause": format_median_and_range([run["Pause"] for run in variant_runs])}
        return dict(zip(("Run", "Link", "Loss"), key, strict=True)) | cells | spread

    print_table([format_row(*entry) for entry in runs.items()])
