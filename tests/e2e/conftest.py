from collections.abc import Iterator

import pytest

from harness.cluster import SYSTEM_NAMESPACE, install_statestore, run_unchecked
from harness.namespace import Namespace


@pytest.fixture(scope="session", autouse=True)
def _installed_chart() -> None:
    install_statestore()


@pytest.fixture(scope="module")
def namespace(request: pytest.FixtureRequest) -> Iterator[Namespace]:
    """A namespace that all tests of a module share."""
    namespace = Namespace(request.module.__name__.replace("_", "-"))
    yield namespace
    namespace.delete()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Adds the cluster's state to each failure report, because the cluster is deleted after the run."""
    report = yield
    if report.failed:
        for arguments in (
            ["get", "pods,staterestores", "--all-namespaces", "--output=wide"],
            ["get", "statestoreprofiles", "--all-namespaces", "--output=yaml"],
            ["get", "events", "--all-namespaces", "--field-selector=type=Warning"],
            [
                "logs",
                "--namespace",
                SYSTEM_NAMESPACE,
                "--selector=app.kubernetes.io/component=operator",
                "--tail=40",
            ],
        ):
            report.sections.append((" ".join(arguments), run_unchecked("kubectl", *arguments).stdout))
    return report
