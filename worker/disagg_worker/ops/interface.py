"""The operations that a model is written in, whichever back end runs them.

A model's forward pass is an ordinary function from a `InputBatch` to logits, which runs through
`Kernels.compile`. A back end may call that function once, record the operations and replay them
for every batch. So the function hands activations from one kernel to the next and does nothing
else with them: no torch operations, no slicing, and no branch on what the batch holds.

Activations are [row, feature]. Their dtype is the back end's business, but the compiled function
gives float32 logits. This module imports no torch, so that a model can be sized without it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

from disagg_worker.core.kv_layout import FULL_ATTENTION, AttentionWindow
from disagg_worker.ops.batch import InputBatch

if TYPE_CHECKING:
    from torch import Tensor, device

    from disagg_worker.ops.compressed import CompressedKernels
    from disagg_worker.ops.quantized import QuantizedWeight

# The largest float8_e4m3fn value. An FP8 cache saturates there.
FP8_MAX = 448.0

# [out, in]: bfloat16, float32 or quantized.
Weight: TypeAlias = "Tensor | QuantizedWeight"
Forward: TypeAlias = "Callable[[InputBatch], Tensor]"


class TokenSet(IntEnum):
    """Which of a batch's rows an activation has. A result has the same as its inputs."""

    ALL = 0
    # See `InputBatch`. Whatever reads positions or a cache takes these, or ALL where they are the same.
    OWN = 1
    OUTPUTS = 2


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """A [rows, columns] weight, or `count` of them. Only the back end that packed `data` knows
    what it is."""

    rows: int
    columns: int
    data: object
    gated: bool = False
    count: int = 1


