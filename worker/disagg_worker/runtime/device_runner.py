"""Runs steps on a device without waiting for it.

A step is one upload, the forward pass and the sampler, and one download, all on one stream. The
next step reads this one's tokens where the sampler left them, so it can be launched at once.
"""

import functools
import queue
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

import torch
from torch import Tensor

from disagg_worker.core.layout import blocks_for
from disagg_worker.core.limits import MAX_STOP_TOKENS
from disagg_worker.core.plan import Chunk
from disagg_worker.kernels.interface import Batch
from disagg_worker.kernels.triton import TritonKernels
from disagg_worker.kernels.triton.batch import NONE, BatchWriter, Capacity, DeviceBatch
from disagg_worker.models.decoder import Decoder
from disagg_worker.runtime.device import Device, Stream, Wait, Work
from disagg_worker.runtime.failures import device_failures
from disagg_worker.runtime.runner import as_pool
from disagg_worker.runtime.settings import RuntimeSettings
from disagg_worker.runtime.sizing import Sizing

STEPS_IN_FLIGHT = 2
# A prompt's KV can leave in this many parts, all but the last while its step still runs.
LAYER_GROUPS = 4
_REMEMBERED_SHAPES = 256

# Gets a number of layers, and what waits until the step has written their KV.
OnLayers: TypeAlias = Callable[[int, Wait], None]
# Waits for a step, and gives what `Runner.run` does. Call it once, on any thread.
Result: TypeAlias = Callable[[], list[int | None]]


@dataclass(frozen=True, slots=True)
class DeviceModel:
    """What outlasts the runner that is made only to measure the peak."""

    device: Device
    stream: Stream
    kernels: TritonKernels
    decoder: Decoder
    fingerprint: str


@dataclass(frozen=True, slots=True, eq=False)
class _Slot:
    """Pinned memory, which is one step's from its launch until its result has been read."""

    inputs: Tensor
    tokens: Tensor


class DeviceRunner:
    """One thread at a time may launch. Others may use the blocks that no step in flight does."""

    kernels_name = TritonKernels.name

    def __init__(self, settings: RuntimeSettings, sizing: Sizing, model: DeviceModel) -> None:
        self.sizing, self.model = sizing, model
        self.layout, self.block_count = sizing.layout, sizing.block_count
        self.max_seq_len, self.vocab_size = sizing.max_seq_len, sizing.architecture.vocab_size
        self.fingerprint, self.device = model.fingerprint, str(model.device.where)

        sequences = min(settings.max_batch_size, settings.max_batch_tokens)
        self._graph_sizes = sorted({min(size, sequences) for size in settings.graph_sizes})
        self._graphs: dict[Capacity, Work] = {}
        self._largest = self._capacity(settings.max_batch_tokens, sequences, prefill=True)
        input_bytes, device = self._largest.buffer_bytes, model.device
        self.pool_bytes = torch.zeros(sizing.pool_bytes, dtype=torch.uint8, device=device.where)
        self._pool = as_pool(self.pool_bytes, sizing)
        self._inputs = torch.zeros(input_bytes, dtype=torch.uint8, device=device.where)
        self._sampled = torch.full((sequences,), NONE, dtype=torch.int32, device=device.where)
        self._free_slots: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        for _ in range(STEPS_IN_FLIGHT):
            tokens = device.pinned(self._sampled.nbytes).view(torch.int32)
            self._free_slots.put(_Slot(device.pinned(input_bytes), tokens))
        remembered = functools.lru_cache(_REMEMBERED_SHAPES)
        self._writer, self._batch = remembered(BatchWriter), remembered(DeviceBatch.over)
        device.settle()  # The tensors above were filled on another stream than the steps'.

    def capture_graphs(self, progress: Callable[[str], None]) -> None:
        """The largest comes first, so that the others fit in the memory that it took."""
        capture = self.model.stream.graph_pool()
        for count, size in enumerate(reversed(self._graph_sizes), 1):
            progress(f"capturing CUDA graphs: {count} of {len(self._graph_sizes)}")
            capacity = self._capacity(size, size, prefill=False)
            # Capturing may run the step, so the inputs must be padding of this very shape.
            slot = self._free_slots.get()
            self._upload(slot, capacity, [])
            self._graphs[capacity] = capture(functools.partial(self._compute, capacity))
            self.model.stream.record()()
            self._free_slots.put(slot)

    def run_largest_step(self) -> None:
        """All padding, which takes as much memory as any step can, and compiles every kernel."""
        self._launch(self._largest, [], None)()

    def run(self, chunks: Sequence[Chunk]) -> list[int | None]:
        return self.launch(chunks)()

    def launch(self, chunks: Sequence[Chunk], on_layers: OnLayers | None = None) -> Result:
        """Waits only if STEPS_IN_FLIGHT results are unread. Raises MemoryError or DeviceError."""
        rows = sum(len(chunk.tokens) for chunk in chunks)
        graph = bisect_left(self._graph_sizes, rows)
        if rows == len(chunks) and graph < len(self._graph_sizes):
            size = self._graph_sizes[graph]
            return self._launch(self._capacity(size, size, prefill=False), chunks, None)
        capacity = self._capacity(rows, len(chunks), prefill=rows > len(chunks))
        # A prompt that is to be handed off never samples.
        hands_off = any(chunk.sampling is None for chunk in chunks)
        return self._launch(capacity, chunks, on_layers if hands_off else None)

    def _launch(
        self, capacity: Capacity, chunks: Sequence[Chunk], on_layers: OnLayers | None
    ) -> Result:
        stream, slot = self.model.stream, self._free_slots.get()
        try:
            with device_failures():
                self._upload(slot, capacity, chunks)
                with stream.current():
                    if replay := self._graphs.get(capacity):
                        replay()
                    else:
                        self._compute(capacity, on_layers)
                    slot.tokens.copy_(self._sampled, non_blocking=True)
                return functools.partial(self._result, slot, stream.record(), len(chunks))
        except Exception:
            # What was launched still reads the slot, and writes blocks that are about to be freed.
            self._free_slots.put(slot)
            with device_failures():
                stream.record()()
            raise

    def _upload(self, slot: _Slot, capacity: Capacity, chunks: Sequence[Chunk]) -> None:
        used = self._writer(capacity, slot.inputs).write(chunks)
        with self.model.stream.current():
            self._inputs[:used].copy_(slot.inputs[:used], non_blocking=True)

    def _compute(self, capacity: Capacity, on_layers: OnLayers | None = None) -> None:
        model, layers = self.model, self.layout.layers
        group = -(-layers // LAYER_GROUPS)

        def after_kv(count: int) -> None:
            if on_layers is not None and count % group == 0 and count < layers:
                on_layers(count, model.stream.record())

        batch = self._batch(capacity, self._inputs, self._sampled)
        model.kernels.sample(model.decoder.forward(self._pool, cast(Batch, batch), after_kv), batch)

    def _result(self, slot: _Slot, wait: Wait, count: int) -> list[int | None]:
        try:
            with device_failures():
                wait()
            return [None if token == NONE else token for token in slot.tokens[:count].tolist()]
        finally:
            self._free_slots.put(slot)

    def _capacity(self, rows: int, sequences: int, *, prefill: bool) -> Capacity:
        table = blocks_for(self.max_seq_len, self.layout.block_tokens)
        return self.model.kernels.capacity(
            rows=rows,
            sequences=sequences,
            list_entries=sequences * (table + MAX_STOP_TOKENS),
            heads=self.sizing.architecture.heads,
            kv_heads=self.layout.kv_heads,
            prefill=prefill,
        )
