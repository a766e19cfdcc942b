"""Checks of linear layers and experts, for each format of weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.checks.rig import Check, Rig, prompt
from disagg_worker.ops.interface import (
    BiasedExperts,
    ExpertWeights,
    MoEGate,
    Weight,
)
from disagg_worker.ops.quantized import QuantizedWeight, QuantScheme

# (M, N, K) for each GEMM tiling of some back end. The large K exercises split-K. The last has the
# rows and the alignment that libraries ask for.
_MATMULS = (
    *((tokens, 90, 128) for tokens in (1, 2, 8, 40, 271)),
    (3, 90, 1024),
    (515, 32, 256),
)
# An expert's inner value may round the other way, the more so as FP8 is added with fewer bits.
_ROUNDED_INPUTS_TOLERANCE = 4e-2


def _check(run: Callable[..., Iterator[Tensor]], *weights: Weight) -> Check:
    rounds = any(isinstance(each, QuantizedWeight) and each.has_8_bit_inputs for each in weights)
    schemes = tuple(map(QuantScheme.of, weights))
    return Check(run, weights[0].dtype, schemes, _ROUNDED_INPUTS_TOLERANCE if rounds else 0.0)


def _cases(rig: Rig, scheme: QuantScheme) -> Iterator[tuple[int, Weight]]:
    for tokens, width, depth in _MATMULS:
        yield tokens, (weight := rig.stored(scheme, width, depth))
    # Kernels have faster ways for a weight with one scale, and for one that 16 bits hold.
    if isinstance(weight, Tensor):
        yield 3, (weight * 64).round() / 64
    elif scheme.activations == "fp8_static":
        yield tokens, replace(weight, row_scales=weight.row_scales[:1].repeat(width))


def _linear(rig: Rig, scheme: QuantScheme) -> Iterator[Tensor]:
    ops = rig.ops
    for tokens, stored in _cases(rig, scheme):
        weight, bias = ops.pack(stored), rig.floats(stored.shape[0])
        forward = partial(lambda w, b, _, x, y: ops.linear(x, w, bias=b, add=y), weight, bias)
        yield rig.run(forward, prompt(tokens), weight.columns, weight.rows)
    if scheme in (QuantScheme(), QuantScheme("int8")):
        yield rig.run(lambda batch: ops.embed(weight, batch, first=2), prompt(95))


def _gated_linear(rig: Rig, scheme: QuantScheme) -> Iterator[Tensor]:
    weight = rig.ops.pack_gated(*rig.gated(scheme, 88, 128))
    gated = partial(rig.ops.gated_linear, bias=rig.floats(2, 88), limit=1.5)
    for tokens in (1, 8, 70, 515):
        yield rig.run(lambda _, x: gated(x, weight), prompt(tokens), 128)


def _head_linear(rig: Rig, scheme: QuantScheme) -> Iterator[Tensor]:
    weights = rig.ops.pack_heads(rig.stored(scheme, 2 * 48, 128), 2)
    for tokens in (3, 70, 271):
        yield rig.run(lambda _, x: rig.ops.head_linear(x, weights), prompt(tokens), 2 * 128)


def _moe(
    rig: Rig, inward: QuantScheme, outward: QuantScheme, biased: bool = False
) -> Iterator[Tensor]:
    ops = rig.ops
    scorer = ops.pack(torch.eye(8))  # It gives the float32 logits that a gate needs.
    grouped = MoEGate(top_k=3, score="sigmoid", bias=rig.floats(8) / 8, groups=4, kept_groups=2)
    plain = MoEGate(top_k=2, score="softmax", scale=2.5)

    def run(tokens: int, gate: MoEGate, here: range, hidden: int) -> Tensor:
        def read(_: int) -> ExpertWeights:
            return ExpertWeights(*rig.gated(inward, 32, hidden), rig.stored(outward, hidden, 32))

        held = ops.pack_experts(here, read)
        moe = partial(ops.moe, weigh_input=gate is plain, limit=1)
        if biased:
            down = None if gate is plain else rig.floats(len(here), hidden) / 4
            moe = partial(moe, biased=BiasedExperts(rig.floats(len(here), 64), down, 1.7))

        def forward(batch: InputBatch, x: Tensor, y: Tensor, scores: Tensor) -> Tensor:
            return moe(x, ops.linear(scores, scorer), gate, held, batch, add=y)

        return rig.run(forward, prompt(tokens), hidden, hidden, 8)

    # One for each tiling, and a deep one for split-K.
    yield run(3, grouped, range(1, 8), 64)
    yield run(70, plain, range(1, 8), 64)
    yield run(180, grouped, range(2, 4), 64)
    yield run(2, MoEGate(top_k=8, score="sigmoid"), range(3, 4), 512)


pack, pack_gated, pack_heads = (
    partial(_check, run) for run in (_linear, _gated_linear, _head_linear)
)


def pack_experts(expert: ExpertWeights, *, biased: bool = False) -> Check:
    check = _check(_moe, expert.up, expert.down)
    return check._replace(sizes=(*check.sizes, biased)) if biased else check
