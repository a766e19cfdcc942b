"""Runs passes on a device without waiting for it.

A pass is one upload, a program and the sampler, and one download, all on one stream. The next pass
reads this one's tokens where the sampler left them, so it can be launched at once.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg_api.sizes import ceil_div
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.scheduler_config import MAX_STOP_TOKENS
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.executor.cuda_graphs import Shapes
from disagg_worker.executor.device import Device, Stream, Wait, Work
from disagg_worker.executor.failures import device_failures
from disagg_worker.executor.interface import ALL_ROWS, ForwardMode, OnLayers
from disagg_worker.executor.kv_pool import view_caches
from disagg_worker.loader.load_model import RankModel
from disagg_worker.loader.sizing import Sizing
from disagg_worker.ops.batch import InputBatch
from disagg_worker.ops.triton import TritonKernels
from disagg_worker.ops.triton.batch import (
    NONE,
    BatchCapacity,
    BatchWriter,
    DeviceBatch,
    last_outputs,
)

PASSES_IN_FLIGHT = 2
# A prompt's KV can leave in this many parts, all but the last while its step still runs.
LAYER_GROUPS = 4
_REMEMBERED_SHAPES = 512


@dataclass(frozen=True, slots=True)
class GPUModel:
    """What outlasts the runners that are made only to try it and to measure the peak."""

    device: Device
    stream: Stream
    kernels: TritonKernels
    programs: RankModel


class GPUOutput:
    def __init__(
        self, wait: Wait, downloaded: Tensor, logits: Callable[[slice], NDArray[np.float32]]
    ) -> None:
        self._logits = logits
        self._wait, self._downloaded = wait, downloaded
        self._tokens: list[int | None] | None = None
        self._reading = threading.Lock()

    def tokens(self) -> list[int | None]:
        """Once this has returned, on any thread, the pass is done with its pinned memory."""
        with self._reading:
            if self._tokens is None:
                with device_failures():
                    self._wait()
                self._tokens = [None if t == NONE else t for t in self._downloaded.tolist()]
            return self._tokens

    def logits(self, rows: slice = ALL_ROWS) -> NDArray[np.float32]:
        return self._logits(rows)


@dataclass(slots=True, eq=False)
class _Slot:
    """Pinned memory, which is one pass's from its launch until its tokens have been read."""

    inputs: Tensor
    tokens: Tensor
    user: GPUOutput | None = None


