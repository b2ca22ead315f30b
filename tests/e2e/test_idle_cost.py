"""An idle job's followers send no request to MinIO, and catch up when the job writes again."""

import json
import os
import uuid

import pytest
from recovery_checks import FAST_SPARK_SETTINGS

from harness.cluster import run_unchecked, wait_until
from harness.flink import FlinkJob
from harness.job import Workload
from harness.namespace import Namespace
from harness.spark import SparkJob

pytestmark = pytest.mark.soak
IDLE_WORKLOAD = Workload(key_count=2048, writes_per_second=0)
TRACE_SECONDS = 20
RESUME_COMMAND = ["--", "touch", "/tmp/resume"]


@pytest.fixture
def namespace():
    namespace = Namespace(f"test-idle-cost-{uuid.uuid4().hex[:6]}")
    yield namespace
    namespace.delete()


def count_follower_requests() -> int:
    """Reads MinIO's request trace for TRACE_SECONDS. Only the followers use the object_store client."""
    trace = run_unchecked(
        *("curl", "--silent", "--fail", "--no-buffer", "--max-time", str(TRACE_SECONDS)),
        *("--aws-sigv4", f"aws:amz:{os.environ['AWS_REGION']}:s3"),
        *("--user", f"{os.environ['AWS_ACCESS_KEY_ID']}:{os.environ['AWS_SECRET_ACCESS_KEY']}"),
        *("--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"),
        f"{os.environ['AWS_ENDPOINT_URL']}/minio/admin/v3/trace?s3=true",
    )
    curl_timeout_code = 28
    assert trace.returncode == curl_timeout_code
    # The timeout can truncate the last line.
    requests = [json.loads(line)["http"]["request"] for line in trace.stdout.split("\n")[:-1] if line.strip()]
    request_count = sum("object_store" in str(request["headers"].get("User-Agent")) for request in requests)
    print(f"{request_count} of {len(requests)} requests in {TRACE_SECONDS} s came from followers")
    return request_count


def list_warm_checkpoints(namespace: Namespace) -> list[int]:
    """Returns each standby's checkpoint, or an empty list unless all of them hold their state."""
    standbys = [
        standby
        for job in namespace.get_profile_status().get("jobs", [])
        for standby in job.get("standbys", [])
    ]
    is_warm = all(standby["percentWarm"] == 100 and standby["size"].endswith("Mi") for standby in standbys)
    return [standby["checkpoint"] for standby in standbys] if is_warm else []


def wait_until_followers_are_idle(namespace: Namespace) -> None:
    wait_until("warm standbys", lambda: list_warm_checkpoints(namespace), 180)
    wait_until("a trace without a follower's request", lambda: count_follower_requests() == 0, 100)


def assert_followers_catch_up(namespace: Namespace, resumed_pods: list[str]) -> None:
    idle_checkpoint = max(list_warm_checkpoints(namespace))
    for pod in resumed_pods:
        namespace.run_kubectl("exec", pod, *RESUME_COMMAND)
    wait_until(
        "a newer checkpoint", lambda: min(list_warm_checkpoints(namespace), default=0) > idle_checkpoint, 60
    )
    assert count_follower_requests() > 0


def test_idle_flink_job_costs_no_request_and_is_restored_from_the_cache(namespace):
    namespace.apply_profile(rocksdb={"incremental": True})
    job = FlinkJob(
        namespace, workload=IDLE_WORKLOAD, settings={"execution.checkpointing.data-inline-threshold": "1kb"}
    )
    job.submit()
    wait_until_followers_are_idle(namespace)
    assert job.wait_for_checkpoints()["id"] > max(list_warm_checkpoints(namespace))

    worker, restart_count = job.list_workers()[0], job.count_restarts()
    namespace.evict_pod(worker.name)
    files = namespace.wait_for_restore(worker.name)["status"]["files"]
    assert files["linkedBytes"] > 0 == files["missedBytes"]
    # Flink's REST API caches the subtasks' state, so it may still show the attempt before the eviction.
    wait_until("the takeover", lambda: job.count_restarts() > restart_count)
    job.wait_for_rebalance()
    wait_until_followers_are_idle(namespace)
    assert_followers_catch_up(namespace, [worker.name for worker in job.list_workers()])


def test_idle_spark_query_costs_no_request(namespace):
    namespace.apply_profile("spark-profile")
    job = SparkJob(
        namespace, workload=IDLE_WORKLOAD, settings=FAST_SPARK_SETTINGS | {"spark.sql.shuffle.partitions": 4}
    )
    job.submit()
    wait_until_followers_are_idle(namespace)
    (driver,) = namespace.list_resources("pods", "--selector=spark-role=driver")
    assert_followers_catch_up(namespace, [driver["metadata"]["name"]])
