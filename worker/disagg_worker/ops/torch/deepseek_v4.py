"""DeepSeek-V4's hyper-connections (mHC), KV compression and sparse attention.

The residual is several streams side by side. Attention reads one row for each recent token, and one
compressed row for each group of earlier tokens; a row is both key and value. RoPE is interleaved
(GPT-J style), over the last features only.

No operation keeps state outside its caches, and each cached row follows from the tokens up to its
last one. So a chunk may end anywhere, and a rejected draft's rows are simply written again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import (
    FP8_MAX,
    Compressor,
    HyperConnection,
    IndexerInputs,
    KVCache,
    Norm,
    RopeTables,
)


def hc_gates(streams: Tensor, connection: HyperConnection) -> Tensor:
    """Returns each token's float32 [read | write | mix] gates."""
    count, epsilon = connection.streams, connection.epsilon
    normalized = _normalize(streams.double(), connection.norm_epsilon)
    kinds = (torch.arange(len(connection.bias), device=streams.device) // count).clamp(max=2)
    gates = normalized @ connection.weight.double().T * connection.scales[kinds] + connection.bias
    read, write, mix = gates.tensor_split([count, 2 * count], dim=1)
    mix = torch.unflatten(mix, 1, (mix.shape[1] // count, count)).softmax(2) + epsilon
    for done in range(connection.rounds):  # Sinkhorn's iteration.
        if done:
            mix = mix / (mix.sum(2, keepdim=True) + epsilon)
        mix = mix / (mix.sum(1, keepdim=True) + epsilon)
    return torch.cat([read.sigmoid() + epsilon, 2 * write.sigmoid(), mix.flatten(1)], 1).float()


def hc_read(streams: Tensor, gates: Tensor, count: int) -> Tensor:
    """Returns the weighted sum of the `count` streams."""
    weighted = gates[:, :count, None].double() * torch.unflatten(streams, 1, (count, -1))
    return weighted.sum(1).to(streams.dtype)


def hc_write(streams: Tensor, gates: Tensor, result: Tensor) -> Tensor:
    """Returns the streams mixed with each other, each plus its share of `result`."""
    count = streams.shape[1] // result.shape[1]
    _, write, mix = gates.double().tensor_split([count, 2 * count], dim=1)
    mixed = mix.view(-1, count, count).mT @ torch.unflatten(streams.double(), 1, (count, -1))
    return (mixed + write[:, :, None] * result[:, None]).flatten(1).to(streams.dtype)


def cache_window(
    x: Tensor, norm: Norm, rope: RopeTables, window: KVCache, batch: InputBatch
) -> None:
    """Normalizes and rotates each token's row, and writes it to the sliding window."""
    rows = _normalize(x.double(), norm.epsilon) * norm.weight
    for token in tokens_of(batch):
        token.write(window, token.position, rotate(rows[token.row], rope, token.position))


def compress(x: Tensor, compressor: Compressor, rope: RopeTables, batch: InputBatch) -> None:
    """Writes `x` to the tail, and then the compressed row of each group that ends in the batch."""
    ratio, norm = compressor.ratio, compressor.norm
    for token in tokens_of(batch):
        token.write(compressor.tail, token.position, x[token.row])
        if (token.position + 1) % ratio == 0:
            first = token.position + 1 - ratio
            row = _normalize(_pool(token, compressor, first), norm.epsilon) * norm.weight
            token.write(compressor.rows, first // ratio, rotate(row, rope, first))


def sparse_attention(
    queries: Tensor,
    sinks: Tensor,
    window: KVCache,
    rope: RopeTables,
    batch: InputBatch,
    *,
    norm_epsilon: float,
    compressed: Compressor | None = None,
    indexer: IndexerInputs | None = None,
) -> Tensor:
    """One softmax over the window, the compressed rows (all, or the indexer's) and a float32 sink.

    Each query is normalized without a weight, rotated and scaled. The result is rotated back."""
    heads = _normalize(torch.unflatten(queries.double(), 1, (len(sinks), -1)), norm_epsilon)
    out = torch.zeros_like(heads)
    for token in tokens_of(batch):
        row, position = token.row, token.position
        first = window.attention_window.first_read(position)
        entries = token.read(window, token.span(first, position + 1))
        if compressed is not None:
            older = token.seen(compressed) if indexer is None else _select(token, indexer, rope)
            entries = torch.cat([entries, token.read(compressed.rows, older)])
        scores = rotate(heads[row], rope, position) @ entries.T * heads.shape[2] ** -0.5
        shares = torch.cat([scores, sinks[:, None]], dim=1).softmax(1)[:, :-1]
        out[row] = rotate(shares @ entries, rope, position, back=True)
    return out.flatten(1).to(queries.dtype)


class Token(NamedTuple):
    row: int
    position: int
    tables: Tensor

    def read(self, cache: KVCache, entries: Tensor) -> Tensor:
        rows = cache.data.shape[3]
        blocks = self.tables[cache.group, entries // rows]
        return cache.data[blocks, 0, 0, entries % rows].double()

    def write(self, cache: KVCache, entry: int, values: Tensor) -> None:
        block, slot = divmod(entry, cache.data.shape[3])
        if cache.data.dtype == torch.float8_e4m3fn:
            values = values.clamp(-FP8_MAX, FP8_MAX)
        cache.data[self.tables[cache.group, block], 0, 0, slot] = values.float().to(
            cache.data.dtype
        )

    def span(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self.tables.device)

    def seen(self, compressor: Compressor) -> Tensor:
        """The compressed rows whose tokens all come before it, or are itself."""
        return self.span(0, (self.position + 1) // compressor.ratio)


def tokens_of(batch: InputBatch) -> Iterator[Token]:
    positions = batch.positions.tolist()
    for rows, tables in batch.sequences():
        yield from (Token(row, positions[row], tables) for row in rows)


def best_rows(heads: Tensor, weights: Tensor, keys: Tensor, top_k: int) -> Tensor:
    """The lightning indexer's choice among `keys`, for one token's rotated query heads."""
    scores = weights.double() @ (heads @ keys.T).relu()
    return scores.float().argsort(descending=True, stable=True)[:top_k]


def _select(token: Token, indexer: IndexerInputs, rope: RopeTables) -> Tensor:
    weights = indexer.weights[token.row]
    heads = rotate(indexer.queries[token.row].double().view(len(weights), -1), rope, token.position)
    keys = token.read(indexer.keys.rows, token.seen(indexer.keys))
    return best_rows(heads, weights, keys, indexer.top_k)


def _pool(token: Token, compressor: Compressor, first: int) -> Tensor:
    def group(start: int) -> Tensor:
        """[values or scores, token, feature]"""
        entries = token.read(compressor.tail, token.span(start, start + compressor.ratio))
        values, scores = entries.chunk(2, dim=1)
        return torch.stack([values, scores + compressor.bias])

    width = compressor.rows.data.shape[-1]
    members = group(first)[..., -width:]
    if compressor.overlaps and first:
        members = torch.cat([group(first - compressor.ratio)[..., :width], members], dim=1)
    return (members[0] * members[1].softmax(0)).sum(0)


def _normalize(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)


def rotate(x: Tensor, rope: RopeTables, position: int, *, back: bool = False) -> Tensor:
    cos, sin = rope.cos[position], -rope.sin[position] if back else rope.sin[position]
    plain = x.shape[-1] - 2 * len(cos)
    even, odd = x[..., plain::2], x[..., plain + 1 :: 2]
    rotated = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return torch.cat([x[..., :plain], rotated.flatten(-2)], dim=-1)
