"""Quantized weights stay packed, and multiply as the values that they stand for."""

import math

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float16, float32, uint8

from disagg_worker.ops.interface import ExpertWeights
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.quantized import QuantizedWeight, QuantScheme
from tests.kernels.harness import product
from tests.kernels.probes import FORMS

ELEMENTS = ["e4m3", "e2m1", "int4", "int8"]
SCALE_DTYPES = [None, float32, bfloat16, float16, float8_e4m3fn, uint8]
SCHEMES = [
    *(QuantScheme(element, scales=dtype) for element in ELEMENTS for dtype in SCALE_DTYPES),
    QuantScheme("int8", scales=float16, zero_points=True),
    QuantScheme("int4", scales=bfloat16, zero_points=True),
    QuantScheme("int4", scales=float16, zero_points=True, reordered=True, padded=True),
]
EVERY_BYTE = torch.arange(256, dtype=uint8)
# With bfloat16, a path may round the inputs: to bfloat16, or to int8 in blocks.
both_dtypes = pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)


def assert_exact(kernels, weight):
    """A row's NaN shows in all of its products."""
    values = weight.dequantize()
    expected = (values + values.sum(1, keepdim=True) * 0).T
    unit_rows = torch.eye(len(expected))
    # As an int8, 1 is 127 times a rounded scale.
    rtol = 0 if weight.dtype == float32 else 3e-7
    for rows in (slice(None), slice(1), slice(1, 4)):
        actual = product(kernels, unit_rows[rows], weight)
        torch.testing.assert_close(actual, expected[rows], rtol=rtol, atol=0, equal_nan=True)


def unroundable(rows, columns, block):
    """Inputs that bfloat16 holds, as does int8 with a scale for each block but no fewer."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-127, 128, (rows, columns), generator=generator).float()
    x[:, ::block] = -127
    exponents = torch.randint(-9, -5, (rows, columns // block + 1), generator=generator)
    return x * torch.exp2(exponents).repeat_interleave(block, 1)[:, :columns]


@both_dtypes
@pytest.mark.parametrize("element", ELEMENTS)
def test_every_code_has_its_value_in_every_place(kernels, element, dtype):
    codes = torch.block_diag(*[EVERY_BYTE[:, None]] * 8)
    assert_exact(kernels, QuantizedWeight(element, codes, torch.full((len(codes),), 0.3), dtype))


@pytest.mark.parametrize(
    "scales", [EVERY_BYTE.view(float8_e4m3fn), EVERY_BYTE[:228]], ids=["e4m3", "power of two"]
)
def test_every_one_byte_scale_has_its_value(kernels, scales):
    codes = torch.full((len(scales), 8), 0x2C, dtype=uint8)
    weight = QuantizedWeight("e2m1", codes, torch.ones(len(scales)), float32, scales[:, None], 16)
    assert_exact(kernels, weight)


@both_dtypes
@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda s: "-".join(str(f) for f in s if f))
def test_a_row_has_the_same_accurate_bits_among_any_others(kernels, scheme, dtype):
    noise = Noise(dtype)
    # Part of a step of codes, part of a group, each size of block, and groups that straddle slabs.
    for columns, group, height in ((2, 16, 140), (35, 16, 9), (436, 96, 13), (790, 128, 9)):
        form = scheme._replace(group=group if scheme.scales else 0)
        weight = noise.quantized(102, columns + columns % 2 * scheme.reordered, form)
        x = unroundable(height, weight.shape[1], math.gcd(form.group, 64))
        if scheme.reordered:  # Any input may come to lie in any block.
            x = x.sign()
        whole = product(kernels, x, weight)
        expected = x.double() @ weight.dequantize(torch.float64).T
        torch.testing.assert_close(whole.double(), expected, rtol=0, atol=2e-5)
        for rows in range(1, 6):
            assert torch.equal(product(kernels, x[:rows], weight), whole[:rows]), (columns, rows)


@pytest.mark.parametrize("code", [-128, 127])
def test_the_largest_products_do_not_saturate(kernels, code):
    codes = torch.full((3, 256), code, dtype=torch.int8).view(uint8)
    x = torch.tensor([[127.0], [-127.0]]).expand(2, 256)
    actual = product(kernels, x, QuantizedWeight("int8", codes, torch.ones(3), bfloat16))
    torch.testing.assert_close(actual, x[:, :3] * code * 256, rtol=3e-7, atol=0)


@pytest.mark.parametrize("form", [*FORMS, QuantScheme("int8")])
def test_an_input_that_is_not_finite_shows_in_its_own_row_alone(kernels, form):
    weight, x = Noise(bfloat16).quantized(40, 96, form), Noise(float32).floats(5, 96)
    x[4] = 0
    clean = product(kernels, x, weight)
    x[0, 70], x[2, 3] = torch.nan, torch.inf
    actual = product(kernels, x, weight)
    assert not actual[[0, 2]].isfinite().any()
    assert torch.equal(actual[[1, 3]], clean[[1, 3]])
    assert not actual[4].any()


@pytest.mark.parametrize("form", FORMS)
def test_many_small_experts_take_no_more_memory_than_they_came_in(kernels, form):
    weight = Noise(float32).quantized(32, 32, form)
    experts = kernels.pack_experts(range(300), lambda _: ExpertWeights(weight, weight, weight))
    parts = (weight.codes, weight.row_scales, weight.group_scales)
    given = 900 * sum(part.nbytes for part in parts if part is not None)
    assert experts.gate_up.data.memory.nbytes + experts.down.data.memory.nbytes == given
