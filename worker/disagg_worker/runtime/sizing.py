"""Decides, from a config alone, whether a model fits and how large its KV pool is.

`disagg check` and a loading worker both decide here, so they agree, except that a worker on a GPU
measures the activations that are estimated here. It imports no torch.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from disagg_api.errors import ConfigError
from disagg_api.model_files import format_bytes
from disagg_worker.checkpoint.config import Config, declared_dtype, read_config
from disagg_worker.core.copy_plan import MAX_BATCH_BYTES
from disagg_worker.core.layout import KvLayout, blocks_for
from disagg_worker.models.architecture import Architecture
from disagg_worker.models.registry import describe
from disagg_worker.runtime.settings import RuntimeSettings

DEFAULT_POOL_TOKENS = 32768
# Python, torch, gRPC and the transport.
PROCESS_BYTES = 400 << 20
# What torch's allocator does not see of a GPU: the context, kernels, graphs' nodes and UCX.
CUDA_CONTEXT_BYTES = 1 << 30
# Room on a GPU for the buffers of this many transfers of the largest size.
STAGING_BYTES = 8 * MAX_BATCH_BYTES
_ELEMENT_BYTES = {"fp8": 1, "bfloat16": 2, "float32": 4}


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizing:
    architecture: Architecture
    dtype: str
    kv_dtype: str
    weight_bytes: int
    # The process itself, and the activations of the largest step.
    working_bytes: int
    layout: KvLayout
    block_count: int
    max_seq_len: int
    # The defaults that had to shrink, or that cost more than a user would expect.
    notes: tuple[str, ...]

    @property
    def parameters(self) -> int:
        return self.architecture.parameters

    @property
    def pool_tokens(self) -> int:
        return self.block_count * self.layout.block_tokens

    @property
    def pool_bytes(self) -> int:
        return self.block_count * self.layout.block_bytes

    @property
    def longest_requests(self) -> int:
        """How many requests of `max_seq_len` the pool holds at once."""
        return self.block_count // blocks_for(self.max_seq_len, self.layout.block_tokens)

    def fingerprint(self, weights_digest: str) -> str:
        """Equal for two workers only if each can use the other's KV."""
        identity = (self.architecture, self.dtype, self.kv_dtype, weights_digest)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def estimate(
    settings: RuntimeSettings, config_path: Path, memory_bytes: int, peak_bytes: int | None = None
) -> Sizing:
    """`config_path` is config.json or its folder. The neighbours share `memory_bytes` equally.

    `peak_bytes` is the most that was measured of weights, activations and graphs together."""
    config = read_config(config_path)
    model = describe(config)
    dtype = _weight_dtype(settings, config)
    kv_dtype = dtype if settings.kv_dtype == "auto" else settings.kv_dtype
    layout = KvLayout(
        model.layers,
        model.kv_heads,
        model.head_dim,
        _ELEMENT_BYTES[kv_dtype],
        settings.block_tokens,
    )
    longest = _longest_wanted(settings, model)
    weight_bytes = model.parameters * _ELEMENT_BYTES[dtype]
    working_bytes = (
        CUDA_CONTEXT_BYTES + STAGING_BYTES if settings.device == "cuda" else PROCESS_BYTES
    )
    if peak_bytes is None:
        working_bytes += _activation_bytes(settings, model)
    else:
        working_bytes += max(0, peak_bytes - weight_bytes)
    room = _Room(settings, layout, memory_bytes, weight_bytes, working_bytes)
    if room.blocks < 1:
        narrower = ", set model.dtype to bfloat16" if dtype == "float32" else ""
        raise ConfigError(
            f"model.name: the model does not fit: {room}; give the worker more memory{narrower}, "
            "lower engine.maxBatchTokens or use a smaller model"
        )
    block_count, notes = _pool_blocks(settings, room, longest)
    max_seq_len = min(longest, block_count * layout.block_tokens)
    if model.window and model.window < max_seq_len and settings.kernels in ("auto", "cpu"):
        raise ConfigError(
            "engine.kernels: the cpu kernels have no sliding-window attention; set "
            f"engine.maxSeqLen to the model's window of {model.window} tokens, or use a GPU or "
            "the reference kernels"
        )
    if max_seq_len < longest:
        notes.append(
            f"engine.maxSeqLen is {max_seq_len}, all that the KV pool holds, and not the model's "
            f"limit of {longest}"
        )
    if settings.device == "cuda" and settings.dtype == "auto" and dtype == "float32":
        notes.append(
            "model.dtype is float32, since the checkpoint is not bfloat16; on a GPU that takes "
            "twice the memory and leaves the tensor cores idle, so consider bfloat16"
        )
    return Sizing(
        architecture=model,
        dtype=dtype,
        kv_dtype=kv_dtype,
        weight_bytes=weight_bytes,
        working_bytes=working_bytes,
        layout=layout,
        block_count=block_count,
        max_seq_len=max_seq_len,
        notes=tuple(notes),
    )


