"""Published models' sizes, and a step of each on tensors that have shapes and no memory.

Each has as few layers as show all its kinds. The product's own code builds and runs it.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast
from unittest.mock import Mock

import torch

from disagg_worker.batch.input_batch import InputBatch, LongPrompt
from disagg_worker.batch.planning import AttentionShape
from disagg_worker.checkpoint.config import Config
from disagg_worker.checkpoint.formats import (
    AWQ,
    BLOCK_FP8,
    FP8,
    GPTQ_INT4,
    GPTQ_INT8,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    Format,
)
from disagg_worker.core.adapters import LoraLimits
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.executor.kv_pool import view_caches
from disagg_worker.layers.builder import WeightSlice
from disagg_worker.layers.context import ForwardContext
from disagg_worker.loader.weight_loader import WeightLoader
from disagg_worker.models.model import Model, build_model
from disagg_worker.models.registry import describe
from disagg_worker.ops.checks import Check
from disagg_worker.ops.interface import SamplingTensors
from disagg_worker.ops.lora import LoraWeights
from disagg_worker.ops.table import Kernels, Ops
from disagg_worker.ops.triton.copies import copy_spans
from disagg_worker.ops.triton.kernels import TritonKernels
from disagg_worker.ops.vendor.libraries import torch_libraries
from tests.support.meta_weights import MetaWeights

_POSITIONS = 256
_H100_MULTIPROCESSORS = 132


@dataclass(frozen=True, eq=False)
class Shape:
    name: str
    config: Mapping[str, Any]
    # By the first pattern that matches a module.
    formats: Mapping[str, Format | None] = field(default_factory=dict)
    topology: Topology = field(default_factory=Topology)
    kv_dtype: str = "bfloat16"
    block_tokens: int = 16
    drafts: int = 0
    lora: LoraLimits | None = None

    def format_of(self, module: str) -> Format | None:
        return next((found for at, found in self.formats.items() if fnmatchcase(module, at)), None)


def _sizes(
    architecture: str, hidden: int, width: int, heads: int, kv_heads: int, vocab: int, **more: Any
) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        "num_hidden_layers": 1,
        "max_position_embeddings": 131072,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
    } | more


_LLAMA_8B = _sizes("LlamaForCausalLM", 4096, 14336, 32, 8, 128256)
LLAMA_70B = _sizes("LlamaForCausalLM", 8192, 28672, 64, 8, 128256)
_EXPERTS = {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048}
DEEPSEEK = _sizes(
    *("DeepseekV3ForCausalLM", 7168, 18432, 128, 128, 129280),
    **_EXPERTS,
    num_hidden_layers=2,
    first_k_dense_replace=1,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    num_experts_per_tok=8,
    n_group=8,
    topk_group=4,
    routed_scaling_factor=2.5,
)
_KIMI = DEEPSEEK | {
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "vocab_size": 163840,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
}
GLM_5 = _KIMI | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "vocab_size": 154880,
    "n_routed_experts": 256,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
}
_V4_FLASH = _sizes(
    *("DeepseekV4ForCausalLM", 4096, 2048, 64, 1, 129280),
    **_EXPERTS,
    num_hidden_layers=3,
    compress_ratios=[0, 4, 128],
    num_hash_layers=1,
    num_nextn_predict_layers=0,
    head_dim=512,
    q_lora_rank=1024,
    qk_rope_head_dim=64,
    o_groups=8,
    o_lora_rank=1024,
    index_n_heads=64,
    index_head_dim=128,
    index_topk=512,
    hc_mult=4,
    hc_sinkhorn_iters=20,
    sliding_window=128,
    num_experts_per_tok=6,
    routed_scaling_factor=1.5,
    swiglu_limit=10.0,
    rope_theta=10000,
    compress_rope_theta=160000,
)
_MAVERICK = _sizes(
    *("Llama4ForCausalLM", 5120, 8192, 40, 8, 202048),
    num_hidden_layers=2,
    no_rope_layers=[1, 0],
    interleave_moe_layer_step=2,
    intermediate_size_mlp=16384,
    num_local_experts=128,
    num_experts_per_tok=1,
    use_qk_norm=False,
)
_SCOUT = _MAVERICK | {"interleave_moe_layer_step": 1, "num_local_experts": 16, "use_qk_norm": True}
_QWEN_MOE = _sizes(
    *("Qwen3MoeForCausalLM", 4096, 12288, 64, 4, 151936),
    head_dim=128,
    moe_intermediate_size=1536,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
)
QWEN3_5 = _sizes(
    *("Qwen3_5MoeForCausalLM", 4096, 1024, 32, 2, 248320),
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=64,
    moe_intermediate_size=1024,
    shared_expert_intermediate_size=1024,
    num_experts=512,
    num_experts_per_tok=10,
)
_GLM_4 = _sizes(
    *("Glm4MoeForCausalLM", 5120, 12288, 96, 8, 151552),
    head_dim=128,
    first_k_dense_replace=0,
    moe_intermediate_size=1536,
    n_routed_experts=160,
    attention_bias=True,
    use_qk_norm=True,
)
_MINIMAX = _sizes("MiniMaxM2ForCausalLM", 3072, 1536, 48, 8, 200064, rotary_dim=64)
_GPT_OSS = _sizes("GptOssForCausalLM", 2880, 2880, 64, 8, 201088, num_hidden_layers=2)
# With activations as the published checkpoints declare them.
_MODELOPT_FP8 = FP8.with_activations("fp8_static")
_MAVERICK_FP8 = FP8.with_activations("fp8_token")
_R1_FP8 = BLOCK_FP8.with_activations("fp8_group")
_SPARSE_FP8 = {"*.weights_proj": None, "*_proj*": _R1_FP8, "*.indexer.*": _R1_FP8}
_V4_FP8 = replace(BLOCK_FP8, scale_bytes=1).with_activations("fp8_group_ue8m0")
_NVFP4 = NVFP4.with_activations("nvfp4")
_W8A8 = INT8.with_activations("int8_token")
_AWQ = replace(AWQ, group=128)
_DESC_ACT = replace(GPTQ_INT4, group=128, reordered=True)

SHAPES = {
    shape.name: shape
    for shape in (
        Shape("Llama 3 8B", _LLAMA_8B),
        Shape("Llama 3 8B, FP8 cache", _LLAMA_8B, kv_dtype="fp8"),
        Shape("Llama 3 8B, LoRA", _LLAMA_8B, lora=LoraLimits(slots=8, max_rank=64)),
        Shape("Llama 3 70B", LLAMA_70B),
        Shape("Llama 3 70B FP8, TP 4", LLAMA_70B, {"*_proj": _MODELOPT_FP8}, Topology(4)),
        Shape("Llama 3 8B GPTQ INT8", _LLAMA_8B, {"*_proj": replace(GPTQ_INT8, group=128)}),
        Shape("Llama 3 70B GPTQ, TP 2", LLAMA_70B, {"*_proj": _DESC_ACT}, Topology(2)),
        Shape("SmolLM2 135M", _sizes("LlamaForCausalLM", 576, 1536, 9, 3, 49152)),
        Shape("DeepSeek-R1, TP 8", DEEPSEEK, {"*_proj*": _R1_FP8}, Topology(8)),
        Shape(
            "DeepSeek-V3 NVFP4, TP 4, FP8 cache, 3 drafts",
            DEEPSEEK,
            {"*.mlp.*_proj": _NVFP4, "*.o_proj": _NVFP4},
            Topology(4, expert=4),
            kv_dtype="fp8",
            drafts=3,
        ),
        Shape(
            "DeepSeek-V3.2, attention DP 8",
            DEEPSEEK | {"architectures": ["DeepseekV32ForCausalLM"]},
            _SPARSE_FP8,
            Topology(8, expert=8, attention_data=True),
        ),
        Shape("GLM-5 FP8, TP 8, FP8 cache", GLM_5, _SPARSE_FP8, Topology(8), kv_dtype="fp8"),
        Shape(
            "Kimi K2.5 INT4, attention DP 8",
            _KIMI,
            {"*.experts.*": INT4},
            Topology(8, expert=8, attention_data=True),
        ),
        Shape(
            "Llama 4 Maverick FP8, TP 8",
            _MAVERICK,
            {"*.experts.*": _MAVERICK_FP8},
            Topology(8, expert=8),
        ),
        Shape("Llama 4 Scout, TP 4", _SCOUT, topology=Topology(4)),
        Shape(
            "Llama 4 Scout FP8, TP 4", _SCOUT, {"*.feed_forward.*_proj": _MODELOPT_FP8}, Topology(4)
        ),
        Shape("Qwen3.5 397B, TP 8", QWEN3_5, topology=Topology(8, expert=8)),
        Shape("GLM-4.7, TP 8", _GLM_4, topology=Topology(8, expert=8)),
        Shape("MiniMax-M2 FP8, TP 4", _MINIMAX, {"*_proj": _R1_FP8, "*.w?": _R1_FP8}, Topology(4)),
        Shape("gpt-oss-120b", _GPT_OSS, {"*.experts.*": MXFP4}),
        Shape("Qwen3 235B, TP 8", _QWEN_MOE, topology=Topology(8, expert=8)),
        Shape("Qwen3 235B AWQ, TP 4", _QWEN_MOE, {"*_proj": _AWQ}, Topology(4)),
        Shape("Qwen3 235B GPTQ, TP 4", _QWEN_MOE, {"*_proj": _DESC_ACT}, Topology(4, expert=4)),
        Shape("Qwen3 235B W8A8, TP 4", _QWEN_MOE, {"*_proj": _W8A8}, Topology(4)),
        Shape(
            "DeepSeek-V4-Flash, TP 4",
            _V4_FLASH,
            {"*.experts.*": MXFP4, "*compressor*": None, "*.w[qko123]*": _V4_FP8},
            Topology(4, expert=4),
            block_tokens=128,
        ),
    )
}


class Unchecked(Ops):
    """Takes every kernel on trust, since tensors without memory have no values to compare."""

    def _passing(self, name: str, check: Check) -> Iterator[Kernels]:
        return (each for each in self._candidates if hasattr(each, name))


def run_step(shape: Shape, rows: int, sequences: int) -> None:
    """The first rank's forward pass, the sampler and a transfer's copies."""
    _, ops, model = _built(shape)
    caches = model.architecture.caches(model.architecture.max_positions)
    layout = KvLayout(caches, len(model.layers), shape.kv_dtype, shape.block_tokens, shape.topology)
    own, counts = layout.ranks[0], [30_000] * len(layout.groups)
    pool = torch.empty(own.pool_bytes(counts), dtype=torch.uint8, device="meta")
    planner = ops.attention_planners(
        AttentionShape(rows, sequences, 1 + shape.drafts, rows > sequences)
    )
    integers = functools.partial(torch.empty, dtype=torch.int32, device="meta")
    batch = InputBatch(
        input_ids=integers(rows),
        logits_indices=integers(rows),
        hidden_indices=integers(rows),
        first_local=integers(1),
        positions=integers(rows),
        query_start_loc=integers(sequences + 1),
        slots=integers(sequences),
        block_tables=integers(len(counts), sequences, 1),
        adapters=integers(rows) if shape.lora else None,
        attention_plans=planner.view(integers(planner.words)),
    )
    if rows >= 1024:
        last = LongPrompt(
            first=rows // 2, tokens=rows - rows // 2, start=9300, slot=0, is_warm_up=True
        )
        batch = replace(batch, long_prompts=(last,), short_plans=batch.attention_plans)
    views = view_caches(pool, own, counts)
    logits = model.forward(ForwardContext(ops, Shard(shape.topology), Mock(), views, batch))
    dtypes = (torch.int32, torch.float32, torch.int32, torch.float64, torch.int64, torch.int32)
    ops.sample(logits, SamplingTensors(*(integers(rows, dtype=dtype) for dtype in dtypes)))
    copy_spans(pool, [(0, 16 * rows)], pool, to_pool=False)
    copy_spans(pool, [(16, 16)] * sequences, pool, to_pool=True)


@functools.cache
def _built(shape: Shape) -> tuple[TritonKernels, Ops, Model]:
    kernels, weights = TritonKernels(torch.device("meta")), MetaWeights(cast(Any, shape))
    kernels.card = replace(kernels.card, multiprocessors=_H100_MULTIPROCESSORS)
    ops = Unchecked(kernels, *torch_libraries(kernels))
    loader = WeightLoader(weights, ops, "bfloat16", Shard(shape.topology), _POSITIONS)
    if limits := shape.lora:

        def make_room(parts: Sequence[WeightSlice]) -> LoraWeights:
            columns, widths = len(parts[0].kept_columns), [part.kept_rows for part in parts]
            return LoraWeights.empty(kernels, torch.bfloat16, limits, columns, widths)

        loader.adapt = make_room
    return kernels, ops, build_model(describe(Config(Path(shape.name), shape.config)), loader)
