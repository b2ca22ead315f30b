"""Measures Flink's takeover and rebalance against tuned stock Flink, and the planner and a follower at scale.

Environment variables:

- VARIANTS: the names to run, separated by commas or spaces. The default is all of them. `none` only prints.
- RUNS: the number of losses for each variant. The default is 3.
- RESET: if set, the earlier results of the selected variants are deleted. Otherwise the new runs are added.
- LAYOUT: `skewed` (default), in which only the lost subtask holds 4 GiB, needs 30 GiB of disk. `even`, in which
  all three do, needs 80 GiB.
- WRITE_RATE: the job's writes per second. The default is 200.
- LINK: `1 Gbit/s` (default) or `unshaped`, for which no pause has a target.

Each combination of LAYOUT, WRITE_RATE and LINK has its own results file in the sandbox's directory.
"""

import json
import os
import subprocess
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median

from harness.cluster import REPO, extract_binary, install_statestore
from harness.flink import ADAPTIVE_SCHEDULER, FlinkJob

from .flink_scenario import S5CMD_SETTINGS, SPARE_SETTINGS, TUNED_SETTINGS
from .follower_scale import run_follower_scale
from .results import Target, format_median_and_range, print_table
from .scenario import RUN_COUNT, SHAPED, UNSHAPED, Run, limit_bandwidth
from .takeover_runs import InvalidBaselineError, Scenario, Variant, delete_checkpoints, measure_run, run_job

STOCK = Variant("Tuned stock", TUNED_SETTINGS | S5CMD_SETTINGS, has_profile=False)
STATESTORE = Variant("statestore", {}, has_profile=True)
# Without this, stock Flink scales in after 10 s and scales out again later, and downloads the state both times.
NO_RESCALE_SETTINGS = {"jobmanager.adaptive-scheduler.submission.resource-stabilization-timeout": "2min"}
# These restore one snapshot, which the job of the variant `stock` writes.
LARGE_VARIANTS = {
    "statestore": STATESTORE,
    "statestore-adaptive": replace(
        STATESTORE, description="statestore, adaptive", settings=ADAPTIVE_SCHEDULER
    ),
    "stock-spare": replace(
        STOCK,
        description="Tuned stock, spare worker",
        settings=STOCK.settings | SPARE_SETTINGS,
        has_spare=True,
    ),
    "stock-adaptive": replace(
        STOCK,
        description="Tuned stock, adaptive",
        settings=STOCK.settings | ADAPTIVE_SCHEDULER | NO_RESCALE_SETTINGS,
    ),
}
# These fill their own state, which is faster than starting another job to write a snapshot.
SMALL_VARIANTS = {
    "small": replace(STATESTORE, description="statestore, small state", lost_gib=0.5),
    "two-slots": replace(
        STATESTORE,
        description="statestore, two TaskManagers of two slots",
        lost_gib=0.5,
        is_node_drained=True,
    ),
}
JOB_VARIANTS = {"stock": STOCK} | LARGE_VARIANTS | SMALL_VARIANTS
VARIANT_NAMES = [*JOB_VARIANTS, "planner", "follower"]
MAX_INVALID_BASELINE_COUNT = 2


@dataclass
class Results:
    """The runs of each variant. Every change is saved to `path`."""

    path: Path
    runs: dict[str, list[Run]]
    failed_names: list[str] = field(default_factory=list)

    def set_runs(self, name: str, runs: list[Run]) -> None:
        self.runs[name] = runs
        self.path.write_text(json.dumps(self.runs, indent=2))

    def has_runs(self, *names: str) -> bool:
        return all(self.runs.get(name) for name in names)

    def get_median(self, name: str, column: str = "Pause") -> float:
        return median(run[column] for run in self.runs[name])

    @contextmanager
    def record_failure(self, name: str) -> Iterator[None]:
        """Prints and records an exception, so that the remaining variants still run."""
        start_time = time.monotonic()
        try:
            yield
        except Exception:  # noqa: BLE001
            traceback.print_exc()
            self.failed_names.append(name)
        print(f"{name} took {time.monotonic() - start_time:.0f} s", flush=True)


