"""The time of a step of Llama 3 70B in FP8 on four H200s. It is an estimate.

The counts are those of `make gpu-cost`, and the rates those measured in docs/gpu.md. The host's
time to launch a step that is too large for a graph is left out, which favours mixed steps.
"""

import json
from pathlib import Path

_COUNTS = json.loads((Path(__file__).parents[1] / "gpu_cost/recorded.json").read_text())["counts"]
_COUNTED_PROMPT, _COUNTED_CONTEXT = 8192, 2048
# Each rank multiplies a token by its quarter of the layers' 68.5e9 weights.
_MULTIPLY_FLOP = 2 * 68.5e9 / 4
# Published, and the same for H100 and H200.
_PEAK_FLOPS, _PEAK_FP8_FLOPS = 989e12, 1979e12

# Measured: a lone step of Llama 3 8B, which reads 15 GB; decode attention over an FP8 cache; and
# prefill attention. All other arithmetic is assumed to reach the same share of its peak.
_WEIGHT_BYTES_PER_S, _KV_BYTES_PER_S, _ATTENTION_FLOPS = 15.0e9 / 4.75e-3, 2220e9, 609e12
_EFFICIENCY = _ATTENTION_FLOPS / _PEAK_FLOPS
# Assumed: a 400 Gb/s link for each rank. The last quarter of the layers is sent after the step.
_LINK_BYTES_PER_S, _UNHIDDEN, _HANDOFF_S = 40e9, 1 / 4, 0.002


def _count(name):
    return _COUNTS[f"llama-70b-fp8 {name}"]


_KV_BYTES = _count("decode_1_kv_bytes") / _COUNTED_CONTEXT
WEIGHTS_S = (_count("decode_1_bytes") - _count("decode_1_kv_bytes")) / _WEIGHT_BYTES_PER_S
CONTEXT_TOKEN_S = _KV_BYTES / _KV_BYTES_PER_S
PAIR_S = _count("prefill_attention_flop") / (_COUNTED_PROMPT**2 / 2) / _ATTENTION_FLOPS
MULTIPLY_S = _MULTIPLY_FLOP / _PEAK_FP8_FLOPS / _EFFICIENCY
# All-reduces, norms and the like.
OTHER_S = (
    _count("prefill_roofline_s H100") - _count("prefill_attention_flop") / _PEAK_FLOPS
) / _COUNTED_PROMPT / _EFFICIENCY - MULTIPLY_S


def step_s(tokens, context_tokens, pairs=0):
    """A few tokens are multiplied for free while the weights are read."""
    attention_s = context_tokens * CONTEXT_TOKEN_S + pairs * PAIR_S
    return max(WEIGHTS_S, tokens * MULTIPLY_S) + tokens * OTHER_S + attention_s


def tokens_within(limit_s, rows, context_tokens, position):
    """How many tokens of a prompt, from `position` on, a step with these streams has time for."""
    left_s = limit_s - rows * OTHER_S - context_tokens * CONTEXT_TOKEN_S
    token_s = OTHER_S + position * PAIR_S
    by_memory = (left_s - WEIGHTS_S) / token_s
    return int(min(by_memory, (left_s - rows * MULTIPLY_S) / (token_s + MULTIPLY_S)))


def prefill_s(tokens):
    return step_s(tokens, 0, tokens**2 / 2)


def work_s(prompt, answer):
    """A request's share of steps that are all full."""
    context_s = answer * (prompt + answer / 2) * CONTEXT_TOKEN_S
    return (prompt + answer) * (MULTIPLY_S + OTHER_S) + prompt**2 / 2 * PAIR_S + context_s


def transfer_s(tokens):
    return _HANDOFF_S + _UNHIDDEN * tokens * _KV_BYTES / _LINK_BYTES_PER_S
