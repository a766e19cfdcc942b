"""Padded batches over shuffled blocks, for comparing kernels with their torch versions."""

import random
from dataclasses import replace
from unittest.mock import patch

import torch
from torch.nn.functional import pad

from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import (
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    NONE,
    SamplingParams,
    ScheduledSeq,
)
from disagg_worker.ops.interface import SamplingTensors
from disagg_worker.ops.table import Ops
from disagg_worker.ops.triton.split_kv import SplitKVPlanner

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


def padded(batch, tokens=3):
    """As a CUDA graph sees it: with a padded sequence and output too, and slots out of order.

    Padding has slot 0, whose blocks lie far outside any pool."""
    sequences = len(batch.slots)
    return InputBatch(
        input_ids=pad(batch.input_ids, (0, tokens), value=NONE),
        logits_indices=pad(batch.logits_indices, (0, 1), value=NONE),
        hidden_indices=pad(batch.hidden_indices, (0, tokens), value=NONE),
        first_local=batch.first_local,
        positions=pad(batch.positions, (0, tokens)),
        query_start_loc=torch.cat([batch.query_start_loc, batch.query_start_loc[-1:]]),
        slots=pad(sequences - batch.slots, (0, 1)),
        block_tables=pad(batch.block_tables.flip(1), (0, 0, 1, 0), value=2**24),
        adapters=None if batch.adapters is None else pad(batch.adapters, (0, tokens), value=NONE),
    )


def only_padding(tokens):
    """No token is real, but slot 1 still has the table that an earlier step left."""
    batch = padded(InputBatch.from_seqs([ScheduledSeq([], 0, [[0]])]), tokens)
    return replace(batch, slots=torch.ones_like(batch.slots))


def padded_batch(kernels, seqs, *, dp_rank=0, decode_query_len=1, splits=None):
    """On the device. `splits` are the split-KV counts for decode and prefill, if not the GPU's."""
    batch = padded(InputBatch.from_seqs(seqs, dp_rank))
    if splits is None:
        return Ops(kernels).upload(batch, decode_query_len)
    planner = SplitKVPlanner(len(batch.positions), len(batch.slots), decode_query_len, *splits)
    with patch.object(kernels, "attention_planner", return_value=planner):
        return Ops(kernels).upload(batch, decode_query_len)


def sampling_tensors(samplings, positions, device="cpu"):
    def column(values, dtype):
        return torch.tensor(list(values), dtype=dtype, device=device)

    def bounded(temperature):
        return temperature and min(max(temperature, MIN_TEMPERATURE), MAX_TEMPERATURE)

    return SamplingTensors(
        positions=column(positions, torch.int32),
        temperatures=column((bounded(s.temperature) for s in samplings), torch.float32),
        top_ks=column((min(s.top_k, 2**31 - 1) for s in samplings), torch.int32),
        top_ps=column((s.top_p for s in samplings), torch.float64),
        seeds=column(((s.seed + 2**63) % 2**64 - 2**63 for s in samplings), torch.int64),
        choices=column((s.choice for s in samplings), torch.int32),
    )


def assert_rows_match(actual, expected):
    error = (actual.cpu().float() - expected).abs().amax(-1) / expected.abs().amax(-1)
    assert error.max() <= ERRORS[actual.dtype]
