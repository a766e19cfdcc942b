"""The back end with a real kubelet and the built images, in a guest of the local control plane."""

import contextlib
from collections.abc import Iterator

from e2e.harness.api import is_ready
from e2e.harness.daemon import Daemon
from e2e.harness.own_control_plane import OwnControlPlane
from e2e.harness.tools import installed_tools
from e2e.vm import machine, network
from e2e.vm.build import DNS_PACKAGES


class VmCluster(OwnControlPlane):
    has_kubelet = True

    @contextlib.contextmanager
    def _network(self) -> Iterator[str]:
        network.create()
        yield network.HOST

    def _node(self) -> list[Daemon]:
        return [machine.guest(self._access, self.shared), self._dns()]

    def _dns(self) -> Daemon:
        """Answers for the cluster's names, and asks nobody about others."""
        config = self.folder / "Corefile"
        kubernetes = f"kubernetes cluster.local {{\nkubeconfig {self._access.kubeconfig} e2e\n}}"
        config.write_text(f". {{\nbind {network.HOST}\n{kubernetes}\n}}\n")
        coredns = installed_tools(DNS_PACKAGES) / "coredns"
        return Daemon(self.folder / "coredns.log", coredns, "-conf", config)

    def _registered(self) -> bool:
        return super()._registered() and all(map(is_ready, self.list("default", "nodes")))
