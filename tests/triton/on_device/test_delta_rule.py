"""The chunked delta rule and the gates against torch's token-by-token version."""

from dataclasses import replace

import pytest
import torch

from disagg_worker.core.kv_layout import NO_BLOCK
from disagg_worker.ops.checks.recurrent import random_delta_rule
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.recurrent import DeltaShape
from disagg_worker.ops.torch import recurrent
from tests.support.paged import ERRORS, only_padding, padded_batch, shuffled_seqs

ODD = DeltaShape(key_heads=1, group=2, key_dim=20, value_dim=24, taps=4)
# Cached and new tokens: at, just after and across blocks' ends, and with the most replayed.
LENGTHS = [(0, 1), (15, 1), (16, 1), (17, 4), (31, 2), (30, 35)]


def compare(kernels, shape, dtype, lengths, change=lambda rule, qkv, gates: None):
    seqs, blocks = shuffled_seqs(lengths, 16)
    seqs[-1].tables[0][2] = NO_BLOCK
    batch, found = padded_batch(kernels, seqs), []
    for run in (kernels.gated_delta_rule, recurrent.gated_delta_rule):
        noise, rows = Noise(torch.float32, kernels.device), len(batch.positions)
        rule = random_delta_rule(noise, shape, blocks)
        # With a stride, as a part of a projection has.
        qkv = noise.floats(rows, sum(shape.widths) + 8).to(dtype)[:, :-8]
        gates = noise.floats(rows, 2 * shape.heads).to(dtype)
        change(rule, qkv, gates)
        found.append((run(qkv, gates, rule, batch), rule.states.data, rule.inputs.data))
    (*actual, inputs), (*expected, expected_inputs) = found
    assert torch.equal(inputs, expected_inputs)
    for ours, right in zip(actual, expected, strict=True):
        assert (ours - right).abs().max() <= ERRORS[dtype] * right.abs().max()


def test_outputs_states_and_cached_inputs_match_wherever_a_step_starts(kernels):
    compare(kernels, ODD, torch.float32, LENGTHS)


def test_narrow_activations_in_several_key_heads_of_the_published_size(kernels, narrow):
    compare(kernels, DeltaShape(2, 1, 128, 128, 4), narrow, [(30, 4)])


@pytest.mark.parametrize("log_rate", [-12.0, 8.0])
def test_one_key_repeated_at_full_strength_with_hardly_any_or_total_decay(kernels, log_rate):
    def repeat(rule, qkv, gates):
        qkv[:] = qkv[0].clone()
        gates[:, : ODD.heads] = 20
        rule.log_rates[:] = log_rate

    compare(kernels, ODD, torch.float32, [(0, 34)], repeat)


def test_padding_writes_nothing(kernels):
    noise = Noise(torch.float32, kernels.device)
    rule, batch = random_delta_rule(noise, ODD, 2), only_padding(3).to(kernels.device)
    caches = [rule.inputs.data, rule.states.data]
    before = [cache.clone() for cache in caches]
    kernels.gated_delta_rule(noise.floats(3, 88), noise.floats(3, 4), rule, batch)
    assert all(map(torch.equal, caches, before))
    with pytest.raises(ValueError, match="not those of"):
        kernels.gated_delta_rule(
            noise.floats(3, 160),
            noise.floats(3, 6),
            replace(rule, shape=ODD._replace(taps=3)),
            batch,
        )


def test_gates(kernels, dtype):
    noise = Noise(torch.float32, kernels.device)
    x, wide, add = (noise.floats(5, width).to(dtype) for width in (120, 130, 120))
    gate, norm = wide[:, 10:], noise.norm(40)
    for name, args, named in (
        ("gated_head_norm", (x, gate, norm), {}),
        ("sigmoid_gate", (x, gate), {}),
        ("sigmoid_gate", (x, gate[:, :1]), {"add": add}),
    ):
        actual, expected = (getattr(each, name)(*args, **named) for each in (kernels, recurrent))
        assert (actual - expected).abs().max() <= ERRORS[dtype] * expected.abs().max()
