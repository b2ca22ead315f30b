"""Setup and assertions that the recovery tests share."""

import uuid

from harness.cluster import wait_until
from harness.flink import FlinkJob, FlinkRecovery
from harness.job import Job, Recovery
from harness.spark import SparkJob

FAST_SPARK_SETTINGS = {
    # With changelogs, a new query has no SSTs until its first snapshot.
    "spark.sql.streaming.stateStore.minDeltasForSnapshot": 2,
    # The optimizing JIT compilers of four new JVMs would use both cores.
    **{f"spark.{role}.extraJavaOptions": "-XX:TieredStopAtLevel=1" for role in ("driver", "executor")},
}


def build_high_availability_settings() -> dict[str, str]:
    return {
        "high-availability.type": "kubernetes",
        "high-availability.storageDir": "s3://state/ha",
        # Flink would derive the job id from the cluster id, so all tests would share a checkpoint directory.
        "$internal.pipeline.job-id": uuid.uuid4().hex,
    }


def start_job(job: Job):
    """Submits `job`, waits until it has written every key, and returns it."""
    job.submit()
    job.wait_until_filled()
    return job


def assert_state_consistent(job: FlinkJob, recovery: Recovery) -> None:
    """Asserts that the job resumed with its state, passes an audit and completes a new checkpoint."""
    # A job that restarted with empty state would also pass the audit.
    assert recovery.offset >= job.workload.key_count
    job.wait_for_audit()
    assert job.wait_for_checkpoints()["id"] > recovery.checkpoint_id


def assert_flink_restored_from_cache(job: FlinkJob, recovery: FlinkRecovery):
    """Asserts that at least 95% of the restored bytes came from the cache. Returns the StateRestore."""
    restore = job.namespace.wait_for_restore(recovery.lost_worker.uid)
    files = restore["status"]["files"]
    cached_bytes = files["linkedBytes"] + files["awaitedBytes"]
    assert cached_bytes >= 0.95 * (cached_bytes + files["missedBytes"])
    # The hook's byte counts must cover the lost state.
    assert cached_bytes >= 0.9 * compute_state_bytes(job, len(recovery.lost_subtasks))
    assert sorted(replacement["name"] for replacement in restore["status"]["replacements"]) == sorted(
        replacement.name for replacement in recovery.replacements
    )
    return restore


def compute_state_bytes(job: FlinkJob, subtask_count: int) -> float:
    """Returns the mean size of the values of `subtask_count` subtasks."""
    return job.workload.key_count * job.workload.value_bytes * subtask_count / job.parallelism


def assert_survivors_take_over(job: FlinkJob, worker, inject_failure=None):
    """Fails `worker`, and asserts that the survivors restore its subtasks from their caches in one restart.

    Returns the recovery and the StateRestore.
    """
    job.wait_for_takeover_status()
    previous_workers, standby_nodes = job.list_subtask_workers(), job.list_standby_nodes()
    recovery = job.fail_worker(worker, inject_failure)

    assert recovery.restart_count == 1
    survivor_uids = {survivor.uid for survivor in previous_workers if survivor.node != worker.node}
    for index, owner in enumerate(recovery.attempt.workers):
        if index in recovery.lost_subtasks:
            assert owner.uid in survivor_uids
            assert owner.node in standby_nodes
        else:
            assert owner.uid == previous_workers[index].uid
    return recovery, assert_flink_restored_from_cache(job, recovery)


def assert_rebalanced(job: FlinkJob, recovery: FlinkRecovery) -> None:
    """Asserts that one restart moves the lost subtasks to new workers, which restore them from the cache."""
    job.wait_for_rebalance()
    attempt = job.wait_for_attempt(recovery.resume_time)
    assert job.count_restarts() == attempt.number == recovery.attempt.number + 1

    survivor_uids = {worker.uid for worker in recovery.attempt.workers}
    moved_subtasks = [index for index, owner in enumerate(attempt.workers) if owner.uid not in survivor_uids]
    assert moved_subtasks == recovery.lost_subtasks
    new_workers = {attempt.workers[index].uid: attempt.workers[index] for index in moved_subtasks}

    def find_byte_counts():
        counts_by_worker = [job.read_hook_byte_counts(worker) for worker in new_workers.values()]
        counts = [sum(column) for column in zip(*counts_by_worker, strict=True)]
        return sum(counts) >= 0.9 * compute_state_bytes(job, len(moved_subtasks)) and counts

    linked_bytes, awaited_bytes, missed_bytes = wait_until(
        "the new workers' hook reports", find_byte_counts, 30
    )
    assert missed_bytes <= 0.05 * (linked_bytes + awaited_bytes + missed_bytes)
    assert min(report["offset"] for report in attempt.first_reports) >= recovery.offset
    job.wait_for_audit()


def disable_takeover(job: FlinkJob, **profile_spec):
    """Applies the profile with `recovery.takeover: false`, and returns the job's `takeover` status."""
    job.wait_for_rebalance()
    recovery_spec = profile_spec.pop("recovery", {}) | {"takeover": False}
    job.namespace.apply_profile(recovery=recovery_spec, **profile_spec)
    return job.wait_for_takeover_status(is_available=False)


def assert_spark_restored_from_cache(job: SparkJob, recovery: Recovery):
    """Asserts that at least 95% of the restored bytes came from the cache, and waits for an audit.

    Returns the StateRestore.
    """
    restore = job.namespace.wait_for_restore(recovery.lost_worker.uid)
    files = restore["status"]["files"]
    cached_bytes = files["linkedBytes"] + files["awaitedBytes"]
    assert cached_bytes >= 0.95 * (cached_bytes + files["missedBytes"])
    # The lost state is at least a third of the keys, and must have been cached before the failure.
    assert files["linkedBytes"] >= 0.25 * job.workload.key_count * job.workload.value_bytes
    assert recovery.replacement.name in [
        replacement["name"] for replacement in restore["status"]["replacements"]
    ]
    assert recovery.offset > job.workload.key_count
    job.wait_for_audit()
    return restore
