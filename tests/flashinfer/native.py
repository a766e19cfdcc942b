"""Stands in for FlashInfer's compiled launchers, beneath its real Python.

So each call goes through the installed library's signatures and validation. Arguments are named by
the launcher's C++ declaration, and layouts are decoded by the library's own torch references.
"""

import math
import re
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import flashinfer
import torch
from flashinfer.jit import env
from flashinfer.trace.templates.gemm import _unswizzle_batched_sf_128x4, _unswizzle_sf_128x4
from flashinfer.trace.templates.moe import _dequantize_fp4_tensor, _trtllm_unshuffle_weight
from flashinfer.trace.templates.quantize import _quantize_fp4_block_scale
from torch.nn.functional import silu
from torch.utils._python_dispatch import _disable_current_modes

FP8 = torch.float8_e4m3fn
KV_TILE_TOKENS = 128
# Each launcher's file, and its name there.
SOURCES = {
    "trtllm_paged_attention_decode": "trtllm_fmha_kernel_launcher.cu",
    "trtllm_ragged_attention": "trtllm_fmha_kernel_launcher.cu",
    "trtllm_fp4_block_scale_moe": "trtllm_fused_moe_kernel_launcher.cu",
    "fp4_quantize": "nv_internal/tensorrt_llm/thop/fp4Quantize.cpp",
    "fp4_gemm": "fp4_gemm_cutlass.cu",
}


@cache
def parameters(launcher):
    source = (env.FLASHINFER_CSRC_DIR / SOURCES[launcher]).read_text()
    declared = re.search(rf"^\S+ {launcher}\((.*?)\) {{", source, re.M | re.S)[1]
    return [each.split()[-1] for each in re.sub(r"<[^<>]*>", "", declared).split(",")]


class Native:
    """`faults` has a function for a launcher, which sees its arguments first and may raise."""

    def __init__(self):
        self.calls, self.faults = defaultdict(list), {}

    def fp4_gemm_tactic_num(self):
        return 1

    def __getattr__(self, launcher):
        def launch(*values):
            given = SimpleNamespace(**dict(zip(parameters(launcher), values, strict=True)))
            self.calls[launcher].append(given)
            self.faults.get(launcher, lambda _: None)(given)
            with _disable_current_modes():
                return globals()[launcher](given)

        return launch


@contextmanager
def on_a_b200():
    native = Native()
    module = SimpleNamespace(build_and_load=lambda: native, get_library_paths=tuple)
    card = SimpleNamespace(major=10, minor=0, multi_processor_count=148)
    stand_ins = {
        "utils.get_device_properties": card,
        "decode.gen_trtllm_gen_fmha_module": module,
        "prefill.gen_trtllm_gen_fmha_module": module,
        "mla._batch_mla._backends.trtllm_gen_backend.gen_trtllm_gen_fmha_module": module,
        "quantization.fp4_quantization.gen_fp4_quantization_sm100_module": module,
        "gemm.gemm_base.gen_gemm_sm100_module_cutlass_fp4": module,
        "fused_moe.core.gen_trtllm_gen_fused_moe_sm100_module": module,
        "gemm.gemm_base._get_stream_cache_buf": torch.empty(16, dtype=torch.uint8),
    }
    for where in ("utils", "quantization.fp4_quantization", "gemm.gemm_base", "fused_moe.core"):
        stand_ins[f"{where}.get_compute_capability"] = (10, 0)
    with ExitStack() as stack:
        for name, value in stand_ins.items():
            stack.enter_context(patch(f"{flashinfer.__name__}.{name}", return_value=value))
        stack.enter_context(patch("torch.cuda.current_device", return_value=0))
        yield native


def dense(*tensors, dtype):
    """The launchers take most tensors as bare pointers."""
    for tensor in tensors:
        assert tensor.is_contiguous()
        assert tensor.dtype == dtype


def attend(queries, keys, values, scale, hidden):
    """A masked value is still multiplied, by 0, as on the tensor cores."""
    grouped = queries.float().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("rhgd,thd->rhgt", grouped, keys.float()) * scale
    scores.masked_fill_(hidden[:, None, None], -torch.inf)
    out = torch.einsum("rhgt,thd->rhgd", scores.softmax(-1), values.float())
    return out.flatten(1, 2), scores.logsumexp(-1).flatten(1)


