"""The blocks of one pool that the disk tier has still to save, or to mark as recently used.

Saving pins nothing. A cached block is read-only until it is evicted, so the tier copies it, and
keeps the copy only if no eviction came in between. So a slow disk keeps no block from anyone.
"""

from collections import OrderedDict
from collections.abc import Iterable


class UnsavedBlocks:
    def __init__(self) -> None:
        # Blocks that were evicted before their turn.
        self.missed = 0
        # By block and whether it was released. A prefix is saved from its start as it fills, so
        # any part is of use. It is marked from its end when released, so the end goes first.
        self._queue: OrderedDict[tuple[int, bool], bytes] = OrderedDict()
        self._intact: set[int] = set()

    def __len__(self) -> int:
        return len(self._queue)

    def filled(self, block: int, digest: bytes) -> None:
        self._queue[block, False] = digest

    def released(self, block: int, digest: bytes) -> None:
        self._queue[block, True] = digest
        self._queue.move_to_end((block, True))

    def evicted(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.missed += self._queue.pop((block, False), None) is not None
            self._queue.pop((block, True), None)
            self._intact.discard(block)

    def take(self, most: int) -> list[tuple[int, bytes]]:
        """Returns the next blocks and their hashes, which `is_intact` then watches."""
        taken: dict[int, bytes] = {}
        while self._queue and len(taken) < most and next(iter(self._queue))[0] not in taken:
            (block, _), digest = self._queue.popitem(last=False)
            taken[block] = digest
        self._intact = set(taken)
        return list(taken.items())

    def is_intact(self, block: int) -> bool:
        return block in self._intact
