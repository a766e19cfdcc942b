"""Notices a rank that has work and makes no progress, and says what it was doing.

It has a thread of its own and takes no lock, so it works when the model or the event loop hangs.
"""

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from disagg_worker.engine.engine import Engine
from disagg_worker.kv_transfer.transport.interface import Setups


class StallDetector:
    """Times a stall by counting polls, so that a frozen and thawed process sees none."""

    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self.interval_s = min(1.0, limit_s / 4)
        self.stuck_s = 0.0
        self._progress: int | None = None

    def poll(self, progress: int, has_work: bool) -> bool:
        """Call every `interval_s` with a count that grows as work gets done. True on a stall."""
        stuck = has_work and progress == self._progress
        self.stuck_s = self.stuck_s + self.interval_s if stuck else 0.0
        self._progress = progress if has_work else None
        return self.stuck_s >= self.limit_s


LISTED_REQUESTS = 8
STACK_FRAMES = 6


class Check(NamedTuple):
    # A count that grows as work gets done, and whether it should now.
    progress: Callable[[], int]
    has_work: Callable[[], bool]
    # Says what is wrong, given words such as "for 60 s".
    complaint: Callable[[str], str]
    # The timeout, in multiples of stallTimeout.
    patience: int = 1


class Watchdog:
    def __init__(
        self,
        limit_s: float,
        checks: Sequence[Check],
        findings: Callable[[], list[str]],
        on_stall: Callable[[str, str], None],
    ) -> None:
        """`on_stall` gets one line and a report. It runs on the watchdog's thread."""
        turning = Check(
            lambda: self._loop_turns, lambda: True, "its event loop has not turned {}".format
        )
        self._limit_s = limit_s
        self._checks = [(check, StallDetector(limit_s)) for check in (turning, *checks)]
        self._findings = findings
        self._on_stall = on_stall
        self._loop_turns = 0

    @property
    def stuck_s(self) -> float:
        return max(detector.stuck_s for _, detector in self._checks)

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch, args=(loop,), name="watchdog", daemon=True).start()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        while (complaint := self._poll()) is None:
            loop.call_soon_threadsafe(self._count_turn)
            time.sleep(self._checks[0][1].interval_s)
        report = "\n".join([*self._findings(), *stacks()])
        self._on_stall(f"the worker stalled: {complaint}", report)

    def _poll(self) -> str | None:
        for check, detector in self._checks:
            detector.poll(check.progress(), check.has_work())
            if detector.stuck_s >= check.patience * self._limit_s:
                return check.complaint(f"for {check.patience * self._limit_s:g} s (stallTimeout)")
        return None

    def _count_turn(self) -> None:
        self._loop_turns += 1


def link_setup_check(setups: Setups) -> Check:
    def complaint(how_long: str) -> str:
        if setups.broken:
            return f"it could set up no KV link {how_long}; allow it more open files (ulimit -n)"
        return f"making or destroying a KV link has not returned {how_long}"

    return Check(lambda: setups.ended, lambda: setups.under_way, complaint)


def describe(engine: Engine) -> list[str]:
    """Dumps the scheduler's state, briefly: a pod's termination message holds only 4 KiB."""
    scheduler = engine.scheduler
    usage = scheduler.usage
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
        parts = zip(step.requests[:LISTED_REQUESTS], step.seqs, strict=False)
        spans = " ".join(f"#{request.number}[{c.start}:{c.end}]" for request, c in parts)
        lines.append(f"  {step.tokens} tokens of {len(step.seqs)} requests: {spans}")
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


@contextmanager
def startup_watchdog(
    limit_s: float, progress: Callable[[], str], on_stall: Callable[[str, str], None]
) -> Iterator[None]:
    """Watches start-up, and calls `on_stall` on another thread if `progress` stops changing."""
    detector, over = StallDetector(limit_s), threading.Event()

    def watch() -> None:
        while not over.wait(detector.interval_s):
            if detector.poll(hash(line := progress()), has_work=True):
                how_long = f"{limit_s:g} s at start-up (loadTimeout)"
                on_stall(f"the worker stalled: {line!r} has taken {how_long}", "\n".join(stacks()))
                return

    threading.Thread(target=watch, name="load-watchdog", daemon=True).start()
    try:
        yield
    finally:
        over.set()
