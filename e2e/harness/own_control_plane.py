"""A cluster of a real control plane on this machine, the LWS stand-in, and one node."""

import contextlib
import json
import shutil
import sys
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import yaml

from e2e.harness import control_plane
from e2e.harness.access import Access
from e2e.harness.cluster import LWS_CRD_NAME, Cluster
from e2e.harness.daemon import Daemon
from e2e.harness.tools import REPO, lws_crd_file
from e2e.harness.waiting import wait_for


class OwnControlPlane(Cluster):
    has_kubelet: bool

    @abstractmethod
    def _network(self) -> contextlib.AbstractContextManager[str]:
        """The control plane's address, which is the first of the cluster's /16."""

    @abstractmethod
    def _node(self) -> list[Daemon]:
        """What to start for the cluster to have its node."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._access = access = Access(self.folder, stack.enter_context(self._network()))
            access.create()
            self._daemons: list[Daemon] = []
            stack.callback(self._clean_up)
            self._api_server = control_plane.api_server(
                self.tools, access, self.audit_log, has_kubelet=self.has_kubelet
            )
            self._start(control_plane.etcd(self.tools, access), self._api_server)
            node = self._node()
            control_plane.wait_until_ready(self._api_server, access)
            self._start(
                *control_plane.controllers(self.tools, access, has_kubelet=self.has_kubelet),
                *node,
                self._module("lws"),
            )
            wait_for("the node and the LWS stand-in", self._registered)
            yield
            self._check_alive()

    def _module(self, name: str, *arguments: Path) -> Daemon:
        command = (sys.executable, "-m", f"e2e.harness.{name}", self.folder, self._access.host)
        return Daemon(self.folder / f"{name}.log", *command, *arguments, cwd=REPO)

    def _start(self, *daemons: Daemon) -> None:
        for daemon in daemons:
            daemon.start()
            self._daemons.append(daemon)

    def _check_alive(self) -> None:
        for daemon in self._daemons:
            daemon.check_alive()

    def _registered(self) -> bool:
        self._check_alive()
        return len(self.list("default", "nodes,mutatingwebhookconfigurations")) == 2

    def _clean_up(self) -> None:
        """Keeps the logs and drops the bulk."""
        for daemon in reversed(self._daemons):
            daemon.kill()
        for bulk in (self.folder / "etcd", *self.folder.glob("pods/*/volumes")):
            shutil.rmtree(bulk, ignore_errors=True)

    @cached_property
    def _lws_crd(self) -> str:
        for document in yaml.load_all(lws_crd_file().read_bytes(), yaml.CSafeLoader):
            if document and document["metadata"]["name"] == LWS_CRD_NAME:
                document["spec"].pop("conversion", None)  # it names the real controller's Service
                return json.dumps(document)
        raise RuntimeError(f"{lws_crd_file()} does not have the CRD {LWS_CRD_NAME}")

    def install_lws(self) -> None:
        self.kubectl("apply", "--server-side", "-f", "-", stdin=self._lws_crd)
        wait_for("the API server to serve LeaderWorkerSets", self._serves_lws)

    def _serves_lws(self) -> bool:
        return LWS_CRD_NAME in self.kubectl("api-resources", "-o", "name")

    @contextlib.contextmanager
    def api_server_down(self) -> Iterator[None]:
        self._api_server.kill()
        try:
            yield
        finally:
            self._api_server.start()
            control_plane.wait_until_ready(self._api_server, self._access)

    def service_url(self, namespace: str, name: str) -> str:
        spec = self.get(namespace, "service", name)["spec"]
        return f"http://{spec['clusterIP']}:{spec['ports'][0]['port']}"
