"""Savepoints that cannot succeed, against real Flink. The job must never restart."""

import pytest
from recovery_checks import start_job
from savepoint_blocking import block_savepoints

from harness.cluster import get_condition, list_objects, run_command, wait_until
from harness.flink import FlinkJob
from harness.job import Workload

pytestmark = pytest.mark.faults
SETTINGS = {
    # The JobManager and the archive Jobs can write this bucket, and only the TaskManagers cannot.
    "kubernetes.taskmanager.entrypoint.args": "-Ds3.bucket.restricted.secret.key=hunter2",
    "execution.checkpointing.timeout": "20s",
    "web.checkpoints.history": 1000,
}


@pytest.fixture(scope="module")
def job(namespace):
    namespace.apply_profile(recovery={"standbyNodes": 0})
    return start_job(FlinkJob(namespace, workload=Workload(key_count=512), settings=SETTINGS, parallelism=1))


def count_savepoints(job):
    return sum(checkpoint["is_savepoint"] for checkpoint in job.fetch_rest_api("/checkpoints")["history"])


def assert_not_restarted(job):
    job.wait_for_checkpoints()
    assert job.list_failures() == []
    assert job.fetch_rest_api("/checkpoints")["counts"]["restored"] == 0


def test_no_savepoint_is_triggered_if_taskmanagers_cannot_write(namespace, job):
    run_command("s5cmd", "mb", "s3://restricted")
    namespace.apply_profile(recovery={"standbyNodes": 0}, snapshots={"location": "s3://restricted/orders"})
    namespace.create_from_example("snapshot", "denied")
    wait_until(
        "a failed attempt",
        lambda: namespace.get_resource("statesnapshot/denied").get("status", {}).get("failures"),
    )

    assert_not_restarted(job)
    assert count_savepoints(job) == 0
    assert get_condition(namespace.get_resource("statesnapshot/denied"), "Ready")["reason"] == "AccessDenied"
    message = namespace.wait_for_condition("Snapshots", "SnapshotFailing")["message"]
    assert job.list_workers()[0].name in message
    assert "403" in message
    assert "hunter2" not in message
    namespace.run_kubectl("delete", "statesnapshot/denied")


def test_timed_out_savepoint_holds_the_schedule_until_a_snapshot_succeeds(namespace, job):
    # A native savepoint would block the upload threads that it shares with checkpoints.
    snapshots = {"location": "s3://backups/orders", "schedule": "* * * * *", "format": "Canonical"}
    with block_savepoints(job):
        # The first scheduled savepoint in a location is triggered only after a successful probe.
        namespace.apply_profile(recovery={"standbyNodes": 0}, snapshots=snapshots)
        message = namespace.wait_for_condition("Snapshots", "ScheduleHeld")["message"]
    assert "Checkpoint expired" in message
    (failed_snapshot,) = namespace.list_resources("statesnapshots")
    assert (failed_snapshot["status"]["phase"], failed_snapshot["status"]["failures"]) == ("Failed", 1)
    assert (
        namespace.get_profile_status()["jobs"][0]["snapshots"]["heldBy"]
        == failed_snapshot["metadata"]["name"]
    )
    assert_not_restarted(job)
    assert count_savepoints(job) == 1

    namespace.run_statestore("snapshot", "orders")
    namespace.wait_for_condition("Snapshots", "OnTime")
    assert "heldBy" not in namespace.get_profile_status()["jobs"][0]["snapshots"]
    assert not [
        uri for uri in list_objects(f"s3://backups/orders/{namespace.name}") if "savepoint-000000-" in uri
    ]
    assert_not_restarted(job)
