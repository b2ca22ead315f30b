"""One Flink 2.3 job recovers from each kind of worker failure."""

import os

import pytest
from fault_injection import build_corruption_command, signal_processes
from monitoring import list_missing_metrics, wait_for_rocksdb_metrics
from recovery_checks import (
    assert_rebalanced,
    assert_state_consistent,
    assert_survivors_take_over,
    disable_takeover,
    start_job,
)

from harness.cluster import kill_node, replace_node, run_kubectl, run_on_node, scale_operator, wait_until
from harness.flink import FlinkJob

PROFILE_SPEC = {"memory": {"rocksdb": "256Mi"}, "rocksdb": {"metrics": True}}
SPOT_NOTICE_TAINT = "aws-node-termination-handler/spot-itn"


@pytest.fixture(scope="module")
def job(namespace):
    namespace.apply_profile(**PROFILE_SPEC)
    return start_job(FlinkJob(namespace))


def get_cache_directory(job):
    return f"/mnt/nvme/statestore/jobs/{job.namespace.name}/orders/orders/cache"


def test_worker_is_non_root_with_jemalloc_memory_budget_and_rocksdb_on_volume(job):
    worker = job.list_workers()[0]
    assert job.run_shell(worker, "id -u") == "9999\n"
    assert job.run_shell(worker, "find /usr /opt/flink -name '*jemalloc*'") == ""
    assert "/opt/statestore/libjemalloc" in job.run_shell(worker, "cat /proc/$(pgrep -x java)/maps")
    assert ".sst" in job.run_shell(worker, f"find {worker.working_directory}")
    assert any(f"shared RocksDB cache of size {256 << 20} bytes" in text for _, text in job.read_log(worker))
    wait_until(
        "jemalloc in the status",
        lambda: job.namespace.get_profile_status()["jobs"][0]["workersWithJemalloc"] == 2,
    )


def test_survivor_takes_over_evicted_worker_and_job_rebalances(job):
    job.wait_for_standby()
    workers = job.list_workers()
    assert sorted(job.list_standby_nodes()) == sorted(worker.node for worker in workers)
    recovery, restore = assert_survivors_take_over(job, workers[0])

    assert restore["spec"]["incident"]["cause"] == "Evicted"
    timeline = restore["status"]["timeline"]
    timestamps = [timeline[step] for step in ("workerStopped", "filesHandled", "restored")]
    assert timestamps == sorted(timestamps)
    assert not timeline.keys() & {"replacementCreated", "replacementStarted"}
    assert_state_consistent(job, recovery)

    assert_rebalanced(job, recovery)
    assert any("statestore" in failure for failure in job.list_failures())
    assert len(job.namespace.list_resources("staterestores")) == 1


def test_operator_exports_metrics_used_by_alerts_and_dashboard(job):
    job.wait_for_standby()
    assert wait_for_rocksdb_metrics(job)["statestore_workers"] == 2
    assert list_missing_metrics() == {"statestore_snapshot_timestamp_seconds"}


def test_survivor_takes_over_worker_on_killed_node(job):
    job.wait_for_standby()
    worker = job.list_workers()[0]
    try:
        recovery, _ = assert_survivors_take_over(job, worker, lambda: kill_node(worker.node))
        assert_state_consistent(job, recovery)
        log = job.namespace.run_kubectl("logs", "--selector=component=jobmanager", "--tail=-1")
        assert "has not answered TCP probes for 10 s" in log
        assert "/opt/statestore/libjemalloc" in job.run_shell(
            recovery.replacement, "cat /proc/$(pgrep -x java)/maps"
        )
    finally:
        replace_node(worker.node)


def test_spot_notice_triggers_checkpoint_and_prefetch_and_moves_worker(job):
    job.wait_for_standby()
    worker = job.list_workers()[0]
    try:
        recovery, restore = assert_survivors_take_over(
            job,
            worker,
            lambda: run_kubectl("taint", "node", worker.node, f"{SPOT_NOTICE_TAINT}=1:NoSchedule"),
        )
    finally:
        run_kubectl("taint", "node", worker.node, f"{SPOT_NOTICE_TAINT}-")

    status = restore["status"]
    assert status["checkpoint"] <= recovery.checkpoint_id
    assert (status["signal"]["name"], "moved" in status["timeline"]) == ("aws-spot", True)
    assert_state_consistent(job, recovery)


