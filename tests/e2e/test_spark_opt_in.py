"""Spark jobs whose configuration differs from the example's."""

import pytest
import yaml
from recovery_checks import FAST_SPARK_SETTINGS, assert_spark_restored_from_cache, start_job

from harness.cluster import install_statestore, run_command, wait_until
from harness.job import Workload
from harness.spark import SparkJob, parse_properties

PROFILE_LABEL_SETTING = "spark.kubernetes.driver.label.statestore.dev/profile"
CHANGELOG_SETTING = "spark.sql.streaming.stateStore.rocksdb.changelogCheckpointing.enabled"


@pytest.mark.soak
def test_hdfs_backed_query_keeps_its_provider_and_gets_budget_as_heap(namespace):
    single_executor_settings = FAST_SPARK_SETTINGS | {"spark.executor.instances": 1}
    job = start_job(
        SparkJob(
            namespace,
            workload=Workload(key_count=1024),
            settings=single_executor_settings | {PROFILE_LABEL_SETTING: None},
        )
    )
    job.stop()
    offset = job.batches[-1].offset
    namespace.apply_profile("spark-profile")
    job.settings = single_executor_settings
    start_job(job)

    assert job.batches[0].offset > offset
    assert (
        "HDFSBackedStateStoreProvider"
        in namespace.wait_for_condition("JobsConfigured", "JobNeedsChange")["message"]
    )
    namespace.wait_for_condition("Warm", "StateOnHeap")
    worker = job.fail_worker(job.list_workers()[0]).replacement
    assert "-Xmx1536m" in job.run_shell(worker, "pgrep -a -x java")
    job.wait_for_audit()
    files = run_command("s5cmd", "ls", f"{job.checkpoint_uri}/state/*")
    assert ".delta" in files
    assert ".changelog" not in files
    job.stop()


@pytest.mark.soak
def test_templated_job_recovers_with_changelogs_unknown_uid_and_no_decommission_script(namespace):
    install_statestore("webhook.enabled=false")
    try:
        namespace.apply_profile("spark-profile")
        files = namespace.get_resource("configmap", namespace.get_profile_status()["templates"])["data"]
        settings = (
            parse_properties(files["spark-defaults.conf"]) | FAST_SPARK_SETTINGS | {CHANGELOG_SETTING: True}
        )
        job = SparkJob(
            namespace, uid=1000740000, settings=settings | {"spark.kubernetes.decommission.script": "/absent"}
        )
        job.worker_template = yaml.safe_load(files["worker-pod-template.yaml"])
        job.driver_template = yaml.safe_load(files["coordinator-pod-template.yaml"])
        start_job(job).wait_for_standby()
        memory_maps = job.run_shell(job.list_workers()[0], "cat /proc/$(pgrep -x java)/maps")
        assert "libnss_wrapper" in memory_maps
        assert "/opt/statestore/libjemalloc" in memory_maps

        assert_spark_restored_from_cache(job, job.fail_worker(job.list_workers()[0]))
        assert (
            CHANGELOG_SETTING in namespace.wait_for_condition("JobsConfigured", "JobNeedsChange")["message"]
        )
        wait_until(
            "the decommissioning", lambda: any("decommission" in line.lower() for line in job.log_lines)
        )
    finally:
        install_statestore("webhook.enabled=true")
