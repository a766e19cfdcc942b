"""The claim protocol, by which an orchestrator gives a server a role and learns its address.

Both ends sign with a shared token (HMAC) and never send it, so another process on a listed port
learns nothing and is never dialled.
"""

import contextlib
import hmac
import os
import secrets
import stat
import tempfile
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
from pydantic import BaseModel, Field

from disagg_api.errors import ConfigError
from disagg_api.rpc import TOKEN_VARIABLE, token_from_environment
from disagg_api.spec import RoleName

PATH = "/disagg/claim"
SIGNATURE = "X-Disagg-Signature"
MAX_CLAIM_BYTES = 1 << 10
MAX_GRANT_BYTES = 1 << 20
TIMEOUT_S = 5.0
MAX_TOKEN_BYTES = 256


class Claim(BaseModel):
    role: RoleName
    # The orchestrator demands API keys, so the server must not be a way around them.
    keyed: bool = False
    # Makes each grant good for one claim only.
    nonce: str = Field(default_factory=lambda: secrets.token_hex(16))


class Grant(BaseModel):
    # The worker's gRPC address.
    address: str
    # The server's spec, from which the router takes the model and its own settings.
    spec: dict[str, Any]


def sign(token: str, *bodies: bytes) -> str:
    """Signs a claim, or a claim together with its grant."""
    return hmac.new(token.encode(), b"\0".join(bodies), "sha256").hexdigest()


def is_signed(offered: str, token: str, *bodies: bytes) -> bool:
    return offered.isascii() and hmac.compare_digest(offered, sign(token, *bodies))


async def claim(http: aiohttp.ClientSession, token: str, wanted: Claim, url: str) -> Grant | None:
    """Claims a server. Returns None if it is absent or stopping, and else raises ConfigError."""
    asked = wanted.model_dump_json().encode()
    try:
        async with http.post(
            f"http://{url}{PATH}",
            data=asked,
            headers={SIGNATURE: sign(token, asked)},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(TIMEOUT_S),
        ) as response:
            body = await read_at_most(response.content, MAX_GRANT_BYTES)
    except (aiohttp.ClientError, TimeoutError):
        return None
    if is_signed(response.headers.get(SIGNATURE, ""), token, asked, body):
        if response.status == HTTPStatus.OK:
            return Grant.model_validate_json(body)
        if response.status == HTTPStatus.SERVICE_UNAVAILABLE:
            return None
        raise ConfigError(f"{url}: {body.decode()}")
    if response.status == HTTPStatus.FORBIDDEN:
        raise ConfigError(
            f"{url} has another token. Processes share one by themselves only if they share a "
            f"home folder; otherwise set {TOKEN_VARIABLE} to one secret for all of them"
        )
    raise ConfigError(
        f"{url} takes no part in hand-offs (HTTP {response.status}). Start it with `disagg "
        "trtllm-serve`, and a cache_transceiver_config or --server_role"
    )


async def read_at_most(content: aiohttp.StreamReader, limit_bytes: int) -> bytes:
    """Reads a bounded body. A longer one is cut, and so fails its signature."""
    body = b""
    while part := await content.read(limit_bytes - len(body)):
        body += part
    return body


def shared_token() -> str:
    """Returns the token from the environment, or else from a file only this user can read."""
    if os.environ.get(TOKEN_VARIABLE):
        return token_from_environment()
    try:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        path = state / "disagg/worker-token"
        if not os.path.lexists(path):
            _create(path)
        return _read(path)
    except (OSError, RuntimeError) as error:
        raise ConfigError(
            f"cannot keep a token in a file ({error}); set {TOKEN_VARIABLE} to one secret for "
            "the orchestrator and all servers"
        ) from None


def _create(path: Path) -> None:
    """Creates the token file atomically, so that concurrent starters agree on one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
        file.write(secrets.token_urlsafe(32))
        file.flush()
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)


def _read(path: Path) -> str:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with os.fdopen(descriptor, "rb") as file:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise ConfigError(f"{path}: another user may know this token; delete the file")
        token = file.read(MAX_TOKEN_BYTES).strip()
    if not (token.isascii() and token and token.decode().isprintable()):
        raise ConfigError(f"{path}: this is not a token; delete the file")
    return token.decode()
