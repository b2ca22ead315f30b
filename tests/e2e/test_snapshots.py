"""Snapshots of running jobs, and jobs that are restored from them."""

import json
import re
import time

import pytest
import yaml
from recovery_checks import FAST_SPARK_SETTINGS, build_high_availability_settings, start_job
from savepoint_blocking import block_savepoints

from harness.cluster import (
    SYSTEM_NAMESPACE,
    CommandError,
    extract_binary,
    get_condition,
    list_objects,
    run_command,
    run_kubectl,
    wait_until,
)
from harness.flink import FlinkJob
from harness.job import Workload
from harness.namespace import Namespace
from harness.spark import SparkJob

SNAPSHOT_SPEC = {"location": "s3://backups/orders/"}
SCHEDULED_SNAPSHOT_SPEC = SNAPSHOT_SPEC | {"schedule": "* * * * *", "retention": {"count": 1}}
SMALL_WORKLOAD = Workload(key_count=2048)


@pytest.fixture
def namespace(request):
    namespace = Namespace(re.sub("[^a-z0-9]+", "-", request.node.name)[5:55].strip("-"))
    yield namespace
    namespace.delete()


def get_archive_uri(namespace):
    return f"s3://backups/orders/{namespace.name}/orders"


def list_archived_snapshots(namespace):
    return json.loads(
        run_command(extract_binary(), "archive", "list", get_archive_uri(namespace), "--output=json")
    )["snapshots"]


def list_archived_names(namespace):
    return [snapshot["name"] for snapshot in list_archived_snapshots(namespace)]


def get_snapshot_phases(namespace):
    return {
        snapshot["metadata"]["name"]: snapshot.get("status", {}).get("phase")
        for snapshot in namespace.list_resources("statesnapshots")
    }


def take_snapshot(namespace, name, **spec):
    namespace.create_from_example("snapshot", name, **spec)
    return namespace.wait_for_phase(f"statesnapshot/{name}", "Ready")


def kill_operator():
    selector = "--selector=app.kubernetes.io/component=operator"
    output = run_kubectl("--namespace", SYSTEM_NAMESPACE, "delete", "pods", selector, "--force")
    # kubectl also succeeds if the selector matches no pod.
    assert "deleted" in output


def kill_archive_job_pod(namespace):
    """Waits until an archive Job has a pending pod, and force-deletes the pods of all archive Jobs."""
    selector = "--selector=statestore.dev/task-for"
    wait_until(
        "a pending pod of an archive Job",
        lambda: namespace.list_resources("pods", selector, "--field-selector=status.phase=Pending"),
        interval_seconds=0.1,
    )
    assert "deleted" in namespace.run_kubectl("delete", "pods", selector, "--force")


def wait_for_snapshot_rotation(namespace):
    """Waits until retention has expired a scheduled snapshot, and suspends the schedule.

    Returns the name of the latest snapshot.
    """
    first_name = wait_until(
        "a ready snapshot",
        lambda: [name for name, phase in get_snapshot_phases(namespace).items() if phase == "Ready"],
        180,
    )[0]
    wait_until(
        "the expiry of the first snapshot", lambda: first_name not in get_snapshot_phases(namespace), 180
    )
    namespace.run_kubectl(
        "patch", "ssp/orders", "--type=merge", '--patch={"spec": {"snapshots": {"suspend": true}}}'
    )
    wait_until(
        "all snapshots to finish",
        lambda: {"Pending", "Running", None}.isdisjoint(get_snapshot_phases(namespace).values()),
    )
    assert first_name not in list_archived_names(namespace)
    assert not [uri for uri in list_objects(get_archive_uri(namespace)) if first_name in uri]
    latest_name = list(get_snapshot_phases(namespace))[-1]
    wait_until(
        "the latest snapshot in lastSuccess",
        lambda: namespace.get_profile_status()["jobs"][0]["snapshots"].get("lastSuccess") == latest_name,
    )
    namespace.wait_for_condition("Snapshots", "OnTime")
    return latest_name


def delete_job_and_resources(namespace, job, example):
    job.stop()
    job.delete_checkpoints()
    namespace.run_kubectl("delete", "statestoreprofiles,statesnapshots,staterestores", "--all")
    namespace.apply_profile(example, snapshots=SNAPSHOT_SPEC)


def list_sst_uris(job):
    files = json.loads(run_command(extract_binary(), "inspect", job.checkpoint_uri, "--output=json"))["files"]
    return {file["uri"] for file in files if file["kind"] == "sst"}


def get_flink_settings(status):
    return yaml.safe_load(status["snapshot"]["change"])


