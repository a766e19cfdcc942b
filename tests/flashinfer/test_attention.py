from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import pad

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import FULL_ATTENTION, NO_BLOCK, AttentionWindow
from disagg_worker.core.sequence import NONE, ScheduledSeq
from disagg_worker.ops.interface import KVCache, KvScales
from disagg_worker.ops.table import Ops
from disagg_worker.ops.triton.kernels import TritonKernels
from disagg_worker.ops.vendor.flashinfer import attention, pages
from disagg_worker.ops.vendor.libraries import libraries_for

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
GQA, MLA = (2, 2, 16, 64), (1, 1, 32, 576)
HEADS, DECODE = 4, "trtllm_paged_attention_decode"
SLIDING = AttentionWindow(70)


def step(block, dtype, window, lengths, padding=0):
    """The middle layer of a pool of three, with NaN wherever no query reads."""
    torch.manual_seed(0)
    size, free = block[2], torch.randperm(40).tolist()
    data = torch.full((40, 3, *block), torch.nan).to(dtype)[:, 1]
    seqs = []
    for start, length in zip((200, 0, 31), lengths, strict=True):
        first, end = window.first_read(start), start + length
        table = [NO_BLOCK if i < first // size else free.pop() for i in range(-(-end // size))]
        for at in range(first, end):
            data[table[at // size], :, :, at % size] = torch.randn(*block[:2], block[3]).to(dtype)
        seqs.append(ScheduledSeq([0] * length, start, [table]))
    batch, tokens = InputBatch.from_seqs(seqs), sum(lengths)
    more = (3 + padding) * max(lengths) - tokens if padding else 0
    batch = replace(
        batch,
        input_ids=pad(batch.input_ids, (0, more), value=NONE),
        positions=pad(batch.positions, (0, more)),
        query_start_loc=pad(batch.query_start_loc, (0, padding), value=tokens),
        # Slots are not in the batch's order.
        slots=pad(2 - batch.slots, (0, padding)),
        block_tables=batch.block_tables.flip(1),
    )
    cache = KVCache(data, 0, window, KvScales(0.5, 2.0) if dtype == FP8 else None)
    return torch.randn(tokens + more, HEADS * block[3]), cache, batch


def attend(ops, queries, cache, batch):
    is_mla = cache.data.shape[1] == 1
    run = partial(ops.mla_attention, kv_lora_rank=512) if is_mla else ops.attention
    return run(queries, cache, batch, scale=cache.data.shape[-1] ** -0.5)


def compare(worker, ops, queries, cache, batch, widest):
    queries, real = queries.to(ops.backend.dtype), int(batch.query_start_loc[-1])
    expected = attend(worker.torch, queries.float(), cache, batch)[:real]
    actual = attend(ops, queries, cache, ops.upload(batch, widest))
    assert actual.shape == (len(queries), expected.shape[1])
    limit = 0.05 if cache.data.dtype == FP8 and cache.data.shape[1] == 1 else 0.01
    errors = (actual[:real] - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < limit


@pytest.mark.parametrize(
    ("block", "dtype", "window"),
    [
        (GQA, BF16, FULL_ATTENTION),
        (GQA, FP16, SLIDING),
        (GQA, FP8, SLIDING),
        (MLA, BF16, FULL_ATTENTION),
        (MLA, FP8, FULL_ATTENTION),
    ],
    ids=str,
)
def test_decode_matches_torch_with_drafts_padding_and_stale_nans(
    worker, native, caplog, block, dtype, window
):
    ops = worker.start(FP16 if dtype == FP16 else BF16)
    for lengths, padding in (((1, 1, 1), 0), ((1, 1, 1), 2), ((4, 1, 3), 0), ((2, 4, 1), 1)):
        compare(worker, ops, *step(block, dtype, window, lengths, padding), max(lengths))
        assert (native.calls[DECODE][-1].cum_seq_lens_q is None) == (max(lengths) == 1)
    assert set(ops.kernel_names().values()) == {"flashinfer"}
    assert not caplog.messages


def test_decode_takes_sinks(worker, caplog):
    ops, (queries, cache, batch) = worker.start(), step(GQA, BF16, SLIDING, (1, 1, 1))
    options = {"scale": 0.125, "sinks": torch.linspace(0, 5, HEADS)}
    actual = ops.attention(queries.to(BF16), cache, ops.upload(batch), **options)
    expected = worker.torch.attention(queries.to(BF16).float(), cache, batch, **options)
    assert (actual - expected).norm() < 0.01 * expected.norm()
    assert (ops.kernel_names(), caplog.messages) == ({"attention": "flashinfer"}, [])


def test_only_masked_values_that_are_not_finite_are_cleared():
    _, cache, batch = step(GQA, BF16, SLIDING, (1, 1, 1), padding=1)
    table, data = batch.block_tables[0, 2], cache.data
    first, last = data[table[131 // 16]], data[table[200 // 16]]
    first[:, :, 0], first[:, :, 131 % 16], last[:, :, 8], last[:, :, 9] = 7, torch.inf, torch.inf, 7
    unused = data.isnan().flatten(1).all(1)

    pages.clear_masked(cache, pages.pages_of(cache, batch))

    assert first[1, 1, :4, 5].tolist() == [7, 0, 0, torch.inf]
    assert last[0, 1, 8:11, 63].tolist() == [torch.inf, 7, 0]
    assert data[unused].isnan().all()
    assert not data[~unused].isnan().any()


def test_the_check_fails_if_stale_nans_reach_the_kernel(worker, monkeypatch, caplog):
    monkeypatch.setattr(attention, "clear_masked", lambda *_: None)
    compare(worker, worker.start(), *step(GQA, BF16, FULL_ATTENTION, (1, 1, 1)), 1)
    (line,) = caplog.messages
    assert "nan from torch's" in line


def test_a_passs_layers_share_a_table_and_the_next_pass_has_its_own(worker, native):
    ops, (queries, cache, batch) = worker.start(), step(GQA, BF16, FULL_ATTENTION, (1, 1, 1))
    one, two = ops.upload(batch), ops.upload(batch)
    for each in (one, one, two):
        attend(ops, queries.bfloat16(), cache, each)
    first, second, third = (call.block_tables for call in native.calls[DECODE][-3:])
    assert first is second is not third


@pytest.mark.parametrize(
    ("window", "lengths"), [(FULL_ATTENTION, (1, 9, 1)), (AttentionWindow(64, True), (1, 1, 1))]
)
def test_prompts_and_chunked_attention_are_left_to_the_next_kernel(worker, caplog, window, lengths):
    ops = worker.start()
    compare(worker, ops, *step(GQA, BF16, window, lengths), 1)
    assert (ops.kernel_names(), caplog.messages) == ({"attention": "torch"}, [])


def test_it_shares_a_worker_with_our_own_kernels(worker, caplog):
    own = TritonKernels(torch.device("cpu"), FP16)
    own.card = replace(own.card, major=10)
    for lengths, kernel in (((2, 1, 2), "flashinfer"), ((1, 9, 1), "triton")):
        ops = Ops(own, *libraries_for(own))
        compare(worker, ops, *step(GQA, FP16, FULL_ATTENTION, lengths), 2)
        assert (ops.kernel_names(), caplog.messages) == ({"attention": kernel}, [])


def test_mla_says_which_block_sizes_it_takes(worker, caplog):
    compare(worker, worker.start(), *step((1, 1, 16, 576), BF16, FULL_ATTENTION, (1, 1, 1)), 1)
    (line,) = caplog.messages
    assert "block_size in (32, 64), got 16" in line


@pytest.mark.parametrize(
    ("kv_heads", "key", "value", "kernel"),
    [(2, 192, 128, "flashinfer"), (1, 128, 128, "flashinfer"), (1, 64, 64, "torch")],
)
def test_unpaged_attention_matches_torch(worker, caplog, kv_heads, key, value, kernel):
    ops = worker.start()
    torch.manual_seed(0)
    for count, causal in ((9, True), (50, False)):
        shapes = ((9, 2, key), (count, kv_heads, key), (count, kv_heads, value))
        inputs = [torch.randn(shape).bfloat16() for shape in shapes]
        actual, expected = (
            each.unpaged_attention(*inputs, scale=0.1, causal=causal)
            for each in (ops, worker.torch)
        )
        torch.testing.assert_close(actual, expected)
    assert (ops.kernel_names(), caplog.messages) == ({"unpaged_attention": kernel}, [])
