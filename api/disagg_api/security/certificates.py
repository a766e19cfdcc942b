"""Certificates in cert-manager's layout.

Each is tried in a handshake with itself, in memory, so that what a peer would refuse is found at
once and by the side that can mend it.
"""

import contextlib
import re
import ssl
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from disagg_api.errors import ConfigError
from disagg_api.security.files import Renewed, read_secret
from disagg_api.spec import security

CHAIN_FILE, KEY_FILE, AUTHORITY_FILE = "tls.crt", "tls.key", "ca.crt"

_PEM = re.compile(r"-----BEGIN ([A-Z ]+)-----\n[\w\s+/=:,-]+?-----END \1-----", re.ASCII)
_HANDSHAKE_ROUNDS = 4


@dataclass(frozen=True)
class ServerCertificate:
    chain: str
    # The DNS names and addresses that it is for.
    names: tuple[str, ...]
    context: ssl.SSLContext = field(compare=False)


@dataclass(frozen=True)
class PeerCertificate:
    """A mutual TLS certificate, in the form that gRPC takes."""

    chain: bytes
    key: bytes = field(repr=False)
    authority: bytes
    peer_name: str


def router_tls(source: security.RouterTls | None) -> Renewed[ServerCertificate] | None:
    return None if source is None else Renewed("tls", source, _load_server)


def mutual_tls(source: security.MutualTls | None) -> Renewed[PeerCertificate] | None:
    return (
        None
        if source is None
        else Renewed("mutualTls", source, partial(_load_peer, source.peer_name))
    )


def renewing_context(certificate: Renewed[ServerCertificate]) -> ssl.SSLContext:
    def use_latest(connection: Any, _name: str | None, _context: object) -> None:
        connection.context = certificate.current().context

    context = certificate.current().context
    context.sni_callback = use_latest  # OpenSSL calls it even for a client that names no host.
    return context


def _load_server(folder: Path) -> ServerCertificate:
    chain, _ = _read_pair(folder)
    server, client = _presenting(ssl.PROTOCOL_TLS_SERVER, folder), _trusting_only(chain)
    seen = _shake_hands(folder, client, server, None)
    names = [name for kind, name in seen.get("subjectAltName", ()) if kind in ("DNS", "IP Address")]
    return ServerCertificate(chain, tuple(names), server)


def _load_peer(peer_name: str, folder: Path) -> PeerCertificate:
    chain, key = _read_pair(folder)
    authority = _read_pem(folder / AUTHORITY_FILE, "CERTIFICATE")
    server = _presenting(ssl.PROTOCOL_TLS_SERVER, folder)
    client = _presenting(ssl.PROTOCOL_TLS_CLIENT, folder)
    for side in (server, client):
        side.verify_mode = ssl.CERT_REQUIRED
        side.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        try:
            side.load_verify_locations(cadata=authority)
        except ssl.SSLError:
            raise ConfigError(f"{str(folder / AUTHORITY_FILE)!r} is damaged") from None
    try:
        _shake_hands(folder, client, server, peer_name)
    except ConfigError as error:
        raise ConfigError(
            f"{error}. It must be in date, signed by {AUTHORITY_FILE}, for the DNS name "
            f"{peer_name!r} (peerName), and for both server and client authentication"
        ) from None
    return PeerCertificate(chain.encode(), key.encode(), authority.encode(), peer_name)


def _read_pair(folder: Path) -> tuple[str, str]:
    if not folder.is_dir():
        raise ConfigError(f"{str(folder)!r} must be a folder, with {CHAIN_FILE} and {KEY_FILE}")
    chain = _read_pem(folder / CHAIN_FILE, "CERTIFICATE")
    return chain, _read_pem(folder / KEY_FILE, "PRIVATE KEY")


def _read_pem(file: Path, kind: str) -> str:
    """Leaves out the text that some tools write around the blocks."""
    blocks = [block[0] for block in _PEM.finditer(read_secret(file)) if block[1].endswith(kind)]
    if not blocks:
        raise ConfigError(f"{str(file)!r} has no {kind.lower()} in PEM format")
    return "\n".join(blocks) + "\n"


def _presenting(protocol: int, folder: Path) -> ssl.SSLContext:
    key = str(folder / KEY_FILE)

    def refuse_password() -> NoReturn:  # OpenSSL would ask at the terminal.
        raise ConfigError(f"{key!r} is encrypted; remove its password with `openssl pkey`")

    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(folder / CHAIN_FILE, key, refuse_password)
    except ssl.SSLError as error:
        raise ConfigError(
            f"{key!r} is not the key of {CHAIN_FILE}, or one of them is damaged or too weak "
            f"({error.reason or 'bad PEM'})"
        ) from None
    return context


def _trusting_only(chain: str) -> ssl.SSLContext:
    """Makes a client context that trusts this chain. The issuer and name are for real clients."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=chain)
    return context


def _shake_hands(
    folder: Path, client: ssl.SSLContext, server: ssl.SSLContext, name: str | None
) -> dict[str, Any]:
    """Runs a TLS handshake in memory, and returns the certificate as the client sees it."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=name), server.wrap_bio(up, down, True)
    try:
        for end in ends * _HANDSHAKE_ROUNDS:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        reason = getattr(error, "verify_message", error.reason).rstrip(".")
        raise ConfigError(f"{str(folder / CHAIN_FILE)!r} would be refused: {reason}") from None
    return ends[0].getpeercert() or {}
