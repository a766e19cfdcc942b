"""Notices a worker that has work and makes no progress, and says what it was doing.

It has a thread of its own and takes no lock, so it works when the model or the event loop hangs.
"""

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Callable

from disagg_worker.core.stall import StallDetector
from disagg_worker.engine import Engine

LISTED_REQUESTS = 8
STACK_FRAMES = 6


class Watchdog:
    def __init__(self, engine: Engine, limit_s: float, on_stall: Callable[[str, str], None]):
        """`on_stall` gets one line and the whole report. It runs on the watchdog's thread."""
        self._engine = engine
        self._on_stall = on_stall
        self._steps = StallDetector(limit_s)
        self._event_loop = StallDetector(limit_s)
        self._loop_turns = 0

    @property
    def stuck_s(self) -> float:
        return max(self._steps.stuck_s, self._event_loop.stuck_s)

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch, args=(loop,), name="watchdog", daemon=True).start()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        engine = self._engine
        while True:
            time.sleep(self._steps.interval_s)
            if self._event_loop.look(self._loop_turns, has_work=True):
                what = "its event loop has not turned"
            elif self._steps.look(engine.progress, engine.owes_progress):
                what = "a step has not returned" if engine.in_step else "it has planned no step"
            else:
                loop.call_soon_threadsafe(self._count_turn)
                continue
            reason = f"the worker stalled: {what} for {self._steps.limit_s:g} s (stallTimeout)"
            self._on_stall(reason, "\n".join([reason, *describe(engine), *stacks()]))
            return

    def _count_turn(self) -> None:
        self._loop_turns += 1


def describe(engine: Engine) -> list[str]:
    """Short enough to share the 4 KiB of a pod's termination message with the stacks."""
    scheduler = engine.scheduler
    usage = scheduler.pool.usage
    lines = [
        f"pool: {usage.held} held, {usage.cached} cached and {usage.free} free of {usage.total}"
    ]
    active = list(scheduler.active)
    for title, requests in (
        ("queue", list(scheduler.waiting)),
        ("batch", [request for request in active if not request.in_transfer]),
        ("transfers in flight", [request for request in active if request.in_transfer]),
    ):
        lines.append(f"{title}: {len(requests)}")
        lines += [f"  {request.summary()}" for request in requests[:LISTED_REQUESTS]]
    lines.append("last steps, newest last:")
    for step in list(engine.recent_steps):
        parts = zip(step.requests[:LISTED_REQUESTS], step.chunks, strict=False)
        spans = " ".join(f"#{request.number}[{c.start}:{c.end}]" for request, c in parts)
        lines.append(f"  {step.tokens} tokens of {len(step.chunks)} requests: {spans}")
    return lines


def stacks() -> list[str]:
    frames = sys._current_frames()
    lines = []
    for thread in threading.enumerate():
        if thread is threading.current_thread() or thread.ident not in frames:
            continue
        lines.append(f"thread {thread.name}, innermost first:")
        for frame in reversed(traceback.extract_stack(frames[thread.ident], STACK_FRAMES)):
            file = "/".join(frame.filename.split("/")[-2:])
            lines.append(f"  {file}:{frame.lineno} {frame.name}")
    return lines
