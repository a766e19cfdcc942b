"""Takes new tokens to their clients without waking a task, which would double their cost."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol, TypeAlias

# The kernel evicts the interpreter from the CPU's caches, so this many writes come back to back.
RUN = 64
# A round with this much CPU time means that frames are piling up.
LONG_ROUND_S = 0.01

# Bytes that are ready for the wire, and where they go.
Write: TypeAlias = tuple[asyncio.Transport, bytes]


class Source(Protocol):
    """Neither method may raise."""

    def make(self, now: float) -> Write | None: ...

    def wake(self) -> None:
        """Hands the work back to its task."""


class Pump:
    """After a long round it leaves the loop to read frames for half as long.

    So a router that is behind puts several tokens in each chunk, and catches up.
    """

    def __init__(self, after_round: Callable[[], None]) -> None:
        self._after_round = after_round
        self._due: dict[Source, None] = {}
        self._rests_until = 0.0

    def add(self, source: Source) -> None:
        if not self._due:
            rest_s = max(0, self._rests_until - time.monotonic())
            asyncio.get_running_loop().call_later(rest_s, self._round)
        self._due[source] = None

    def _round(self) -> None:
        started = time.thread_time()
        due, self._due = list(self._due), {}
        for first in range(0, len(due), RUN):
            _pass_on(due[first : first + RUN])
        self._after_round()
        if (took_s := time.thread_time() - started) > LONG_ROUND_S:
            self._rests_until = time.monotonic() + took_s / 2


def _pass_on(sources: list[Source]) -> None:
    now = time.monotonic()
    writes = [source.make(now) for source in sources]
    for transport, data in filter(None, writes):
        try:  # noqa: SIM105 (`suppress` costs two calls)
            transport.write(data)
        except RuntimeError:
            pass  # uvloop has closed it, and its handler is about to be cancelled.
    for source, write in zip(sources, writes, strict=True):
        if write and write[0].get_write_buffer_size():  # Its client is behind.
            source.wake()
