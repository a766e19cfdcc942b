"""The back end that needs no Docker: a real control plane, the test node and the LWS stand-in."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import yaml

from e2e.harness import control_plane
from e2e.harness.access import Access
from e2e.harness.api import Object
from e2e.harness.cluster import LWS_CRD_NAME, Cluster
from e2e.harness.daemon import Daemon
from e2e.harness.node.pod import pod_folder
from e2e.harness.tools import REPO, lws_crd_file
from e2e.harness.waiting import wait_for

RESERVATION_PORT = 6442
# Between them, these import nearly all that a pod does.
_MODULES_OF_PODS = (
    "disagg_operator.main",
    "disagg_router.main",
    "disagg_router.pod_discovery",
    "disagg_worker.loader.load_model",
    "disagg_worker.server.main",
)


def _cache_bytecode() -> None:
    """Pods see the checkout read-only, so each would compile anew what is not cached."""
    command = [sys.executable, "-c", f"import {', '.join(_MODULES_OF_PODS)}"]
    subprocess.run(command, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""}, check=True)


@contextlib.contextmanager
def _reserved_network() -> Iterator[str]:
    """The first address of a loopback /16 that no other run of the suite is using."""
    for octet in range(100, 200):
        with socket.socket() as reservation:
            try:
                reservation.bind((f"127.{octet}.0.1", RESERVATION_PORT))
            except OSError:
                continue
            yield f"127.{octet}.0.1"
            return
    raise RuntimeError("no loopback network is free; the local back end needs Linux")


class LocalCluster(Cluster):
    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._access = access = Access(self.folder, stack.enter_context(_reserved_network()))
            access.create()
            self._daemons: list[Daemon] = []
            stack.callback(self._clean_up)
            self._api_server = control_plane.api_server(self.tools, access, self.audit_log)
            self._start(control_plane.etcd(self.tools, access), self._api_server)
            _cache_bytecode()
            control_plane.wait_until_ready(self._api_server, access)
            self._start(
                *control_plane.controllers(self.tools, access),
                self._module("node", self.tools / "bwrap"),
                self._module("lws"),
            )
            wait_for("the test node and the LWS stand-in", self._registered)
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

    def logs(self, pod: Object) -> str:
        logs = sorted(pod_folder(self.folder, pod).glob("*.log"))
        return "".join(log.read_text(errors="replace") for log in logs)
