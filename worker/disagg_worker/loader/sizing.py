"""Decides whether a model fits on a worker's ranks, and how large their KV pools are.

`disagg check` and a loading worker both decide here, so they agree, except that a worker on a GPU
measures the activations and the overhead that are estimated here. It imports no torch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.config import declared_dtype
from disagg_worker.checkpoint.unread import unknown_field_notes
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.adapters import padded_rank
from disagg_worker.core.kv_layout import ELEMENT_BYTES, STATE_TOKENS, KvLayout
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.kv_cache.copy_plan import MAX_BATCH_BYTES
from disagg_worker.loader.memory_budget import (
    DoesNotFitError,
    KVCacheConfig,
    MemoryBudget,
    Stage,
    size_pool,
)
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.models.architecture import Architecture
from disagg_worker.models.transformers_backend import TransformersModel

MAX_SUGGESTED_TENSOR = 64
_PIPELINES = (1, 2, 4, 8)


def describe_layout(topology: Topology) -> str:
    parts = [f"tensor {topology.tensor}"]
    parts += [f"expert {topology.expert}"] * (topology.expert > 1)
    parts += [f"pipeline {topology.pipeline}"] * (topology.pipeline > 1)
    return ", ".join(parts + ["attentionData"] * topology.attention_data)


def working_layouts(wanted: Topology, works: Callable[[Topology], bool]) -> str | None:
    """Lists the parallel layouts that work, with the wanted PP size or else the smallest."""
    for pipeline in dict.fromkeys((wanted.pipeline, *_PIPELINES)):
        if found := _of_each_kind(replace(wanted, pipeline=pipeline), works):
            stages = "" if pipeline == wanted.pipeline == 1 else f" with pipeline {pipeline}"
            return f"these work{stages}: {'; '.join(found)}"
    return None


def _of_each_kind(base: Topology, works: Callable[[Topology], bool]) -> list[str]:
    def sizes(*, spread: bool, by_data: bool) -> str:
        tensors = range(2 if spread or by_data else 1, MAX_SUGGESTED_TENSOR + 1)
        layouts = (
            replace(base, tensor=tensor, expert=tensor if spread else 1, attention_data=by_data)
            for tensor in tensors
        )
        return ", ".join(str(layout.tensor) for layout in layouts if works(layout))

    kinds = {
        "": sizes(spread=False, by_data=False),
        " with expert equal to it": sizes(spread=True, by_data=False),
    }
    if both := sizes(spread=True, by_data=True):
        kinds[" with expert equal to it and attentionData"] = both
    elif base.attention_data:
        kinds[" with attentionData"] = sizes(spread=False, by_data=True)
    return [f"tensor {tensors}{kind}" for kind, tensors in kinds.items() if tensors]


BLOCK_SIZES = (8, 16, 32, 64, 128, 256)
DEFAULT_BLOCK_TOKENS = 16
# FlashInfer's MLA decode takes 32 or 64. Every GPU gets it, so that a worker's ranks agree with
# each other and with an estimate made elsewhere, whatever their cards.
GPU_MLA_BLOCK_TOKENS = 32
# Prompt logprobs need every token's logits, so a step may always have at least this many.
MIN_OUTPUTS = 64
# Enough for any model, for checking only the parallel layout.
ANY_MEMORY_BYTES = 1 << 50
# Python, torch, gRPC and the transport.
PROCESS_BYTES = 400 << 20
# What torch's allocator does not see of a GPU: the context, kernels, graphs' nodes and UCX.
CUDA_CONTEXT_BYTES = 1 << 30
# An estimate of NCCL's buffers and the one-shot all-reduce's, for where they cannot be measured.
NCCL_BYTES = 1 << 30
# What graphs and links may add after the overhead has been measured.
LATER_OVERHEAD_BYTES = 256 << 20
# GPU memory set aside for the KV transfer's staging buffers.
STAGING_BYTES = 8 * MAX_BATCH_BYTES


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizing:
    """A model's memory plan. Only `rank`, and the bytes that follow from it, differ by rank."""

    model_config: ModelConfig
    dtype: str
    layout: KvLayout
    # Per cache group, on each DP rank.
    block_counts: tuple[int, ...]
    max_seq_len: int
    max_outputs: int
    rank: int
    stages: tuple[Stage, ...]
    # The defaults that had to change, and whatever else a user would not expect.
    notes: tuple[str, ...]

    @property
    def architecture(self) -> Architecture:
        return self.model_config.target

    @property
    def kv_dtype(self) -> str:
        return self.layout.dtype

    @property
    def precision(self) -> str:
        formats = self.model_config.checkpoints[0].formats
        return ", ".join([*(each.name for each in formats), self.dtype])

    @property
    def pool_tokens(self) -> int:
        return self.layout.topology.dp_size * self.block_counts[0] * self.layout.block_tokens

    @property
    def pool_bytes(self) -> int:
        return self._stage.kv.pool_bytes(self.block_counts)

    @property
    def weight_bytes(self) -> int:
        return self._stage.weight_bytes

    @property
    def working_bytes(self) -> int:
        return self._stage.working_bytes(self.max_seq_len)

    @property
    def _stage(self) -> Stage:
        return self.stages[Shard(self.layout.topology, self.rank).stage]


