"""Requests that wait: their queueing deadlines, and the grammars still being compiled."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from disagg_api.errors import Code, RequestError
from disagg_worker.core.request import Request, State
from disagg_worker.core.scheduler_config import SchedulerConfig
from disagg_worker.core.sequence import Grammar, SamplingContext


class Deadlines:
    """Timers for queued and preempted requests. Steps and transfers have timeouts of their own."""

    def __init__(self, end: Callable[[Request, RequestError], None]) -> None:
        self._end = end
        self._timers: dict[Request, asyncio.TimerHandle] = {}

    def update(self, request: Request) -> None:
        """Starts or stops the request's timer. Call it on arrival, and on each change of state."""
        params = request.params
        if params is None:  # A prefill job's deadline is enforced by its decode worker.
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


log = logging.getLogger(__name__)

# Compiles a request's grammar, off the step loop. May raise RequestError.
CompileGrammar: TypeAlias = Callable[[SamplingContext, Grammar], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class PendingGrammars:
    prepare: CompileGrammar | None
    config: SchedulerConfig
    # May raise RequestError, which is then a failure too. After a failure, call `cancel`.
    on_ready: Callable[[Request], None]
    on_failure: Callable[[Request, RequestError], None]
    _pending: dict[Request, asyncio.Future[None]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._pending)

    def start(self, request: Request) -> bool:
        """Starts compiling the request's grammar. Returns False if it has none."""
        logits_params = request.context.logits_params
        if self.prepare is None or logits_params is None or logits_params.grammar is None:
            return False
        self.config.check(request)
        if len(self) >= self.config.max_waiting:
            raise RequestError(Code.OVERLOADED, f"{len(self)} grammars wait in this worker")
        work = asyncio.ensure_future(self.prepare(request.context, logits_params.grammar))
        work.add_done_callback(lambda _: self._finish(request))
        self._pending[request] = work
        return True

    def cancel(self, request: Request) -> bool:
        """Cancels the compilation. Returns False if none was pending."""
        if (work := self._pending.pop(request, None)) is not None:
            work.cancel()
        return work is not None

    def _finish(self, request: Request) -> None:
        work = self._pending.get(request)
        if work is None or work.cancelled():
            return
        try:
            work.result()
            self.on_ready(request)
        except RequestError as error:
            self.on_failure(request, error)
        except BaseException:  # A panic in Rust is no Exception.
            log.exception("a grammar could not be prepared")
            self.on_failure(
                request, RequestError(Code.INTERNAL, "the grammar could not be prepared")
            )
        else:
            del self._pending[request]
