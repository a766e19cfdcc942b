"""Checks of linear layers and experts, for each format of weights."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.checks.rig import Check, Rig, prompt
from disagg_worker.ops.interface import (
    ExpertWeights,
    MoEGate,
    Weight,
)
from disagg_worker.ops.quantized import QuantScheme

# (M, K) for each GEMM tiling of some back end. The large K exercises split-K.
_MATMULS = ((1, 128), (2, 128), (3, 1024), (8, 128), (143, 128))


def _of_weight(run: Callable[..., Iterator[Tensor]], weight: Weight) -> Check:
    return Check(run, weight.dtype, (QuantScheme.of(weight),))


def _linear(rig: Rig, scheme: QuantScheme) -> Iterator[Tensor]:
    ops, bias = rig.ops, rig.floats(90)
    for tokens, depth in _MATMULS:
        weight = ops.pack(rig.stored(scheme, 90, depth))
        forward = partial(lambda w, _, x, y: ops.linear(x, w, bias=bias, add=y), weight)
        yield rig.run(forward, prompt(tokens), depth, 90)
    if scheme.element in (None, "int8"):
        yield rig.run(lambda batch: ops.embed(weight, batch, first=2), prompt(95))


def _gated_linear(rig: Rig, scheme: QuantScheme) -> Iterator[Tensor]:
    weight = rig.ops.pack_gated(rig.stored(scheme, 90, 128), rig.stored(scheme, 90, 128))
    gated = partial(rig.ops.gated_linear, bias=rig.floats(2, 90), limit=1.5)
    for tokens in (1, 8, 70):
        yield rig.run(lambda _, x: gated(x, weight), prompt(tokens), 128)


def _head_linear(rig: Rig, scheme: QuantScheme) -> Iterator[Tensor]:
    weights = rig.ops.pack_heads(rig.stored(scheme, 2 * 48, 128), 2)
    for tokens in (3, 70):
        yield rig.run(lambda _, x: rig.ops.head_linear(x, weights), prompt(tokens), 2 * 128)


def _moe(rig: Rig, inward: QuantScheme, outward: QuantScheme) -> Iterator[Tensor]:
    ops, shapes = rig.ops, ((inward, 32, 64), (inward, 32, 64), (outward, 64, 32))
    held = ops.pack_experts(range(1, 8), lambda _: ExpertWeights(*(rig.stored(*s) for s in shapes)))
    scorer = ops.pack(torch.eye(8))  # It gives the float32 logits that a gate needs.
    grouped = MoEGate(top_k=3, score="sigmoid", bias=rig.floats(8) / 8, groups=4, kept_groups=2)

    def forward(gate: MoEGate, batch: InputBatch, x: Tensor, y: Tensor, scores: Tensor) -> Tensor:
        logits = ops.linear(scores, scorer)
        return ops.moe(x, logits, gate, held, batch, weigh_input=gate.groups == 1, limit=1, add=y)

    for tokens, gate in ((3, grouped), (70, MoEGate(top_k=2, score="softmax", scale=2.5))):
        yield rig.run(partial(forward, gate), prompt(tokens), 64, 64, 8)


pack, pack_gated, pack_heads = (
    partial(_of_weight, run) for run in (_linear, _gated_linear, _head_linear)
)


def pack_experts(expert: ExpertWeights) -> Check:
    return Check(_moe, expert.down.dtype, (QuantScheme.of(expert.up), QuantScheme.of(expert.down)))
