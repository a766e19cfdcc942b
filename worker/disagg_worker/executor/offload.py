"""KV offloading on one rank: the host memory behind its pool, and the swaps between the two."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from disagg_api.errors import ConfigError
from disagg_api.sizes import format_bytes
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.topology import Shard
from disagg_worker.kv_cache.copy_plan import copies_of
from disagg_worker.kv_cache.offload import SwapOp
from disagg_worker.utils.device_failures import device_failures

if TYPE_CHECKING:
    from torch import Tensor

    from disagg_worker.executor.device import Device, Stream, Wait


class Offloader(Protocol):
    """Runs one rank's swaps or, on a leader, all ranks'. Called on the model's thread."""

    def swap(self, swaps: Sequence[SwapOp]) -> Callable[[], None]:
        """Launches the swaps in order with the steps. Returns a function that blocks until they
        finish, to be called once, on any thread."""


class Span(NamedTuple):
    """One contiguous copy, with its byte offsets in the KV pool and the offload pool."""

    in_pool: int
    in_host: int
    size: int
    to_host: bool


@dataclass(frozen=True, slots=True)
class OffloadLayout:
    layout: KvLayout
    rank: int
    block_counts: Sequence[int]
    host_blocks: int

    @property
    def size_bytes(self) -> int:
        return self.layout.ranks[self.rank].offload_bytes(self.host_blocks)

    def spans(self, swaps: Sequence[SwapOp]) -> Iterator[Span]:
        """Yields this rank's copies for the swaps."""
        own, dp_rank = self.layout.ranks[self.rank], Shard(self.layout.topology, self.rank).dp_rank
        pool_starts = own.group_offsets(self.block_counts)
        host_starts = own.group_offsets([self.host_blocks] * len(self.block_counts))
        for swap in swaps:
            if swap.dp_rank != dp_rank or not (block_bytes := own.block_bytes[swap.group]):
                continue
            for group, source, destination, size in copies_of(swap, block_bytes).tolist():
                block, slot = (source, destination) if swap.to_host else (destination, source)
                yield Span(
                    pool_starts[group] + block, host_starts[group] + slot, size, swap.to_host
                )


@dataclass(frozen=True, slots=True)
class CPUOffloader:
    """Offloads a pool that is on the host too. Its swaps are synchronous."""

    layout: OffloadLayout
    pool: memoryview
    memory: memoryview

    def swap(self, swaps: Sequence[SwapOp]) -> Callable[[], None]:
        for in_pool, in_host, size, to_host in self.layout.spans(swaps):
            blocks, slots = self.pool[in_pool:][:size], self.memory[in_host:][:size]
            source, destination = (blocks, slots) if to_host else (slots, blocks)
            destination[:] = source
        return lambda: None


# Torch rounds pinned memory up to a power of two, so one allocation could take twice its size.
SLAB_BYTES = 256 << 20


class GPUOffloader:
    """Copies to and from pinned memory, on the steps' own stream. A swap allocates nothing."""

    def __init__(self, layout: OffloadLayout, pool: Tensor, device: Device, stream: Stream) -> None:
        self._layout, self._pool, self._stream = layout, pool, stream
        total = layout.size_bytes
        try:
            with device_failures():
                self._slabs = [
                    device.pinned(min(SLAB_BYTES, total - start))
                    for start in range(0, total, SLAB_BYTES)
                ]
        except MemoryError as error:
            raise ConfigError(
                f"engine.kvCache.hostTokens: cannot pin {format_bytes(total)} of host memory "
                f"({error}); lower it"
            ) from error

    def swap(self, swaps: Sequence[SwapOp]) -> Wait:
        with device_failures():
            with self._stream.current():
                for span in self._layout.spans(swaps):
                    for blocks, slots in self._pieces(span):
                        source, destination = (blocks, slots) if span.to_host else (slots, blocks)
                        destination.copy_(source, non_blocking=True)
            done = self._stream.record()

        def wait() -> None:
            with device_failures():
                done()

        return wait

    def _pieces(self, span: Span) -> Iterator[tuple[Tensor, Tensor]]:
        done = 0
        while done < span.size:
            slab, start = divmod(span.in_host + done, SLAB_BYTES)
            size, in_pool = min(span.size - done, SLAB_BYTES - start), span.in_pool + done
            yield self._pool[in_pool : in_pool + size], self._slabs[slab][start : start + size]
            done += size
