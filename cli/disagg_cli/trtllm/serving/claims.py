"""How an orchestrator asks a server to take a role, and learns where its worker is.

Both ends sign with the token and never send it, so whoever else holds a listed port learns nothing
and is never dialled.
"""

import hmac
import secrets
from http import HTTPStatus
from typing import Any

import aiohttp
from pydantic import BaseModel, Field

from disagg_api.errors import ConfigError
from disagg_api.rpc import TOKEN_VARIABLE
from disagg_api.spec import RoleName

PATH = "/disagg/claim"
SIGNATURE = "X-Disagg-Signature"
MAX_CLAIM_BYTES = 1 << 10
MAX_GRANT_BYTES = 1 << 20
TIMEOUT_S = 5.0


class Claim(BaseModel):
    role: RoleName
    # The orchestrator demands API keys, so the server must not be a way around them.
    keyed: bool = False
    # Makes each grant good for one claim only.
    nonce: str = Field(default_factory=lambda: secrets.token_hex(16))


class Grant(BaseModel):
    # The worker's, for gRPC.
    address: str
    # As written. The router takes the model and its own settings from it.
    spec: dict[str, Any]


def sign(token: str, *bodies: bytes) -> str:
    """A claim alone, or a claim and its grant."""
    return hmac.new(token.encode(), b"\0".join(bodies), "sha256").hexdigest()


def is_signed(offered: str, token: str, *bodies: bytes) -> bool:
    return offered.isascii() and hmac.compare_digest(offered, sign(token, *bodies))


async def claim(http: aiohttp.ClientSession, token: str, wanted: Claim, url: str) -> Grant | None:
    """None if no server is there, or it is stopping. Raises ConfigError for any other failure."""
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
    """A longer body is cut, and so fails its signature."""
    body = b""
    while part := await content.read(limit_bytes - len(body)):
        body += part
    return body
