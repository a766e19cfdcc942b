"""The operations that a model is written in, whichever back end runs them.

A model's forward pass is an ordinary function from a `Batch` to logits, which runs through
`Kernels.compile`. A back end may call that function once, record the operations and replay them
for every batch. So the function hands activations from one kernel to the next and does nothing
else with them: no torch operations, no slicing, and no branch on what the batch holds.

Activations are [row, feature] with one row for each token. Their dtype is the back end's business,
but the compiled function gives float32 logits on the host.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, device

from disagg_worker.core.plan import Chunk

# The largest float8_e4m3fn value. An FP8 cache saturates there.
FP8_MAX = 448.0


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens and where their KV lies, on the host. Sequences lie one after another."""

    tokens: NDArray[np.int32]  # [row]
    positions: NDArray[np.int32]  # [row], consecutive within a sequence
    row_starts: NDArray[np.int32]  # [sequence + 1]
    block_tables: NDArray[np.int32]  # [sequence, block], padded with -1
    output_rows: NDArray[np.int32]  # the rows whose logits are wanted

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk]) -> Self:
        """The outputs are the last rows of the chunks that sample, in order."""
        tokens: list[int] = []
        positions: list[int] = []
        row_starts, output_rows = [0], []
        tables = np.full((len(chunks), max(len(c.blocks) for c in chunks)), -1, np.int32)
        for table, chunk in zip(tables, chunks, strict=True):
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.end)
            row_starts.append(len(tokens))
            table[: len(chunk.blocks)] = chunk.blocks
            if chunk.sampling is not None:
                output_rows.append(len(tokens) - 1)
        return cls(
            tokens=np.array(tokens, np.int32),
            positions=np.array(positions, np.int32),
            row_starts=np.array(row_starts, np.int32),
            block_tables=tables,
            output_rows=np.array(output_rows, np.int32),
        )


@dataclass(frozen=True, slots=True)
class Matrix:
    """A [rows, columns] weight. Only the back end that packed `data` knows its order."""

    rows: int
    columns: int
    data: Tensor
    gated: bool = False


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalization, with a float32 weight."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class Rope:
    """Float32 [position, head_dim / 2] tables. Feature i turns with feature i + head_dim / 2."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True, slots=True)
class KvScales:
    """A layer's cache holds keys and values divided by these, which fits them to FP8's range."""

    key: float = 1.0
    value: float = 1.0


Forward = Callable[[Batch], Tensor]


class Kernels(Protocol):
    """`cache` is always one layer of the pool, `pool[:, layer]`:
    [block, key or value, head, token in block, head dimension].

    Every back end takes it in bfloat16 or float32. One that lacks a float8_e4m3fn cache, `scales`
    or `window` raises a ConfigError that names it."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> device: ...

    def pack(self, weight: Tensor) -> Matrix:
        """Copies a bfloat16 or float32 [out, in] weight, for `linear` and `embed` alike."""

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        """Copies two [out, in] weights, for `gated_linear`."""

    def compile(self, forward: Forward, *, max_rows: int, max_outputs: int) -> Forward:
        """Makes `forward` runnable. Each result is valid, and writable, until the next call."""

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        """The table's row for each token."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, add: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias + add`: a float32 bias, and an activation such as the residual.

        The result may take the place of `add`, so nothing may use that afterwards."""

    def gated_linear(self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None) -> Tensor:
        """`silu(x @ gate.T + bias[0]) * (x @ up.T + bias[1])`, with a float32 bias."""

    def rope_and_cache(
        self,
        qkv: Tensor,
        rope: Rope,
        cache: Tensor,
        batch: Batch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        scales: KvScales | None = None,
    ) -> Tensor:
        """Splits rows of [queries | keys | values], normalizes and rotates each query and key head,
        writes the keys and values to `cache` and returns the queries."""

    def attention(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        *,
        scale: float,
        window: int | None = None,
        scales: KvScales | None = None,
    ) -> Tensor:
        """Causal attention with grouped heads. Slots past a row's position may hold any bits.

        With a `window`, a row sees that many tokens, its own included. Older slots and their
        entries in the block table may then hold anything too."""

    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        """The batch's output rows, which may be none. Only norms and linears can follow."""
