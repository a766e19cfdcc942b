"""Checks of the norms, the copies and the sampler."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.ops.checks.rig import Check, Rig, prompt
from disagg_worker.ops.interface import (
    Norm,
    SamplingTensors,
)


def rms_norm(x: Tensor, norm: Norm) -> Check:
    return Check(_rms_norm, sizes=(x.shape[1],))


def _rms_norm(rig: Rig, width: int) -> Iterator[Tensor]:
    norm = rig.norm(width)
    yield rig.run(lambda _, x: rig.ops.rms_norm(x, norm), prompt(3), width)


def add_rms_norm(residual: Tensor, x: Tensor, norm: Norm) -> Check:
    return Check(_add_rms_norm, sizes=(x.shape[1],))


def _add_rms_norm(rig: Rig, width: int) -> Iterator[Tensor]:
    ops, norm = rig.ops, rig.norm(width)

    def forward(_: InputBatch, residual: Tensor, x: Tensor) -> Tensor:
        return ops.concat([ops.add_rms_norm(residual, x, norm), residual])

    yield rig.run(forward, prompt(3), width, width)


def qk_squares(qkv: Tensor, query_width: int, key_width: int) -> Check:
    return Check(_qk_squares, sizes=(query_width, key_width))


def _qk_squares(rig: Rig, query_width: int, key_width: int) -> Iterator[Tensor]:
    qkv = rig.floats(3, query_width + 2 * key_width)
    qkv[:, query_width:] *= 2
    yield rig.run(lambda _, x: rig.ops.qk_squares(x, query_width, key_width), prompt(3), qkv)


def qk_norm(qkv: Tensor, squares: Tensor, query_norm: Norm, key_norm: Norm, ranks: int) -> Check:
    return Check(_qk_norm, sizes=(len(query_norm.weight), len(key_norm.weight)))


def _qk_norm(rig: Rig, query_width: int, key_width: int) -> Iterator[Tensor]:
    ops, norms = rig.ops, (rig.norm(query_width), rig.norm(key_width))

    def forward(_: InputBatch, qkv: Tensor) -> Tensor:
        return ops.qk_norm(qkv, ops.qk_squares(qkv, 1, 1), *norms, 2)

    yield rig.run(forward, prompt(3), 1 + rig.floats(3, query_width + 2 * key_width).abs())


def copies(*_: object) -> Check:
    return Check(_copies)


def _copies(rig: Rig) -> Iterator[Tensor]:
    ops, states = rig.ops, rig.ops.hidden_states(16, 74)

    def forward(batch: InputBatch, x: Tensor) -> Tensor:
        ops.store_hidden(x, states)
        x = ops.add(ops.all_tokens(ops.local_tokens(x, batch), batch), x)
        both = ops.concat([ops.columns(x, 3, 50), ops.load_hidden(states, batch)])
        return ops.select_outputs(both, batch)

    first = ScheduledSeq([0] * 4, 0, [[0]], SamplingParams(), drafts=1, hidden_from=2)
    yield rig.run(forward, [first, replace(first, tokens=[0] * 2, dp_rank=1)], 74)


def sample(*_: object) -> Check:
    return Check(_sample)


def _sample(rig: Rig) -> Iterator[Tensor]:
    logits, column = 2 * rig.floats(7, 1000), partial(torch.tensor, device=rig.ops.device)
    logits[:, ::3], logits[-1, -2] = -torch.inf, torch.nan
    params = SamplingTensors(
        positions=column([1, 2, 3, 4, 5, -1, 7], dtype=torch.int32),
        temperatures=column([0, 1.5, 2, 1, 2, 1, 1]),
        top_ks=column([0, 0, 40, 0, 300, 0, 0], dtype=torch.int32),
        top_ps=column([1, 1, 1, 0.3, 0.4, 1, 1], dtype=torch.float64),
        seeds=column([0, 1, 2, -(2**63), 4, 0, 0]),
        choices=column([0, 0, 1, 0, 0, 0, 0], dtype=torch.int32),
    )
    yield rig.ops.sample(logits, params)
