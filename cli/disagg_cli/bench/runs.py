"""Takes a server through each level of load in turn."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
from tqdm import tqdm

from disagg_cli.bench import load
from disagg_cli.bench.target import Result, Target
from disagg_cli.bench.workload import Request
from disagg_cli.client import is_this_machine
from disagg_cli.failure import CommandError


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    name: str
    # Sent first, and not measured.
    warm_up: Sequence[Request]
    requests: Sequence[Request]
    # None: each request is sent when it is due.
    clients: int | None
    in_waves: bool = False


def session(url: str, headers: Mapping[str, str], silence_s: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=headers,
        timeout=aiohttp.ClientTimeout(connect=silence_s, sock_read=silence_s),
        trust_env=not is_this_machine(url),
    )


async def measure(
    runs: Sequence[Run], connect: Callable[[], Target], results: dict[str, list[Result]]
) -> None:
    """Fills `results` as answers end, so that an interrupted test keeps what it has."""
    target = connect()
    async with target.http:
        for run in runs:
            warm_up: list[Result] = []
            await _offer(run, run.warm_up, target, warm_up, f"{run.name}, warming up")
            if warm_up and all(result.error for result in warm_up):
                raise CommandError(f"the first request failed: {warm_up[0].error}")
            await _offer(run, run.requests, target, results.setdefault(run.name, []), run.name)


async def _offer(
    run: Run, requests: Sequence[Request], target: Target, results: list[Result], title: str
) -> None:
    progress: tqdm[Any]
    with tqdm(desc=title, total=len(requests), unit="req", leave=False, disable=None) as progress:

        async def ask(request: Request) -> Result:
            result = await target.ask(request)
            results.append(result)
            progress.update()
            # A refusal can come without any wait, and the other clients must get their turn.
            await asyncio.sleep(0)
            return result

        if run.clients is None:
            await load.on_schedule(ask, requests)
        else:
            await (load.in_waves if run.in_waves else load.from_clients)(ask, requests, run.clients)