def trtllm_paged_attention_decode(a):
    dense(a.block_tables, a.seq_lens, dtype=torch.int32)
    assert not a.multi_ctas_kv_counter_buffer.any()
    assert a.query.stride(-1) == a.key_cache.stride(-1) == 1
    if a.key_cache.shape[-1] != a.out.shape[-1]:
        assert (a.query.dtype, a.out.shape[-1]) == (a.key_cache.dtype, 512)
    starts = torch.arange(a.batch_size + 1, dtype=torch.int32) * a.max_q_len
    starts = starts if a.cum_seq_lens_q is None else a.cum_seq_lens_q
    dense(starts, dtype=torch.int32)
    assert len(starts) - 1 == len(a.seq_lens) == len(a.block_tables) == a.batch_size
    assert 0 <= a.block_tables.min() <= a.block_tables.max() < len(a.key_cache)
    size, out = a.key_cache.shape[-2], a.out.view(len(a.query), -1, a.out.shape[-1])
    out.fill_(torch.nan)
    for seq, length in enumerate(a.seq_lens.tolist()):
        rows = slice(*starts[seq : seq + 2].tolist())
        assert rows.stop - rows.start <= a.max_q_len
        assert length <= a.max_kv_len
        if not length:
            continue
        positions = torch.arange(length - (rows.stop - rows.start), length)[:, None]
        firsts = (positions - a.window_left).clamp(min=0) * (a.window_left >= 0)
        tiles = int(firsts[0]) // KV_TILE_TOKENS, math.ceil(length / KV_TILE_TOKENS)
        at = torch.arange(*(tile * KV_TILE_TOKENS for tile in tiles))
        pages = a.block_tables[seq, at // size]
        keys, values = (each[pages, :, at % size] for each in (a.key_cache, a.value_cache))
        hidden, values = (at > positions) | (at < firsts), values[..., : out.shape[-1]]
        mixed, lse = attend(a.query[rows], keys, values, a.bmm1_scale, hidden)
        if a.attention_sinks is not None:
            dense(a.attention_sinks, dtype=torch.float32)
            mixed *= (lse.exp() / (lse.exp() + a.attention_sinks.exp()))[..., None]
        out[rows] = mixed * a.bmm2_scale


def trtllm_ragged_attention(a):
    dense(a.seq_lens, a.cum_seq_lens_q, a.cum_seq_lens_kv, dtype=torch.int32)
    rows, count = len(a.query), len(a.key)
    assert a.query.is_contiguous()
    assert a.key.stride(2) == a.value.stride(2) == 1
    assert (a.cum_seq_lens_q.tolist(), a.max_q_len) == ([0, rows], rows)
    assert (a.cum_seq_lens_kv.tolist(), a.seq_lens.tolist()) == ([0, count], [a.max_kv_len])
    hidden = (torch.arange(count) > torch.arange(count - rows, count)[:, None]) & a.is_causal
    out, lse = attend(a.query, a.key, a.value, a.bmm1_scale, hidden)
    a.out.copy_(out * a.bmm2_scale)
    a.lse.copy_(lse * math.log2(math.e))  # As in lse.cuh.


def to_nvfp4(x, global_scale):
    # The hardware's conversions saturate, and torch's does not.
    most = 448 * 6 / float(global_scale)
    return _quantize_fp4_block_scale(x.float().clamp(-most, most), 16, False, global_scale)


def widened(codes, scales):
    return _dequantize_fp4_tensor(codes, scales.contiguous().view(FP8), is_ue8m0_scales=False)


def fp4_quantize(a):
    assert a.self.is_contiguous()
    assert a.self.dtype in (torch.bfloat16, torch.float16)
    assert (a.sfVecSize, a.sfUseUE8M0, a.isSf8x4Layout) == (16, False, False)
    assert not a.isGlobalScaleInversed
    codes, scales = to_nvfp4(a.self, a.globalScale)
    a.valueE2M1.copy_(codes)
    places = torch.arange(len(a.scaleFP8SF))
    if a.isSfSwizzledLayout:
        places = _unswizzle_sf_128x4(places, *scales.shape)
    a.scaleFP8SF[places.flatten()] = scales.view(torch.uint8).flatten()


def fp4_gemm(a):
    dense(a.mat1, a.mat2, a.mat1Scale, a.mat2Scale, dtype=torch.uint8)
    dense(a.globalScale, dtype=torch.float32)
    assert len(a.mat2) % 32 == a.mat2.shape[1] * 2 % 32 == 0
    x, weight = (
        widened(codes, _unswizzle_sf_128x4(scales, len(codes), codes.shape[1] // 8))
        for codes, scales in ((a.mat1, a.mat1Scale), (a.mat2, a.mat2Scale))
    )
    a.out.copy_(x @ weight.T * a.globalScale)


def trtllm_fp4_block_scale_moe(a):
    scalars = (a.output1_scales_scalar, a.output1_scales_gate_scalar, a.output2_scales_scalar)
    dense(a.hidden_states, a.gemm1_weights, a.gemm2_weights, dtype=torch.uint8)
    dense(a.hidden_states_scale, a.gemm1_weights_scale, a.gemm2_weights_scale, dtype=FP8)
    dense(a.topk_weights, *scalars, dtype=torch.float32)
    dense(a.topk_ids, dtype=torch.int32)
    dense(a.output, dtype=torch.bfloat16)
    assert a.topk_ids.shape == a.topk_weights.shape == (len(a.hidden_states), a.top_k)
    assert a.num_experts % 4 == 0
    assert max(a.top_k + 1, a.local_expert_offset + a.local_num_experts) <= a.num_experts
    assert {len(each) for each in (a.gemm1_weights, *scalars)} == {a.local_num_experts}
    assert (a.act_type, a.do_finalize, a.gemm1_alpha, a.gemm1_beta) == (3, True, None, None)

    def unshuffled(codes, scales, gated):
        linear = _unswizzle_batched_sf_128x4(scales, *scales.shape)
        return _trtllm_unshuffle_weight(widened(codes, linear), gated)

    x, total = widened(a.hidden_states, a.hidden_states_scale), torch.zeros(a.output.shape)
    inward = unshuffled(a.gemm1_weights, a.gemm1_weights_scale, True)
    outward = unshuffled(a.gemm2_weights, a.gemm2_weights_scale, False)
    for local, (up_scale, gate_scale, down_scale) in enumerate(zip(*scalars, strict=True)):
        rows, places = torch.where(a.topk_ids == a.local_expert_offset + local)
        assert len(rows.unique()) == len(rows), "a token's routes to one expert would race"
        if not len(rows):
            continue
        up, gate = (x[rows] @ inward[local].T).split(a.intermediate_size, dim=1)
        if a.gemm1_clamp_limit is not None:
            limit = a.gemm1_clamp_limit[local]
            up, gate = up.clamp(-limit, limit), gate.clamp(max=limit)
        inner = widened(*to_nvfp4(up * up_scale * silu(gate * gate_scale), torch.ones(1)))
        out = (inner @ outward[local].T * down_scale).bfloat16()
        total.index_add_(0, rows, out * a.topk_weights[rows, places, None])
    a.output.copy_(total)
    return [a.output]
