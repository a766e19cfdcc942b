"""Steps over shuffled blocks, for comparing the Triton kernels with the reference."""

import random
from dataclasses import replace

import torch

from disagg_api.sizes import ceil_div
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq

FP8 = torch.float8_e4m3fn
# Of each row, as a share of its largest value: a few roundings of the dtype.
ERRORS = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def shuffled_seqs(lengths, block_tokens):
    """For each (cached tokens, new tokens). Also gives the pool's blocks, of which 0 is unused."""
    counts = [ceil_div(cached + new, block_tokens) for cached, new in lengths]
    free = random.Random(0).sample(range(1, sum(counts) + 1), sum(counts))
    seqs = [
        ScheduledSeq([0] * new, cached, [[free.pop() for _ in range(count)]], SamplingParams())
        for (cached, new), count in zip(lengths, counts, strict=True)
    ]
    return seqs, sum(counts) + 1


def nan_pool(blocks, kv_heads, block_tokens, head_dim, dtype, parts=2):
    """Two layers, so that a layer's blocks do not touch."""
    return torch.full((blocks, 2, parts, kv_heads, block_tokens, head_dim), torch.nan).to(dtype)


def padded_batch(kernels, seqs, *, dp_rank=0, carriable=(), **capacity):
    """With three rows, one sequence and one output of padding."""
    fitted = kernels.fitted(seqs, dp_rank=dp_rank)
    padded = replace(
        fitted,
        rows=fitted.rows + 3,
        own_rows=fitted.own_rows + 3,
        sequences=fitted.sequences + 1,
        outputs=fitted.outputs + 1,
    )
    return kernels.upload(replace(padded, **capacity), seqs, dp_rank=dp_rank, carriable=carriable)


def assert_rows_match(actual, expected):
    error = (actual.cpu().float() - expected).abs().amax(-1) / expected.abs().amax(-1)
    assert error.max() <= ERRORS[actual.dtype]
