"""Workers on a 1 GiB disk, formatted as ext4 and as XFS."""

import pytest
from stub_pods import build_worker_pod, start_pod

from harness.cluster import (
    REPO,
    kill_node,
    remove_node,
    run_command,
    run_on_node,
    run_unchecked,
    wait_for_statestore,
    wait_until,
)

NODE = "n4"
POD_DIRECTORY = "/statestore/pods/$STATESTORE_POD_UID"


@pytest.fixture(scope="module", params=["xfs", pytest.param("ext4", marks=pytest.mark.soak)])
def _small_disk(request):
    run_command(
        "env", "DISK_SIZE=1G", f"DISK_TYPE={request.param}", REPO / "tests/sandbox/cluster", "start-node", "4"
    )
    wait_for_statestore()
    yield
    kill_node(NODE)
    remove_node(NODE)


@pytest.fixture
def _two_workers(namespace, _small_disk):
    namespace.apply_profile(volume={"size": "400Mi", "nodeSelector": {"kubernetes.io/hostname": NODE}})
    namespace.wait_for_condition("DiskFits", "Reserved")
    for name in ("within-limit", "disk-filler"):
        start_pod(namespace, build_worker_pod(name))
    yield
    namespace.run_kubectl("delete", "pods", "--all")


def run_in_pod(namespace, pod, script):
    return run_unchecked("kubectl", "--namespace", namespace.name, "exec", pod, "--", "sh", "-c", script)


@pytest.mark.usefixtures("_two_workers")
def test_disk_is_not_overcommitted_and_full_disk_evicts_cache_then_oversized_worker(namespace):
    namespace.apply_manifests(build_worker_pod("third"))
    wait_until(
        "a FailedScheduling event",
        lambda: any(
            "statestore.dev/disk" in event["message"] for event in namespace.list_events("FailedScheduling")
        ),
    )
    namespace.run_kubectl("delete", "pod", "third")

    script = f"fallocate -l 100M {POD_DIRECTORY}/state && fallocate -l 200M /statestore/cache/left"
    assert run_in_pod(namespace, "within-limit", script).returncode == 0
    capacity_bytes, free_bytes = map(
        int, run_in_pod(namespace, "disk-filler", "df -B1 --output=size,avail /statestore").stdout.split()[2:]
    )
    run_in_pod(
        namespace,
        "disk-filler",
        f"fallocate -l {free_bytes - capacity_bytes * 12 // 100} {POD_DIRECTORY}/state",
    )
    wait_until(
        "the eviction of the cache",
        lambda: run_in_pod(namespace, "within-limit", "ls /statestore/cache").stdout == "",
        60,
    )
    assert "disk-filler" in namespace.wait_for_condition("DiskFits", "Outgrown")["message"]

    assert (
        "No space left"
        in run_in_pod(namespace, "disk-filler", f"dd if=/dev/zero of={POD_DIRECTORY}/more bs=1M").stderr
    )
    namespace.run_kubectl("wait", "--for=delete", "pod/disk-filler", "--timeout=60s")
    assert "disk-filler" in namespace.list_events("VolumeOutgrown")[-1]["message"]
    wait_until(
        "free space for the remaining worker",
        lambda: (
            run_in_pod(namespace, "within-limit", f"fallocate -l 250M {POD_DIRECTORY}/more").returncode == 0
        ),
        60,
    )


def test_prepare_nvme_script_formats_only_blank_devices():
    prepare_command = f"{REPO}/examples/prepare-nvme.sh $device /run/prepared"
    script = f"""set -e; truncate --size 400M /run/blank; device=$(losetup --find --show /run/blank)
        trap 'losetup --detach $device; rm /run/blank' EXIT
        {prepare_command}; touch /run/prepared/kept; umount /run/prepared
        {prepare_command}; ls /run/prepared; umount /run/prepared
        mkfs.ext4 -q -F -L data $device; {prepare_command} 2>&1 || blkid --probe --output value --match-tag TYPE $device"""
    kept_file, error_message, filesystem = run_on_node("n1", script).splitlines()
    assert (kept_file, filesystem) == ("kept", "ext4")
    assert error_message.endswith("found existing signatures: ext4 data")
