"""Write-behind: saves blocks as they fill, a batch at a time, and marks those that are reused."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from disagg_worker.kv_cache.unsaved import UnsavedBlocks
from disagg_worker.kv_disk.ranks import DiskError, GroupFiles
from disagg_worker.utils.tasks import Background

# After a failed write. Later blocks stay queued meanwhile, as long as they stay in the pool.
REST_S = 2.0
# A flush gives up on a disk that has not taken one batch in this time.
SILENCE_LIMIT_S = 5.0


class Saver:
    def __init__(
        self,
        groups: Sequence[tuple[UnsavedBlocks, GroupFiles]],
        swapped_in: Callable[[], Awaitable[None]],
        background: Background,
    ) -> None:
        self._groups, self._swapped_in, self._background = groups, swapped_in, background
        self._task: asyncio.Task[None] | None = None
        self._batches = 0
        self._taken = 0

    @property
    def pending(self) -> int:
        return self._taken + sum(len(unsaved) for unsaved, _ in self._groups)

    @property
    def missed(self) -> int:
        return sum(unsaved.missed for unsaved, _ in self._groups)

    def poll(self) -> None:
        if self._task is None and self.pending:
            self._task = self._background.start(self._save_all())

    async def flush(self, limit_s: float) -> None:
        self.poll()
        now = asyncio.get_running_loop().time
        ends_at, batches = now() + limit_s, -1
        while self._task is not None and batches < self._batches and now() < ends_at:
            batches = self._batches
            await asyncio.wait([self._task], timeout=min(SILENCE_LIMIT_S, ends_at - now()))

    async def _save_all(self) -> None:
        while self.pending:
            for unsaved, files in self._groups:
                if not unsaved:
                    continue
                try:
                    await self._save_batch(unsaved, files)
                    self._batches += 1
                except DiskError:
                    await asyncio.sleep(REST_S)
                self._taken = 0
        self._task = None

    async def _save_batch(self, unsaved: UnsavedBlocks, files: GroupFiles) -> None:
        batch = unsaved.take(files.batch_blocks)
        self._taken = len(batch)
        on_disk = await files.touch([digest for _, digest in batch])
        batch = [each for each, is_there in zip(batch, on_disk, strict=True) if not is_there]
        if not batch:
            return
        # A block from the host tier is cached before its bytes have arrived.
        await self._swapped_in()
        await files.from_pool([block for block, _ in batch])
        hashes = [digest if unsaved.is_intact(block) else b"" for block, digest in batch]
        unsaved.missed += hashes.count(b"")
        if any(hashes):
            await files.write(hashes)
