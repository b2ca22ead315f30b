"""A Flink job that uses the generated pod templates instead of the webhook."""

import pytest
import yaml
from recovery_checks import assert_flink_restored_from_cache, assert_state_consistent, start_job

from harness.cluster import install_statestore
from harness.flink import FlinkJob


@pytest.mark.soak
def test_templated_job_is_restored_from_standby_without_webhook(namespace):
    install_statestore("webhook.enabled=false")
    try:
        namespace.apply_profile()
        files = namespace.get_resource("configmap", namespace.get_profile_status()["templates"])["data"]
        names = ("config.yaml", "worker-pod-template.yaml", "coordinator-pod-template.yaml")
        settings, worker_template, coordinator_template = (yaml.safe_load(files[name]) for name in names)
        job = start_job(
            FlinkJob(
                namespace,
                settings=settings,
                worker_template=worker_template,
                coordinator_template=coordinator_template,
            )
        )
        thread_names = namespace.run_kubectl(
            "exec", "deployment/orders", "--", "sh", "-c", "cat /proc/$(pgrep -x java)/task/*/comm"
        )
        assert "statestore-live" in thread_names
        assert "template" in job.wait_for_takeover_status(is_available=False)["reason"]
        standby_node = job.wait_for_standby()
        recovery = job.fail_worker(job.list_workers()[0])

        assert recovery.replacement.node == standby_node
        assert_flink_restored_from_cache(job, recovery)
        assert_state_consistent(job, recovery)
        namespace.wait_for_condition("PodsCurrent", "Current")
    finally:
        install_statestore("webhook.enabled=true")
