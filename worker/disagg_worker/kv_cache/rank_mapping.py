"""Which prefill rank sends which KV heads to which decode rank.

It maps logical coordinates (layer, cache, K or V, head), so one rule covers unequal TP and PP
sizes, replicated GQA heads, MLA latents, DP attention and unequal block sizes.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from disagg_worker.core.kv_layout import CacheShard, KvLayout

MAX_LINKS = 1024


class RankPair(NamedTuple):
    source: int
    destination: int


class HeadSlice(NamedTuple):
    """One head's K, V or latent in one layer, with its byte offset in a block on each side."""

    layer: int
    group: int
    source: int
    destination: int
    # Bytes for one unit of tokens.
    size: int
    is_state: bool = False


class RankMapping:
    """Maps a source worker onto one `dp_rank` of the destination, or raises ValueError.

    Tokens move in units of the smaller block, so a unit never straddles a block on either side.
    """

    def __init__(self, source: KvLayout, destination: KvLayout, dp_rank: int) -> None:
        sizes = (source.block_tokens, destination.block_tokens)
        if min(sizes) < 1 or max(sizes) % min(sizes):
            raise ValueError(f"blocks of {sizes[0]} tokens cannot be copied to ones of {sizes[1]}")
        if not 0 <= dp_rank < destination.topology.dp_size:
            raise ValueError(f"the decode worker has no pool {dp_rank}")
        self.source, self.destination, self.dp_rank = source, destination, dp_rank
        self.unit_tokens = min(sizes)
        # One for each of the source's data-parallel ranks, since any of them may run a job.
        self.slices = [self._slices_from(each) for each in range(source.topology.dp_size)]
        self.pairs = sorted(pair for slices in self.slices for pair in slices)
        if len(self.pairs) > MAX_LINKS:
            raise ValueError(f"the layouts need {len(self.pairs)} links, and {MAX_LINKS} may exist")

    def _slices_from(self, source_dp_rank: int) -> dict[RankPair, list[HeadSlice]]:
        holders: defaultdict[tuple[int, str, int], list[tuple[int, CacheShard]]] = defaultdict(list)
        for shard in self.source.topology.shards_of(source_dp_rank):
            for cache in self.source.ranks[shard.rank].caches:
                for head in cache.heads:
                    holders[cache.spec.layer, cache.spec.name, head].append((shard.rank, cache))
        slices: defaultdict[RankPair, list[HeadSlice]] = defaultdict(list)
        for shard in self.destination.topology.shards_of(self.dp_rank):
            for cache in self.destination.ranks[shard.rank].caches:
                for part, head in _parts_and_heads(cache):
                    # Ranks that hold the same head share the work of sending it.
                    choices = holders[cache.spec.layer, cache.spec.name, head]
                    rank, theirs = choices[shard.tensor_rank % len(choices)]
                    starts = _start(theirs, part, head), _start(cache, part, head)
                    size = min(theirs.rows, cache.rows) * cache.row_bytes
                    spec = cache.spec
                    head_slice = HeadSlice(spec.layer, cache.group, *starts, size, spec.is_state)
                    slices[RankPair(rank, shard.rank)].append(head_slice)
        return dict(slices)


rank_mapping = lru_cache(maxsize=256)(RankMapping)


def _parts_and_heads(cache: CacheShard) -> Iterator[tuple[int, int]]:
    return ((part, head) for part in range(cache.spec.parts) for head in cache.heads)


def _start(cache: CacheShard, part: int, head: int) -> int:
    index = part * len(cache.heads) + head - cache.heads.start
    return cache.offset + index * cache.rows * cache.row_bytes
