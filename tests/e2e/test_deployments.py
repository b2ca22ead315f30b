"""Recovery in the other deployment modes, each set up from its file in examples/."""

import json
import re

import pytest
import yaml
from recovery_checks import (
    FAST_SPARK_SETTINGS,
    assert_rebalanced,
    assert_spark_restored_from_cache,
    assert_state_consistent,
    assert_survivors_take_over,
)

from harness.cluster import REPO, run_command, run_kubectl, run_unchecked, serialize_manifests, wait_until
from harness.flink import FlinkJob
from harness.namespace import Namespace
from harness.spark import SparkJob

pytestmark = pytest.mark.deployments
SPREAD_CONSTRAINT = {
    "labelSelector": {"matchLabels": {"component": "taskmanager"}},
    "topologyKey": "kubernetes.io/hostname",
    "maxSkew": 1,
    "whenUnsatisfiable": "DoNotSchedule",
}


@pytest.fixture
def namespace(request):
    namespace = Namespace(re.sub("[^a-z0-9]+", "-", request.node.name)[-50:].strip("-"))
    namespace.apply_profile()
    yield namespace
    namespace.delete()


def load_example(name):
    return list(yaml.safe_load_all((REPO / f"examples/{name}.yaml").read_text()))


def load_log_config():
    return load_example("flink-job")[3]["data"]["log4j-console.properties"]


def assert_takes_over_and_rebalances(job):
    job.wait_for_standby()
    recovery, _ = assert_survivors_take_over(job, job.list_busy_workers()[0])
    assert_state_consistent(job, recovery)
    assert_rebalanced(job, recovery)


def assert_no_drift(namespace, manifest):
    diff = run_unchecked(
        "kubectl",
        "--namespace",
        namespace.name,
        "diff",
        "--filename=-",
        stdin_text=serialize_manifests([manifest]),
    )
    assert (diff.returncode, diff.stdout) == (0, "")
    stored = namespace.get_resource(f"{manifest['kind']}/orders", "--show-managed-fields")
    assert "statestore" not in json.dumps([entry["manager"] for entry in stored["metadata"]["managedFields"]])


@pytest.mark.parametrize(("mode", "kind"), [("application", "StatefulSet"), ("session", "Deployment")])
def test_standalone_flink_recovers_with_sidecar_and_quota(namespace, mode, kind):
    quota = {"hard": {"limits.cpu": 40, "limits.memory": "40Gi"}}
    namespace.apply_manifests(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "tenant"}, "spec": quota}
    )
    job = FlinkJob(namespace)
    config, service, job_manager, task_managers = load_example("flink-standalone")
    settings = job.build_settings(yaml.safe_load(config["data"]["config.yaml"]))
    config["data"] = {"config.yaml": yaml.safe_dump(settings), "log4j-console.properties": load_log_config()}
    job_manager_pod, task_manager_pod = (
        controller["spec"]["template"]["spec"] for controller in (job_manager, task_managers)
    )
    for pod, pool in ((job_manager_pod, "system"), (task_manager_pod, "spot")):
        pod["nodeSelector"] = {"pool": pool}
        pod["containers"][0]["resources"]["limits"]["cpu"] = 2
        pod["containers"][0]["resources"]["requests"] = {"cpu": "100m"}
    sidecar = {"name": "logs", "command": ["sleep", "infinity"], "args": [], "image": "debian:bookworm-slim"}
    sidecar["resources"] = {"limits": {"cpu": "10m", "memory": "32Mi"}}
    task_manager_pod["containers"].append(task_manager_pod["containers"][0] | sidecar)
    task_manager_pod |= {"topologySpreadConstraints": [SPREAD_CONSTRAINT], "terminationGracePeriodSeconds": 5}
    workload = list(map(str, job.workload))
    arguments = job_manager_pod["containers"][0]["args"]
    arguments[:] = ["jobmanager"] if mode == "session" else arguments[:3] + workload
    if kind == "Deployment":
        task_managers["kind"] = kind
        del task_managers["spec"]["podManagementPolicy"]
    namespace.apply_manifests(config, service, job_manager, task_managers)
    if mode == "session":
        namespace.run_kubectl("rollout", "status", "deployment/orders-jobmanager")
        submit_command = ["flink", "run", "--detached", "/opt/flink/usrlib/self-checking.jar", *workload]
        namespace.run_kubectl("exec", "deployment/orders-jobmanager", "--", *submit_command)
    job.reconnect()
    job.wait_until_filled()

    assert_takes_over_and_rebalances(job)
    assert namespace.get_resource(f"{kind}/orders-taskmanager")["metadata"]["generation"] == 1


def test_native_session_job_recovers(namespace):
    job = FlinkJob(namespace)
    job.submit(in_session=True)
    job.wait_until_filled()
    assert_takes_over_and_rebalances(job)


