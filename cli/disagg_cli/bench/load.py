"""Runs each load level: closed-loop clients, an open-loop schedule, or waves."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import aiohttp
from tqdm import tqdm

from disagg_cli.bench.settings import Settings
from disagg_cli.bench.target import Result, Target
from disagg_cli.bench.workload import Request, Run
from disagg_cli.client import RouterClient, is_this_machine
from disagg_cli.failure import CommandError

Ask: TypeAlias = Callable[[Request], Awaitable[Result]]


async def from_clients(ask: Ask, requests: Sequence[Request], clients: int) -> None:
    left = iter(requests)

    async def client() -> None:
        for request in left:
            await ask(request)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(clients):
            tasks.create_task(client())


async def on_schedule(ask: Ask, requests: Sequence[Request]) -> None:
    """Sends each request when it is due, however many are still in flight (open loop)."""
    began = time.perf_counter()

    async def send(request: Request, due_at: float) -> None:
        result = await ask(request)
        result.late_s = max(0.0, result.sent_at - due_at)

    async with asyncio.TaskGroup() as tasks:
        for request in requests:
            due_at = began + (request.due_s or 0)
            await asyncio.sleep(due_at - time.perf_counter())
            tasks.create_task(send(request, due_at))


async def in_waves(ask: Ask, requests: Sequence[Request], size: int) -> None:
    """Sends one batch at a time, since a worker's benchmark gate re-arms only when it is idle."""
    for start in range(0, len(requests), size):
        await from_clients(ask, requests[start : start + size], size)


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
            await on_schedule(ask, requests)
        else:
            await (in_waves if run.in_waves else from_clients)(ask, requests, run.clients)
