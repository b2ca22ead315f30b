"""The hook in a JVM with stub engine classes. The recovery tests cover the real engines."""

import json

from harness.cluster import REPO, run_command, run_unchecked

HOOK_JAR = REPO / "hook/target/statestore-hook.jar"
UNSUPPORTED_DOWNLOADER = """
package org.apache.flink.state.rocksdb;
public class RocksDBStateDownloader {
    void downloadDataForStateHandle(String otherArgument) { System.out.println("downloaded"); }
    public static void main(String[] args) { new RocksDBStateDownloader().downloadDataForStateHandle(""); }
}
"""


def run_unsupported_flink(directory, agent_argument):
    (directory / "RocksDBStateDownloader.java").write_text(UNSUPPORTED_DOWNLOADER)
    run_command("javac", "-d", directory, directory / "RocksDBStateDownloader.java")
    main_class = "org.apache.flink.state.rocksdb.RocksDBStateDownloader"
    return run_unchecked("java", f"-javaagent:{HOOK_JAR}{agent_argument}", "-cp", directory, main_class)


def test_unsupported_flink_runs_unmodified_and_hook_status_reports_it(tmp_path):
    assert run_unsupported_flink(tmp_path, f"={tmp_path}/cache,{tmp_path}/hook.json").stdout == "downloaded\n"
    assert "version is not known" in json.loads((tmp_path / "hook.json").read_text())["problem"]


def test_jvm_starts_if_hook_has_no_arguments(tmp_path):
    result = run_unsupported_flink(tmp_path, "")
    assert (result.stdout, result.returncode) == ("downloaded\n", 0)
    assert "the hook is off" in result.stderr


def test_hook_disables_strict_capacity_limit_of_spark_block_cache(tmp_path):
    manager_class = "org.apache.spark.sql.execution.streaming.state.RocksDBMemoryManager$"
    (tmp_path / "LRUCache.java").write_text("""package org.rocksdb; public class LRUCache {
        public LRUCache(long size, int bits, boolean isStrict, double ratio) {
            System.out.print(size + " " + bits + " " + isStrict + " " + ratio); } }""")
    (
        tmp_path / "Manager.java"
    ).write_text(f"""package {manager_class.rpartition(".")[0]}; class RocksDBMemoryManager$ {{
        public static void main(String[] args) {{ new org.rocksdb.LRUCache(5, -1, true, 0.25); }} }}""")
    run_command("javac", "-d", tmp_path, *tmp_path.glob("*.java"))
    hook_option = f"-javaagent:{HOOK_JAR}={tmp_path}/cache,{tmp_path}/hook.json"
    assert run_command("java", hook_option, "-cp", tmp_path, manager_class) == "5 -1 false 0.25"
