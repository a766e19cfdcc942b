"""Tests a loaded model for the two things that serving it rests on.

1. Its attention is plain softmax attention, which is what the paged kernels compute.
2. Outside attention, a token depends only on its own id and position. Chunks, mixed batches and
   cached prefixes then change nothing.

A comparison of whole passes would drown in 16-bit rounding. So the first is tested in float32 on
each layer's real inputs, and the second by replaying attention's results, so that no error grows
from one token to the next.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from disagg_worker.models.transformers_backend import TransformersModel
from disagg_worker.models.transformers_backend.hooks import AttentionCall, UnsupportedError, forward

TOKENS = 32
_FLOAT32_ERROR = 1e-3
# Scores can reach thousands, and their rounding is then no longer small in the softmax.
_ATTENTION_ERROR = 5e-3


class _Trial(NamedTuple):
    # Whether the tokens that move to the context's end also get other ids.
    new_ids: bool
    # This share of the other tokens must stay within the error.
    share: float
    error_in_16_bits: float


# New ids change how many tokens each expert gets, and so its rounding and then some routing.
_TRIALS = (_Trial(False, 0.9, 0.02), _Trial(True, 0.5, 0.2))


class _Pass(NamedTuple):
    # Each layer's queries, keys and values, as [token, feature].
    inputs: list[Tensor]
    attended: list[Tensor]
    logits: Tensor


def verify(model: Any, described: TransformersModel) -> None:
    random, count = torch.Generator().manual_seed(0), min(TOKENS, described.max_positions)
    ids, new_ids = torch.randint(described.vocab_size, (2, count), generator=random)
    alone = _run_alone(model, described, ids.to(model.device))
    for trial in _TRIALS:
        order = torch.randperm(count, generator=random)
        moved = torch.arange(count) % 4 == 0
        positions = torch.where(moved, described.max_positions - 1, order)
        mixed_ids = torch.where(moved & trial.new_ids, new_ids, ids[order])
        mixed = _run_mixed(
            model, alone, *(x.to(model.device) for x in (mixed_ids, positions, order))
        )
        most = _FLOAT32_ERROR if model.dtype == torch.float32 else trial.error_in_16_bits
        pairs = zip([*mixed.inputs, mixed.logits], [*alone.inputs, alone.logits], strict=True)
        for layer, (found, expected) in enumerate(pairs):
            if _errors(found, expected[order]).cpu()[~moved].quantile(trial.share) > most:
                where = f"attention layer {layer}" if layer < len(alone.inputs) else "the head"
                raise UnsupportedError(
                    f"a token's input to {where} depends on more than its id, its position and "
                    "attention (as with a convolution, experts of limited capacity, or positions "
                    "that the model numbers or scales by itself)"
                )


def _run_alone(model: Any, described: TransformersModel, ids: Tensor) -> _Pass:
    """Runs one prompt as transformers would, with the model's own eager attention."""
    inputs, attended = [], []
    index = torch.arange(len(ids), device=ids.device)
    distance = index[:, None] - index

    def attend(call: AttentionCall) -> Tensor:
        window = described.attention_layers[call.layer].window or len(ids)
        mask = torch.where((distance >= 0) & (distance < window), 0.0, -torch.inf)[None, None]
        qkv = [each.float() for each in (call.queries, call.keys, call.values)]
        eager = sys.modules[type(call.module).__module__].eager_attention_forward
        own: Tensor = eager(call.module, *qkv, mask, **call.options)[0]
        queries, keys, values = qkv
        plain = scaled_dot_product_attention(
            queries, keys, values, mask, scale=call.scale, enable_gqa=True
        )
        if _errors(_by_token(plain), own[0].flatten(1)).quantile(0.9) > _ATTENTION_ERROR:
            raise UnsupportedError(f"attention layer {call.layer} is not plain softmax attention")
        inputs.append(_inputs(call))
        attended.append(own.to(call.queries.dtype))
        return attended[-1].clone()

    return _Pass(inputs, attended, forward(model, attend, ids, None, index))


def _run_mixed(model: Any, alone: _Pass, ids: Tensor, positions: Tensor, order: Tensor) -> _Pass:
    """Runs the prompt's tokens in another order, among others, as a step would."""
    inputs = []

    def attend(call: AttentionCall) -> Tensor:
        inputs.append(_inputs(call))
        return alone.attended[call.layer][:, order]

    every = torch.arange(len(ids), device=ids.device)
    return _Pass(inputs, [], forward(model, attend, ids, positions, every))


def _inputs(call: AttentionCall) -> Tensor:
    return torch.cat([_by_token(each) for each in (call.queries, call.keys, call.values)], dim=1)


def _by_token(heads: Tensor) -> Tensor:
    return heads[0].transpose(0, 1).flatten(1)


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Returns each token's relative error."""
    found, expected = found.float(), expected.float()
    if not expected.isfinite().all():
        raise UnsupportedError(
            "it gives values that are not finite, so its weights are damaged or need another "
            "model.dtype"
        )
    errors: Tensor = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    return errors.nan_to_num(nan=1.0, posinf=1.0)
