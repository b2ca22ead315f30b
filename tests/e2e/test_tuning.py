"""The profile's typed RocksDB settings, as RocksDB reports them in running pods."""

import json
import os
import re

import pytest

from harness.cluster import REPO, CommandError, run_command, wait_until
from harness.flink import FlinkJob
from harness.job import Workload
from harness.namespace import Namespace
from harness.spark import SparkJob

SMALL_WORKLOAD = Workload(key_count=512)
OTHER_SPARK_VERSIONS = re.findall(r"spark:(\S+)", os.environ.get("ENGINES", ""))
SHARED_TUNING = {
    "writeBufferSize": "24Mi",
    "writeBufferCount": 5,
    "writeBuffersToMerge": 2,
    "writeBufferRatio": 0.4,
    "highPriorityRatio": 0.25,
    "blockSize": "8Ki",
    "bloomFilterBits": 10,
    "indexes": "Partitioned",
    "backgroundThreads": 3,
    "compaction": "Universal",
    "compression": "Zstd",
    "bytesPerSync": "2Mi",
    "compactionRateLimit": "77Mi",
}
EXPECTED_OPTIONS = [
    f"write_buffer_size={24 << 20}",
    "max_write_buffer_number=5",
    "min_write_buffer_number_to_merge=2",
    "block_size=8192",
    "index_type=kTwoLevelIndexSearch",
    "partition_filters=true",
    "max_background_jobs=3",
    "compaction_style=kCompactionStyleUniversal",
    f"bytes_per_sync={2 << 20}",
    # RocksDB derives this option from its rate limiter.
    f"delayed_write_rate={77 << 20}",
]


def read_rocksdb_options(job, worker):
    def read_options_file():
        return job.run_shell(
            worker, f"cat $(find {worker.working_directory} -name 'OPTIONS-*' | head -1) </dev/null || true"
        )

    return wait_until("RocksDB's options", read_options_file).split()


@pytest.fixture
def isolated_namespace(request):
    namespace = Namespace(re.sub("[^a-z0-9]+", "-", request.node.name)[-50:].strip("-"))
    yield namespace
    namespace.delete()


def test_unknown_key_and_write_buffers_over_budget_are_rejected(namespace):
    rocksdb = {"writeBufferSize": "512Mi", "settings": {"state.backend.rocksdb.writebuffer.number": 3}}
    with pytest.raises(
        CommandError, match=r"(?s)2 write buffers x 512Mi = 1Gi.*the nearest is .*writebuffer\."
    ):
        namespace.apply_profile(memory={"rocksdb": "1Gi"}, rocksdb=rocksdb)


def test_every_key_that_profile_accepts_exists_in_flink():
    install_directory = FlinkJob.get_install_directory()
    jar = install_directory / f"lib/flink-dist-{FlinkJob.version}.jar"
    flink_types = dict(
        line.split()
        for line in run_command(
            "java", "-cp", f"{install_directory}/lib/*", REPO / "tests/probes/FlinkKeys.java", jar
        ).splitlines()
    )
    java_types_by_kind = {
        "boolean": "Boolean",
        "integer": "Integer Long",
        "number": "Double Float",
        "size": "MemorySize",
        "duration": "Duration",
    }
    key_rows = [line.split() for line in (REPO / "src/engine/flink/keys.txt").read_text().splitlines()[1:]]
    for key, kind, *_ in (row for row in key_rows if row[1] != "!"):
        if kind in java_types_by_kind:
            assert flink_types[key] in java_types_by_kind[kind].split(), key
        else:
            assert flink_types[key] == "String" or set(kind.split("|")) <= set(flink_types[key].split("|")), (
                key
            )


@pytest.mark.soak
def test_flink_runs_with_every_typed_setting(isolated_namespace):
    engine_tuning = {
        "ttlFilterEntries": 77,
        "periodicCompactionSeconds": 7200,
        "transferThreads": 7,
        "incremental": True,
    }
    engine_tuning |= {"changelog": True, "snapshotSeconds": 5, "metrics": True}
    raw_settings = {"settings": {"state.backend.rocksdb.files.open": 321}}
    isolated_namespace.apply_profile(
        memory={"rocksdb": "600Mi"}, rocksdb=SHARED_TUNING | engine_tuning | raw_settings
    )
    # The profile's explicit `backgroundThreads` overrides this job setting.
    job = FlinkJob(
        isolated_namespace,
        workload=SMALL_WORKLOAD,
        settings={"state.backend.rocksdb.thread.num": 9},
        parallelism=1,
    )
    job.submit()
    job.wait_until_filled()
    worker = job.wait_for_worker()

    options = read_rocksdb_options(job, worker)
    assert set(EXPECTED_OPTIONS) | {"max_open_files=321", "compression_per_level=kZSTD"} <= set(options)
    assert any(option.startswith("filter_policy=") and "bloom" in option.lower() for option in options)
    rocksdb_log = job.run_shell(worker, f"cat $(find /opt/flink/log {worker.working_directory} -name '*LOG')")
    # Flink subtracts a third of the write buffer ratio from the cache's capacity.
    assert f"capacity : {int((600 << 20) * (3 - 0.4) / 3)}" in rocksdb_log
    assert "high_pri_pool_ratio: 0.250" in rocksdb_log
    # The remaining settings do not appear in RocksDB's options, so they are checked in Flink's log.
    worker_log = "\n".join(text for _, text in job.read_log(worker))
    for setting in (
        "query-time-after-num-entries, 77",
        "periodic-compaction-time, 7200s",
        "transfer.thread.num, 7",
    ):
        assert setting in worker_log
    assert job.fetch_rest_api("/checkpoints/config")["changelog_periodic_materialization_interval"] == 5000
    job.wait_for_checkpoints(3)
    assert ".sst" in job.run_shell(worker, f"find {worker.working_directory} -name '*.sst'")
    vertex_id = job.fetch_rest_api()["vertices"][-1]["id"]
    wait_until(
        "metrics",
        lambda: any(
            "is-write-stopped" in metric["id"]
            for metric in job.fetch_rest_api(f"/vertices/{vertex_id}/metrics")
        ),
    )


