"""`make demo`: a Flink or Spark job recovers from an evicted worker, and then from a killed node."""

import sys

from harness.cluster import install_statestore, kill_node
from harness.flink import FlinkJob, FlinkRecovery
from harness.job import Job, Recovery, Workload
from harness.namespace import Namespace
from harness.spark import SparkJob

WORKLOAD = Workload(key_count=65536, audits_per_write=512)
ENGINES: dict[str, tuple[type[Job], str]] = {
    "flink": (FlinkJob, "profile"),
    "spark": (SparkJob, "spark-profile"),
}


def log_message(text: str) -> None:
    print(f"==> {text}", flush=True)


def print_kubectl(namespace: Namespace, *arguments: str) -> None:
    print(f"\n$ kubectl {' '.join(arguments)}\n{namespace.run_kubectl(*arguments)}", flush=True)


def wait_for_standby(job: Job) -> None:
    log_message(
        f"the latest checkpoint is cached on {job.wait_for_standby()}, and each new checkpoint will be prefetched"
    )


def report_recovery(job: Job, recovery: Recovery) -> None:
    files = job.namespace.wait_for_restore(recovery.lost_worker.name)["status"]["files"]
    log_message(f"{recovery.replacement.name} took over on {recovery.replacement.node}, beside the replica")
    log_message(
        f"the job paused for {recovery.pause_seconds:.1f} s; {files['percentFromCache']}% of the bytes came from the cache"
    )
    job.wait_for_audit()
    log_message("the job has compared every key with its source offset: the state is consistent")


def report_rebalance(job: Job, recovery: Recovery) -> None:
    if not (isinstance(job, FlinkJob) and isinstance(recovery, FlinkRecovery)):
        return
    log_message(
        f"{recovery.replacement.name} used a reserve slot, so the job did not wait for a pod or a JVM to start"
    )
    log_message("waiting for the rebalance: a replacement pod starts, and its node prefetches the state")
    job.wait_for_rebalance()
    workers = job.list_subtask_workers()
    for index in recovery.lost_subtasks:
        log_message(
            f"subtask {index} moved to {workers[index].name} on {workers[index].node}, after a checkpoint"
        )
    job.wait_for_audit()
    log_message("the reserve slot is free again, and the state is consistent")


def main(engine: str) -> None:
    job_class, profile = ENGINES[engine]
    log_message("installing statestore with Helm")
    install_statestore()
    log_message(f"applying examples/{profile}.yaml in a namespace that enforces `restricted`")
    namespace = Namespace("demo")
    namespace.apply_profile(profile)
    log_message(
        f"submitting examples/{engine}-job.yaml: stock {engine.title()} and one label, filling 1 GiB of RocksDB state"
    )
    job = job_class(namespace, workload=WORKLOAD)
    job.submit()
    job.wait_until_filled()
    wait_for_standby(job)
    print_kubectl(namespace, "get", "statestoreprofiles")
    print_kubectl(namespace, "get", "pods", "--output=custom-columns=NAME:.metadata.name,NODE:.spec.nodeName")

    evicted_worker = job.list_workers()[0]
    log_message(f"evicting {evicted_worker.name} from {evicted_worker.node}, as a spot notice would")
    recovery = job.fail_worker(evicted_worker)
    report_recovery(job, recovery)
    report_rebalance(job, recovery)
    wait_for_standby(job)

    killed_worker = job.list_workers()[0]
    log_message(
        f"killing {killed_worker.node} and its disk without notice; the engine must detect the failure itself"
    )
    recovery = job.fail_worker(killed_worker, lambda: kill_node(killed_worker.node))
    report_recovery(job, recovery)
    report_rebalance(job, recovery)
    print_kubectl(namespace, "get", "staterestores")


try:
    main(sys.argv[1])
except KeyboardInterrupt:
    sys.exit(130)
