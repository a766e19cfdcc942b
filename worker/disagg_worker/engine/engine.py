"""The step loop: asks the scheduler for a step, has the executor run it, and notifies watchers.

Everything here runs on the event loop, so the scheduler needs no lock. Only steps and offload swaps
run beside it, and a step's blocks are pinned meanwhile. Overlapped scheduling is this same loop
with two steps in flight where there would be one.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from disagg_api.errors import Code, RequestError
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.adapters import Adapter
from disagg_worker.core.request import Finish, Request, State, TransferResult
from disagg_worker.core.sequence import ScheduledSeq, SeqOutput
from disagg_worker.engine.step_kinds import count_step
from disagg_worker.engine.waiting import CompileGrammar, Deadlines, PendingGrammars
from disagg_worker.kv_cache.offload import SwapOp
from disagg_worker.scheduler.pacing import Pacer
from disagg_worker.scheduler.planner import StepPlan, TokenBudget
from disagg_worker.scheduler.scheduler import Scheduler, SchedulerOutput

log = logging.getLogger(__name__)

# Launches a step. Steps run in the order of these calls. On the event loop, the model may call the
# second argument with how many layers of this step have all their KV written.
RunStep: TypeAlias = Callable[
    [Sequence[ScheduledSeq], Callable[[int], None]], Awaitable[Sequence[SeqOutput]]
]
# Launches offload swaps, in order with the steps.
RunSwaps: TypeAlias = Callable[[Sequence[SwapOp]], Awaitable[None]]
# Called, and must return at once, when a request changes its state or makes progress.
Watcher: TypeAlias = Callable[[Request], None]
REMEMBERED_STEPS = 8


@dataclass(slots=True)
class _InFlightStep:
    plan: StepPlan
    step: SchedulerOutput
    result: asyncio.Future[Sequence[SeqOutput]]
    # It was planned on top of a step that then failed, so its result means nothing.
    void: bool = False


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        run_step: RunStep,
        on_change: Callable[[], None],
        prepare: CompileGrammar | None = None,
        run_swaps: RunSwaps | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.recent_steps: deque[SchedulerOutput] = deque(maxlen=REMEMBERED_STEPS)
        # Grows with every step that returns. The watchdog reads it.
        self.progress = 0
        self.pacer = Pacer(scheduler.config)
        # Set by each step, for whoever waits for the engine to leave idleness.
        self.launched = asyncio.Event()
        self.work = pb.Work()
        self.budget = TokenBudget(scheduler.config)
        self._run_step = run_step
        self._run_swaps = run_swaps
        self._on_change = on_change
        self._grammars = PendingGrammars(prepare, scheduler.config, self._add, self.end)
        self._deadlines = Deadlines(self.end)
        self._watchers: dict[Request, Watcher] = {}
        self._in_flight: deque[_InFlightStep] = deque()
        # Each launch of swaps, and their count.
        self._swapping: deque[tuple[asyncio.Future[None], int]] = deque()
        # When the oldest step in flight got the device to itself.
        self._running_since = 0.0
        self._wake = asyncio.Event()

    @property
    def in_step(self) -> bool:
        return bool(self._in_flight or self._swapping)

    @property
    def requests(self) -> int:
        return len(self._watchers)

    @property
    def owes_progress(self) -> bool:
        """Whether standing still is a stall. Waiting for a transfer, the disk, the batch gate, a
        grammar or an adapter is not."""
        if self.in_step:
            return True
        if self.scheduler.gate.closed or self.requests == len(self._grammars):
            return False
        if any(r.restoring or r.is_fetching or r.awaits_adapter for r in self.scheduler.waiting):
            return False
        if self.scheduler.adapters.is_loading:
            return False
        return not any(r.in_transfer for r in (*self.scheduler.active, *self.scheduler.transfers))

    @property
    def has_streams(self) -> bool:
        return bool(self._in_flight and self.pacer.streams)

    def requests_for(self, adapter: Adapter) -> list[Request]:
        return [request for request in self._watchers if request.adapter == adapter]

    def submit(self, request: Request, watcher: Watcher) -> None:
        request.timeline.arrived = _now()
        if not self._grammars.start(request):
            self._add(request)
        self._watchers[request] = watcher
        self._deadlines.update(request)
        self._wake.set()

    def end(self, request: Request, outcome: Finish | RequestError) -> None:
        if self._grammars.cancel(request):
            request.end(outcome)
        else:
            self.scheduler.end(request, outcome)
        self._notify(request)
        self._wake.set()

    def end_all(self, error: RequestError) -> None:
        for request in list(self._watchers):
            self.end(request, error)

    def wake(self) -> None:
        """Has the loop look at the scheduler, which something else has changed."""
        self._wake.set()

    def granted(self, request: Request) -> None:
        self.scheduler.granted(request)
        self._wake.set()

    def received(self, request: Request, received: TransferResult) -> None:
        if request.state is State.RECEIVING and not request.prefilled:
            request.timeline.received, request.timeline.remote_s = _now(), received.computing_s
        self.scheduler.received(request, received)
        self._wake.set()

    def transfer_over(self, request: Request) -> None:
        self.scheduler.transfer_over(request)
        self._wake.set()

    def readmit(self) -> None:
        self.scheduler.readmit()
        self._wake.set()

    async def run(self) -> None:
        try:
            while True:
                self._wake.clear()
                while self._in_flight and self._in_flight[0].result.done():
                    self._process_output(self._in_flight.popleft())
                while self._swapping and self._swapping[0][0].done():
                    self._process_swaps(*self._swapping.popleft())
                # Even while steps run, since a hand-off need not wait for them.
                self._changed(self.scheduler.admit())
                while self._launch():
                    # The next step may need more prompts.
                    self._changed(self.scheduler.admit())
                self._changed(self.scheduler.take_changed())
                self._launch_swaps()
                self._on_change()
                await self._wake.wait()
        finally:
            for launched in self._in_flight:
                launched.result.cancel()
            for result, _ in self._swapping:
                result.cancel()

    def _add(self, request: Request) -> None:
        try:
            self.scheduler.add(request)
        except RequestError as error:
            if error.code is Code.GATE_CANNOT_FILL:
                self.end_all(error)  # They would wait for this one.
            raise
        self._wake.set()

    def _launch(self) -> bool:
        in_flight = self._in_flight
        if in_flight and (
            len(in_flight) > 1 or in_flight[0].void or not self.scheduler.config.overlap
        ):
            return False
        if in_flight and in_flight[0].step.tokens > self.budget.brief_tokens:
            return False  # A prompt that arrives meanwhile would wait for two such steps.
        if not self.scheduler.allocate_slots() and in_flight:
            return False  # Only between steps can the requests in the way be preempted.
        plan = self.scheduler.plan(self.budget.tokens, self.budget.brief_tokens, self.pacer)
        if not plan:
            return False
        step = self.scheduler.begin(plan)
        self.pacer.launched(plan.streams, plan.chunks)
        self._launch_swaps()
        self.recent_steps.append(step)
        self.launched.set()
        result = asyncio.ensure_future(
            self._run_step(step.seqs, lambda layers: self._layers_done(step, layers))
        )
        result.add_done_callback(lambda _: self._wake.set())
        if not in_flight:
            self._running_since = _now()
        in_flight.append(_InFlightStep(plan, step, result))
        return True

    def _launch_swaps(self) -> None:
        if swaps := self.scheduler.swaps.take():
            assert self._run_swaps is not None
            result = asyncio.ensure_future(self._run_swaps(swaps))
            result.add_done_callback(lambda _: self._wake.set())
            self._swapping.append((result, len(swaps)))

    def _process_swaps(self, result: asyncio.Future[None], count: int) -> None:
        result.result()  # Later steps count on these blocks, so a failure ends the worker.
        self.progress += 1
        self._changed(self.scheduler.swapped(count))

    def _layers_done(self, step: SchedulerOutput, layers: int) -> None:
        # A later step's layers count only once the step before it is known to have worked.
        if self._in_flight and self._in_flight[0].step is step and not self._in_flight[0].void:
            self.scheduler.layers_done(step, layers)
            self._notify_all(step)

    def _process_output(self, launched: _InFlightStep) -> None:
        step, now = launched.step, _now()
        took_s, self._running_since = now - self._running_since, now
        self.progress += 1
        try:
            outputs = launched.result.result()
        except MemoryError as error:
            if not launched.void:
                self._out_of_memory(step, error)
            self.scheduler.abandon(step)
        else:
            if launched.void:
                self.scheduler.abandon(step)
            else:
                self.budget.step_took(step.tokens, took_s)
                self.pacer.step_took(launched.plan.streams, launched.plan.chunks, took_s)
                count_step(self.work, step, took_s)
                self.scheduler.complete(step, outputs)
        self._notify_all(step)

    def _out_of_memory(self, step: SchedulerOutput, error: MemoryError) -> None:
        log.warning("a step of %d tokens ran out of memory: %s", step.tokens, error)
        self.budget.step_did_not_fit(step.tokens)
        for later in self._in_flight:
            later.void = True
        message = "the worker ran out of memory in a step; lower kvCache.memoryFraction"
        for request in step.requests:
            # Others are retried in smaller steps, but a retry would rewrite layers being sent.
            if step.tokens == 1 or request.partial.layers:
                self.scheduler.end(request, RequestError(Code.OUT_OF_MEMORY, message))

    def _changed(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request.timeline.admitted is None and request.tables:
                request.timeline.admitted = _now()
            self._deadlines.update(request)
            self._notify(request)

    def _notify_all(self, step: SchedulerOutput) -> None:
        for request in step.requests:
            self._notify(request)

    def _notify(self, request: Request) -> None:
        watcher, timeline = self._watchers.get(request), request.timeline
        if watcher is None:
            return
        if timeline.prefilled is None and request.prefilled:
            timeline.prefilled = _now()
        if request.outcome is not None:
            timeline.ended = _now()
            del self._watchers[request]
            self._deadlines.update(request)
        watcher(request)


def _now() -> float:
    return asyncio.get_running_loop().time()
