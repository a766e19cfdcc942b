"""Checks of the delta rule and the gates."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import NO_BLOCK, STATE_TOKENS
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.ops.checks.rig import Check, Rig, prompt
from disagg_worker.ops.interface import KVCache, Norm
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.recurrent import DeltaRule, DeltaShape


def gated_delta_rule(qkv: Tensor, gates: Tensor, rule: DeltaRule, batch: InputBatch) -> Check:
    # Heads are independent, and torch is slow.
    return Check(_delta_rule, sizes=(rule.shape._replace(key_heads=min(2, rule.shape.key_heads)),))


def random_delta_rule(noise: Noise, shape: DeltaShape, blocks: int) -> DeltaRule:
    """Its states last for tens of tokens."""
    state = shape.key_dim * shape.value_dim
    return DeltaRule(
        shape=shape,
        filters=tuple(noise.floats(width, 1, shape.taps) / 2 for width in shape.widths),
        log_rates=noise.floats(shape.heads) - 3,
        step_biases=noise.floats(shape.heads),
        inputs=KVCache(noise.floats(blocks, 1, shape.key_heads, STATE_TOKENS, shape.input_width)),
        states=KVCache(noise.floats(blocks, 1, shape.heads, 1, state) / 4),
    )


def _delta_rule(rig: Rig, shape: DeltaShape) -> Iterator[Tensor]:
    rule = random_delta_rule(rig, shape, blocks=7)
    # One resumes within a block and skips another, one starts, and one decodes.
    chunk = ScheduledSeq([0] * (3 * STATE_TOKENS), 2 * STATE_TOKENS - 2, [[3, 1, NO_BLOCK, 4, 0]])
    decode = replace(chunk, tokens=[0], start=STATE_TOKENS + 1, tables=[[3, 6]])
    yield rig.run(
        lambda batch, qkv, gates: rig.ops.gated_delta_rule(qkv, gates, rule, batch),
        [chunk, ScheduledSeq([0] * 5, 0, [[2]]), decode],
        sum(shape.widths),
        2 * shape.heads,
    )
    yield from (rule.inputs.data, rule.states.data)


def gated_head_norm(x: Tensor, gate: Tensor, norm: Norm) -> Check:
    return Check(_head_norm, sizes=(len(norm.weight),))


def _head_norm(rig: Rig, width: int) -> Iterator[Tensor]:
    ops, norm = rig.ops, rig.norm(width)
    yield rig.run(lambda _, x, z: ops.gated_head_norm(x, z, norm), prompt(3), 3 * width, 3 * width)


def sigmoid_gate(x: Tensor, gate: Tensor, *, add: Tensor | None = None) -> Check:
    return Check(_sigmoid_gate, torch.float32, (x.shape[1], gate.shape[1], add is not None))


def _sigmoid_gate(rig: Rig, width: int, gate_width: int, adds: bool) -> Iterator[Tensor]:
    def forward(_: InputBatch, x: Tensor, gate: Tensor, add: Tensor) -> Tensor:
        return rig.ops.sigmoid_gate(x, gate, add=add if adds else None)

    yield rig.run(forward, prompt(3), width, gate_width, width)
