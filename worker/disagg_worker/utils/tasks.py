"""asyncio helpers: background tasks, fail-fast gather, and cleanup that survives cancellation."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class Background:
    """Keeps tasks alive. An exception that escapes one is our bug, and goes to `on_crash`."""

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self._on_crash = on_crash
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._done)
        return task

    def _done(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            self._on_crash(error)


async def all_of(work: Iterable[Awaitable[None]]) -> None:
    """Runs concurrently. The first failure cancels the rest, and is raised once they have ended."""
    parts = list(work)
    if len(parts) <= 1:
        for part in parts:
            await part
        return
    tasks = [asyncio.ensure_future(part) for part in parts]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await uninterrupted(asyncio.gather(*tasks, return_exceptions=True))
        raise


async def uninterrupted(cleanup: Awaitable[object]) -> None:
    """Runs to the end even if the caller is cancelled, and then passes the cancellation on."""
    task = asyncio.ensure_future(cleanup)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    task.result()
    if cancelled is not None:
        raise cancelled
