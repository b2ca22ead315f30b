"""Measures the memory and idle CPU of a follower that caches 2% of a Flink checkpoint of 1,000,000 files."""

import json
import os
import struct
import subprocess
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

OPERATOR_COUNT = 10
SUBTASK_COUNT = 500
FILES_PER_SUBTASK = 200
ASSIGNED_SUBTASKS = range(0, SUBTASK_COUNT, 50)
FILE_COUNT = OPERATOR_COUNT * SUBTASK_COUNT * FILES_PER_SUBTASK
SHARE_COUNT = OPERATOR_COUNT * len(ASSIGNED_SUBTASKS) * FILES_PER_SUBTASK
# Each checkpoint replaces one file of each subtask. The peak memory includes the change from one plan to the next.
CHECKPOINT_COUNT = 3
SST_CONTENT = b"sst"
FILL_TIMEOUT_SECONDS = 600
# The operator sends an announcement in every reconcile.
ANNOUNCEMENT_INTERVAL_SECONDS = 5
# Includes the 30 s after a checkpoint in which the follower also probes the store.
IDLE_SECONDS = 60


@dataclass(frozen=True)
class FollowerScale:
    peak_rss_bytes: int
    # CPU time divided by wall time between checkpoints, so 0.01 is 1% of a core.
    idle_cpu_share: float
    # The files in the checkpoint, and those of them that the follower caches.
    file_count: int
    share_count: int


def encode_string(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode()


def write_subtask_files(job_directory: Path, checkpoint_id: int, operator: int, subtask: int) -> bytes:
    """Writes the subtask's SSTs if it is assigned, and returns its record in `_metadata`."""
    # No operator state, then an incremental keyed state handle without a metadata stream.
    record = [struct.pack(">i8xB8x", subtask, 5), encode_string("backend")]
    record.append(struct.pack(">9xi", FILES_PER_SUBTASK))
    for number in range(checkpoint_id, checkpoint_id + FILES_PER_SUBTASK):
        path = f"{job_directory}/shared/{uuid.UUID(int=operator << 64 | subtask << 32 | number)}"
        if subtask in ASSIGNED_SUBTASKS:
            Path(path).write_bytes(SST_CONTENT)
        handle = struct.pack(">Bq", 2, len(SST_CONTENT)) + encode_string(f"file:{path}")
        record.append(encode_string(f"{number:06}.sst") + handle)
    # No private files, raw keyed state or channel state.
    return b"".join(record) + bytes(13)


def write_checkpoint(job_directory: Path, checkpoint_id: int) -> None:
    """Writes a version 3 `_metadata` atomically."""
    directory = job_directory / f"chk-{checkpoint_id}"
    directory.mkdir()
    with (directory / "next").open("wb") as metadata:
        metadata.write(struct.pack(">Iiqii", 0x4960672D, 3, checkpoint_id, 0, OPERATOR_COUNT))
        for operator in range(OPERATOR_COUNT):
            metadata.write(struct.pack(">i12x9xi", operator, SUBTASK_COUNT))
            for subtask in range(SUBTASK_COUNT):
                metadata.write(write_subtask_files(job_directory, checkpoint_id, operator, subtask))
    (directory / "next").rename(directory / "_metadata")


def write_control_file(path: Path, message: object) -> None:
    path.with_suffix(".next").write_text(json.dumps(message))
    path.with_suffix(".next").rename(path)


def announce_checkpoint(cache_directory: Path, location: str, checkpoint_id: int) -> None:
    follower_count = SUBTASK_COUNT // len(ASSIGNED_SUBTASKS)
    announcement = {"followerCount": follower_count, "revisions": {location: str(checkpoint_id)}}
    write_control_file(cache_directory / "announcement.json", announcement)


def wait_until_cached(cache_directory: Path, location: str, checkpoint_id: int) -> None:
    status_path = cache_directory / "status.json"
    deadline = time.monotonic() + FILL_TIMEOUT_SECONDS
    expected = {
        "checkpoint": checkpoint_id,
        "files": SHARE_COUNT,
        "cachedBytes": SHARE_COUNT * len(SST_CONTENT),
    }
    while True:
        announce_checkpoint(cache_directory, location, checkpoint_id)
        status = json.loads(status_path.read_text()) if status_path.exists() else {}
        if expected.items() <= status.items():
            return
        if time.monotonic() > deadline or status.get("problem"):
            raise RuntimeError(f"the follower's status is {status}, expected {expected}")
        time.sleep(0.5)


def read_cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = fields[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def read_peak_rss_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def run_follower_scale(binary: Path) -> FollowerScale:
    with TemporaryDirectory() as directory:
        job_directory, cache_directory = (Path(directory).resolve() / name for name in ("job", "cache"))
        location = f"file:{job_directory}"
        (job_directory / "shared").mkdir(parents=True)
        cache_directory.mkdir()
        partitions = {f"{location}/slots/": [str(subtask) for subtask in ASSIGNED_SUBTASKS]}
        write_control_file(cache_directory / "assignment.json", {"partitions": partitions})
        write_checkpoint(job_directory, 1)
        flags = ["--follow", "--rocksdb-only", "--on-demand", "--await-assignment", "--adaptive-bandwidth"]
        with subprocess.Popen([binary, "prefetch", location, "--into", cache_directory, *flags]) as follower:
            try:
                wait_until_cached(cache_directory, location, 1)
                for checkpoint_id in range(2, CHECKPOINT_COUNT + 1):
                    write_checkpoint(job_directory, checkpoint_id)
                    wait_until_cached(cache_directory, location, checkpoint_id)
                start_time, start_cpu_seconds = time.monotonic(), read_cpu_seconds(follower.pid)
                while time.monotonic() - start_time < IDLE_SECONDS:
                    announce_checkpoint(cache_directory, location, CHECKPOINT_COUNT)
                    time.sleep(ANNOUNCEMENT_INTERVAL_SECONDS)
                cpu_seconds = read_cpu_seconds(follower.pid) - start_cpu_seconds
                return FollowerScale(
                    peak_rss_bytes=read_peak_rss_bytes(follower.pid),
                    idle_cpu_share=cpu_seconds / (time.monotonic() - start_time),
                    file_count=FILE_COUNT,
                    share_count=SHARE_COUNT,
                )
            finally:
                follower.kill()
