"""Takes a server through each level of load in turn."""

import asyncio
from collections.abc import Sequence
from typing import Any

import aiohttp
from tqdm import tqdm

from disagg_cli.bench import load
from disagg_cli.bench.settings import Settings
from disagg_cli.bench.target import Result, Target
from disagg_cli.bench.workload import Request, Run
from disagg_cli.client import RouterClient, is_this_machine
from disagg_cli.failure import CommandError


async def measure(
    settings: Settings, client: RouterClient, runs: Sequence[Run], results: dict[str, list[Result]]
) -> None:
    """Fills `results` as answers end, so that an interrupted test keeps what it has."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=client.headers,
        timeout=aiohttp.ClientTimeout(connect=settings.timeout, sock_read=settings.timeout),
        trust_env=not is_this_machine(client.url),
    ) as http:
        target = Target(
            http, client.url, settings.model, settings.chat, settings.vocabulary, settings.extra
        )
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