def gpu_overhead_bytes(topology: Topology, measured_bytes: int | None) -> int:
    """Returns what to set aside for the GPU memory that torch's allocator does not see."""
    if measured_bytes is None:
        return CUDA_CONTEXT_BYTES + NCCL_BYTES * (topology.ranks > 1)
    return max(CUDA_CONTEXT_BYTES, measured_bytes + LATER_OVERHEAD_BYTES)


def estimate(
    settings: RuntimeSettings,
    model_config: ModelConfig,
    memory_bytes: int,
    step_bytes: int | None = None,
    overhead_bytes: int | None = None,
) -> Sizing:
    """Sizes the model, or raises with layouts that would fit. Co-located ranks share `memory_bytes`
    equally. `step_bytes` is the measured peak beyond the weights, and `overhead_bytes` the
    largest `gpu_overhead_bytes` of any rank, if known."""
    if settings.quantization == "int8":
        model_config = model_config.in_int8(settings.kernels)

    def attempt(shard: Shard) -> Sizing:
        if reason := model_config.why_impossible(shard.topology):
            layout = describe_layout(shard.topology)
            raise DoesNotFitError(f"parallel: {layout} is impossible: {reason}")
        overhead = overhead_bytes or gpu_overhead_bytes(shard.topology, None)
        own = replace(settings, shard=shard)
        return _size(own, model_config, memory_bytes, step_bytes, overhead)

    def fits(topology: Topology) -> bool:
        try:
            attempt(Shard(topology))
        except DoesNotFitError:
            return False
        return True

    def divides(topology: Topology) -> bool:
        return model_config.why_impossible(topology) is None

    try:
        return attempt(settings.shard)
    except DoesNotFitError as error:
        wanted = settings.shard.topology
        searches = []
        if memory_bytes != ANY_MEMORY_BYTES:
            searches.append(("In the same memory for each rank", fits))
        if not divides(wanted):
            searches.append(("Given enough memory", divides))
        for condition, works in searches:
            if layouts := working_layouts(wanted, works):
                raise ConfigError(f"{error}. {condition}, {layouts}") from None
        raise


