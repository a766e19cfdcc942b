"""Speculative decoding with a small draft model of any family, all in the first pipeline stage."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.core.topology import Shard
from disagg_worker.layers.builder import Builder
from disagg_worker.layers.context import ForwardContext
from disagg_worker.models.architecture import Architecture
from disagg_worker.models.drafting import ABSENT_LOGIT, BuiltDrafter, DraftForwards
from disagg_worker.models.eagle3 import is_eagle3
from disagg_worker.models.model import Model, build_ends
from disagg_worker.models.registry import describe

if TYPE_CHECKING:
    from torch import Tensor

# Models with one tokenizer may pad its vocabulary differently, as Qwen2.5's sizes do by 128.
MAX_PADDING_TOKENS = 256


@dataclass(frozen=True, slots=True)
class SmallModel:
    architecture: Architecture
    first_layer: int
    target_vocab_size: int

    @property
    def token_width(self) -> int:
        return self.architecture.token_width

    def caches(self, max_positions: int) -> tuple[CacheSpec, ...]:
        caches = self.architecture.caches(max_positions)
        return tuple(replace(cache, layer=self.first_layer + cache.layer) for cache in caches)

    def build(self, b: Builder, model: Model) -> BuiltDrafter:
        own = self.architecture
        b.ignore(*own.unused)
        if model.ends is None:
            return lambda ops, max_tokens: DraftForwards()
        ends = build_ends(own, b)
        layers = {i: layer.build(b, self.first_layer + i) for i, layer in enumerate(own.stack)}
        small = Model(own, layers, ends)
        one_stage = Shard(replace(b.shard.topology, pipeline=1), b.shard.rank)

        def forward(ctx: ForwardContext) -> Tensor:
            # A token beyond the draft model's vocabulary gets an embedding of zeros.
            logits = small.forward(replace(ctx, shard=one_stage))
            if own.vocab_size == self.target_vocab_size:
                return logits
            return ctx.ops.call(_fit, [logits], ctx.batch, width=self.target_vocab_size)

        return lambda ops, max_tokens: DraftForwards(forwards=[forward])


def _fit(logits: Tensor, out: Tensor) -> None:
    shared = min(logits.shape[1], out.shape[1])
    out[:, :shared] = logits[:, :shared]
    out[:, shared:] = ABSENT_LOGIT


def describe_small_model(config: Config, target: Architecture) -> SmallModel:
    if is_eagle3(config):
        raise config.error("architectures", "this is an EAGLE3 head, so set method to eagle3")
    own = describe(config)
    if abs(own.vocab_size - target.vocab_size) > MAX_PADDING_TOKENS:
        fix = f"the model's is {target.vocab_size}, so use a drafter that has its tokenizer"
        raise config.text.error("vocab_size", fix)
    return SmallModel(own, target.layers, target.vocab_size)
