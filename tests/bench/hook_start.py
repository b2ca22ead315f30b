"""Measures the time that the hook adds to JVM startup."""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness.cluster import REPO, run_command
from harness.flink import FlinkJob

from .results import Target, format_median_and_range, print_table

# Startup time varies by more than the hook adds, so many pairs of runs are needed.
PAIR_COUNT = 45


def run_benchmark() -> list[Target]:
    install_directory = FlinkJob.get_install_directory()
    jar = install_directory / f"lib/flink-dist-{FlinkJob.version}.jar"
    with TemporaryDirectory() as directory:
        run_command("javac", "-d", directory, Path(__file__).with_name("LoadClasses.java"))
        hook_option = (
            f"-javaagent:{REPO}/hook/target/statestore-hook.jar={directory}/cache,{directory}/hook.json"
        )

        def measure_startup_ms(*options: str) -> tuple[float, float]:
            """Returns the JVM's startup time, and the time to load the classes of the first restore."""
            start_time = time.monotonic()
            restore_ms = (
                int(
                    run_command(
                        "java", *options, "-cp", f"{directory}:{install_directory}/lib/*", "LoadClasses", jar
                    )
                )
                / 1e6
            )
            return 1000 * (time.monotonic() - start_time) - restore_ms, restore_ms

        pairs = [(measure_startup_ms(), measure_startup_ms(hook_option)) for _ in range(PAIR_COUNT)]
    startup_overheads_ms, restore_overheads_ms = (
        [with_hook[index] - without_hook[index] for without_hook, with_hook in pairs] for index in (0, 1)
    )
    columns = {
        "Start, ms": [without_hook[0] for without_hook, _ in pairs],
        "Added": startup_overheads_ms,
        "Added to the first restore": restore_overheads_ms,
    }
    print_table([{name: format_median_and_range(values, 0) for name, values in columns.items()}])
    return [
        Target(
            "Unused part of the hook's 100 ms JVM startup budget",
            100 - median(startup_overheads_ms),
            0,
            " ms",
        )
    ]