@pytest.fixture
def _flink_operator(namespace):
    definitions = run_command(REPO / "tests/sandbox/images", "flink-operator")
    run_kubectl("apply", "--server-side", "--filename=-", stdin_text=definitions)
    namespace.apply_manifests(*load_example("flink-job")[:3])
    run_kubectl(
        "create",
        "clusterrolebinding",
        namespace.name,
        "--clusterrole=cluster-admin",
        f"--serviceaccount={namespace.name}:default",
    )
    pod = load_example("flink-deployment")[0]["spec"]["podTemplate"]["spec"] | {
        "nodeSelector": {"pool": "system"}
    }
    variables = [
        {"name": "OPERATOR_NAME", "value": "flink"},
        {"name": "OPERATOR_NAMESPACE", "value": namespace.name},
    ]
    pod["containers"][0] |= {"image": "flink-operator:sandbox", "env": variables}
    namespace.apply_manifests(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "flink-operator"}, "spec": pod}
    )
    yield
    namespace.run_kubectl("delete", "flinkdeployments", "--all", "--timeout=120s")


@pytest.mark.usefixtures("_flink_operator")
def test_flink_operator_job_recovers_before_and_after_upgrade(namespace):
    job = FlinkJob(namespace, version="1.20.5")
    (deployment,) = load_example("flink-deployment")
    spec = deployment["spec"]
    settings = job.build_settings(spec["flinkConfiguration"])
    spec["flinkConfiguration"] = {key: str(value) for key, value in settings.items()}
    # The latest `flinkVersion` that this release of the Flink operator accepts.
    spec |= {"flinkVersion": "v1_18", "logConfiguration": {"log4j-console.properties": load_log_config()}}
    spec["taskManager"]["podTemplate"] = {"spec": {"topologySpreadConstraints": [SPREAD_CONSTRAINT]}}
    for role in ("jobManager", "taskManager"):
        spec[role]["resource"]["cpu"] = 0.1
    spec["job"]["args"] = list(map(str, job.workload))
    namespace.apply_manifests(deployment)
    job.reconnect()
    job.wait_until_filled()
    assert_takes_over_and_rebalances(job)

    old_job_url = job.url
    spec["flinkConfiguration"]["pipeline.name"] = "upgraded"
    namespace.apply_manifests(deployment)
    wait_until(
        "the upgraded job to replace the old job", lambda: job.find_job_url() not in (old_job_url, None), 300
    )
    job.reconnect()
    assert job.wait_for_restored_checkpoint()["is_savepoint"]
    assert_takes_over_and_rebalances(job)
    assert_no_drift(namespace, deployment)


# The API server calls webhooks in name order. These release names sort before and after "statestore".
@pytest.fixture(params=["before", "then-after"])
def _kubeflow_operator(namespace, request):
    chart = run_command(REPO / "tests/sandbox/images", "kubeflow-operator").strip()
    release_arguments = [request.param, "--namespace=kubeflow", "--wait"]
    values = {
        "image": {"registry": "library", "repository": "kubeflow-operator", "tag": "sandbox"},
        "spark": {"jobNamespaces": [namespace.name]},
        **{component: {"nodeSelector": {"pool": "system"}} for component in ("controller", "webhook")},
    }
    run_command(
        "helm",
        "install",
        *release_arguments,
        chart,
        "--create-namespace",
        "--values=-",
        stdin_text=json.dumps(values),
    )
    # The webhook's pod is ready before it has published its CA bundle.
    for kind in ("mutating", "validating"):
        name = f"{kind}webhookconfiguration/{request.param}-spark-operator-webhook"
        run_kubectl("wait", "--for=jsonpath={.webhooks[0].clientConfig.caBundle}", name, "--timeout=120s")
    yield
    namespace.run_kubectl("delete", "sparkapplications", "--all")
    run_command("helm", "uninstall", *release_arguments)


@pytest.mark.usefixtures("_kubeflow_operator")
def test_kubeflow_query_recovers_in_either_webhook_order(namespace):
    namespace.run_kubectl("delete", "statestoreprofiles", "--all")
    namespace.apply_profile("spark-profile")
    job = SparkJob(
        namespace,
        settings=FAST_SPARK_SETTINGS | {"spark.sql.shuffle.partitions": 4, "spark.executor.instances": 2},
    )
    (application,) = load_example("spark-application-kubeflow")
    spec = application["spec"]
    spec["sparkConf"] = {key: str(value) for key, value in job.build_settings({}).items()}
    # The Kubeflow operator accepts the image only in `spec.image`.
    del spec["sparkConf"]["spark.kubernetes.container.image"]
    spec["arguments"] = job.arguments
    # Kubeflow's webhook overwrites the pod's limit and affinity with these. The limit is below the total of
    # statestore's memory plan.
    spot_selector = {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["spot"]}]}
    node_affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [spot_selector]}}
    spec["executor"] |= {"memoryLimit": "2500m", "affinity": {"nodeAffinity": node_affinity}}
    namespace.apply_manifests(*load_example("spark-job")[:3], application)
    job.reconnect()
    job.wait_until_filled()
    job.wait_for_standby()

    worker = job.list_workers()[0]
    pod, memory_plan = worker.pod["spec"], worker.pod["metadata"]["annotations"]["statestore.dev/memory"]
    limit = pod["containers"][0]["resources"]["limits"]["memory"]
    assert memory_plan.endswith(f"({int(limit.removesuffix('Mi')) << 20})\n")
    assert node_affinity.items() <= pod["affinity"]["nodeAffinity"].items()
    assert "statestore.dev/standby-for" in json.dumps(pod["affinity"]["podAffinity"])
    assert_spark_restored_from_cache(job, job.fail_worker(worker))
    assert_no_drift(namespace, application)
