"""The Flink SQL job in tests/jobs/flink/OrdersSql.java, the producer of its input and the check of its output.

The output depends on the state of every operator. A duplicate repeats any earlier order, a new order joins a
customer from before the failures, and some customers arrive last and join the orders from before the failures.
"""

import base64
import hashlib
import random
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.error import HTTPError

from .cluster import Json, wait_until
from .flink import FlinkJob
from .kafka import PARTITION_COUNT, RowWriter, create_topics, read_committed_rows

TOPICS = ("orders", "customers", "customer_totals", "product_windows")
CUSTOMER_COUNT = 2000
LATE_CUSTOMER_COUNT = 200
PRODUCT_COUNT = 50
# The join keeps every order, so the initial orders make about 32 MiB of state.
INITIAL_ORDER_COUNT = 32_768
NOTE_BYTES = 1024
DUPLICATE_PROBABILITY = 0.2
ORDERS_PER_SECOND = 50
# Event time depends only on an order's index, so the windows do not depend on the test's timing.
FIRST_ORDER_TIME_MS = 1_800_000_000_000
ORDER_INTERVAL_MS = 1000 // ORDERS_PER_SECOND
WINDOW_SIZE_MS = 10_000


class Order(NamedTuple):
    order_id: str
    customer_id: str
    product_id: int
    amount: int
    note: str
    order_time_ms: int


class OutputMismatchError(Exception):
    """The job's committed output differs from the output that its input implies."""


