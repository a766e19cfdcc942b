"""Gated DeltaNet, token by token, and the gates that its models put around other layers."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import NO_BLOCK, STATE_TOKENS
from disagg_worker.ops.interface import Norm
from disagg_worker.ops.recurrent import L2_EPSILON, DeltaRule, DeltaShape
from disagg_worker.ops.torch.elementwise import normalize


def gated_delta_rule(qkv: Tensor, gates: Tensor, rule: DeltaRule, batch: InputBatch) -> Tensor:
    """`qkv` is [queries | keys | values], and `gates` is [strengths | time steps]."""
    rule.check(qkv.shape[1], gates.shape[1])
    shape = rule.shape
    parts = (*torch.split(qkv, list(shape.widths), 1), *gates.chunk(2, 1))
    inputs = torch.cat([torch.unflatten(p, 1, (shape.key_heads, -1)) for p in parts], 2).float()
    out = qkv.new_zeros(len(qkv), shape.widths[2])
    for tokens, tables in batch.sequences():
        own, start = slice(tokens.start, tokens.stop), int(batch.positions[tokens.start])
        out[own] = _sequence(inputs[own], start, tables[rule.states.group].tolist(), rule)
    return out


def gated_head_norm(x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
    """Normalizes each head, which is as wide as the norm, and multiplies by `silu(gate)`."""
    heads = normalize(torch.unflatten(x.double(), 1, (-1, len(norm.weight))), norm)
    return (heads.flatten(1) * silu(gate.double())).to(x.dtype)


def sigmoid_gate(x: Tensor, gate: Tensor, *, add: Tensor | None = None) -> Tensor:
    """`x * sigmoid(gate) + add`. The gate is as wide as `x`, or has one column."""
    gated = x.double() * gate.double().sigmoid()
    return (gated if add is None else gated + add).to(x.dtype)


def _sequence(new: Tensor, start: int, table: list[int], rule: DeltaRule) -> Tensor:
    shape, cached, states = rule.shape, rule.inputs.data[:, 0], rule.states.data[:, 0, :, 0]
    full, replayed = divmod(start, STATE_TOKENS)
    state = new.new_zeros(shape.heads, shape.key_dim, shape.value_dim, dtype=torch.float64)
    before = new.new_zeros(shape.key_heads, STATE_TOKENS, shape.input_width)
    if full:
        state, before = states[table[full - 1]].view_as(state).double(), cached[table[full - 1]]
    history = [before, cached[table[full], :, :replayed], new.transpose(0, 1)]
    rows = torch.cat(history, 1).transpose(0, 1)[STATE_TOKENS - shape.taps + 1 :].double()
    outputs = []
    for position, step in enumerate(zip(*_steps(rows, rule), strict=True), start - replayed):
        query, key, value, strength, decay = step
        state = state * decay
        state = state + key.mT * (strength * (value - key @ state))
        outputs.append((query @ state).flatten())
        block, row = table[position // STATE_TOKENS], position % STATE_TOKENS
        if row == STATE_TOKENS - 1:
            state = state.float().double()  # As a later step would find it.
        if block != NO_BLOCK and position >= start:
            cached[block, :, row] = new[position - start]
            if row == STATE_TOKENS - 1:
                states[block] = state.flatten(1)
    return torch.stack(outputs[replayed:])


def _steps(rows: Tensor, rule: DeltaRule) -> list[Tensor]:
    """Each is [token, value head, 1, feature]. The first rows only feed the convolution."""
    shape = rule.shape
    filters = torch.cat([f.view(shape.key_heads, -1, shape.taps) for f in rule.filters], 1)
    windows = rows[..., : filters.shape[1]].unfold(0, shape.taps, 1)
    sizes = [shape.key_dim, shape.key_dim, shape.group * shape.value_dim]
    queries, keys, values = torch.split(silu((windows * filters).sum(-1)), sizes, 2)
    gates = rows[shape.taps - 1 :, :, filters.shape[1] :]
    strengths, steps = (each.flatten(1) for each in gates.chunk(2, 2))
    decays = (-rule.log_rates.double().exp() * softplus(steps + rule.step_biases)).exp()
    parts = (_unit(queries, shape) * shape.key_dim**-0.5, _unit(keys, shape), values)
    return [p.reshape(len(p), shape.heads, 1, -1) for p in (*parts, strengths.sigmoid(), decays)]


def _unit(x: Tensor, shape: DeltaShape) -> Tensor:
    scaled = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPSILON)
    return scaled.repeat_interleave(shape.group, 1)
