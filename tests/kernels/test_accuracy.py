"""Each path of the cpu kernels gives the reference's values."""

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float32

from disagg_worker.ops.backend import Backend
from disagg_worker.ops.interface import FP8_MAX, KVCache, KvScales
from disagg_worker.ops.quantized import QuantScheme
from disagg_worker.ops.table import Ops
from tests.kernels.harness import on_rows
from tests.kernels.probes import INT8_INPUTS_TOLERANCE, TOLERANCES, Probe, SparseProbe

ONE_LAYER = {"layers": 1, "steps": ((5, 3), (1, 1))}
SHAPES = {
    "no size is a whole vector": {},
    "every size is whole vectors": {
        "vocab": 128,
        "hidden": 64,
        "intermediate": 96,
        "head_dim": 64,
        "layers": 1,
    },
    "smallest": {"vocab": 3, "hidden": 2, "intermediate": 2, "head_dim": 2, "block_tokens": 1},
    "wide head, no groups": {
        "heads": 1,
        "kv_heads": 1,
        "head_dim": 320,
        "block_tokens": 256,
        "layers": 1,
    },
    "a sliding window": {**ONE_LAYER, "window": 150, "history": 235},
    "a window of one": {**ONE_LAYER, "window": 1},
    "a chunked window": {**ONE_LAYER, "window": 70, "chunked": True, "history": 207},
    "more heads than a task": {"heads": 100, "kv_heads": 1, "head_dim": 4, "layers": 1},
    "several blocks of rows": {"hidden": 6, "intermediate": 1500, "layers": 1},
}
SPARSE_SHAPES = {
    "no size is a whole vector": {"steps": ((40, 3), (1, 1), (2,), (5,))},
    "plain weights": {"forms": (QuantScheme(),), "steps": ((9, 3), (1, 1))},
    "DeepSeek's heads": {
        "layers": 1,
        "heads": 128,
        "head_dim": 576,
        "rope_dim": 64,
        "hidden": 8,
        "history": 130,
        "steps": ((1, 2),),
    },
}


@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_model_gives_the_logits_of_the_reference(kernels, shape, dtype):
    assert Probe(dtype, dtype, **SHAPES[shape]).error(kernels) <= TOLERANCES[dtype]


@pytest.mark.parametrize(("dtype", "kv_dtype"), [(float32, bfloat16), (bfloat16, float32)])
def test_weights_and_cache_may_differ_in_precision(kernels, dtype, kv_dtype):
    assert Probe(dtype, kv_dtype).error(kernels) <= TOLERANCES[bfloat16]


@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize("shape", SPARSE_SHAPES)
def test_latents_and_experts_give_the_logits_of_the_reference(kernels, shape, dtype):
    tolerance = TOLERANCES[dtype] if dtype == float32 else INT8_INPUTS_TOLERANCE
    assert SparseProbe(dtype, dtype, **SPARSE_SHAPES[shape]).error(kernels) <= tolerance


@pytest.mark.parametrize("kv_dtype", [float32, float8_e4m3fn])
@pytest.mark.parametrize("kind", [Probe, SparseProbe])
def test_a_cache_may_have_scales(kernels, kind, kv_dtype):
    probe = kind(float32, kv_dtype, scales=KvScales(0.3, 1.7), history=130, **ONE_LAYER)
    assert probe.error(kernels) <= min(probe.tolerance, TOLERANCES[bfloat16])


def test_float32_takes_odd_widths(kernels):
    probe = Probe(float32, float32, hidden=33, intermediate=17)
    assert probe.error(kernels) <= TOLERANCES[float32]


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_a_product_of_small_integers_is_exact_for_every_height_of_tile(kernels, dtype):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randint(-100, 100, (333, 70), generator=generator).float()
    packed = kernels.pack(weight.to(dtype))
    for height in range(1, 20):
        x = torch.randint(-100, 100, (height, 70), generator=generator).float()
        assert torch.equal(
            on_rows(kernels, x, lambda x, _: kernels.linear(x, packed)), x @ weight.T
        )


def test_the_activation_is_accurate_over_the_whole_range(kernels):
    gate = torch.cat([torch.linspace(-100, 100, 2001), torch.tensor([-1e30, 0, 1e-30, 1e30])])
    packed = kernels.pack_gated(gate[:, None], torch.ones(len(gate), 1))
    actual = on_rows(kernels, torch.ones(1, 1), lambda x, _: kernels.gated_linear(x, packed))
    torch.testing.assert_close(actual[0], torch.nn.functional.silu(gate), rtol=1e-5, atol=1e-35)


def test_the_cache_rounds_to_bfloat16_as_torch_does(kernels):
    ties = [0x3F808000, 0x3F818000, 0x3F808001, 0x3F807FFF]
    largest_infinity_and_nans = [0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FFFFFFF]
    values = torch.tensor([*ties, *largest_infinity_and_nans], dtype=torch.int32).view(float32)
    assert_same(through_cache(kernels, values, bfloat16), values.bfloat16())


def test_the_cache_rounds_to_fp8_as_torch_does_and_saturates(kernels):
    exact = torch.arange(127, dtype=torch.uint8).view(float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beside = [ties.nextafter(torch.tensor(towards)) for towards in (0, torch.inf)]
    extremes = torch.tensor([1e-30, 449, 470, 1e30, torch.inf, torch.nan])
    sizes = torch.cat([exact, ties, *beside, extremes])
    values = torch.cat([sizes, -sizes])
    expected = values.clamp(-FP8_MAX, FP8_MAX).to(float8_e4m3fn)
    assert_same(through_cache(kernels, values, float8_e4m3fn), expected)


def test_attention_reads_every_fp8_code_exactly(kernels):
    codes = torch.arange(256, dtype=torch.uint8)
    data = torch.stack([torch.zeros_like(codes), codes]).view(float8_e4m3fn)
    cache = KVCache(data.view(1, 2, 1, 1, 256))
    actual = on_rows(
        kernels, torch.zeros(1, 256), lambda x, batch: kernels.attention(x, cache, batch, scale=1)
    )
    assert_same(actual[0], data[1])


def through_cache(kernels, values, dtype):
    cache = KVCache(torch.zeros(1, 2, 1, 1, len(values), dtype=dtype))
    qkv = torch.cat([torch.zeros(2 * len(values)), values])[None]
    on_rows(kernels, qkv, lambda x, batch: kernels.rope_and_cache(x, None, cache, batch))
    return cache.data[0, 1, 0, 0]


def assert_same(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_attention_equals_torchs_own_even_with_scores_far_apart(kernels, backend):
    kernels = kernels if backend == "cpu" else Ops(Backend())
    generator = torch.Generator().manual_seed(0)
    cache = KVCache(torch.randn(1, 2, 2, 300, 8, generator=generator))
    queries = torch.randn(300, 4, 8, generator=generator) * torch.logspace(-1, 2, 4)[:, None]
    actual = on_rows(
        kernels, queries.flatten(1), lambda x, batch: kernels.attention(x, cache, batch, scale=1)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries.transpose(0, 1), *cache.data[0], is_causal=True, scale=1, enable_gqa=True
    )
    torch.testing.assert_close(actual, expected.transpose(0, 1).flatten(1), rtol=0, atol=5e-4)
