"""Offers requests with `disagg bench`'s own code."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import aiohttp
import numpy as np
import psutil
import uvloop

from disagg_cli.bench import load
from disagg_cli.bench.target import Result, Target
from disagg_cli.bench.workload import Request, Synthetic

_SETTLE_LOOKS = 30
_LOOK_S = 0.1
_IDLE_PERCENT = 30


@dataclass(frozen=True)
class Server:
    url: str
    model: str


def requests(
    count: int, prompt_tokens: int, answer_tokens: int, seed: str, rate: float | None = None
) -> list[Request]:
    shape = Synthetic(
        input_tokens=range(prompt_tokens, prompt_tokens + 1),
        output_tokens=range(answer_tokens, answer_tokens + 1),
    )
    return list(shape.requests(count, rate, seed))


def offer(server: Server, due: Sequence[Request], patience_s: float | None = None) -> list[Result]:
    """The answers, without those whose clients hung up after `patience_s` of silence."""
    settle()
    return uvloop.run(_offer(server, partial(load.on_schedule, requests=due), patience_s))


def saturate(server: Server, work: Sequence[Request], clients: int) -> list[Result]:
    settle()
    send = partial(load.from_clients, requests=work, clients=clients)
    return uvloop.run(_offer(server, send, None))


def settle() -> None:
    """Waits a little for a server to drop the work of clients that have gone."""
    for _ in range(_SETTLE_LOOKS):
        if psutil.cpu_percent(_LOOK_S) < _IDLE_PERCENT:
            return


def gaps_s(result: Result) -> list[float]:
    return [later - earlier for earlier, later in pairwise(result.chunks_at)]


def p99(values: Sequence[float]) -> float:
    return float(np.percentile(values, 99))


def checked(result: Result) -> Result:
    if result.error or result.output_tokens != result.wanted_tokens:
        raise SystemExit(f"a request failed: {result.error or 'its answer ended short'}")
    return result


async def _offer(
    server: Server, send: Callable[[load.Ask], Awaitable[None]], patience_s: float | None
) -> list[Result]:
    answers = []
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=patience_s)) as http:

        async def ask(request: Request) -> Result:
            result = await Target(http, server.url, server.model).ask(request)
            silent_s = result.ended_at - (result.chunks_at or [result.sent_at])[-1]
            # The event loop's timers are a little coarser than this clock.
            if not (result.error and patience_s and silent_s > 0.99 * patience_s):
                answers.append(result)
            return result

        await send(ask)
    return list(map(checked, answers))