class GPUModelRunner:
    """One thread at a time may launch. Others may use the blocks that no pass in flight does."""

    kernels_name = TritonKernels.name
    asynchronous = True

    def __init__(self, settings: RuntimeSettings, sizing: Sizing, model: GPUModel) -> None:
        self.sizing, self.model, self._shard = sizing, model, settings.shard
        self.layout, self.block_counts = sizing.layout, sizing.block_counts
        self.max_seq_len, self.vocab_size = sizing.max_seq_len, sizing.architecture.vocab_size
        self.max_outputs = sizing.max_outputs
        self.identity, self.device = model.programs.identity, str(model.device.where)

        self._shapes = _shapes(settings, sizing, model.kernels)
        largest, device = self._shapes.largest, model.device
        zeros = functools.partial(torch.zeros, device=device.where)
        own_layout = self.layout.ranks[self._shard.rank]
        self.pool_bytes = zeros(own_layout.pool_bytes(self.block_counts), dtype=torch.uint8)
        caches = view_caches(self.pool_bytes, own_layout, self.block_counts)
        self._programs = model.programs.bind(caches)
        self._inputs = zeros(largest.buffer_bytes, dtype=torch.uint8)
        self._sampled = zeros(largest.outputs, dtype=torch.int32).fill_(NONE)
        # A graph may leave nothing in its own memory, and the sampler overwrites what it bans.
        logits_width = 0 if self._shard.stage else self.vocab_size
        self._logits = zeros(largest.outputs, logits_width, dtype=model.kernels.dtype)
        self._slots = deque(
            _Slot(
                device.pinned(len(self._inputs)),
                device.pinned(self._sampled.nbytes).view(torch.int32),
            )
            for _ in range(PASSES_IN_FLIGHT)
        )
        self._graphs: dict[tuple[ForwardMode, BatchCapacity | None], Work] = {}
        self._carriable: Sequence[int] = ()
        self._launches = 0
        remembered = functools.lru_cache(_REMEMBERED_SHAPES)
        self._writer, self._batch = remembered(BatchWriter), remembered(DeviceBatch.over)
        device.settle()  # The tensors above were filled on another stream than the passes'.

    def capture_graphs(self, progress: Callable[[str], None]) -> None:
        """Every rank captures the same graphs in the same order, since capturing may run them."""
        capture = self.model.stream.graph_pool()
        wanted = [(each, shape) for each in self._programs for shape in self._shapes.graphs(each)]
        for count, (mode, capacity) in enumerate(wanted, 1):
            progress(f"capturing CUDA graphs: {count} of {len(wanted)}")
            self._upload(self._next_slot(), capacity, [])
            work = functools.partial(self._compute, mode, capacity)
            self._graphs[mode, capacity] = capture(work)
            self.model.stream.record()()

    def run_padding(self, *, largest: bool) -> None:
        """The largest passes take as much memory as any can. With the smallest, they compile
        both tilings of each kernel."""
        capacity = self._shapes.largest if largest else self._shapes.exactly([])
        for mode in self._programs:
            self._launch(mode, capacity, [], None).tokens()

    def close(self) -> None:
        """Its graphs end now, and its memory with its last holder: no cycle is left to collect."""
        self._graphs.clear()
        self._slots.clear()

    def launch(
        self, mode: ForwardMode, seqs: Sequence[ScheduledSeq], on_layers: OnLayers | None = None
    ) -> GPUOutput:
        """Waits only for the pass before the last. Raises MemoryError or DeviceError."""
        if mode not in self._programs:  # A drafter lies in the first stage alone.
            no_logits = np.empty((0, 0), np.float32)
            return GPUOutput(lambda: None, torch.empty(0), lambda rows: no_logits)
        capacity = self._shapes.graph_for(mode, seqs) or self._shapes.exactly(seqs)
        # A prompt that is to be handed off never samples.
        hands_off = any(seq.sampling is None for seq in seqs)
        return self._launch(mode, capacity, seqs, on_layers if hands_off else None)

    def _launch(
        self,
        mode: ForwardMode,
        capacity: BatchCapacity,
        seqs: Sequence[ScheduledSeq],
        on_layers: OnLayers | None,
    ) -> GPUOutput:
        stream, slot = self.model.stream, self._next_slot()
        self._launches += 1
        try:
            with device_failures():
                self._upload(slot, capacity, seqs)
                with stream.current():
                    if replay := self._graphs.get((mode, capacity)):
                        replay()
                    else:
                        self._compute(mode, capacity, on_layers)
                    slot.tokens.copy_(self._sampled, non_blocking=True)
                done = stream.record()
        except Exception:
            # What was launched still reads the slot, and writes blocks that are about to be freed.
            with device_failures():
                stream.record()()
            raise
        self._carriable, outputs = last_outputs(seqs), sum(seq.outputs for seq in seqs)
        logits = functools.partial(self._download_logits, self._launches, outputs)
        slot.user = GPUOutput(done, slot.tokens[:outputs], logits)
        return slot.user

    def _next_slot(self) -> _Slot:
        self._slots.rotate()
        slot = self._slots[0]
        if slot.user is not None:
            slot.user.tokens()
        return slot

    def _upload(self, slot: _Slot, capacity: BatchCapacity, seqs: Sequence[ScheduledSeq]) -> None:
        carriable, self._carriable = self._carriable, ()
        used = self._writer(capacity, slot.inputs, self._shard.dp_rank).write(seqs, carriable)
        with self.model.stream.current():
            self._inputs[:used].copy_(slot.inputs[:used], non_blocking=True)

    def _compute(
        self, mode: ForwardMode, capacity: BatchCapacity, on_layers: OnLayers | None = None
    ) -> None:
        model, layers = self.model, self.layout.layers
        group = ceil_div(layers, LAYER_GROUPS)

        def after_kv(count: int) -> None:
            if on_layers is not None and count % group == 0 and count < layers:
                on_layers(count, model.stream.record())

        batch = self._batch(capacity, self._inputs, self._sampled)
        logits = self._programs[mode](cast(InputBatch, batch), after_kv)
        if self._shard.stage == 0:
            self._logits[: len(logits)].copy_(logits)
            model.kernels.sample(logits, batch)
        if mode is ForwardMode.TARGET:
            self._pass_on(self._sampled[None, : capacity.outputs])

    def _pass_on(self, tokens: Tensor) -> None:
        """Later stages have no logits, yet a layer there may pick experts by a carried token."""
        stage, collectives = self._shard.stage, self.model.programs.collectives
        if stage > 0:
            collectives.receive(tokens, stage - 1)
        if stage + 1 < self._shard.topology.pipeline:
            collectives.send(tokens, stage + 1)

    def _download_logits(self, launch: int, outputs: int, rows: slice) -> NDArray[np.float32]:
        assert launch == self._launches, "a later pass has overwritten these logits"
        stream, logits = self.model.stream, self._logits[:outputs][rows]
        with device_failures():
            arrived = self.model.device.pinned(logits.nbytes).view(logits.dtype).view(logits.shape)
            with stream.current():
                arrived.copy_(logits, non_blocking=True)
            stream.record()()
        return arrived.float().numpy()


def _shapes(settings: RuntimeSettings, sizing: Sizing, kernels: TritonKernels) -> Shapes:
    rows, layout, speculation = settings.max_batch_tokens, sizing.layout, settings.speculation
    sequences, drafts = min(settings.max_batch_size, rows), speculation.most_drafts
    table = ceil_div(sizing.max_seq_len + drafts, layout.block_tokens)
    # Until the model has run, its heads are not known. They bear on speed alone.
    heads = max(((each.queries, each.cached) for each in kernels.used.attention), default=(32, 8))
    decode_shares, prefill_shares = kernels.shares(*heads)
    largest = BatchCapacity(
        rows=rows,
        own_rows=rows,
        outputs=min(sizing.max_outputs, rows),
        sequences=sequences,
        groups=len(layout.groups),
        list_entries=sequences * (len(layout.groups) * table + MAX_STOP_TOKENS),
        # A token and its drafts. A draft model also runs the token after those.
        decode_rows=1 + drafts + (speculation.has_caches and not speculation.looks_ahead),
        decode_shares=decode_shares,
        prefill_shares=prefill_shares,
    )
    graph_sizes = sorted({min(size, sequences) for size in settings.graph_sizes})
    return Shapes(largest, drafts, graph_sizes, settings.shard.dp_rank)
