"""Prevents a Flink savepoint from completing."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.cluster import run_on_node
from harness.flink import FlinkJob


@contextmanager
def block_savepoints(job: FlinkJob) -> Iterator[None]:
    """Drops the TaskManagers' requests for the job's savepoint files. Checkpoints and access probes pass."""
    prefix = f"savepoint-{job.url.rpartition('/')[2][:6]}-"
    rule = f"FORWARD -p tcp --dport 9000 -m string --algo bm --string {prefix} -j DROP"
    nodes = {worker.node for worker in job.list_workers()}
    for node in nodes:
        run_on_node(node, f"iptables -I {rule}")
    try:
        yield
    finally:
        for node in nodes:
            run_on_node(node, f"iptables -D {rule}")
