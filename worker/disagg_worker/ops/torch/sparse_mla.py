"""DeepSeek Sparse Attention (DSA): an indexer's top-k tokens, and MLA over only those.

The indexer is DeepSeek-V4's with a key for every token, so its RoPE is interleaved and last.

Picks are a token's int32 positions, ascending. They are viewed in the activations' dtype, so that
they are recorded and sent like any activation. Those past the tokens that it sees are unset.
"""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import KVCache, KvScales, LayerNorm, RopeTables
from disagg_worker.ops.torch.deepseek_v4 import best_rows, rotate, tokens_of


def cache_index_keys(
    x: Tensor, norm: LayerNorm, rope: RopeTables, keys: KVCache, batch: InputBatch
) -> None:
    """Normalizes and rotates each token's key, and caches it."""
    rows = layer_norm(x.double(), x.shape[1:], eps=norm.epsilon) * norm.weight + norm.bias
    for token in tokens_of(batch):
        token.write(keys, token.position, rotate(rows[token.row], rope, token.position))


def select_tokens(
    queries: Tensor,
    weights: Tensor,
    keys: KVCache,
    rope: RopeTables,
    batch: InputBatch,
    *,
    top_k: int,
) -> Tensor:
    """Picks the `top_k` tokens with the highest sum, over heads, of
    `weight * relu(rotated query . key)`. Earlier tokens win ties."""
    picks = queries.new_zeros((len(queries), top_k), dtype=torch.int32)
    for token in tokens_of(batch):
        heads = queries[token.row].double().view(weights.shape[1], -1)
        seen = token.read(keys, token.span(0, token.position + 1))
        best = best_rows(rotate(heads, rope, token.position), weights[token.row], seen, top_k)
        picks[token.row, : len(best)] = best.sort().values
    return picks.view(queries.dtype)


def sparse_mla_attention(
    queries: Tensor,
    picks: Tensor,
    cache: KVCache,
    batch: InputBatch,
    *,
    scale: float,
    kv_lora_rank: int,
) -> Tensor:
    """`mla_attention` over each token's picks."""
    heads = torch.unflatten(queries.double(), 1, (-1, cache.data.shape[-1]))
    out = heads.new_zeros(*heads.shape[:2], kv_lora_rank)
    for token in tokens_of(batch):
        positions = picks[token.row].view(torch.int32)[: token.position + 1]
        entries = token.read(cache, positions) * (cache.scales or KvScales()).key
        shares = (heads[token.row] @ entries.T * scale).softmax(1)
        out[token.row] = shares @ entries[:, :kv_lora_rank]
    return out.flatten(1).to(queries.dtype)
