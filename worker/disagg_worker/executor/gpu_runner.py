"""A rank's model and KV pool on a GPU. It launches whole steps without waiting for them.

    upload -> forward -> logits processors -> sample -> verify -> draft -> download

Each arrow is the order of one stream. A step's results also stay in its requests' slots, where the
next step finds them, so that one can be launched before the host has read anything. Only rank 0
samples; it broadcasts the slots' new tokens to the others.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from disagg_api.errors import RequestError
from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import LongPrompt, fill, token_adapters
from disagg_worker.batch.slots import Slots
from disagg_worker.batch.step import (
    Columns,
    Step,
    StepBuffers,
    StepShape,
    result_words,
    view_results,
)
from disagg_worker.batch.upload import Upload
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.sequence import NONE, ForwardMode, ScheduledSeq, SeqOutput
from disagg_worker.executor.cuda_graphs import CudaGraphs
from disagg_worker.executor.device import Device, Stream, Wait
from disagg_worker.executor.kv_pool import view_caches
from disagg_worker.loader.load_model import RankModel
from disagg_worker.loader.sizing import Sizing
from disagg_worker.ops.long_prompts import warm_up_chunks
from disagg_worker.sampling.device.sampler import DeviceSampler, Stage, read_outputs, wants_logprobs
from disagg_worker.spec_decode.device_acceptance import device_acceptance_for
from disagg_worker.spec_decode.device_drafter import DeviceDrafter
from disagg_worker.spec_decode.drafter import draft_modes
from disagg_worker.utils.device_failures import device_failures

# A prompt's KV can leave in this many parts, all but the last while its step still runs.
LAYER_GROUPS = 4

# Gets a number of layers, and a function that waits until the step has written their KV.
OnLayers: TypeAlias = Callable[[int, Wait], None]


@dataclass(frozen=True, slots=True)
class PendingStep:
    event: Wait
    read: Callable[[], list[SeqOutput]]

    def wait(self) -> None:
        with device_failures():
            self.event()

    def outputs(self) -> list[SeqOutput]:
        """Waits for the step, on any thread. Only rank 0 has outputs."""
        self.wait()
        return self.read()


class GPUModelRunner:
    """One thread at a time may launch. Others may use the blocks that no step in flight does."""

    def __init__(
        self,
        settings: RuntimeSettings,
        sizing: Sizing,
        model: RankModel,
        device: Device,
        stream: Stream,
    ) -> None:
        self.sizing, self.model, self.device, self.stream = sizing, model, device, stream
        shard, layout, spec = settings.shard, sizing.layout, settings.speculation
        own_layout, vocab_size = layout.ranks[shard.rank], sizing.architecture.vocab_size
        size_bytes = own_layout.pool_bytes(sizing.block_counts)
        self.pool_bytes = torch.zeros(size_bytes, dtype=torch.uint8, device=device.where)
        caches = view_caches(self.pool_bytes, own_layout, sizing.block_counts)
        self._forward = partial(model.forward, caches)

        drafts, tokens = spec.most_drafts, settings.max_batch_tokens
        seqs = min(settings.max_batch_size, tokens)
        largest = StepShape(tokens, seqs, sizing.max_outputs, tokens, seqs, 1 + drafts, True)
        self.graphs = CudaGraphs(largest, settings)
        blocks = ceil_div(sizing.max_seq_len + drafts, layout.block_tokens)
        slots = Slots(settings.max_batch_size, len(layout.groups), blocks, drafts, device.where)
        planner_for = model.ops.attention_planners
        self._slots = slots
        self._target_buffers = StepBuffers(largest, slots, planner_for, shard.dp_rank)
        self._draft_buffers = StepBuffers(largest, slots, planner_for, shard.dp_rank)
        # Each token's adapter slot, for a step of any shape.
        self._adapters: Tensor | None = None
        if model.adapters:
            self._adapters = torch.full((tokens,), NONE, dtype=torch.int32, device=device.where)
            self._weights_stream = device.stream()

        self.sampler: DeviceSampler | None = None
        if shard.rank == 0:
            acceptance = device_acceptance_for(spec, slots, vocab_size)
            self.sampler = DeviceSampler(
                model.ops, slots, sizing.max_outputs, vocab_size, acceptance
            )
        self._drafter: DeviceDrafter | None = None
        if model.drafter:
            modes = draft_modes(spec, layout.layers - layout.target_layers)
            sample = partial(_sample_drafts, self.sampler, model)
            self._drafter = DeviceDrafter(
                self._forward, sample, modes, slots, looks_ahead=spec.looks_ahead
            )
        device.settle()  # The tensors above were filled on another stream than the steps'.

    def execute(
        self,
        seqs: Sequence[ScheduledSeq],
        on_layers: OnLayers | None = None,
        resolved: Callable[[], Sequence[ScheduledSeq]] | None = None,
    ) -> PendingStep:
        """Launches a step. Raises MemoryError or DeviceError.

        `resolved` waits for the step before, and returns `seqs` with nothing carried. Only a
        grammar needs that, and its masks are then computed while this step's forward pass runs."""
        # A prompt that is to be handed off never samples.
        hands_off = any(seq.sampling is None for seq in seqs)
        try:
            with device_failures():
                return self._launch(
                    seqs, on_layers if hands_off else None, resolved or (lambda: seqs)
                )
        except Exception:
            self._slots.forget()
            if self.sampler:
                self.sampler.forget()
            with device_failures():
                self.stream.record()()  # What was launched writes blocks that will now be freed.
            raise

    def follow(self, mode: ForwardMode, seqs: Sequence[ScheduledSeq]) -> Wait:
        """Launches a follower's part of a step."""
        return self.execute(seqs).wait

    def write_weights(self, writes: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Copies values to places that no step in flight reads, beside the steps. Any thread may
        call it."""
        with device_failures():
            with self._weights_stream.current():
                for place, values in writes:
                    place.copy_(values, non_blocking=True)
            self._weights_stream.record()()

    def capture_graphs(self, progress: Callable[[str], None]) -> None:
        """All ranks capture in one order, since each capture's warm-up runs the collectives."""
        # NCCL needs all ranks to capture a collective, or none.
        if not all(can for (can,) in self.model.peers.gather([self.model.ops.capturable])):
            return
        capture = self.stream.graph_pool()
        wanted = [(False, shape) for shape in self.graphs.shapes(is_draft=False)]
        if self._drafter:
            wanted += [(True, shape) for shape in self.graphs.shapes(is_draft=True)]
        for count, (is_draft, shape) in enumerate(wanted, 1):
            progress(f"capturing CUDA graphs: {count} of {len(wanted)}")
            step, stages = self._padding(shape, is_draft=is_draft)
            self.graphs.capture(capture, stages, step)
            self.stream.record()()

    def dummy_run(self, *, largest: bool) -> None:
        """Runs every stage. The largest shape takes as much memory as any step can, and with the
        smallest it compiles both tilings of attention."""
        shape = self.graphs.largest if largest else StepShape(1, 1, 1, 1, 1)
        single = StepShape(shape.seqs, shape.seqs, shape.seqs, shape.seqs, shape.seqs)
        for is_draft, each in ((False, shape), (True, single)):
            step, stages = self._padding(each, is_draft=is_draft)
            self._run_and_wait(stages, step)

    def run_row_counts(self, counts: Sequence[int]) -> None:
        """Runs a step of each size, so that none of the GEMMs' tilings compiles while serving."""
        largest = self.graphs.largest
        for tokens in counts:
            seqs, outputs = min(tokens, largest.seqs), min(tokens, largest.outputs)
            shape = StepShape(tokens, seqs, outputs, tokens, seqs, largest.decode_query_len, True)
            step, stages = self._padding(shape, is_draft=False)
            self._run_and_wait(stages, step)

    def run_long_prompts(self, progress: Callable[[str], None]) -> None:
        """Runs every shape of unpaged attention, over the first block, so none is new later."""
        layout, largest, dp_rank = self.sizing.layout, self.graphs.largest, self.model.shard.dp_rank
        for start, tokens in warm_up_chunks(largest.tokens, self.sizing.max_seq_len):
            progress(f"warming up attention: {tokens} tokens after {start}")
            tables = [[0] * ceil_div(start + tokens, layout.block_tokens)] * len(layout.groups)
            seqs = [ScheduledSeq([0] * tokens, start, tables, dp_rank=dp_rank)]
            self._slots.update_tables(seqs, upload := Upload())
            shape = StepShape(tokens, 1, 1, tokens, 1, largest.decode_query_len, prefill=True)
            step = self._target_buffers.write(shape, Columns.of(seqs), seqs, upload)
            # Even a chunk that is not long takes this path when it follows one that is.
            step = replace(step, long_prompts=(LongPrompt(0, tokens, start, 0, is_warm_up=True),))
            self._send(upload)
            self._run_and_wait(self._all_stages(), step)

    def close(self) -> None:
        """Its graphs end now, and its memory with its last holder: no cycle is left to collect."""
        self.graphs.clear()

    # ---- A step ----

    def _launch(
        self,
        seqs: Sequence[ScheduledSeq],
        on_layers: OnLayers | None,
        resolved: Callable[[], Sequence[ScheduledSeq]],
    ) -> PendingStep:
        upload, columns, sampler, graphs = Upload(), Columns.of(seqs), self.sampler, self.graphs
        self._slots.update_tables(
            (s for s in seqs if s.dp_rank == self.model.shard.dp_rank), upload
        )
        if sampler:
            sampler.load(seqs, upload)
        step = self._target_buffers.write(graphs.shape_for(columns), columns, seqs, upload)
        if self._adapters is not None:
            fill(adapters := np.empty(step.shape.tokens, np.int32), token_adapters(seqs), NONE)
            upload.put(self._adapters, adapters)
        drafting = self._draft_step(columns, upload)
        self._send(upload)
        with self.stream.current():
            graphs.run([("forward", partial(self._run_model, on_layers=on_layers))], step)

        failures: Mapping[int, RequestError] = {}
        if sampler and sampler.has_grammar(seqs):
            failures = sampler.write_masks(seqs, resolved(), upload := Upload())
            self._send(upload)

        max_drafts, vocab_size = self._slots.max_drafts, self.sizing.architecture.vocab_size
        words = result_words(
            step.shape, max_drafts, logprobs=bool(sampler) and wants_logprobs(seqs)
        )
        arrived = self.device.pinned(4 * words).view(torch.int32)
        with self.stream.current():
            graphs.run(self._after_forward(seqs), step)
            if self._drafter and drafting:
                graphs.run(self._drafter.later_passes(int(columns.propose.max())), drafting)
            graphs.run([("finish", self._finish)], step)
            if sampler:
                arrived.copy_(self._target_buffers.results[:words], non_blocking=True)
        results = view_results(arrived.numpy(), step.shape, max_drafts)
        read = partial(read_outputs, seqs, results, failures, vocab_size)
        return PendingStep(self.stream.record(), read)

    def _draft_step(self, columns: Columns, upload: Upload) -> Step | None:
        if self._drafter is None:
            return None
        single = columns.single_tokens(columns.propose > self._drafter.drafts_in_first_pass)
        if not len(single.slots):
            return None
        return self._draft_buffers.write(self.graphs.shape_for(single), single, (), upload)

    def _send(self, upload: Upload) -> None:
        launch = upload.stage(self.device.pinned, self.device.where)
        with self.stream.current():
            launch()

    # ---- Its stages ----

    def _run_model(self, step: Step, on_layers: OnLayers | None = None) -> None:
        layers = self.sizing.layout.layers

        def after_kv(count: int) -> None:
            if on_layers and count % ceil_div(layers, LAYER_GROUPS) == 0 and count < layers:
                on_layers(count, self.stream.record())

        step.resolve_carried()
        batch = step.batch()
        if self._adapters is not None:
            batch = replace(batch, adapters=self._adapters[: step.shape.tokens])
        logits = self._forward(ForwardMode.TARGET, batch, after_kv)
        if self.sampler:
            self.sampler.raw_logits[: len(logits)].copy_(logits)

    def _after_forward(self, seqs: Sequence[ScheduledSeq] | None) -> Iterator[tuple[object, Stage]]:
        if self.sampler:
            yield from self.sampler.stages(seqs)
        if self.model.shard.stage == 0 and self.model.shard.topology.tensor > 1:
            yield "broadcast", lambda step: self.model.collectives.broadcast(step.slots.newest)
        if self._drafter:
            yield "first draft", self._drafter.first_pass

    def _finish(self, step: Step) -> None:
        """Later stages of the pipeline need the new tokens too, for their next step."""
        shard, newest = self.model.shard, self._slots.newest
        if shard.stage > 0:
            self.model.collectives.receive(newest, shard.stage - 1)
        if shard.stage + 1 < shard.topology.pipeline:
            self.model.collectives.send(newest, shard.stage + 1)
        step.results.newest.copy_(newest[step.inputs.slots])

    # ---- Start-up ----

    def _padding(
        self, shape: StepShape, *, is_draft: bool
    ) -> tuple[Step, list[tuple[object, Stage]]]:
        """Uploads a step with no sequence, and returns it with every stage that it could have."""
        buffers = self._draft_buffers if is_draft else self._target_buffers
        step = buffers.write(shape, Columns.of([]), (), upload := Upload())
        self._send(upload)
        if not is_draft:
            return step, self._all_stages()
        drafter = self._drafter
        return step, list(drafter.later_passes(self._slots.max_drafts)) if drafter else []

    def _run_and_wait(self, stages: list[tuple[object, Stage]], step: Step) -> None:
        with self.stream.current():
            self.graphs.run(stages, step)
        self.stream.record()()

    def _all_stages(self) -> list[tuple[object, Stage]]:
        return [("forward", self._run_model), *self._after_forward(None), ("finish", self._finish)]


def _sample_drafts(
    sampler: DeviceSampler | None, model: RankModel, logits: Tensor, step: Step, depth: int
) -> None:
    if sampler:
        sampler.sample_drafts(logits, step, depth)
    if model.shard.topology.tensor > 1:
        model.collectives.broadcast(step.slots.newest)
