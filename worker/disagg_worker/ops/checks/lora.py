"""Checks of LoRA's operations."""

from collections.abc import Iterator

from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.adapters import LoraLimits
from disagg_worker.core.sequence import NONE, SamplingParams, ScheduledSeq
from disagg_worker.ops.checks.rig import Check, Rig, prompt
from disagg_worker.ops.interface import TokenSet
from disagg_worker.ops.lora import LoraPair, LoraWeights


def add_lora(
    x: Tensor, out: Tensor, weights: LoraWeights, batch: InputBatch, rows: TokenSet
) -> Check:
    _, _, max_rank, columns = weights.a.shape
    return Check(_add_lora, weights.a.dtype, (max_rank, columns, weights.widths))


def _add_lora(rig: Rig, max_rank: int, columns: int, widths: tuple[int, ...]) -> Iterator[Tensor]:
    ops = rig.ops
    weights = LoraWeights.empty(ops.backend, rig.dtype, LoraLimits(3, max_rank), columns, widths)
    # The second slot has had a larger adapter, and its present one leaves the second part alone.
    for slot, rank, skipped in ((0, max_rank, None), (2, max_rank, None), (2, 3, 1)):
        pairs = [
            LoraPair(rig.weight(rank, columns), rig.weight(width, rank), 0.5 + part)
            if part != skipped
            else None
            for part, width in enumerate(widths)
        ]
        for place, values in weights.writes(slot, pairs):
            place.copy_(values)

    def forward(batch: InputBatch, x: Tensor, out: Tensor) -> Tensor:
        return ops.add_lora(x, out, weights, batch, TokenSet.ALL)

    seqs = [
        ScheduledSeq([0] * tokens, 0, [[0]], SamplingParams(), adapter=slot)
        for tokens, slot in ((1, 2), (2, NONE), (2, 0), (14, 2))
    ]
    yield rig.run(forward, seqs, columns, sum(widths))


def silu_and_mul(gate_up: Tensor, limit: float | None) -> Check:
    return Check(_silu_and_mul, sizes=(gate_up.shape[1], limit))


def _silu_and_mul(rig: Rig, width: int, limit: float | None) -> Iterator[Tensor]:
    gate_up = rig.floats(3, width) * (limit or 1)
    yield rig.run(lambda _, x: rig.ops.silu_and_mul(x, limit), prompt(3), gate_up)
