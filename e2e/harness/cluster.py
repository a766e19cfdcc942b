"""What a test may do to a cluster: kubectl, helm, and the few things that back ends do apart."""

import json
import os
import subprocess
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from e2e.harness.api import Object
from e2e.harness.daemon import LAZY_GO
from e2e.harness.waiting import TIMEOUT_S, wait_for

LWS_CRD_NAME = "leaderworkersets.leaderworkerset.x-k8s.io"
SHARED_CLAIM = "shared"


class CommandError(Exception):
    """kubectl or helm failed; the message is what it printed."""


class Cluster(ABC):
    def __init__(self, folder: Path, tools: Path) -> None:
        self.folder = folder
        self.tools = tools
        self.shared = folder / "shared"
        """A folder that pods mount through the claim SHARED_CLAIM."""
        self.audit_log = folder / "audit" / "audit.log"
        self._audited: list[Object] = []
        self.shared.mkdir()
        self.shared.chmod(0o777)
        self.audit_log.parent.mkdir()

    @abstractmethod
    def running(self) -> AbstractContextManager[None]:
        """Starts the cluster, without LeaderWorkerSet, and leaves nothing running afterwards."""

    @abstractmethod
    def install_lws(self) -> None: ...

    @abstractmethod
    def api_server_down(self) -> AbstractContextManager[None]:
        """Kills the API server, and afterwards waits until a new one is ready."""

    @abstractmethod
    def service_url(self, namespace: str, name: str) -> str:
        """Reaches a ready pod through the Service's selector and port, without the API server."""

    def logs(self, pod: Object) -> str:
        try:
            return self.kubectl("logs", "-n", pod["metadata"]["namespace"], pod["metadata"]["name"])
        except CommandError as error:
            return str(error)

    def kubectl(self, *arguments: str | Path, stdin: str | None = None) -> str:
        return self._run("kubectl", f"--cache-dir={self.folder / 'cache'}", *arguments, stdin=stdin)

    def helm(self, *arguments: str | Path) -> str:
        return self._run("helm", *arguments)

    def _run(self, tool: str, *arguments: str | Path, stdin: str | None = None) -> str:
        result = subprocess.run(
            [self.tools / tool, *arguments],
            env=os.environ | LAZY_GO | {"KUBECONFIG": str(self.folder / "kubeconfig")},
            input=stdin or "",
            capture_output=True,
            text=True,
            timeout=4 * TIMEOUT_S,
        )
        if result.returncode:
            raise CommandError(result.stderr + result.stdout)
        return result.stdout

    def apply(self, namespace: str, *objects: Object, flags: tuple[str, ...] = ()) -> str:
        # Not a List, which kubectl would validate by itself, and not through the server.
        documents = "".join(f"---\n{json.dumps(obj)}\n" for obj in objects)
        return self.kubectl("apply", "-n", namespace, *flags, "-f", "-", stdin=documents)

    def get(self, namespace: str, kind: str, name: str) -> Any:
        """The object, or None."""
        text = self.kubectl("get", "-n", namespace, kind, name, "--ignore-not-found", "-o", "json")
        return json.loads(text) if text else None

    def list(self, namespace: str, kinds: str, selector: str = "") -> Any:
        text = self.kubectl("get", "-n", namespace, kinds, "-l", selector, "-o", "json")
        return json.loads(text)["items"]

    def create_namespace(self, name: str) -> None:
        """Pod Security forbids hostPath, so `shared` comes as a claim on a hostPath volume."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        size = {"storage": "1Gi"}
        volume = {
            "capacity": size,
            "hostPath": {"path": str(self.shared)},
            "claimRef": {"namespace": name, "name": SHARED_CLAIM},
        }
        claim = {"resources": {"requests": size}, "volumeName": name}
        objects = (
            {"kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {"kind": "PersistentVolume", "metadata": {"name": name}, "spec": common | volume},
            {
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": SHARED_CLAIM},
                "spec": common | claim,
            },
        )
        self.apply(name, *({"apiVersion": "v1"} | obj for obj in objects))
        bound = ("--for=jsonpath={.status.phase}=Bound", f"--timeout={TIMEOUT_S}s")
        self.kubectl("wait", "-n", name, f"pvc/{SHARED_CLAIM}", *bound)
        wait_for("a service account", lambda: self.get(name, "serviceaccount", "default"))

    def remove_lws(self) -> None:
        self.kubectl("delete", "crd", LWS_CRD_NAME, "--ignore-not-found")

    def audited(self) -> Any:
        """Every request that a service account outside kube-system has made so far."""
        *whole_lines, _ = self.audit_log.read_text().split("\n")
        self._audited += map(json.loads, whole_lines[len(self._audited) :])
        return self._audited.copy()
