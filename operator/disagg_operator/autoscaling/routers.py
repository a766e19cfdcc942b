"""Reads each router pod's figures. No secret is sent, and no answer is trusted to be small."""

import asyncio

import aiohttp

from disagg_api.kubernetes import Object
from disagg_api.load import LOAD_PATH, RouterLoad, parse_load
from disagg_api.rpc import join_address
from disagg_operator.children import ROUTER
from disagg_operator.observed import is_ready
from disagg_operator.pods import ROUTER_PORT
from disagg_operator.sighting import Sighting

TIMEOUT_S = 3.0
# Twice what 2,000 workers take.
MAX_ANSWER_BYTES = 2 << 20


async def read_routers(sighting: Sighting) -> tuple[list[RouterLoad], list[str]]:
    """The figures of those that answer, and what is wrong with each ready one that does not."""
    pods = [pod for pod in sighting.observed.pods_of(ROUTER) if pod.get("status", {}).get("podIP")]
    answers = await asyncio.gather(*(read_load(_url_of(pod)) for pod in pods))
    silent = [
        f"router {pod['metadata']['name']} gives no figures: {answer}"
        for pod, answer in zip(pods, answers, strict=True)
        if isinstance(answer, str) and is_ready(pod)
    ]
    return [answer for answer in answers if isinstance(answer, RouterLoad)], silent


async def read_load(url: str) -> RouterLoad | str:
    """The figures, or why there are none."""
    timeout = aiohttp.ClientTimeout(TIMEOUT_S)
    try:
        async with aiohttp.request(
            "GET", url, timeout=timeout, allow_redirects=False, auto_decompress=False
        ) as response:
            if response.status != 200:
                return f"{url} answers with status {response.status}"
            if response.content_length is None or response.content_length > MAX_ANSWER_BYTES:
                return f"{url} answers with no length, or over {MAX_ANSWER_BYTES} bytes"
            return parse_load(await response.read())
    except (aiohttp.ClientError, OSError) as error:
        cause = type(error).__name__
        return f"{url} does not answer ({cause}); does a NetworkPolicy keep the operator out?"
    except ValueError:
        return f"{url} does not answer as a router does"


def _url_of(pod: Object) -> str:
    return f"http://{join_address(pod['status']['podIP'], ROUTER_PORT)}{LOAD_PATH}"
