"""The cluster that the tests share, and the report of its state when one of them fails."""

import contextlib
import itertools
import re

import pytest

from e2e.harness.cluster import CommandError
from e2e.harness.kind import KindCluster
from e2e.harness.local import LocalCluster
from e2e.harness.tools import installed_tools
from e2e.vm.cluster import VmCluster

BACK_ENDS = {"local": LocalCluster, "kind": KindCluster, "vm": VmCluster}
LOG_TAIL_LINES = 30
_numbers = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--cluster", choices=BACK_ENDS, default="local", help="the back end to use")


@pytest.fixture(scope="session")
def cluster(request, tmp_path_factory):
    back_end = BACK_ENDS[request.config.getoption("--cluster")]
    cluster = back_end(tmp_path_factory.mktemp("cluster"), installed_tools())
    with cluster.running():
        cluster.install_lws()
        yield cluster


@contextlib.contextmanager
def _namespace(cluster, purpose):
    words = re.sub(r"[^a-z0-9]+", "-", purpose.removeprefix("test_").lower())
    name = f"{words[:30].strip('-')}-{next(_numbers)}"
    cluster.create_namespace(name)
    yield name
    cluster.kubectl("delete", "namespace", name, "--wait=false")


@pytest.fixture
def namespace(cluster, request):
    with _namespace(cluster, request.node.name) as name:
        yield name


@pytest.fixture(scope="module")
def module_namespace(cluster, request):
    with _namespace(cluster, request.path.stem) as name:
        yield name


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (cluster := getattr(item, "funcargs", {}).get("cluster")):
        with contextlib.suppress(CommandError):
            report.sections.extend(_describe(cluster))
    return report


def _describe(cluster):
    yield f"pods (logs in {cluster.folder})", cluster.kubectl("get", "pods", "-A")
    yield "warnings", cluster.kubectl("get", "events", "-A", "--field-selector=type=Warning")
    for namespace in cluster.list("default", "namespaces", "pod-security.kubernetes.io/enforce"):
        for pod in cluster.list(namespace["metadata"]["name"], "pods"):
            if lines := cluster.logs(pod).splitlines():
                yield f"log of {pod['metadata']['name']}", "\n".join(lines[-LOG_TAIL_LINES:])
