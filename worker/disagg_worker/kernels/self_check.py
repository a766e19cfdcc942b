"""Compares a back end with the reference on a small random model, before it serves anyone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.core.layout import blocks_for
from disagg_worker.core.plan import Chunk, Sampling
from disagg_worker.kernels.interface import Batch, Forward, Kernels, Norm, Rope
from disagg_worker.kernels.reference import ReferenceKernels

# The largest error, as a share of the largest logit. In bfloat16 a back end may round activations.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2}
# That rounding moves some keys and values to a neighbouring FP8 value, up to an eighth away.
FP8_TOLERANCE = 1e-1


@dataclass(frozen=True)
class Probe:
    """A random decoder that uses every operation. By default no size is a whole vector."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    vocab: int = 101
    hidden: int = 74
    intermediate: int = 90
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 44
    layers: int = 2
    block_tokens: int = 16
    max_tokens: int = 512
    window: int | None = None
    # The first sequence starts after this many tokens of random KV.
    history: int = 0
    # Each sequence's new tokens: a long and a short prefill, and then steps of every small size.
    steps: tuple[tuple[int, ...], ...] = ((150, 3), (1, 1), *((count,) for count in range(1, 9)))

    def empty_pool(self) -> Tensor:
        """Full of NaN, which shows in the logits if a slot is read before it is written."""
        blocks = blocks_for(self.max_tokens, self.block_tokens)
        shape = (blocks, self.layers, 2, self.kv_heads, self.block_tokens, self.head_dim)
        return torch.full(shape, torch.nan, dtype=self.kv_dtype)

    def compile(self, kernels: Kernels, pool: Tensor) -> Forward:
        generator = torch.Generator().manual_seed(0)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator)

        def weight(rows: int, columns: int) -> Tensor:
            return (noise(rows, columns) / math.sqrt(columns)).to(self.dtype)

        def random_norm(width: int) -> Norm:
            return Norm(1 + noise(width) / 4, epsilon=1e-3)

        table = kernels.pack(weight(self.vocab, self.hidden))
        qkv = kernels.pack(weight((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden))
        output = kernels.pack(weight(self.hidden, self.heads * self.head_dim))
        gated = kernels.pack_gated(*(weight(self.intermediate, self.hidden) for _ in range(2)))
        down = kernels.pack(weight(self.hidden, self.intermediate))
        bias, norm = noise(qkv.rows) / 4, random_norm(self.hidden)
        gated_bias = noise(2, self.intermediate) / 4
        head_norms = [(random_norm(self.head_dim), random_norm(self.head_dim)), (None, None)]
        angles = noise(self.max_tokens, self.head_dim // 2)
        rope = Rope(angles.cos(), angles.sin())

        def forward(batch: Batch) -> Tensor:
            x = kernels.embed(table, batch)
            for layer, cache in enumerate(pool.unbind(1)):
                query_norm, key_norm = head_norms[layer % 2]
                heads = kernels.linear(kernels.rms_norm(x, norm), qkv, bias=bias)
                queries = kernels.rope_and_cache(
                    heads, rope, cache, batch, query_norm=query_norm, key_norm=key_norm
                )
                attended = kernels.attention(
                    queries, cache, batch, scale=self.head_dim**-0.5, window=self.window
                )
                x = kernels.linear(attended, output, add=x)
                inner = kernels.gated_linear(kernels.rms_norm(x, norm), gated, bias=gated_bias)
                x = kernels.linear(inner, down, add=x)
            return kernels.linear(kernels.select_outputs(x, batch), table)

        return kernels.compile(forward, max_rows=self.max_tokens, max_outputs=self.max_tokens)

    def error(self, kernels: Kernels) -> float:
        """How far `kernels` are from the reference, on the scale of `TOLERANCES`."""
        actual, expected = self._logits(kernels), self._logits(ReferenceKernels())
        return float((actual - expected).abs().max() / expected.abs().max())

    @property
    def tolerance(self) -> float:
        if self.kv_dtype == torch.float8_e4m3fn:
            return FP8_TOLERANCE
        exact = self.dtype == self.kv_dtype == torch.float32
        return TOLERANCES[torch.float32 if exact else torch.bfloat16]

    def check(self, kernels: Kernels) -> None:
        error = self.error(kernels)
        if not error <= self.tolerance:  # NaN fails too.
            raise wrong_results(
                kernels,
                f"in {self.dtype} they are {error:.1e} from the reference, and the limit is "
                f"{self.tolerance:.0e}",
            )

    def _logits(self, kernels: Kernels) -> Tensor:
        pool = self.empty_pool()
        tokens = [index * index % self.vocab for index in range(self.max_tokens)]
        tables = (range(len(pool) - 1, 0, -2), range(len(pool) - 2, -1, -2))
        self._write_history(pool, tables[0])
        run = self.compile(kernels, pool.to(kernels.device))
        ends, logits = [self.history, 0], []
        for counts in self.steps:
            chunks = []
            for index, count in enumerate(counts):
                start, ends[index] = ends[index], ends[index] + count
                chunks.append(Chunk(tokens[start : ends[index]], start, tables[index], Sampling()))
            logits.append(run(Batch.from_chunks(chunks)).clone())
        return torch.cat(logits)

    def _write_history(self, pool: Tensor, table: range) -> None:
        """Its values drift, so that it shows if a stretch of it gets the wrong weight."""
        generator = torch.Generator().manual_seed(0)
        for first in range(0, self.history, self.block_tokens):
            entries = pool[table[first // self.block_tokens], ..., : self.history - first, :]
            noise = torch.randn(entries.shape, generator=generator)
            noise[:, 1] += 4 * first / self.history - 2
            entries.copy_(noise)


def check_against_reference(kernels: Kernels) -> None:
    for dtype in TOLERANCES:
        Probe(dtype, dtype).check(kernels)


def wrong_results(kernels: Kernels, finding: str) -> ConfigError:
    return ConfigError(
        f"the {kernels.name} kernels give wrong results on this machine: {finding}. Set "
        "engine.kernels to reference, with engine.device cpu, and report this with the model of "
        "the processor or GPU"
    )
