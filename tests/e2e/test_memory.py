"""The memory plan compared with Flink's calculator, jemalloc on other C libraries, and a real OOM kill."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml
from stub_pods import build_worker_pod, start_pod

from harness.cluster import REPO, run_command, wait_until
from harness.flink import FlinkJob

FLINK_CALCULATOR = "org.apache.flink.runtime.util.bash.BashJavaUtils"


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """A directory with the binary and the jemalloc library from the statestore image."""
    directory = tmp_path_factory.mktemp("image")
    for path in ("/usr/local/bin/statestore", "/usr/lib/statestore/libjemalloc.so.2"):
        run_command(REPO / "tests/sandbox/images", "statestore-file", path, directory)
    return directory


@pytest.mark.parametrize(
    "sizes",
    [
        {"process.size": "1728m"},
        {"process.size": "32g", "managed.fraction": 0.55},
        {"process.size": "5000000001b", "task.heap.size": "1g", "managed.fraction": 0.3},
        {"flink.size": "3 gb", "network.max": "100m", "task.off-heap.size": "77m"},
        {"task.heap.size": "1000m", "managed.size": "333m", "jvm-overhead.fraction": 0.17},
    ],
)
def test_flink_memory_plan_equals_result_of_flink_calculator(image_directory, tmp_path, sizes):
    config, pod = tmp_path / "config.yaml", build_worker_pod("planned")
    config.write_text(yaml.safe_dump({f"taskmanager.memory.{key}": value for key, value in sizes.items()}))
    del pod["spec"]["containers"][0]["resources"]
    file_options = [f"--profile={REPO}/examples/profile.yaml", "--pod=-", f"--config={config}"]
    mutated_pod = json.loads(
        run_command(
            image_directory / "statestore",
            "render",
            *file_options,
            "--output=json",
            stdin_text=json.dumps(pod),
        )
    )
    annotation = mutated_pod["metadata"]["annotations"]["statestore.dev/memory"]
    plan = {name: int(size) for name, size in re.findall(r"(.*): .* \((\d+)\)", annotation)}

    install_directory = FlinkJob.get_install_directory()
    calculator_output = run_command(
        "java",
        "-cp",
        f"{install_directory}/bin/*:{install_directory}/lib/*",
        FLINK_CALCULATOR,
        "GET_TM_RESOURCE_PARAMS",
        "--configDir",
        tmp_path,
    )
    flink_sizes = {
        name: int(size)
        for name, size in re.findall(r"(Xmx|MaxDirectMemorySize|[\w.-]+(?==))=?(\d+)", calculator_output)
    }
    assert plan["heap"] == flink_sizes["Xmx"]
    assert plan["direct"] + plan["network"] == flink_sizes["MaxDirectMemorySize"]
    flink_keys = {
        "metaspace": "jvm-metaspace.size",
        "network": "network.max",
        "managed": "managed.size",
        "JVM overhead": "jvm-overhead.max",
    }
    for part, key in flink_keys.items():
        assert plan[part] == flink_sizes[f"taskmanager.memory.{key}"], part


@pytest.mark.parametrize("library", ["glibc 2.17", "musl"])
def test_jemalloc_loads_without_a_new_glibc_or_libstdcxx(image_directory, tmp_path, library):
    program, sysroot = (
        tmp_path / "program",
        Path(os.environ["STATESTORE_SANDBOX"], "tools/x86_64-conda-linux-gnu/sysroot"),
    )
    old_glibc_options = [
        f"--sysroot={sysroot}",
        f"-B{sysroot}/usr/lib64",
        f"-L{sysroot}/usr/lib64",
        f"-Wl,--dynamic-linker={sysroot}/lib64/ld-2.17.so,-rpath={sysroot}/lib64,--disable-new-dtags",
    ]
    compiler = ["musl-gcc"] if library == "musl" else ["gcc", *old_glibc_options]
    run_command(*compiler, "-fPIC", "-pie", "-o", program, REPO / "tests/probes/uses_jemalloc.c")
    malloc_conf = "MALLOC_CONF=narenas:3,background_thread:true,dirty_decay_ms:1000"
    assert run_command("env", f"LD_PRELOAD={image_directory}/libjemalloc.so.2", malloc_conf, program) == "3"


def test_status_shows_peak_memory_and_oom_event_shows_memory_plan(namespace):
    namespace.apply_profile(memory={"headroom": "64Mi"})
    pod = build_worker_pod("leaking", restartPolicy="Never")
    container = pod["spec"]["containers"][0]
    container["resources"]["limits"]["memory"] = "128Mi"
    # Writes hook.json as the hook would. `tail` buffers its input in memory, because it has no newline.
    container["command"][
        2
    ] = """cd /statestore/pods/$STATESTORE_POD_UID; echo '{"jemalloc":false,"periods":[]}' >hook.json
        (head -c 100M /dev/zero; until [ -e more ]; do sleep 1; done; cat /dev/zero) | tail"""
    start_pod(namespace, pod)

    def get_job_status():
        return namespace.get_profile_status().get("jobs", [{}])[0]

    wait_until(
        "the peak memory in the status",
        lambda: re.fullmatch(r"1[0-4]\dMi", get_job_status().get("memory", {}).get("peak", "")),
    )
    assert get_job_status()["memory"]["limit"] == "192Mi"
    assert "leaking runs without jemalloc" in get_job_status()["problems"][0]
    namespace.run_kubectl(
        "exec", "leaking", "--", "sh", "-c", "touch /statestore/pods/$STATESTORE_POD_UID/more"
    )
    (event,) = wait_until("the OOMKilled event", lambda: namespace.list_events("OOMKilled"))
    assert (
        event["message"] == "leaking was OOM-killed; its memory plan was 192Mi = 128Mi Flink's process"
        " + 64.0Mi allocator slack and page cache"
    )
    assert (
        "raise memory.headroom from 64Mi"
        in namespace.wait_for_condition("MemoryFits", "OutOfMemory")["message"]
    )
