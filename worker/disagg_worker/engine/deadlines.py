"""Ends the requests that have waited too long for their turn on this worker."""

import asyncio
import math
from collections.abc import Callable

from disagg_api.errors import Code, RequestError
from disagg_worker.core.request import Request, State


class Deadlines:
    """Timers for queued and preempted requests. Steps and transfers have timeouts of their own."""

    def __init__(self, end: Callable[[Request, RequestError], None]) -> None:
        self._end = end
        self._timers: dict[Request, asyncio.TimerHandle] = {}

    def follow(self, request: Request) -> None:
        """Starts or stops the request's timer. Call it on arrival, and on each change of state."""
        params = request.generation
        if params is None:  # Its decode worker keeps the time, and hangs up.
            return
        if not request.is_waiting and request.state is not State.PREEMPTED:
            if timer := self._timers.pop(request, None):
                timer.cancel()
        elif request not in self._timers:
            is_new = request.timeline.admitted is None
            limit_s = params.queue_limit_s if is_new else params.pause_limit_s
            if limit_s < math.inf:
                loop = asyncio.get_running_loop()
                self._timers[request] = loop.call_later(limit_s, self._expire, request)

    def _expire(self, request: Request) -> None:
        if request.state in (State.REQUESTED, State.GRANTED):
            reason = "the prefill worker had other prompts to compute first"
        else:
            reason = "the decode worker had no room for it"
        self._end(request, RequestError(Code.OVERLOADED, reason))
