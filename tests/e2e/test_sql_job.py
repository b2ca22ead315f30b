"""A Flink SQL job on full nodes recovers on its surviving TaskManagers, and its output stays exact."""

import pytest

from harness.cluster import kill_node, replace_node, run_kubectl, wait_until
from harness.flink_sql import INITIAL_ORDER_COUNT, NOTE_BYTES, FlinkSqlJob, OrderProducer, check_output
from harness.kafka import run_broker
from harness.namespace import Namespace

pytestmark = pytest.mark.soak

NODES = ("n1", "n2", "n3")
PARALLELISM = 6


@pytest.fixture
def broker_address(tmp_path):
    with run_broker(tmp_path) as address:
        yield address


@pytest.fixture(params=["default", "adaptive"])
def job(request, broker_address):
    """A job that is not submitted yet."""
    namespace = Namespace(f"sql-job-{request.param}")
    try:
        namespace.apply_profile()
        settings = {
            "jobmanager.scheduler": request.param,
            "execution.checkpointing.interval": "5s",
            # A node has room for one TaskManager and for statestore's pods, but not for a second TaskManager.
            "kubernetes.taskmanager.cpu.amount": round(0.6 * get_allocatable_cores(namespace), 1),
            "kubernetes.taskmanager.cpu.limit-factor": 2,
        }
        yield FlinkSqlJob(
            namespace,
            broker_address=broker_address,
            parallelism=PARALLELISM,
            settings=settings,
            one_worker_per_node=False,
        )
    finally:
        namespace.delete()


def get_allocatable_cores(namespace):
    """Returns the core count of a node. The sandbox's nodes all report the cores of this machine."""
    return int(namespace.get_resource("node", NODES[0])["status"]["allocatable"]["cpu"])


def get_job_status(job):
    return next(iter(job.namespace.get_profile_status().get("jobs", [])), {})


def get_reserve_slots_in_use(job):
    return get_job_status(job).get("takeover", {}).get("reserveSlotsInUse")


def wait_for_one_task_manager_per_node(job):
    """Waits until the job runs at full parallelism on every node, and returns that execution."""
    execution = job.wait_for_execution(
        f"parallelism {PARALLELISM} on {len(NODES)} TaskManagers",
        lambda execution: (execution.parallelism, len(execution.task_managers)) == (PARALLELISM, len(NODES)),
    )
    busy_nodes = [worker.node for worker in job.list_workers() if worker.name in execution.task_managers]
    assert sorted(busy_nodes) == list(NODES)
    return execution


def wait_for_warm_replicas(job):
    """Waits until every reserve slot is free, and every node has its replicas of a new checkpoint."""
    checkpoint_id = job.wait_for_checkpoints()["id"]

    def is_ready_for_takeover():
        status = get_job_status(job)
        takeover = status.get("takeover", {})
        warm_standbys = [
            standby
            for standby in status.get("standbys", [])
            if standby["percentWarm"] == 100 and standby.get("checkpoint", 0) >= checkpoint_id
        ]
        return (
            takeover.get("available")
            and takeover["reserveSlotsInUse"] == 0
            and sorted(standby["node"] for standby in warm_standbys) == list(NODES)
            and sum(standby.get("partitions", 0) for standby in warm_standbys) >= PARALLELISM
        )

    wait_until(f"free reserve slots and warm replicas of checkpoint {checkpoint_id}", is_ready_for_takeover)


def get_worker_on_node(job, node):
    (worker,) = [worker for worker in job.list_workers() if worker.node == node]
    return worker


def assert_takeover(job, previous, lost_worker):
    """Asserts that the survivors of the execution `previous` restore from the cache, in one restart."""
    execution = job.wait_for_execution(
        f"a restart without {lost_worker.name}",
        lambda execution: execution.restart_count > previous.restart_count,
    )
    assert execution.parallelism == PARALLELISM
    assert execution.task_managers == previous.task_managers - {lost_worker.name}
    assert execution.restart_count == previous.restart_count + 1

    files = job.namespace.wait_for_restore(lost_worker.name)["status"]["files"]
    assert files["percentFromCache"] >= 95
    # The byte counts must cover the lost state, which is about a third of the orders.
    assert files["linkedBytes"] + files["awaitedBytes"] >= 0.25 * INITIAL_ORDER_COUNT * NOTE_BYTES
    wait_until("a reserve slot in use", lambda: get_reserve_slots_in_use(job))

    job.wait_for_checkpoints()
    assert job.find_execution() == execution
    return execution


def test_survivors_take_over_drained_and_killed_nodes_with_exact_output(job):
    producer = OrderProducer(job.broker_address)
    with producer.keep_writing():
        job.submit()
        wait_for_one_task_manager_per_node(job)
        job.wait_for_initial_orders()
        wait_for_warm_replicas(job)
        initial = wait_for_one_task_manager_per_node(job)

        drained_worker = get_worker_on_node(job, "n1")
        try:
            run_kubectl("drain", "n1", "--ignore-daemonsets", "--delete-emptydir-data", "--force")
            assert_takeover(job, initial, drained_worker)
        finally:
            run_kubectl("uncordon", "n1")

        rebalanced = wait_for_one_task_manager_per_node(job)
        assert rebalanced.restart_count == initial.restart_count + 2
        wait_for_warm_replicas(job)
        assert job.find_execution() == rebalanced

        killed_worker = get_worker_on_node(job, "n2")
        kill_node("n2")
        try:
            assert_takeover(job, rebalanced, killed_worker)
        finally:
            replace_node("n2")

    check_output(job.broker_address, producer)
