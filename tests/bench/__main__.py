import argparse
import sys

from . import (
    hook_start,
    memory,
    preemption,
    recovery_spark,
    scale,
    snapshot,
    stalls,
    takeover,
    transfer,
    tuning,
)

BENCHMARKS = {
    "takeover": takeover.run_benchmark,
    "recovery-spark": recovery_spark.run_benchmark,
    "preemption-flink": preemption.run_flink_benchmark,
    "preemption-hook": hook_start.run_benchmark,
    "preemption-spark": preemption.run_spark_benchmark,
    "transfer": transfer.run_benchmark,
    "snapshot": snapshot.run_benchmark,
    "memory": memory.run_benchmark,
    "tuning-flink": tuning.run_flink_benchmark,
    "tuning-spark": tuning.run_spark_benchmark,
    "tuning-flink-stalls": stalls.run_benchmark,
    # Runs last, because it leaves its objects in the cluster.
    "scale": scale.run_benchmark,
}

parser = argparse.ArgumentParser(prog="make bench ONLY=")
parser.add_argument("name", nargs="?", choices=[*BENCHMARKS, "preemption", "tuning", ""], default="")
name_prefix = parser.parse_args().name

targets = [
    target
    for name, run_benchmark in BENCHMARKS.items()
    if name.startswith(name_prefix)
    for target in run_benchmark()
]
print(*targets, sep="\n")
sys.exit(0 if all(target.is_met for target in targets) else 1)
