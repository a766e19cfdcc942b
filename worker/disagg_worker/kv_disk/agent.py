"""A rank's disk agent, which runs the leader's calls on threads of its own.

It has two staging buffers, one for each direction. The leader uses each for one batch at a time and
never abandons a call, so a read that returns late lands in a buffer that nothing else is using.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from functools import partial
from typing import Protocol, TypeAlias, TypeVar

from disagg_api.v1.ranks_pb2 import DiskCall, DiskReply
from disagg_worker.kv_disk.folder import Folder, Outcome
from disagg_worker.kv_disk.staging import Staging

T = TypeVar("T")

DiskAgent: TypeAlias = Callable[[DiskCall], Awaitable[DiskReply]]


class Lane(Enum):
    """Each has its own threads, so that a hung write holds up no read, and no disk a copy."""

    FIND = auto()
    READ = auto()
    WRITE = auto()
    COPY = auto()


class RunIn(Protocol):
    def __call__(self, lane: Lane, work: Callable[[], T]) -> Awaitable[T]: ...


# A disk, and above all a network's, is at its best with several reads outstanding.
_THREADS = {Lane.FIND: 4, Lane.READ: 8, Lane.WRITE: 1, Lane.COPY: 1}


class Threads:
    def __init__(self) -> None:
        self._pools = {
            lane: ThreadPoolExecutor(count, f"disk-{lane.name.lower()}")
            for lane, count in _THREADS.items()
        }

    def __call__(self, lane: Lane, work: Callable[[], T]) -> Awaitable[T]:
        return asyncio.wrap_future(self._pools[lane].submit(work))


class LocalDiskAgent:
    def __init__(self, folder: Folder, inward: Staging, outward: Staging, run_in: RunIn) -> None:
        self._folder, self._run_in = folder, run_in
        self._inward, self._outward = inward, outward

    async def __call__(self, call: DiskCall) -> DiskReply:
        try:
            return DiskReply(outcomes=await self._execute(call))
        except OSError as error:
            return DiskReply(error=str(error))

    async def _execute(self, call: DiskCall) -> Sequence[int]:
        folder, run_in = self._folder, self._run_in
        keys, offsets, size = list(call.keys), list(call.offsets), call.block_bytes
        match call.op:
            case DiskCall.OP_FIND:
                return await run_in(Lane.FIND, lambda: [folder.find(key, size) for key in keys])
            case DiskCall.OP_TOUCH:
                return await run_in(Lane.WRITE, lambda: [folder.touch(key, size) for key in keys])
            case DiskCall.OP_READ:
                return await self._read(keys, size)
            case DiskCall.OP_WRITE:
                slots = _slots(self._outward, len(keys), size)
                blocks = {key: slot for key, slot in zip(keys, slots, strict=True) if key}
                return [Outcome.GOOD] * await run_in(Lane.WRITE, partial(folder.write, blocks))
            case DiskCall.OP_TO_POOL:
                await run_in(Lane.COPY, partial(self._inward.copy, offsets, size, to_pool=True))
            case _:
                await run_in(Lane.COPY, partial(self._outward.copy, offsets, size, to_pool=False))
        return ()

    async def _read(self, keys: Sequence[bytes], size: int) -> list[Outcome]:
        slots = zip(keys, _slots(self._inward, len(keys), size), strict=True)
        reads = [self._run_in(Lane.READ, partial(self._folder.read, *each)) for each in slots]
        # All must have ended before one may fail the call, since the buffer is then used again.
        outcomes = []
        for result in await asyncio.gather(*reads, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            outcomes.append(result)
        return outcomes


def _slots(staging: Staging, count: int, size: int) -> list[memoryview]:
    return [staging.buffer[index * size : (index + 1) * size] for index in range(count)]
