"""How long one operator takes to make many deployments ready, and the memory that it needs.

The chart's operator runs on the local end-to-end cluster. The other pods are reported ready without
being run, so the time is that of the operator and the control plane, which share this machine.
"""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

from e2e.harness.chart import Release
from e2e.harness.cluster import Cluster
from e2e.harness.deployment import manifest, tiny_spec
from e2e.harness.local import LocalCluster
from e2e.harness.tools import installed_tools
from e2e.harness.waiting import wait_for

MEMORY_LIMIT_MB = 300
TIMEOUT_S = 900


def operator_process() -> psutil.Process:
    (process,) = (
        child
        for child in psutil.Process().children(recursive=True)
        if child.name() == "disagg" and "operator" in child.cmdline()
    )
    return process


def peak_memory_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) * 1024 / 1e6


def ready_count(cluster: Cluster) -> int:
    path = '{.items[*].status.conditions[?(@.type=="Ready")].status}'
    return cluster.kubectl("get", "dd", "-A", "-o", f"jsonpath={path}").split().count("True")


def measure(cluster: Cluster, deployments: int, namespaces: list[str]) -> float:
    """Prints the figures, and returns the operator's peak memory in MB."""
    release = Release(cluster, "disagg-system")
    for namespace in (release.namespace, *namespaces):
        cluster.create_namespace(namespace)
    release.install()
    wait_for("a leader", release.leader)
    operator = operator_process()
    idle_mb, idle_cpu_s = peak_memory_mb(operator), sum(operator.cpu_times()[:2])
    manifests = [manifest(f"chat-{n}", tiny_spec(pretend=True)) for n in range(deployments)]

    started_s = time.monotonic()
    for index, namespace in enumerate(namespaces):
        cluster.apply(namespace, *manifests[index :: len(namespaces)])
    wait_for("every deployment", lambda: ready_count(cluster) == deployments, TIMEOUT_S, poll_s=2)
    elapsed_s = time.monotonic() - started_s

    cpu_s, peak_mb = sum(operator.cpu_times()[:2]) - idle_cpu_s, peak_memory_mb(operator)
    writes = sum(len(release.writes(namespace)) for namespace in namespaces)
    print(f"{deployments} deployments in {len(namespaces)} namespaces, {psutil.cpu_count()} cores")
    print(f"all ready after      {elapsed_s:.0f} s")
    print(f"operator CPU         {cpu_s:.0f} s")
    print(f"operator writes      {writes / deployments:.1f} for each deployment")
    print(f"operator peak RSS    {peak_mb:.0f} MB ({idle_mb:.0f} MB with no deployment)")
    return peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deployments", type=int, default=200)
    parser.add_argument("--namespaces", type=int, default=10)
    arguments = parser.parse_args()
    if not 1 <= arguments.namespaces <= arguments.deployments <= 1000:
        parser.error("choose 1 <= --namespaces <= --deployments <= 1000")
    namespaces = [f"team-{n}" for n in range(arguments.namespaces)]
    with tempfile.TemporaryDirectory() as folder:
        cluster = LocalCluster(Path(folder), installed_tools())
        with cluster.running():
            cluster.install_lws()
            peak_mb = measure(cluster, arguments.deployments, namespaces)
    if peak_mb >= MEMORY_LIMIT_MB:
        sys.exit(f"the operator must stay under {MEMORY_LIMIT_MB} MB")


if __name__ == "__main__":
    main()
