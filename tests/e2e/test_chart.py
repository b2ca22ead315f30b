"""The Helm chart: upgrade, rollback, uninstall and optional components."""

import json
import shutil

import pytest
import recovery_checks
import yaml
from stub_pods import build_worker_pod, start_pod

from harness.cluster import (
    REPO,
    SYSTEM_NAMESPACE,
    CommandError,
    install_statestore,
    run_command,
    run_kubectl,
    run_on_node,
    run_unchecked,
    wait_for_leader,
    wait_for_statestore,
    wait_until,
)
from harness.flink import FlinkJob
from harness.namespace import Namespace
from harness.spark import SparkJob

PROFILE_CRD = "statestoreprofiles.statestore.dev"


def test_upgrade_updates_crds_and_keeps_webhook_working(namespace, tmp_path):
    namespace.apply_profile()
    chart = shutil.copytree(REPO / "charts/statestore", tmp_path / "chart")
    definition = chart / f"definitions/{PROFILE_CRD}.yaml"
    definition.write_text(definition.read_text().replace("- ssp\n", "- ssp\n    - newer\n"))

    install_statestore(chart=chart)
    assert (
        run_kubectl("get", "crd", PROFILE_CRD, "--output=jsonpath={.spec.names.shortNames}")
        == '["ssp","newer"]'
    )
    assert (
        "statestore.dev/profile-version"
        in start_pod(namespace, build_worker_pod("upgraded"))["metadata"]["annotations"]
    )
    namespace.run_kubectl("delete", "pod", "upgraded")


def test_agent_is_enabled_if_agent_enabled_is_unset():
    manifests = run_command("helm", "template", REPO / "charts/statestore", "--set=agent.enabled=null")
    assert "kind: DaemonSet" in manifests
    assert "--empty-dir" not in manifests


def test_uninstall_is_rejected_while_jobs_run_then_cleans_nodes_and_keeps_profiles(namespace, tmp_path):
    uninstall_command = ["helm", "uninstall", "statestore", f"--namespace={SYSTEM_NAMESPACE}", "--wait"]
    namespace.apply_profile(volume={"size": "1Gi"})
    namespace.wait_for_condition("DiskFits", "Reserved")
    profile_uid = namespace.get_profile()["metadata"]["uid"]
    start_pod(namespace, build_worker_pod("running"))
    follower = build_worker_pod("follower", profile=None)
    follower["spec"]["restartPolicy"] = "Never"
    attributes = {"contents": "state", "profile": "deleted", "job": "web"}
    follower["spec"]["volumes"] = [
        {"name": "state", "csi": {"driver": "statestore.dev", "volumeAttributes": attributes}}
    ]
    follower["spec"]["containers"][0]["volumeMounts"] = [{"name": "state", "mountPath": "/state"}]
    metadata = {"labels": {"statestore.dev/standby-for": "deleted"}}
    template = {"metadata": metadata, "spec": follower["spec"]}
    namespace.apply_manifests(
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": metadata | {"name": "follower"},
            "spec": {"template": template},
        }
    )
    try:
        rejected_uninstall = run_unchecked(*uninstall_command)
        assert rejected_uninstall.returncode
        assert f"{namespace.name}/running" in rejected_uninstall.stderr
        last_release = json.loads(
            run_command("helm", "history", "statestore", f"--namespace={SYSTEM_NAMESPACE}", "--output=json")
        )[-1]
        run_command(
            "helm", "rollback", "statestore", str(last_release["revision"]), f"--namespace={SYSTEM_NAMESPACE}"
        )
        install_statestore()
        namespace.run_kubectl("delete", "pod", "running")
        run_command(*uninstall_command)
        wait_until(
            "the termination of the agents",
            lambda: not run_kubectl("--namespace", SYSTEM_NAMESPACE, "get", "pods", "--output=name"),
        )
        assert not namespace.list_resources("jobs,pods")
        assert [
            run_on_node(f"n{index}", "ls /mnt/nvme").replace("lost+found\n", "") for index in range(4)
        ] == [""] * 4
        assert "statestore.dev/disk" not in run_kubectl(
            "get", "nodes", "--output=jsonpath={.items[*].status}"
        )
        assert namespace.get_profile()["metadata"]["uid"] == profile_uid
    finally:
        run_command("helm", "package", REPO / "charts/statestore", "--destination", tmp_path)
        install_statestore(chart=next(tmp_path.iterdir()))
    assert (
        "statestore.dev/profile-version"
        in start_pod(namespace, build_worker_pod("again"))["metadata"]["annotations"]
    )
    namespace.run_kubectl("delete", "pod", "again")


@pytest.mark.soak
def test_pod_left_by_uninstall_without_hooks_terminates_after_reinstall(namespace):
    namespace.apply_profile()
    start_pod(namespace, build_worker_pod("left"))
    try:
        run_command(
            "helm", "uninstall", "statestore", f"--namespace={SYSTEM_NAMESPACE}", "--no-hooks", "--wait"
        )
        wait_until(
            "the termination of the agents",
            lambda: not run_kubectl("--namespace", SYSTEM_NAMESPACE, "get", "pods", "--output=name"),
        )
        with pytest.raises(CommandError, match="timed out"):
            namespace.run_kubectl("delete", "pod", "left", "--timeout=10s")
    finally:
        install_statestore()
    namespace.run_kubectl("wait", "--for=delete", "pod/left", "--timeout=120s")


