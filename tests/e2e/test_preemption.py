"""Preemptions that need more nodes or more time than CI has."""

import time

import pytest
from recovery_checks import (
    FAST_SPARK_SETTINGS,
    assert_flink_restored_from_cache,
    assert_spark_restored_from_cache,
    assert_state_consistent,
    assert_survivors_take_over,
    build_high_availability_settings,
    disable_takeover,
    start_job,
)

from harness.cluster import (
    install_statestore,
    kill_node,
    remove_node,
    replace_node,
    run_cluster_script,
    run_kubectl,
    wait_for_statestore,
    wait_until,
)
from harness.flink import FlinkJob
from harness.namespace import Namespace
from harness.spark import SparkJob

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module", autouse=True)
def _five_spot_nodes():
    install_statestore(
        "signals.short.severity=Imminent", "signals.short.taint=short", "signals.short.noticeSeconds=15"
    )
    for number in "45":
        run_cluster_script("start-node", number)
    wait_for_statestore()
    yield
    for node in ("n4", "n5"):
        kill_node(node)
        remove_node(node)


@pytest.fixture(scope="module")
def job(namespace):
    namespace.apply_profile()
    return start_job(FlinkJob(namespace, settings=build_high_availability_settings()))


def preempt_with_short_notice(job, worker):
    def taint_and_kill_node():
        run_kubectl("taint", "node", worker.node, "short:NoSchedule")
        time.sleep(15)
        kill_node(worker.node)

    try:
        return job.fail_worker(worker, taint_and_kill_node)
    finally:
        replace_node(worker.node)


def test_worker_without_standby_moves_within_15_second_notice(job):
    disable_takeover(job, recovery={"standbyNodes": 0})
    job.wait_for_checkpoints()
    wait_until(
        "the removal of the standby",
        lambda: not job.namespace.get_profile_status()["jobs"][0].get("standbys"),
    )
    recovery = preempt_with_short_notice(job, job.list_workers()[0])

    status = assert_flink_restored_from_cache(job, recovery)["status"]
    assert status["timeline"]["moved"] < status["signal"]["deadline"]
    assert not any("timed out" in failure for failure in job.list_failures())
    assert_state_consistent(job, recovery)


def test_cache_size_limits_the_replicas_and_volume_size_does_not(job):
    # The values of the larger partition alone take at least 64Mi.
    job.namespace.apply_profile(recovery={"cacheSize": "64Mi", "takeover": False})
    job.namespace.wait_for_condition("Warm", "StateTooLarge")
    assert job.get_status()["uncoveredNodes"]

    job.namespace.apply_profile(volume={"size": "64Mi"}, recovery={"takeover": False})
    job.namespace.wait_for_condition("Warm", "Warm")
    job.wait_for_standby()
    assert not any("leftOut" in standby for standby in job.get_status()["standbys"])


def test_job_recovers_from_two_simultaneous_node_failures(job):
    disable_takeover(job, recovery={"standbyNodes": 2})
    job.wait_for_checkpoints()
    job.namespace.wait_for_condition("Warm", "Warm")
    failed_workers, failure_time = job.list_workers(), time.time()
    for worker in failed_workers:
        kill_node(worker.node)
    try:
        wait_until("the job to run again", lambda: job.is_running_since(failure_time), 180)
        for linked_bytes, awaited_bytes, missed_bytes in (
            job.read_hook_byte_counts(worker) for worker in job.list_workers()
        ):
            assert linked_bytes > awaited_bytes + missed_bytes
        job.wait_for_audit()
    finally:
        for worker in failed_workers:
            remove_node(worker.node)
        for worker in failed_workers:
            run_cluster_script("start-node", worker.node.removeprefix("n"))
        wait_for_statestore()


def test_standby_follows_job_that_is_redeployed_with_more_workers(job):
    job.wait_for_standby()
    restore_settings = {"execution.state-recovery.path": job.stop()}
    job.namespace.apply_profile()
    rescaled_job = start_job(FlinkJob(job.namespace, settings=restore_settings, parallelism=3))
    rescaled_job.wait_for_checkpoints(2)
    wait_until(
        "the new job's checkpoint URI in the status",
        lambda: (
            job.namespace.get_profile_status()["jobs"][0]["checkpointFolders"]
            == [rescaled_job.checkpoint_uri]
            != [job.checkpoint_uri]
        ),
    )
    rescaled_job.wait_for_standby()
    recovery, _ = assert_survivors_take_over(rescaled_job, rescaled_job.list_workers()[0])

    assert_state_consistent(rescaled_job, recovery)
    rescaled_job.stop()


def test_spark_executor_moves_on_notice_and_restarted_query_uses_the_caches():
    namespace = Namespace("preempted-spark")
    namespace.apply_profile("spark-profile")
    try:
        job = start_job(SparkJob(namespace, settings=FAST_SPARK_SETTINGS))
        job.wait_for_standby()
        assert (
            "restart policy" in namespace.wait_for_condition("CoordinatorsRestart", "NotRestarted")["message"]
        )
        restore = assert_spark_restored_from_cache(job, preempt_with_short_notice(job, job.list_workers()[0]))
        assert "moved" in restore["status"]["timeline"]

        job.wait_for_standby()
        job.stop()
        start_job(job)
        for linked_bytes, awaited_bytes, missed_bytes in (
            job.read_hook_byte_counts(worker) for worker in job.list_workers()
        ):
            assert linked_bytes > awaited_bytes + missed_bytes
        job.wait_for_audit()
    finally:
        namespace.delete()