class OrderProducer:
    """Creates the job's topics, writes its input, and keeps that input for `check_output`."""

    def __init__(self, broker_address: str) -> None:
        create_topics(broker_address, TOPICS)
        self._writer = RowWriter(broker_address)
        self._rng = random.Random(0)
        self.orders: list[Order] = []
        self.customer_addresses = {
            self._generate_text(16): self._generate_text(64) for _ in range(CUSTOMER_COUNT)
        }
        self._customer_ids = list(self.customer_addresses)

    @contextmanager
    def keep_writing(self) -> Iterator[None]:
        """Writes the initial input, then writes orders until the block ends, and then completes the input."""
        self._write_customers(self._customer_ids[LATE_CUSTOMER_COUNT:])
        self._write_new_orders(INITIAL_ORDER_COUNT)
        stop_event = threading.Event()

        def write_until_stopped() -> None:
            while not stop_event.wait(0.2):
                self._write_new_orders(ORDERS_PER_SECOND // 5)

        with ThreadPoolExecutor() as pool:
            future = pool.submit(write_until_stopped)
            try:
                yield
            finally:
                stop_event.set()
            future.result()
        self._write_customers(self._customer_ids[:LATE_CUSTOMER_COUNT])
        self._close_windows()

    def _generate_text(self, length: int) -> str:
        """Returns random text, which scatters keys and which RocksDB cannot compress."""
        return base64.b64encode(self._rng.randbytes(length * 3 // 4)).decode()

    def _write_customers(self, customer_ids: list[str]) -> None:
        for index, customer_id in enumerate(customer_ids):
            row = {"customer_id": customer_id, "address": self.customer_addresses[customer_id]}
            self._writer.write_row("customers", index % PARTITION_COUNT, row)
        self._writer.flush_rows()

    def _write_new_orders(self, order_count: int) -> None:
        for index in range(len(self.orders), len(self.orders) + order_count):
            order = Order(
                order_id=self._generate_text(16),
                customer_id=self._rng.choice(self._customer_ids),
                product_id=self._rng.randrange(PRODUCT_COUNT),
                amount=self._rng.randrange(1, 100_000),
                note=self._generate_text(NOTE_BYTES),
                order_time_ms=FIRST_ORDER_TIME_MS + index * ORDER_INTERVAL_MS,
            )
            self.orders.append(order)
            self._write_order(index)
            if self._rng.random() < DUPLICATE_PROBABILITY:
                self._write_order(self._rng.randrange(index + 1))
        self._writer.flush_rows()

    def _write_order(self, index: int) -> None:
        # A duplicate follows its original in the same partition, so the job never keeps a late copy.
        self._writer.write_row("orders", index % PARTITION_COUNT, self.orders[index]._asdict())

    def _close_windows(self) -> None:
        """Advances each partition's watermark past every window, with an order that causes no output."""
        order_time_ms = self.orders[-1].order_time_ms + 2 * WINDOW_SIZE_MS
        for partition in range(PARTITION_COUNT):
            order = Order(f"watermark-{partition}", "unknown", 0, 0, "", order_time_ms)
            self._writer.write_row("orders", partition, order._asdict())
        self._writer.flush_rows()


def check_output(broker_address: str, producer: OrderProducer, timeout_seconds: float = 120) -> None:
    """Raises OutputMismatchError unless the committed output has each expected row exactly once."""
    rows = read_committed_rows(broker_address, "customer_totals", len(producer.orders), timeout_seconds)
    _compare_rows("customer_totals", _compute_joined_orders(producer), _compute_increments(rows))

    expected_windows = _compute_windows(producer.orders)
    rows = read_committed_rows(broker_address, "product_windows", len(expected_windows), timeout_seconds)
    columns = ("window_start", "product_id", "order_count", "total_amount")
    _compare_rows("product_windows", expected_windows, [tuple(row[name] for name in columns) for row in rows])


def _compute_joined_orders(producer: OrderProducer) -> list[Json]:
    """Returns the increment that each order must cause, in the format of `_compute_increments`."""

    def compute_digest(order: Order) -> str:
        return hashlib.md5((order.note + producer.customer_addresses[order.customer_id]).encode()).hexdigest()

    return [
        (order.customer_id, order.order_id, compute_digest(order), 1, order.amount)
        for order in producer.orders
    ]


def _compute_increments(rows: list[Json]) -> list[Json]:
    """Converts running totals to (customer ID, order ID, digest, count increment, amount increment).

    The totals depend on the sequence in which a customer's orders reach the join, and the increments do not.
    """
    increments = []
    previous_totals: dict[str, tuple[int, int]] = {}
    for row in rows:
        if row is None:
            raise OutputMismatchError("customer_totals has a tombstone, but the input deletes nothing")
        customer_id, count, amount = row["customer_id"], row["order_count"], row["total_amount"]
        previous_count, previous_amount = previous_totals.get(customer_id, (0, 0))
        previous_totals[customer_id] = (count, amount)
        identity = (customer_id, row["last_order_id"], row["last_digest"])
        increments.append((*identity, count - previous_count, amount - previous_amount))
    return increments


def _compute_windows(orders: list[Order]) -> list[Json]:
    """Returns (window start, product ID, order count, total amount) for each window and product."""
    amounts_by_window = defaultdict(list)
    for order in orders:
        start_ms = order.order_time_ms - order.order_time_ms % WINDOW_SIZE_MS
        amounts_by_window[start_ms, order.product_id].append(order.amount)
    return [
        (f"{datetime.fromtimestamp(start_ms / 1000, UTC):%F %T}", product_id, len(amounts), sum(amounts))
        for (start_ms, product_id), amounts in amounts_by_window.items()
    ]


def _compare_rows(topic: str, expected_rows: list[Json], actual_rows: list[Json]) -> None:
    expected, actual = Counter(expected_rows), Counter(actual_rows)
    missing, extra = expected - actual, actual - expected
    if missing or extra:
        raise OutputMismatchError(
            f"{topic} has {actual.total()} rows, expected {expected.total()}: "
            f"{missing.total()} are missing, such as {list(missing)[:3]}, and "
            f"{extra.total()} are duplicated or wrong, such as {list(extra)[:3]}"
        )


class Execution(NamedTuple):
    """One attempt of the job, in which every subtask runs."""

    # The job is one failover region, so each restart increments the attempt number of every subtask.
    restart_count: int
    parallelism: int
    # The IDs of the TaskManagers that run a subtask. In native mode, these are pod names.
    task_managers: set[str]


@dataclass
class FlinkSqlJob(FlinkJob):
    """Runs with Kubernetes high availability. It logs no progress reports, so the audit methods do not apply."""

    # The tag of the image that `images flink-sql` builds.
    version: str = f"{FlinkJob.version}-sql"
    parallelism: int = PARTITION_COUNT
    broker_address: str = field(kw_only=True)
    # With high availability, Flink derives the job ID from the cluster ID, so runs need separate directories.
    storage_uri: str = field(default_factory=lambda: f"s3://state/orders/sql-{uuid.uuid4().hex[:8]}")

    def build_settings(self, example_settings: Json) -> Json:
        sql_settings = {
            "orders-sql.bootstrap-servers": self.broker_address,
            "taskmanager.numberOfTaskSlots": 2,
            "high-availability.type": "kubernetes",
            "high-availability.storageDir": f"{self.storage_uri}/ha",
            "execution.checkpointing.dir": self.storage_uri,
            # The optimizing JIT compilers of four new JVMs would use both cores.
            **{f"env.java.opts.{role}": "-XX:TieredStopAtLevel=1" for role in ("jobmanager", "taskmanager")},
        }
        return super().build_settings(example_settings | sql_settings)

    @property
    def checkpoint_uri(self) -> str:
        return f"{self.storage_uri}/{self.url.rpartition('/')[2]}"

    def find_execution(self) -> Execution | None:
        """Returns the current execution, or None unless every subtask runs in the same attempt."""
        try:
            vertices = [
                self.fetch_rest_api(f"/vertices/{vertex['id']}")
                for vertex in self.fetch_rest_api()["vertices"]
            ]
        except HTTPError:
            # The adaptive scheduler has no execution graph while it waits for slots.
            return None
        subtasks = [subtask for vertex in vertices for subtask in vertex["subtasks"]]
        if {subtask["status"] for subtask in subtasks} != {"RUNNING"}:
            return None
        # A rescale adds subtasks at attempt 0, so only subtask 0 has taken part in every restart.
        attempts = {vertex["subtasks"][0]["attempt"] for vertex in vertices}
        if len(attempts) > 1:
            return None
        return Execution(
            restart_count=attempts.pop(),
            parallelism=min(vertex["parallelism"] for vertex in vertices),
            task_managers={subtask["taskmanager-id"] for subtask in subtasks},
        )

    def wait_for_execution(
        self, description: str, predicate: Callable[[Execution], bool], timeout_seconds: float = 180
    ) -> Execution:
        """Waits until every subtask runs and `predicate` is true, and returns that execution."""

        def find_matching_execution() -> Execution | None:
            execution = self.find_execution()
            return execution if execution and predicate(execution) else None

        try:
            return wait_until(description, find_matching_execution, timeout_seconds)
        except TimeoutError as error:
            error.add_note(f"current execution: {self.find_execution()}")
            error.add_note("\n".join(["latest failures:", *self.list_failures()[:2]]))
            raise

    def wait_for_initial_orders(self, timeout_seconds: float = 180) -> None:
        """Waits until a checkpoint has committed the output of the initial orders."""
        # Each window of the initial orders has a row for almost every product.
        window_count = INITIAL_ORDER_COUNT * ORDER_INTERVAL_MS // WINDOW_SIZE_MS
        expected_count = (window_count - 1) * PRODUCT_COUNT
        rows = read_committed_rows(self.broker_address, "product_windows", expected_count, timeout_seconds)
        if len(rows) < expected_count:
            raise TimeoutError(
                f"product_windows has {len(rows)} rows after {timeout_seconds} s, expected {expected_count}; "
                f"latest failures: {self.list_failures()[:2]}"
            )
