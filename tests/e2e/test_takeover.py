"""Flink's takeover and rebalance in the cases that test_recovery.py omits.

The tests of a class share one job and run in order.
"""

import time
from collections import Counter
from contextlib import contextmanager

import pytest
from recovery_checks import (
    assert_flink_restored_from_cache,
    assert_rebalanced,
    assert_state_consistent,
    assert_survivors_take_over,
    build_high_availability_settings,
    compute_state_bytes,
    disable_takeover,
    start_job,
)

from harness.cluster import kill_node, replace_node, run_kubectl, run_on_node, wait_until
from harness.flink import ADAPTIVE_SCHEDULER, FlinkJob
from harness.job import Workload
from harness.namespace import Namespace

pytestmark = pytest.mark.soak
WORKLOAD = Workload(key_count=4096)


@contextmanager
def run_job(name, **job_fields):
    """Yields a job with the default profile and warm replicas, in a namespace of its own."""
    namespace = Namespace(f"takeover-{name}")
    try:
        namespace.apply_profile()
        job = start_job(FlinkJob(namespace, workload=WORKLOAD, **job_fields))
        job.wait_for_standby()
        yield job
    finally:
        namespace.delete()


@contextmanager
def uncordon_on_exit(*nodes):
    try:
        yield
    finally:
        run_kubectl("uncordon", *nodes)


def list_active_pods(job):
    pods = job.namespace.list_resources("pods", "--field-selector=status.phase=Running")
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def is_follower(pod):
    (container, *_) = pod["spec"]["containers"]
    return "prefetch" in container.get("command", []) + container.get("args", [])


def get_follower_identities(job):
    """Returns the pod uid and the restart count of each node's follower."""
    return {
        pod["spec"]["nodeName"]: (
            pod["metadata"]["uid"],
            pod["status"]["containerStatuses"][0]["restartCount"],
        )
        for pod in list_active_pods(job)
        if is_follower(pod)
    }


def count_replicas(job):
    return sum(standby.get("partitions", 0) for standby in job.get_status().get("standbys", []))


def wait_for_reserve_slots(job, expected_count):
    wait_until(
        f"takeover.reserveSlotsInUse to be {expected_count}",
        lambda: job.get_status().get("takeover", {}).get("reserveSlotsInUse") == expected_count,
    )


def test_adaptive_scheduler_takes_over_and_rebalances_without_rescale():
    with run_job("adaptive", settings=ADAPTIVE_SCHEDULER) as job:
        # A rescale would add a restart to the takeover or to the rebalance.
        recovery, _ = assert_survivors_take_over(job, job.list_workers()[0])
        assert job.fetch_rest_api()["vertices"][-1]["parallelism"] == job.parallelism
        assert_state_consistent(job, recovery)
        assert_rebalanced(job, recovery)


def test_node_with_two_task_managers_of_two_slots_is_taken_over_in_one_restart():
    with run_job("slots", settings={"taskmanager.numberOfTaskSlots": 2}, parallelism=8) as job:
        workers = job.list_workers()
        ((node, worker_count),) = Counter(worker.node for worker in workers).most_common(1)
        assert worker_count == 2
        worker = next(worker for worker in workers if worker.node == node)

        with uncordon_on_exit(node):
            recovery, restore = assert_survivors_take_over(job, worker, lambda: job.drain_node(node))
            assert len(recovery.lost_subtasks) == 4
            assert restore["status"]["files"]["percentFromCache"] >= 99
            # The spread constraint leaves the replacements no node until `node` is uncordoned.
            wait_for_reserve_slots(job, 4)
            assert_state_consistent(job, recovery)
            assert job.count_restarts() == recovery.attempt.number
        assert_rebalanced(job, recovery)
        wait_for_reserve_slots(job, 0)


def test_rebalance_does_not_count_against_restart_strategy():
    settings = {
        "restart-strategy.type": "fixed-delay",
        "restart-strategy.fixed-delay.attempts": 1,
        "restart-strategy.fixed-delay.delay": "1s",
    }
    with run_job("fixed-delay", settings=settings) as job:
        recovery, _ = assert_survivors_take_over(job, job.list_workers()[0])
        assert_rebalanced(job, recovery)
        assert job.count_restarts() == 2
        assert_state_consistent(job, recovery)


def test_single_task_manager_gets_replica_and_placeholder_on_empty_node():
    with run_job("single", parallelism=1) as job:
        (worker,), (standby_node,) = job.list_workers(), job.list_standby_nodes()
        assert standby_node != worker.node

        def list_placeholders():
            pods = [pod for pod in list_active_pods(job) if pod["spec"]["nodeName"] == standby_node]
            return [pod for pod in pods if not is_follower(pod) and pod["spec"]["priority"] < 0]

        assert len(wait_until("a placeholder pod", list_placeholders)) == 1
        recovery = job.fail_worker(worker)
        assert recovery.replacement.node == standby_node
        assert_flink_restored_from_cache(job, recovery)
        assert_state_consistent(job, recovery)


@pytest.fixture(scope="class")
def job():
    with run_job("full-nodes", settings=build_high_availability_settings(), parallelism=3) as job:
        yield job


