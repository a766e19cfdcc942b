"""DeepSeek-V4's operations in plain torch, a token at a time where they read a cache."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from disagg_worker.ops.batch import InputBatch
from disagg_worker.ops.compressed import Compressor, Gates, HyperConnection, Selection
from disagg_worker.ops.interface import FP8_MAX, KVCache, Norm, RopeTables


class _Gates(NamedTuple):
    read: Tensor
    write: Tensor
    mix: Tensor


class _Token(NamedTuple):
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

    def seen(self, compressor: Compressor) -> Tensor:
        return torch.arange((self.position + 1) // compressor.ratio)


class ReferenceCompressed:
    def gates(self, streams: Tensor, connection: HyperConnection) -> Gates:
        count, epsilon = connection.streams, connection.epsilon
        normalized = _normalize(streams.double(), connection.norm_epsilon)
        kinds = (torch.arange(len(connection.bias), device=streams.device) // count).clamp(max=2)
        products = normalized @ connection.weight.double().T
        gates = products * connection.scales[kinds] + connection.bias
        read, write, mix = gates.tensor_split([count, 2 * count], dim=1)
        mix = torch.unflatten(mix, 1, (mix.shape[1] // count, count)).softmax(2) + epsilon
        for done in range(connection.rounds):
            if done:
                mix = mix / (mix.sum(2, keepdim=True) + epsilon)
            mix = mix / (mix.sum(1, keepdim=True) + epsilon)
        return _Gates(read.sigmoid() + epsilon, 2 * write.sigmoid(), mix)

    def read_streams(self, streams: Tensor, gates: Gates) -> Tensor:
        read = cast(_Gates, gates).read
        return (read[:, :, None] * torch.unflatten(streams, 1, (read.shape[1], -1))).sum(1).float()

    def write_streams(self, streams: Tensor, gates: Gates, result: Tensor) -> Tensor:
        _, write, mix = cast(_Gates, gates)
        mixed = mix.mT @ torch.unflatten(streams.double(), 1, (write.shape[1], -1))
        return (mixed + write[:, :, None] * result[:, None]).flatten(1).float()

    def cache_rows(
        self, x: Tensor, norm: Norm, rope: RopeTables, window: KVCache, batch: InputBatch
    ) -> None:
        rows = _normalize(x.double(), norm.epsilon) * norm.weight
        for token in _tokens(batch):
            token.write(window, token.position, _turn(rows[token.row], rope, token.position))

    def compress(
        self, x: Tensor, compressor: Compressor, rope: RopeTables, batch: InputBatch
    ) -> None:
        ratio, norm = compressor.ratio, compressor.norm
        for token in _tokens(batch):
            token.write(compressor.tail, token.position, x[token.row])
            if (token.position + 1) % ratio == 0:
                first = token.position + 1 - ratio
                row = _normalize(_pool(token, compressor, first), norm.epsilon) * norm.weight
                token.write(compressor.rows, first // ratio, _turn(row, rope, first))

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        keys: Compressor,
        rope: RopeTables,
        batch: InputBatch,
        *,
        count: int,
    ) -> list[Tensor]:
        heads = torch.unflatten(queries.double(), 1, (weights.shape[1], -1))
        selection = []
        for token in _tokens(batch):
            turned = _turn(heads[token.row], rope, token.position)
            matches = (turned @ token.read(keys.rows, token.seen(keys)).T).relu()
            scores = (weights[token.row].double() @ matches).float()
            selection.append(scores.argsort(descending=True, stable=True)[:count])
        return selection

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
        heads = _normalize(torch.unflatten(queries.double(), 1, (len(sinks), -1)), norm_epsilon)
        out = torch.empty_like(heads)
        for token in _tokens(batch):
            row, position = token.row, token.position
            recent = torch.arange(window.attention_window.first_read(position), position + 1)
            entries = token.read(window, recent)
            if pooled is not None:
                top_k = cast(list[Tensor] | None, selection)
                older = token.seen(pooled) if top_k is None else top_k[row]
                entries = torch.cat([entries, token.read(pooled.rows, older)])
            scores = _turn(heads[row], rope, position) @ entries.T * heads.shape[2] ** -0.5
            shares = torch.cat([scores, sinks[:, None]], dim=1).softmax(1)[:, :-1]
            out[row] = _turn(shares @ entries, rope, position, back=True)
        return out.flatten(1).float()


def _tokens(batch: InputBatch) -> Iterator[_Token]:
    starts, tables = batch.row_starts.tolist(), torch.from_numpy(batch.block_tables).long()
    for sequence in range(len(starts) - 1):
        for row in range(starts[sequence], starts[sequence + 1]):
            yield _Token(row, int(batch.positions[row]), tables[:, sequence])


def _pool(token: _Token, compressor: Compressor, first: int) -> Tensor:
    def group(start: int) -> Tensor:
        """[values or scores, token, feature]"""
        entries = token.read(compressor.tail, torch.arange(start, start + compressor.ratio))
        values, scores = entries.chunk(2, dim=1)
        return torch.stack([values, scores + compressor.bias])

    width = compressor.rows.data.shape[-1]
    members = group(first)[..., -width:]
    if compressor.overlaps and first:
        members = torch.cat([group(first - compressor.ratio)[..., :width], members], dim=1)
    return (members[0] * members[1].softmax(0)).sum(0)


def _normalize(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)


def _turn(x: Tensor, rope: RopeTables, position: int, *, back: bool = False) -> Tensor:
    cos, sin = rope.cos[position], -rope.sin[position] if back else rope.sin[position]
    plain = x.shape[-1] - 2 * len(cos)
    even, odd = x[..., plain::2], x[..., plain + 1 :: 2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return torch.cat([x[..., :plain], turned.flatten(-2)], dim=-1)
