"""A timer that keeps only its earliest deadline, so that nothing has to poll."""

import asyncio
import math
from collections.abc import Callable


class Alarm:
    """Calls `ring` with the time. It may ring when nothing is due any more."""

    def __init__(self, ring: Callable[[float], None]) -> None:
        self._ring = ring
        self._when = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def ring_by(self, when: float) -> None:
        if when < self._when:
            self.cancel()
            self._when = when
            self._timer = asyncio.get_running_loop().call_at(when, self._fire)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._when, self._timer = math.inf, None

    def _fire(self) -> None:
        # Loops round their timers, and ringing just short of the time would set the alarm again.
        now = max(self._when, loop_time())
        self.cancel()
        self._ring(now)


def loop_time() -> float:
    return asyncio.get_running_loop().time()
