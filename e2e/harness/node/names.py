"""Stands in for a headless Service's DNS records with one /etc/hosts that all containers mount."""

from pathlib import Path

from e2e.harness.api import Object


def hosts_file(cluster_folder: Path) -> Path:
    return cluster_folder / "hosts"


class Hosts:
    def __init__(self, cluster_folder: Path) -> None:
        self._file = hosts_file(cluster_folder)
        self._own = Path("/etc/hosts").read_text()
        self._addresses: dict[str, str] = {}
        self._file.write_text(self._own)

    def add(self, pod: Object, address: str) -> None:
        """A pod takes its name over from the one that it replaces."""
        if not (subdomain := pod["spec"].get("subdomain")):
            return
        name = f"{pod['spec']['hostname']}.{subdomain}.{pod['metadata']['namespace']}"
        self._addresses[name] = address
        lines = [f"{address} {name}\n" for name, address in self._addresses.items()]
        # In place, since it is mounted, and never empty, since it is being read.
        with self._file.open("r+") as file:
            file.write("".join([self._own, "\n", *lines]))
            file.truncate()
