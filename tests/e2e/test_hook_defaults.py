"""The hook's corruption handler and conditional defaults, in a JVM without a cluster."""

import re

import pytest

from harness.cluster import REPO, run_command

HOOK_JAR = REPO / "hook/target/statestore-hook.jar"
ROCKSDB_EXCEPTION = """package org.rocksdb;
public class RocksDBException extends Exception {
    public static class Status { public String getCode() { return "Corruption"; } }
    public RocksDBException(String message) { super(message); }
    public Status getStatus() { return new Status(); }
    public static void main(String[] arguments) { new RocksDBException(arguments[0]); }
}"""
SPARK_CONF = """package org.apache.spark;
public class SparkConf {
    private final java.util.Map<String, String> settings = new java.util.TreeMap<>();
    public SparkConf set(String key, String value) { settings.put(key, value); return this; }
    public SparkConf setIfMissing(String key, String value) { settings.putIfAbsent(key, value); return this; }
    public boolean getBoolean(String key, boolean unset) {
        return Boolean.parseBoolean(settings.getOrDefault(key, "" + unset));
    }
    public void validateSettings() {}
    public static void main(String[] arguments) {
        SparkConf conf = new SparkConf();
        for (String argument : arguments) { conf.set(argument.split("=")[0], argument.split("=")[1]); }
        conf.validateSettings();
        System.out.print(conf.settings.get("interval"));
    }
}"""


@pytest.fixture(scope="module")
def class_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classes")
    for source in (ROCKSDB_EXCEPTION, SPARK_CONF):
        (directory / f"{re.findall(r'public class (\w+)', source)[0]}.java").write_text(source)
    run_command("javac", "-d", directory, *directory.glob("*.java"))
    return directory


def create_local_copy(working_directory, job, checkpoint, is_uploaded):
    """Returns the live SST of `job`, and its hard link in the copy for local recovery."""
    live_file = working_directory / f"tmp/job_{job}/db/000012.sst"
    checkpoint_directory = working_directory / f"localState/aid_1/jid_{job}/vtx_1_sti_0/chk_{checkpoint}"
    link = checkpoint_directory / "backend" / live_file.name
    for file in (live_file, link):
        file.parent.mkdir(parents=True, exist_ok=True)
    live_file.touch()
    link.hardlink_to(live_file)
    if is_uploaded:
        (checkpoint_directory / "_task_state_snapshot").touch()
    return live_file, link


def report_corruption(class_path, pod_directory, message):
    hook_option = f"-javaagent:{HOOK_JAR}={pod_directory}/cache,{pod_directory}/hook.json"
    run_command("java", hook_option, "-cp", class_path, "org.rocksdb.RocksDBException", message)


@pytest.mark.parametrize("disk", ["pod", "user-defined"])
def test_corruption_invalidates_only_the_copies_that_link_the_corrupt_file(class_path, tmp_path, disk):
    (tmp_path / "pod").mkdir()
    working_directory = tmp_path / disk / "tm_10.0.0.1:6122-f00d"
    corrupt_file, uploaded_link = create_local_copy(working_directory, "corrupt", 1, is_uploaded=True)
    _, uploading_link = create_local_copy(working_directory, "corrupt", 2, is_uploaded=False)
    other_links = [create_local_copy(working_directory, "other", index, index == 1)[1] for index in (1, 2)]

    report_corruption(class_path, tmp_path / "pod", f"block checksum mismatch in {corrupt_file} offset 0")
    assert all(link.exists() for link in other_links)
    # An existing directory without the SST would become a checkpoint without it.
    assert not uploaded_link.parent.exists()
    assert not uploading_link.parent.exists()


def test_corruption_without_a_file_name_keeps_checkpoints_in_progress(class_path, tmp_path):
    _, uploaded_link = create_local_copy(tmp_path / "tm_1", "any", 1, is_uploaded=True)
    _, uploading_link = create_local_copy(tmp_path / "tm_1", "any", 2, is_uploaded=False)

    report_corruption(class_path, tmp_path, "bad entry in block")
    assert uploading_link.exists()
    assert not uploaded_link.parent.exists()


@pytest.mark.parametrize(
    ("job_settings", "written_settings", "expected_interval"),
    [
        ([], "", "null"),
        (["changelog=true"], "", "10s"),
        (["changelog=true", "interval=5m"], "", "5m"),
        ([], "changelog=true", "10s"),
        (["changelog=true"], "changelog=false", "null"),
    ],
)
def test_maintenance_interval_is_set_only_with_changelogs(
    class_path, job_settings, written_settings, expected_interval
):
    variables = ["STATESTORE_SPARK_CONF_IF=changelog interval=10s"]
    if written_settings:
        variables.append(f"STATESTORE_SPARK_WRITTEN={written_settings}")
    java_command = [
        "java",
        f"-javaagent:{HOOK_JAR}=coordinator",
        "-cp",
        class_path,
        "org.apache.spark.SparkConf",
    ]
    assert run_command("env", *variables, *java_command, *job_settings) == expected_interval
