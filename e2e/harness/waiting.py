"""Waiting for a condition, which is the suite's only way to synchronize."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
# Generous, since it costs nothing when all is well and a loaded machine is slow.
TIMEOUT_S = 180


def wait_for(
    what: str, check: Callable[[], T | None], timeout_s: float = TIMEOUT_S, poll_s: float = 0.3
) -> T:
    """The first true value that `check` returns."""
    deadline = time.monotonic() + timeout_s
    while not (result := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(poll_s)
    return result
