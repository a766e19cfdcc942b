"""One rank's share of a model, and its forward pass through the pipeline's stages.

The stages form a ring. The first embeds, each runs its layers and sends the rows on, and the last
sends them back to the first, which has the head.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from disagg_worker.layers.builder import Builder
from disagg_worker.layers.context import Run, Transform
from disagg_worker.layers.decoder import BuiltLayer
from disagg_worker.layers.embedding import Embedding, Head, build_embedding, build_head
from disagg_worker.models.architecture import Architecture
from disagg_worker.ops.interface import Features, Norm, Rows

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Keep:
    """What a pass leaves for a draft head: the streams that leave `layers`, side by side, or else
    the final normed state. Every stage needs `layers`, and only the first has `features`."""

    features: Features | None
    layers: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Ends:
    embed: Embedding
    head: Head
    merge: Transform | None
    norm: Norm


@dataclass(frozen=True, slots=True)
class Model:
    architecture: Architecture
    layers: Mapping[int, BuiltLayer]
    # Only the first stage has them.
    ends: Ends | None

    def forward(
        self,
        run: Run,
        after_kv: Callable[[int], None] = lambda layers: None,
        keep: Keep | None = None,
    ) -> Tensor:
        """Writes this rank's KV, and gives the output rows' logits, which past the first stage
        have no columns. `after_kv` is told how many of the model's layers every rank has written
        once the kernels have done what was asked of them so far."""
        stage, stages = run.shard.stage, run.shard.topology.pipeline
        tapped = keep.layers if keep else ()
        all_finish = keep is not None and not tapped
        taps: list[Tensor] = []
        if self.ends:
            x = self._embed(run, self.ends)
        else:
            earlier = sum(index < min(self.layers) for index in tapped)
            x, taps = self._receive(run, stage - 1, Rows.ALL, earlier)
        for index, layer in self.layers.items():
            x = layer.attend(run, x)
            after_kv(index + 1)
            # Other rows have written their last KV, and are dropped as soon as nothing needs them.
            narrows = index == self.architecture.layers - 1 and not all_finish
            early = narrows and not layer.reads_tokens and index not in tapped
            x = layer.feed(run, run.kernels.select_outputs(x, run.batch) if early else x)
            if index in tapped:
                # A copy, as the next layer uses up the stream.
                taps.append(run.kernels.concat([x]))
            if narrows and not early:
                x = run.kernels.select_outputs(x, run.batch)
        if self.ends is None:
            return _send(run, (stage + 1) % stages, [x, *taps])
        if stages > 1:
            _send(run, 1, [x, *taps])
            rows = Rows.ALL if all_finish else Rows.OUTPUTS
            x, taps = self._receive(run, stages - 1, rows, len(tapped))
            after_kv(self.architecture.layers)
        return _finish(run, self.ends, x, taps, keep)

    def _embed(self, run: Run, ends: Ends) -> Tensor:
        x, streams = ends.embed(run), self.architecture.streams
        return x if streams == 1 else run.kernels.concat([x] * streams)

    def _receive(self, run: Run, stage: int, rows: Rows, taps: int) -> tuple[Tensor, list[Tensor]]:
        width = self.architecture.streams * self.architecture.hidden_size
        collectives = run.collectives

        def receive(out: Tensor) -> None:
            collectives.receive(out, stage)

        x, *tapped = (
            run.kernels.call(receive, [], run.batch, width=width, rows=kind)
            for kind in [rows, *[Rows.ALL] * taps]
        )
        return x, tapped


def _send(run: Run, stage: int, streams: list[Tensor]) -> Tensor:
    """Gives output rows without columns."""
    collectives = run.collectives

    def send(*streams_and_out: Tensor) -> None:
        for stream in streams_and_out[:-1]:
            collectives.send(stream, stage)

    return run.kernels.call(send, streams, run.batch, width=0, rows=Rows.OUTPUTS)


def _finish(run: Run, ends: Ends, x: Tensor, taps: list[Tensor], keep: Keep | None) -> Tensor:
    k = run.kernels
    x = k.rms_norm(ends.merge(run, x) if ends.merge else x, ends.norm)
    if keep is not None:
        assert keep.features is not None
        k.keep(k.concat(taps) if taps else x, keep.features)
        if not taps:
            x = k.select_outputs(x, run.batch)
    return ends.head(run, x)


def build_model(architecture: Architecture, b: Builder) -> Model:
    b.ignore(*architecture.unused)
    # The largest tensors come first, while there is most room for their passing copies.
    ends = build_ends(architecture, b) if b.shard.stage == 0 else None
    own = b.shard.layers(architecture.layers)
    return Model(architecture, {i: architecture.stack[i].build(b, i) for i in own}, ends)


def build_ends(model: Architecture, b: Builder) -> Ends:
    embedding = build_embedding(b, model.embedding, model.vocab_size, model.hidden_size)
    if model.tied_head:
        b.tie(model.head, model.embedding)
        head = embedding.as_head()
    else:
        head = build_head(b, model.head, model.vocab_size, model.hidden_size)
    merge = model.merge.build(b) if model.merge else None
    norm = b.norm(model.final_norm, model.hidden_size, model.norm_epsilon)
    return Ends(embedding, head, merge, norm)
