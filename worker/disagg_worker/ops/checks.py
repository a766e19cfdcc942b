"""The start-up comparison of each tuned kernel with its operation's torch implementation.

Each public function takes a real call's arguments, and returns a `Check` of that dtype and shape.
A check runs one operation alone, since in a whole model rounding would sometimes change an expert.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import AttentionWindow
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.ops.interface import (
    Compressor,
    ExpertWeights,
    HyperConnection,
    IndexerInputs,
    KVCache,
    KvScales,
    MoEGate,
    Norm,
    RopeTables,
    SamplingTensors,
    TokenSet,
    Weight,
)
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.quantized import QuantScheme

if TYPE_CHECKING:
    from disagg_worker.ops.table import Ops

# The largest error, as a share of the largest value: a few roundings of the coarsest dtype in use.
TOLERANCES = {
    torch.float32: 5e-5,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.float8_e4m3fn: 0.13,
}
# (M, K) for each GEMM tiling of some back end. The large K exercises split-K.
_MATMULS = ((1, 128), (2, 128), (3, 1024), (8, 128), (143, 128))
# Long enough for split-KV in prefill and decode, with a window's edge in it.
_CONTEXT, _WINDOW = 1100, 1000
_EPSILON = 1e-3


class Check(NamedTuple):
    run: Callable[..., Iterator[Tensor]]
    # Of the weights or the cache.
    dtype: torch.dtype = torch.float32
    sizes: tuple[Hashable, ...] = ()

    def compare(self, tuned: Ops, reference: Ops) -> str | None:
        """Returns what is wrong, if anything."""
        activations = tuned.backend.dtype
        limit = max(TOLERANCES[activations], TOLERANCES[self.dtype])
        rigs = (_Rig(ops, self.dtype, activations) for ops in (tuned, reference))
        for actual, expected in zip(*(self.run(rig, *self.sizes) for rig in rigs), strict=True):
            difference = (actual.cpu().float() - expected.float()).abs().max()
            error = float(difference / expected.float().abs().max())
            if not error <= (limit if expected.is_floating_point() else 0):  # NaN fails too.
                return f"its result is {error:.1e} from torch's, and the limit is {limit:.0e}"
        return None

    def __str__(self) -> str:
        return ", ".join(map(str, (self.dtype, *self.sizes)))


class _Rig(Noise):
    """Draws the same inputs for both sides, and runs a function of them."""

    def __init__(self, ops: Ops, dtype: torch.dtype, activations: torch.dtype) -> None:
        super().__init__(dtype, ops.device)
        self.ops, self.dtype, self._activations = ops, dtype, activations

    def run(
        self,
        forward: Callable[..., Tensor],
        seqs: Sequence[ScheduledSeq],
        *inputs: int | Tensor,
    ) -> Tensor:
        """Calls `forward(batch, *activations)`. A number gives a random one of that width."""
        batch = InputBatch.from_seqs(seqs)
        tokens = len(batch.input_ids)
        given = [x if isinstance(x, Tensor) else self.floats(tokens, x) for x in inputs]

        def feed(batch: InputBatch, x: Tensor) -> Tensor:
            def fill(out: Tensor) -> None:
                out.copy_(x.to(self._activations))

            return self.ops.call(fill, [], batch, width=x.shape[1], rows=TokenSet.ALL)

        compiled = self.ops.backend.compile(
            lambda batch: forward(batch, *(feed(batch, x) for x in given)),
            max_tokens=tokens,
            max_outputs=tokens,
        )
        return compiled(batch).clone()

    def cache(self, tokens: int, block_shape: Sequence[int], window: int | None) -> KVCache:
        """Its values have a trend, so that a wrongly weighted KV split shows in the result."""
        data = self.floats(blocks := ceil_div(tokens, block_shape[2]) + 2, *block_shape)
        data[:, -1] += torch.linspace(-1, 1, blocks).to(data)[:, None, None, None]
        return KVCache(data.to(self.dtype), attention_window=AttentionWindow(window))


def _prompt(tokens: int) -> list[ScheduledSeq]:
    return [ScheduledSeq(range(tokens), 0, [[0]])]


def _two_seqs(context: int, tokens: int, block_size: int) -> list[ScheduledSeq]:
    """One after a context, in blocks out of order, and one from the start."""
    table = range(ceil_div(context + tokens, block_size), 0, -1)
    return [ScheduledSeq([0] * tokens, context, [table]), ScheduledSeq([0] * 5, 0, [[0]])]


# ---- Weights ----


def _of_weight(run: Callable[..., Iterator[Tensor]], weight: Weight) -> Check:
    return Check(run, weight.dtype, (QuantScheme.of(weight),))


def _linear(rig: _Rig, scheme: QuantScheme) -> Iterator[Tensor]:
    ops, bias = rig.ops, rig.floats(90)
    for tokens, depth in _MATMULS:
        weight = ops.pack(rig.stored(scheme, 90, depth))
        forward = partial(lambda w, _, x, y: ops.linear(x, w, bias=bias, add=y), weight)
        yield rig.run(forward, _prompt(tokens), depth, 90)
    if scheme.element in (None, "int8"):
        yield rig.run(lambda batch: ops.embed(weight, batch, first=2), _prompt(95))


def _gated_linear(rig: _Rig, scheme: QuantScheme) -> Iterator[Tensor]:
    weight = rig.ops.pack_gated(rig.stored(scheme, 90, 128), rig.stored(scheme, 90, 128))
    gated = partial(rig.ops.gated_linear, bias=rig.floats(2, 90), limit=1.5)
    for tokens in (1, 8, 70):
        yield rig.run(lambda _, x: gated(x, weight), _prompt(tokens), 128)


def _head_linear(rig: _Rig, scheme: QuantScheme) -> Iterator[Tensor]:
    weights = rig.ops.pack_heads(rig.stored(scheme, 2 * 48, 128), 2)
    for tokens in (3, 70):
        yield rig.run(lambda _, x: rig.ops.head_linear(x, weights), _prompt(tokens), 2 * 128)


def _moe(rig: _Rig, inward: QuantScheme, outward: QuantScheme) -> Iterator[Tensor]:
    ops, shapes = rig.ops, ((inward, 32, 64), (inward, 32, 64), (outward, 64, 32))
    held = ops.pack_experts(range(1, 8), lambda _: ExpertWeights(*(rig.stored(*s) for s in shapes)))
    scorer = ops.pack(torch.eye(8))  # It gives the float32 logits that a gate needs.
    grouped = MoEGate(top_k=3, score="sigmoid", bias=rig.floats(8) / 8, groups=4, kept_groups=2)

    def forward(gate: MoEGate, batch: InputBatch, x: Tensor, y: Tensor, scores: Tensor) -> Tensor:
        logits = ops.linear(scores, scorer)
        return ops.moe(x, logits, gate, held, batch, weigh_input=gate.groups == 1, limit=1, add=y)

    for tokens, gate in ((3, grouped), (70, MoEGate(top_k=2, score="softmax", scale=2.5))):
        yield rig.run(partial(forward, gate), _prompt(tokens), 64, 64, 8)


pack, pack_gated, pack_heads = (
    partial(_of_weight, run) for run in (_linear, _gated_linear, _head_linear)
)


def pack_experts(expert: ExpertWeights) -> Check:
    return Check(_moe, expert.down.dtype, (QuantScheme.of(expert.up), QuantScheme.of(expert.down)))


# ---- Elementwise ----


def rms_norm(x: Tensor, norm: Norm) -> Check:
    return Check(_rms_norm, sizes=(x.shape[1],))


def _rms_norm(rig: _Rig, width: int) -> Iterator[Tensor]:
    norm = rig.norm(width)
    yield rig.run(lambda _, x: rig.ops.rms_norm(x, norm), _prompt(3), width)


def copies(*_: object) -> Check:
    return Check(_copies)


def _copies(rig: _Rig) -> Iterator[Tensor]:
    ops, states = rig.ops, rig.ops.hidden_states(16, 74)

    def forward(batch: InputBatch, x: Tensor) -> Tensor:
        ops.store_hidden(x, states)
        x = ops.add(ops.all_tokens(ops.local_tokens(x, batch), batch), x)
        both = ops.concat([ops.columns(x, 3, 50), ops.load_hidden(states, batch)])
        return ops.select_outputs(both, batch)

    first = ScheduledSeq([0] * 4, 0, [[0]], SamplingParams(), drafts=1, hidden_from=2)
    yield rig.run(forward, [first, replace(first, tokens=[0] * 2, dp_rank=1)], 74)


# ---- Attention ----


def _of_cache(run: Callable[..., Iterator[Tensor]], cache: KVCache, *sizes: Hashable) -> Check:
    return Check(run, cache.data.dtype, (cache.data.shape[1:], *sizes))


def rope_and_cache(qkv: Tensor, rope: object, cache: KVCache, *_: object, **__: object) -> Check:
    return _of_cache(_rope_and_cache, cache, qkv.shape[1])


def _rope_and_cache(rig: _Rig, block: torch.Size, width: int) -> Iterator[Tensor]:
    cache = replace(rig.cache(40, block, None), scales=KvScales(0.5, 2.0))
    rope, norm, scales = rig.rope(40, block[3]), rig.norm(block[3]), 1 + rig.floats(40) / 4

    def forward(batch: InputBatch, qkv: Tensor) -> Tensor:
        return rig.ops.rope_and_cache(
            qkv, rope, cache, batch, query_norm=norm, key_norm=norm, query_scales=scales
        )

    yield rig.run(forward, _two_seqs(30, 9, block[2]), width)
    yield cache.data


def mla_rope_and_cache(
    queries: Tensor, _: Tensor, kv: Tensor, norm: Norm, rope: object, cache: KVCache, batch: object
) -> Check:
    return _of_cache(_mla_rope_and_cache, cache, queries.shape[1], len(norm.weight))


def _mla_rope_and_cache(rig: _Rig, block: torch.Size, width: int, rank: int) -> Iterator[Tensor]:
    cache = replace(rig.cache(40, block, None), scales=KvScales(0.5))
    rope, norm = rig.rope(40, rope_dim := block[3] - rank), rig.norm(rank)

    def forward(batch: InputBatch, latent: Tensor, rotary: Tensor, kv: Tensor) -> Tensor:
        return rig.ops.mla_rope_and_cache(latent, rotary, kv, norm, rope, cache, batch)

    yield rig.run(forward, _two_seqs(30, 9, block[2]), width, width // rank * rope_dim, block[3])
    yield cache.data


def attention(
    queries: Tensor, cache: KVCache, batch: object, *, scale: float, kv_lora_rank: int = 0
) -> Check:
    return _of_cache(_attention, cache, queries.shape[1], kv_lora_rank)


def _attention(rig: _Rig, block: torch.Size, width: int, rank: int) -> Iterator[Tensor]:
    cache = replace(rig.cache(_CONTEXT + 40, block, _WINDOW), scales=KvScales(0.5, 2.0))
    attend = partial(rig.ops.mla_attention, kv_lora_rank=rank) if rank else rig.ops.attention
    for tokens in (1, 40):
        seqs = _two_seqs(_CONTEXT, tokens, block[2])
        out = rig.run(lambda batch, x: attend(x, cache, batch, scale=block[3] ** -0.5), seqs, width)
        # Apart, since the short sequence's larger values would hide an error in the long one's.
        yield from out.tensor_split([tokens])


# ---- DeepSeek-V4 ----


def hc_gates(streams: Tensor, connection: HyperConnection) -> Check:
    sizes = (connection.streams, streams.shape[1], len(connection.bias), connection.rounds)
    return Check(_hyper_connection, sizes=sizes)


def hc_read(streams: Tensor, gates: Tensor, count: int) -> Check:
    return Check(_hyper_connection, sizes=(count, streams.shape[1], gates.shape[1], 2))


def hc_write(streams: Tensor, gates: Tensor, result: Tensor) -> Check:
    return hc_read(streams, gates, streams.shape[1] // result.shape[1])


def _hyper_connection(
    rig: _Rig, count: int, width: int, size: int, rounds: int
) -> Iterator[Tensor]:
    connection = HyperConnection(
        streams=count,
        weight=rig.floats(size, width) * width**-0.5,
        scales=rig.floats(3 if size > count else 1),
        bias=rig.floats(size),
        norm_epsilon=_EPSILON,
        epsilon=_EPSILON,
        rounds=rounds,
    )

    def forward(_: InputBatch, x: Tensor) -> Tensor:
        gates = rig.ops.hc_gates(x, connection)
        read = rig.ops.hc_read(x, gates, count)
        return rig.ops.hc_write(x, gates, read) if size > count else read

    yield rig.run(forward, _prompt(17), width)


def cache_window(x: Tensor, norm: Norm, rope: RopeTables, window: KVCache, batch: object) -> Check:
    return _of_cache(_cache_window, window, 2 * rope.cos.shape[1])


def _cache_window(rig: _Rig, block: torch.Size, rope_dim: int) -> Iterator[Tensor]:
    window, rope, norm = rig.cache(40, block, 20), rig.rope(40, rope_dim), rig.norm(block[3])

    def forward(batch: InputBatch, x: Tensor) -> Tensor:
        rig.ops.cache_window(x, norm, rope, window, batch)
        return x

    rig.run(forward, _two_seqs(30, 9, block[2]), block[3])
    yield window.data


def compress(x: Tensor, compressor: Compressor, rope: RopeTables, batch: object) -> Check:
    return _of_cache(_compress, compressor.rows, compressor.ratio, x.shape[1], rope.cos.shape[1])


def _compress(rig: _Rig, block: torch.Size, ratio: int, width: int, pairs: int) -> Iterator[Tensor]:
    block_size, context = block[2] * ratio, 2 * ratio - 2
    rows = rig.cache(ceil_div(context + 9, ratio), block, None)
    tail = KVCache(rig.floats(len(rows.data), 1, 1, block_size, width))
    bias, rope = rig.floats(ratio, width // 2), rig.rope(context + 9, 2 * pairs)
    compressor = Compressor(ratio=ratio, bias=bias, norm=rig.norm(block[3]), tail=tail, rows=rows)

    def forward(batch: InputBatch, x: Tensor) -> Tensor:
        rig.ops.compress(x, compressor, rope, batch)
        return x

    rig.run(forward, _two_seqs(context, 9, block_size), width)
    yield from (tail.data, rows.data)


def sparse_attention(
    queries: Tensor,
    sinks: Tensor,
    window: KVCache,
    rope: RopeTables,
    batch: object,
    *,
    compressed: Compressor | None = None,
    indexer: IndexerInputs | None = None,
    **_: object,
) -> Check:
    index = indexer and (indexer.weights.shape[1], indexer.keys.rows.data.shape[-1], indexer.top_k)
    sizes = (len(sinks), rope.cos.shape[1], window.attention_window.window)
    return _of_cache(_sparse_attention, window, *sizes, compressed and compressed.ratio, index)


def _sparse_attention(
    rig: _Rig,
    block: torch.Size,
    heads: int,
    pairs: int,
    reach: int,
    ratio: int | None,
    index: tuple[int, int, int] | None,
) -> Iterator[Tensor]:
    index_heads, index_dim, top_k = index or (1, 2, 20)
    context = reach + 2 * top_k * (ratio or 1)
    window, sinks = rig.cache(context + 3, block, reach), 3 * rig.floats(heads)
    rope, seqs = rig.rope(context + 3, 2 * pairs), _two_seqs(context, 3, block[2])

    def compressor(ratio: int, width: int) -> Compressor:
        rows = rig.cache(ceil_div(context + 3, ratio), (1, 1, block[2] // ratio, width), None)
        return Compressor(ratio=ratio, bias=sinks, norm=rig.norm(width), tail=rows, rows=rows)

    compressed = compressor(ratio, block[3]) if ratio else None
    keys = compressor(ratio, index_dim) if ratio and index else None
    if keys:
        # Every other row matches well, up to `top_k`, so that no rounding can change the picks.
        data, best = keys.rows.data.float().zero_(), torch.arange(0, 2 * top_k, 2)
        data[..., 0] = 0.25
        data[
            torch.tensor(seqs[0].tables[0])[best // data.shape[3]], 0, 0, best % data.shape[3], 0
        ] = 1
        keys.rows.data.copy_(data)

    def forward(batch: InputBatch, x: Tensor, queries: Tensor, weights: Tensor) -> Tensor:
        indexer = IndexerInputs(queries, weights, keys, top_k) if keys else None
        return rig.ops.sparse_attention(
            x, sinks, window, rope, batch, norm_epsilon=0, compressed=compressed, indexer=indexer
        )

    positive = (1 + rig.floats(8, index_heads * width).abs() for width in (index_dim, 1))
    yield rig.run(forward, seqs, heads * block[3], *positive)


# ---- Sampling ----


def sample(*_: object) -> Check:
    return Check(_sample)


def _sample(rig: _Rig) -> Iterator[Tensor]:
    logits, column = 2 * rig.floats(7, 1000), partial(torch.tensor, device=rig.ops.device)
    logits[:, ::3], logits[-1, -2] = -torch.inf, torch.nan
    params = SamplingTensors(
        positions=column([1, 2, 3, 4, 5, -1, 7], dtype=torch.int32),
        temperatures=column([0, 1.5, 2, 1, 2, 1, 1]),
        top_ks=column([0, 0, 40, 0, 300, 0, 0], dtype=torch.int32),
        top_ps=column([1, 1, 1, 0.3, 0.4, 1, 1], dtype=torch.float64),
        seeds=column([0, 1, 2, -(2**63), 4, 0, 0]),
        choices=column([0, 0, 1, 0, 0, 0, 0], dtype=torch.int32),
    )
    yield rig.ops.sample(logits, params)