def assert_restored_from_cache(namespace, job, name="restored"):
    files = namespace.wait_for_phase(f"staterestore/{name}", "Completed")["files"]
    assert files["percentFromCache"] >= 95
    assert files["linkedBytes"] >= 0.9 * job.workload.key_count * job.workload.value_bytes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"schedule": "0 0 */6 * * *"}, "spec.snapshots.schedule.*use 5, without seconds"),
        ({"timeZone": "Berlin"}, "spec.snapshots.timeZone"),
        ({"location": "file:///backups"}, "spec.snapshots.volumeClaim"),
    ],
)
def test_invalid_snapshot_field_is_rejected(namespace, overrides, message):
    with pytest.raises(CommandError, match=message):
        namespace.apply_profile(snapshots=SNAPSHOT_SPEC | overrides)


def test_impossible_restore_reports_its_cause(namespace):
    namespace.apply_profile("spark-profile", snapshots=SNAPSHOT_SPEC)
    target = {"checkpointLocation": "s3a://state/orders/new"}
    with pytest.raises(CommandError, match=r"acceptRewind.*skips"):
        namespace.create_from_example("restore", "unconfirmed", snapshot=target)
    namespace.create_from_example("restore", "early", snapshot=target | {"acceptRewind": True})
    assert (
        "has no complete snapshot"
        in namespace.wait_for_phase("staterestore/early", "Failed")["conditions"][0]["message"]
    )


@pytest.mark.soak
def test_flink_restores_scheduled_snapshot_with_different_parallelism(namespace):
    namespace.apply_profile(snapshots=SCHEDULED_SNAPSHOT_SPEC)
    # Level compaction would also replace the SSTs that this test compares.
    job = start_job(
        FlinkJob(
            namespace, workload=SMALL_WORKLOAD, settings={"state.backend.rocksdb.compaction.style": "FIFO"}
        )
    )
    latest_name = wait_for_snapshot_rotation(namespace)
    # Checkpoints after a snapshot must still reuse the SSTs that the standby has cached.
    job.wait_for_checkpoints()
    initial_ssts = list_sst_uris(job)
    manual_snapshot_time = take_snapshot(namespace, "manual")["takenAt"]
    job.wait_for_checkpoints(2)
    assert initial_ssts & list_sst_uris(job)
    delete_job_and_resources(namespace, job, "profile")

    namespace.create_from_example(
        "restore", "restored", snapshot={"before": manual_snapshot_time, "nodes": 3}
    )
    status = namespace.wait_for_phase("staterestore/restored", "Ready")
    assert status["snapshot"]["id"].startswith(latest_name)
    job = start_job(
        FlinkJob(namespace, workload=SMALL_WORKLOAD, settings=get_flink_settings(status), parallelism=3)
    )
    assert job.wait_for_restored_checkpoint()["external_path"] == status["snapshot"]["folders"][0]
    assert_restored_from_cache(namespace, job)


@pytest.mark.soak
def test_spark_restores_scheduled_snapshot(namespace):
    namespace.apply_profile("spark-profile", snapshots=SCHEDULED_SNAPSHOT_SPEC)
    # With these settings, Spark's maintenance deletes files continuously.
    frequent_maintenance_settings = FAST_SPARK_SETTINGS | {
        "spark.sql.streaming.minBatchesToRetain": 3,
        "spark.sql.streaming.stateStore.maintenanceInterval": "2s",
    }
    job = start_job(SparkJob(namespace, workload=SMALL_WORKLOAD, settings=frequent_maintenance_settings))
    wait_for_snapshot_rotation(namespace)
    delete_job_and_resources(namespace, job, "spark-profile")

    job = SparkJob(namespace, workload=SMALL_WORKLOAD, settings=FAST_SPARK_SETTINGS)
    namespace.create_from_example(
        "restore",
        "restored",
        snapshot={"checkpointLocation": job.checkpoint_uri.replace("s3:", "s3a:"), "acceptRewind": True},
    )
    namespace.wait_for_phase("staterestore/restored", "Ready")
    start_job(job).wait_for_audit()
    (snapshot,) = list_archived_snapshots(namespace)
    assert job.batches[0].spark["batchId"] == snapshot["parts"][0][1] + 1
    assert_restored_from_cache(namespace, job)
    job.wait_for_standby()


