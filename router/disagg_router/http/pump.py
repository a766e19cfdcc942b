"""Takes new tokens to their clients without waking a task, which would double their cost."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

# Making chunks and writing them evict each other from the CPU's caches, so each is done in runs.
RUN = 16
# A round with this much CPU time means that frames are piling up.
LONG_ROUND_S = 0.01


class Source(Protocol):
    """None of these may raise."""

    def make(self, now: float) -> bytes: ...

    @property
    def write(self) -> Callable[[bytes], bool]:
        """False if the rest takes waiting."""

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
            run, now = due[first : first + RUN], time.monotonic()
            for source, data in zip(run, [each.make(now) for each in run], strict=True):
                if data and not source.write(data):
                    source.wake()
        self._after_round()
        if (took_s := time.thread_time() - started) > LONG_ROUND_S:
            self._rests_until = time.monotonic() + took_s / 2
