"""The kernels around attention, against the reference."""

import pytest
import torch

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import NONE, SamplingParams, ScheduledSeq
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.interface import FP8_MAX, KVCache, KvScales, Norm, RopeTables, TokenSet
from disagg_worker.ops.table import Ops
from tests.support.paged import (
    FP8,
    assert_rows_match,
    nan_pool,
    only_padding,
    padded_batch,
    shuffled_seqs,
)

REFERENCE = Ops(Backend())


def random_norm(width):
    return Norm(1 + torch.randn(width) / 4, epsilon=0.1)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (37, 74), (3, 2048), (2, 5120)])
def test_norm(kernels, dtype, rows, width):
    # The squares of these would overflow float16.
    x, norm = (300 * torch.randn(rows, width)).to(dtype), random_norm(width)
    x[1:2] /= 1000
    assert_rows_match(
        kernels.rms_norm(x.to(kernels.device), norm), REFERENCE.rms_norm(x.float(), norm)
    )


@pytest.mark.parametrize(
    ("rows", "width", "gain", "limit"), [(37, 90, 1, 0.7), (2, 2049, 1, None), (3, 64, 60, None)]
)
def test_gated_linear(kernels, dtype, rows, width, gain, limit):
    x, options = torch.randn(rows, 16).to(dtype), {"bias": torch.randn(2, width), "limit": limit}
    weights = [(torch.randn(width, 16) * scale / 4).to(dtype) for scale in (gain, 1)]
    actual = kernels.gated_linear(x.to(kernels.device), kernels.pack_gated(*weights), **options)
    assert_rows_match(
        actual, REFERENCE.gated_linear(x.float(), REFERENCE.pack_gated(*weights), **options)
    )


def test_linear_with_a_bias_and_its_own_input_added(kernels, dtype):
    x, weight, bias = torch.randn(5, 24).to(dtype), torch.randn(24, 24).to(dtype), torch.randn(24)
    rows = x.to(kernels.device, copy=True)
    actual = kernels.linear(rows, kernels.pack(weight), bias=bias, add=rows)
    assert_rows_match(actual, REFERENCE.linear(x, REFERENCE.pack(weight), bias=bias, add=x.float()))


@pytest.mark.parametrize("width", [74, 2050])
def test_failed_foreign_and_padding_tokens_never_reach_the_table(kernels, narrow, width):
    """It holds tokens 3 to 13. The row after it stands for zeros."""
    table = torch.cat([torch.randn(11, width), torch.zeros(1, width)]).to(narrow)
    batch = padded_batch(kernels, [ScheduledSeq([13, 14, -5, 2**31 - 1, 2, NONE, 3], 0, [[0]])])
    expected = table[[10, -1, -1, -1, -1, -1, 0, *[-1] * 3]]
    assert torch.equal(kernels.embed(kernels.pack(table[:-1]), batch, first=3).cpu(), expected)


def test_outputs_are_the_last_rows_that_each_chunk_wants(kernels, narrow):
    seqs = [
        ScheduledSeq([0] * 3, 0, [[0]], SamplingParams(), drafts=1),
        ScheduledSeq([0] * 2, 0, [[1]]),
        ScheduledSeq([0] * 2, 0, [[2]], scored=True),
    ]
    x = torch.randn(10, 2050).to(kernels.device, narrow)
    out = kernels.select_outputs(x, padded_batch(kernels, seqs))
    assert torch.equal(out[:4], x[[1, 2, 5, 6]])
    assert not out[4:].any()


@pytest.mark.parametrize(("dp_rank", "own"), [(0, [0, 1]), (1, []), (2, [2, 3, 4])])
def test_a_rank_takes_its_own_rows_and_gives_zeros_for_the_others(kernels, dp_rank, own):
    seqs = [ScheduledSeq([0] * 2, 0, [[0]]), ScheduledSeq([0] * 3, 0, [[0]], dp_rank=2)]
    batch, x = padded_batch(kernels, seqs, dp_rank=dp_rank), torch.randn(8, 5).to(kernels.device)
    taken, expected = kernels.local_tokens(x, batch), torch.zeros_like(x)
    assert torch.equal(taken[: len(own)], x[own])
    taken[len(own) :], expected[own] = torch.nan, x[own]
    assert torch.equal(kernels.all_tokens(taken, batch), expected)
    made = [kernels.call(torch.Tensor.zero_, [], batch, width=2, rows=rows) for rows in TokenSet]
    assert [len(each) for each in made] == [8, len(taken), 1]


def test_kept_rows_are_recalled_and_a_row_outside_them_is_not_read(kernels):
    ops, x = Ops(kernels), torch.randn(4, 6).to(kernels.device, kernels.dtype)
    states = ops.hidden_states(5, 6)
    ops.store_hidden(x, states)
    seqs = [
        ScheduledSeq([0] * n, 0, [[0]], hidden_from=at) for n, at in ((2, 2), (1, 0), (1, 2**30))
    ]
    recalled = kernels.load_hidden(states, padded_batch(kernels, seqs))
    assert torch.equal(recalled[:3], x[[2, 3, 0]])
    assert not recalled[3:].any()


