"""The step loop: asks the scheduler for a step, has the model run it, and tells who is waiting.

Everything here runs on the event loop, so the scheduler needs no lock. Only the model runs beside
it, on blocks that are pinned for that step.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from disagg_api.errors import Code, RequestError
from disagg_worker.core.budget import TokenBudget
from disagg_worker.core.plan import Chunk
from disagg_worker.core.request import Finish, Request, State
from disagg_worker.core.scheduler import Scheduler, Step

log = logging.getLogger(__name__)

RunStep: TypeAlias = Callable[[Sequence[Chunk]], Awaitable[list[int | None]]]
# Called, and must return at once, when a request is admitted, makes progress or ends.
Watcher: TypeAlias = Callable[[Request], None]
REMEMBERED_STEPS = 8


class Engine:
    def __init__(self, scheduler: Scheduler, run_step: RunStep, on_change: Callable[[], None]):
        self.scheduler = scheduler
        self.recent_steps: deque[Step] = deque(maxlen=REMEMBERED_STEPS)
        self.in_step = False
        # Grows with every step that returns. The watchdog reads it.
        self.progress = 0
        self._run_step = run_step
        self._on_change = on_change
        self._budget = TokenBudget(scheduler.limits.max_batch_tokens)
        self._watchers: dict[Request, Watcher] = {}
        self._wake = asyncio.Event()

    @property
    def requests(self) -> int:
        return len(self._watchers)

    @property
    def owes_progress(self) -> bool:
        """Waiting for a transfer is not a stall: each wait there has a deadline of its own."""
        if self.in_step:
            return True
        return bool(self._watchers) and not any(r.in_transfer for r in self.scheduler.active)

    def submit(self, request: Request, watcher: Watcher) -> None:
        self.scheduler.add(request)
        self._watchers[request] = watcher
        self._reschedule()

    def end(self, request: Request, outcome: Finish | RequestError) -> None:
        self.scheduler.end(request, outcome)
        self._tell(request)
        self._reschedule()

    def end_all(self, error: RequestError) -> None:
        # Newest first, so that the blocks of one do not admit the next.
        for request in reversed(list(self._watchers)):
            self.end(request, error)

    def received(self, request: Request, cached_tokens: int) -> None:
        self.scheduler.received(request, cached_tokens)

    def transfer_over(self, request: Request) -> None:
        self.scheduler.transfer_over(request)
        self._reschedule()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            self.scheduler.make_room()
            self._admit()
            step = self.scheduler.plan(self._budget.tokens)
            self._on_change()
            if step.chunks:
                await self._run(step)
            else:
                await self._wake.wait()

    async def _run(self, step: Step) -> None:
        self.scheduler.begin(step)
        self.recent_steps.append(step)
        self.in_step = True
        try:
            tokens = await self._run_step(step.chunks)
        except MemoryError as error:
            self._out_of_memory(step, error)
        else:
            self._budget.step_fitted()
            self.scheduler.complete(step, tokens)
        self.in_step = False
        self.progress += 1
        for request in step.requests:
            self._tell(request)

    def _out_of_memory(self, step: Step, error: MemoryError) -> None:
        log.warning("a step of %d tokens ran out of memory: %s", step.tokens, error)
        self.scheduler.abandon(step)
        self._budget.step_did_not_fit(step.tokens)
        if step.tokens == 1:
            message = "the worker has no memory for one more token; lower kvCache.memoryFraction"
            self.scheduler.end(step.requests[0], RequestError(Code.OUT_OF_MEMORY, message))

    def _reschedule(self) -> None:
        self._wake.set()
        self._on_change()
        if self.in_step:
            # A hand-off can start now; it need not wait for the step.
            self._admit()

    def _admit(self) -> None:
        for request in self.scheduler.admit():
            self._tell(request)

    def _tell(self, request: Request) -> None:
        ended = request.state is State.ENDED
        if watcher := self._watchers.pop(request, None) if ended else self._watchers.get(request):
            watcher(request)