def _size(
    settings: RuntimeSettings,
    model_config: ModelConfig,
    memory_bytes: int,
    step_bytes: int | None,
    overhead_bytes: int,
) -> Sizing:
    topology = settings.shard.topology
    dtype = _weight_dtype(settings, model_config)
    on_torchs_cpu = isinstance(model_config.target, TransformersModel) and settings.device == "cpu"
    if on_torchs_cpu and settings.dtype == "auto":
        dtype = "float32"  # Without instructions for it, torch's bfloat16 is many times slower.
    layout = KvLayout(
        model_config.caches,
        model_config.target.layers,
        dtype if settings.kv_dtype == "auto" else settings.kv_dtype,
        _block_tokens(settings, model_config),
        topology,
    )
    outputs = max(MIN_OUTPUTS, settings.max_batch_size * (1 + settings.speculation.most_drafts))
    max_outputs = min(outputs, settings.max_batch_tokens)
    on_gpu = settings.device == "cuda"
    running_bytes = overhead_bytes + STAGING_BYTES if on_gpu else PROCESS_BYTES
    estimated_bytes = _activation_bytes(settings, model_config, dtype, max_outputs)
    running_bytes += estimated_bytes if step_bytes is None else step_bytes
    stages = []
    # A stage's ranks all hold equally much.
    for shard in topology.shards[:: topology.tensor]:
        _, weight_bytes, position_bytes = model_config.count_weights(shard, dtype)
        position_bytes = 0 if step_bytes else position_bytes
        lora_bytes = _adapter_bytes(settings, model_config, shard, dtype)
        kv = layout.ranks[shard.rank]
        stages.append(
            Stage(weight_bytes + lora_bytes, running_bytes, position_bytes, kv, lora_bytes)
        )
    budget = MemoryBudget(settings, KVCacheConfig(settings, layout), memory_bytes, tuple(stages))
    pool = size_pool(budget, _longest_wanted(settings, model_config.target), dtype)
    return Sizing(
        model_config=model_config,
        dtype=dtype,
        layout=layout,
        block_counts=pool.block_counts,
        max_seq_len=pool.max_seq_len,
        max_outputs=max_outputs,
        rank=settings.shard.rank,
        stages=budget.stages,
        notes=(*pool.notes, *_notes(settings, model_config, layout, dtype)),
    )


def _adapter_bytes(
    settings: RuntimeSettings, model_config: ModelConfig, shard: Shard, dtype: str
) -> int:
    if settings.lora is None:
        return 0
    parts = (part for layer in model_config.adaptable(shard) for part in layer)
    width = sum(part.kept_rows + len(part.kept_columns) for part in parts)
    return settings.lora.slots * padded_rank(settings.lora.max_rank) * width * ELEMENT_BYTES[dtype]


def _notes(
    settings: RuntimeSettings, model_config: ModelConfig, layout: KvLayout, dtype: str
) -> Iterator[str]:
    if settings.block_tokens is None and layout.block_tokens != _usual_block(
        settings, model_config
    ):
        yield f"engine.kvCache.blockSize is {layout.block_tokens}, the least that the model can use"
    if settings.device == "cuda" and settings.dtype == "auto" and dtype == "float32":
        yield (
            "model.dtype is float32, since the checkpoint or the other role needs it; on a GPU "
            "that takes twice the memory and leaves the tensor cores idle, so consider bfloat16"
        )
    yield from model_config.notes
    for checkpoint in model_config.checkpoints:
        yield from checkpoint.quantization.notes
    config = model_config.checkpoints[0].config
    yield from unknown_field_notes(config)
    if config.text.get("dual_chunk_attention_config"):
        yield (
            "dual chunk attention is not supported, so sequences are limited to the "
            f"{model_config.target.max_positions} tokens within which it changes nothing"
        )
    if model_config.checkpoints[0].quantization.fp8_cache and settings.kv_dtype == "auto":
        yield (
            f"the checkpoint declares an FP8 KV cache, and the cache is {layout.dtype}; to use "
            "FP8, set engine.kvCache.dtype to fp8"
        )


