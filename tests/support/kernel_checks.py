"""The start-up checks that a model of every kind would ask for, as (operation, check)."""

from types import SimpleNamespace

import torch

from disagg_worker.core.kv_layout import AttentionWindow
from disagg_worker.ops import checks
from disagg_worker.ops.interface import (
    Compressor,
    ExpertWeights,
    HyperConnection,
    IndexerInputs,
    KVCache,
)
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.recurrent import DeltaShape
from disagg_worker.ops.table import Op, Ops, passes

PACKS = ("pack", "pack_gated", "pack_heads", "pack_experts")
COPIES = [name for name, op in vars(Ops).items() if getattr(op, "check", None) is checks.copies]


def kernels_of(backend):
    """The names of those that have a check of their own."""
    checked = [name for name, op in vars(Ops).items() if isinstance(op, Op) and op.check]
    return {name for name in (*PACKS, *checked) if hasattr(backend, name)}


def failures(backend, listed):
    own = [(name, check) for name, check in listed if hasattr(backend, name)]
    return [(name, str(check)) for name, check in own if not passes(backend, backend, name, check)]


def weight_checks(dtype, scheme):
    weight = Noise(dtype).stored(scheme, 2, 128)
    expert = ExpertWeights(weight, weight, weight)
    listed = [(name, getattr(checks, name)(weight)) for name in PACKS[:3]]
    # gpt-oss is published plain and in MXFP4.
    is_published = scheme.element is None or (scheme.element, scheme.group) == ("e2m1", 32)
    biases = (False, True) if is_published else (False,)
    return [*listed, *((PACKS[3], checks.pack_experts(expert, biased=each)) for each in biases)]


def cache_checks(dtype, *, published=False):
    """With small sizes, or with one rank's share of Llama's, DeepSeek-V3's and DeepSeek-V4's."""
    heads, head_dim, rank, rope_dim = (8, 128, 512, 64) if published else (2, 16, 16, 8)
    noise, reach = Noise(torch.float32), 128 if published else 20
    norm, rope = noise.norm(rank), noise.rope(1, rope_dim)

    def cache(parts, tokens, width, window=None):
        data = torch.empty(1, parts, 1, tokens, width, dtype=dtype)
        return KVCache(data, attention_window=AttentionWindow(window))

    def compressor(ratio, width):
        rows = cache(1, 128 // ratio, width)
        return Compressor(ratio=ratio, bias=None, norm=norm, tail=None, rows=rows)

    gqa, mla = cache(2, 16, head_dim), cache(1, 16, rank + rope_dim)
    window, fine = cache(1, 128, rank, reach), compressor(4, rank)
    coarse = compressor(128 if published else 16, rank)
    indexer = IndexerInputs(None, _row(heads), compressor(4, head_dim), reach)
    rotary, sliding = _row(heads * rope_dim), cache(2, 16, head_dim, reach)
    sparse = (None, torch.empty(heads), window, rope, None)
    index, top_k = cache(1, 16, head_dim), 2048 if published else 40
    calls = [
        ("rope_and_cache", (_row((heads + 2) * head_dim), None, gqa), {}),
        ("rope_and_cache", (_row((heads + 2) * head_dim), rope, gqa), {}),
        ("attention", (_row(heads * head_dim), sliding, None), {"scale": 1}),
        ("attention", (_row(heads * head_dim), gqa, None), {"scale": 1, "sinks": _row(heads)}),
        ("mla_rope_and_cache", (_row(heads * rank), rotary, None, norm, rope, mla, None), {}),
        ("gather_kv", (gqa,), {}),
        ("gather_kv", (mla,), {}),
        ("merge_attention", (torch.empty(1, heads, head_dim),), {}),
        (
            "mla_attention",
            (_row(heads * (rank + rope_dim)), mla, None),
            {"scale": 1, "kv_lora_rank": rank},
        ),
        ("cache_index_keys", (None, None, rope, index, None), {}),
        ("select_tokens", (None, _row(heads), index, rope, None), {"top_k": top_k}),
        (
            "sparse_mla_attention",
            (_row(heads * (rank + rope_dim)), _row(top_k), mla, None),
            {"scale": 1, "kv_lora_rank": rank},
        ),
        ("cache_window", (None, norm, rope, window, None), {}),
        ("compress", (_row(4 * rank), fine, rope, None), {}),
        ("compress", (_row(2 * rank), coarse, rope, None), {}),
        ("sparse_attention", sparse, {}),
        ("sparse_attention", sparse, {"compressed": coarse}),
        ("sparse_attention", sparse, {"compressed": fine, "indexer": indexer}),
    ]
    return [(name, vars(Ops)[name].check(*args, **options)) for name, args, options in calls]


def other_checks(hidden=74):
    streams, unused = (
        _row(4 * hidden),
        dict.fromkeys(["weight", "scales", "norm_epsilon", "epsilon"]),
    )
    delta_rule = SimpleNamespace(shape=DeltaShape(1, 2, 16, 16, 4))
    adapters = SimpleNamespace(a=torch.empty(1, 2, 20, hidden), widths=(hidden, 24))
    listed = [
        ("rms_norm", checks.rms_norm(_row(hidden), None)),
        ("add_rms_norm", checks.add_rms_norm(None, _row(hidden), None)),
        ("qk_squares", checks.qk_squares(None, 1100, 24)),
        ("qk_norm", checks.qk_norm(None, None, *map(Noise(torch.float32).norm, (1100, 24)), 2)),
        ("unpaged_attention", checks.unpaged_heads(4, 2, 24, 16)),
        ("gated_delta_rule", checks.gated_delta_rule(None, None, delta_rule, None)),
        ("gated_head_norm", checks.gated_head_norm(None, None, Noise(torch.float32).norm(24))),
        ("sigmoid_gate", checks.sigmoid_gate(_row(hidden), _row(1), add=_row(hidden))),
        ("silu_and_mul", checks.silu_and_mul(_row(2 * hidden), 1.5)),
        ("add_lora", checks.add_lora(None, None, adapters, None, None)),
        ("sample", checks.sample()),
        ("hc_write", checks.hc_write(streams, _row(24), _row(hidden))),
        *((name, checks.copies()) for name in COPIES),
    ]
    for gates in (4, 24):
        connection = HyperConnection(streams=4, bias=torch.empty(gates), rounds=20, **unused)
        listed.append(("hc_gates", checks.hc_gates(streams, connection)))
        listed.append(("hc_read", checks.hc_read(streams, _row(gates), 4)))
    return listed


def _row(width):
    return torch.empty(1, width)
