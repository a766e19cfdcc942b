"""Waiting for a condition without taking the processor from what is waited for."""

import asyncio
import time

SHORTEST_PAUSE_S = 0.05
LONGEST_PAUSE_S = 0.5


def attempts(timeout_s):
    """Yields at once, and then ever less often. Fails when the time is up."""
    began_s = time.monotonic()
    while True:
        yield
        waited_s = time.monotonic() - began_s
        assert waited_s < timeout_s, f"still waiting after {timeout_s} s"
        time.sleep(min(max(waited_s / 16, SHORTEST_PAUSE_S), LONGEST_PAUSE_S))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)
