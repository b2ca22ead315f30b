"""An eviction and a killed node, on each version in $ENGINES, such as `flink:1.20.5 spark:4.1.4`.

Flink also takes over and rebalances under the adaptive scheduler.
"""

import os

import pytest
from recovery_checks import (
    FAST_SPARK_SETTINGS,
    assert_rebalanced,
    assert_spark_restored_from_cache,
    assert_state_consistent,
    assert_survivors_take_over,
    start_job,
)

from harness.cluster import kill_node, replace_node
from harness.flink import ADAPTIVE_SCHEDULER, FlinkJob
from harness.job import Workload
from harness.namespace import Namespace
from harness.spark import JOIN_SETTING, SparkJob

pytestmark = pytest.mark.matrix
IMAGES = os.environ.get("ENGINES", "").split()


def assert_flink_recovers(job, worker, inject_failure=None):
    recovery, _ = assert_survivors_take_over(job, worker, inject_failure)
    assert_state_consistent(job, recovery)
    assert any(
        f"RocksDB cache of size {256 << 20} bytes" in text for _, text in job.read_log(recovery.replacement)
    )
    assert_rebalanced(job, recovery)
    return recovery


def assert_spark_recovers(job, worker, inject_failure=None):
    recovery = job.fail_worker(worker, inject_failure)
    assert_spark_restored_from_cache(job, recovery)
    return recovery


@pytest.mark.parametrize("image", [image for image in IMAGES if image.startswith("flink:")])
def test_flink_takes_over_and_rebalances_under_adaptive_scheduler(image):
    version = image.removeprefix("flink:")
    namespace = Namespace(f"adaptive-{version.replace('.', '-')}")
    try:
        namespace.apply_profile(memory={"rocksdb": "256Mi"})
        job = start_job(FlinkJob(namespace, version, Workload(key_count=2048), ADAPTIVE_SCHEDULER))
        job.wait_for_standby()
        assert_flink_recovers(job, job.list_workers()[0])
    finally:
        namespace.delete()


@pytest.mark.parametrize("image", IMAGES)
def test_job_is_restored_from_cache(image):
    engine, version = image.split(":")
    namespace = Namespace(f"{engine}-{version.replace('.', '-')}")
    if engine == "flink":
        namespace.apply_profile(memory={"rocksdb": "256Mi"})
        job, assert_recovers = FlinkJob(namespace, version), assert_flink_recovers
    else:
        namespace.apply_profile("spark-profile", rocksdb={"changelog": version.startswith("4.1.")})
        job, assert_recovers = (
            SparkJob(namespace, version, settings=FAST_SPARK_SETTINGS | {JOIN_SETTING: True}),
            assert_spark_recovers,
        )
    try:
        start_job(job).wait_for_standby()
        assert_recovers(job, job.list_workers()[0])

        job.wait_for_standby()
        worker = job.list_workers()[0]
        try:
            recovery = assert_recovers(job, worker, lambda: kill_node(worker.node))
        finally:
            replace_node(worker.node)
        assert "problems" not in namespace.get_profile_status()["jobs"][0]
        assert "/opt/statestore/libjemalloc" in job.run_shell(
            recovery.replacement, "cat /proc/$(pgrep -x java)/maps"
        )
    finally:
        namespace.delete()
