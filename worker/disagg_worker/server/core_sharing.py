"""Divides the cores among the CPU workers of one machine, for as long as several are computing.

Each posts a claim in a table that they all map, and takes its proportion of the cores. A worker
with streams claims enough to keep its target for the time between tokens.
"""

import asyncio
import math
import mmap
import struct
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from disagg_worker.engine.engine import Engine

# A worker's claim, and until when it holds. That of a dead or frozen worker thus lapses.
ROW = struct.Struct("dd")
PERIOD_S = 0.004
LEASE_S = 0.25
MOST_CLAIM = 8.0


def claim_for(slowdown: float) -> float:
    """Beside a claim of 1, this one gets the share of the cores that costs `slowdown` at worst."""
    return min(MOST_CLAIM, max(1.0, 1 / (slowdown - 1)))


def threads_for(claims: Sequence[float], own: int, cores: int) -> int:
    """Gives each claimant a core, and the rest in proportion. All come to the same division."""
    spare = max(0, cores - sum(claim > 0 for claim in claims))
    before, through = (spare * sum(claims[:end]) / sum(claims) for end in (own, own + 1))
    return 1 + math.floor(through + 0.5) - math.floor(before + 0.5)


class CoreTable:
    def __init__(self, path: Path, row: int, cores: int) -> None:
        with path.open("r+b") as file:
            self._rows = mmap.mmap(file.fileno(), 0)
        self._row, self._cores = row, cores

    def claim(self, claim: float) -> int:
        """Returns how many threads this worker may use now."""
        now = time.monotonic()
        ROW.pack_into(self._rows, self._row * ROW.size, claim, now + LEASE_S)
        claims = [each * (until > now) for each, until in ROW.iter_unpack(self._rows)]
        return threads_for(claims, self._row, self._cores) if claim else self._cores


async def share_cores(
    table: CoreTable, engine: Engine, limit_threads: Callable[[int], None]
) -> NoReturn:
    while True:
        await engine.launched.wait()
        while engine.in_step:
            limit_threads(
                table.claim(claim_for(engine.pacer.slowdown) if engine.has_streams else 1)
            )
            await asyncio.sleep(PERIOD_S)
        table.claim(0)
        engine.launched.clear()
