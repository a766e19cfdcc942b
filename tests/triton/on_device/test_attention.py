"""Attention against the reference. Every slot that a step must not read holds NaN."""

from functools import partial

import pytest
import torch

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import AttentionWindow
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.interface import KVCache, KvScales
from disagg_worker.ops.table import Ops
from disagg_worker.ops.triton.split_kv import ITEM_FIELDS
from tests.support.paged import (
    FP8,
    assert_rows_match,
    nan_pool,
    only_padding,
    padded_batch,
    shuffled_seqs,
)


def compare(
    kernels,
    lengths,
    dtype,
    *,
    heads=4,
    kv_heads=1,
    head_dim=64,
    block_tokens=16,
    kv_dtype=None,
    window=None,
    chunked=False,
    latent=None,
    scales=None,
    sharpness=2,
    **planning,
):
    seqs, blocks = shuffled_seqs(lengths, block_tokens)
    parts, attention_window = 1 if latent else 2, AttentionWindow(window, chunked)
    pool = nan_pool(blocks, kv_heads, block_tokens, head_dim, kv_dtype or dtype, parts)
    for seq in seqs:
        oldest, (table,) = attention_window.first_read(seq.start), seq.tables
        live = torch.arange(oldest, seq.end)
        entries = torch.randn(len(live), parts, kv_heads, head_dim).to(pool.dtype)
        pool[torch.tensor(table)[live // block_tokens], 1, :, :, live % block_tokens] = entries
        # Reading a block that has left the window, or one of the other group, would be a fault.
        table[: oldest // block_tokens] = [2**30] * (oldest // block_tokens)
        seq.tables.insert(0, [2**30] * len(table))
    batch, rows = padded_batch(kernels, seqs, **planning), sum(new for _, new in lengths)
    queries = torch.randn(len(batch.positions), heads * head_dim).to(dtype)

    def attend(kernels, queries, batch):
        cache = KVCache(pool.to(kernels.device)[:, 1], 1, attention_window, scales)
        run = partial(kernels.mla_attention, kv_lora_rank=latent) if latent else kernels.attention
        out = run(queries.to(kernels.device), cache, batch, scale=sharpness * head_dim**-0.5)
        return out[:rows].view(-1, latent or head_dim)

    expected = attend(Ops(Backend()), queries[:rows].float(), InputBatch.from_seqs(seqs))
    assert_rows_match(attend(kernels, queries, batch), expected)
    return batch.attention_plans[kernels.name]


def split_tiles(work):
    return int((work[1] >= 0).sum())


def test_a_ragged_mix_of_prefills_and_decodes(kernels, dtype):
    lengths = [(0, 1), (70, 1), (0, 131), (37, 2), (0, 17), (200, 1), (150, 40)]
    compare(kernels, lengths, dtype, heads=4, kv_heads=2)


def test_decodes_that_end_on_each_side_of_a_block_and_a_tile(kernels, narrow):
    compare(kernels, [(end - 1, 1) for end in (1, 15, 16, 17, 63, 64, 65, 127, 128, 129)], narrow)


def test_prefills_that_start_and_end_on_each_side_of_a_tile_and_a_run(kernels, narrow):
    lengths = [(0, 127), (0, 128), (0, 129), (126, 2), (127, 2), (128, 2), (127, 129)]
    compare(kernels, lengths, narrow, heads=1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_tokens"),
    [
        (2, 2, 128, 8),
        (9, 3, 64, 256),
        (7, 1, 96, 32),
        (8, 1, 80, 64),
        (2, 1, 256, 128),
        (40, 1, 6, 16),
    ],
)
def test_any_group_head_and_block_size(kernels, narrow, heads, kv_heads, head_dim, block_tokens):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    compare(kernels, [(140, 21), (290, 1)], narrow, block_tokens=block_tokens, **shape)


@pytest.mark.parametrize("count", [2, 20])
def test_a_long_decode_is_split_and_a_short_one_is_not(kernels, narrow, count):
    plan = compare(kernels, [(30, 1), (256 * count - 7, 1)], narrow, splits=(count + 1, 0))
    assert split_tiles(plan.decode_work) == 1
    assert plan.decode_work[0][ITEM_FIELDS - 1] == count


def test_a_short_chunk_on_a_long_prefix_is_split(kernels, narrow):
    plan = compare(kernels, [(0, 5), (2100, 40), (1100, 3)], narrow, splits=(3, 7))
    assert split_tiles(plan.prefill_work) == 2


def test_drafts_are_verified_by_the_decode_kernel(kernels, dtype):
    """In the second, a split begins at a key that the first rows cannot see."""
    lengths = [(0, 5), (62, 4), (9, 1), (300, 3)]
    planning = {"decode_query_len": 5, "splits": (4, 0)}
    compare(kernels, lengths, dtype, heads=8, **planning)
    assert split_tiles(compare(kernels, [(254, 5)], dtype, window=3, **planning).decode_work) == 1


@pytest.mark.parametrize("window", [1, 16, 65, 300, 2**40])
def test_a_sliding_window_reads_nothing_older(kernels, narrow, window):
    lengths = [(0, 70), (383, 35), (3, 1), (64, 1), (600, 1)]
    compare(kernels, lengths, narrow, heads=2, window=window)


@pytest.mark.parametrize("window", [8, 100, 256])
def test_a_chunked_window_reads_only_since_its_last_boundary(kernels, narrow, window):
    lengths = [(0, 20), (180, 90), (255, 1), (256, 1), (499, 1)]
    compare(kernels, lengths, narrow, heads=2, window=window, chunked=True)


def test_latent_attention_at_its_real_width(kernels, narrow):
    lengths = [(0, 7), (70, 3), (31, 1), (300, 1)]
    plan = compare(kernels, lengths, narrow, heads=16, head_dim=576, latent=512, splits=(4, 2))
    assert split_tiles(plan.decode_work) == 1


@pytest.mark.parametrize("kv_dtype", [None, FP8])
def test_latent_attention_with_drafts_odd_sizes_and_one_scale(kernels, dtype, kv_dtype):
    shape = {"heads": 20, "head_dim": 30, "latent": 24, "decode_query_len": 4}
    scales = KvScales(key=0.3, value=5.0)
    compare(kernels, [(29, 4), (3, 6)], dtype, kv_dtype=kv_dtype, scales=scales, **shape)


def test_an_fp8_cache_with_scales(kernels, dtype):
    lengths, scales = [(130, 20), (400, 1)], KvScales(key=0.3, value=5.0)
    compare(kernels, lengths, dtype, kv_dtype=FP8, scales=scales)


def test_a_cache_wider_or_narrower_than_the_activations(kernels, narrow):
    compare(kernels, [(40, 9), (70, 1)], torch.float32, kv_dtype=narrow)
    compare(kernels, [(40, 9), (70, 1)], narrow, kv_dtype=torch.float32)


def test_scores_far_beyond_the_range_of_exp(kernels, narrow):
    compare(kernels, [(130, 9), (600, 1)], narrow, sharpness=60)


def test_nan_in_one_sequence_shows_in_its_rows_and_in_no_others(kernels, narrow):
    seqs, blocks = shuffled_seqs([(300, 1), (5, 1), (20, 4), (20, 4)], 16)
    pool = nan_pool(blocks, 1, 16, 64, narrow).normal_()
    for seq in seqs[::2]:
        pool[seq.tables[0][0], 1, 0, 0, 0, 0] = torch.nan
    batch = padded_batch(kernels, seqs)
    queries = torch.randn(len(batch.positions), 128).to(kernels.device, narrow)
    out = kernels.attention(queries, KVCache(pool.to(kernels.device)[:, 1]), batch, scale=0.1)
    assert out[:10].isnan().any(1).tolist() == [True, False, *[True] * 4, *[False] * 4]


def test_a_batch_of_padding_reads_no_block(kernels, narrow):
    batch = Ops(kernels).upload(only_padding(9))
    # Any block that the table named would lie far outside the pool.
    batch.block_tables.fill_(2**30)
    cache = KVCache(nan_pool(1, 1, 16, 64, narrow).to(kernels.device)[:, 1])
    queries = torch.ones(9, 64, dtype=narrow, device=kernels.device)
    assert kernels.attention(queries, cache, batch, scale=1.0).shape == queries.shape
