"""Waiting for a condition, which is the suite's only way to synchronize."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
# Generous, since it costs nothing when all is well and a loaded machine is slow.
TIMEOUT_S = int(os.environ.get("E2E_TIMEOUT_S", 300))
# Most checks start kubectl, and so take the processor from what they wait for.
SLOW_POLL_S = 1.5


def wait_for(
    what: str, check: Callable[[], T | None], timeout_s: float = TIMEOUT_S, poll_s: float = 0.3
) -> T:
    """The first true value that `check` returns. The longer it takes, the less often it asks."""
    started_s = time.monotonic()
    while not (result := check()):
        if (waited_s := time.monotonic() - started_s) > timeout_s:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(max(poll_s, min(waited_s / 8, SLOW_POLL_S)))
    return result
