"""One Spark query with three executors recovers from each kind of executor failure."""

import json
import random
import time

import pytest
from fault_injection import STALLS, corrupt_files
from monitoring import wait_for_rocksdb_metrics
from recovery_checks import FAST_SPARK_SETTINGS, assert_spark_restored_from_cache, start_job

from harness.cluster import kill_node, replace_node, run_on_node, scale_operator, wait_until
from harness.spark import SparkJob, get_executor_id

COUNT_JEMALLOC_MAPPINGS = "grep -c /opt/statestore/libjemalloc /proc/$(pgrep -x java)/maps"


@pytest.fixture(scope="module")
def job(namespace):
    namespace.apply_profile("spark-profile")
    settings = FAST_SPARK_SETTINGS | {"spark.executor.instances": 3, "spark.sql.shuffle.partitions": 6}
    return start_job(SparkJob(namespace, settings=settings))


def test_executor_is_non_root_with_jemalloc_memory_budget_and_rocksdb_on_volume(job):
    job.wait_for_standby()
    worker = job.list_workers()[0]
    assert job.run_shell(worker, "id -u") == "185\n"
    assert job.run_shell(worker, "find /usr /opt/spark -name '*jemalloc*'") == ""
    assert int(job.run_shell(worker, COUNT_JEMALLOC_MAPPINGS)) > 0
    options = job.run_shell(
        worker, f"cat $(find {worker.working_directory} -path '*workingDir*' -name 'OPTIONS-*')"
    )
    # Spark sets this only when it bounds RocksDB's memory.
    assert "cache_index_and_filter_blocks=true" in options
    (status,) = job.namespace.get_profile_status()["jobs"]
    assert (status["name"], status["workersWithJemalloc"], status.get("problems")) == ("orders", 3, None)


def test_partitions_of_evicted_executor_move_to_warm_nodes_and_are_rebalanced(job):
    job.wait_for_standby()
    recovery = job.fail_worker(job.list_workers()[0])

    assert assert_spark_restored_from_cache(job, recovery)["spec"]["incident"]["cause"] == "Evicted"
    job.wait_for_standby()
    newest_worker = job.list_workers()[-1]
    periods = json.loads(job.run_shell(newest_worker, f"cat {newest_worker.working_directory}/hook.json"))[
        "periods"
    ]
    linked_bytes, awaited_bytes, missed_bytes = (
        sum(period[index] for period in periods) for index in (1, 2, 3)
    )
    assert linked_bytes > 0
    assert missed_bytes <= 0.05 * (linked_bytes + awaited_bytes)
    job.wait_for_audit()


def test_metrics_match_progress_reports(job):
    metrics = wait_for_rocksdb_metrics(job)
    assert metrics["statestore_rocksdb_keys"] == job.workload.key_count
    assert metrics["statestore_rocksdb_flush_seconds_total"] > 0


def test_partitions_of_killed_node_move_to_warm_nodes(job):
    job.wait_for_standby()
    worker = job.list_workers()[0]
    try:
        assert_spark_restored_from_cache(job, job.fail_worker(worker, lambda: kill_node(worker.node)))
        assert any("has not answered TCP probes for 10 s" in line for line in job.log_lines)
    finally:
        replace_node(worker.node)


@pytest.mark.soak
def test_followers_download_each_lost_file_once_without_standby(job):
    def read_follower_statuses():
        cache_directory = f"/mnt/nvme/statestore/jobs/{job.namespace.name}/orders/orders/cache"
        return [
            json.loads(run_on_node(worker.node, f"cat {cache_directory}/status.json")) for worker in survivors
        ]

    job.wait_for_standby()
    failed_worker, *survivors = job.list_workers()
    job.namespace.apply_profile("spark-profile", recovery={"standbyNodes": 0})
    try:
        wait_until(
            "empty caches",
            lambda: all(status["files"] == 0 and status["checkpoint"] for status in read_follower_statuses()),
        )
        initial_bytes = sum(status["downloadedBytes"] for status in read_follower_statuses())
        job.fail_worker(failed_worker)
        # Reads the counters immediately, because the next compaction adds new files of the same size.
        downloaded_bytes = (
            sum(status["downloadedBytes"] for status in read_follower_statuses()) - initial_bytes
        )
        files = job.namespace.wait_for_restore(failed_worker.name)["status"]["files"]
    finally:
        job.namespace.apply_profile("spark-profile")

    # The caches were empty, so a linked file was prefetched before Spark requested it.
    assert files["linkedBytes"] > 0 == files["missedBytes"]
    # The margin covers the files that the query has written since the failure.
    assert downloaded_bytes < 1.5 * (files["awaitedBytes"] + files["linkedBytes"])
    job.wait_for_audit()


@pytest.mark.soak
@pytest.mark.parametrize("stall", STALLS)
def test_five_second_stall_fails_no_executor(job, stall):
    job.wait_for_standby()
    workers = job.list_workers()
    STALLS[stall](workers[0].node, 5)
    time.sleep(10)

    assert set(job.wait_for_batch("a batch", bool).executors) == set(map(get_executor_id, workers))


@pytest.mark.soak
def test_query_survives_corrupt_cache_files(job):
    job.wait_for_standby()
    objects_directory = f"/mnt/nvme/statestore/jobs/{job.namespace.name}/orders/orders/cache/objects"
    failed_worker, *survivors = job.list_workers()
    nodes = {worker.node for worker in survivors}
    assert sum(corrupt_files(node, objects_directory, "zeroed-footer", "-links 1") for node in nodes) > 0
    job.fail_worker(failed_worker)

    job.wait_for_audit()
    assert any("were discarded" in text for worker in survivors for _, text in job.read_log(worker))


@pytest.mark.soak
def test_query_survives_twenty_consecutive_evictions_at_random_times(job):
    rng = random.Random(3)
    for _ in range(20):
        workers = wait_until("two executors", lambda: len(workers := job.list_workers()) >= 2 and workers)
        time.sleep(rng.uniform(0, 2))
        job.fail_worker(workers[0])
    job.wait_for_audit()


@pytest.mark.soak
def test_unmutated_executor_restores_state_while_operator_is_down(job):
    original_workers = wait_until(
        "three executors", lambda: len(workers := job.list_workers()) == 3 and workers
    )
    scale_operator(0)
    try:
        for worker in original_workers:
            job.fail_worker(worker)
        assert set(job.batches[-1].executors).isdisjoint(map(get_executor_id, original_workers))
        assert not any(
            "csi" in volume for worker in job.list_workers() for volume in worker.pod["spec"]["volumes"]
        )
        job.wait_for_audit()
    finally:
        scale_operator(2)
