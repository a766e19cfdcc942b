"""Quantized multiplies, routing and experts, against the reference."""

from dataclasses import replace

import pytest
import torch

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import NONE, SamplingParams, ScheduledSeq
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.interface import ExpertWeights, MoEGate
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.quantized import QuantScheme
from disagg_worker.ops.table import Ops
from disagg_worker.ops.torch import moe as torch_moe
from disagg_worker.ops.triton import rowwise
from disagg_worker.ops.triton.moe import route
from disagg_worker.ops.triton.quantize import inputs_for
from disagg_worker.ops.vendor import cublas
from tests.support.paged import FP8, assert_rows_match, padded_batch

REFERENCE = Ops(Backend())
FORMS = {
    "fp8": QuantScheme("e4m3"),
    "fp8-block": QuantScheme("e4m3", 128, torch.float32),
    "fp8-e8m0": QuantScheme("e4m3", 128, torch.uint8),
    "nvfp4": QuantScheme("e2m1", 16, FP8),
    "mxfp4": QuantScheme("e2m1", 32, torch.uint8),
    "int4": QuantScheme("int4", 32, torch.bfloat16),
    "odd-group": QuantScheme("int4", 48, torch.float32),
    "int8": QuantScheme("int8"),
    "int8-zeros": QuantScheme("int8", 384, torch.bfloat16, zero_points=True),
    "awq": QuantScheme("int4", 128, torch.float16, zero_points=True),
    "desc-act": QuantScheme("int4", 16, torch.float16, reordered=True, padded=True),
}
ROUNDED_INPUTS = {
    "static": QuantScheme("e4m3", activations="fp8_static"),
    "token": QuantScheme("e4m3", activations="fp8_token"),
    "group": QuantScheme("e4m3", 128, torch.float32, "fp8_group"),
    "ue8m0": QuantScheme("e4m3", 128, torch.uint8, "fp8_group_ue8m0"),
    "int8": QuantScheme("int8", activations="int8_token"),
}


def weights(dtype):
    return Noise(dtype).stored


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "columns", "depth"), [(3, 70, 272), (67, 20, 176)])
def test_a_quantized_linear_for_decode_and_prefill(kernels, narrow, form, rows, columns, depth):
    weight, bias = weights(narrow)(FORMS[form], columns, depth), torch.randn(columns)
    x, add = (torch.randn(rows, width).to(narrow) for width in (depth, columns))
    expected = REFERENCE.linear(x, REFERENCE.pack(weight), bias=bias, add=add.float())
    x, add = x.to(kernels.device), add.to(kernels.device)
    assert_rows_match(kernels.linear(x, kernels.pack(weight), bias=bias, add=add), expected)


@pytest.mark.parametrize("form", [name for name, form in FORMS.items() if not form.padded])
def test_every_code_is_widened_exactly(kernels, form):
    weight = weights(torch.float32)(FORMS[form], 64, 64)
    codes = torch.randint(256, weight.codes.shape, dtype=torch.uint8)
    if weight.element == "e4m3":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    weight = replace(weight, codes=codes, row_scales=torch.ones(64))
    assert len(weight.codes.unique()) >= 254
    out = kernels.linear(torch.eye(64, device=kernels.device), kernels.pack(weight))
    assert torch.equal(out.cpu().T, weight.dequantize())


def test_a_deep_weight_is_split_and_summed_with_the_residual(kernels, narrow):
    weight = weights(narrow)(FORMS["nvfp4"], 40, 1680)
    x, add = torch.randn(17, 1680).to(narrow), torch.randn(17, 40).to(narrow)
    expected = REFERENCE.linear(x, REFERENCE.pack(weight), add=add.float())
    x, add = x.to(kernels.device), add.to(kernels.device)
    assert_rows_match(kernels.linear(x, kernels.pack(weight), add=add), expected)


def compare_linear(kernels, device, weight, rows):
    (columns, depth), dtype = weight.shape, weight.dtype
    x, add = (torch.randn(rows, width).to(dtype) for width in (depth, columns))
    for total in (None, add):
        theirs = None if total is None else total.float()
        expected = REFERENCE.linear(x.float(), REFERENCE.pack(weight), add=theirs)
        ours = None if total is None else total.to(device, copy=True)
        assert_rows_match(kernels.linear(x.to(device), kernels.pack(weight), add=ours), expected)


