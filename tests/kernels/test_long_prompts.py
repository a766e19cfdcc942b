"""Unpaged attention in pieces, and MLA's expanded form, give what paged attention gives."""

import random
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from disagg_api.errors import ConfigError
from disagg_worker.batch import planning
from disagg_worker.batch.input_batch import InputBatch, LongPrompt
from disagg_worker.batch.planning import LONG_PROMPT_TOKENS, AttentionShape
from disagg_worker.ops import checks, long_prompts, table
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.checks.rig import prompt
from disagg_worker.ops.interface import KVCache, KvScales
from disagg_worker.ops.long_prompts import calls, warm_up_chunks
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.quantized import QuantScheme
from disagg_worker.ops.table import Ops
from disagg_worker.ops.vendor.sdpa import Cudnn, FlashAttention
from disagg_worker.utils.device_failures import DeviceError, device_failures
from tests.support.paged import FP8, assert_rows_match, nan_pool, shuffled_seqs

REFERENCE = Ops(Backend())
# (cached, new): a decode, a short prompt, and prompts with no prefix, an odd one and whole pieces.
LENGTHS = [(70, 1), (40, 9), (0, 200), (157, 200), (80, 256)]


@pytest.fixture
def ops(monkeypatch):
    monkeypatch.setattr(planning, "LONG_PROMPT_PAIRS", 0)
    monkeypatch.setattr(long_prompts, "PIECE_TOKENS", (64, 16))
    return Ops(Backend(), FlashAttention())


def filled(lengths, kv_heads, width, dtype, parts):
    """Every entry that no sequence has written holds NaN."""
    torch.manual_seed(0)
    seqs, blocks = shuffled_seqs(lengths, 16)
    pool = nan_pool(blocks, kv_heads, 16, width, dtype, parts)[:, 1]
    for seq in seqs:
        live = torch.arange(seq.end)
        entries = torch.randn(seq.end, parts, kv_heads, width).to(dtype)
        pool[torch.tensor(seq.tables[0])[live // 16], :, :, live % 16] = entries
    scales = KvScales(0.5, 3.0) if dtype == FP8 else None
    return InputBatch.from_seqs(seqs), KVCache(pool, scales=scales)


@pytest.mark.parametrize("kv_dtype", [torch.float32, FP8], ids=str)
@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS[3:4]], ids=["mixed", "alone"])
def test_gqa(ops, lengths, kv_dtype):
    batch, cache = filled(lengths, 2, 16, kv_dtype, parts=2)
    queries, planned = torch.randn(len(batch.positions), 6 * 16), ops.upload(batch)
    actual = ops.long_prompts.gqa(queries, cache, planned, scale=0.4)
    assert_rows_match(actual, REFERENCE.attention(queries, cache, batch, scale=0.4))
    assert ops.kernel_names()["unpaged_attention"] == "flash-attention"


@pytest.mark.parametrize(
    ("kv_dtype", "scheme"), [(torch.float32, QuantScheme()), (FP8, QuantScheme("e4m3"))], ids=str
)
def test_expanded_mla_equals_absorbed(ops, kv_dtype, scheme):
    heads, rank, nope, rope, noise = 3, 32, 16, 8, Noise(torch.float32)
    batch, cache = filled(LENGTHS, 1, rank + rope, kv_dtype, parts=1)
    w_uk = ops.pack_heads(noise.weight(heads * rank, nope), heads)
    w_uv = ops.pack_heads(noise.stored(scheme, heads * 8, rank), heads)
    queries = torch.randn(len(batch.positions), heads, nope + rope)
    absorbed = ops.head_linear(queries[..., :nope].flatten(1), w_uk).view(-1, heads, rank)
    absorbed = torch.cat([absorbed, queries[..., nope:]], 2).flatten(1)
    latents = REFERENCE.mla_attention(absorbed, cache, batch, scale=0.3, kv_lora_rank=rank)
    planned = ops.upload(batch)
    actual = ops.long_prompts.mla(queries.flatten(1), w_uk, w_uv, cache, planned, scale=0.3)
    assert_rows_match(actual, ops.head_linear(latents, w_uv))


@pytest.mark.parametrize(
    ("lengths", "long"),
    [
        ([(0, 1), (0, 300), (0, 1024)], [1024]),
        ([(9000, 191), (9000, 192), (0, 200)], [192, 200]),
        ([(0, 2048), (0, 1)], []),
        ([(0, 1000)], []),
    ],
)
def test_the_last_chunks_go_unpaged_from_the_first_long_one_on(lengths, long):
    starts, tokens = np.array(lengths).T
    planners = REFERENCE.attention_planners(AttentionShape(tokens.sum(), len(tokens), 1, True))
    found = planners.write(np.zeros(0, np.int32), tokens, starts, np.arange(len(tokens)))
    assert [each.tokens for each in found] == long


