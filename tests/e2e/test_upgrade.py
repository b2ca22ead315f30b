"""Upgrades statestore from the last release while a job runs."""

from pathlib import Path

import pytest
from recovery_checks import (
    FAST_SPARK_SETTINGS,
    assert_flink_restored_from_cache,
    assert_spark_restored_from_cache,
    assert_state_consistent,
    start_job,
)

from harness.cluster import REPO, install_statestore, run_command, wait_until
from harness.flink import FlinkJob
from harness.namespace import Namespace
from harness.spark import SparkJob

pytestmark = pytest.mark.upgrade


@pytest.fixture
def released_namespace(request):
    """A namespace in a cluster that runs the released chart and image."""
    chart = Path(run_command(REPO / "tests/sandbox/images", "released-chart").strip())
    install_statestore("image.tag=released", chart=chart)
    namespace = Namespace(f"released-{request.node.name.split('_')[1]}")
    yield namespace
    namespace.delete()
    install_statestore()


def upgrade_statestore(job):
    """Upgrades to the current build, and asserts that the workers keep running and the followers are replaced."""

    def list_follower_images():
        pods = job.namespace.list_resources("pods", "--selector=statestore.dev/standby-for")
        images = {container["image"] for pod in pods for container in pod["spec"]["containers"]}
        return {image for image in images if image.startswith("statestore:")}

    def list_worker_uids():
        return [worker.pod["metadata"]["uid"] for worker in job.list_workers()]

    job.wait_for_standby()
    assert list_follower_images() == {"statestore:released"}
    worker_uids = list_worker_uids()
    install_statestore()
    wait_until("the followers to be replaced", lambda: list_follower_images() == {"statestore:sandbox"})
    job.wait_for_standby()
    assert list_worker_uids() == worker_uids


def test_flink_job_survives_upgrade_and_eviction(released_namespace):
    released_namespace.apply_profile()
    job = start_job(FlinkJob(released_namespace))
    upgrade_statestore(job)
    assert job.list_failures() == []
    # The released version's pods have no reserve slots, so the job waits for a replacement pod.
    assert job.wait_for_takeover_status(is_available=False)["reason"]
    released_namespace.wait_for_condition("PodsCurrent", "Outdated")
    workers = job.list_workers()
    assert {worker.name for worker in workers} <= set(released_namespace.get_profile_status()["outdatedPods"])
    standby_node = job.wait_for_standby()
    recovery = job.fail_worker(workers[0])
    assert recovery.replacement.node == standby_node
    assert_state_consistent(job, recovery)
    assert_flink_restored_from_cache(job, recovery)


def test_spark_job_survives_upgrade_and_eviction(released_namespace):
    released_namespace.apply_profile("spark-profile")
    job = start_job(SparkJob(released_namespace, settings=FAST_SPARK_SETTINGS))
    upgrade_statestore(job)
    assert_spark_restored_from_cache(job, job.fail_worker(job.list_workers()[0]))
