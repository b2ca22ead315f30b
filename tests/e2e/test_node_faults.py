"""A node that fails without notice, during the 50 s before Kubernetes marks it NotReady."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from recovery_checks import start_job

from harness.cluster import get_condition, kill_node, replace_node, wait_until
from harness.flink import FlinkJob
from harness.job import Workload

pytestmark = pytest.mark.faults


def test_replacement_leaves_the_dead_standby_before_its_node_is_not_ready(namespace):
    namespace.apply_profile(recovery={"takeover": False})
    job = start_job(
        FlinkJob(namespace, workload=Workload(key_count=512), one_worker_per_node=False, parallelism=1)
    )
    standby_node = job.wait_for_standby()
    (lost_worker,) = job.list_workers()

    def find_replacement():
        return next((worker for worker in job.list_workers() if worker.name != lost_worker.name), None)

    def inject_failure():
        kill_time = time.monotonic()
        # The first replacement must be created before the node failure is detected. `kill_node` kills the
        # node's processes immediately, but takes seconds to delete its files.
        with ThreadPoolExecutor() as pool:
            kill_future = pool.submit(kill_node, standby_node)
            time.sleep(0.5)
            namespace.run_kubectl("delete", "pod", lost_worker.name, "--force")
            kill_future.result()
        replacement = wait_until("a running replacement", find_replacement, 30, 0.5)
        print(f"{replacement.name} runs {time.monotonic() - kill_time:.1f} s after the node was killed")
        assert replacement.node != standby_node
        assert get_condition(namespace.get_resource("node", standby_node), "Ready")["status"] == "True"

    try:
        recovery = job.fail_worker(lost_worker, inject_failure)
        print(f"the job paused for {recovery.pause_seconds:.1f} s")
        assert namespace.list_events("WorkerStranded")
        job.wait_for_restored_checkpoint()
        assert job.wait_for_standby() != standby_node
    finally:
        replace_node(standby_node)
