"""A Flink job whose profile does not set `rocksdb.incremental`."""

import pytest
from recovery_checks import start_job

from harness.cluster import get_condition, wait_until
from harness.flink import FlinkJob
from harness.job import Workload


@pytest.mark.soak
def test_job_keeps_full_checkpoints_and_gets_advice_instead_of_a_standby(namespace):
    namespace.apply_profile(rocksdb={"incremental": None})
    job = start_job(FlinkJob(namespace, workload=Workload(key_count=1024), parallelism=1))

    namespace.wait_for_condition("Warm", "FullCheckpoints")
    assert "rocksdb.incremental: true" in get_condition(namespace.get_profile(), "JobsConfigured")["message"]
    latest = job.fetch_rest_api("/checkpoints")["latest"]["completed"]
    assert latest["checkpointed_size"] == latest["state_size"]
    wait_until(
        "the deletion of the follower Job",
        lambda: not namespace.list_resources("jobs", "--selector=statestore.dev/standby-for"),
    )
