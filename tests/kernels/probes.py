"""Small random models, which run on a back end's own kernels or on an `Ops`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import Forward, InputBatch
from disagg_worker.core.kv_layout import AttentionWindow
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.interface import (
    ExpertWeights,
    KVCache,
    KvScales,
    MoEGate,
    Weight,
)
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.quantized import QuantScheme
from disagg_worker.ops.table import Ops
from tests.kernels.harness import compile_on

# Each kind of element and of scale, as checkpoints combine them.
FORMS = (
    QuantScheme("e4m3"),
    QuantScheme("e2m1", 16, torch.float8_e4m3fn),
    QuantScheme("int4", 32, torch.bfloat16),
    QuantScheme("e4m3", 32, torch.float32),
    QuantScheme("e2m1", 32, torch.uint8),
)
# The largest error, as a share of the largest logit. In bfloat16 the cpu kernels round a product's
# inputs, which costs these models up to 0.0067, and up to 0.0104 where they round them to int8.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 9e-3}
INT8_INPUTS_TOLERANCE = 1.4e-2
# A GPU rounds every activation.
DEVICE_TOLERANCE = 3e-2
# That rounding moves some keys and values to a neighbouring FP8 value, up to an eighth away.
FP8_TOLERANCE = 1e-1

# Takes the residual stream, and the embeddings that it started from.
Layer = Callable[[Tensor, Tensor, InputBatch], Tensor]


@dataclass(frozen=True)
class Probe:
    """A random dense decoder. By default no size is a whole vector."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    vocab: int = 101
    hidden: int = 74
    intermediate: int = 90
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 44
    layers: int = 3
    block_tokens: int = 16
    max_tokens: int = 512
    window: int | None = None
    chunked: bool = False
    scales: KvScales | None = None
    # The first sequence starts after this many tokens of random KV.
    history: int = 0
    # Each sequence's new tokens: a long and a short prefill, and then steps of every small size.
    steps: tuple[tuple[int, ...], ...] = ((150, 3), (1, 1), *((count,) for count in range(1, 9)))

    @property
    def attention_window(self) -> AttentionWindow:
        return AttentionWindow(self.window, self.chunked)

    @property
    def tolerance(self) -> float:
        if self.kv_dtype == torch.float8_e4m3fn:
            return FP8_TOLERANCE
        exact = self.dtype == self.kv_dtype == torch.float32
        return TOLERANCES[torch.float32] if exact else DEVICE_TOLERANCE

    def empty_pool(self) -> Tensor:
        """Full of NaN, which shows in the logits if a slot is read before it is written."""
        blocks = ceil_div(self.max_tokens, self.block_tokens)
        shape = (blocks, self.layers, *self._parts_and_heads, self.block_tokens, self.head_dim)
        return torch.full(shape, torch.nan, dtype=self.kv_dtype)

    def compile(self, kernels, pool: Tensor) -> Forward:
        noise = Noise(self.dtype, kernels.device)
        table = kernels.pack(noise.weight(self.vocab, self.hidden))
        layers = [
            self._layer(kernels, noise, index, KVCache(data, 0, self.attention_window, self.scales))
            for index, data in enumerate(pool.unbind(1))
        ]

        def forward(batch: InputBatch) -> Tensor:
            embedded = kernels.embed(table, batch)
            x = kernels.concat([embedded])
            for layer in layers:
                x = layer(x, embedded, batch)
            return kernels.linear(kernels.select_outputs(x, batch), table)

        return compile_on(kernels, forward, self.max_tokens)

    def error(self, kernels) -> float:
        """How far `kernels` are from the reference, on the scale of `TOLERANCES`."""
        actual, expected = self._logits(kernels), self._logits(Ops(Backend()))
        return float((actual - expected).abs().max() / expected.abs().max())

    @property
    def _parts_and_heads(self) -> tuple[int, int]:
        return 2, self.kv_heads

    def _layer(self, kernels, noise: Noise, index: int, cache: KVCache) -> Layer:
        """The first has QK-norm, the second partial rope, the third scaled queries and no rope."""
        hidden, dim, inner = self.hidden, self.head_dim, self.intermediate
        qkv = kernels.pack(noise.weight((self.heads + 2 * self.kv_heads) * dim, hidden))
        output = kernels.pack(noise.weight(hidden, self.heads * dim))
        gated = kernels.pack_gated(noise.weight(inner, hidden), noise.weight(inner, hidden))
        down = kernels.pack(noise.weight(hidden, inner))
        norm = noise.norm(hidden)
        bias, gated_bias = noise.floats(qkv.rows) / 4, noise.floats(2, inner) / 4
        query_norm, key_norm = (None, None) if index else (noise.norm(dim), noise.norm(dim))
        rope = None if index == 2 else noise.rope(self.max_tokens, dim // (1 + index))
        scales = None if rope else 1 + noise.floats(self.max_tokens) / 4

        def layer(x: Tensor, _: Tensor, batch: InputBatch) -> Tensor:
            queries = kernels.rope_and_cache(
                kernels.linear(kernels.rms_norm(x, norm), qkv, bias=bias),
                rope,
                cache,
                batch,
                query_norm=query_norm,
                key_norm=key_norm,
                query_scales=scales,
            )
            attended = kernels.attention(queries, cache, batch, scale=dim**-0.5)
            x = kernels.linear(attended, output, add=x)
            activated = kernels.gated_linear(kernels.rms_norm(x, norm), gated, bias=gated_bias)
            return kernels.linear(activated, down, add=x)

        return layer

    def _logits(self, kernels) -> Tensor:
        pool = self.empty_pool()
        tokens = [index * index % self.vocab for index in range(self.max_tokens)]
        tables = (range(len(pool) - 1, 0, -2), range(len(pool) - 2, -1, -2))
        self._write_history(pool, tables[0])
        run = self.compile(kernels, pool.to(kernels.device))
        ends, logits = [self.history, 0], []
        for counts in self.steps:
            seqs = []
            for index, count in enumerate(counts):
                start, ends[index] = ends[index], ends[index] + count
                seqs.append(
                    ScheduledSeq(
                        tokens[start : ends[index]], start, [tables[index]], SamplingParams()
                    )
                )
            logits.append(run(InputBatch.from_seqs(seqs)).clone())
        return torch.cat(logits)

    def _write_history(self, pool: Tensor, table: range) -> None:
        """Its values drift, so that it shows if a stretch of it gets the wrong weight."""
        generator = torch.Generator().manual_seed(0)
        for first in range(0, self.history, self.block_tokens):
            entries = pool[table[first // self.block_tokens], ..., : self.history - first, :]
            noise = torch.randn(entries.shape, generator=generator)
            noise[:, -1] += 4 * first / self.history - 2
            entries.copy_(noise)


@dataclass(frozen=True)
class SparseProbe(Probe):
    """One with latent attention, experts and quantized weights. `head_dim` is a cached row's."""

    layers: int = 2
    rope_dim: int = 12
    experts: int = 8
    # The projections and experts take these in turn.
    forms: tuple[QuantScheme, ...] = (*FORMS, QuantScheme(), QuantScheme("int8"))

    @property
    def _parts_and_heads(self) -> tuple[int, int]:
        return 1, 1

    def _layer(self, kernels, noise: Noise, index: int, cache: KVCache) -> Layer:
        forms = cycle(self.forms[3 * index :] + self.forms[: 3 * index])

        def weight(rows: int, columns: int, form: QuantScheme) -> Weight:
            return noise.stored(form, rows, columns)

        hidden, inner, heads = self.hidden, self.intermediate, self.heads
        latent, dim = self.head_dim - self.rope_dim, 16
        edges = (0, heads * dim, heads * (dim + self.rope_dim))
        projection = kernels.pack(weight(edges[2] + self.head_dim, hidden, next(forms)))
        to_latent = kernels.pack_heads(weight(heads * latent, dim, next(forms)), heads)
        output = kernels.pack(weight(hidden, heads * latent, next(forms)))
        form, shapes = next(forms), ((inner, hidden), (inner, hidden), (hidden, inner))
        experts = kernels.pack_experts(
            range(1, self.experts), lambda _: ExpertWeights(*(weight(*s, form) for s in shapes))
        )
        scorer = kernels.pack(noise.floats(self.experts, hidden).cpu())
        gate = self._gate(noise, index)
        norm, latent_norm = noise.norm(hidden), noise.norm(latent)
        rope, scale = noise.rope(self.max_tokens, self.rope_dim), self.head_dim**-0.5

        def layer(x: Tensor, embedded: Tensor, batch: InputBatch) -> Tensor:
            own = kernels.linear(kernels.local_tokens(kernels.rms_norm(x, norm), batch), projection)
            plain, turning, kv = (
                kernels.columns(own, start, end)
                for start, end in zip(edges, (*edges[1:], projection.rows), strict=True)
            )
            queries = kernels.mla_rope_and_cache(
                kernels.head_linear(plain, to_latent), turning, kv, latent_norm, rope, cache, batch
            )
            attended = kernels.mla_attention(
                queries, cache, batch, scale=scale, kv_lora_rank=latent
            )
            x = kernels.add(x, kernels.all_tokens(kernels.linear(attended, output), batch))
            # Every back end has the same embeddings, so rounding cannot change which are picked.
            logits, normed = kernels.linear(embedded, scorer), kernels.rms_norm(x, norm)
            return kernels.moe(
                normed, logits, gate, experts, batch, weigh_input=index > 0, limit=1, add=x
            )

        return layer

    def _gate(self, noise: Noise, index: int) -> MoEGate:
        if index:
            return MoEGate(top_k=2, score="softmax", normalize=False)
        bias = noise.floats(self.experts) / 8
        return MoEGate(top_k=3, score="sigmoid", bias=bias, groups=4, kept_groups=2, scale=2)
