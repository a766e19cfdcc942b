"""Reads a router pod's open endpoints. No secret is sent, and answers are limited in size."""

from typing import NamedTuple

import aiohttp
import orjson

from disagg_api.kubernetes import HANDOFF_FAILURE_FIELD, ROUTER_READY_PATH

TIMEOUT_S = 1.0
MAX_ANSWER_BYTES = 1 << 14


async def read_page(url: str, *, timeout_s: float, max_bytes: int) -> tuple[int, bytes]:
    """Returns the status and the body. Raises ConnectionError, with a message for the user."""
    timeout = aiohttp.ClientTimeout(timeout_s)
    try:
        async with aiohttp.request(
            "GET", url, timeout=timeout, allow_redirects=False, auto_decompress=False
        ) as response:
            if response.content_length is not None and response.content_length <= max_bytes:
                return response.status, await response.read()
    except (aiohttp.ClientError, OSError) as error:
        cause = type(error).__name__
        raise ConnectionError(
            f"{url} does not answer ({cause}); does a NetworkPolicy keep the operator out?"
        ) from None
    raise ConnectionError(f"{url} answers with no length, or over {max_bytes} bytes")


class Readiness(NamedTuple):
    """What a router knows, and no pod's readiness shows."""

    handoff_failure: str | None
    # As it came. An older router has none.
    network: object


async def read_readiness(address: str) -> Readiness:
    """Raises ConnectionError if the router does not answer."""
    url = f"http://{address}{ROUTER_READY_PATH}"
    _, body = await read_page(url, timeout_s=TIMEOUT_S, max_bytes=MAX_ANSWER_BYTES)
    try:
        answer = orjson.loads(body)
        failure = answer[HANDOFF_FAILURE_FIELD]
    except (ValueError, KeyError, TypeError):
        raise ConnectionError(f"{url} does not answer as a router does") from None
    return Readiness(str(failure) if failure else None, answer.get("network"))
