"""The back end that needs no Docker: a real control plane, the test node and the LWS stand-in."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator

from e2e.harness.api import Object
from e2e.harness.daemon import Daemon
from e2e.harness.node.pod import pod_folder
from e2e.harness.own_control_plane import OwnControlPlane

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


class LocalCluster(OwnControlPlane):
    has_kubelet = False

    def _network(self) -> contextlib.AbstractContextManager[str]:
        return _reserved_network()

    def _node(self) -> list[Daemon]:
        _cache_bytecode()
        return [self._module("node", self.tools / "bwrap")]

    def logs(self, pod: Object) -> str:
        logs = sorted(pod_folder(self.folder, pod).glob("*.log"))
        return "".join(log.read_text(errors="replace") for log in logs)
