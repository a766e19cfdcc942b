"""Notices a start-up that hangs, as on a dead network volume or in a GPU's driver."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from disagg_worker.core.stall import StallDetector
from disagg_worker.service.watchdog import stacks

# Far longer than any one stage takes, such as reading a tenth of the weights.
LOADING_LIMIT_S = 15 * 60.0


@contextmanager
def loading_watched(
    progress: Callable[[], str], on_stall: Callable[[str, str], None]
) -> Iterator[None]:
    """If `progress` stays the same, `on_stall` gets a line and a report, on another thread."""
    detector, over = StallDetector(LOADING_LIMIT_S), threading.Event()

    def watch() -> None:
        while not over.wait(detector.interval_s):
            if detector.look(hash(line := progress()), has_work=True):
                reason = f"the worker stalled: {line!r} has taken {LOADING_LIMIT_S:g} s at start-up"
                on_stall(reason, "\n".join(stacks()))
                return

    threading.Thread(target=watch, name="load-watchdog", daemon=True).start()
    try:
        yield
    finally:
        over.set()
