"""Takes new tokens to their clients without waking a task, which would double their cost."""

import asyncio
import time
from typing import Protocol

# Making chunks and writing them evict each other from the CPU's caches, so each is done in runs.
RUN = 16
# A round with this much CPU time means that frames are piling up.
LONG_ROUND_S = 0.01


class Source(Protocol):
    """Neither method may raise."""

    def make(self) -> bytes: ...

    def write(self, data: bytes) -> None: ...


class Pump:
    """After a long round it leaves the loop to read frames for half as long.

    So a router that is behind puts several tokens in each chunk, and catches up.
    """

    def __init__(self) -> None:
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
            for source, data in [(each, each.make()) for each in due[first : first + RUN]]:
                if data:
                    source.write(data)
        if (took_s := time.thread_time() - started) > LONG_ROUND_S:
            self._rests_until = time.monotonic() + took_s / 2
