"""The operations that DeepSeek-V4 adds to `Kernels`, under the same rules.

Its residual is several streams side by side. Its attention reads one row for each recent token,
and one pooled row for each group of tokens before that; a row is both key and value. Here a
`RopeTables` turns only the last features of a head or row, and feature 2i turns with feature 2i + 1.

No operation keeps anything outside its caches, and each cached row follows from the tokens up to
its last one. So chunks may end anywhere, and a rejected draft's rows are simply written again.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from disagg_worker.ops.batch import InputBatch
    from disagg_worker.ops.interface import KVCache, Norm, RopeTables

STREAM_COUNTS = (2, 4)
MAX_ROW_WIDTH = 512


@dataclass(frozen=True, slots=True, kw_only=True)
class HyperConnection:
    """A row's gates are `(normalized row @ weight.T) * scale + bias`, all in float32.

    The first `streams` gates say how much of each stream is read: `sigmoid + epsilon`. Any more
    are for writing back. The next `streams` weigh the sublayer's result: `2 * sigmoid`. The rest
    are a [from, to] matrix that mixes the streams: a softmax of each row, plus epsilon, and then
    `rounds` times its columns are divided by their sums plus epsilon, and its rows in between."""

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


class Gates(Protocol):
    """Each row's gates, in the back end's own form."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Compressor:
    """Pools each whole group of `ratio` tokens into a row of `rows`.

    A token brings [values | scores], which wait in the float32 cache `tail`. Each feature is the
    values' mean, weighted by a softmax of the scores plus `bias`. If values are twice as wide as a
    row, groups overlap: the group before brings its first halves, and this one its second. The
    row is then normalized, and turned to the position of its group's first token."""

    ratio: int
    bias: Tensor  # float32 [token in its group, width of the values]
    norm: Norm
    tail: KVCache
    rows: KVCache

    @property
    def overlaps(self) -> bool:
        return self.tail.data.shape[-1] == 4 * self.rows.data.shape[-1]

    def check(self, width: int) -> None:
        """Raises ValueError unless it is for tokens that bring so many features."""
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
    """Raises ValueError unless `cache` can hold window rows or pooled rows."""
    _, parts, heads, _, width = cache.data.shape
    if (parts, heads, cache.scales) != (1, 1, None) or not cache.data[:1].is_contiguous():
        raise ValueError("the cache must be a slot of one part and one head, without scales")
    if width % 2 or not 2 * rope.cos.shape[1] <= width <= MAX_ROW_WIDTH:
        raise ValueError(f"a row must be of even width, from its rope's to {MAX_ROW_WIDTH}")


class Selection(Protocol):
    """For each row, the pooled rows that it attends to, in the back end's own form."""


class CompressedKernels(Protocol):
    """A token at position p sees the first `(p + 1) // ratio` pooled rows. Whatever takes a batch
    takes its OWN rows."""

    def gates(self, streams: Tensor, connection: HyperConnection) -> Gates: ...

    def read_streams(self, streams: Tensor, gates: Gates) -> Tensor:
        """Their weighted sum."""

    def write_streams(self, streams: Tensor, gates: Gates, result: Tensor) -> Tensor:
        """The streams mixed with each other, each plus its share of `result`."""

    def cache_rows(
        self, x: Tensor, norm: Norm, rope: RopeTables, window: KVCache, batch: InputBatch
    ) -> None:
        """Normalizes and turns each row, and writes it."""

    def compress(
        self, x: Tensor, compressor: Compressor, rope: RopeTables, batch: InputBatch
    ) -> None:
        """Writes `x` to the tail, and then the pooled row of each group that ends in the batch."""

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        keys: Compressor,
        rope: RopeTables,
        batch: InputBatch,
        *,
        count: int,
    ) -> Selection:
        """The best `count` of the pooled rows that a token sees. Earlier ones win ties.

        A row scores the sum over heads of `weight * relu(turned query . row)`."""

    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        window: KVCache,
        rope: RopeTables,
        batch: InputBatch,
        *,
        norm_epsilon: float,
        pooled: Compressor | None = None,
        selection: Selection | None = None,
    ) -> Tensor:
        """Each head's query is normalized without a weight, turned, and scaled by width ** -0.5.

        One softmax covers the window, the pooled rows that are seen or selected, and the head's
        float32 sink, a score that has no value. The result is turned back."""