def _weight_dtype(settings: RuntimeSettings, model_config: ModelConfig) -> str:
    if settings.interpreted:
        chosen = {"model.dtype": settings.dtype, "engine.kvCache.dtype": settings.kv_dtype}
        for field, dtype in chosen.items():
            if dtype == "bfloat16":
                raise ConfigError(
                    f"{field}: on the CPU the triton kernels have no bfloat16; set it to float32"
                )
        return "float32"
    if settings.dtype != "auto":
        return settings.dtype
    # The CPU has no float16, and both roles need one precision to pair.
    only_gpus = settings.device == "cuda" and not settings.pairs_with_cpu
    kept = ("bfloat16", "float16") if only_gpus else ("bfloat16",)
    checkpoint = model_config.checkpoints[0]
    declared = declared_dtype(checkpoint.config, model_config.target.default_dtype)
    if declared in kept:
        return declared
    # Quantizing has lost more than bfloat16 does, and float32 forgoes the integer products.
    return "bfloat16" if declared == "float16" and checkpoint.formats else "float32"


def _usual_block(settings: RuntimeSettings, model_config: ModelConfig) -> int:
    per_token = (each for each in model_config.caches if not each.attention_window.recurrent)
    has_latents = any(cache.parts == 1 for cache in per_token)
    on_gpu = settings.device == "cuda"
    return GPU_MLA_BLOCK_TOKENS if has_latents and on_gpu else DEFAULT_BLOCK_TOKENS


def _block_tokens(settings: RuntimeSettings, model_config: ModelConfig) -> int:
    if any(cache.is_state for cache in model_config.caches):
        if settings.block_tokens not in (None, STATE_TOKENS):
            raise ConfigError(
                f"engine.kvCache.blockSize: a model with recurrent state needs {STATE_TOKENS}; "
                "remove it"
            )
        return STATE_TOKENS
    spans = {cache.tokens_per_row for cache in model_config.caches}
    usable = [size for size in BLOCK_SIZES if not any(size % span for span in spans)]
    if usable and settings.block_tokens is None:
        return max(_usual_block(settings, model_config), usable[0])
    if settings.block_tokens is None or any(settings.block_tokens % span for span in spans):
        fix = f"set it to {' or '.join(map(str, usable))}, or remove it"
        raise ConfigError(
            f"engine.kvCache.blockSize: a block must hold whole rows of the model's caches, which "
            f"stand for up to {max(spans)} tokens; {fix if usable else 'no size does'}"
        )
    return settings.block_tokens


def _longest_wanted(settings: RuntimeSettings, model: Architecture) -> int:
    if settings.max_seq_len is not None and settings.max_seq_len > model.max_positions:
        raise ConfigError(
            f"engine.maxSeqLen: {settings.max_seq_len} is beyond the model's limit of "
            f"{model.max_positions} tokens; lower it or remove it"
        )
    return settings.max_seq_len or model.max_positions


def _activation_bytes(
    settings: RuntimeSettings, model_config: ModelConfig, dtype: str, max_outputs: int
) -> int:
    """Estimates a full step's memory: one layer's activations, and the logits."""
    target, drafter = model_config.target, model_config.drafter
    # A drafter usually has one forward function for its first draft, and one for the rest.
    forwards = 3 if drafter else 1
    whole = target.token_width + (drafter.token_width if drafter else 0)
    # Assumes that a drafter's activations shard like the target's.
    width = whole * target.token_width_on(settings.shard.topology) // target.token_width
    if settings.lora:
        # A gated MLP then keeps its gate and its up apart.
        layers = model_config.adaptable(settings.shard)
        width += max(sum(part.kept_rows for part in layer) for layer in layers)
    token_bytes = width * ELEMENT_BYTES[dtype if settings.device == "cuda" else "float32"]
    logit_bytes = forwards * target.vocab_size * ELEMENT_BYTES["float32"]
    step_bytes = settings.max_batch_tokens * token_bytes + max_outputs * logit_bytes
    if settings.device != "cuda":
        return step_bytes
    # The sampler keeps the logits twice, and each slot's token counts and draft probabilities.
    drafts = settings.speculation.most_drafts * (settings.speculation.acceptance == "rejection")
    vectors = 2 * max_outputs + settings.max_batch_size * (1 + drafts)
    return step_bytes + vectors * target.vocab_size * ELEMENT_BYTES["float32"]
