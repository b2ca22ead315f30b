"""Compares `statestore prefetch` with s5cmd, downloading from MinIO to a node's disk."""

import os
import struct
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from harness.cluster import REPO, extract_binary, run_cluster_script, run_command, run_on_node

from .results import Target, format_median_and_range, print_table

MIB = 1 << 20
INPUTS = {
    "32 files of 64 MiB": (32, 64 * MIB),
    "10,000 files of 32 KiB": (10_000, 32 << 10),
    "1 file of 6 GiB": (1, 6144 * MIB),
}
RUN_COUNT = 3
SOURCE_URI, NODE, OUTPUT_DIRECTORY = "s3://state/transfer", "n1", "/mnt/nvme/transfer"


def run_benchmark() -> list[Target]:
    run_cluster_script("limit-bandwidth", "off")
    rows, targets = [], []
    tools = {
        "statestore": f"{extract_binary()} prefetch {SOURCE_URI} --into {OUTPUT_DIRECTORY}",
        # statestore syncs every file before it exits. s5cmd syncs none.
        "s5cmd": f"s5cmd --log error cp {SOURCE_URI}/shared/* {OUTPUT_DIRECTORY}/",
    }
    for name, (file_count, file_size) in INPUTS.items():
        upload_checkpoint(file_count, file_size)
        runs = [
            {
                tool: measure_download(command_line, file_count * file_size)
                for tool, command_line in tools.items()
            }
            for _ in range(RUN_COUNT)
        ]
        run_command("s5cmd", "rm", f"{SOURCE_URI}/*")
        measurements = {
            tool: {key: [run[tool][key] for run in runs] for key in runs[0][tool]} for tool in tools
        }
        for tool, columns in measurements.items():
            rows.append(
                {"Input": name, "Tool": tool}
                | {key: format_median_and_range(values, 2) for key, values in columns.items()}
            )
        statestore_medians, s5cmd_medians = (
            {key: median(values) for key, values in measurements[tool].items()} for tool in tools
        )
        targets += [
            Target(
                f"{name}: throughput against s5cmd",
                statestore_medians["MiB/s"] / s5cmd_medians["MiB/s"],
                1,
                "x",
            ),
            Target(
                f"{name}: s5cmd's CPU against statestore's",
                s5cmd_medians["CPU s/GiB"] / statestore_medians["CPU s/GiB"],
                2,
                "x",
            ),
            Target(
                f"{name}: 128 MiB against statestore's memory",
                128 / statestore_medians["Memory, MiB"],
                1,
                "x",
            ),
        ]
    print_table(rows)
    return targets


def upload_checkpoint(file_count: int, file_size: int) -> None:
    """Uploads a Flink checkpoint with `file_count` files of `file_size` bytes."""
    random_bytes = os.urandom(min(file_size, 64 * MIB))
    with tempfile.TemporaryDirectory() as directory:
        for name in ("shared", "chk-1"):
            Path(directory, name).mkdir()
        for index in range(file_count):
            with Path(directory, f"shared/{index}").open("wb") as file:
                file.writelines([random_bytes] * (file_size // len(random_bytes)))
        Path(directory, "chk-1/_metadata").write_bytes(build_metadata(file_count, file_size))
        run_command("s5cmd", "--log", "error", "cp", f"{directory}/*", f"{SOURCE_URI}/")


def build_metadata(file_count: int, file_size: int) -> bytes:
    """Returns a version 3 `_metadata` with one operator, one subtask and one incremental state handle."""

    def encode_string(value: str) -> bytes:
        return struct.pack(">H", len(value)) + value.encode()

    header = (
        struct.pack(">IIqII25xI12xB8x", 0x4960672D, 3, 1, 0, 1, 1, 5)
        + encode_string("backend")
        + struct.pack(">9xI", file_count)
    )
    files = (
        encode_string(f"{index}.sst")
        + struct.pack(">Bq", 2, file_size)
        + encode_string(f"{SOURCE_URI}/shared/{index}")
        for index in range(file_count)
    )
    return header + b"".join(files) + bytes(13)


def measure_download(command_line: str, expected_bytes: int) -> dict[str, float]:
    run_on_node(NODE, f"rm -rf {OUTPUT_DIRECTORY}; sync")
    timed_command = ["time", "--format=%e %U %S %M", *command_line.split()]
    result = subprocess.run(
        [REPO / "tests/sandbox/cluster", "run-on-node", NODE[1:], *timed_command],
        capture_output=True,
        text=True,
        check=True,
    )
    seconds, user_seconds, system_seconds, peak_rss_kib = map(float, result.stderr.split())
    written_bytes = int(run_on_node(NODE, f"du --bytes --summarize {OUTPUT_DIRECTORY}").split()[0])
    if written_bytes < expected_bytes:
        raise RuntimeError(f"{command_line} wrote {written_bytes} of {expected_bytes} bytes")
    run_on_node(NODE, f"rm -rf {OUTPUT_DIRECTORY}; sync")
    return {
        "MiB/s": expected_bytes / MIB / seconds,
        "CPU s/GiB": (user_seconds + system_seconds) / (expected_bytes / 1024 / MIB),
        "Memory, MiB": peak_rss_kib / 1024,
    }
