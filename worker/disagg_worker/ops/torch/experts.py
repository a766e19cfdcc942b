"""Routing rows to experts, and running the experts that are here."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import softplus

from disagg_worker.ops.batch import InputBatch
from disagg_worker.ops.interface import (
    ExpertWeights,
    MoEGate,
    PackedExperts,
    PackedWeight,
    Routes,
    Weight,
)
from disagg_worker.ops.torch.matrices import activate, added, copy_of, multiply

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: softplus(logits).sqrt(),
}
# Keeps the weights finite where every chosen score has underflowed to zero.
_LEAST_SUM = 1e-20


class Picks(NamedTuple):
    """Each is [row, chosen]."""

    experts: Tensor
    weights: Tensor


class ExpertOperations:
    def pack_experts(self, experts: range, read: Callable[[int], ExpertWeights]) -> PackedExperts:
        held = [ExpertWeights(*map(copy_of, read(expert))) for expert in experts]
        width, hidden = held[0].gate.shape
        gate_up = [(expert.gate, expert.up) for expert in held]
        return PackedExperts(
            experts.start,
            PackedWeight(width, hidden, gate_up, gated=True, count=len(held)),
            PackedWeight(hidden, width, [expert.down for expert in held], count=len(held)),
        )

    def route(self, x: Tensor, router: MoEGate, batch: InputBatch) -> Picks:
        scores = _SCORES[router.score](multiply(x, cast("Weight", router.weight.data))).float()
        if router.by_token is None:
            picked = _pick(scores if router.bias is None else scores + router.bias, router)
        else:
            picked = router.by_token[torch.from_numpy(batch.tokens).long()].long()
        weights = scores.gather(1, picked).double()
        if router.normalize:
            weights /= weights.sum(1, keepdim=True) + _LEAST_SUM
        return Picks(picked, (weights * router.scale).float())

    def experts(
        self,
        x: Tensor,
        routes: Routes,
        experts: PackedExperts,
        *,
        weigh_input: bool = False,
        limit: float | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        picks = cast(Picks, routes)
        gate_ups = cast("list[tuple[Weight, Weight]]", experts.gate_up.data)
        downs = cast("list[Weight]", experts.down.data)
        result = torch.zeros(len(x), experts.down.rows, dtype=torch.float64)
        for index, ((gate, up), down) in enumerate(zip(gate_ups, downs, strict=True)):
            rows, places = torch.where(picks.experts == experts.first + index)
            if len(rows):
                weights = picks.weights[rows, places, None].double()
                inputs = x[rows] * weights if weigh_input else x[rows]
                out = multiply(activate(multiply(inputs, gate), multiply(inputs, up), limit), down)
                result.index_add_(0, rows, out if weigh_input else out * weights)
        return added(result, add)


def _pick(merits: Tensor, router: MoEGate) -> Tensor:
    if router.groups > 1:
        grouped = torch.unflatten(merits, 1, (router.groups, -1))
        best = _best(grouped.topk(2).values.sum(-1), router.kept_groups)
        kept = torch.zeros(grouped.shape[:2], dtype=torch.bool).scatter(1, best, True)
        merits = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    return _best(merits, router.top_k)


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count]
