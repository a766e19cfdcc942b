"""The host tier behind a pool on a device: pinned memory, and copies on the passes' own stream.

A move allocates nothing, so unlike a pass it cannot run out of memory.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_api.sizes import format_bytes
from disagg_worker.executor.device import Device, Stream, Wait
from disagg_worker.executor.failures import device_failures
from disagg_worker.executor.offload import OffloadLayout, Span
from disagg_worker.kv_cache.offload import SwapOp

# Torch rounds pinned memory up to a power of two, so one allocation could take twice its size.
SLAB_BYTES = 256 << 20


class GPUOffloader:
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
