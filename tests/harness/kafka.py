"""A single-node Kafka broker, and clients that write and read JSON rows."""

import json
import socket
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from .cluster import REPO, CommandError, Json, wait_until

# The tests run in the control plane's network namespace, which every pod can reach at this address.
CONTROL_PLANE_HOST = "10.200.0.1"
PORT = 9092
PARTITION_COUNT = 6
TIMEOUT_SECONDS = 60


@contextmanager
def run_broker(directory: Path, host: str = CONTROL_PLANE_HOST) -> Iterator[str]:
    """Runs a broker with its data and its log in `directory`, and yields its `host:port` address."""
    address, log_path = f"{host}:{PORT}", directory / "broker.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [REPO / "tests/sandbox/kafka", "run", directory, address], stdout=log, stderr=log
        )

    def is_listening() -> bool:
        if process.poll() is not None:
            raise CommandError(f"Kafka exited with code {process.returncode}: {log_path.read_text()}")
        with suppress(OSError), socket.create_connection((host, PORT), timeout=1):
            return True
        return False

    try:
        wait_until(f"Kafka to listen on {address}", is_listening, interval_seconds=0.25)
        yield address
    finally:
        process.kill()
        process.wait()


def create_topics(broker_address: str, topics: Iterable[str]) -> None:
    client = AdminClient({"bootstrap.servers": broker_address})
    for future in client.create_topics([NewTopic(topic, PARTITION_COUNT) for topic in topics]).values():
        future.result(TIMEOUT_SECONDS)


class RowWriter:
    """An idempotent producer, so a retry neither duplicates nor reorders a partition's rows."""

    def __init__(self, broker_address: str) -> None:
        self._producer = Producer({"bootstrap.servers": broker_address, "enable.idempotence": True})
        self._errors: list[KafkaError] = []

    def write_row(self, topic: str, partition: int, row: Json) -> None:
        self._producer.produce(topic, json.dumps(row), partition=partition, on_delivery=self._record_error)

    def flush_rows(self) -> None:
        """Waits until the broker has acknowledged every row. Raises an exception if it has not."""
        if pending_count := self._producer.flush(TIMEOUT_SECONDS):
            raise TimeoutError(f"Kafka did not acknowledge {pending_count} rows in {TIMEOUT_SECONDS} s")
        if self._errors:
            raise KafkaException(self._errors[0])

    def _record_error(self, error: KafkaError | None, _message: Message) -> None:
        if error:
            self._errors.append(error)


def read_committed_rows(
    broker_address: str, topic: str, expected_count: int, timeout_seconds: float
) -> list[Json]:
    """Returns the committed rows of `topic`, in offset order within each partition.

    Reads until it has at least `expected_count` rows and no further row arrives for a second. After
    `timeout_seconds` it returns the rows that it has, so that the caller can report the missing ones.
    """
    consumer = Consumer(
        {
            "bootstrap.servers": broker_address,
            "group.id": "output-check",
            "enable.auto.commit": False,
            "isolation.level": "read_committed",
        }
    )
    rows: list[Json] = []

    def read_batch() -> bool:
        messages = consumer.consume(100_000, timeout=1)
        for message in messages:
            if error := message.error():
                raise KafkaException(error)
            # A tombstone has no value.
            rows.append(json.loads(message.value() or "null"))
        return not messages and len(rows) >= expected_count

    try:
        consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in range(PARTITION_COUNT)])
        with suppress(TimeoutError):
            wait_until(f"{expected_count} rows in {topic}", read_batch, timeout_seconds, 0)
    finally:
        consumer.close()
    return rows
