"""Restored queries and their sinks, on a real Spark in local mode. These tests use no cluster."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.cluster import REPO, CommandError, extract_binary, run_command

pytestmark = pytest.mark.soak

DEDUPLICATE_STATEMENT = "select value from unique_input"


@pytest.fixture(scope="module", autouse=True)
def _installed_chart() -> None:
    """Overrides the fixture that installs the chart."""


@dataclass
class LocalSpark:
    process: subprocess.Popen

    def run_command(self, *fields):
        print(*fields, sep="\t", file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            status, _, result = line.partition(" ")
            if status == "ok":
                return result
            if status == "error":
                raise CommandError(result)
        raise CommandError(f"Spark exited with code {self.process.wait()}")

    def read_values(self, table):
        return sorted(json.loads(self.run_command("sql", f"select value from {table}")))


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    directory = tmp_path_factory.mktemp("spark")
    java, libraries = run_command(REPO / "tests/sandbox/iceberg").splitlines()
    class_path = f"{libraries}:{directory}"
    options = ["-Xlint:all,-path", "-Werror", "-proc:none", "--release=17", "-cp", class_path]
    run_command("javac", *options, "-d", directory, REPO / "tests/probes/SinkQueries.java")
    settings = {
        "master": "local[1]",
        "ui.enabled": "false",
        "driver.host": "127.0.0.1",
        "sql.shuffle.partitions": 2,
        "sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "sql.catalog.lake.type": "hadoop",
        "sql.catalog.lake.warehouse": directory / "lake",
        # Snappy loads its musl library wherever musl is installed, as it is by the sandbox.
        "sql.parquet.compression.codec": "none",
        # A prepared log must be valid for an interval other than the default.
        "sql.streaming.fileSink.log.compactInterval": 3,
        "sql.streaming.stateStore.providerClass": "org.apache.spark.sql.execution.streaming.state.RocksDBStateStoreProvider",
    }
    command = [
        java,
        f"-javaagent:{REPO}/hook/target/statestore-hook.jar=coordinator",
        *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in ("sun.nio.ch", "java.nio")),
        "-XX:TieredStopAtLevel=1",
        *(f"-Dspark.{key}={value}" for key, value in settings.items()),
        *("-cp", class_path, "SinkQueries"),
    ]
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "STATESTORE_POD_UID": "local"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (directory / "spark.log").open("w") as log,
        subprocess.Popen(command, cwd=directory, env=environment, stderr=log, **pipes) as process,
    ):
        yield LocalSpark(process)


@dataclass
class Query:
    """Reads the numbers from 0 upwards, one in each input file."""

    spark: LocalSpark
    directory: Path
    sink_format: str
    statement: str = DEDUPLICATE_STATEMENT
    row_count: int = 0

    def process_rows(self, added_row_count, checkpoint, sink, files_per_batch=1):
        input_directory = self.directory / "input"
        input_directory.mkdir(parents=True, exist_ok=True)
        for value in range(self.row_count, self.row_count + added_row_count):
            file = input_directory / f"{value}.csv"
            file.write_text(f"{value}\n")
            # Spark orders input files by modification time.
            os.utime(file, (value + 1, value + 1))
        self.row_count += added_row_count
        source = (self.statement, input_directory, files_per_batch)
        self.spark.run_command("stream", *source, self.sink_format, sink, self.directory / checkpoint)

    def run_archive(self, action, *arguments):
        program = os.environ.get("STATESTORE_BINARY") or extract_binary()
        return run_command(program, "archive", action, self.directory / "archive", *arguments)

    def take_snapshot(self, snapshot_id):
        self.run_archive("copy", self.directory / "original", f"--id={snapshot_id}")

    def restore_snapshot(self, snapshot_id, checkpoint, *options):
        target = f"--into={self.directory / checkpoint}"
        self.run_archive("restore", f"--name={snapshot_id}", target, "--accept-rewind", *options)


def test_iceberg_sink_loses_no_row_after_a_rewind(spark, tmp_path):
    query, table = Query(spark, tmp_path, "iceberg"), "lake.test.output"
    spark.run_command("sql", f"create table {table} (value long) using iceberg")
    query.process_rows(2, "original", table)
    query.take_snapshot("first")
    query.process_rows(2, "original", table)

    # Batch 2 first held row 2, and now holds rows 2 to 6.
    query.restore_snapshot("first", "restored")
    query.process_rows(3, "restored", table, files_per_batch=100)
    assert spark.read_values(table) == [0, 1, 2, 2, 3, 3, 4, 5, 6]

    # The same snapshot at the same location must not repeat the restored query's id either.
    shutil.rmtree(tmp_path / "restored")
    query.restore_snapshot("first", "restored")
    query.process_rows(1, "restored", table, files_per_batch=100)
    assert set(spark.read_values(table)) == set(range(8))


def test_prepared_file_sink_loses_no_row_past_its_first_compaction(spark, tmp_path):
    query = Query(spark, tmp_path, "parquet")
    query.process_rows(7, "original", tmp_path / "sink")
    query.take_snapshot("batch-6")
    query.process_rows(10, "original", tmp_path / "sink")
    query.take_snapshot("batch-16")
    query.process_rows(4, "original", tmp_path / "sink")

    for batch in (6, 16):
        sink = tmp_path / f"sink-{batch}"
        query.restore_snapshot(f"batch-{batch}", f"restored-{batch}", f"--file-sink={sink}")
        assert spark.read_values(f"(select count(*) as value from text.`{sink}`)") == [0]
        query.process_rows(0, f"restored-{batch}", sink)
        assert "part-" in (sink / "_spark_metadata/19.compact").read_text()
        assert spark.read_values(f"parquet.`{sink}`") == list(range(batch + 1, 21))


def test_restored_query_fails_before_its_old_file_sink_discards_a_batch(spark, tmp_path):
    query, sink = Query(spark, tmp_path, "parquet"), tmp_path / "sink"
    query.process_rows(1, "original", sink)
    query.take_snapshot("first")
    query.process_rows(2, "original", sink)
    query.restore_snapshot("first", "restored")
    for _ in range(2):
        with pytest.raises(CommandError, match=r"would discard batches 1 to 2 .*--file-sink"):
            query.process_rows(1, "restored", sink, files_per_batch=100)
    assert not (tmp_path / "restored/commits/1").exists()

    # A query that was not restored behaves as it does without the hook.
    query.process_rows(0, "unrelated", sink, files_per_batch=100)


def test_restored_query_keeps_a_file_sink_that_is_not_ahead(spark, tmp_path):
    query, sink = Query(spark, tmp_path, "parquet"), tmp_path / "sink"
    query.process_rows(1, "original", sink)
    query.take_snapshot("first")
    query.restore_snapshot("first", "restored")
    query.process_rows(1, "restored", sink)
    # A crash between the sink's commit and the query's makes Spark repeat the batch.
    for commit in (tmp_path / "restored/commits").glob("*1*"):
        commit.unlink()
    query.process_rows(1, "restored", sink)
    assert spark.read_values(f"parquet.`{sink}`") == [0, 1, 2]


def test_restored_query_fails_after_one_batch_if_its_old_file_sink_is_one_batch_ahead(spark, tmp_path):
    query, sink = Query(spark, tmp_path, "parquet"), tmp_path / "sink"
    query.process_rows(1, "original", sink)
    query.take_snapshot("first")
    query.process_rows(1, "original", sink)
    query.restore_snapshot("first", "restored")
    # The skipped batch writes no state, so the next batch cannot load it.
    with pytest.raises(CommandError, match=r"CANNOT_LOAD_STATE_STORE.*/2\."):
        query.process_rows(1, "restored", sink)


@pytest.mark.parametrize("statement", ["select value from input limit 5", "select count(*) from input"])
def test_operator_with_one_partition_is_complete(spark, tmp_path, statement):
    query = Query(spark, tmp_path, "noop", statement)
    query.process_rows(1, "original", "unused")
    assert not list(tmp_path.glob("original/state/0/1/*.zip"))
    query.take_snapshot("first")
    query.restore_snapshot("first", "restored")
    query.process_rows(1, "restored", "unused")
