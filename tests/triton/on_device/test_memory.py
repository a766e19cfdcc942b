"""The copies for transfers, and offsets that need 64 bits."""

import mmap
from dataclasses import replace

import pytest
import torch

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.interface import KVCache, PackedExperts, PackedWeight, RopeTables
from disagg_worker.ops.quantized import QuantizedWeight
from disagg_worker.ops.table import Ops
from disagg_worker.ops.triton.copies import copy_spans
from disagg_worker.ops.triton.moe import DeviceRoutes, mix
from tests.support.paged import assert_rows_match


def noise(kernels, size):
    return torch.randint(256, (size,), dtype=torch.uint8).to(kernels.device)


def untouched(kernels, count, dtype):
    """On the host, memory that takes up room only where it is written."""
    if kernels.device.type == "cuda":
        return torch.zeros(count, dtype=dtype, device=kernels.device)
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)


@pytest.mark.parametrize(
    "spans",
    [[], [(32, 0)], [(99_984, 16), (0, 16_384), (64, 0), (20_000, 16_400), (40_000, 49_136)]],
)
def test_gather_and_scatter_move_their_spans_and_nothing_else(kernels, spans):
    pool, packed, other = (noise(kernels, 100_000) for _ in range(3))
    total = sum(size for _, size in spans)
    expected_packed = torch.cat([*(pool[at : at + size] for at, size in spans), packed[total:]])
    expected_other = other.clone()
    for at, size in spans:
        expected_other[at : at + size] = pool[at : at + size]
    copy_spans(pool, spans, packed, to_pool=False)
    copy_spans(other, spans, packed, to_pool=True)
    assert torch.equal(packed, expected_packed)
    assert torch.equal(other, expected_other)


@pytest.mark.parametrize(
    ("span", "problem"),
    [
        ((8, 16), "aligned"),
        ((0, 24), "aligned"),
        ((-16, 16), "outside"),
        ((16, -16), "outside"),
        ((112, 32), "outside"),
        ((2**62, 2**62), "outside"),
        ((0, 80), "do not fit"),
    ],
)
def test_a_span_that_does_not_fit_is_refused(kernels, span, problem):
    with pytest.raises(ValueError, match=problem):
        copy_spans(noise(kernels, 128), [span], noise(kernels, 64), to_pool=True)


def test_copies_beyond_2_to_the_31_words(kernels):
    far = 2**33 + 64
    pool, sent = untouched(kernels, far + 64, torch.uint8), noise(kernels, 64)
    back = torch.zeros_like(sent)
    copy_spans(pool, [(far, 64)], sent, to_pool=True)
    copy_spans(pool, [(far, 64)], back, to_pool=False)
    assert torch.equal(pool[far:], sent)
    assert torch.equal(back, sent)


def test_a_cache_beyond_2_to_the_31_elements(kernels, narrow):
    block = (2, 1, 16, 64)
    first = 2**31 // torch.Size(block).numel()
    cache = untouched(kernels, (first + 10) * torch.Size(block).numel(), narrow).view(-1, *block)
    near, reference = torch.zeros(10, *block, dtype=narrow), Ops(Backend())
    angles = torch.randn(160, 32)
    rope = RopeTables(angles.cos(), angles.sin())
    for start, rows in ((0, 140), (140, 1)):
        qkv = torch.randn(rows, 3 * 64).to(narrow)
        seqs = [ScheduledSeq([0] * rows, start, [range(first, first + 10)])]
        batch = Ops(kernels).upload(InputBatch.from_seqs(seqs))
        queries = kernels.rope_and_cache(qkv.to(kernels.device), rope, KVCache(cache), batch)
        host_batch = InputBatch.from_seqs([ScheduledSeq([0] * rows, start, [range(10)])])
        reference.rope_and_cache(qkv, rope, KVCache(near), host_batch)
        expected = reference.attention(queries.cpu().float(), KVCache(near), host_batch, scale=0.1)
        assert_rows_match(kernels.attention(queries, KVCache(cache), batch, scale=0.1), expected)
    assert_rows_match(cache[first:].flatten(1)[:9], near.flatten(1)[:9].float())


def test_an_embedding_and_output_rows_beyond_2_to_the_31_elements(kernels, narrow):
    last = 2**31 // 4096
    table = untouched(kernels, (last + 1) * 4096, narrow).view(-1, 4096)
    table[last].normal_()
    seqs = [ScheduledSeq([last], 0, [[0]])]
    batch = Ops(kernels).upload(InputBatch.from_seqs(seqs))
    batch = replace(batch, logits_indices=batch.input_ids)
    assert torch.equal(kernels.embed(PackedWeight(*table.shape, table), batch), table[last:])
    assert torch.equal(kernels.select_outputs(table, batch), table[last:])


def test_an_expert_beyond_2_to_the_31_codes(kernels, narrow, monkeypatch):
    """Only the last expert's gate and up weights lie so far. They are all 2**-6, and down is 1."""
    count, hidden, width = 2**31 // (2 * 1024 * 128) + 1, 1024, 128
    codes = untouched(kernels, count * 2 * width * hidden, torch.uint8).view(-1, hidden)
    codes[-2 * width :] = 8
    ones = torch.ones(len(codes), device=kernels.device)
    gate_up = PackedWeight(width, hidden, QuantizedWeight("e4m3", codes, ones, narrow), True, count)
    down = untouched(kernels, count * hidden * width, narrow).view(-1, width)
    down[-hidden:] = 1

    def sort(ids, order, counts, *_):
        """The real one has a program for each expert, which the interpreter takes minutes over."""
        order.zero_()
        counts.zero_()[-1] = 1

    monkeypatch.setattr("disagg_worker.ops.triton.moe.sort_kernel", {(count,): sort})
    ids = torch.tensor([[count - 1]], dtype=torch.int32, device=kernels.device)
    x = torch.ones(1, hidden, dtype=narrow, device=kernels.device)
    experts = PackedExperts(0, gate_up, PackedWeight(hidden, width, down, count=count))
    routes = DeviceRoutes(ids, ones[:1, None], count)
    out = mix(x, routes, experts, weigh_input=False, limit=None, add=None, multiprocessors=1)
    assert_rows_match(out, torch.full((1, hidden), 16.0 * 16 * width))
