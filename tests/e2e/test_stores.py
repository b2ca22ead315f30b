"""Runs the same CLI tests against every kind of object store."""

import base64
import hmac
import json
import os
import shutil
import signal
import subprocess
import urllib.request
import uuid
import zipfile
from contextlib import contextmanager, suppress
from email.utils import formatdate
from pathlib import Path

import pytest

from harness.cluster import (
    REPO,
    CommandError,
    extract_binary,
    list_objects,
    run_command,
    run_unchecked,
    wait_until,
)
from harness.spark import SparkJob

AZURE_KEY = base64.b64encode(b"sandbox-key").decode()
AZURITE_URL = "http://127.0.0.1:10000/sandbox"


def run_statestore(*arguments):
    return json.loads(run_command(extract_binary(), *arguments, "--output=json"))


@contextmanager
def run_store_server(name, directory):
    with (directory / "log").open("w") as log:
        command = [REPO / "tests/sandbox/stores", name, directory]
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def create_container():
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    string_to_sign = "PUT" + 12 * "\n" + "".join(f"{key}:{value}\n" for key, value in headers.items())
    string_to_sign += "/sandbox/sandbox/state\nrestype:container"
    signature = base64.b64encode(
        hmac.digest(base64.b64decode(AZURE_KEY), string_to_sign.encode(), "sha256")
    ).decode()
    headers["Authorization"] = f"SharedKey sandbox:{signature}"
    request = urllib.request.Request(f"{AZURITE_URL}/state?restype=container", headers=headers, method="PUT")
    with suppress(OSError):
        return urllib.request.urlopen(request, timeout=5)


@pytest.fixture(
    params=[
        "local",
        "s3",
        *(pytest.param(kind, marks=pytest.mark.stores) for kind in ("tls", "azurite", "hdfs")),
    ]
)
def store(request, tmp_path_factory, monkeypatch):
    """The URI of an empty prefix in a running store."""
    kind, directory = request.param, tmp_path_factory.mktemp("store")
    if kind in ("local", "s3"):
        yield {"local": f"file://{directory}", "s3": f"s3a://backups/{uuid.uuid4()}"}[kind]
        return
    variables, root_uri = {
        "tls": (
            {"AWS_ENDPOINT_URL": "https://127.0.0.1:9443", "SSL_CERT_FILE": directory / "ca.crt"},
            "s3p://state",
        ),
        "azurite": (
            {
                "AZURITE_ACCOUNTS": f"sandbox:{AZURE_KEY}",
                "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY,
                "AZURE_STORAGE_ENDPOINT": AZURITE_URL,
            },
            "abfss://state@sandbox.dfs.core.windows.net",
        ),
        "hdfs": ({}, "hdfs://127.0.0.1:8020"),
    }[kind]
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with run_store_server(kind, directory):
        if kind == "azurite":
            wait_until("Azurite", create_container)
        if kind == "hdfs":
            wait_until(
                "the HDFS data node",
                lambda: "Successfully sent block report" in (directory / "log").read_text(),
            )
        wait_until(
            kind,
            lambda: not run_unchecked(extract_binary(), "archive", "prune", f"{root_uri}/probe").returncode,
            60,
        )
        yield root_uri


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def create_spark_checkpoint(directory, extra_bytes):
    """Extracts a Spark checkpoint, adds a file of `extra_bytes` to its source log, and returns its path."""
    zipfile.ZipFile(REPO / "tests/fixtures/spark/4.3.0.zip").extractall(directory)
    with (directory / "format-2/sources/0/large").open("wb") as file:
        file.truncate(extra_bytes)
        for offset in range(0, extra_bytes - 16, 1 << 22):
            file.seek(offset)
            file.write(os.urandom(16))
    return directory / "format-2"


def restore_archive(archive, target, *options):
    return run_statestore("archive", "restore", archive, f"--into={target}", "--accept-rewind", *options)


