"""What a packed weight stands for, whole, cut by rows and stacked."""

import pytest
import torch

from disagg_worker.ops.noise import Noise
from disagg_worker.ops.quantized import QuantizedWeight, QuantScheme, stack_rows, stacking_key


@pytest.mark.parametrize(
    ("element", "codes", "zero_point", "values"),
    [
        ("int4", [0xF0] * 8, None, [-8, 7]),
        ("int4", [0xF0] * 8, 3, [-3, 12]),
        ("int8", [0x80, 0x7F] * 8, None, [-128, 127]),
        ("int8", [0x80, 0x7F] * 8, 200, [-200, 55]),
    ],
)
def test_a_value_is_its_code_less_the_zero_point(element, codes, zero_point, values):
    weight = QuantizedWeight(
        element,
        torch.tensor([codes], dtype=torch.uint8),
        torch.tensor([3.0]),
        torch.float32,
        torch.tensor([[0.5]], dtype=torch.float16),
        16,
        zero_points=zero_point and torch.tensor([[zero_point]], dtype=torch.uint8),
    )
    assert weight.dequantize().tolist() == [[1.5 * value for value in values] * 8]


def test_a_stored_column_multiplies_the_input_that_the_order_names():
    codes, order = torch.tensor([[1, 2, 0, 3]], dtype=torch.uint8), torch.tensor([2, 0, 0, 1])
    weight = QuantizedWeight(
        "int8", codes, torch.ones(1), torch.float32, column_order=order.int(), padding=1
    )
    assert (weight.shape, weight.dequantize().tolist()) == ((1, 3), [[2, 3, 1]])


def test_rows_keep_their_zero_points_and_share_their_order():
    scheme = QuantScheme("int4", 16, torch.float16, zero_points=True, reordered=True, padded=True)
    noise = Noise(torch.float32)
    gate, up = noise.gated(scheme, 6, 64)
    stacked = stack_rows([gate[2:], up[torch.tensor([3, 1])]])
    assert QuantScheme.of(stacked) == scheme
    expected = torch.cat([gate.dequantize()[2:], up.dequantize()[[3, 1]]])
    assert torch.equal(stacked.dequantize(), expected)
    assert stacking_key(noise.quantized(6, 64, scheme)) != stacking_key(gate)
