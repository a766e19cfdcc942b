"""Thread pools for parsing, tokenizing and formatting, one for each class of size.

Small work never waits for large. A parsed body takes up to 16 times its size, so the pools also
bound the router's memory.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Protocol, TypeVar

from disagg_api.fair_threads import FairThreads

# A body up to this size is tokenized in about a millisecond, and need not wait for a thread.
INLINE_BYTES = 2048
# The threads for work up to each size. Larger work has one.
THREADS_BY_BYTES = {64 << 10: 2, 1 << 20: 2}

T = TypeVar("T")


class Runner(Protocol):
    def __call__(self, work: Callable[[], T]) -> Awaitable[T]: ...


class ThreadPools:
    def __init__(self) -> None:
        self._classes = {most: FairThreads(n, "intake") for most, n in THREADS_BY_BYTES.items()}
        self._largest = FairThreads(1, "intake")

    @asynccontextmanager
    async def turn(
        self, client: bytes, size_bytes: int, timeout_s: float | None = None
    ) -> AsyncIterator[Runner]:
        if size_bytes <= INLINE_BYTES:
            yield _inline
            return
        fitting = (threads for most, threads in self._classes.items() if size_bytes <= most)
        threads = next(fitting, self._largest)
        async with threads.turn(client, timeout_s):
            yield threads.call

    def close(self) -> None:
        for threads in (*self._classes.values(), self._largest):
            threads.close()


async def _inline(work: Callable[[], T]) -> T:
    return work()
