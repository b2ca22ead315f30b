"""Tenant isolation: one job's pods and profile cannot affect another job or the operator."""

import os
import socket
import urllib.request
from urllib.error import HTTPError

import pytest
from stub_pods import build_coordinator_pod, build_worker_pod, start_pod

from harness.cluster import list_system_pods, run_on_node, wait_until

# A Perl HTTP server that redirects every request to the URL in its argument.
REDIRECT_SERVER = """
my $server = IO::Socket::INET->new(LocalPort => 8081, Listen => 5, ReuseAddr => 1);
while (my $client = $server->accept) {
    while (<$client>) { last if /^\\s*$/ }
    print $client "HTTP/1.1 307 Moved\\r\\nLocation: $ARGV[0]\\r\\nContent-Length: 0\\r\\n\\r\\n";
    print STDERR "request\\n";
}
"""


def run_in_pod(namespace, pod, script):
    return namespace.run_kubectl("exec", pod, "--", "sh", "-c", script)


def test_pod_cannot_see_files_of_other_jobs_and_agent_does_not_follow_its_symlinks(namespace):
    namespace.apply_profile()
    other_pod = start_pod(namespace, build_worker_pod("victim", job="payments", nodeName="n1"))
    start_pod(namespace, build_worker_pod("observer", nodeName="n1"))
    run_in_pod(
        namespace,
        "victim",
        "echo secret | tee /statestore/cache/payments-data /statestore/pods/$STATESTORE_POD_UID/payments-data",
    )
    assert (
        run_in_pod(
            namespace, "observer", "find / -name payments-data -not -path '/proc/*' 2>/dev/null || true"
        )
        == ""
    )

    other_job_path = f"{namespace.name}/orders/payments"
    pod_directory = "/statestore/pods/$STATESTORE_POD_UID"
    commands = [
        f"ln -s /disk/statestore/jobs/{other_job_path} {pod_directory}/absolute",
        f"ln -s ../../../payments {pod_directory}/relative",
        f"mkdir {pod_directory}/-rf",
        f"touch \"{pod_directory}/$(printf 'a\\nb')\"",
        f"! ls {pod_directory}/relative/",
    ]
    run_in_pod(namespace, "observer", " && ".join(commands))
    namespace.run_kubectl("delete", "pod", "observer")
    jobs_directory = "/mnt/nvme/statestore/jobs"
    wait_until(
        "the deletion of the pod's directory",
        lambda: not run_on_node("n1", f"find {jobs_directory} -name relative || true"),
    )
    other_directory = f"{jobs_directory}/{other_job_path}"
    paths = f"cache/payments-data pods/{other_pod['metadata']['uid']}/payments-data"
    assert run_on_node("n1", f"cd {other_directory} && cat {paths}") == "secret\n" * 2


@pytest.mark.parametrize(
    ("method", "path", "expected_status"),
    [("GET", "report", 200), ("PUT", "caches/test-tenants/orders/payments/hurry", 204)],
)
def test_agent_requires_its_pod_uid_as_bearer_token(namespace, method, path, expected_status):
    # The agent responds to a PUT with 404 unless the job has a cache directory on its node.
    namespace.apply_profile()
    start_pod(namespace, build_worker_pod(f"{method.lower()}-target", job="payments", nodeName="n1"))
    (agent,) = (pod for pod in list_system_pods("agent") if pod["spec"]["nodeName"] == "n1")

    def request_status_code(token):
        url, headers = f"http://{agent['status']['podIP']}:9750/{path}", {"Authorization": f"Bearer {token}"}
        try:
            return urllib.request.urlopen(
                urllib.request.Request(url, headers=headers, method=method), timeout=10
            ).status
        except HTTPError as error:
            return error.code

    assert request_status_code("") == 401
    assert request_status_code("guess") == 401
    assert request_status_code(agent["metadata"]["uid"]) == expected_status


def test_operator_connects_to_neither_profile_endpoint_nor_redirect_target(namespace):
    api_host = os.environ["AWS_ENDPOINT_URL"].split("//")[1].rpartition(".")[0] + ".1"
    with socket.create_server((api_host, 0)) as listener:
        url = f"http://{api_host}:{listener.getsockname()[1]}"
        namespace.apply_profile(
            checkpoints={"location": "s3://state/orders", "secretName": "s3-credentials", "endpoint": url}
        )
        job_manager = build_coordinator_pod("redirects")
        job_manager["spec"]["containers"][0]["command"] = [
            "perl",
            "-MIO::Socket::INET",
            "-e",
            REDIRECT_SERVER,
            url,
        ]
        start_pod(namespace, job_manager)
        wait_until(
            "two requests from the operator",
            lambda: namespace.run_kubectl("logs", "redirects").count("request") >= 2,
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
