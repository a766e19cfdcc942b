"""The arguments of the operations in `table.py`. It imports no torch, which sizing avoids."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from disagg_worker.core.kv_layout import FULL_ATTENTION, AttentionWindow

if TYPE_CHECKING:
    from torch import Tensor

    from disagg_worker.ops.quantized import QuantizedWeight

# The largest float8_e4m3fn value. An FP8 cache saturates there.
FP8_MAX = 448.0
STREAM_COUNTS = (2, 4)
MAX_ROW_WIDTH = 512

# [out, in]: bfloat16, float32 or quantized.
Weight: TypeAlias = "Tensor | QuantizedWeight"


class TokenSet(IntEnum):
    """Which of a batch's tokens an activation has a row for."""

    ALL = 0
    # Those whose KV is on this rank. It is ALL, except under data-parallel attention.
    LOCAL = 1
    # Those at `logits_indices`.
    OUTPUTS = 2


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """A [rows, columns] weight, or `count` of them, in the layout of the kernel that packed it."""

    rows: int
    columns: int
    data: object
    gated: bool = False
    count: int = 1
    # None for the torch implementation.
    kernel: object = None


class ExpertWeights(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """A rank's experts, which are those from `first` on."""

    first: int
    gate_up: PackedWeight
    down: PackedWeight
    kernel: object = None


class BiasedExperts(NamedTuple):
    """The float32 biases of a rank's experts, as gpt-oss has them. Their SwiGLU, after the limit,
    is `gate * sigmoid(alpha * gate) * (up + 1)`."""

    # [expert, 2 * width], with the gate's and `up`'s interleaved.
    gate_up: Tensor
    # [expert, hidden]. Of the ranks that share an expert, only one adds it.
    down: Tensor | None
    alpha: float


@dataclass(frozen=True, slots=True, kw_only=True)
class MoEGate:
    """Routes to the `top_k` experts by `score(logits) + bias`, in float32. Lower ids win ties.

    With groups, a group scores the sum of its two best, and only experts of the best
    `kept_groups` can be picked. An expert's weight is its score without the bias, divided by the
    sum of those picked if `normalize`, times `scale`."""

    top_k: int
    score: Literal["softmax", "sigmoid", "sqrt_softplus"]
    bias: Tensor | None = None
    groups: int = 1
    kept_groups: int = 1
    normalize: bool = True
    scale: float = 1.0
    # Hash routing: int32 [vocabulary, top_k] experts for each token id.
    by_token: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Norm:
    """RMSNorm, with a float32 weight."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class LayerNorm:
    """With a float32 weight and bias."""

    weight: Tensor
    bias: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class RopeTables:
    """Float32 [position, rotary_dim / 2]. NeoX style, except in DeepSeek-V4's operations."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True, slots=True)
class KvScales:
    """An FP8 cache holds keys and values divided by these. MLA's latent is a key."""

    key: float = 1.0
    value: float = 1.0


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's paged cache: [block, K or V, head, token in block, head_dim], with contiguous
    blocks, in bfloat16, float32 or FP8. MLA has one part and one head.

    Entries outside a token's window, or after it, may hold any bits, and may have NO_BLOCK."""

    data: Tensor
    group: int = 0
    attention_window: AttentionWindow = FULL_ATTENTION
    scales: KvScales | None = None


class SamplingTensors(NamedTuple):
    """One contiguous entry for each row of logits."""

    # Of the token to sample, or NONE for no token. With the seed and choice, it keys the noise.
    positions: Tensor  # int32
    temperatures: Tensor  # float32; 0 is greedy
    top_ks: Tensor  # int32; 0 is no limit
    top_ps: Tensor  # float64
    seeds: Tensor  # int64
    choices: Tensor  # int32


def require(condition: bool, problem: str) -> None:
    """Refuses arguments that break an operation's rules."""
    if not condition:
        raise ValueError(problem)


# ---- DeepSeek-V4 ----


@dataclass(frozen=True, slots=True, kw_only=True)
class HyperConnection:
    """mHC. A token's gates are `(normalized x @ weight.T) * scale + bias`, all in float32.

    The first `streams` gates say how much of each stream is read: `sigmoid + epsilon`. Any more
    are for writing back. The next `streams` weigh the sublayer's result: `2 * sigmoid`. The rest
    are a [from, to] matrix that mixes the streams: a softmax of each row, plus epsilon, and then
    `rounds` Sinkhorn iterations."""

    streams: int
    weight: Tensor  # [gate, streams * width]
    scales: Tensor  # one for each kind of gate
    bias: Tensor  # [gate]
    norm_epsilon: float
    epsilon: float
    rounds: int

    def check(self, width: int) -> None:
        """Raises ValueError unless it is for rows of that width."""
        count = self.streams
        shapes = (self.weight.shape, self.scales.shape, self.bias.shape)
        reads, writes = (
            ((n, width), (k,), (n,)) for n, k in ((count, 1), (count * (2 + count), 3))
        )
        if count not in STREAM_COUNTS or width % count or shapes not in (reads, writes):
            raise ValueError(f"the hyper-connection is not for {count} streams in {width} features")


@dataclass(frozen=True, slots=True, kw_only=True)
class Compressor:
    """Compresses each complete group of `ratio` tokens into one KV row of `rows`.

    Each token's [values | scores] are kept in the float32 cache `tail`. Each feature is the
    values' mean, weighted by a softmax of the scores plus `bias`. If values are twice as wide as a
    row, groups overlap: the group before brings its first halves, and this one its second. The
    row is then normalized, and rotated to the position of its group's first token."""

    ratio: int
    bias: Tensor  # float32 [token in its group, width of the values]
    norm: Norm
    tail: KVCache
    rows: KVCache

    @property
    def overlaps(self) -> bool:
        return self.tail.data.shape[-1] == 4 * self.rows.data.shape[-1]

    def check(self, width: int) -> None:
        """Raises ValueError unless its input has `width` features."""
        groups, attention_window = 2 if self.overlaps else 1, self.tail.attention_window
        block_rows, row_width = self.rows.data.shape[3:]
        tail = (1, 1, block_rows * self.ratio, 2 * groups * row_width)
        if (self.tail.data.shape[1:], tail[3], self.bias.shape) != (
            tail,
            width,
            (self.ratio, width // 2),
        ):
            raise ValueError(f"the compressor is not for {width} features")
        if (
            attention_window.chunked
            or (attention_window.window or groups * self.ratio) < groups * self.ratio
        ):
            raise ValueError("the tail forgets tokens that are still to be pooled")


def check_rows(cache: KVCache, rope: RopeTables) -> None:
    """Raises ValueError unless `cache` can hold sliding-window or compressed rows."""
    _, parts, heads, _, width = cache.data.shape
    if (parts, heads, cache.scales) != (1, 1, None) or not cache.data[:1].is_contiguous():
        raise ValueError("the cache must be a slot of one part and one head, without scales")
    if width % 2 or not 2 * rope.cos.shape[1] <= width <= MAX_ROW_WIDTH:
        raise ValueError(f"a row must be of even width, from its rope's to {MAX_ROW_WIDTH}")


class IndexerInputs(NamedTuple):
    """The lightning indexer picks the `top_k` compressed rows with the highest sum, over heads, of
    `weight * relu(rotated query . key)`. Earlier rows win ties."""

    queries: Tensor
    weights: Tensor
    keys: Compressor
    top_k: int
