"""An installed release of the chart, and what its operator has asked of the API server."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from e2e.harness.api import Object
from e2e.harness.cluster import Cluster
from e2e.harness.tools import REPO
from e2e.harness.waiting import TIMEOUT_S, wait_for

CHART = REPO / "charts" / "disagg"
IMAGES: dict[str, str] = yaml.safe_load((CHART / "values.yaml").read_text())["images"]
OPERATOR = "disagg-operator"
_WRITES = ("create", "update", "patch", "delete", "deletecollection")


@dataclass(frozen=True)
class Release:
    cluster: Cluster
    namespace: str
    chart: Path = CHART

    def install(self, *values: str) -> None:
        self._helm("install", values)

    def upgrade(self, *values: str) -> None:
        self._helm("upgrade", values, "--reuse-values")

    def _helm(self, verb: str, values: tuple[str, ...], *flags: str) -> None:
        flags += (*(f"--set={value}" for value in values), "--wait", f"--timeout={TIMEOUT_S}s")
        self.cluster.helm(verb, "disagg", self.chart, "-n", self.namespace, *flags)

    def uninstall(self) -> None:
        self.scale(0)  # while it still may give up its lease
        self.cluster.helm("uninstall", "disagg", "-n", self.namespace)

    def pods(self) -> list[Object]:
        selector = "app.kubernetes.io/component=operator"
        return list(self.cluster.list(self.namespace, "pods", selector))

    def leader(self) -> str | None:
        lease = self.cluster.get(self.namespace, "lease", OPERATOR)
        return lease["spec"].get("holderIdentity") if lease else None

    def scale(self, replicas: int) -> None:
        target = ("-n", self.namespace, f"deployment/{OPERATOR}")
        self.cluster.kubectl("scale", *target, f"--replicas={replicas}")
        self.cluster.kubectl("rollout", "status", *target, f"--timeout={TIMEOUT_S}s")
        wait_for(f"{replicas} operator pods", lambda: len(self.pods()) == replicas)

    @contextlib.contextmanager
    def scaled_to(self, replicas: int) -> Iterator[None]:
        self.scale(replicas)
        try:
            yield
        finally:
            self.scale(1)

    def requests(self) -> list[Object]:
        """The audit log's entries for the operator's service account, oldest first."""
        user = f"system:serviceaccount:{self.namespace}:{OPERATOR}"
        return [entry for entry in self.cluster.audited() if entry["user"]["username"] == user]

    def writes(self, namespace: str) -> list[Object]:
        return [
            entry
            for entry in self.requests()
            if entry["verb"] in _WRITES and entry["objectRef"].get("namespace") == namespace
        ]