class TestJobOnEveryNode:
    def test_replica_change_does_not_restart_followers(self, job):
        assert count_replicas(job) == 3
        followers = get_follower_identities(job)
        assert followers.keys() == {worker.node for worker in job.list_workers()}
        for standby_count in (2, 1):
            job.namespace.apply_profile(recovery={"standbyNodes": standby_count})
            wait_until("the new replica count", lambda count=standby_count: count_replicas(job) == 3 * count)
            job.wait_for_standby()
            assert get_follower_identities(job) == followers

    def test_second_loss_before_rebalance_is_taken_over(self, job):
        job.wait_for_standby()
        workers = job.list_workers()
        first_worker = workers[0]
        # The spread constraint leaves a replacement no node while the drained nodes are cordoned.
        with uncordon_on_exit(*(worker.node for worker in workers)):
            first_recovery, _ = assert_survivors_take_over(
                job, first_worker, lambda: job.drain_node(first_worker.node)
            )
            wait_for_reserve_slots(job, 1)
            second_worker = first_recovery.replacement
            (survivor,) = (worker for worker in workers[1:] if worker.uid != second_worker.uid)
            checkpoint_id = job.wait_for_checkpoints()["id"]
            wait_until(
                f"a replica of both partitions of {second_worker.name} on {survivor.node}",
                lambda: any(
                    (standby["node"], standby.get("partitions"), standby["percentWarm"])
                    == (survivor.node, 2, 100)
                    and standby.get("checkpoint", -1) >= checkpoint_id
                    for standby in job.get_status().get("standbys", [])
                ),
            )

            recovery, _ = assert_survivors_take_over(
                job, second_worker, lambda: job.drain_node(second_worker.node)
            )
            assert [worker.name for worker in recovery.attempt.workers] == [survivor.name] * 3
            wait_for_reserve_slots(job, 2)
            assert_state_consistent(job, recovery)
        job.wait_for_rebalance()
        assert_state_consistent(job, recovery)

    def test_partitions_return_to_their_slots_after_jobmanager_loss(self, job):
        job.namespace.wait_for_condition("CoordinatorsRestart", "NoneAtRisk")
        job.wait_for_standby()
        workers = job.list_subtask_workers()
        byte_counts = [job.read_hook_byte_counts(worker) for worker in workers]
        assignments = {standby["node"]: standby["partitions"] for standby in job.get_status()["standbys"]}

        def assert_followers_keep_their_share():
            for standby in job.get_status().get("standbys", []):
                assert standby.get("partitions", 0) <= assignments.get(standby["node"], 0)
                if (size := standby.get("size", "")).endswith("Mi"):
                    # A partition's files are larger than its values until they are compacted.
                    limit = compute_state_bytes(job, assignments.get(standby["node"], 0) + 0.9)
                    assert float(size.removesuffix("Mi")) * (1 << 20) < limit

        def is_running_again():
            assert_followers_keep_their_share()
            job.url = job.find_job_url() or ""
            return job.url and job.is_running_since(failure_time)

        failure_time = time.time()
        run_on_node("n0", "pkill -KILL -x java")
        job.namespace.run_kubectl("delete", "pods", "--selector=component=jobmanager")
        wait_until("the job to run again", is_running_again, 240)
        attempt = job.wait_for_attempt(failure_time)
        job.wait_for_restored_checkpoint()
        job.wait_for_standby()

        assert_followers_keep_their_share()
        assert [worker.uid for worker in attempt.workers] == [worker.uid for worker in workers]
        # Local recovery loads no file through the hook.
        assert [job.read_hook_byte_counts(worker) for worker in workers] == byte_counts

    def test_new_jobmanager_takes_over(self, job):
        job.wait_for_standby()
        recovery, _ = assert_survivors_take_over(job, job.list_workers()[0])
        assert_rebalanced(job, recovery)

    # Runs last: while the Node object is deleted, the replacement can be scheduled on a survivor's node.
    def test_replicas_of_killed_node_are_rebuilt(self, job):
        job.wait_for_standby()
        node = job.list_standby_nodes()[0]
        (worker,) = (worker for worker in job.list_workers() if worker.node == node)
        try:
            recovery, _ = assert_survivors_take_over(job, worker, lambda: kill_node(node))
            wait_until(
                "a replica of each partition on the surviving nodes",
                lambda: node not in job.list_standby_nodes() and count_replicas(job) == 3,
            )
            assert_state_consistent(job, recovery)
        finally:
            replace_node(node)
        job.wait_for_standby()
        wait_until("exactly one replica of each partition", lambda: count_replicas(job) == 3, 30)


def test_job_without_takeover_reports_reason_and_waits_for_replacement():
    with run_job("disabled") as job:
        assert "takeover" in disable_takeover(job)["reason"]
        standby_node, workers = job.wait_for_standby(), job.list_workers()
        recovery = job.fail_worker(workers[0])

        assert recovery.replacement.uid not in {worker.uid for worker in workers}
        assert recovery.replacement.node == standby_node
        timeline = assert_flink_restored_from_cache(job, recovery)["status"]["timeline"]
        steps = ["workerStopped", "replacementCreated", "replacementStarted", "filesHandled", "restored"]
        timestamps = [timeline[step] for step in steps]
        assert timestamps == sorted(timestamps)
        assert_state_consistent(job, recovery)
