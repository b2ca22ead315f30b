"""Runs the manifests and commands of the manual exactly as they are printed."""

import os
import re
import shutil
import textwrap

import pytest
import yaml
from recovery_checks import start_job

from harness.cluster import (
    REPO,
    SYSTEM_NAMESPACE,
    extract_binary,
    install_statestore,
    run_command,
    run_kubectl,
    serialize_manifests,
    wait_for_leader,
    wait_for_statestore,
    wait_until,
)
from harness.flink import FlinkJob
from harness.job import Workload

EXAMPLE_PROFILE = yaml.safe_load((REPO / "examples/profile.yaml").read_text())


def read_code_blocks(page, language):
    """Returns the fenced code blocks of `language` in `docs/<page>`."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (REPO / "docs" / page).read_text(), re.DOTALL)
    assert blocks, page
    return [textwrap.dedent(block) for block in blocks]


@pytest.mark.parametrize(
    "page", ["flink.md", "spark.md", "memory.md", "preemption.md", "snapshots.md", "tuning.md"]
)
def test_api_server_accepts_documented_profile(namespace, page):
    documented_profile = yaml.safe_load(read_code_blocks(page, "yaml")[0])
    profile = EXAMPLE_PROFILE | {"spec": EXAMPLE_PROFILE["spec"] | documented_profile["spec"]}
    namespace.run_kubectl(
        "create", "--dry-run=server", "--filename=-", stdin_text=serialize_manifests([profile])
    )


def test_chart_accepts_documented_signals():
    manifests = run_command(
        "helm",
        "template",
        REPO / "charts/statestore",
        "--values=-",
        stdin_text=read_code_blocks("preemption.md", "yaml")[1],
    )
    assert "example.com/reclaiming" in manifests


@pytest.fixture
def shell(namespace, tmp_path):
    """A function that runs a script in the repository, with `namespace` as kubectl's default namespace."""
    for name in ("statestore", "kubectl-statestore"):
        (tmp_path / name).symlink_to(extract_binary())
    kubeconfig = shutil.copy(os.environ["KUBECONFIG"], tmp_path)
    run_kubectl(
        "config", "set-context", "--current", f"--namespace={namespace.name}", f"--kubeconfig={kubeconfig}"
    )
    variables = [f"PATH={tmp_path}:{os.environ['PATH']}", f"KUBECONFIG={kubeconfig}"]
    return lambda script: run_command("env", f"--chdir={REPO}", *variables, "bash", "-ec", script)


def test_documented_commands_run_without_a_job(shell):
    install_script, offline_script = read_code_blocks("cli.md", "sh")
    assert "statestore" in shell(f"{install_script.splitlines()[-1]}\ncomplete -p statestore")
    for script in (offline_script, *read_code_blocks("deploying.md", "sh")):
        assert "driver: statestore.dev" in shell(script)


@pytest.mark.soak
def test_documented_commands_run_against_a_job(namespace, shell):
    namespace.apply_profile(snapshots={"location": "s3://backups/manual"})
    start_job(FlinkJob(namespace, workload=Workload(key_count=512))).wait_for_standby()
    assert "allocator slack" in shell(*read_code_blocks("troubleshooting.md", "sh"))
    assert "prefetch" in shell("kubectl describe jobs --selector statestore.dev/standby-for")
    snapshot_script, _, show_change_script = read_code_blocks("snapshots.md", "sh")
    assert "Ready" in shell(snapshot_script)
    shell("kubectl apply -f examples/snapshot.yaml")
    namespace.wait_for_phase("statesnapshot/before-release", "Ready")
    shell("kubectl apply -f examples/restore.yaml")
    namespace.wait_for_phase("staterestore/roll-back", "Ready")
    assert "s3://backups/manual" in shell(show_change_script)
    assert "s3://backups/manual" in shell("kubectl describe staterestore roll-back")
    assert "standbyNodes" in shell("kubectl explain statestoreprofile.spec.recovery")


def normalize_output(text):
    """Returns the set of lines in `text`, with single spaces and `#` for each number or generated name."""
    return {" ".join(re.sub(r"\S*[\d-]\S*", "#", line).split()) for line in text.splitlines()} - {"", "..."}


@pytest.mark.soak
def test_quick_start_prints_documented_output(namespace, shell):
    install_script, _, profile_script, job_script, cleanup_script = read_code_blocks("quick-start.md", "sh")
    assert read_code_blocks("install.md", "sh") == [install_script]
    assert install_script in (REPO / "README.md").read_text()
    checks = iter(read_code_blocks("quick-start.md", "console"))

    def run_next_check(timeout_seconds=120):
        command, _, expected_output = next(checks).removeprefix("$ ").partition("\n")

        def has_expected_output():
            # `doctor` fails for a few seconds after an install, until every agent has reported.
            output = shell(f"{command} 2>&1 || echo FAILED")
            print(f"$ {command}\n{output}")
            return "FAILED" not in output.split() and normalize_output(expected_output) <= normalize_output(
                output
            )

        wait_until(f"the documented output of {command}", has_expected_output, timeout_seconds, 3)

    namespace.run_kubectl("delete", "deployments,jobs", "--all", "--cascade=foreground")
    namespace.run_kubectl("delete", "statestoreprofiles,staterestores,secrets", "--all")
    shell(f"helm uninstall statestore --namespace {SYSTEM_NAMESPACE} --wait")
    try:
        # The sandbox's nodes have the image as statestore:sandbox.
        shell(install_script.replace("YOUR_REGISTRY/statestore", "statestore --set image.tag=sandbox"))
        wait_for_statestore()
        wait_for_leader()
        run_next_check()
        run_next_check()
        endpoint_keys = (
            "--from-literal=AWS_ENDPOINT_URL=$AWS_ENDPOINT_URL --from-literal=AWS_EC2_METADATA_DISABLED=true"
        )
        shell(profile_script.replace("s3-credentials", f"s3-credentials {endpoint_keys}"))
        run_next_check()
        # The harness applies the same file, with the sandbox's S3 settings.
        assert job_script == "kubectl apply -f examples/flink-job.yaml\n"
        start_job(FlinkJob(namespace)).wait_for_standby()
        run_next_check()
        # A second attempt would evict a pod that no longer exists.
        run_next_check(timeout_seconds=0)
        run_next_check()
        shell(cleanup_script)
        run_next_check()
        assert next(checks, None) is None
    finally:
        install_statestore()


def test_relative_links_resolve():
    def list_anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken_links = []
    for page in [*REPO.glob("*.md"), *REPO.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []


@pytest.mark.soak
def test_documented_command_enables_monitoring(shell):
    """Uses stubs of the Prometheus operator's CRDs, which accept any object."""
    group, schema = "monitoring.coreos.com", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    definitions = [
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{kind.lower()}s.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [version],
            },
        }
        for kind in ("ServiceMonitor", "PrometheusRule")
    ]
    run_kubectl("apply", "--filename=-", stdin_text=serialize_manifests(definitions))
    try:
        shell(*read_code_blocks("monitoring.md", "sh"))
        assert len(run_kubectl("get", "servicemonitors,prometheusrules", "-A", "--output=name").split()) == 2
    finally:
        install_statestore()
        run_kubectl("delete", "--filename=-", stdin_text=serialize_manifests(definitions))