@pytest.mark.parametrize(
    "version",
    [
        pytest.param("4.3.0", marks=pytest.mark.soak),
        *(pytest.param(version, marks=pytest.mark.matrix) for version in OTHER_SPARK_VERSIONS),
    ],
)
def test_spark_runs_with_every_typed_setting(isolated_namespace, version):
    engine_tuning = {
        "bloomFilterBits": 14,
        "periodicCompactionSeconds": 7200,
        "changelog": True,
        "snapshotSeconds": 5,
        "snapshotBatches": 2,
    }
    raw_settings = {"settings": {"spark.sql.streaming.stateStore.rocksdb.maxOpenFiles": 321}}
    isolated_namespace.apply_profile("spark-profile", rocksdb=SHARED_TUNING | engine_tuning | raw_settings)
    settings = {
        "spark.executor.instances": 1,
        "spark.sql.streaming.stateStore.rocksdb.maxWriteBufferNumber": 9,
    }
    # Spark writes RocksDB's LOG to this logger, without the options at its start.
    log_config = "logger.db.name = org.apache.spark.sql.execution.streaming.state\nlogger.db.level = info\n"
    job = SparkJob(isolated_namespace, version, SMALL_WORKLOAD, settings, extra_log_config=log_config)
    job.submit()
    job.wait_until_filled()
    worker = job.wait_for_worker()

    options = read_rocksdb_options(job, worker)
    assert set(EXPECTED_OPTIONS) | {
        "max_open_files=321",
        "compression=kZSTD",
        "periodic_compaction_seconds=7200",
    } <= set(options)
    assert any(option.startswith("filter_policy=bloomfilter:14") for option in options)
    assert "cache_index_and_filter_blocks=true" in options

    def find_flush_log_line():
        return next((text for _, text in job.read_log(worker) if "table_file_creation" in text), None)

    # Spark 4.3 does not forward RocksDB's LOG.
    if version.startswith("3."):
        assert re.search(
            r'"index_partitions": [1-9].*"compression": "ZSTD"',
            wait_until("a flush", find_flush_log_line, 40),
        )

    assert json.loads(job.run_shell(worker, f"cat {worker.working_directory}/hook.json"))["problem"] is None

    def list_state_files():
        return run_command("s5cmd", "ls", f"{job.checkpoint_uri}/state/0/0/*")

    wait_until(
        "changelogs, and two snapshots",
        lambda: ".changelog" in list_state_files() and list_state_files().count(".zip\n") >= 2,
        40,
    )


@pytest.mark.soak
@pytest.mark.parametrize(
    ("example", "job_class", "settings", "expected_buffer_mib"),
    [
        ("profile", FlinkJob, {}, 256),
        ("profile", FlinkJob, {"state.backend.rocksdb.memory.managed": False}, 64),
        ("spark-profile", SparkJob, {"spark.executor.instances": 1}, 256),
    ],
    ids=["flink", "unbounded", "spark"],
)
def test_heavy_writes_preset_uses_large_buffers_only_with_bounded_memory(
    isolated_namespace, example, job_class, settings, expected_buffer_mib
):
    isolated_namespace.apply_profile(example, memory={}, rocksdb={"preset": "HeavyWrites"})
    job = job_class(
        isolated_namespace, workload=SMALL_WORKLOAD, settings=settings | {"parallelism.default": 1}
    )
    job.submit()
    expected = {f"write_buffer_size={expected_buffer_mib << 20}", "level0_file_num_compaction_trigger=12"}
    assert expected <= set(read_rocksdb_options(job, job.wait_for_worker()))


@pytest.mark.soak
def test_flink_job_with_heap_state_gets_budget_as_heap(isolated_namespace):
    isolated_namespace.apply_profile(memory={"rocksdb": "512Mi"})
    job = FlinkJob(
        isolated_namespace, workload=SMALL_WORKLOAD, settings={"state.backend.type": "hashmap"}, parallelism=1
    )
    job.submit()
    job.wait_until_filled()
    isolated_namespace.wait_for_condition("Warm", "StateOnHeap")
    worker = job.wait_for_worker()
    memory_plan = worker.pod["metadata"]["annotations"]["statestore.dev/memory"]
    planned_heap_mib = sum(int(size) for size in re.findall(r"heap.*\((\d+)\)", memory_plan)) >> 20
    (reported_heap_mib,) = re.findall(
        r"Maximum heap size: (\d+)", "".join(text for _, text in job.read_log(worker))
    )
    assert 0.95 * planned_heap_mib < int(reported_heap_mib) < planned_heap_mib + 4
    assert "savepoint" in isolated_namespace.wait_for_condition("JobsConfigured", "JobNeedsChange")["message"]
