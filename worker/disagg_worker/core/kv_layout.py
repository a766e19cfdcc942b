"""The paged KV cache's memory layout.

Each layer keeps one or more caches. Caches with the same attention window form a group, which has
its own blocks and, in each request, its own block table. A rank's memory holds the groups one after
another. Within a group blocks are outermost, so a block is one message and adjacent blocks merge
into one. Within a block lie the caches, each as [K or V, head, row, width].

Recurrent layers form a group too. Its block holds its tokens' inputs and, once it is full, the
state after the last of them. A step starts from the last full block's state and replays the inputs
since. So no state is ever updated in place, and as with KV, a step writes only beyond what counts.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import TypeAlias

from disagg_api.sizes import ceil_div
from disagg_worker.core.topology import Shard, Topology

# In a block table, for a block that is outside its group's window.
NO_BLOCK = -1
# An int32 array, so that even a long table is quick to copy, to put in a batch and to send.
BlockTable: TypeAlias = "array[int]"
# The block size of a model with recurrent state. With larger ones, decode would replay more.
STATE_TOKENS = 16
# The host tier has room for one recurrent state for this many blocks.
_HOST_BLOCKS_PER_STATE = 256
ELEMENT_BYTES = {"fp8": 1, "bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True, slots=True)
class AttentionWindow:
    """Full attention, sliding-window attention, Llama 4's chunked local attention, or a recurrent
    layer, whose `window` is the block size and which reads from the last full block on."""

    window: int | None = None
    chunked: bool = False
    recurrent: bool = False

    def first_read(self, position: int) -> int:
        if self.window is None:
            return 0
        if self.chunked:
            return position - position % self.window
        if self.recurrent:
            return max(0, position - position % self.window - self.window)
        return max(0, position - self.window + 1)

    def first_block(self, computed: int, block_tokens: int) -> int:
        """Returns the first block to keep. It counts from the last block boundary, where a
        prefix-cache hit would resume."""
        return self.first_read(computed - computed % block_tokens) // block_tokens

    def host_blocks(self, blocks: int) -> int:
        """Returns its group's blocks in a host tier that has `blocks` of KV."""
        return min(blocks, 2 + blocks // _HOST_BLOCKS_PER_STATE) if self.recurrent else blocks


FULL_ATTENTION = AttentionWindow()


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheSpec:
    """One KV tensor of one layer, before sharding."""

    # A drafter's layers are numbered after the target's.
    layer: int
    width: int
    # Tells a layer's caches apart.
    name: str = "kv"
    # 2 for keys and values, 1 for an MLA latent.
    parts: int = 2
    heads: int = 1
    # Above 1, the cache is compressed: a row stands for that many tokens.
    tokens_per_row: int = 1
    attention_window: AttentionWindow = FULL_ATTENTION
    # None follows engine.kvCache.dtype.
    dtype: str | None = None

    @property
    def is_state(self) -> bool:
        """Whether it is a recurrent state, which only a full block has."""
        window = self.attention_window
        return window.recurrent and self.tokens_per_row == window.window


@dataclass(frozen=True, slots=True)
class CacheShard:
    """One rank's shard of a KV tensor, and its byte offset in each block of its group."""

    spec: CacheSpec
    group: int
    heads: range
    rows: int
    dtype: str
    offset: int

    @property
    def row_bytes(self) -> int:
        return self.spec.width * ELEMENT_BYTES[self.dtype]

    @property
    def size_bytes(self) -> int:
        return self.spec.parts * len(self.heads) * self.rows * self.row_bytes


@dataclass(frozen=True, slots=True)
class RankLayout:
    caches: tuple[CacheShard, ...]
    # Per group. 0 for a group with no layer in this rank's pipeline stage.
    block_bytes: tuple[int, ...]
    groups: tuple[AttentionWindow, ...]

    def group_offsets(self, block_counts: Sequence[int]) -> list[int]:
        """Returns each group's byte offset in the rank's pool, followed by the pool's size."""
        sizes = (size * count for size, count in zip(self.block_bytes, block_counts, strict=True))
        return list(accumulate(sizes, initial=0))

    def pool_bytes(self, block_counts: Sequence[int]) -> int:
        return self.group_offsets(block_counts)[-1]

    def offload_counts(self, host_blocks: int) -> list[int]:
        return [group.host_blocks(host_blocks) for group in self.groups]

    def offload_bytes(self, host_blocks: int) -> int:
        return self.pool_bytes(self.offload_counts(host_blocks))


@dataclass(frozen=True)
class KvLayout:
    """A worker's caches, in layer order. `target_layers` does not count a drafter's."""

    caches: tuple[CacheSpec, ...]
    target_layers: int
    dtype: str
    block_tokens: int
    topology: Topology = field(default_factory=Topology)

    @property
    def layers(self) -> int:
        return self.caches[-1].layer + 1

    @property
    def is_recurrent(self) -> bool:
        return any(group.recurrent for group in self.groups)

    @cached_property
    def groups(self) -> tuple[AttentionWindow, ...]:
        """Each cache group's window. Full attention, if there is any, comes first."""
        windows = dict.fromkeys(cache.attention_window for cache in self.caches)
        return tuple(sorted(windows, key=lambda each: each.window is not None))

    @cached_property
    def ranks(self) -> tuple[RankLayout, ...]:
        return tuple(self._of(shard) for shard in self.topology.shards)

    def _of(self, shard: Shard) -> RankLayout:
        own_layers = shard.layers(self.target_layers)
        caches, ends = [], [0] * len(self.groups)
        for cache in self.caches:
            drafts = cache.layer >= self.target_layers
            if shard.stage == 0 if drafts else cache.layer in own_layers:
                group, rows = self.groups.index(cache.attention_window), self._rows(cache)
                heads, dtype = shard.heads(cache.heads), cache.dtype or self.dtype
                caches.append(CacheShard(cache, group, heads, rows, dtype, ends[group]))
                ends[group] += caches[-1].size_bytes
        return RankLayout(tuple(caches), tuple(ends), self.groups)

    def _rows(self, cache: CacheSpec) -> int:
        rows, rest = divmod(self.block_tokens, cache.tokens_per_row)
        if cache.is_state and (rest or rows != 1):
            raise ValueError(f"recurrent state needs blocks of {cache.tokens_per_row} tokens")
        if rest or not rows:
            raise ValueError(
                f"a block of {self.block_tokens} tokens cannot hold rows that stand for "
                f"{cache.tokens_per_row} tokens each"
            )
        return rows


def table_of(blocks: Iterable[int] | bytes) -> BlockTable:
    return array("i", blocks)


def window_blocks(
    attention_window: AttentionWindow, block_tokens: int, *, step_tokens: int, draft_tokens: int
) -> int:
    """Returns a request's peak blocks in a sliding-window group, with `step_tokens` in flight."""
    assert attention_window.window is not None
    ahead = block_tokens - 1 + step_tokens + 2 * draft_tokens
    behind = attention_window.window - (not attention_window.recurrent)
    return ceil_div(behind, block_tokens) + ceil_div(ahead, block_tokens)
