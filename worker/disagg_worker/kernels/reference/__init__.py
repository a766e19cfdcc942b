"""The kernels in plain torch: the oracle for every other back end.

Each operation computes in float64 and rounds once to float32. Torch's order of summation varies
with the batch, but that rounding hides the difference in all but about one value in 10^8.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu

from disagg_worker.kernels.interface import FP8_MAX, Batch, Forward, KvScales, Matrix, Norm, Rope

# Weights are widened, and queries scored, this many rows at a time, to bound the memory in use.
_SLICE_ROWS = 256


class ReferenceKernels:
    name = "reference"
    device = torch.device("cpu")

    def pack(self, weight: Tensor) -> Matrix:
        return Matrix(weight.shape[0], weight.shape[1], weight.clone())

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return Matrix(gate.shape[0], gate.shape[1], torch.stack([gate, up]), gated=True)

    def compile(self, forward: Forward, *, max_rows: int, max_outputs: int) -> Forward:
        return forward

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        return table.data.index_select(0, torch.from_numpy(batch.tokens)).float()

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _normalize(x.double(), norm).float()

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, add: Tensor | None = None
    ) -> Tensor:
        result = _multiply(x, weight.data)
        for term in (bias, add):
            if term is not None:
                result += term
        return result.float()

    def gated_linear(self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None) -> Tensor:
        gate, up = (_multiply(x, part) for part in weight.data)
        if bias is not None:
            gate, up = gate + bias[0], up + bias[1]
        return (silu(gate) * up).float()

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
        _, _, kv_heads, block_tokens, head_dim = cache.shape
        heads = qkv.double().reshape(len(qkv), -1, head_dim)
        queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        positions = torch.from_numpy(batch.positions).long()
        keys = _rotate(_normalize(keys, key_norm), rope, positions)
        entries = torch.stack([keys, values], dim=1) / _factors(scales)
        if cache.dtype == torch.float8_e4m3fn:
            entries = entries.clamp(-FP8_MAX, FP8_MAX)
        entries = entries.float().to(cache.dtype)
        for rows, table in _sequences(batch):
            blocks, slots = table[positions[rows] // block_tokens], positions[rows] % block_tokens
            cache[blocks, :, :, slots] = entries[rows]
        return _rotate(_normalize(queries, query_norm), rope, positions).flatten(1).float()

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
        _, _, kv_heads, block_tokens, head_dim = cache.shape
        grouped = queries.double().reshape(len(queries), kv_heads, -1, head_dim) * scale
        positions = torch.from_numpy(batch.positions).long()
        results = []
        for rows, table in _sequences(batch):
            end = int(positions[rows][-1]) + 1
            reach = window or end
            context = torch.arange(max(int(positions[rows][0]) - reach + 1, 0), end)
            entries = cache[table[context // block_tokens], :, :, context % block_tokens]
            keys, values = (entries.double() * _factors(scales)).unbind(1)
            for part in torch.split(rows, _SLICE_ROWS):
                scores = torch.einsum("rhgd,thd->hgrt", grouped[part], keys)
                ages = positions[part, None] - context
                scores.masked_fill_((ages < 0) | (ages >= reach), -torch.inf)
                results.append(torch.einsum("hgrt,thd->rhgd", scores.softmax(-1), values))
        return torch.cat(results).flatten(1).float()

    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        return x.index_select(0, torch.from_numpy(batch.output_rows))


def _sequences(batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sequence's rows and block table."""
    starts = batch.row_starts.tolist()
    for index, table in enumerate(torch.from_numpy(batch.block_tables).long()):
        yield torch.arange(starts[index], starts[index + 1]), table


def _factors(scales: KvScales | None) -> Tensor:
    """For entries of [token, key or value, head, head dimension]."""
    scales = scales or KvScales()
    return torch.tensor([scales.key, scales.value], dtype=torch.float64)[:, None, None]


def _multiply(x: Tensor, weight: Tensor) -> Tensor:
    x = x.double()
    return torch.cat([x @ part.double().T for part in torch.split(weight, _SLICE_ROWS)], dim=1)


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def _rotate(heads: Tensor, rope: Rope, positions: Tensor) -> Tensor:
    cos, sin = rope.cos[positions, None], rope.sin[positions, None]
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
