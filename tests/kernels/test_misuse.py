"""A bad batch or a bad model is refused before native code can leave its memory."""

from dataclasses import replace

import pytest
import torch
from torch import bfloat16, float32

from disagg_api.errors import ConfigError
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import NO_BLOCK, AttentionWindow
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.ops.cpu import CpuKernels
from disagg_worker.ops.cpu.build import library_file
from disagg_worker.ops.interface import ExpertWeights, KVCache, MoEGate, Norm
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.quantized import QuantScheme
from tests.kernels.harness import on_rows
from tests.kernels.probes import Probe

GOOD = InputBatch.from_seqs([ScheduledSeq([1, 2], 0, [[0]], SamplingParams())])
SQUARE = torch.ones(8, 8)
QUANTIZED = Noise(float32).quantized(8, 40, QuantScheme("int4", 32, bfloat16))


@pytest.fixture
def kernels():
    return CpuKernels("portable", library_file("portable"), 2)


def batch_of(*seqs):
    return InputBatch.from_seqs(seqs)


def good_but(**fields):
    return replace(GOOD, **{name: torch.tensor(values).int() for name, values in fields.items()})


def moe(kernels, x, **options):
    gate = MoEGate(**{"top_k": 2, "score": "softmax"} | options)
    experts = kernels.pack_experts(range(8), lambda _: ExpertWeights(SQUARE, SQUARE, SQUARE))
    return kernels.moe(x, x, gate, experts, None)


def attend(kernels, x, *shape, **options):
    return kernels.attention(x, KVCache(torch.ones(shape), **options), None, scale=1)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (batch_of(ScheduledSeq([-1], 0, [[0]])), "vocabulary"),
        (batch_of(ScheduledSeq([1], 32, [[0, 1, 0]])), "rope"),
        (batch_of(ScheduledSeq([1], -1, [[0]])), "negative"),
        (batch_of(ScheduledSeq([1], 0, [[2]])), "outside the pool"),
        (batch_of(ScheduledSeq([1], 16, [[NO_BLOCK, 0]])), "outside the pool"),
        (batch_of(ScheduledSeq([1], 16, [[0]])), "too short"),
        (batch_of(ScheduledSeq([1], 16, [[0, 1]]), ScheduledSeq([1], 16, [[0]])), "too short"),
        (batch_of(ScheduledSeq([1], 0, [])), "no block table"),
        (batch_of(ScheduledSeq([1] * 33, 0, [[0, 1, 0]])), "max_rows"),
        (batch_of(ScheduledSeq([1], 0, [[0]]), ScheduledSeq([], 0, [[1]])), "row_starts"),
        (
            batch_of(ScheduledSeq([1], 0, [[0]]), ScheduledSeq([1], 0, [[1]], dp_rank=1)),
            "other ranks' rows",
        ),
        (good_but(first_local=[1]), "own rows"),
        (good_but(first_local=[-1]), "own rows"),
        (good_but(query_start_loc=[0, 3]), "row_starts"),
        (good_but(positions=[20, 0]), "gap"),
        (good_but(positions=[0]), "row_starts"),
        (good_but(query_start_loc=[0]), "disagree"),
        (good_but(hidden_indices=[0]), "disagree"),
        (replace(GOOD, positions=GOOD.positions.long()), "int32"),
        (good_but(logits_indices=[2]), "not a row"),
        (good_but(logits_indices=[0] * 33), "max_outputs"),
    ],
)
def test_a_bad_batch_is_refused_untouched_and_the_next_one_runs(kernels, batch, words):
    probe = Probe(float32, float32, max_tokens=32)
    pool = probe.empty_pool()
    run = probe.compile(kernels, pool)
    with pytest.raises(ValueError, match=words):
        run(batch)
    assert pool.isnan().all()
    assert run(GOOD).isfinite().all()


def test_each_group_has_its_own_pool_and_may_drop_only_what_nothing_reads(kernels):
    def both(x, _):
        x = attend(kernels, x, 9, 2, 1, 4, 8)
        return attend(kernels, x, 2, 2, 1, 4, 8, group=1, attention_window=AttentionWindow(4))

    def run(start, windowed):
        return on_rows(
            kernels, SQUARE, both, batch_of(ScheduledSeq([1, 2], start, [[8] * 3, windowed]))
        )

    assert run(7, [NO_BLOCK, 0, 1]).isfinite().all()
    for start, windowed in ((6, [NO_BLOCK, 0, 1]), (7, [NO_BLOCK, 0, 2]), (7, [0, 1, NO_BLOCK])):
        with pytest.raises(ValueError, match="outside the pool"):
            run(start, windowed)


