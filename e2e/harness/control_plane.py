"""Real etcd, kube-apiserver, kube-controller-manager and kube-scheduler, on this machine."""

import ssl
import urllib.request
from pathlib import Path

from e2e.harness.access import API_PORT, Access
from e2e.harness.daemon import Daemon
from e2e.harness.waiting import wait_for

AUDIT_POLICY = Path(__file__).with_name("audit-policy.yaml")
# The test node sends no heartbeats, and endpoints refuse the loopback addresses that pods have.
WITHOUT_KUBELET = "*,-nodelifecycle,-endpoint,-endpointslice,-endpointslicemirroring"


def etcd(tools: Path, access: Access) -> Daemon:
    clients, peers = f"http://{access.host}:2379", f"http://{access.host}:2380"
    return Daemon(
        access.folder / "etcd.log",
        tools / "etcd",
        f"--data-dir={access.folder / 'etcd'}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
        "--unsafe-no-fsync",
    )


def api_server(tools: Path, access: Access, audit_log: Path, *, has_kubelet: bool) -> Daemon:
    return Daemon(
        access.folder / "kube-apiserver.log",
        tools / "kube-apiserver",
        f"--etcd-servers=http://{access.host}:2379",
        f"--bind-address={access.host}",
        f"--advertise-address={access.host}",
        f"--secure-port={API_PORT}",
        f"--tls-cert-file={access.server_pem}",
        f"--tls-private-key-file={access.server_pem}",
        f"--token-auth-file={access.token_file}",
        "--authorization-mode=RBAC",
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={access.server_pem}",
        f"--service-account-signing-key-file={access.server_pem}",
        f"--service-cluster-ip-range={access.service_range}",
        f"--endpoint-reconciler-type={'lease' if has_kubelet else 'none'}",
        "--kubelet-preferred-address-types=InternalIP",
        # With this etcd, a watch that has no resourceVersion times out under WatchList.
        "--feature-gates=WatchList=false",
        f"--audit-policy-file={AUDIT_POLICY}",
        f"--audit-log-path={audit_log}",
        "--audit-log-maxsize=10000",
    )


def controllers(tools: Path, access: Access, *, has_kubelet: bool) -> list[Daemon]:
    common = (
        f"--kubeconfig={access.kubeconfig}",
        "--leader-elect=false",
        "--secure-port=0",
        "--kube-api-qps=200",
        "--kube-api-burst=400",
    )
    manager = Daemon(
        access.folder / "kube-controller-manager.log",
        tools / "kube-controller-manager",
        *common,
        f"--controllers={'*' if has_kubelet else WITHOUT_KUBELET}",
        # A guest's clock falls behind, and its heartbeats with it.
        "--node-monitor-grace-period=1h",
        "--pvclaimbinder-sync-period=1s",
        f"--root-ca-file={access.ca}",
        f"--service-account-private-key-file={access.server_pem}",
        f"--flex-volume-plugin-dir={access.folder / 'volume-plugins'}",
    )
    return [
        manager,
        Daemon(access.folder / "kube-scheduler.log", tools / "kube-scheduler", *common),
    ]


def wait_until_ready(server: Daemon, access: Access) -> None:
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=access.ca))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)

    def ready() -> bool:
        server.check_alive()
        try:
            opener.open(f"{access.url}/readyz", timeout=5).close()
        except OSError:
            return False
        return True

    wait_for("the API server", ready)