@pytest.mark.parametrize(
    ("form", "rows"),
    [
        (ROUNDED_INPUTS["token"], 17),
        (FORMS["int4"], 65),
        (ROUNDED_INPUTS["group"], 65),
        (ROUNDED_INPUTS["static"], 257),
    ],
    ids=str,
)
def test_every_tiling_splits_a_deep_weight(kernels, narrow, form, rows, monkeypatch):
    sums, add_up = [], rowwise.add_up
    monkeypatch.setattr(rowwise, "add_up", lambda *a, **k: sums.append(add_up(*a, **k)))
    compare_linear(kernels, kernels.device, weights(narrow)(form, 40, 528), rows)
    assert len(sums) == 2


@pytest.mark.parametrize("form", ROUNDED_INPUTS)
@pytest.mark.parametrize("depth", [200, 1040])
def test_activations_get_the_very_codes_and_scales_of_the_rule(kernels, dtype, form, depth):
    weight = weights(dtype)(ROUNDED_INPUTS[form], 1, depth)
    x = (torch.randn(4, depth) * torch.tensor([[0], [1e-4], [1], [300]])).to(dtype)
    codes, scales = (each.cpu() for each in inputs_for(x.to(kernels.device), weight))
    spread = scales.T.repeat_interleave(weight.group or depth, 1)[:, :depth]
    rounded = codes.double() * spread
    assert torch.equal(rounded[:4], weight.rounded_inputs(x))
    assert not rounded[4:].any()


@pytest.mark.parametrize("form", ROUNDED_INPUTS)
def test_rounded_activations_in_decode(kernels, narrow, form):
    compare_linear(kernels, kernels.device, weights(narrow)(ROUNDED_INPUTS[form], 70, 272), 3)


@pytest.mark.parametrize("form", ["static", "token"])
@pytest.mark.parametrize("one_scale", [False, True])
def test_scaled_mm_follows_the_same_rule(kernels, narrow, form, one_scale, monkeypatch):
    weight = weights(narrow)(ROUNDED_INPUTS[form], 32, 144)
    if one_scale:
        weight.row_scales.fill_(0.1)
    monkeypatch.setattr(type(kernels), "linear", None)
    compare_linear(cublas.Cublas(kernels), kernels.device, weight, cublas.OWN_FP8_ROWS + 1)


@pytest.mark.parametrize("form", ["group", "ue8m0"])
def test_scaled_mm_gets_block_scales_in_its_layout(kernels, narrow, form, monkeypatch):
    """The CPU has no such kernel. So torch checks the layout on meta tensors, and we multiply."""
    real = torch.nn.functional.scaled_mm

    def on_meta(value):
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")

    def scaled_mm(*args, **options):
        like, (a, b, a_scales, _, b_scales, _) = real(*map(on_meta, args), **options), args
        a = a.float() * a_scales.repeat_interleave(128, 1)
        return (a @ (b.float() * b_scales.repeat_interleave(128, 1).T)).to(like.dtype)

    if kernels.device.type == "cpu":
        monkeypatch.setattr(torch.nn.functional, "scaled_mm", scaled_mm)
    elif kernels.card.major != 9:
        pytest.skip("only Hopper has block scales")
    monkeypatch.setattr(type(kernels), "linear", None)
    weight = weights(narrow)(ROUNDED_INPUTS[form], 32, 256)
    compare_linear(cublas.Cublas(kernels), kernels.device, weight, cublas.OWN_FP8_ROWS + 1)


@pytest.mark.parametrize("form", ["fp8-e8m0", "nvfp4", "odd-group", "awq", "desc-act"])
def test_a_weight_is_dequantized_in_slices_for_cublas(kernels, narrow, form, monkeypatch):
    monkeypatch.setattr(cublas, "SCRATCH_BYTES", 32 * 272 * 2)
    monkeypatch.setattr(type(kernels), "linear", None)
    weight, rows = weights(narrow)(FORMS[form], 40, 272), cublas.OWN_WEIGHT_ONLY_ROWS + 1
    compare_linear(cublas.Cublas(kernels), kernels.device, weight, rows)


@pytest.mark.parametrize("exact", [True, False])
def test_a_router_is_narrowed_only_if_that_loses_nothing(kernels, narrow, exact):
    serving, weight = type(kernels)(dtype=narrow), torch.randn(24, 600)
    weight = weight.to(narrow).float() if exact else weight
    packed = serving.pack(weight)
    assert packed.data.dtype == (narrow if exact else torch.float32)
    for x in (torch.randn(5, 600).to(narrow), torch.randn(5, 600)):
        logits = serving.linear(x.to(kernels.device), packed)
        assert logits.dtype == torch.float32
        assert_rows_match(logits, REFERENCE.linear(x.float(), REFERENCE.pack(weight)))


