"""Reads each router pod's figures."""

import asyncio

from disagg_api.load import LOAD_PATH, RouterLoad, parse_load
from disagg_operator.children import ROUTER
from disagg_operator.observed import is_ready, router_address_of
from disagg_operator.router_pages import read_page
from disagg_operator.sighting import Sighting

TIMEOUT_S = 3.0
# Twice what 2,000 workers take.
MAX_ANSWER_BYTES = 2 << 20


async def read_routers(sighting: Sighting) -> tuple[list[RouterLoad], list[str]]:
    """The figures of those that answer, and what is wrong with each ready one that does not."""
    pods = [pod for pod in sighting.observed.pods_of(ROUTER) if router_address_of(pod)]
    urls = (f"http://{router_address_of(pod)}{LOAD_PATH}" for pod in pods)
    answers = await asyncio.gather(*map(read_load, urls))
    silent = [
        f"router {pod['metadata']['name']} gives no figures: {answer}"
        for pod, answer in zip(pods, answers, strict=True)
        if isinstance(answer, str) and is_ready(pod)
    ]
    return [answer for answer in answers if isinstance(answer, RouterLoad)], silent


async def read_load(url: str) -> RouterLoad | str:
    """The figures, or why there are none."""
    try:
        status, body = await read_page(url, timeout_s=TIMEOUT_S, max_bytes=MAX_ANSWER_BYTES)
        return parse_load(body) if status == 200 else f"{url} answers with status {status}"
    except ConnectionError as error:
        return str(error)
    except ValueError:
        return f"{url} does not answer as a router does"