def read_variable(name: str, default: str, choices: list[str]) -> list[str]:
    """Returns the comma- or space-separated values of the environment variable `name`."""
    text = os.environ.get(name) or default
    values = [text] if text in choices else text.replace(",", " ").split()
    if not set(values) <= set(choices):
        raise SystemExit(f"{name} is {text!r}, expected one of: {', '.join(choices)}")
    return values


def run_benchmark() -> list[Target]:
    names = read_variable("VARIANTS", " ".join(VARIANT_NAMES), [*VARIANT_NAMES, "none"])
    (layout,) = read_variable("LAYOUT", "skewed", ["skewed", "even"])
    (link,) = read_variable("LINK", SHAPED, [SHAPED, UNSHAPED])
    scenario = Scenario(layout == "skewed", int(os.environ.get("WRITE_RATE") or 200), link)
    file_name = f"takeover-{layout}-{scenario.writes_per_second}{'-unshaped' * (link == UNSHAPED)}.json"
    path = Path(os.environ["STATESTORE_SANDBOX"], file_name)
    results = Results(path, json.loads(path.read_text()) if path.exists() else {})
    if os.environ.get("RESET"):
        for name in JOB_VARIANTS.keys() & names:
            results.set_runs(name, [])

    if JOB_VARIANTS.keys() & names:
        measure_job_variants(results, scenario, names)
    if "planner" in names:
        with results.record_failure("planner"):
            results.set_runs("planner", measure_planner())
    if "follower" in names:
        with results.record_failure("follower"):
            results.set_runs("follower", [measure_follower()])

    print_results(results, scenario)
    targets = [*(evaluate_job_targets(results) if link == SHAPED else []), *evaluate_scale_targets(results)]
    return targets + [Target(f"Failures of {name}", 1, 0, "", True, 0) for name in results.failed_names]


def measure_job_variants(results: Results, scenario: Scenario, names: list[str]) -> None:
    def measure_runs(name: str, job: FlinkJob) -> None:
        remaining_count, invalid_count = int(os.environ.get("RUNS") or RUN_COUNT), 0
        while remaining_count > 0:
            try:
                run = measure_run(job, scenario, JOB_VARIANTS[name])
            except InvalidBaselineError as error:
                print(f"{name}: discarded a run: {error}", flush=True)
                invalid_count += 1
                if invalid_count > MAX_INVALID_BASELINE_COUNT:
                    raise
                continue
            print(name, {column: round(value, 2) for column, value in run.items()}, flush=True)
            results.set_runs(name, [*results.runs.get(name, []), run])
            remaining_count -= 1

    def measure_variants(variants: dict[str, Variant], snapshot_uri: str | None) -> None:
        for name in (name for name in variants if name in names):
            with results.record_failure(name):
                with run_job(scenario, variants[name], snapshot_uri) as job:
                    measure_runs(name, job)
                delete_checkpoints(job)

    # All nodes share one disk, so a former standby must free its cache soon.
    install_statestore("agent.cacheRetentionSeconds=10")
    if {"stock", *LARGE_VARIANTS} & set(names):
        with results.record_failure("the 4 GiB variants"):
            with run_job(scenario, STOCK) as stock_job:
                if "stock" in names:
                    with results.record_failure("stock"):
                        measure_runs("stock", stock_job)
                snapshot_uri = stock_job.stop()
            measure_variants(LARGE_VARIANTS, snapshot_uri)
            delete_checkpoints(stock_job)
    measure_variants(SMALL_VARIANTS, None)
    limit_bandwidth(UNSHAPED)