def test_a_quantized_gate(kernels, dtype):
    make, x = weights(dtype), torch.randn(5, 64).to(dtype)
    pair = [make(FORMS["fp8-block"], 24, 64) for _ in range(2)]
    actual = kernels.gated_linear(x.to(kernels.device), kernels.pack_gated(*pair), limit=1.0)
    assert_rows_match(
        actual, REFERENCE.gated_linear(x.float(), REFERENCE.pack_gated(*pair), limit=1.0)
    )


@pytest.mark.parametrize(
    ("form", "rows"),
    [(QuantScheme(), 2), (QuantScheme(), 70), (FORMS["fp8-block"], 2), (FORMS["desc-act"], 2)],
)
def test_each_head_has_its_own_weight(kernels, dtype, form, rows):
    weight, x = weights(dtype)(form, 3 * 20, 40), torch.randn(rows, 3 * 40).to(dtype)
    actual = kernels.head_linear(x.to(kernels.device), kernels.pack_heads(weight, 3))
    assert_rows_match(actual, REFERENCE.head_linear(x.float(), REFERENCE.pack_heads(weight, 3)))


def with_padding(kernels, x):
    return torch.cat([x, torch.full_like(x[:1], torch.nan).expand(3, -1)]).to(kernels.device)


def route_both(kernels, x, weight, tokens=None, **options):
    seqs, logits = [ScheduledSeq(tokens or [0] * len(x), 0, [[0]])], x.float() @ weight.T
    sent = {k: v.to(kernels.device) if torch.is_tensor(v) else v for k, v in options.items()}
    # Padding must get no expert, even with logits that are numbers.
    padded = torch.cat([logits, torch.zeros(3, len(weight))]).to(kernels.device)
    ours = route(padded, MoEGate(**sent), padded_batch(kernels, seqs))
    return ours, torch_moe.route(logits, MoEGate(**options), InputBatch.from_seqs(seqs))


def assert_routed_alike(ours, theirs):
    experts, shares = theirs
    assert ours.ids[:-3].tolist() == experts.tolist()
    assert (ours.ids[-3:] == NONE).all()
    assert_rows_match(ours.weights[:-3], shares)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (256, {"top_k": 8, "score": "sigmoid", "groups": 8, "kept_groups": 4, "scale": 2.5}),
        (384, {"top_k": 8, "score": "sigmoid"}),
        (15, {"top_k": 3, "score": "softmax", "groups": 3, "kept_groups": 2}),
        (16, {"top_k": 1, "score": "sigmoid", "normalize": False}),
        (20, {"top_k": 6, "score": "sqrt_softplus"}),
    ],
)
def test_routing(kernels, narrow, count, options):
    x, weight = torch.randn(5, 32).to(narrow), torch.randn(count, 32) / 6
    assert_routed_alike(*route_both(kernels, x, weight, bias=torch.randn(count) / 4, **options))


def test_lower_experts_and_groups_win_ties(kernels):
    options = {"top_k": 3, "score": "sigmoid", "groups": 4, "kept_groups": 2}
    x = torch.tensor([[0.0] * 8, [0, 1, 1, 0, 1, 1, 0, 1]])
    assert_routed_alike(*route_both(kernels, x, torch.eye(8), **options))


def test_tiny_scores_keep_their_digits(kernels):
    x = torch.tensor([[-30.0, -31.0, -4.0, -4.7, -12.0, -15.0]]).view(3, 2)
    assert_routed_alike(*route_both(kernels, x, torch.eye(2), top_k=2, score="sqrt_softplus"))


def test_a_token_picks_its_experts_and_one_that_is_missing_picks_none(kernels):
    table, weight = torch.randint(6, (9, 3), dtype=torch.int32), torch.randn(6, 8)
    options = {"top_k": 3, "score": "sqrt_softplus", "by_token": table}
    assert_routed_alike(*route_both(kernels, torch.randn(3, 8), weight, [8, 0, 4], **options))

    batch = padded_batch(kernels, [ScheduledSeq([token], 0, [[0]]) for token in (NONE, 9, 5)])
    gate = MoEGate(**options | {"by_token": table.to(kernels.device)})
    ids = route(torch.randn(6, 6, device=kernels.device), gate, batch).ids
    assert ids.tolist() == [*[[NONE] * 3] * 2, table[5].tolist(), *[[NONE] * 3] * 3]


def test_a_failed_token_does_not_cost_a_later_one_its_experts(kernels):
    ours, _ = route_both(kernels, torch.eye(2), torch.eye(2), [NONE, 0], top_k=1, score="softmax")
    assert ours.ids[:2].tolist() == [[NONE], [1]]


