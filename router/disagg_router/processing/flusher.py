"""Batched writes of new tokens from a loop callback. Waking a task would double their cost."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Protocol, TypeAlias

# Writes go out in batches of this size, since each system call evicts the interpreter's caches.
WRITE_BATCH = 64
# A round with this much CPU time means that frames are piling up.
LONG_ROUND_S = 0.01
POLL_S = 0.001

# Bytes that are ready for the wire, and where they go.
Write: TypeAlias = tuple[asyncio.Transport, bytes]


class Drainable(Protocol):
    """A stream with output to flush. Neither method may raise."""

    def drain(self, now: float) -> Write | None: ...

    def wake(self) -> None:
        """Hands the work back to its task."""


class StreamFlusher:
    """Drains the streams that have new tokens, and after a long round yields to the frame readers.

    So a router that is behind puts several tokens in each chunk, and catches up. The pause ends as
    soon as the loop idles: time lost there would make the next round as long again.
    """

    def __init__(self, after_round: Callable[[], None]) -> None:
        self._after_round = after_round
        self._due: dict[Drainable, None] = {}
        self._pause_ends_by = 0.0

    def add(self, stream: Drainable) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._pause_or_run, -math.inf)
        self._due[stream] = None

    def _pause_or_run(self, earlier_cpu_s: float) -> None:
        cpu_s = time.process_time()
        if time.monotonic() < self._pause_ends_by and cpu_s - earlier_cpu_s > POLL_S / 2:
            asyncio.get_running_loop().call_later(POLL_S, self._pause_or_run, cpu_s)
            return
        due, self._due, self._pause_ends_by = list(self._due), {}, 0.0
        for first in range(0, len(due), WRITE_BATCH):
            _flush(due[first : first + WRITE_BATCH])
        self._after_round()
        if (took_s := time.process_time() - cpu_s) > LONG_ROUND_S:
            self._pause_ends_by = time.monotonic() + took_s / 2


def _flush(streams: list[Drainable]) -> None:
    now = time.monotonic()
    writes = [stream.drain(now) for stream in streams]
    for transport, data in filter(None, writes):
        try:  # noqa: SIM105 (`suppress` costs two calls)
            transport.write(data)
        except RuntimeError:
            pass  # uvloop has closed it, and its handler is about to be cancelled.
    for stream, write in zip(streams, writes, strict=True):
        if write and write[0].get_write_buffer_size():  # Its client is behind.
            stream.wake()
