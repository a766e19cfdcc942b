"""Within one path, a logit has the same bits however its step was put together."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import bfloat16, float32

from disagg_worker.core.layout import blocks_for
from disagg_worker.core.plan import Chunk, Sampling
from disagg_worker.kernels.interface import Batch
from disagg_worker.kernels.self_check import Probe

PROMPTS = [random.Random(length).choices(range(101), k=length) for length in (290, 129, 17, 1)]


def every_logit(kernels, probe, rng, chunk_sizes, *, together):
    """The bits of each prompt's logits at every position, over a shuffled pool of random bits."""
    pool = probe.empty_pool()
    garbage = pool.view(torch.uint8)[::2]  # The other blocks keep their NaN.
    garbage.random_(generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    run = probe.compile(kernels, pool)
    free = rng.sample(range(len(pool)), len(pool))
    tables = [[free.pop() for _ in range(blocks_for(len(p), probe.block_tokens))] for p in PROMPTS]
    logits = [[] for _ in PROMPTS]
    while waiting := [i for i, prompt in enumerate(PROMPTS) if len(logits[i]) < len(prompt)]:
        chosen = rng.sample(waiting, rng.randint(1, len(waiting)) if together else 1)
        chunks = []
        for i in chosen:
            start = len(logits[i])
            tokens = PROMPTS[i][start : start + rng.choice(chunk_sizes)]
            chunks.append(Chunk(tokens, start, tables[i]))
        batch = Batch.from_chunks(chunks)
        batch = replace(batch, output_rows=np.arange(len(batch.tokens), dtype=np.int32))
        parts = run(batch).clone().split([len(chunk.tokens) for chunk in chunks])
        for i, part in zip(chosen, parts, strict=True):
            logits[i] += part
    result = torch.stack([row for rows in logits for row in rows])
    assert result.isfinite().all()
    return result.view(torch.int32)


@pytest.mark.parametrize("kv_dtype", [float32, bfloat16])
@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_logits_ignore_batch_chunks_blocks_threads_and_unused_slots(make_kernels, dtype, kv_dtype):
    probe = Probe(dtype, kv_dtype, heads=4, head_dim=36, max_tokens=1280)
    whole = every_logit(make_kernels(1), probe, random.Random(0), [1000], together=False)
    for threads, block_tokens, chunk_sizes in (
        (2, 8, [1]),
        (3, 256, range(1, 20)),
        (8, 5, [1, 31, 127, 128, 200]),
    ):
        varied, rng = replace(probe, block_tokens=block_tokens), random.Random(threads)
        actual = every_logit(make_kernels(threads), varied, rng, chunk_sizes, together=True)
        assert torch.equal(actual, whole), (threads, block_tokens, chunk_sizes)


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_a_sequence_whose_cache_holds_nan_harms_no_other(kernels, dtype):
    probe = Probe(dtype, dtype)
    run = probe.compile(kernels, probe.empty_pool())
    healthy, poisoned = Chunk([1, 2, 3], 0, [0], Sampling()), Chunk([4], 20, [1, 2], Sampling())
    alone = run(Batch.from_chunks([healthy])).clone()
    together = run(Batch.from_chunks([poisoned, healthy]))
    assert together[0].isnan().all()
    assert torch.equal(together[1], alone[0])


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_a_step_writes_only_the_slots_of_its_own_tokens(kernels, dtype):
    probe = Probe(dtype, dtype)
    pool = probe.empty_pool()
    logits = probe.compile(kernels, pool)(Batch.from_chunks([Chunk([1] * 19, 0, [5, 2, 7])]))
    expected = torch.zeros(pool.shape, dtype=torch.bool)
    expected[5] = expected[2, :, :, :, :3] = True
    assert torch.equal(pool.isfinite(), expected)
    assert logits.shape == (0, probe.vocab)
