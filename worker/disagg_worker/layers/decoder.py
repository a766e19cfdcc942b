"""A pre-norm decoder layer: RMSNorm and attention, then RMSNorm and an MLP, with residuals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.layers.attention import Attention
from disagg_worker.layers.builder import Builder
from disagg_worker.layers.context import Block, Sublayer
from disagg_worker.layers.delta_net import GatedDeltaNet
from disagg_worker.layers.mla import MLA
from disagg_worker.layers.mlp import Mlp
from disagg_worker.layers.moe import MoE


class BuiltLayer(NamedTuple):
    """A layer's two halves, which may overwrite their input. Once `attend` has returned, every rank
    of the stage has written the layer's KV."""

    attend: Block
    feed_forward: Block
    # Whether `feed_forward` needs all of the batch's tokens.
    reads_tokens: bool = False


class Layer(Protocol):
    """A layer's description. `index` is its layer number in the KV cache."""

    @property
    def name(self) -> str: ...

    @property
    def token_width(self) -> int:
        """Estimated activation elements per token, on one rank."""

    @property
    def head_width(self) -> int:
        """The part of `token_width` that tensor parallelism divides: attention's heads."""

    def caches(self, index: int, max_positions: int) -> tuple[CacheSpec, ...]: ...

    def build(self, b: Builder, index: int) -> BuiltLayer: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderLayer:
    name: str
    attention: Attention | MLA | GatedDeltaNet
    mlp: Mlp | MoE
    norm_epsilon: float
    attention_name: str = "self_attn"
    mlp_name: str = "mlp"
    # For its norms: see `Builder.norm`.
    zero_centered: bool = False

    @property
    def token_width(self) -> int:
        return 3 * self.attention.hidden_size + self.attention.token_width + self.mlp.token_width

    @property
    def head_width(self) -> int:
        return self.attention.token_width

    def caches(self, index: int, max_positions: int) -> tuple[CacheSpec, ...]:
        return self.attention.caches(index, max_positions)

    def build(self, b: Builder, index: int) -> BuiltLayer:
        attention = self.attention.build(b, f"{self.name}.{self.attention_name}", index)
        mlp = self.mlp.build(b, f"{self.name}.{self.mlp_name}")
        return BuiltLayer(
            self._residual(b, "input_layernorm", attention),
            self._residual(b, "post_attention_layernorm", mlp),
        )

    def _residual(self, b: Builder, norm_name: str, sublayer: Sublayer) -> Block:
        name, size = f"{self.name}.{norm_name}", self.attention.hidden_size
        norm = b.norm(name, size, self.norm_epsilon, zero_centered=self.zero_centered)
        return lambda ctx, residual: residual.through(ctx, norm, sublayer)