def write_both(kernels, inputs, constants, seqs, pool, scales=None, **options):
    """Our queries and pool, and the reference's. The inputs have three rows of padding."""
    name = "mla_rope_and_cache" if len(inputs) == 3 else "rope_and_cache"

    def write(kernels, inputs, batch):
        own = pool.to(kernels.device, copy=True)
        arguments = (*(x.to(kernels.device) for x in inputs), *constants)
        queries = getattr(kernels, name)(
            *arguments, KVCache(own[:, 1], scales=scales), batch, **options
        )
        return queries[:rows], own.cpu()

    rows = len(inputs[0]) - 3
    ours = write(kernels, inputs, padded_batch(kernels, seqs))
    return *ours, *write(REFERENCE, [x[:rows].float() for x in inputs], InputBatch.from_seqs(seqs))


def assert_written_alike(queries, ours, expected, theirs):
    assert_rows_match(queries, expected)
    assert torch.equal(ours.isnan(), theirs.isnan())
    written = ~theirs.isnan().any(-1)
    assert_rows_match(ours[written], theirs[written].float())


def random_rope(positions, width):
    angles = torch.randn(positions, width // 2)
    return RopeTables(angles.cos(), angles.sin())


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "turned", "block_tokens", "norms"),
    [
        (4, 2, 64, 64, 16, ()),
        (3, 1, 96, 96, 8, ("query_norm", "key_norm")),
        (2, 2, 80, 22, 32, ("key_norm",)),
        (1, 1, 256, 64, 256, ("query_norm",)),
    ],
)
def test_rope_writes_its_own_slots_and_padded_rows_write_none(
    kernels, dtype, heads, kv_heads, head_dim, turned, block_tokens, norms
):
    seqs, blocks = shuffled_seqs([(0, 17), (15, 1), (16, 1), (250, 9)], block_tokens)
    pool = nan_pool(blocks, kv_heads, block_tokens, head_dim, dtype)
    qkv = torch.randn(31, (heads + 2 * kv_heads) * head_dim).to(dtype)
    options, rope = {name: random_norm(head_dim) for name in norms}, random_rope(259, turned)
    assert_written_alike(*write_both(kernels, [qkv], [rope], seqs, pool, **options))


def test_a_layer_with_no_rotation_scales_its_queries_by_position(kernels, narrow):
    seqs, blocks = shuffled_seqs([(0, 3), (40, 2)], 16)
    pool, qkv = nan_pool(blocks, 1, 16, 32, narrow), torch.randn(8, 4 * 32).to(narrow)
    scales = 1 + torch.rand(42)
    assert_written_alike(*write_both(kernels, [qkv], [None], seqs, pool, query_scales=scales))


@pytest.mark.parametrize(("heads", "latent", "turned"), [(4, 512, 64), (3, 24, 6)])
def test_latent_rope_writes_one_row_for_each_token(kernels, dtype, heads, latent, turned):
    seqs, blocks = shuffled_seqs([(0, 3), (15, 2), (250, 1)], 16)
    pool = nan_pool(blocks, 1, 16, latent + turned, dtype, parts=1)
    inputs = [
        torch.randn(9, n).to(dtype) for n in (heads * latent, heads * turned, latent + turned)
    ]
    constants, scales = [random_norm(latent), random_rope(251, turned)], KvScales(0.5, 3.0)
    assert_written_alike(*write_both(kernels, inputs, constants, seqs, pool, scales))


def test_fp8_rounds_every_tie_to_even_saturates_and_keeps_nan(kernels):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = torch.tensor([FP8_MAX + 1, 464, 480, 1e30, 1e-30, 5e3, torch.nan])
    values = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), beyond])
    # A head turns each feature with its twin in the other half, so twins are alike.
    head = torch.cat([values.view(-1, 32), -values.view(-1, 32)], 1)
    qkv = torch.cat([head, head / 2, head * 4], 1)
    seqs, blocks = shuffled_seqs([(0, len(head))], 16)
    rope = RopeTables(torch.ones(len(head), 32), torch.zeros(len(head), 32))
    pool = nan_pool(blocks, 1, 16, 64, FP8)
    padded, scales = torch.cat([qkv, qkv[:3]]), KvScales(key=0.5, value=4.0)
    _, ours, _, theirs = write_both(kernels, [padded], [rope], seqs, pool, scales=scales)
    torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)
    assert ours.float().nan_to_num().max() == FP8_MAX


def test_a_batch_of_padding_leaves_the_pool_alone(kernels, narrow):
    batch = Ops(kernels).upload(only_padding(5))
    pool = nan_pool(2, 1, 16, 64, narrow).to(kernels.device)
    qkv = torch.ones(5, 3 * 64, dtype=narrow, device=kernels.device)
    kernels.rope_and_cache(qkv, random_rope(1, 64), KVCache(pool[:, 1]), batch)
    assert pool.isnan().all()