def test_store_supports_prefetch_snapshot_restore_and_prune(store, tmp_path):
    seed_archive, live_uri, archive = tmp_path / "seed", f"{store}/live 50%+ä", f"{store}/archive/"
    run_statestore(
        "archive", "copy", seed_archive, create_spark_checkpoint(tmp_path / "fixture", 20 << 20), "--id=seed"
    )
    restore_archive(seed_archive, tmp_path / "expected")
    restore_archive(seed_archive, live_uri)

    files = run_statestore("inspect", live_uri)["files"]
    run_command(extract_binary(), "prefetch", live_uri, "--into", tmp_path / "cache")
    expected = read_files(tmp_path / "expected")
    cached_contents = sorted(read_files(tmp_path / "cache/objects").values())
    assert cached_contents == sorted(expected[Path(file["uri"].partition("ä/")[2])] for file in files)

    first_report, second_report = (
        run_statestore("archive", "copy", archive, live_uri, f"--id={snapshot_id}") for snapshot_id in "ab"
    )
    assert second_report["copiedBytes"] < first_report["copiedBytes"] == first_report["bytes"]
    assert run_statestore("archive", "prune", archive, "a", "b")["kept"].keys() == {"b"}
    assert [snapshot["id"] for snapshot in run_statestore("archive", "list", archive)["snapshots"]] == ["b"]
    with pytest.raises(CommandError, match="is not empty"):
        restore_archive(archive, f"{live_uri}/state")
    restore_archive(archive, f"{store}/again")
    run_statestore("archive", "copy", tmp_path / "last", f"{store}/again", "--id=last")
    restore_archive(tmp_path / "last", tmp_path / "actual")
    actual = read_files(tmp_path / "actual")
    # Each restore assigns a new query id.
    assert actual.pop(Path("metadata")) != expected.pop(Path("metadata"))
    assert actual == expected


@pytest.mark.stores
def test_object_over_5_gib_is_copied_across_buckets_and_killed_copy_leaves_no_parts(tmp_path):
    checkpoint_directory = create_spark_checkpoint(tmp_path, 5200 << 20)
    live_uri, archive = "s3://state/large", "s3://backups/large"
    run_command("s5cmd", "cp", f"{checkpoint_directory}/", f"{live_uri}/")
    uploads_directory = Path(os.environ["KUBECONFIG"]).with_name("s3") / ".minio.sys/multipart"

    copy_process = subprocess.Popen([extract_binary(), "archive", "copy", archive, live_uri, "--id=killed"])
    wait_until("an uploaded part", lambda: list(uploads_directory.rglob("part.*")), interval_seconds=0.1)
    copy_process.kill()
    copy_process.wait()
    run_statestore("archive", "prune", archive, "killed")
    assert (list_objects(archive), list(uploads_directory.rglob("part.*"))) == ([], [])

    run_statestore("archive", "copy", archive, live_uri, "--id=whole")
    copied_uri = f"{archive}/snapshots/whole/large/sources/0/large"
    run_command(
        "bash",
        "-o",
        "pipefail",
        "-c",
        's5cmd cat "$0" | cmp - "$1"',
        copied_uri,
        checkpoint_directory / "sources/0/large",
    )
    for prefix_uri in (live_uri, archive):
        run_command("s5cmd", "rm", f"{prefix_uri}/*")


def test_restored_transform_with_state_query_does_not_need_its_old_checkpoint(tmp_path):
    install_directory = run_command(REPO / "tests/sandbox/images", "spark-home", SparkJob.version).strip()
    class_path = f"{install_directory}/jars/*:{tmp_path}"
    run_command(
        "javac",
        "-Xlint:all,-path",
        "-Werror",
        "-proc:none",
        "-cp",
        class_path,
        "-d",
        tmp_path,
        REPO / "tests/probes/TransformQuery.java",
    )
    settings = {
        "master": "local[1]",
        "ui.enabled": "false",
        "driver.host": "127.0.0.1",
        "sql.shuffle.partitions": 1,
        "sql.streaming.stateStore.providerClass": "org.apache.spark.sql.execution.streaming.state.RocksDBStateStoreProvider",
    }

    def process_input_file(name, checkpoint):
        (tmp_path / "input").mkdir(exist_ok=True)
        (tmp_path / "input" / name).write_text("a\nb\n")
        options = [f"-Dspark.{key}={value}" for key, value in settings.items()]
        java_command = [
            "env",
            "SPARK_LOCAL_IP=127.0.0.1",
            "java",
            "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
            "-XX:TieredStopAtLevel=1",
        ]
        return run_command(
            *java_command,
            *options,
            "-cp",
            class_path,
            "TransformQuery",
            tmp_path / "input",
            tmp_path / checkpoint,
        ).split()[-1]

    assert process_input_file("first", "old") == "[2]"
    run_command(extract_binary(), "archive", "copy", tmp_path / "archive", tmp_path / "old", "--id=a")
    shutil.rmtree(tmp_path / "old")
    run_command(
        extract_binary(),
        "archive",
        "restore",
        tmp_path / "archive",
        "--into",
        tmp_path / "new",
        "--accept-rewind",
    )
    assert process_input_file("second", "new") == "[4]"
