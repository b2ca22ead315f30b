"""The CLI commands that need a cluster."""

import json
import os
import pty
import subprocess

import pytest
import yaml
from recovery_checks import start_job

from harness.cluster import CommandError, extract_binary, run_command, run_kubectl, run_unchecked, wait_until
from harness.flink import FlinkJob
from harness.job import Workload


def run_doctor(namespace):
    """Returns the exit code of `statestore doctor`, and its checks by name."""
    result = run_unchecked(extract_binary(), "doctor", f"--namespace={namespace.name}", "--output=json")
    return result.returncode, {check["name"]: check for check in json.loads(result.stdout)["checks"]}


def test_doctor_passes_healthy_cluster_and_warns_about_node_without_local_disk(namespace):
    namespace.apply_profile()
    exit_code, checks = run_doctor(namespace)
    verdicts = {
        name: check["verdict"] for name, check in checks.items() if name != f"{namespace.name}/orders"
    }
    passing_checks = [
        "operator",
        "permissions",
        "agents",
        "space",
        "links",
        "signals",
        f"bucket of {namespace.name}/orders",
    ]
    # The system node's data directory is on this machine's disk, which may be full.
    assert (exit_code, verdicts | {"space": "Ok"}) == (
        0,
        dict.fromkeys(passing_checks, "Ok") | {"disks": "Warning"},
    )
    assert checks["disks"]["finding"].startswith("n0:")
    wait_until("the deletion of doctor's Job", lambda: not namespace.list_resources("jobs,pods"))


def test_doctor_reports_missing_bucket_and_missing_permission(namespace):
    namespace.apply_profile(checkpoints={"location": "s3://missing/orders", "secretName": "s3-credentials"})
    rules = json.loads(run_kubectl("get", "clusterrole/statestore-operator", "--output=json"))["rules"]

    def set_operator_rules(rules):
        run_kubectl("patch", "clusterrole/statestore-operator", f"--patch={json.dumps({'rules': rules})}")

    set_operator_rules([rule for rule in rules if rule["resources"] != ["pods/eviction"]])
    try:
        exit_code, checks = run_doctor(namespace)
    finally:
        set_operator_rules(rules)
    assert (exit_code, checks["permissions"]["finding"]) == (1, "the operator may not create pods/eviction")
    assert "bucket does not exist" in checks[f"bucket of {namespace.name}/orders"]["finding"]


def test_cli_runs_as_kubectl_plugin_and_lists_profiles_for_unknown_name(namespace, tmp_path):
    namespace.apply_profile(snapshots={"location": "s3://backups/commands"})
    (tmp_path / "kubectl-statestore").symlink_to(extract_binary())
    table = run_command(
        "env",
        f"PATH={tmp_path}:{os.environ['PATH']}",
        "kubectl",
        "statestore",
        "status",
        "-n",
        namespace.name,
    )
    assert "orders: Warm is false: no running job" in table
    with pytest.raises(CommandError, match="specify --profile as one of: orders"):
        namespace.run_statestore("snapshot", "web", "--profile=ordres")
    with pytest.raises(CommandError, match="has no complete snapshot"):
        namespace.run_statestore("restore", "web")


@pytest.mark.soak
def test_drill_snapshot_status_and_restore_commands_work_on_running_job(namespace):
    namespace.apply_profile(snapshots={"location": "s3://backups/commands"})
    job = start_job(FlinkJob(namespace, workload=Workload(key_count=2048)))
    job.wait_for_standby()
    worker, survivor = job.list_workers()

    with pytest.raises(CommandError, match="add --yes"):
        namespace.run_statestore("drill", worker.name)
    assert "nothing was evicted" in run_drill_in_terminal(namespace, worker, "n").stderr
    assert worker.name in [running_worker.name for running_worker in job.list_workers()]
    timeline = run_drill_in_terminal(namespace, worker, "y").stdout
    print(timeline)
    assert f"{survivor.name} on {survivor.node}" in timeline
    assert "% from the cache" in timeline
    job.wait_for_rebalance()

    assert (
        json.loads(namespace.run_statestore("snapshot", "orders", "--name=kept", "-o=json"))["status"][
            "phase"
        ]
        == "Ready"
    )
    wait_until(
        "the snapshot's metric", lambda: "statestore_snapshot_timestamp_seconds" in namespace.fetch_metrics()
    )
    status_output = namespace.run_statestore("status", "orders")
    print(status_output)
    assert all(
        fragment in status_output for fragment in ("allocator slack", f"Evicted on {worker.node}", "s ago")
    )
    assert json.loads(namespace.run_statestore("status", "-o=json"))["profiles"][0]["status"]["workers"] == 2

    job.stop()
    restore_settings = yaml.safe_load(namespace.run_statestore("restore", "orders", "--snapshot=kept"))
    assert start_job(
        FlinkJob(namespace, workload=job.workload, settings=restore_settings)
    ).wait_for_restored_checkpoint()["is_savepoint"]


def run_drill_in_terminal(namespace, worker, answer):
    master_fd, terminal_fd = pty.openpty()
    os.write(master_fd, f"{answer}\n".encode())
    command = [extract_binary(), "drill", worker.name, f"--namespace={namespace.name}"]
    return subprocess.run(
        command, stdin=terminal_fd, capture_output=True, text=True, timeout=300, check=False
    )
