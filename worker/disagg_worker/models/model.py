"""One rank's shard of a model, and its forward pass under pipeline parallelism.

The stages form a ring. The first embeds, each runs its layers and sends the hidden states on, and
the last sends them back to the first, which has the LM head.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from disagg_worker.distributed.interface import Collectives
from disagg_worker.layers.builder import Builder
from disagg_worker.layers.context import ForwardContext, Residual, Transform
from disagg_worker.layers.decoder import BuiltLayer
from disagg_worker.layers.embedding import Embedding, LMHead, build_embedding, build_head
from disagg_worker.models.architecture import Architecture
from disagg_worker.ops.interface import Norm, TokenSet

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class KeptStates:
    """Hidden states kept for a draft head: the outputs of `layers`, concatenated, or else the final
    normed state. Only the first stage has the `buffer`."""

    buffer: Tensor | None
    layers: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class EmbeddingAndHead:
    embed: Embedding
    head: LMHead
    merge: Transform | None
    norm: Norm


@dataclass(frozen=True, slots=True)
class Model:
    architecture: Architecture
    layers: Mapping[int, BuiltLayer]
    # Only the first stage has them.
    ends: EmbeddingAndHead | None

    def forward(
        self,
        ctx: ForwardContext,
        after_kv: Callable[[int], None] = lambda layers: None,
        keep: KeptStates | None = None,
    ) -> Tensor:
        """Writes this rank's KV, and returns logits, which are empty past the first stage.
        `after_kv` gets the number of layers whose KV is written once the launched kernels are
        done."""
        stage, stages = ctx.shard.stage, ctx.shard.topology.pipeline
        aux_layers = keep.layers if keep else ()
        all_finish = keep is not None and not aux_layers
        aux_states: list[Tensor] = []
        if self.ends:
            x = self._embed(ctx, self.ends)
        else:
            earlier = sum(index < min(self.layers) for index in aux_layers)
            x, aux_states = self._receive(ctx, stage - 1, TokenSet.ALL, earlier)
            self._receive_picks(ctx, stage - 1)
        residual = Residual(x)
        for index, layer in self.layers.items():
            residual = layer.attend(ctx, residual)
            after_kv(index + 1)
            # After the last attention, only tokens that need logits go on.
            narrows = index == self.architecture.layers - 1 and not all_finish
            early = narrows and not layer.reads_tokens and index not in aux_layers
            if early:
                narrowed = replace(ctx, rows=TokenSet.OUTPUTS)
                residual = layer.feed_forward(narrowed, _outputs(ctx, residual))
            else:
                residual = layer.feed_forward(ctx, residual)
            if index in aux_layers:
                # A copy, since the next layer overwrites its input.
                aux_states.append(ctx.ops.concat([residual.total(ctx)]))
            if narrows and not early:
                residual = _outputs(ctx, residual)
        x = residual.total(ctx)
        picks = ctx.picks if max(self.layers) + 1 in dict(self.architecture.reused_picks) else []
        if self.ends is None:
            return _send(ctx, (stage + 1) % stages, [x, *aux_states, *picks])
        if stages > 1:
            _send(ctx, 1, [x, *aux_states, *picks])
            rows = TokenSet.ALL if all_finish else TokenSet.OUTPUTS
            x, aux_states = self._receive(ctx, stages - 1, rows, len(aux_layers))
            after_kv(self.architecture.layers)
        return _finish(ctx, self.ends, x, aux_states, keep)

    def _embed(self, ctx: ForwardContext, ends: EmbeddingAndHead) -> Tensor:
        x, streams = ends.embed(ctx), self.architecture.streams
        return x if streams == 1 else ctx.ops.concat([x] * streams)

    def _receive(
        self, ctx: ForwardContext, stage: int, rows: TokenSet, aux_count: int
    ) -> tuple[Tensor, list[Tensor]]:
        width = self.architecture.streams * self.architecture.hidden_size
        receive = partial(_receive_into, ctx.collectives, stage)
        x, *aux_states = (
            ctx.ops.call(receive, [], ctx.batch, width=width, rows=kind)
            for kind in [rows, *[TokenSet.ALL] * aux_count]
        )
        return x, aux_states

    def _receive_picks(self, ctx: ForwardContext, stage: int) -> None:
        if top_k := dict(self.architecture.reused_picks).get(min(self.layers)):
            receive, width = (
                partial(_receive_into, ctx.collectives, stage),
                ctx.ops.picks_width(top_k),
            )
            ctx.picks[:] = [ctx.ops.call(receive, [], ctx.batch, width=width, rows=TokenSet.LOCAL)]


def _receive_into(collectives: Collectives, stage: int, out: Tensor) -> None:
    collectives.receive(out, stage)


def _outputs(ctx: ForwardContext, residual: Residual) -> Residual:
    return Residual(ctx.ops.select_outputs(residual.total(ctx), ctx.batch))


def _send(ctx: ForwardContext, stage: int, streams: list[Tensor]) -> Tensor:
    """Sends hidden states to that pipeline stage, and returns empty logits."""
    collectives = ctx.collectives

    def send(*streams_and_out: Tensor) -> None:
        for stream in streams_and_out[:-1]:
            collectives.send(stream, stage)

    return ctx.ops.call(send, streams, ctx.batch, width=0, rows=TokenSet.OUTPUTS)


def _finish(
    ctx: ForwardContext,
    ends: EmbeddingAndHead,
    x: Tensor,
    aux_states: list[Tensor],
    keep: KeptStates | None,
) -> Tensor:
    ops = ctx.ops
    x = ops.rms_norm(ends.merge(ctx, x) if ends.merge else x, ends.norm)
    if keep is not None:
        assert keep.buffer is not None
        ops.store_hidden(ops.concat(aux_states) if aux_states else x, keep.buffer)
        if not aux_states:
            x = ops.select_outputs(x, ctx.batch)
    return ends.head(ctx, x)


def build_model(architecture: Architecture, b: Builder) -> Model:
    b.ignore(*architecture.unused)
    # The largest tensors come first, while there is most memory for their temporary copies.
    ends = build_ends(architecture, b) if b.shard.stage == 0 else None
    own = b.shard.layers(architecture.layers)
    return Model(architecture, {i: architecture.stack[i].build(b, i) for i in own}, ends)


def build_ends(model: Architecture, b: Builder) -> EmbeddingAndHead:
    embedding = build_embedding(b, model.embedding, model.vocab_size, model.hidden_size)
    if model.tied_head:
        b.tie(model.head, model.embedding)
        head = LMHead(embedding.table, embedding.vocab_size)
    else:
        head = build_head(b, model.head, model.vocab_size, model.hidden_size)
    merge = model.merge.build(b) if model.merge else None
    norm = b.norm(
        model.final_norm, model.hidden_size, model.norm_epsilon, zero_centered=model.zero_centered
    )
    return EmbeddingAndHead(embedding, head, merge, norm)
