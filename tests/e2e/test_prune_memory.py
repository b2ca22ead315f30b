"""The peak memory of `statestore archive prune` on a large archive."""

import json
import os
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from harness.cluster import extract_binary

SST_COUNT = 80_000
# The manifests are hard links to this many files, which have no SST in common.
DISTINCT_MANIFEST_COUNT = 10


def write_archive(archive, snapshot_count):
    """Writes manifests, and the pooled objects of the newest snapshot, which pruning verifies."""
    for index in range(snapshot_count):
        manifest = archive / f"snapshots/{index:04}/manifest.json"
        manifest.parent.mkdir(parents=True)
        if index >= DISTINCT_MANIFEST_COUNT:
            os.link(archive / f"snapshots/{index % DISTINCT_MANIFEST_COUNT:04}/manifest.json", manifest)
            continue
        paths = (f"state/0/{number % 200}/SSTs/{number:06}-{uuid.uuid4()}.sst" for number in range(SST_COUNT))
        files = [{"path": path, "size": 0, "pooled": True, "eTag": uuid.uuid4().hex} for path in paths]
        fields = {"version": 1, "name": "large", "engine": "Spark", "takenAt": "2027-01-05T12:00:00Z"}
        parts = [{"folder": "query", "checkpoint": 5, "files": files}]
        manifest.write_text(json.dumps(fields | {"nodes": 1, "hasRocksdbFiles": True, "parts": parts}))
    (archive / "pool").mkdir()
    for file in json.loads(manifest.read_text())["parts"][0]["files"]:
        (archive / "pool" / Path(file["path"]).name).touch()


def measure_peak_rss_mib(*command):
    """Polls VmHWM, because `ru_maxrss` includes this process's memory at the fork."""
    process, peak_kib = subprocess.Popen(command), 0
    while process.poll() is None:
        with suppress(IndexError):
            peak_kib = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        time.sleep(0.01)
    assert process.returncode == 0
    return peak_kib / 1024


@pytest.mark.parametrize("snapshot_count", [40, pytest.param(1000, marks=pytest.mark.soak)])
def test_prune_stays_under_256_mib(tmp_path, snapshot_count):
    write_archive(tmp_path, snapshot_count)
    unused = tmp_path / f"pool/000001-{uuid.uuid4()}.sst"
    unused.touch()
    peak_mib = measure_peak_rss_mib(extract_binary(), "archive", "prune", tmp_path, "0000")
    print(f"peak RSS at {snapshot_count} snapshots: {peak_mib:.0f} MiB")
    assert peak_mib < 256
    assert not (tmp_path / "snapshots/0000").exists()
    assert not unused.exists()
    assert len(list((tmp_path / "pool").iterdir())) == SST_COUNT
