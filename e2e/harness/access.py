"""The address and the throwaway credentials of a local control plane, kept in its folder."""

import ipaddress
import json
import secrets
from dataclasses import dataclass
from pathlib import Path

API_PORT = 6443
WEBHOOK_PORT = 9443


@dataclass(frozen=True)
class Access:
    folder: Path
    host: str

    @property
    def url(self) -> str:
        return f"https://{self.host}:{API_PORT}"

    @property
    def service_range(self) -> str:
        """The upper half of the /16 that `host` starts. Pods have the lower half."""
        return f"{self.host.removesuffix('.0.1')}.128.0/17"

    @property
    def ca(self) -> Path:
        return self.folder / "ca.pem"

    @property
    def server_pem(self) -> Path:
        """The key and certificate for `host`. The key also signs service-account tokens."""
        return self.folder / "server.pem"

    @property
    def token_file(self) -> Path:
        return self.folder / "tokens.csv"

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    @property
    def admin_token(self) -> str:
        return self.token_file.read_text().partition(",")[0]

    def create(self) -> None:
        import trustme  # slow to import, and only the process that starts the cluster needs it

        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        kubernetes_service = str(ipaddress.ip_network(self.service_range)[1])
        server = authority.issue_cert(self.host, kubernetes_service)
        server.private_key_and_cert_chain_pem.write_to_path(self.server_pem)
        self.token_file.write_text(f"{secrets.token_hex(16)},admin,admin,system:masters\n")
        cluster = {"server": self.url, "certificate-authority": str(self.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "e2e",
            "contexts": [{"name": "e2e", "context": {"cluster": "e2e", "user": "admin"}}],
            "clusters": [{"name": "e2e", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self.admin_token}}],
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
