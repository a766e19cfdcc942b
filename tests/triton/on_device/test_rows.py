"""The kernels around attention, against the reference."""

from dataclasses import replace

import pytest
import torch

from disagg_worker.core.plan import PLACEHOLDER_TOKEN, Chunk, Sampling
from disagg_worker.kernels.interface import FP8_MAX, Batch, KvScales, Norm, Rope
from disagg_worker.kernels.reference import ReferenceKernels
from disagg_worker.kernels.triton.batch import NONE
from tests.support.paged import FP8, assert_rows_match, nan_pool, padded_batch, shuffled_chunks

REFERENCE = ReferenceKernels()


def random_norm(width):
    return Norm(1 + torch.randn(width) / 4, epsilon=0.1)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (37, 74), (3, 2048), (2, 5120)])
def test_norm(kernels, dtype, rows, width):
    # The squares of these would overflow float16.
    x, norm = (300 * torch.randn(rows, width)).to(dtype), random_norm(width)
    x[1:2] /= 1000
    assert_rows_match(kernels.rms_norm(x.to(kernels.device), norm), REFERENCE.rms_norm(x, norm))


@pytest.mark.parametrize(("rows", "width", "gain"), [(37, 90, 1), (2, 2049, 1), (3, 64, 60)])
def test_gated_linear(kernels, dtype, rows, width, gain):
    x, bias = torch.randn(rows, 16).to(dtype), torch.randn(2, width)
    weights = [(torch.randn(width, 16) * scale / 4).to(dtype) for scale in (gain, 1)]
    actual = kernels.gated_linear(x.to(kernels.device), kernels.pack_gated(*weights), bias=bias)
    assert_rows_match(actual, REFERENCE.gated_linear(x, REFERENCE.pack_gated(*weights), bias=bias))


def test_linear_with_a_bias_and_its_own_input_added(kernels, dtype):
    x, weight, bias = torch.randn(5, 24).to(dtype), torch.randn(24, 24).to(dtype), torch.randn(24)
    rows = x.to(kernels.device)
    actual = kernels.linear(rows, kernels.pack(weight), bias=bias, add=rows)
    assert_rows_match(actual, REFERENCE.linear(x, REFERENCE.pack(weight), bias=bias, add=x))


@pytest.mark.parametrize("width", [74, 2050])
def test_carried_failed_and_foreign_tokens_all_embed_inside_the_table(kernels, narrow, width):
    table = torch.randn(11, width).to(narrow)
    chunks = [Chunk([10, 11, -5, 2**31 - 1, 4], 0, [0])]
    chunks += [Chunk([PLACEHOLDER_TOKEN], 0, [0], carried_from=i) for i in (1, 0, 2, 2**30)]
    batch = padded_batch(kernels, chunks)
    batch.sampled[:3] = torch.tensor([7, 9, NONE])
    other = PLACEHOLDER_TOKEN
    expected = table[[10, other, other, other, 4, 9, 7, other, other, *[other] * 3]]
    assert torch.equal(kernels.embed(kernels.pack(table), batch).cpu(), expected)


def test_outputs_are_the_last_rows_of_the_chunks_that_sample(kernels, narrow):
    chunks = [
        Chunk([0] * 3, 0, [0], Sampling()),
        Chunk([0] * 2, 0, [1]),
        Chunk([0], 0, [2], Sampling()),
    ]
    x = torch.randn(9, 2050).to(kernels.device, narrow)
    out = kernels.select_outputs(x, padded_batch(kernels, chunks))
    assert torch.equal(out[[0, 2]], x[[2, 5]])
    assert not out[[1, 3]].any()


def write_both(kernels, qkv, rope, chunks, pool, **options):
    """Our queries and pool, and the reference's. `qkv` has three rows of padding."""
    ours, theirs = pool.to(kernels.device, copy=True), pool.clone()
    batch = padded_batch(kernels, chunks)
    queries = kernels.rope_and_cache(qkv.to(kernels.device), rope, ours[:, 1], batch, **options)
    host_batch = Batch.from_chunks(chunks)
    expected = REFERENCE.rope_and_cache(qkv[:-3], rope, theirs[:, 1], host_batch, **options)
    return queries[:-3], ours.cpu(), expected, theirs


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_tokens", "norms"),
    [
        (4, 2, 64, 16, ()),
        (3, 1, 96, 8, ("query_norm", "key_norm")),
        (2, 2, 80, 32, ("key_norm",)),
        (1, 1, 256, 256, ("query_norm",)),
    ],
)
def test_rope_writes_its_own_slots_and_padded_rows_write_none(
    kernels, dtype, heads, kv_heads, head_dim, block_tokens, norms
):
    chunks, blocks = shuffled_chunks([(0, 17), (15, 1), (16, 1), (250, 9)], block_tokens)
    pool = nan_pool(blocks, kv_heads, block_tokens, head_dim, dtype)
    qkv = torch.randn(31, (heads + 2 * kv_heads) * head_dim).to(dtype)
    angles = torch.randn(259, head_dim // 2)
    options = {name: random_norm(head_dim) for name in norms}
    queries, ours, expected, theirs = write_both(
        kernels, qkv, Rope(angles.cos(), angles.sin()), chunks, pool, **options
    )
    assert_rows_match(queries, expected)
    assert torch.equal(ours.isnan(), theirs.isnan())
    written = ~theirs.isnan().any(-1)
    assert_rows_match(ours[written], theirs[written].float())


def test_fp8_rounds_every_tie_to_even_saturates_and_keeps_nan(kernels):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = torch.tensor([FP8_MAX + 1, 464, 480, 1e30, 1e-30, 5e3, torch.nan])
    values = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), beyond])
    # A head turns each feature with its twin in the other half, so twins are alike.
    head = torch.cat([values.view(-1, 32), -values.view(-1, 32)], 1)
    qkv = torch.cat([head, head / 2, head * 4], 1)
    chunks, blocks = shuffled_chunks([(0, len(head))], 16)
    rope = Rope(torch.ones(len(head), 32), torch.zeros(len(head), 32))
    pool = nan_pool(blocks, 1, 16, 64, FP8)
    padded, scales = torch.cat([qkv, qkv[:3]]), KvScales(key=0.5, value=4.0)
    _, ours, _, theirs = write_both(kernels, padded, rope, chunks, pool, scales=scales)
    torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)
    assert ours.float().nan_to_num().max() == FP8_MAX


def test_a_batch_of_padding_leaves_the_pool_alone(kernels, narrow):
    capacity = replace(kernels.fitted([Chunk([0] * 5, 0, [0])]), sequences=2)
    batch = kernels.upload(capacity, [])
    batch.lists.zero_()  # As an earlier step might leave it.
    pool = nan_pool(2, 1, 16, 64, narrow).to(kernels.device)
    qkv = torch.ones(5, 3 * 64, dtype=narrow, device=kernels.device)
    kernels.rope_and_cache(qkv, Rope(torch.ones(1, 32), torch.ones(1, 32)), pool[:, 1], batch)
    assert pool.isnan().all()
