"""A loaded model with its KV pool: runs a step's chunks, and samples where they ask for it."""

import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from disagg_api.errors import ConfigError
from disagg_api.model_files import format_bytes
from disagg_worker.checkpoint.weights import Weights
from disagg_worker.core.layout import KvLayout
from disagg_worker.core.plan import Chunk
from disagg_worker.kernels import select_kernels
from disagg_worker.kernels.interface import Batch, Forward
from disagg_worker.models.decoder import DecoderLoader
from disagg_worker.runtime.failures import device_failures
from disagg_worker.runtime.sampler import sample
from disagg_worker.runtime.settings import RuntimeSettings
from disagg_worker.runtime.sizing import Sizing

DTYPES = {"fp8": torch.float8_e4m3fn, "bfloat16": torch.bfloat16, "float32": torch.float32}


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelRunner:
    """One thread at a time may run it. Others may use the blocks that the step does not."""

    forward: Forward
    layout: KvLayout
    block_count: int
    pool_bytes: memoryview
    max_seq_len: int
    vocab_size: int
    fingerprint: str
    device: str
    kernels_name: str

    @classmethod
    def build(cls, settings: RuntimeSettings, sizing: Sizing, weights: Weights) -> Self:
        kernels = select_kernels(settings.kernels, settings.threads)
        memory = _reserve(sizing.pool_bytes)
        pool = as_pool(torch.frombuffer(memory, dtype=torch.uint8), sizing)
        with device_failures():
            loader = DecoderLoader(sizing.architecture, weights, kernels, DTYPES[sizing.dtype])
            forward = kernels.compile(
                partial(loader.load(sizing.max_seq_len).forward, pool),
                max_rows=settings.max_batch_tokens,
                max_outputs=settings.max_batch_size,
            )
        return cls(
            forward=forward,
            layout=sizing.layout,
            block_count=sizing.block_count,
            pool_bytes=memoryview(memory),
            max_seq_len=sizing.max_seq_len,
            vocab_size=sizing.architecture.vocab_size,
            fingerprint=sizing.fingerprint(weights.digest()),
            device=str(kernels.device),
            kernels_name=kernels.name,
        )

    def run(self, chunks: Sequence[Chunk]) -> list[int | None]:
        rows = iter(self.logits(chunks))
        return [
            sample(next(rows), chunk.sampling, chunk.end, chunk.banned_tokens)
            if chunk.sampling is not None
            else None
            for chunk in chunks
        ]

    def logits(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """Runs the step. Gives a row for each chunk that samples, valid until the next step."""
        if not chunks:
            return np.empty((0, self.vocab_size), np.float32)
        with device_failures():
            return self.forward(Batch.from_chunks(chunks)).numpy()


def as_pool(pool_bytes: torch.Tensor, sizing: Sizing) -> torch.Tensor:
    layout = sizing.layout
    return pool_bytes.view(DTYPES[sizing.kv_dtype]).view(
        -1, layout.layers, 2, layout.kv_heads, layout.block_tokens, layout.head_dim
    )


def _reserve(size_bytes: int) -> mmap.mmap:
    """Zeroed memory that takes up room only as it is written."""
    try:
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise ConfigError(
            f"engine.kvCache.maxTokens: cannot reserve a pool of {format_bytes(size_bytes)} "
            f"({error.strerror}); lower it"
        ) from error
    if sys.platform == "linux":
        # Attention reads a little of each block, which with small pages misses the TLB each time.
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
