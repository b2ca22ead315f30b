"""Checks of the metrics that the chart's alerts and dashboard use."""

import re

from harness.cluster import REPO, fetch_metrics, wait_until

CHART_DIRECTORY = REPO / "charts/statestore"


def wait_for_rocksdb_metrics(job):
    """Waits for the job's RocksDB metrics, checks them against its workload, and returns all its metrics."""

    def find_metrics():
        metrics = job.namespace.fetch_metrics()
        return metrics.get("statestore_rocksdb_keys", 0) >= 0.9 * job.workload.key_count and metrics

    metrics = wait_until("the RocksDB metrics", find_metrics)
    assert metrics["statestore_rocksdb_keys"] < 2 * job.workload.key_count
    assert metrics["statestore_rocksdb_sst_bytes"] >= 0.9 * job.workload.key_count * job.workload.value_bytes
    assert (
        min(metrics[f"statestore_rocksdb_block_cache_{outcome}_total"] for outcome in ("hits", "misses")) > 0
    )
    return metrics


def list_missing_metrics():
    """Returns the metrics that an alert or a dashboard panel uses and the operator does not export."""
    referenced_names = re.findall(
        r"statestore_\w+",
        "".join((CHART_DIRECTORY / file_name).read_text() for file_name in ("alerts.yaml", "dashboard.json")),
    )
    return set(referenced_names) - {series.partition("{")[0] for series in fetch_metrics()}
