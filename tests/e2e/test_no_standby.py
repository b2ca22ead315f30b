"""A Flink job that has no standby, downloads with s5cmd and keeps RocksDB outside the statestore volume."""

import pytest
from recovery_checks import assert_flink_restored_from_cache, assert_state_consistent, start_job

from harness.cluster import wait_until
from harness.flink import FlinkJob
from harness.job import InconsistentStateError

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def job(namespace):
    namespace.apply_profile(recovery={"standbyNodes": 0, "takeover": False})
    settings = {"s3.s5cmd.path": "/usr/local/bin/s5cmd", "state.backend.rocksdb.localdir": "/tmp/rocksdb"}
    return start_job(FlinkJob(namespace, settings=settings))


def test_follower_fetches_state_for_replacement_on_cold_node(job):
    job.wait_for_checkpoints()

    def list_follower_nodes():
        followers = job.namespace.list_resources("jobs", "--selector=statestore.dev/standby-for")
        return sorted(follower["metadata"]["annotations"]["statestore.dev/node"] for follower in followers)

    worker_nodes = sorted(worker.node for worker in job.list_workers())
    wait_until("followers on exactly the workers' nodes", lambda: list_follower_nodes() == worker_nodes)
    assert job.list_standby_nodes() == []
    recovery = job.fail_worker(job.list_workers()[0])

    assert_flink_restored_from_cache(job, recovery)
    assert_state_consistent(job, recovery)


def test_audit_fails_if_state_does_not_match_offsets(job):
    """The other recovery tests rely on the audit being able to fail."""
    checkpoint = job.stop()
    mismatched_workload = job.workload._replace(value_bytes=job.workload.value_bytes + 8)
    mismatched_job = FlinkJob(
        job.namespace, workload=mismatched_workload, settings={"execution.state-recovery.path": checkpoint}
    )
    mismatched_job.submit()
    with pytest.raises(InconsistentStateError):
        mismatched_job.wait_for_audit()
