"""The back end with nothing simulated: kind, the real LeaderWorkerSet and the built images."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from e2e.harness.chart import IMAGES
from e2e.harness.cluster import Cluster, CommandError
from e2e.harness.control_plane import AUDIT_POLICY
from e2e.harness.tools import REPO, lws_release
from e2e.harness.waiting import TIMEOUT_S, wait_for

NODE_IMAGE = "kindest/node:v1.34.0"
API_SERVER_MANIFEST = "/etc/kubernetes/manifests/kube-apiserver.yaml"
PARKED_MANIFEST = "/etc/kubernetes/kube-apiserver.yaml"
# kind writes kubeadm's v1beta3 for this node image, in which extraArgs is a map.
AUDIT_PATCH = """
kind: ClusterConfiguration
apiServer:
  extraArgs: {audit-policy-file: /audit/policy.yaml, audit-log-path: /audit/audit.log}
  extraVolumes:
    - {name: audit, hostPath: /audit, mountPath: /audit, pathType: Directory}
"""


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class KindCluster(Cluster):
    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        for program in ("docker", "kind"):
            if shutil.which(program) is None:
                raise RuntimeError(f"{program} is not on PATH; install it, or use `make e2e`")
        name = f"disagg-e2e-{secrets.token_hex(3)}"
        self._node = f"{name}-control-plane"
        self._build_images()
        which = ("--name", name, "--kubeconfig", self.folder / "kubeconfig")
        try:
            _run("kind", "create", "cluster", *which, "--config", self._config(), "--wait", "5m")
            _run(
                "kind", "load", "docker-image", "--name", name, IMAGES["control"], IMAGES["worker"]
            )
            yield
        finally:
            _run("kind", "delete", "cluster", *which)

    def _build_images(self) -> None:
        if "TORCH_INDEX_URL" not in os.environ:
            raise RuntimeError("set TORCH_INDEX_URL to an index with PyTorch's CPU wheels")
        build = ("docker", "build", REPO, "--file")
        _run(*build, REPO / "Dockerfile.control", "--tag", IMAGES["control"])
        cpu = ("--target", "cpu", "--build-arg", "TORCH_INDEX_URL")
        _run(*build, REPO / "Dockerfile.worker", *cpu, "--tag", IMAGES["worker"])

    def _config(self) -> Path:
        audit = self.audit_log.parent
        shutil.copy(AUDIT_POLICY, audit / "policy.yaml")
        self.audit_log.touch()  # or root would make it, for root alone to read
        node = {
            "role": "control-plane",
            "image": NODE_IMAGE,
            "kubeadmConfigPatches": [AUDIT_PATCH],
            "extraMounts": [
                {"hostPath": str(audit), "containerPath": "/audit"},
                {"hostPath": str(self.shared), "containerPath": str(self.shared)},
            ],
        }
        path = self.folder / "kind.json"
        config = {"apiVersion": "kind.x-k8s.io/v1alpha4", "kind": "Cluster", "nodes": [node]}
        path.write_text(json.dumps(config))
        return path

    def install_lws(self) -> None:
        # The controller writes its certificate into objects of the release, hence the conflicts.
        self.kubectl("apply", "--server-side", "--force-conflicts", "-f", lws_release())
        controller = ("-n", "lws-system", "deployment/lws-controller-manager")
        self.kubectl("rollout", "restart", *controller)  # it may have run without its CRD
        self.kubectl("rollout", "status", *controller, f"--timeout={TIMEOUT_S}s")

    @contextlib.contextmanager
    def api_server_down(self) -> Iterator[None]:
        _run("docker", "exec", self._node, "mv", API_SERVER_MANIFEST, PARKED_MANIFEST)
        try:
            wait_for("the API server to stop", lambda: not self._answers())
            yield
        finally:
            _run("docker", "exec", self._node, "mv", PARKED_MANIFEST, API_SERVER_MANIFEST)
            wait_for("the API server", self._answers)

    def _answers(self) -> bool:
        try:
            self.kubectl("get", "--raw", "/readyz", "--request-timeout=5s")
        except CommandError:
            return False
        return True

    def service_url(self, namespace: str, name: str) -> str:
        """Through a NodePort twin, since a port-forward ends with its pod or the API server."""
        spec = self.get(namespace, "service", name)["spec"]
        twin = {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": f"{name}-outside"},
            "spec": {"type": "NodePort", "selector": spec["selector"], "ports": spec["ports"]},
        }
        self.apply(namespace, twin)
        port = self.get(namespace, "service", f"{name}-outside")["spec"]["ports"][0]["nodePort"]
        template = "{{.NetworkSettings.Networks.kind.IPAddress}}"
        return (
            f"http://{_run('docker', 'inspect', '--format', template, self._node).strip()}:{port}"
        )