@pytest.mark.soak
def test_heap_to_rocksdb_migration_survives_killed_operator_and_archive_jobs(namespace):
    namespace.apply_profile(snapshots=SNAPSHOT_SPEC)
    job = start_job(FlinkJob(namespace, workload=SMALL_WORKLOAD, settings={"state.backend.type": "hashmap"}))
    wait_until(
        "the first prune",
        lambda: namespace.list_resources(
            "pods", "--field-selector=status.phase=Succeeded", "-lstatestore.dev/task-for"
        ),
    )
    namespace.create_from_example("snapshot", "canonical", format="Canonical")
    namespace.wait_for_phase("statesnapshot/canonical", "Running")
    kill_operator()
    kill_archive_job_pod(namespace)
    kill_operator()
    namespace.wait_for_phase("statesnapshot/canonical", "Ready")
    assert len([uri for uri in list_objects(get_archive_uri(namespace)) if uri.endswith("_metadata")]) == 1
    job.stop()

    namespace.create_from_example("restore", "restored", snapshot={"name": "canonical"})
    kill_archive_job_pod(namespace)
    kill_operator()
    job = start_job(
        FlinkJob(
            namespace,
            workload=SMALL_WORKLOAD,
            settings=get_flink_settings(namespace.wait_for_phase("staterestore/restored", "Ready")),
        )
    )
    assert job.wait_for_restored_checkpoint()["is_savepoint"]
    assert "RocksDB" in job.fetch_rest_api("/checkpoints/config")["state_backend"]
    namespace.wait_for_phase("staterestore/restored", "Completed")


@pytest.mark.soak
def test_savepoint_survives_jobmanager_failure_and_errors_report_their_cause(namespace):
    namespace.apply_profile(snapshots=SNAPSHOT_SPEC)
    job = start_job(FlinkJob(namespace, workload=SMALL_WORKLOAD, settings=build_high_availability_settings()))
    job.wait_for_checkpoints()
    with block_savepoints(job):
        namespace.create_from_example("snapshot", "interrupted")
        wait_until(
            "the savepoint to start",
            lambda: "Writing" in json.dumps(namespace.get_resource("statesnapshot/interrupted")),
            interval_seconds=0.2,
        )
        namespace.run_kubectl("delete", "pods", "--selector=component=jobmanager", "--force")
    wait_for_failure_message(namespace, "JobManager of orders does not respond")
    namespace.wait_for_phase("statesnapshot/interrupted", "Ready", 240)
    assert (
        len({uri.split("/")[-2] for uri in list_objects(get_archive_uri(namespace)) if "/savepoint-" in uri})
        == 1
    )

    namespace.apply_profile(snapshots={"location": "s3://missing/orders"})
    wait_for_failure_message(namespace, "the bucket does not exist")
    secret = namespace.get_resource("secret/s3-credentials")
    namespace.apply_manifests(
        secret | {"metadata": {"name": "wrong"}, "stringData": {"AWS_SECRET_ACCESS_KEY": "hunter2"}}
    )
    namespace.apply_profile(snapshots=SNAPSHOT_SPEC | {"secretName": "wrong"})
    assert "hunter2" not in wait_for_failure_message(namespace, "SignatureDoesNotMatch")


def wait_for_failure_message(namespace, cause):
    def find_message():
        message = get_condition(namespace.get_profile(), "Snapshots").get("message", "")
        return cause in message and message

    return wait_until(cause, find_message, 60)


@pytest.mark.soak
def test_rewound_query_writes_repeated_batches_to_new_file_sink(namespace):
    namespace.apply_profile("spark-profile", snapshots=SNAPSHOT_SPEC, recovery={"standbyNodes": 0})

    def submit_query(sink, restore_name=None):
        settings = FAST_SPARK_SETTINGS | {
            "spark.test.output": f"s3a://state/{sink}",
            "spark.executor.instances": 1,
            "spark.sql.shuffle.partitions": 1,
        }
        job = SparkJob(namespace, settings=settings, main_class="FileSinkQuery")
        if restore_name:
            checkpoint_location = job.checkpoint_uri.replace("s3:", "s3a:")
            request = {"checkpointLocation": checkpoint_location, "acceptRewind": True, "nodes": 0}
            request["fileSinks"] = [{"path": f"s3a://state/{sink}"}]
            namespace.create_from_example("restore", restore_name, snapshot=request)
            namespace.wait_for_phase(f"staterestore/{restore_name}", "Ready")
        job.submit()
        return job

    def read_sink_rows(sink):
        files = [uri for uri in list_objects(f"s3://state/{sink}") if uri.endswith(".csv")]
        return sorted(int(row) for uri in files for row in run_command("s5cmd", "cat", uri).split())

    job = submit_query("old-sink")
    job.wait_for_batch("a batch", bool)
    take_snapshot(namespace, "early")
    time.sleep(8)
    job.stop()
    written_rows = read_sink_rows("old-sink")
    (snapshot,) = list_archived_snapshots(namespace)
    repeated_rows = list(range(snapshot["parts"][0][1] + 1, written_rows[-1]))
    assert len(repeated_rows) > 2

    job = submit_query("new-sink", "safe")
    # The sink compacts its log after every ten batches.
    job.wait_for_batch(
        "the repeated batches", lambda batch: batch.offset > max(written_rows[-1], repeated_rows[0] + 11)
    )
    namespace.wait_for_phase("staterestore/safe", "Completed")
    job.stop()
    assert read_sink_rows("new-sink")[: len(repeated_rows)] == repeated_rows
