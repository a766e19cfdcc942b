"""What the scheduler and the transports rely on in a runner."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from disagg_api.errors import ConfigError
from disagg_worker.core.sequence import ForwardMode, SamplingContext, SamplingParams, ScheduledSeq
from disagg_worker.core.topology import Topology
from disagg_worker.sampling.gumbel import sample
from disagg_worker.sampling.sampler import Sampler
from tests.model.harness import (
    BACK_ENDS,
    GREEDY,
    logits_at,
    logits_in_random_batches,
    logits_of,
    random_tokens,
    runner_for,
)
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.ranks import on_ranks

TOKENS = random_tokens(40, SMALL_VOCABULARY)


def run(runner, seqs):
    seqs = [replace(seq, context=seq.context or SamplingContext(seq.tokens, 1)) for seq in seqs]
    outputs = Sampler().outputs(seqs, runner.forward(ForwardMode.TARGET, seqs))
    return [o.tokens[0] if o.tokens else None for o in outputs if o.tokens or o.error]


def block(runner, index):
    (size,) = runner.sizing.layout.ranks[0].block_bytes
    return runner.pool_bytes[index * size : (index + 1) * size]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_logits_are_bit_identical_whatever_the_batch_chunks_blocks_and_threads(
    tmp_path, family, dtype
):
    folder = tiny_model(tmp_path, family, small_vocabulary=True, dtype=dtype)
    sequences = [random_tokens(1 + 3 * i, SMALL_VOCABULARY, seed=i) for i in range(32)]
    runner = runner_for(folder, kernels="cpu")
    alone = np.concatenate([logits_at(runner, tokens, [len(tokens)]) for tokens in sequences])
    for block_tokens in (8, 64):
        other = runner_for(folder, kernels="cpu", threads=3, block_tokens=block_tokens)
        together = logits_in_random_batches(other, sequences, seed=block_tokens)
        np.testing.assert_array_equal(together, alone)


def test_blocks_copied_between_pools_continue_a_sequence_exactly(folder):
    prefill, decode = runner_for(folder, kernels="cpu"), runner_for(folder, kernels="cpu")
    assert len(decode.pool_bytes) == decode.sizing.block_counts[0] * len(block(decode, 0))
    assert run(prefill, [ScheduledSeq(TOKENS[:-1], 0, [[5, 2, 9]])]) == []
    for source, target in [(5, 1), (2, 7), (9, 3)]:
        block(decode, target)[:] = block(prefill, source)
    found = logits_of(decode, [ScheduledSeq(TOKENS[-1:], 39, [[1, 7, 3]], GREEDY)])
    np.testing.assert_array_equal(found, logits_at(prefill, TOKENS, [40]))


def test_each_chunk_gets_the_draw_for_its_own_end_and_bans(folder):
    runner, warm = runner_for(folder), SamplingParams(temperature=3, seed=7)
    short, long = logits_at(runner, TOKENS, [10, 40])
    best, second = np.argsort(-short)[:2].tolist()
    seqs = [
        ScheduledSeq(TOKENS[:10], 0, [[0]], GREEDY),
        ScheduledSeq(TOKENS[:10], 0, [[1]]),
        ScheduledSeq(TOKENS, 0, [[2, 3, 4]], warm),
        ScheduledSeq(
            TOKENS[:10], 0, [[5]], GREEDY, context=SamplingContext(TOKENS, 10, [best], 11)
        ),
    ]
    with ThreadPoolExecutor(1) as thread:
        tokens = thread.submit(run, runner, seqs).result()
    assert tokens == [best, sample(long, warm, 40), second]
    assert run(runner, []) == []


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_poisoned_kv_fails_its_own_row_and_neither_neighbours_nor_the_next_owner(folder, kernels):
    runner = runner_for(folder, kernels=kernels)
    healthy = ScheduledSeq(TOKENS[:5], 0, [[3]], GREEDY)
    [expected] = run(runner, [healthy])
    block(runner, 1)[:] = b"\xff" * len(block(runner, 1))
    assert run(runner, [ScheduledSeq(TOKENS[:1], 16, [[1, 2]], GREEDY), healthy]) == [
        None,
        expected,
    ]
    assert run(runner, [replace(healthy, tables=[[1]])]) == [expected]


def test_a_failed_allocation_is_a_memory_error_and_other_failures_are_not(folder):
    runner, step = runner_for(folder), [ScheduledSeq(TOKENS[:1], 0, [[0]], GREEDY)]
    runner._forwards[0] = lambda batch: torch.empty(1 << 58)
    with pytest.raises(MemoryError):
        run(runner, step)
    runner._forwards[0] = lambda batch: torch.ones(2).view(3)
    with pytest.raises(RuntimeError):
        run(runner, step)


@pytest.mark.parametrize("change", [{"seed": 1}, {"rope_theta": 500.0}], ids=["weights", "config"])
def test_ranks_that_found_different_models_do_not_make_one_of_them(folder, tmp_path, change):
    folders = [folder, tiny_model(tmp_path / "other", small_vocabulary=True, **change)]

    def load(shard, peers):
        with pytest.raises(ConfigError, match="rank 1 found other weights or another config"):
            runner_for(folders[shard.rank], peers, shard=shard)

    on_ranks(Topology(tensor=2), load)


def test_the_pool_takes_no_memory_until_it_is_written(folder):
    before = psutil.Process().memory_info().rss
    runner = runner_for(folder, kv_max_tokens=1 << 21)
    assert len(runner.pool_bytes) == 1 << 30
    assert psutil.Process().memory_info().rss - before < 1 << 28
