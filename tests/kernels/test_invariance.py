"""Within one path, a logit has the same bits however its step was put together."""

import random
from dataclasses import replace

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float32

from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import FULL_ATTENTION, NO_BLOCK, AttentionWindow
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.ops.interface import KVCache, KvScales
from tests.kernels.harness import on_rows
from tests.kernels.probes import Probe, SparseProbe

SMALL = {"heads": 4, "head_dim": 36, "max_tokens": 1280, "layers": 2}
TINY = SMALL | {"hidden": 20, "intermediate": 18, "layers": 1}
PROBES = {
    "float32": Probe(float32, float32, **SMALL),
    "bfloat16": Probe(bfloat16, bfloat16, **SMALL),
    "sliding window": Probe(float32, bfloat16, window=137, **TINY),
    "chunked window": Probe(bfloat16, float32, window=50, chunked=True, **TINY),
    "fp8 cache": Probe(bfloat16, float8_e4m3fn, window=7, scales=KvScales(0.3, 0.7), **TINY),
    "latents and quantized experts": SparseProbe(bfloat16, bfloat16, **TINY | {"layers": 2}),
}
PROMPTS = [random.Random(length).choices(range(101), k=length) for length in (290, 129, 17, 1)]


def every_logit(kernels, probe, rng, chunk_sizes, *, together):
    """The bits of each prompt's logits at every position, over a shuffled pool of random bits."""
    pool = probe.empty_pool()
    garbage = pool.view(torch.uint8)[::2]  # The other blocks keep their NaN.
    garbage.random_(generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    run = probe.compile(kernels, pool)
    free = rng.sample(range(len(pool)), len(pool))
    tables = [[free.pop() for _ in range(ceil_div(len(p), probe.block_tokens))] for p in PROMPTS]
    logits = [[] for _ in PROMPTS]
    while waiting := [i for i, prompt in enumerate(PROMPTS) if len(logits[i]) < len(prompt)]:
        chosen = rng.sample(waiting, rng.randint(1, len(waiting)) if together else 1)
        seqs = []
        for i in chosen:
            start = len(logits[i])
            tokens = PROMPTS[i][start : start + rng.choice(chunk_sizes)]
            dropped = probe.attention_window.first_read(start) // probe.block_tokens
            table = [NO_BLOCK] * dropped + tables[i][dropped:]
            seqs.append(ScheduledSeq(tokens, start, [table], scored=True))
        parts = run(InputBatch.from_seqs(seqs)).clone().split([len(c.tokens) for c in seqs])
        for i, part in zip(chosen, parts, strict=True):
            logits[i] += part
    result = torch.stack([row for rows in logits for row in rows])
    assert result.isfinite().all()
    return result.view(torch.int32)


@pytest.mark.parametrize("probe", PROBES.values(), ids=PROBES)
def test_logits_ignore_batch_chunks_blocks_threads_and_unused_slots(make_kernels, probe):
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
    healthy, poisoned = (
        ScheduledSeq([1, 2, 3], 0, [[0]], SamplingParams()),
        ScheduledSeq([4], 20, [[1, 2]], SamplingParams()),
    )
    alone = run(InputBatch.from_seqs([healthy])).clone()
    together = run(InputBatch.from_seqs([poisoned, healthy]))
    assert together[0].isnan().all()
    assert torch.equal(together[1], alone[0])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "attention_window", [FULL_ATTENTION, AttentionWindow(5), AttentionWindow(16, chunked=True)]
)
@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_a_bad_value_reaches_only_the_rows_that_see_its_token(
    kernels, dtype, attention_window, poison
):
    generator = torch.Generator().manual_seed(0)
    cache = KVCache(torch.randn(1, 2, 1, 40, 8, generator=generator).to(dtype), 0, attention_window)
    queries = torch.randn(40, 3 * 8, generator=generator)

    def attend():
        return on_rows(kernels, queries, lambda x, b: kernels.attention(x, cache, b, scale=1))

    healthy = attend()
    cache.data[0, 1, 0, 21, 3] = poison
    actual = attend()
    sees = torch.tensor([attention_window.first_read(row) <= 21 <= row for row in range(40)])
    assert torch.equal(~actual.isfinite().all(1), sees)
    assert torch.equal(actual[~sees], healthy[~sees])


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_a_step_writes_only_the_slots_of_its_own_tokens(kernels, dtype):
    probe = Probe(dtype, dtype)
    pool = probe.empty_pool()
    logits = probe.compile(kernels, pool)(
        InputBatch.from_seqs([ScheduledSeq([1] * 19, 0, [[5, 2, 7]])])
    )
    expected = torch.zeros(pool.shape, dtype=torch.bool)
    expected[5] = expected[2, :, :, :, :3] = True
    assert torch.equal(pool.isfinite(), expected)
    assert logits.shape == (0, probe.vocab)
