"""LoRA's kernels against torch, for any mix of adapters."""

import pytest
import torch

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.adapters import LoraLimits
from disagg_worker.core.sequence import NONE, SamplingParams, ScheduledSeq
from disagg_worker.ops.checks import TOLERANCES
from disagg_worker.ops.interface import TokenSet
from disagg_worker.ops.lora import LoraPair, LoraWeights
from disagg_worker.ops.torch.lora import add_lora

# For each slot's parts. The last slot is never filled.
RANKS = [(20, 4, 9), (1, 0, 16), (0, 0, 3)]
DECODE = [(1, slot) for slot in (2, NONE, 0, 1, 0, 2, 1) * 3]
PROMPTS = [(1, 1), (20, 0), (240, NONE), (5, 2)]


@pytest.mark.parametrize(
    ("seqs", "rows", "columns", "widths"),
    [
        (DECODE, TokenSet.ALL, 600, (272, 32, 48)),
        (PROMPTS, TokenSet.ALL, 300, (7, 1, 30)),
        (PROMPTS, TokenSet.OUTPUTS, 2400, (16, 16, 16)),
    ],
    ids=["decode", "prompts", "outputs"],
)
def test_each_row_gets_its_own_adapters_term(kernels, dtype, seqs, rows, columns, widths):
    weights = LoraWeights.empty(kernels, dtype, LoraLimits(4, 24), columns, widths)
    weights.a.fill_(torch.nan)
    weights.b.fill_(torch.nan)
    for slot, ranks in enumerate(RANKS):
        pairs = [
            LoraPair(torch.randn(r, columns) / columns**0.5, torch.randn(w, r), 1 / r)
            if r
            else None
            for r, w in zip(ranks, widths, strict=True)
        ]
        for place, values in weights.writes(slot, pairs):
            place.copy_(values)
    scheduled = [ScheduledSeq([0] * n, 0, [[0]], SamplingParams(), adapter=s) for n, s in seqs]
    batch = InputBatch.from_seqs(scheduled).to(kernels.device)
    slots = batch.adapters if rows == TokenSet.ALL else batch.output_adapters
    x, out = (torch.randn(len(slots), n).to(kernels.device, dtype) for n in (columns, sum(widths)))
    # One request's failure must stay its own.
    x[0] = torch.nan
    expected = add_lora(x, out.clone(), weights, batch, rows)[1:].float()
    actual = kernels.add_lora(x, out.clone(), weights, batch, rows)
    assert (actual[1:] - expected).abs().max() <= TOLERANCES[dtype] * expected.abs().max()
    assert torch.equal(actual[slots == NONE], out[slots == NONE])