class ExpertWeights(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """A rank's experts, which are those from `first` on. Each matrix has one for each."""

    first: int
    gate_up: PackedWeight
    down: PackedWeight


@dataclass(frozen=True, slots=True, kw_only=True)
class MoEGate:
    """Picks `top_k` experts by `score(x @ weight.T) + bias`, all in float32. Lower ids win ties.

    With groups, a group scores the sum of its two best, and only experts of the best
    `kept_groups` can be picked. An expert's weight is its score without the bias, divided by the
    sum of those picked if `normalize`, times `scale`."""

    weight: PackedWeight
    top_k: int
    score: Literal["softmax", "sigmoid", "sqrt_softplus"]
    bias: Tensor | None = None
    groups: int = 1
    kept_groups: int = 1
    normalize: bool = True
    scale: float = 1.0
    # int32 [vocabulary, chosen]. Where it is given, a row's token picks its experts.
    by_token: Tensor | None = None


class Routes(Protocol):
    """Each row's experts and their weights, in the back end's own form."""


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalization, with a float32 weight."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class RopeTables:
    """Float32 [position, width / 2] tables. Feature i turns with feature i + width / 2."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True, slots=True)
class KvScales:
    """A cache holds keys and values divided by these, which fits them to FP8's range. A latent is
    a key."""

    key: float = 1.0
    value: float = 1.0


@dataclass(frozen=True, slots=True)
class KVCache:
    """One slot of the pool. `data` is [block, part, head, row in block, width], and each block of
    it is contiguous. Every back end takes bfloat16 and float32; one that lacks float8_e4m3fn or
    `scales` raises a ConfigError that names it.

    Rows that `attention_window` hides from a token, and those past it, may hold any bits, and the table
    may have NO_BLOCK for them."""

    data: Tensor
    group: int = 0
    attention_window: AttentionWindow = FULL_ATTENTION
    scales: KvScales | None = None


@dataclass(frozen=True, slots=True)
class HiddenStates:
    """Activations that outlast their pass, for a draft head. It may be shared by programs."""

    width: int
    data: object


def require(condition: bool, problem: str) -> None:
    """How a back end refuses arguments that break the rules here."""
    if not condition:
        raise ValueError(problem)


class Kernels(Protocol):
    """Tensors in `Norm`, `RopeTables`, `MoEGate` and biases are on `device`; weights to pack may be on
    the host."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> device: ...

    @property
    def compressed(self) -> CompressedKernels: ...

    # ---- Loading. Each copies what it is given, and keeps a quantized weight packed. ----

    def pack(self, weight: Weight) -> PackedWeight:
        """For `linear`, for a router (float32) and, unless it is quantized, for `embed`."""

    def pack_gated(self, gate: Weight, up: Weight) -> PackedWeight:
        """Two weights of one format, for `gated_linear`."""

    def pack_heads(self, weight: Weight, heads: int) -> PackedWeight:
        """`heads` weights stacked by rows, for `head_linear`."""

    def pack_experts(self, experts: range, read: Callable[[int], ExpertWeights]) -> PackedExperts:
        """Reads one at a time, so that no second copy of them all exists. They are alike."""

    def features(self, width: int, max_rows: int) -> HiddenStates: ...

    def compile(self, forward: Forward, *, max_rows: int, max_outputs: int) -> Forward:
        """Makes `forward` runnable. Each result is valid, and writable, until the next call."""

    # ---- Rows ----

    def embed(self, table: PackedWeight, batch: InputBatch, *, first: int = 0) -> Tensor:
        """The table holds the tokens from `first` on. Any other token's row is zeros."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """A copy of their features side by side, even of a single part."""

    def columns(self, x: Tensor, start: int, end: int) -> Tensor: ...

    def select_outputs(self, x: Tensor, batch: InputBatch) -> Tensor:
        """From ALL rows to the OUTPUTS, which may be none."""

    def own_rows(self, x: Tensor, batch: InputBatch) -> Tensor:
        """From ALL rows to the OWN."""

    def all_rows(self, x: Tensor, batch: InputBatch) -> Tensor:
        """From the OWN rows to ALL, with zeros in the others."""

    def keep(self, x: Tensor, features: HiddenStates) -> None:
        """Copies ALL rows to the first rows of `features`."""

    def recall(self, features: HiddenStates, batch: InputBatch) -> Tensor:
        """For ALL rows, the kept rows that `batch.hidden_indices` names."""

    def call(
        self,
        function: Callable[..., None],
        inputs: Sequence[Tensor],
        batch: InputBatch,
        *,
        width: int,
        rows: TokenSet | None = None,
    ) -> Tensor:
        """Calls `function(*inputs, out)` in every pass, with real contiguous tensors. `out` has
        `width` features, which may be 0, and the first input's rows and dtype unless `rows` is
        given. This is how ranks talk, so it is called with no rows too. What `function` raises,
        the pass raises."""

    # ---- Multiplying ----

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        bias: Tensor | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        """`x @ weight.T + bias + add`: a float32 bias, and an activation such as the residual.

        The result may take the place of `add`, so nothing may use that afterwards."""

    def gated_linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        bias: Tensor | None = None,
        limit: float | None = None,
    ) -> Tensor:
        """`silu(g) * u`, where `g = x @ gate.T + bias[0]` and `u = x @ up.T + bias[1]`.

        With a `limit`, g is first capped at it, and u is clamped to plus or minus it."""

    def head_linear(self, x: Tensor, weights: PackedWeight) -> Tensor:
        """Multiplies each head's features by that head's weight."""

    def route(self, x: Tensor, router: MoEGate, batch: InputBatch) -> Routes:
        """`x` has ALL rows if the router picks by token."""

    def experts(
        self,
        x: Tensor,
        routes: Routes,
        experts: PackedExperts,
        *,
        weigh_input: bool = False,
        limit: float | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        """`add`, which it uses up as `linear` does, plus `weight * down(gated(x))` for each of a
        row's experts that is here. With `weigh_input` that is `down(gated(weight * x))`."""

    # ---- Attention ----

    def rope_and_cache(
        self,
        qkv: Tensor,
        rope: RopeTables | None,
        cache: KVCache,
        batch: InputBatch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        query_scales: Tensor | None = None,
    ) -> Tensor:
        """Splits rows of [queries | keys | values], normalizes and rotates each query and key head,
        writes the keys and values to `cache` and returns the queries, each multiplied by its
        position's entry of the float32 `query_scales`."""

    def attention(
        self, queries: Tensor, cache: KVCache, batch: InputBatch, *, scale: float
    ) -> Tensor:
        """Causal attention with grouped heads, over what the cache's retention shows."""

    def mla_rope_and_cache(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        kv: Tensor,
        norm: Norm,
        rope: RopeTables,
        cache: KVCache,
        batch: InputBatch,
    ) -> Tensor:
        """`kv` is rows of [latent | rope key]. Writes [normalized latent | rotated key] to a cache
        of one part and one head, and returns [latent query | rotated query] for each head."""

    def mla_attention(
        self, queries: Tensor, cache: KVCache, batch: InputBatch, *, scale: float, latent: int
    ) -> Tensor:
        """Causal attention of every head over one cached row for each token. The whole row is the
        key, and its first `latent` features are the value."""