def test_a_failed_token_does_not_cost_an_output_its_experts(kernels):
    """In the last layer, row 1 is the second output, and token 1 another request's."""
    seqs = [ScheduledSeq([0], 0, [[0]], SamplingParams()), ScheduledSeq([NONE, 0], 0, [[0]])]
    batch = padded_batch(kernels, [*seqs, seqs[0]])
    logits = torch.eye(3, device=kernels.device)
    assert route(logits, MoEGate(top_k=1, score="softmax"), batch).ids[:2].tolist() == [[0], [1]]


def test_a_row_of_nan_gets_no_expert(kernels):
    x = torch.tensor([[torch.nan, 0.0], [1.0, 0.0]])
    ours, _ = route_both(kernels, x, torch.eye(2), top_k=2, score="softmax")
    assert ours.ids[:2].tolist() == [[NONE, NONE], [0, 1]]


def compare_experts(kernels, dtype, form, rows, here, routing, hidden=80, **options):
    noise, width = Noise(dtype), 48
    stored = {
        expert: ExpertWeights(*noise.gated(form, width, hidden), noise.stored(form, hidden, width))
        for expert in here
    }
    if form.activations == "fp8_static":
        stored[here[-1]] = ExpertWeights(*(replace(w, input_scale=0.011) for w in stored[here[-1]]))
    x, add = torch.randn(rows, hidden).to(dtype), torch.randn(rows + 3, hidden).to(dtype)
    logits, gate = torch.randn(rows, 6), MoEGate(**routing)
    seqs, held = [ScheduledSeq([0] * rows, 0, [[0]])], REFERENCE.pack_experts(here, stored.get)
    batch, total = InputBatch.from_seqs(seqs), add[:rows].float().clone()
    expected = REFERENCE.moe(x, logits, gate, held, batch, add=total, **options)
    held, total = kernels.pack_experts(here, stored.get), add.to(kernels.device, copy=True)
    inputs = (with_padding(kernels, x), with_padding(kernels, logits))
    actual = kernels.moe(*inputs, gate, held, padded_batch(kernels, seqs), add=total, **options)
    assert_rows_match(actual[:rows], expected)
    assert torch.equal(actual[rows:].cpu(), add[rows:])


TWO = {"top_k": 2, "score": "softmax", "scale": 4.0}


@pytest.mark.parametrize("form", ["nvfp4", "fp8-block", "int4", "int8-zeros", "desc-act"])
def test_quantized_experts_of_which_some_are_on_other_ranks(kernels, narrow, form):
    compare_experts(kernels, narrow, FORMS[form], 7, range(2, 5), TWO, limit=0.8)


@pytest.mark.parametrize("form", ROUNDED_INPUTS)
@pytest.mark.parametrize(("rows", "weigh_input"), [(4, False), (4, True), (40, False)])
def test_experts_with_rounded_activations(kernels, narrow, form, rows, weigh_input):
    options = {"hidden": 144, "weigh_input": weigh_input}
    compare_experts(kernels, narrow, ROUNDED_INPUTS[form], rows, range(2, 4), TWO, **options)


@pytest.mark.parametrize(
    "form", [FORMS["nvfp4"], FORMS["desc-act"], ROUNDED_INPUTS["group"]], ids=str
)
def test_a_few_deep_experts_are_split(kernels, narrow, form):
    options = {"hidden": 640, "weigh_input": True, "limit": 0.8}
    compare_experts(kernels, narrow, form, 2, range(1, 4), TWO | {"top_k": 4}, **options)


def test_plain_experts_with_a_weighted_input(kernels, dtype):
    routing = {"top_k": 1, "score": "sigmoid", "normalize": False}
    compare_experts(kernels, dtype, QuantScheme(), 5, range(6), routing, weigh_input=True)


@pytest.mark.parametrize("rows", [33, 1030])
def test_one_expert_takes_many_tiles_and_its_neighbour_none(kernels, narrow, rows):
    routing = TWO | {"bias": torch.tensor([0, 0, 0, 9, -9, 0.0])}
    compare_experts(kernels, narrow, FORMS["mxfp4"], rows, range(3, 6), routing)


def test_a_table_may_name_one_expert_twice_for_a_token(kernels, narrow):
    routing = TWO | {"by_token": torch.tensor([[1, 1]], dtype=torch.int32)}
    compare_experts(kernels, narrow, QuantScheme(), 9, range(2), routing)
