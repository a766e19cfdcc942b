"""Quantized weights stay packed, and multiply as the values that they stand for."""

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float32, uint8

from disagg_worker.ops.interface import ExpertWeights
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.quantized import QuantizedWeight, QuantScheme
from tests.kernels.harness import product
from tests.kernels.probes import FORMS

ELEMENTS = ["e4m3", "e2m1", "int4"]
SCALE_DTYPES = [None, float32, bfloat16, float8_e4m3fn, uint8]
EVERY_BYTE = torch.arange(256, dtype=uint8)


def assert_exact(kernels, weight):
    """A row's NaN shows in all of its products."""
    values = weight.dequantize()
    expected = (values + values.sum(1, keepdim=True) * 0).T
    unit_rows = torch.eye(len(expected))
    for rows in (slice(None), slice(1), slice(1, 4)):
        actual = product(kernels, unit_rows[rows], weight)
        torch.testing.assert_close(actual, expected[rows], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("element", [*ELEMENTS, "int8"])
def test_every_code_has_its_value_in_every_place(kernels, element):
    codes = torch.block_diag(*[EVERY_BYTE[:, None]] * 4)
    assert_exact(kernels, QuantizedWeight(element, codes, torch.full((len(codes),), 0.3), float32))


@pytest.mark.parametrize(
    "scales", [EVERY_BYTE.view(float8_e4m3fn), EVERY_BYTE[:228]], ids=["e4m3", "power of two"]
)
def test_every_one_byte_scale_has_its_value(kernels, scales):
    codes = torch.full((len(scales), 8), 0x2C, dtype=uint8)
    weight = QuantizedWeight("e2m1", codes, torch.ones(len(scales)), float32, scales[:, None], 16)
    assert_exact(kernels, weight)


@pytest.mark.parametrize(
    ("element", "scale_dtype"),
    [("int8", None), *((element, dtype) for element in ELEMENTS for dtype in SCALE_DTYPES)],
)
def test_a_row_has_the_same_accurate_bits_among_any_others(kernels, element, scale_dtype):
    noise = Noise(float32)
    # Part of a step of codes, part of a group, and groups that straddle the unpacked slabs.
    for columns, group, height in ((2, 16, 140), (35, 16, 9), (436, 80, 9), (790, 128, 9)):
        form = QuantScheme(element, group if scale_dtype else 0, scale_dtype)
        weight = noise.quantized(230, columns, form)
        x = noise.floats(height, weight.shape[1])
        whole = product(kernels, x, weight)
        expected = x.double() @ weight.dequantize(torch.float64).T
        torch.testing.assert_close(whole.double(), expected, rtol=0, atol=2e-5)
        for rows in range(1, 6):
            assert torch.equal(product(kernels, x[:rows], weight), whole[:rows]), (columns, rows)


@pytest.mark.parametrize("form", FORMS)
def test_many_small_experts_take_no_more_memory_than_they_came_in(kernels, form):
    weight = Noise(float32).quantized(32, 32, form)
    experts = kernels.pack_experts(range(300), lambda _: ExpertWeights(weight, weight, weight))
    parts = (weight.codes, weight.row_scales, weight.group_scales)
    given = 900 * sum(part.nbytes for part in parts if part is not None)
    assert experts.gate_up.data.memory.nbytes + experts.down.data.memory.nbytes == given