@pytest.mark.parametrize("values", sorted((REPO / "examples/values").iterdir()), ids=lambda path: path.stem)
def test_api_server_accepts_each_cloud_values_file_with_private_registry(values):
    registry_options = ["--set=image.repository=private.example/statestore", "--set=image.pullSecrets={key}"]
    manifests = run_command(
        "helm",
        "template",
        "statestore",
        REPO / "charts/statestore",
        f"--namespace={SYSTEM_NAMESPACE}",
        f"--values={values}",
        *registry_options,
    )
    run_kubectl(
        "apply",
        "--server-side",
        "--force-conflicts",
        "--dry-run=server",
        "--filename=-",
        stdin_text=manifests,
    )
    pod_specs = [
        manifest["spec"]["template"]["spec"]
        for manifest in yaml.safe_load_all(manifests)
        if manifest and "template" in manifest.get("spec", {})
    ]
    assert [
        (pod_spec["imagePullSecrets"], pod_spec["containers"][0]["image"].partition("/")[0])
        for pod_spec in pod_specs
    ] == [([{"name": "key"}], "private.example")] * 3


def test_alert_rules_and_dashboard_queries_are_valid(tmp_path):
    options = ["--set=monitoring.prometheusOperator=true", "--set=monitoring.dashboard=true"]
    manifests_by_kind = {
        manifest["kind"]: manifest
        for manifest in yaml.safe_load_all(
            run_command("helm", "template", REPO / "charts/statestore", *options)
        )
    }
    panels = json.loads(manifests_by_kind["ConfigMap"]["data"]["statestore.json"])["panels"]
    rules = [
        {
            "record": "panel",
            "expr": panel["targets"][0]["expr"].replace("$__rate_interval", "5m"),
            "labels": {"id": str(panel["id"])},
        }
        for panel in panels
    ]
    groups = [*manifests_by_kind["PrometheusRule"]["spec"]["groups"], {"name": "panels", "rules": rules}]
    (tmp_path / "rules").write_text(json.dumps({"groups": groups}))
    assert f"{11 + len(panels)} rules found" in run_command("promtool", "check", "rules", tmp_path / "rules")


@pytest.mark.soak
def test_upgrade_and_rollback_keep_job_running_and_keep_its_cache():
    namespace = Namespace("upgraded")
    try:
        namespace.apply_profile()
        job = recovery_checks.start_job(FlinkJob(namespace))
        job.wait_for_standby()
        pod_uids = [pod["metadata"]["uid"] for pod in namespace.list_resources("pods")]
        install_statestore("logLevel=info")
        run_command("helm", "rollback", "statestore", f"--namespace={SYSTEM_NAMESPACE}")
        wait_for_statestore()
        wait_for_leader()
        job.wait_for_standby()
        assert (
            [pod["metadata"]["uid"] for pod in namespace.list_resources("pods")],
            job.list_failures(),
        ) == (pod_uids, [])
        recovery_checks.assert_flink_restored_from_cache(job, job.fail_worker(job.list_workers()[0]))
    finally:
        namespace.delete()


@pytest.mark.soak
def test_without_agents_pending_worker_is_deleted_and_next_worker_is_not_mutated(namespace):
    namespace.apply_profile()
    namespace.run_kubectl("delete", "pods", "--all")
    unschedulable_patch = '{"spec": {"template": {"spec": {"nodeSelector": {"pool": "none"}}}}}'
    run_kubectl(
        "--namespace",
        SYSTEM_NAMESPACE,
        "patch",
        "daemonset/statestore-agent",
        f"--patch={unschedulable_patch}",
    )
    try:
        run_kubectl(
            "--namespace",
            SYSTEM_NAMESPACE,
            "wait",
            "--for=delete",
            "pods",
            "--selector=app.kubernetes.io/component=agent",
        )
        namespace.apply_manifests(build_worker_pod("waiting"))
        namespace.run_kubectl("wait", "--for=delete", "pod/waiting", "--timeout=200s")
        namespace.wait_for_condition("Ready", "NoAgent")
        assert "statestore" not in [
            volume["name"] for volume in start_pod(namespace, build_worker_pod("next"))["spec"]["volumes"]
        ]
    finally:
        run_kubectl("--namespace", SYSTEM_NAMESPACE, "delete", "daemonset/statestore-agent")
        install_statestore()
    namespace.wait_for_condition("Ready", "InForce")


@pytest.mark.soak
@pytest.mark.parametrize(("example", "job_class"), [("profile", FlinkJob), ("spark-profile", SparkJob)])
def test_with_agent_disabled_job_uses_empty_dir_and_recovers(example, job_class):
    install_statestore("agent.enabled=false")
    namespace = Namespace(f"empty-dir-{example}")
    try:
        assert run_kubectl("--namespace", SYSTEM_NAMESPACE, "get", "daemonsets", "--output=name") == ""
        namespace.apply_profile(example, volume={"size": "1Gi"}, rocksdb={"bytesPerSync": "3Mi"})
        job = job_class(namespace)
        job.submit()
        job.wait_until_filled()
        failed_worker = job.wait_for_worker()
        assert {"name": "statestore", "emptyDir": {"sizeLimit": "1Gi"}} in failed_worker.pod["spec"][
            "volumes"
        ]
        assert (
            failed_worker.pod["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"] == "1Gi"
        )
        assert job.run_shell(
            failed_worker,
            f"grep -rl --include='OPTIONS-*' bytes_per_sync={3 << 20} {failed_worker.working_directory}",
        )
        if isinstance(job, FlinkJob):
            job.wait_for_checkpoints()
        job.fail_worker(failed_worker)
        job.wait_for_audit()
        namespace.wait_for_restore(failed_worker.name)
        namespace.wait_for_condition("Ready", "InForce")
        namespace.wait_for_condition("Warm", "Off")
    finally:
        namespace.delete()
        install_statestore()
