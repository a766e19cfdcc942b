"""Asks a router whether hand-offs work, which no pod's readiness shows."""

import aiohttp
import orjson

from disagg_api.kubernetes import HANDOFF_FAILURE_FIELD, ROUTER_READY_PATH

TIMEOUT_S = 1.0
MAX_ANSWER_BYTES = 1 << 14


async def ask_for_failure(address: str) -> str | None:
    """Raises ConnectionError if the router does not say."""
    url, timeout = f"http://{address}{ROUTER_READY_PATH}", aiohttp.ClientTimeout(TIMEOUT_S)
    try:
        async with aiohttp.request("GET", url, timeout=timeout, allow_redirects=False) as response:
            if (response.content_length or MAX_ANSWER_BYTES) >= MAX_ANSWER_BYTES:
                raise ValueError("its answer is not a router's")
            failure = orjson.loads(await response.read())[HANDOFF_FAILURE_FIELD]
    except (aiohttp.ClientError, OSError, ValueError, KeyError, TypeError) as error:
        raise ConnectionError(str(error) or type(error).__name__) from None
    return str(failure) if failure else None
