"""How a client on this machine reaches the router, and what it must bring."""

import ipaddress
import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from disagg_api.rpc import join_address
from disagg_api.security.certificates import AUTHORITY_FILE, mutual_tls, router_tls
from disagg_api.security.keys import api_keys
from disagg_api.spec.security import Security
from disagg_cli.client import AUTHORITY_VARIABLE, KEY_VARIABLE


def check_security(security: Security) -> None:
    """Raises ConfigError for files that a child would refuse."""
    api_keys(security.api_keys)
    router_tls(security.tls)
    mutual_tls(security.mutual_tls)


@dataclass(frozen=True)
class Entrance:
    url: str
    needs_key: bool = False
    # The private CA that signed the router's certificate.
    authority: Path | None = None

    @classmethod
    def at(cls, host: str, port: int, security: Security) -> Self:
        needs_key, certificate = security.api_keys is not None, router_tls(security.tls)
        if certificate is None:
            return cls(f"http://{join_address(host, port)}", needs_key)
        address = join_address(_name_for(host, certificate.current().names), port)
        authority = certificate.path.absolute() / AUTHORITY_FILE
        return cls(f"https://{address}", needs_key, authority if authority.is_file() else None)

    def invitation(self, model: str) -> str:
        """Uses /v1/completions, which works for a model with no chat template too."""
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 16}
        curl = shlex.join(
            [
                *("curl", f"{self.url}/v1/completions"),
                *("-H", "Content-Type: application/json", "-d", json.dumps(body)),
            ]
        )
        chat, heading = shlex.join(["disagg", "chat", "--url", self.url]), ""
        if self.authority:
            quoted = shlex.quote(str(self.authority))
            curl, chat = f"{curl} --cacert {quoted}", f"{AUTHORITY_VARIABLE}={quoted} {chat}"
        if self.needs_key:
            curl += f' -H "Authorization: Bearer ${KEY_VARIABLE}"'
            heading = f"Export one of its API keys as {KEY_VARIABLE}.\n"
        return f"\nReady at {self.url}\n{heading}\n  {curl}\n  {chat}\n\nCtrl-C stops it.\n\n"


def _name_for(host: str, names: tuple[str, ...]) -> str:
    """Clients verify the name in the URL, so it has to be one of the certificate's."""
    usable = [_canonical(name) for name in names if "*" not in name]
    return next((name for name in (host, "localhost", *usable) if name in usable), host)


def _canonical(name: str) -> str:
    try:
        return str(ipaddress.ip_address(name))
    except ValueError:
        return name
