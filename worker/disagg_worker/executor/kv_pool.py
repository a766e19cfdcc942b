"""A rank's KV pool: one allocation, which each layer views as its `KVCache`."""

import mmap
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_api.sizes import format_bytes
from disagg_worker.checkpoint.weights import DTYPES
from disagg_worker.core.kv_layout import RankLayout
from disagg_worker.ops.interface import KVCache

# By layer and name.
Caches: TypeAlias = Mapping[tuple[int, str], KVCache]


def view_caches(pool: Tensor, layout: RankLayout, block_counts: Sequence[int]) -> Caches:
    """Views a byte tensor, on any device, as each layer's cache."""
    offsets = layout.group_offsets(block_counts)
    caches = {}
    for shard in layout.caches:
        spec, group = shard.spec, shard.group
        blocks = pool[offsets[group] : offsets[group + 1]].view(-1, layout.block_bytes[group])
        data = blocks[:, shard.offset : shard.offset + shard.size_bytes].view(DTYPES[shard.dtype])
        shape = (spec.parts, len(shard.heads), shard.rows, spec.width)
        caches[spec.layer, spec.name] = KVCache(data.view(-1, *shape), group, spec.attention_window)
    return caches


def reserve_on_host(size_bytes: int, field: str = "engine.kvCache.maxTokens") -> mmap.mmap:
    """Maps zeroed memory, whose pages are committed only as they are written."""
    try:
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise ConfigError(
            f"{field}: cannot reserve a pool of {format_bytes(size_bytes)} "
            f"({error.strerror}); lower it"
        ) from error
    if sys.platform == "linux":
        # Attention reads a little of each block, which with small pages misses the TLB each time.
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
