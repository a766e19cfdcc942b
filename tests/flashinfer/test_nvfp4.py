from dataclasses import replace

import pytest
import torch

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import NONE
from disagg_worker.ops.checks.rig import Rig, prompt
from disagg_worker.ops.interface import ExpertWeights, MoEGate
from disagg_worker.ops.quantized import QuantizedWeight, stack_rows, weight_only
from disagg_worker.ops.vendor.flashinfer.checks import draw

BF16, HIDDEN, WIDTH, TOKENS = torch.bfloat16, 256, 128, 9


def rig_for(ops, dtype=BF16):
    return Rig(ops, dtype, dtype)


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_fused_projections_keep_their_own_scales(worker, caplog, dtype):
    ops = worker.start(dtype)
    rig = rig_for(ops, dtype)
    weight = stack_rows([draw(rig, 64, 96), draw(rig, 32, 96, 3.0)])
    x, bias, add = rig.activations(130, 96), rig.floats(96), rig.activations(130, 96)
    expected = worker.torch.linear(x.float(), worker.torch.pack(weight), bias=bias, add=add.float())

    assert error(ops.linear(x, ops.pack(weight), bias=bias, add=add), expected) < 0.01
    assert (ops.kernel_names(), caplog.messages) == ({"linear": "flashinfer"}, [])


def test_a_gated_pair_takes_the_larger_input_scale(worker, native, caplog):
    ops = worker.start()
    rig = rig_for(ops)
    gate, up = draw(rig, 48, 64), replace(draw(rig, 48, 64, 2.0), input_scale=0.0123)
    x, bias = rig.activations(5, 64), rig.floats(2, 48)
    actual, expected = (
        each.gated_linear(rows, each.pack_gated(gate, up), bias=bias, limit=1.5)
        for each, rows in ((ops, x), (worker.torch, x.float()))
    )
    assert error(actual, expected) < 0.01
    assert float(native.calls["fp4_quantize"][-1].globalScale) == pytest.approx(1 / 0.0123)
    assert (ops.kernel_names(), caplog.messages) == ({"gated_linear": "flashinfer"}, [])


def test_rounded_inputs_stay_near_the_weight_only_result(worker):
    ops = worker.start()
    rig = rig_for(ops)
    weight, x = draw(rig, 64, 256), rig.activations(20, 256)
    assert 0.05 < error(ops.linear(x, ops.pack(weight)), x.float() @ weight.dequantize().T) < 0.12


def test_other_weights_go_to_the_next_kernel_in_silence(worker, caplog):
    ops = worker.start()
    rig = rig_for(ops)
    others = (rig.weight(32, 64), weight_only(draw(rig, 32, 64)), draw(rig, 40, 64))
    assert [ops.pack(weight).kernel for weight in others] == [None] * 3
    plain = ExpertWeights(*[rig.weight(256, 256)] * 3)
    assert ops.pack_experts(range(1), lambda _: plain).kernel is None
    assert not caplog.messages


def experts_of(rig, count, width=WIDTH):
    def one(index):
        gate, up = (draw(rig, width, HIDDEN, 1 + index / 4) for _ in range(2))
        down = draw(rig, HIDDEN, width, 1 / (1 + index), inner=True)
        return ExpertWeights(gate, up, replace(down, input_scale=down.input_scale * (1 + index)))

    return list(map(one, range(count)))


def mix(ops, experts, here, gate, **options):
    rig, batch = rig_for(ops), InputBatch.from_seqs(prompt(TOKENS))
    batch.input_ids[-1] = NONE
    x, add = rig.activations(TOKENS, HIDDEN), rig.activations(TOKENS, HIDDEN) / 8
    logits, held = rig.floats(TOKENS, len(experts)), ops.pack_experts(here, experts.__getitem__)
    return ops.moe(x, logits, gate, held, batch, add=add, **options)[:-1]


GROUPED = MoEGate(
    top_k=3, score="sigmoid", bias=torch.linspace(0, 0.2, 6), groups=3, kept_groups=2, scale=2.5
)
HASHED = MoEGate(
    top_k=2, score="sqrt_softplus", by_token=torch.tensor([[1, 1], [0, 5], [4, 2]] * 3).int()
)


def test_experts_match_torch_for_every_gate_and_share(worker, caplog):
    ops = worker.start()
    experts = experts_of(rig_for(ops), 6)
    for here, gate, options in (
        (range(6), GROUPED, {}),
        (range(3, 6), GROUPED, {"limit": 0.7}),
        (range(2), MoEGate(top_k=6, score="softmax"), {}),
        (range(6), MoEGate(top_k=1, score="sigmoid", normalize=False), {"weigh_input": True}),
        (range(1, 5), MoEGate(top_k=2, score="softmax"), {"weigh_input": True}),
        (range(1, 6), HASHED, {}),
    ):
        actual, expected = (mix(o, experts, here, gate, **options) for o in (ops, worker.torch))
        assert error(actual, expected) < 0.01, (here, gate)
    assert (ops.kernel_names(), caplog.messages) == ({"moe": "flashinfer"}, [])


def test_experts_are_read_once_and_take_no_more_room_than_in_the_checkpoint(worker):
    ops, reads = worker.start(), []
    experts = experts_of(rig_for(ops), 3)
    packed = ops.pack_experts(range(3), lambda index: reads.append(index) or experts[index])

    weights = packed.gate_up.data
    held = sum(t.untyped_storage().nbytes() for t in (*weights.up_gate[:2], *weights.down[:2]))
    parts: list[QuantizedWeight] = [part for expert in experts for part in expert]
    assert held == sum(part.codes.nbytes + part.group_scales.nbytes for part in parts)
    assert reads == [0, 1, 2]


@pytest.mark.parametrize("reason", ["one global scale", "multiples of 128, not 256 and 64"])
def test_experts_that_it_cannot_take_go_to_the_next_kernel_with_one_line(worker, caplog, reason):
    ops = worker.start()
    experts = experts_of(rig_for(ops), 6, 64 if "64" in reason else WIDTH)
    experts[4].up.row_scales.mul_(2)
    for _ in range(2):
        assert ops.pack_experts(range(6), experts.__getitem__).kernel is None
    (line,) = caplog.messages
    assert reason in line