@dataclass(frozen=True, slots=True)
class _Room:
    """The largest pool that memory allows. As text, it shows its arithmetic."""

    settings: RuntimeSettings
    layout: KvLayout
    memory_bytes: int
    weight_bytes: int
    working_bytes: int

    @property
    def share_bytes(self) -> int:
        return self.memory_bytes // self.settings.neighbours

    @property
    def blocks(self) -> int:
        left_bytes = max(0, self.share_bytes - self.weight_bytes - self.working_bytes)
        return int(left_bytes * self.settings.kv_memory_fraction) // self.layout.block_bytes

    def __str__(self) -> str:
        workers = self.settings.neighbours
        shared = f" ({workers} workers share {format_bytes(self.memory_bytes)})"
        return (
            f"the worker has {format_bytes(self.share_bytes)}{shared if workers > 1 else ''}, "
            f"weights take {format_bytes(self.weight_bytes)}, running takes "
            f"{format_bytes(self.working_bytes)}, and engine.kvCache.memoryFraction "
            f"({self.settings.kv_memory_fraction}) of the rest holds "
            f"{self.blocks * self.layout.block_tokens} tokens of "
            f"{format_bytes(self.layout.token_bytes)}"
        )


def _weight_dtype(settings: RuntimeSettings, config: Config) -> str:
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
    return "bfloat16" if declared_dtype(config) == "bfloat16" else "float32"


def _longest_wanted(settings: RuntimeSettings, model: Architecture) -> int:
    limit = model.rotation.max_positions
    if settings.max_seq_len is not None and settings.max_seq_len > limit:
        raise ConfigError(
            f"engine.maxSeqLen: {settings.max_seq_len} is beyond the model's limit of {limit} "
            "tokens; lower it or remove it"
        )
    return settings.max_seq_len or limit


def _pool_blocks(settings: RuntimeSettings, room: _Room, longest: int) -> tuple[int, list[str]]:
    for field, tokens in (
        ("engine.kvCache.maxTokens", settings.kv_max_tokens),
        ("engine.maxSeqLen", settings.max_seq_len),
    ):
        if tokens is not None and blocks_for(tokens, settings.block_tokens) > room.blocks:
            raise ConfigError(
                f"{field}: {tokens} tokens do not fit: {room}; lower it, or give the worker "
                "more memory"
            )
    if settings.device == "cuda" and settings.kv_max_tokens is None:
        return room.blocks, []
    tokens = settings.kv_max_tokens or max(DEFAULT_POOL_TOKENS, longest)
    blocks = blocks_for(tokens, settings.block_tokens)
    if blocks <= room.blocks:
        return blocks, []
    return room.blocks, [f"the KV pool is smaller than its default of {tokens} tokens: {room}"]


def _activation_bytes(settings: RuntimeSettings, model: Architecture) -> int:
    """One layer's float32 activations for a full step, and the logits of a full batch."""
    attention = (3 * model.heads + 2 * model.kv_heads) * model.head_dim
    row = 3 * model.hidden_size + attention + model.mlp_size
    return 4 * (settings.max_batch_tokens * row + settings.max_batch_size * model.vocab_size)
