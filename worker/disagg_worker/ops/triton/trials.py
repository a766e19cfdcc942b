"""Small runs on random data, which give the same result on every back end that is right.

Each takes a few operations alone. In a whole model, rounding would now and then change an expert.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import AttentionWindow
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.ops.batch import InputBatch
from disagg_worker.ops.interface import (
    ExpertWeights,
    Kernels,
    KVCache,
    KvScales,
    MoEGate,
    Norm,
    RopeTables,
    Weight,
)
from disagg_worker.ops.quantized import QuantizedWeight, QuantScheme
from disagg_worker.ops.triton.variants import Heads

# Long enough that prefill and decode both split and merge it, with a window's edge in it.
_HISTORY, _WINDOW = 1100, 1000


class Trials:
    """Each method gives float32 rows, and draws the same numbers if called in the same order."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._generator = torch.Generator().manual_seed(0)

    def rows(self) -> Tensor:
        kernels, table = self._kernels, self._kernels.pack(self.weight(QuantScheme(), 20, 80))
        gated = kernels.pack_gated(*(self.weight(QuantScheme(), 48, 80) for _ in range(2)))
        norm = self._norm(80)

        def forward(batch: InputBatch) -> Tensor:
            x = kernels.rms_norm(kernels.embed(table, batch, first=2), norm)
            return kernels.select_outputs(kernels.gated_linear(x, gated, limit=1.5), batch)

        return self._run(forward, [ScheduledSeq(range(25), 0, [[0]])])

    def multiply(self, form: QuantScheme, rows: int, depth: int) -> Tensor:
        weights = self._kernels.pack_heads(self.weight(form, 2 * 48, depth), heads=2)
        x = self._input(rows, 2 * depth)
        return self._run(lambda _: self._kernels.head_linear(x, weights), _prompt(rows))

    def experts(self, form: QuantScheme, rows: int) -> Tensor:
        kernels, x = self._kernels, self._input(rows, 64)
        scorer = kernels.pack(self._noise(4, 64) / 8)
        router = MoEGate(weight=scorer, top_k=2, score="sigmoid", scale=2.5)
        shapes = ((32, 64), (32, 64), (64, 32))
        held = kernels.pack_experts(
            range(1, 4), lambda _: ExpertWeights(*(self.weight(form, *shape) for shape in shapes))
        )
        return self._run(
            lambda batch: kernels.experts(x, kernels.route(x, router, batch), held), _prompt(rows)
        )

    def attention(self, heads: Heads, rows: int) -> Tensor:
        """A sequence with a history, and one without."""
        kernels, latent, blocks = (
            self._kernels,
            heads.latent,
            ceil_div(_HISTORY + rows, heads.block_tokens),
        )
        seqs = [
            ScheduledSeq([0] * rows, _HISTORY, [range(blocks, 0, -1)]),
            ScheduledSeq([0] * 3, 0, [[0]]),
        ]
        cache, turned = self._cache(heads, blocks + 1), heads.width - (latent or 0)
        angles = self._noise(_HISTORY + rows, turned // 2).to(kernels.device)
        rope, norm = RopeTables(angles.cos(), angles.sin()), self._norm(latent or heads.width)
        scale = heads.width**-0.5
        if latent is None:
            qkv = self._input(rows + 3, (heads.queries + 2 * heads.cached) * heads.width)

            def forward(batch: InputBatch) -> Tensor:
                queries = kernels.rope_and_cache(qkv, rope, cache, batch, key_norm=norm)
                return kernels.attention(queries, cache, batch, scale=scale)
        else:
            widths = (heads.queries * latent, heads.queries * turned, heads.width)
            plain, turning, kv = (self._input(rows + 3, width) for width in widths)

            def forward(batch: InputBatch) -> Tensor:
                queries = kernels.mla_rope_and_cache(plain, turning, kv, norm, rope, cache, batch)
                return kernels.mla_attention(queries, cache, batch, scale=scale, latent=latent)

        return self._run(forward, seqs)

    def weight(self, form: QuantScheme, rows: int, columns: int) -> Weight:
        """With every code but NaN, and results near 1."""
        if form.element is None:
            return (self._noise(rows, columns) / math.sqrt(columns)).to(self._dtype)
        shape = (rows, columns if form.element == "e4m3" else columns // 2)
        codes = torch.randint(256, shape, dtype=torch.uint8, generator=self._generator)
        if form.element == "e4m3":
            codes[codes & 0x7F == 0x7F] = 0
        weight = QuantizedWeight(form.element, codes, torch.ones(rows), self._dtype)
        if form.scales is not None:
            powers = self._noise(rows, ceil_div(columns, form.group)).clamp(-2, 2)
            scales = (powers + 127 if form.scales == torch.uint8 else powers.exp2()).to(form.scales)
            weight = replace(weight, group_scales=scales, group=form.group)
        return replace(weight, row_scales=1 / weight.dequantize().norm(dim=1))

    def _cache(self, heads: Heads, blocks: int) -> KVCache:
        """Its values drift, so that it shows if a stretch of them gets the wrong weight."""
        parts = 1 if heads.latent else 2
        data = self._noise(blocks, parts, heads.cached, heads.block_tokens, heads.width)
        data[:, -1] += torch.linspace(-1, 1, blocks)[:, None, None, None]
        data = data.to(heads.kv_dtype).to(self._kernels.device)
        return KVCache(data, attention_window=AttentionWindow(_WINDOW), scales=KvScales(0.5, 2.0))

    def _run(self, forward: Callable[[InputBatch], Tensor], seqs: list[ScheduledSeq]) -> Tensor:
        batch = InputBatch.from_seqs([replace(seq, scored=True) for seq in seqs])
        rows = len(batch.tokens)
        return self._kernels.compile(forward, max_rows=rows, max_outputs=rows)(batch)

    def _norm(self, width: int) -> Norm:
        return Norm((1 + self._noise(width) / 4).to(self._kernels.device), epsilon=1e-3)

    def _input(self, rows: int, width: int) -> Tensor:
        return self._noise(rows, width).to(self._kernels.device, self._dtype)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)


def _prompt(rows: int) -> list[ScheduledSeq]:
    return [ScheduledSeq([0] * rows, 0, [[0]])]