def measure_planner() -> list[Run]:
    # The cluster's network has no route to a registry.
    command = ["cargo", "run", "--quiet", "--offline", "--release", "--example", "planner_scale"]
    output = subprocess.run(command, cwd=REPO, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = [json.loads(line) for line in output.splitlines()]
    if not {50, 500} <= {row["nodes"] for row in rows}:
        raise RuntimeError(f"expected rows for 50 and 500 nodes, got: {output}")
    return rows


def measure_follower() -> Run:
    return asdict(run_follower_scale(extract_binary()))


def print_results(results: Results, scenario: Scenario) -> None:
    rows = []
    for name, variant in JOB_VARIANTS.items():
        if runs := results.runs.get(name):
            row = {"Run": variant.description, "Losses": str(len(runs))}
            for column in runs[0]:
                values = [run[column] for run in runs]
                has_spread = column in ("Pause", "Rebalance pause")
                row[column] = format_median_and_range(values, 2) if has_spread else f"{median(values):.2f}"
            rows.append(row)
    if rows:
        layout = "the other two hold a sixteenth of its state each" if scenario.is_skewed else "all are equal"
        print(f"\nThree nodes run one TaskManager each. One is evicted, and {layout}.")
        print(
            f"The link is {scenario.link}, and the job writes {scenario.writes_per_second} values per second."
        )
        # `print_table` takes the columns from the first row, and only statestore's rows have all of them.
        print_table(sorted(rows, key=len, reverse=True))
    print(f"The results are in {results.path}.")
    if missing_names := [name for name in VARIANT_NAMES if not results.has_runs(name)]:
        print(f"Not measured, so their targets are omitted: {', '.join(missing_names)}")


def evaluate_job_targets(results: Results) -> Iterator[Target]:
    for scheduler, name, stock_name in (
        ("Default scheduler", "statestore", "stock"),
        ("Adaptive scheduler", "statestore-adaptive", "stock-adaptive"),
    ):
        if not results.has_runs(name):
            continue
        pause = results.get_median(name)
        for baseline, description, speedup in (
            (stock_name, "tuned stock", 25),
            ("stock-spare", "tuned stock with a spare worker", 15),
        ):
            if results.has_runs(baseline):
                yield Target(
                    f"{scheduler}, pause against {description}",
                    results.get_median(baseline) / pause,
                    speedup,
                    "x",
                )
        rebalance_pause = results.get_median(name, "Rebalance pause")
        yield Target(
            f"{scheduler}, rebalance pause", rebalance_pause, pause, " s", is_upper_bound=True, digits=2
        )
    if results.has_runs("statestore", "small"):
        growth = results.get_median("statestore") - results.get_median("small")
        yield Target("Pause growth from 0.5 GiB to 4 GiB", growth, 0.5, " s", is_upper_bound=True, digits=2)
    if results.has_runs("two-slots"):
        prefix = "Two TaskManagers of two slots"
        yield Target(f"{prefix}, bytes linked", results.get_median("two-slots", "% linked"), 99, "%")
        restart_count = max(run["Restarts"] for run in results.runs["two-slots"])
        yield Target(f"{prefix}, failovers", restart_count, 1, "", is_upper_bound=True, digits=0)


def evaluate_scale_targets(results: Results) -> Iterator[Target]:
    for row in results.runs.get("planner", []):
        prefix = f"Planner at {row['nodes']} nodes"
        yield Target(f"{prefix}, single-node losses covered", row["coveredPercent"], 100, "%")
        yield Target(
            f"{prefix}, largest share against the mean",
            row["maxOverMean"],
            1.2,
            "x",
            is_upper_bound=True,
            digits=2,
        )
        yield Target(f"{prefix}, time for a plan", row["planMilliseconds"], 100, " ms", is_upper_bound=True)
    for row in results.runs.get("follower", []):
        prefix = f"Follower of {row['share_count']:,} of {row['file_count']:,} files"
        yield Target(
            f"{prefix}, peak memory", row["peak_rss_bytes"] / (1 << 20), 128, " MiB", is_upper_bound=True
        )
        yield Target(
            f"{prefix}, idle CPU", 100 * row["idle_cpu_share"], 1, "%", is_upper_bound=True, digits=2
        )
