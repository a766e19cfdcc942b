"""The digests by which workers tell whether they have the same model.

They are made of the model's files and of explicit descriptions, never of this code's own names, so
that the workers of two releases agree. Tests pin their values.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.loader.sizing import Sizing

# Raise it when the same files come to give other KV, or the description below changes.
KV_FORMAT_VERSION = 1
# Saving a model again changes these, and nothing else.
_BOOKKEEPING = ("transformers_version", "_name_or_path")


class ModelIdentity(NamedTuple):
    folder: Path
    # A digest of the target's config and tensors, without precisions or drafters.
    weights: str
    # Equal for two workers only if each can use the other's KV, whatever their layouts.
    fingerprint: str


def identify(sizing: Sizing, tensor_digests: Sequence[int]) -> ModelIdentity:
    """Digests the model, given each checkpoint's tensor digest. Only files and explicit
    descriptions go in, never this code's names, so that two releases agree. Tests pin the
    values."""
    checkpoints = sizing.model_config.checkpoints
    files = [
        {
            "config": {k: v for k, v in each.config.values.items() if k not in _BOOKKEEPING},
            "tensors": f"{tensors:x}",
        }
        for each, tensors in zip(checkpoints, tensor_digests, strict=True)
    ]
    description = {
        "version": KV_FORMAT_VERSION,
        "checkpoints": files,
        "dtype": sizing.dtype,
        "int8": checkpoints[0].int8,
        "kv_dtype": sizing.kv_dtype,
        "caches": [_describe_cache(cache) for cache in sizing.layout.caches],
    }
    return ModelIdentity(checkpoints[0].config.path.parent, _digest(files[0]), _digest(description))


def _describe_cache(cache: CacheSpec) -> dict[str, object]:
    return {
        "layer": cache.layer,
        "shape": [cache.parts, cache.heads, cache.width],
        "tokens_per_row": cache.tokens_per_row,
        "window": cache.attention_window.window,
        "chunked": cache.attention_window.chunked,
        "dtype": cache.dtype,
    }


def _digest(description: object) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:32]
