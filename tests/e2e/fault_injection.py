"""Faults on a sandbox node. Each function fails, or returns 0, if its fault affected nothing."""

from harness.cluster import run_on_node

# Arguments for pkill.
PROCESS_PATTERNS = {
    "agent": "-f '^/usr/local/bin/statestore agent'",
    "follower": "-f '^/usr/local/bin/statestore prefetch'",
    "kubelet": "-x kubelet",
}
# Shell scripts that corrupt the SST "$1".
CORRUPTION_SCRIPTS = {
    "truncated": 'truncate --size -4096 "$1"',
    # The middle of an SST is a data block, whose checksum RocksDB verifies only when it reads the block.
    "flipped": 'printf broken | dd of="$1" bs=1 seek=$(($(stat -c %s "$1") / 2)) conv=notrunc status=none',
    # The last bytes of an SST are its footer, which RocksDB checks when it opens the file.
    "zeroed-footer": 'size=$(stat -c %s "$1") && truncate -s -64 "$1" && truncate -s "$size" "$1"',
}


def signal_processes(node: str, component: str, signal: str) -> int:
    """Sends `signal` to the processes of `component` on `node`, and returns their count."""
    # pkill exits with code 1 if no process matches.
    return int(run_on_node(node, f"pkill -{signal} --count {PROCESS_PATTERNS[component]} || [ $? = 1 ]"))


def suspend_jvms(node: str, duration_seconds: int) -> None:
    """Suspends every JVM on `node` for `duration_seconds`. Raises CommandError if there is none."""
    run_on_node(node, f"pkill -STOP -x java && sleep {duration_seconds} && pkill -CONT -x java")


def drop_pod_traffic(node: str, duration_seconds: int, match: str = "") -> None:
    """Drops the pod traffic of `node`, or the part of it that the iptables options in `match` select."""
    rule = f"FORWARD {match} -j DROP"
    listing = run_on_node(
        node, f"iptables -I {rule} && sleep {duration_seconds}; iptables -nvxL FORWARD; iptables -D {rule}"
    )
    # A rule's line starts with its packet count, its byte count and its target.
    rows = [line.split() for line in listing.splitlines()]
    dropped_count = sum(int(row[0]) for row in rows if row[2:3] == ["DROP"])
    assert dropped_count > 0, f"the rule {rule!r} on {node} dropped no packet:\n{listing}"


def build_corruption_command(path: str, corruption: str, *find_conditions: str) -> str:
    """Returns a shell command that corrupts the matching files over 1 MiB and prints their paths."""
    action = f"-exec sh -c '{CORRUPTION_SCRIPTS[corruption]}' - {{}} ';' -print"
    # find exits with an error if `path` is missing, or if a file is deleted during the scan.
    return f"find {path} -size +1M {' '.join(find_conditions)} {action} || true"


def corrupt_files(node: str, path: str, corruption: str, *find_conditions: str) -> int:
    """Corrupts the files over 1 MiB under `path` that match `find_conditions`, and returns their count."""
    return len(run_on_node(node, build_corruption_command(path, corruption, *find_conditions)).split())


STALLS = {"process": suspend_jvms, "network": drop_pod_traffic}