@pytest.mark.parametrize(
    ("operation", "batch", "words"),
    [
        (lambda k, x: k.store_hidden(x, torch.zeros(1, 8)), GOOD, "than the features hold"),
        (
            lambda k, x: k.load_hidden(torch.zeros(2, 8), None),
            good_but(hidden_indices=[0, 2]),
            "feature",
        ),
        (
            lambda k, x: k.load_hidden(torch.zeros(2, 8), None),
            good_but(hidden_indices=[-1, 0]),
            "feature",
        ),
        (
            lambda k, x: moe(k, x, by_token=torch.zeros(2, 2).int()),
            GOOD,
            "vocabulary",
        ),
        (
            lambda k, x: k.rope_and_cache(
                x, None, KVCache(torch.ones(1, 2, 1, 4, 2)), None, query_scales=torch.ones(1)
            ),
            GOOD,
            "query scales",
        ),
    ],
)
def test_a_batch_must_fit_every_table_that_it_indexes(kernels, operation, batch, words):
    with pytest.raises(ValueError, match=words):
        on_rows(kernels, SQUARE, lambda x, _: (operation(kernels, x), x)[1], batch)


def test_a_size_that_the_kernels_lack_names_the_fix(kernels):
    with pytest.raises(ConfigError, match=r"33 columns; set model\.dtype"):
        kernels.pack(torch.ones(2, 33, dtype=bfloat16))
    cache = KVCache(torch.ones(1, 1, 1, 4, 8, dtype=bfloat16))
    with pytest.raises(ConfigError, match=r"5 columns; set engine\.kvCache\.dtype"):
        on_rows(
            kernels,
            SQUARE,
            lambda x, b: kernels.mla_attention(x, cache, b, scale=1, kv_lora_rank=5),
        )


@pytest.mark.parametrize(
    ("operation", "error", "words"),
    [
        (lambda k, x: x * 2, TypeError, "Activation"),
        (lambda k, x: torch.ones(1, 8), TypeError, "straight from another kernel"),
        (lambda k, x: k.linear(x, k.pack(torch.ones(8, 6))), ValueError, "8 features meet 6"),
        (lambda k, x: k.linear(x, k.pack(torch.ones(6, 8)), add=x), ValueError, "`add`"),
        (lambda k, x: k.linear(x, k.pack(SQUARE.half())), ValueError, "float16"),
        (lambda k, x: k.linear(x, k.pack_heads(SQUARE, 2)), ValueError, "1 weights, not 2"),
        (lambda k, x: k.head_linear(x, k.pack_heads(SQUARE, 2)), ValueError, "meet 16"),
        (lambda k, x: k.gated_linear(x, k.pack(SQUARE)), ValueError, "pack_gated"),
        (lambda k, x: k.rms_norm(x, Norm(torch.ones(8).bfloat16(), 0)), ValueError, "float32"),
        (lambda k, x: k.embed(k.pack(QUANTIZED), None), ValueError, "cannot be quantized"),
        (lambda k, x: k.columns(x, 4, 9), ValueError, "outside 8 columns"),
        (lambda k, x: k.add(x, k.local_tokens(x, None)), ValueError, "one shape"),
        (lambda k, x: k.concat([x, k.select_outputs(x, None)]), ValueError, "same rows"),
        (lambda k, x: k.all_tokens(x, None), ValueError, "expected LOCAL rows"),
        (lambda k, x: k.store_hidden(x, torch.zeros(8, 9)), ValueError, "kept as 9"),
        (lambda k, x: k.call(print, [], None, width=1), ValueError, "needs `rows`"),
        (lambda k, x: attend(k, x, 1, 2, 3, 4, 2), ValueError, "multiple of the cache's heads"),
        (lambda k, x: attend(k, x, 1, 1, 1, 4, 2), ValueError, "two parts"),
        (lambda k, x: attend(k, k.select_outputs(x, None), 1, 2, 1, 4, 2), ValueError, "every row"),
        (lambda k, x: moe(k, x, top_k=9), ValueError, "9 of 8"),
        (lambda k, x: moe(k, x, groups=8), ValueError, "2 of 8"),
        (lambda k, x: moe(k, x, groups=3), ValueError, "2 of 8"),
        (
            lambda k, x: moe(k, x, by_token=torch.full((8, 2), 8).int()),
            ValueError,
            "not one of the 8",
        ),
    ],
)
def test_a_mistake_in_a_model_fails_as_it_is_recorded(kernels, operation, error, words):
    with pytest.raises(error, match=words):
        on_rows(kernels, SQUARE, lambda x, _: operation(kernels, x))


@pytest.mark.parametrize(
    ("pack", "words"),
    [
        (lambda k: k.pack(replace(QUANTIZED, group=16)), "scales of these groups"),
        (lambda k: k.pack(replace(QUANTIZED, group=20)), "multiple of 16"),
        (lambda k: k.pack(replace(QUANTIZED, row_scales=torch.ones(1))), "float32 scale"),
        (lambda k: k.pack_gated(QUANTIZED, replace(QUANTIZED, element="e2m1")), "and format"),
        (lambda k: k.pack_heads(SQUARE, 3), "not 3 heads"),
        (
            lambda k: k.pack_experts(range(2), lambda i: ExpertWeights(*[SQUARE[i:]] * 3)),
            "one shape",
        ),
    ],
)
def test_weights_that_do_not_fit_together_are_not_packed(kernels, pack, words):
    with pytest.raises(ValueError, match=words):
        pack(kernels)


def test_an_operation_outside_compile_says_so(kernels):
    with pytest.raises(RuntimeError, match="compile"):
        kernels.embed(kernels.pack(SQUARE), GOOD)
