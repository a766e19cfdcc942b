"""A real Prometheus, set up from PodMonitors as the Prometheus Operator would set it up."""

import contextlib
import json
import re
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import yaml

from e2e.harness.api import Object
from e2e.harness.cluster import Cluster
from e2e.harness.daemon import Daemon
from e2e.harness.waiting import TIMEOUT_S
from tests.support.ports import reserved_port


@contextlib.contextmanager
def prometheus(cluster: Cluster, monitors: Iterable[Object]) -> Iterator[Callable[[str], Any]]:
    """Yields a function from a query to its results."""
    folder = cluster.folder / "prometheus"
    folder.mkdir()
    jobs = [_job(cluster, monitor) for monitor in monitors]
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{reserved_port()}"
    flags = ("--config.file=config.yaml", f"--web.listen-address={address}")
    daemon = Daemon(folder / "prometheus.log", cluster.tools / "prometheus", *flags, cwd=folder)

    def ask(query: str) -> Any:
        daemon.check_alive()
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_S) as reply:
                return json.load(reply)["data"]["result"]
        except OSError as error:
            if getattr(error, "code", None) == 400:
                raise ValueError(f"{query} is not valid") from None
            return []  # It is still starting.

    daemon.start()
    try:
        yield ask
    finally:
        daemon.kill()


def _job(cluster: Cluster, monitor: Object) -> Object:
    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    discovery: Object = {"role": "pod", "kubeconfig_file": str(cluster.folder / "kubeconfig")}
    if not spec.get("namespaceSelector", {}).get("any"):
        discovery["namespaces"] = {"names": [monitor["metadata"]["namespace"]]}
    required = {"pod_container_port_name": endpoint["port"]}
    for key, value in spec["selector"].get("matchLabels", {}).items():
        required[f"pod_label_{key}"] = value
    for expression in spec["selector"].get("matchExpressions", []):
        assert expression["operator"] == "Exists"
        required[f"pod_labelpresent_{expression['key']}"] = "true"
    rules = [
        {"action": "keep", "source_labels": [_meta(name)], "regex": value}
        for name, value in required.items()
    ]
    for name, label in (("namespace", "namespace"), ("pod_name", "pod")):
        rules.append({"source_labels": [_meta(name)], "target_label": label})
    for rule in endpoint.get("relabelings", []):
        rules.append({re.sub("([A-Z])", r"_\1", key).lower(): rule[key] for key in rule})
    return {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": rules,
    }


def _meta(name: str) -> str:
    return "__meta_kubernetes_" + re.sub(r"\W", "_", name)
