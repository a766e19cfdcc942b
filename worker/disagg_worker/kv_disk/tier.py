"""Joins the saver and the restorer to a worker's engine."""

import asyncio

from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.engine.engine import Engine
from disagg_worker.kv_cache.unsaved import UnsavedBlocks
from disagg_worker.kv_disk.ranks import DiskSetup, GroupFiles, Reporter
from disagg_worker.kv_disk.restorer import Restorer
from disagg_worker.kv_disk.saver import Saver
from disagg_worker.utils.tasks import Background


class DiskTier:
    def __init__(
        self, engine: Engine, layout: KvLayout, setup: DiskSetup, background: Background
    ) -> None:
        scheduler, reporter = engine.scheduler, Reporter()
        self.totals = reporter.totals
        self._engine, self._swaps = engine, scheduler.swaps
        self._engine_ran = asyncio.Event()
        counts = scheduler.config.block_counts
        files = [
            [
                GroupFiles(setup, layout, counts, reporter, dp_rank=manager.dp_rank, group=group)
                for group in range(len(counts))
            ]
            for manager in scheduler.managers
        ]
        queues = []
        for manager, own_files in zip(scheduler.managers, files, strict=True):
            for group, group_files in zip(manager.groups, own_files, strict=True):
                group.pool.unsaved = unsaved = UnsavedBlocks()
                queues.append((unsaved, group_files))
        self.saver = Saver(queues, lambda: self._swapped(self._swaps.last_restore), background)
        scheduler.defers = Restorer(
            engine,
            setup,
            files,
            lambda: self._swapped(self._swaps.last_asked),
            reporter,
            background,
        ).defers

    def poll(self) -> None:
        """Call it after each turn of the engine's loop."""
        self._engine_ran.set()
        self.saver.poll()

    async def _swapped(self, last: int) -> None:
        """Waits for the host tier's copies, up to the one with that number."""
        if self._swaps.last_done < last:
            self._engine.readmit()  # It launches them.
        while self._swaps.last_done < last:
            self._engine_ran.clear()
            await self._engine_ran.wait()
