"""Injects faults around each engine's self-checking job.

After each fault the job must be running with consistent state. After the last, no Job, mount or directory may
remain.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fault_injection import PROCESS_PATTERNS, corrupt_files, drop_pod_traffic, signal_processes, suspend_jvms
from recovery_checks import FAST_SPARK_SETTINGS, assert_survivors_take_over, disable_takeover, start_job

from harness.cluster import (
    SYSTEM_NAMESPACE,
    install_statestore,
    kill_node,
    remove_node,
    run_cluster_script,
    run_kubectl,
    run_on_node,
    wait_for_leader,
    wait_for_statestore,
    wait_until,
)
from harness.flink import FlinkJob
from harness.job import Workload
from harness.namespace import Namespace
from harness.spark import SparkJob, get_executor_id

pytestmark = pytest.mark.faults
NODES = ("n1", "n2", "n3")
WORKLOAD = Workload(key_count=4096)
OUTAGE_SECONDS = 15
# Preemptions in quick succession leave no time to warm a standby, so this is below the 95% of other tests.
MIN_CACHED_SHARE = 0.5


@pytest.fixture(scope="module", params=["flink", "spark"])
def job(request):
    namespace = Namespace(f"faults-{request.param}")
    if request.param == "flink":
        namespace.apply_profile()
        yield start_job(FlinkJob(namespace, workload=WORKLOAD))
    else:
        namespace.apply_profile("spark-profile")
        yield start_job(
            SparkJob(
                namespace,
                workload=WORKLOAD,
                settings=FAST_SPARK_SETTINGS | {"spark.sql.shuffle.partitions": 4},
            )
        )
    namespace.delete()
    wait_until("the deletion of all Jobs and pods", lambda: not namespace.list_resources("jobs,pods"))
    count_mounts_script = "grep -c kubernetes.io~csi /proc/mounts || true"
    wait_until(
        "all CSI volumes to be unmounted",
        lambda: all(run_on_node(node, count_mounts_script) == "0\n" for node in NODES),
    )
    wait_until(
        "the deletion of the namespace's directory on every node",
        lambda: (
            not any(
                run_on_node(node, f"ls -d {get_namespace_directory(namespace)} 2>/dev/null || true")
                for node in NODES
            )
        ),
    )


@pytest.fixture(scope="module", autouse=True)
def _short_retention():
    install_statestore("agent.cacheRetentionSeconds=10")


@pytest.fixture(autouse=True)
def _healthy_job(job):
    job.wait_for_standby()
    initial_url = job.url if isinstance(job, FlinkJob) else None
    yield
    wait_for_statestore()
    job.wait_for_standby(240)
    if not isinstance(job, FlinkJob):
        job.wait_for_audit()
        assert job.batches[-1].offset > WORKLOAD.key_count
    elif job.url == initial_url and job.count_restarts() == 0:
        # A stall restarts nothing, so if such a test runs first, the job has no restored checkpoint.
        job.wait_for_audit()
    else:
        job.wait_for_restored_checkpoint()
    wait_until(
        "every StateRestore to finish",
        lambda: list_restore_phases(job.namespace) <= {"Completed", "Cancelled"},
    )


def list_restore_phases(namespace):
    return {restore.get("status", {}).get("phase") for restore in namespace.list_resources("staterestores")}


def get_namespace_directory(namespace):
    return f"/mnt/nvme/statestore/jobs/{namespace.name}"


def kill_component(component):
    """Kills the operator's leader, or `component` on every node, which includes the recovery's node."""
    if component == "operator":
        run_kubectl(
            "--namespace", SYSTEM_NAMESPACE, "delete", "pod", wait_for_leader()["metadata"]["name"], "--force"
        )
    elif component == "follower":
        # Followers run only on some nodes, and the previous test may have killed them all.
        wait_until(
            "a follower process to kill",
            lambda: sum(signal_processes(node, component, "KILL") for node in NODES),
            timeout_seconds=60,
            interval_seconds=0.2,
        )
    else:
        for node in NODES:
            assert signal_processes(node, component, "KILL") > 0, f"no {component} process runs on {node}"


@pytest.mark.parametrize("job", ["flink"], indirect=True)
@pytest.mark.parametrize("fault", ["operator", "follower", "replacement", "store"])
def test_flink_rebalances_despite_fault_after_takeover(job, fault):
    previous_uids = {worker.uid for worker in job.list_workers()}
    recovery, _ = assert_survivors_take_over(job, job.list_workers()[0])
    if fault == "replacement":
        (replacement, *_) = wait_until(
            "the replacement pod",
            lambda: [worker for worker in job.list_workers() if worker.uid not in previous_uids],
            interval_seconds=0.2,
        )
        job.namespace.run_kubectl("delete", "pod", replacement.name)
    elif fault == "store":
        run_cluster_script("inject-outage", "store", "down", str(OUTAGE_SECONDS))
    else:
        kill_component(fault)

    job.wait_for_rebalance(300)
    owner_uids = {worker.uid for worker in job.list_subtask_workers()}
    assert len(owner_uids) == 2
    assert owner_uids & previous_uids == {recovery.replacement.uid}


@pytest.mark.parametrize("component", ["operator", *PROCESS_PATTERNS])
@pytest.mark.parametrize("phase", ["notice", "restore", "refill"])
def test_job_recovers_when_component_is_killed(job, component, phase):
    worker = job.list_workers()[0]

    def inject_failure():
        if phase == "notice":
            run_kubectl("cordon", worker.node)
            job.namespace.wait_for_restore(worker.name, "Noticed")
            kill_component(component)
        job.namespace.evict_pod(worker.name)
        if phase == "restore":
            time.sleep(1)
            kill_component(component)

    try:
        job.fail_worker(worker, inject_failure, 300)
    finally:
        run_kubectl("uncordon", worker.node)
    if phase == "refill":
        kill_component(component)
        time.sleep(3)


@pytest.mark.parametrize("fault", ["worker-paused", "coordinator-paused", "coordinator-partitioned"])
def test_long_stall_fails_no_worker(job, fault):
    workers = job.list_workers()
    # The exception history keeps only 16 entries, so its length does not show a new failure.
    restart_count = job.count_restarts() if isinstance(job, FlinkJob) else 0
    node = workers[0].node if fault == "worker-paused" else "n0"
    if fault == "coordinator-partitioned":
        selector = "component=jobmanager" if isinstance(job, FlinkJob) else "spark-role=driver"
        (coordinator,) = job.namespace.list_resources("pods", f"--selector={selector}")
        # TCP retransmits after 0.2 s and then doubles the delay, so this stalls connections for 26 s.
        drop_pod_traffic(node, 20, match=f"-d {coordinator['status']['podIP']}")
    else:
        suspend_jvms(node, 30)

    if isinstance(job, FlinkJob):
        job.wait_for_checkpoints(3)
        assert job.count_restarts() == restart_count
    else:
        job.wait_for_audit()
        assert set(job.wait_for_batch("a batch", bool).executors) == set(map(get_executor_id, workers))
    assert [worker.name for worker in job.list_workers()] == [worker.name for worker in workers]


@pytest.mark.parametrize("server", ["api", "store"])
@pytest.mark.parametrize("mode", ["down", "slow", "503"])
def test_job_recovers_during_server_outage(job, server, mode):
    worker = job.list_workers()[0]

    def inject_failure():
        job.namespace.evict_pod(worker.name)
        response_log = run_cluster_script("inject-outage", server, mode, str(OUTAGE_SECONDS))
        assert bool(response_log) == (mode == "503")
        job.reconnect()

    job.fail_worker(worker, inject_failure, 300)


@pytest.mark.parametrize("corruption", ["truncated", "flipped"])
def test_job_recovers_from_corrupt_cache_files(job, corruption):
    def inject_failure():
        cache_directory = f"{get_namespace_directory(job.namespace)}/orders/orders/cache/objects"
        assert sum(corrupt_files(node, cache_directory, corruption, "-links 1") for node in NODES)
        job.namespace.evict_pod(worker.name)

    worker = job.list_workers()[0]
    job.fail_worker(worker, inject_failure, 300)


@pytest.mark.parametrize("job", ["flink"], indirect=True)
def test_job_recovers_from_corrupt_local_files_of_surviving_worker(job):
    failed_worker, survivor = job.list_workers()

    def inject_failure():
        pod_directory = (
            f"{get_namespace_directory(job.namespace)}/orders/orders/pods/{survivor.pod['metadata']['uid']}"
        )
        # Selects SSTs that are linked into Flink's local recovery copy and old enough to have been uploaded.
        # Just after a compaction there may be none.
        find_conditions = ["-name '*.sst'", "-links +1", "-mmin +0.09"]
        wait_until(
            "an SST to corrupt",
            lambda: corrupt_files(survivor.node, pod_directory, "flipped", *find_conditions),
        )
        job.namespace.evict_pod(failed_worker.name)

    def count_corruption_failures():
        return sum("checksum mismatch" in failure for failure in job.list_failures())

    initial_count = count_corruption_failures()
    job.fail_worker(failed_worker, inject_failure, 300)
    wait_until("RocksDB to detect the corruption", lambda: count_corruption_failures() > initial_count)


def test_job_recovers_when_standby_and_worker_nodes_are_killed_together(job):
    worker, other_worker = job.list_workers()
    # Each worker's replica is on the other worker's node.
    nodes = [worker.node, other_worker.node]

    def inject_failure():
        for node in nodes:
            kill_node(node)
        for node in nodes:
            remove_node(node)
            run_cluster_script("start-node", node.removeprefix("n"))

    job.fail_worker(worker, inject_failure, 400)


def sum_restored_bytes(namespace, lost_pod_names):
    """Returns the cached and the total bytes of the StateRestores that cover any of `lost_pod_names`."""
    restores = {
        restore["metadata"]["name"]: restore
        for name in lost_pod_names
        for restore in namespace.list_restores(name)
    }
    # A restore has no `files` if the lost worker held no state, as a new Spark executor may.
    statuses = [restore.get("status", {}) for restore in restores.values()]
    file_counts = [status["files"] for status in statuses if status.get("files")]
    cached_bytes = sum(files["linkedBytes"] + files["awaitedBytes"] for files in file_counts)
    return cached_bytes, cached_bytes + sum(files["missedBytes"] for files in file_counts)


def test_job_recovers_from_thirty_random_preemptions(job):
    rng, lost_pod_names = random.Random(30), []
    for _ in range(30):
        wait_until("two workers", lambda: len(job.list_workers()) == 2)
        time.sleep(rng.uniform(0, 3))
        # A Flink replacement runs no subtask before the rebalance.
        worker = rng.choice(job.list_busy_workers())
        job.fail_worker(worker, None, 300)
        lost_pod_names.append(worker.name)
    if isinstance(job, FlinkJob):
        # Flink's default restart delay would have grown to one minute.
        timestamps_ms = job.fetch_rest_api()["timestamps"]
        assert timestamps_ms["RUNNING"] - timestamps_ms["RESTARTING"] < 30_000

    cached_bytes, total_bytes = sum_restored_bytes(job.namespace, lost_pod_names)
    print(f"{cached_bytes} of {total_bytes} restored bytes came from the cache")
    assert total_bytes >= WORKLOAD.key_count * WORKLOAD.value_bytes
    assert cached_bytes >= MIN_CACHED_SHARE * total_bytes


# Runs last, because it leaves a Flink job without takeover.
def test_job_recovers_when_standby_disk_is_full(job):
    if isinstance(job, FlinkJob):
        # Moves the replicas to the empty node, whose full disk fails no running worker.
        disable_takeover(job)
        job.wait_for_standby()
    (node,) = set(NODES) - {worker.node for worker in job.list_workers()}
    run_on_node(
        node, "fallocate -l $(($(df -B1 --output=avail /mnt/nvme | tail -1) - 1048576)) /mnt/nvme/filler"
    )
    with ThreadPoolExecutor() as pool:
        # Simulates another tenant's file, which its owner deletes after 40 s.
        cleanup = pool.submit(lambda: (time.sleep(40), run_on_node(node, "rm /mnt/nvme/filler")))
        time.sleep(5)
        job.fail_worker(job.list_workers()[0], None, 300)
        cleanup.result()
