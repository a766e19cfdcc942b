"""The three ways to offer requests: from a fixed number of clients, on a schedule, or in waves."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from disagg_cli.bench.target import Result
from disagg_cli.bench.workload import Request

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
    """Each is sent when it is due, however many are still waiting for their answers."""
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
    """A worker's gate closes again only once it has run empty."""
    for start in range(0, len(requests), size):
        await from_clients(ask, requests[start : start + size], size)
