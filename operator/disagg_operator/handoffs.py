"""Asks a router whether hand-offs work, which no pod's readiness shows."""

import orjson

from disagg_api.kubernetes import HANDOFF_FAILURE_FIELD, ROUTER_READY_PATH
from disagg_operator.router_pages import read_page

TIMEOUT_S = 1.0
MAX_ANSWER_BYTES = 1 << 14


async def ask_for_failure(address: str) -> str | None:
    """Raises ConnectionError if the router does not say."""
    url = f"http://{address}{ROUTER_READY_PATH}"
    _, body = await read_page(url, timeout_s=TIMEOUT_S, max_bytes=MAX_ANSWER_BYTES)
    try:
        failure = orjson.loads(body)[HANDOFF_FAILURE_FIELD]
    except (ValueError, KeyError, TypeError):
        raise ConnectionError(f"{url} does not answer as a router does") from None
    return str(failure) if failure else None