@pytest.mark.parametrize(
    ("start", "tokens", "heads", "is_taken"),
    [
        (0, 4100, 16, True),
        (16, 8192, 16, True),
        (100_000, 2048, 16, True),
        # Blank queries for the prefix would double the work.
        (1000, 1100, 16, False),
        # Too few tiles for the card, where the paged kernel splits the keys.
        (100_000, 256, 16, False),
        (100_000, 256, 64, True),
    ],
)
def test_gqa_stays_paged_where_that_is_faster_and_mla_never_does(start, tokens, heads, is_taken):
    ops = Ops(Backend(), FlashAttention())
    batch = replace(
        InputBatch.from_seqs(prompt(1)), long_prompts=(LongPrompt(0, tokens, start, 0),)
    )
    gqa, mla = (KVCache(torch.empty(1, parts, 1, 16, 8)) for parts in (2, 1))
    assert ops.long_prompts.takes(batch, gqa, (heads, 1, 8, 8)) == is_taken
    assert ops.long_prompts.takes(batch, mla, (heads, heads, 8, 8))


def test_padding_adds_little_to_a_long_prompt():
    for tokens in range(2048, 8193, 7):
        (call,) = calls(0, tokens)
        assert (call.queries / tokens) ** 2 < (1.57 if tokens < 4096 else 1.27)


@pytest.mark.parametrize(
    ("max_tokens", "max_seq_len", "most"),
    [(2048, 131072, 27), (8192, 131072, 47), (300, 8500, 13), (5000, 3000, 20), (100, 4096, 0)],
)
def test_start_up_runs_every_shape_that_a_chunk_can_have(max_tokens, max_seq_len, most):
    rng, chunks = random.Random(0), list(warm_up_chunks(max_tokens, max_seq_len))
    warm = {call.shape for chunk in chunks for call in calls(*chunk)}
    assert len(warm) == most
    assert all(tokens <= max_tokens and start + tokens <= max_seq_len for start, tokens in chunks)
    for _ in range(3000 if chunks else 0):
        tokens = rng.randint(LONG_PROMPT_TOKENS, min(max_tokens, max_seq_len))
        start = rng.randint(0, min(max_seq_len - tokens, 20_000))
        own = list(calls(start, tokens))
        assert {call.shape for call in own} <= warm
        assert [call.positions.start for call in own] == [0, *(c.positions.stop for c in own[:-1])]


@pytest.mark.parametrize("library", [Cudnn(), FlashAttention()], ids=lambda each: each.name)
@pytest.mark.parametrize("causal", [False, True])
def test_the_cuda_operators_take_these_arguments_and_give_these_shapes(library, causal):
    queries, keys, values = (
        torch.empty(256, heads, width, dtype=torch.bfloat16, device="meta")
        for heads, width in ((32, 192), (8, 192), (8, 128))
    )
    out, lse = library.unpaged_attention(queries, keys, values, scale=0.1, causal=causal)
    assert (out.shape, lse.shape, lse.dtype) == ((256, 32, 128), (256, 32), torch.float32)


class InBaseTwo(FlashAttention):
    name = "base two"

    def unpaged_attention(self, *args, **options):
        out, lse = super().unpaged_attention(*args, **options)
        return out, lse * 1.4427


@pytest.mark.parametrize("library", [Cudnn(), InBaseTwo()], ids=["raises", "disagrees"])
def test_a_bad_library_is_replaced_with_one_log_line(monkeypatch, caplog, library):
    monkeypatch.setattr(table, "_results", {})
    ops, x = Ops(Backend(), library, FlashAttention()), torch.ones(4, 2, 8)
    for _ in range(2):
        ops.unpaged_attention(x, x, x, scale=1.0, causal=True)
    assert ops.kernel_names() == {"unpaged_attention": "flash-attention"}
    (line,) = caplog.messages
    assert f"Not using the {library.name} kernel" in line
    assert "\n" not in line
    alone = Ops(Backend(), library)
    assert not alone.has_kernel("unpaged_attention", lambda: checks.unpaged_heads(2, 2, 8, 8))


class FailsOnce(FlashAttention):
    name = "failing"

    def __init__(self, error):
        self.errors = [error]

    def unpaged_attention(self, queries, *args, **options):
        if self.errors and len(queries) == 7:
            raise self.errors.pop()
        return super().unpaged_attention(queries, *args, **options)


@pytest.mark.parametrize(
    ("text", "kind"),
    [("CUDA error: out of memory", MemoryError), ("CUDA error: an illegal address", DeviceError)],
)
def test_a_library_is_not_dropped_for_the_device_s_failure(monkeypatch, text, kind):
    monkeypatch.setattr(table, "_results", {})
    ops, x = Ops(Backend(), FailsOnce(RuntimeError(text))), torch.ones(7, 2, 8)
    with pytest.raises(kind), device_failures():
        ops.unpaged_attention(x, x, x, scale=1.0, causal=True)
    ops.unpaged_attention(x, x, x, scale=1.0, causal=True)
    assert ops.kernel_names() == {"unpaged_attention": "failing"}


def test_a_check_that_breaks_the_gpu_names_the_way_round_it(monkeypatch):
    monkeypatch.setattr(table, "_results", {})
    error = RuntimeError("CUDA error: an illegal memory access was encountered")
    monkeypatch.setattr(FlashAttention, "unpaged_attention", Mock(side_effect=error))
    x = torch.ones(7, 2, 8)
    with pytest.raises(ConfigError, match=r"engine\.disabledLibraries: .*add flash-attention"):
        Ops(Backend(), FlashAttention()).unpaged_attention(x, x, x, scale=1.0, causal=True)
