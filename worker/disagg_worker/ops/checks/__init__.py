"""The start-up comparison of each tuned kernel with its operation's torch implementation.

Each public function takes a real call's arguments, and returns a `Check` of that dtype and shape.
A check runs one operation alone, since in a whole model rounding would sometimes change an expert.
"""

from disagg_worker.ops.checks.attention import (
    gather_kv,
    merge_attention,
    mla_rope_and_cache,
    paged_attention,
    rope_and_cache,
    unpaged_attention,
    unpaged_heads,
)
from disagg_worker.ops.checks.deepseek_v4 import (
    cache_window,
    compress,
    hc_gates,
    hc_read,
    hc_write,
    sparse_attention,
)
from disagg_worker.ops.checks.elementwise import (
    add_rms_norm,
    copies,
    qk_norm,
    qk_squares,
    rms_norm,
    sample,
)
from disagg_worker.ops.checks.linear import pack, pack_experts, pack_gated, pack_heads
from disagg_worker.ops.checks.lora import add_lora, silu_and_mul
from disagg_worker.ops.checks.recurrent import gated_delta_rule, gated_head_norm, sigmoid_gate
from disagg_worker.ops.checks.rig import TOLERANCES, Check
from disagg_worker.ops.checks.sparse_mla import (
    cache_index_keys,
    select_tokens,
    sparse_mla_attention,
)

__all__ = [
    "TOLERANCES",
    "Check",
    "add_lora",
    "add_rms_norm",
    "cache_index_keys",
    "cache_window",
    "compress",
    "copies",
    "gated_delta_rule",
    "gated_head_norm",
    "gather_kv",
    "hc_gates",
    "hc_read",
    "hc_write",
    "merge_attention",
    "mla_rope_and_cache",
    "pack",
    "pack_experts",
    "pack_gated",
    "pack_heads",
    "paged_attention",
    "qk_norm",
    "qk_squares",
    "rms_norm",
    "rope_and_cache",
    "sample",
    "select_tokens",
    "sigmoid_gate",
    "silu_and_mul",
    "sparse_attention",
    "sparse_mla_attention",
    "unpaged_attention",
    "unpaged_heads",
]
