"""A Flink job with a spare worker."""

import time

import pytest
from fault_injection import STALLS
from recovery_checks import (
    assert_flink_restored_from_cache,
    assert_state_consistent,
    start_job,
)

from harness.cluster import wait_until
from harness.flink import FlinkJob


@pytest.fixture(scope="module")
def job(namespace):
    namespace.apply_profile(recovery={"spareWorkers": 1})
    return start_job(FlinkJob(namespace, one_worker_per_node=False))


def test_spare_takes_over_on_standby_and_next_spare_uses_another_node(job):
    spare = job.wait_for_spare()
    wait_until(
        "the spare's warm-up",
        lambda: any("ready for a first task" in text for _, text in job.read_log(spare)),
    )
    recovery = job.fail_worker(job.list_busy_workers()[0])

    assert recovery.replacement.name == spare.name
    assert_flink_restored_from_cache(job, recovery)
    assert_state_consistent(job, recovery)
    assert job.wait_for_spare().node != spare.node
    assert len(job.namespace.list_resources("staterestores")) == 1


@pytest.mark.parametrize("stall", STALLS)
def test_five_second_stall_causes_no_failover(job, stall):
    failures = job.list_failures()
    STALLS[stall](job.list_busy_workers()[0].node, 5)
    time.sleep(5)

    job.wait_for_checkpoints()
    assert job.list_failures() == failures
