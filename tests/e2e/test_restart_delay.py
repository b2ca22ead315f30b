"""Flink's restart delay for a job that always fails. test_faults.py covers it for worker failures."""

from itertools import pairwise

import pytest

from harness.cluster import wait_until
from harness.flink import FlinkJob

pytestmark = pytest.mark.faults


def test_job_that_always_fails_backs_off_as_without_a_profile(namespace):
    namespace.apply_profile()
    job = FlinkJob(namespace, main_class="AlwaysFailing", parallelism=1)
    job.submit()

    def list_failure_intervals():
        entries = job.fetch_rest_api("/exceptions?maxExceptions=100")["exceptionHistory"]["entries"]
        failure_times = sorted(entry["timestamp"] / 1000 for entry in entries)
        return len(failure_times) >= 8 and [later - earlier for earlier, later in pairwise(failure_times)]

    intervals = wait_until("eight failures", list_failure_intervals, 180)
    # Flink's delays start at 1 s and grow by half, so the seventh is 11.4 s, with a jitter of 10%.
    assert min(intervals) >= 1
    assert max(intervals) >= 10
