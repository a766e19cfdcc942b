"""Mixture of experts: top-k routing, and this rank's experts."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import softplus

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import (
    BiasedExperts,
    ExpertWeights,
    MoEGate,
    PackedExperts,
    PackedWeight,
    Weight,
)
from disagg_worker.ops.quantized import sharing_inputs
from disagg_worker.ops.torch.linear import added, copy_to, multiply, swiglu

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: softplus(logits).sqrt(),
}
# Keeps the weights finite where every chosen score has underflowed to zero.
_LEAST_SUM = 1e-20


def pack_experts(
    experts: range, read: Callable[[int], ExpertWeights], *, device: torch.device
) -> PackedExperts:
    """Reads one at a time, so that no second copy of them all exists. They have one format."""
    held = [ExpertWeights(*(copy_to(part, device) for part in read(each))) for each in experts]
    width, hidden = held[0].gate.shape
    inward = sharing_inputs([part for expert in held for part in (expert.gate, expert.up)])
    gate_up = list(zip(inward[::2], inward[1::2], strict=True))
    down = sharing_inputs([expert.down for expert in held])
    return PackedExperts(
        experts.start,
        PackedWeight(width, hidden, gate_up, gated=True, count=len(held)),
        PackedWeight(hidden, width, down, count=len(held)),
    )


def moe(
    x: Tensor,
    logits: Tensor,
    gate: MoEGate,
    experts: PackedExperts,
    batch: InputBatch,
    *,
    weigh_input: bool = False,
    limit: float | None = None,
    biased: BiasedExperts | None = None,
    add: Tensor | None = None,
) -> Tensor:
    """`add`, which it may overwrite, plus `weight * expert(x)` for each routed expert that is on
    this rank. With `weigh_input` that is `expert(weight * x)`. Hash routing needs all tokens."""
    picked, shares = route(logits, gate, batch)
    gate_ups = cast("list[tuple[Weight, Weight]]", experts.gate_up.data)
    downs = cast("list[Weight]", experts.down.data)
    result = x.new_zeros(len(x), experts.down.rows, dtype=torch.float64)
    for index, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
        rows, places = torch.where(picked == experts.first + index)
        if len(rows):
            weights = shares[rows, places, None].double()
            inputs = x[rows] * weights if weigh_input else x[rows]
            opening, up = (multiply(inputs, part) for part in gate_up)
            if biased:
                bias = biased.gate_up[index]
                inner = swiglu(opening + bias[::2], up + bias[1::2], limit, biased.alpha, 1)
            else:
                inner = swiglu(opening, up, limit)
            out = multiply(inner, down)
            if biased and biased.down is not None:
                out += biased.down[index]
            result.index_add_(0, rows, out if weigh_input else out * weights)
    return added(result, add, x.dtype)


def route(logits: Tensor, gate: MoEGate, batch: InputBatch) -> tuple[Tensor, Tensor]:
    """Returns the [token, top_k] experts, and their weights."""
    scores = _SCORES[gate.score](logits.double()).float()
    if gate.by_token is None:
        picked = _pick(scores if gate.bias is None else scores + gate.bias, gate)
    else:
        picked = gate.by_token[batch.input_ids].long()
    weights = scores.gather(1, picked).double()
    if gate.normalize:
        weights /= weights.sum(1, keepdim=True) + _LEAST_SUM
    return picked, (weights * gate.scale).float()


def _pick(merits: Tensor, gate: MoEGate) -> Tensor:
    if gate.groups > 1:
        grouped = torch.unflatten(merits, 1, (gate.groups, -1))
        best = _best(grouped.topk(2).values.sum(-1), gate.kept_groups)
        kept = grouped.new_zeros(grouped.shape[:2], dtype=torch.bool).scatter(1, best, True)
        merits = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    return _best(merits, gate.top_k)


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count]