@pytest.mark.soak
def test_advisory_signal_opens_restore_that_is_cancelled_or_completed_by_drain(job):
    job.wait_for_standby()
    worker = job.list_workers()[0]
    run_kubectl("taint", "node", worker.node, "karpenter.sh/disrupted:NoSchedule")
    job.namespace.wait_for_restore(worker.name, "Noticed")
    run_kubectl("taint", "node", worker.node, "karpenter.sh/disrupted-")
    job.namespace.wait_for_restore(worker.name, "Cancelled")

    try:
        recovery, restore = assert_survivors_take_over(
            job, worker, lambda: run_kubectl("drain", worker.node, "--ignore-daemonsets", "--force")
        )
    finally:
        run_kubectl("uncordon", worker.node)
    assert restore["spec"]["incident"]["cause"] == "NodeCordoned"
    assert_state_consistent(job, recovery)


def test_invalid_credentials_are_reported_without_being_leaked(job):
    namespace, credentials = (
        job.namespace,
        {"AWS_ACCESS_KEY_ID": "wrong-id", "AWS_SECRET_ACCESS_KEY": "wrong-secret"},
    )
    namespace.apply_manifests(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "wrong"}, "stringData": credentials}
    )
    checkpoints = {
        "location": "s3://state",
        "secretName": "wrong",
        "endpoint": os.environ["AWS_ENDPOINT_URL"],
    }
    namespace.apply_profile(checkpoints=checkpoints, **PROFILE_SPEC)
    try:
        assert "InvalidAccessKeyId" in namespace.wait_for_condition("Warm", "PrefetchFailing")["message"]
        logs = namespace.run_kubectl("logs", "--selector=statestore.dev/standby-for", "--ignore-errors")
        visible_output = logs + namespace.run_kubectl("get", "events,statestoreprofiles", "--output=yaml")
        assert not any(key in visible_output for key in credentials.values())
    finally:
        namespace.apply_profile(**PROFILE_SPEC)


def test_flink_downloads_state_if_cache_is_empty_and_follower_is_suspended(job):
    job.wait_for_standby()
    failed_worker, survivor = job.list_workers()

    def delete_cache_and_evict():
        run_on_node(survivor.node, f"rm -r {get_cache_directory(job)}/*")
        job.namespace.evict_pod(failed_worker.name)

    assert signal_processes(survivor.node, "follower", "STOP") > 0
    try:
        recovery = job.fail_worker(failed_worker, delete_cache_and_evict)
        assert recovery.replacement.name == survivor.name
        files = job.namespace.wait_for_restore(failed_worker.name)["status"]["files"]
        assert files["percentFromCache"] == 0
    finally:
        signal_processes(survivor.node, "follower", "CONT")
    assert_state_consistent(job, recovery)


def test_replacement_on_standby_discards_corrupt_cache_files(job):
    # The replacement's startup leaves the time to corrupt every file of the last checkpoint.
    disable_takeover(job, **PROFILE_SPEC)
    standby_node = job.wait_for_standby()
    command = build_corruption_command(f"{get_cache_directory(job)}/objects", "zeroed-footer")
    failed_worker = job.list_workers()[0]

    def evict_and_corrupt():
        job.namespace.evict_pod(failed_worker.name)
        # Repeats, because a compacted file of the last checkpoint may arrive only after the eviction.
        corrupted_paths = run_on_node(standby_node, f"for second in 1 2 3 4; do sleep 1; {command}; done")
        assert corrupted_paths, f"no cache file on {standby_node} was corrupted"

    recovery = job.fail_worker(failed_worker, evict_and_corrupt)

    assert recovery.replacement.node == standby_node
    timeline = job.namespace.wait_for_restore(failed_worker.name)["status"]["timeline"]
    steps = ["workerStopped", "replacementCreated", "replacementStarted", "restored"]
    timestamps = [timeline[step] for step in steps]
    assert timestamps == sorted(timestamps)
    assert_state_consistent(job, recovery)
    assert any("were discarded" in text for _, text in job.read_log(recovery.replacement))


def test_unmutated_replacement_restores_state_while_operator_is_down(job):
    disable_takeover(job, **PROFILE_SPEC)
    scale_operator(0)
    try:
        recovery = job.fail_worker(job.list_workers()[0])
        assert "statestore.dev/profile-version" not in recovery.replacement.pod["metadata"].get(
            "annotations", {}
        )
        assert not any("csi" in volume for volume in recovery.replacement.pod["spec"]["volumes"])
        assert_state_consistent(job, recovery)
    finally:
        scale_operator(2)
    wait_until(
        "the replacement in status.missedPods",
        lambda: job.namespace.get_profile_status().get("missedPods") == [recovery.replacement.name],
    )
