"""A step of a transformers model, with its attention over the paged KV cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from disagg_worker.layers.context import ForwardContext
from disagg_worker.models.transformers_backend.hooks import AttentionCall, forward


def paged_forward(model: Any, ctx: ForwardContext, after_kv: Callable[[int], None]) -> Tensor:
    ops, batch = ctx.ops, ctx.batch

    def attend(call: AttentionCall) -> Tensor:
        cache = ctx.cache(call.layer)
        heads, kv_heads, width = call.queries.shape[1], call.keys.shape[1], cache.data.shape[-1]
        parts = (call.queries, call.keys, call.values)
        qkv = torch.cat([_widened(each[0].transpose(0, 1), width) for each in parts], dim=1)
        queries = ops.rope_and_cache(qkv.flatten(1).to(ops.backend.dtype), None, cache, batch)
        after_kv(call.layer + 1)
        run = ops.attention
        if ops.long_prompts.takes(batch, cache, (heads, kv_heads, width, width)):
            run = ops.long_prompts.gqa
        out = run(queries, cache, batch, scale=call.scale).view(1, -1, heads, width)
        return out[..., : call.values.shape[-1]].to(call.queries.dtype).contiguous()

    # Padding is -1.
    ids, outputs = (each.long().clamp(min=0) for each in (batch.input_ids, batch.logits_indices))
    return forward(model, attend, ids, batch.positions.long(), outputs).float()


def _widened(heads: Tensor, width: int) -> Tensor:
    return heads if heads.shape[-1] == width else pad(heads, (0, width - heads.shape[-1]))
