"""The KV cache manager of one DP rank: a block pool per cache group, and the requests in them."""

from collections.abc import Sequence

from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import AttentionWindow
from disagg_worker.core.request import Request, RequestSet, State
from disagg_worker.core.scheduler_config import SchedulerConfig
from disagg_worker.kv_cache.block_pool import BlockPool
from disagg_worker.kv_cache.events import KVEventPublisher
from disagg_worker.kv_cache.groups import KVCacheGroup, PrefixHit, WindowedKVCacheGroup
from disagg_worker.kv_cache.offload import OffloadingBlockPool, SwapQueue
from disagg_worker.kv_cache.recurrent import RecurrentStateGroup, choose_snapshots


def _kind_of_group(window: AttentionWindow) -> type[KVCacheGroup]:
    if window.recurrent:
        return RecurrentStateGroup
    return KVCacheGroup if window.window is None else WindowedKVCacheGroup


class KVCacheManager:
    def __init__(
        self, config: SchedulerConfig, dp_rank: int, kv_events: KVEventPublisher, swaps: SwapQueue
    ) -> None:
        def pool(group: int) -> BlockPool:
            blocks = config.block_counts[group]
            slots = config.attention_windows[group].host_blocks(config.host_blocks)
            if not slots:
                return BlockPool(blocks, kv_events.notify)
            return OffloadingBlockPool(
                blocks, slots, kv_events.notify, swaps, dp_rank=dp_rank, group=group
            )

        self.dp_rank = dp_rank
        kinds = map(_kind_of_group, config.attention_windows)
        self.groups = [kind(config, index, pool(index)) for index, kind in enumerate(kinds)]
        kv_events.pool_hashes.append([group.pool.hashes for group in self.groups])
        kv_events.capacity += config.block_counts[0] + config.host_blocks
        self.requests = RequestSet()
        # The requests' total tokens, updated once per block, for balancing DP ranks.
        self.load = 0
        self._loads: dict[Request, int] = {}
        # By hash, the request that is computing a block, so that others can wait for the cache hit.
        self._fillers: dict[bytes, Request] = {}
        self._size = config.block_tokens
        self._is_recurrent = any(window.recurrent for window in config.attention_windows)

    # ---- Read-only queries ----

    def free_blocks(self) -> list[int]:
        return [group.free_blocks for group in self.groups]

    def capacity(self, request: Request) -> int:
        """Returns how many such requests fit in empty pools, with no shared prefix."""
        return min(
            group.pool.total // group.blocks_needed(request, PrefixHit(0, 0))
            for group in self.groups
        )

    def longest_prefix(self, request: Request, *, handed_off: bool) -> PrefixHit:
        """Returns the longest prefix-cache hit in all groups. A sliding window needs only the
        blocks just before where computing resumes, which after a hand-off is the prompt's end."""
        most = request.handoff_tokens if handed_off else request.reusable_tokens
        blocks, groups = min(len(request.hashes), most // self._size), self.groups
        while True:
            start = PrefixHit(blocks, most if handed_off else blocks * self._size)
            for group in groups:
                found = group.first(request, start.position) + len(group.matched(request, start))
                blocks = min(blocks, found)
            if blocks == start.blocks:
                return start
            # Full attention has every shorter prefix too.
            groups = [group for group in groups if isinstance(group, WindowedKVCacheGroup)]

    def will_fill(self, request: Request, lacking: int) -> bool:
        """Whether another request is about to compute this one's block at index `lacking`, or a
        later snapshot of its recurrent state."""
        wanted = request.reusable_tokens // self._size

        def last_useful(other: Request) -> int:
            later = (i for i in other.snapshots if lacking < i < wanted)
            same = (i for i in later if other.hashes[i : i + 1] == request.hashes[i : i + 1])
            return max(same, default=lacking)

        return any(
            other is not None
            and other.state is not State.ENDED
            and other.computed // self._size <= last_useful(other)
            for other in set(map(self._fillers.get, request.hashes[lacking:wanted])) - {request}
        )

    def fit_tokens(self, request: Request, end: int, free_blocks: list[int]) -> int:
        """Returns how far towards `end` its tables can grow, and takes that from `free_blocks`."""
        length = ceil_div(end, self._size)
        for index, group in enumerate(self.groups):
            length = group.reach(request, length, free_blocks[index])
        for index, group in enumerate(self.groups):
            free_blocks[index] -= group.lacking(request, length)
        return min(end, length * self._size)

    # ---- Changes ----

    def open(self, request: Request, start: PrefixHit, *, handed_off: bool) -> None:
        self.requests.add(request)
        if self._is_recurrent:
            shared = len(self.groups[0].pool.match(request.hashes))
            request.snapshots = choose_snapshots(request, shared, self._size)
        request.reserved_blocks = [0] * len(self.groups)
        request.tables = [group.open(request, start) for group in self.groups]
        request.allocated_tokens = min(map(len, request.tables)) * self._size
        request.peak_blocks = max(request.peak_blocks, request.held_blocks)
        self.expect(request, start, handed_off=handed_off)

    def expect(self, request: Request, start: PrefixHit, *, handed_off: bool) -> None:
        """Assigns the request to this DP rank: it counts in the load, and others may wait for
        it."""
        request.dp_rank = self.dp_rank
        self._update_load(request)
        first, end = start.blocks, request.reusable_tokens // self._size
        if handed_off:
            # A hand-off's blocks arrive at once, so only those who share most of them wait for it.
            first = (first + end) // 2
        self._fillers.update(dict.fromkeys(request.hashes[first:end], request))

    def grow(self, request: Request, end: int) -> bool:
        """Extends every block table to `end` tokens, or none if a group lacks the blocks."""
        length = ceil_div(end, self._size)
        for group in self.groups:
            if group.lacking(request, length) > group.free_blocks:
                return False
        for group in self.groups:
            group.grow(request, length)
        request.allocated_tokens = length * self._size
        return True

    def grow_each(self, requests: Sequence[Request]) -> bool:
        """Gives each request one more block, in bulk. Returns False if they might not all fit."""
        if min(self.free_blocks()) < len(requests):
            return False
        for group in self.groups:
            group.grow_each(requests)
        for request in requests:
            request.allocated_tokens += self._size
        return True

    def advance(self, request: Request, filled: range) -> None:
        for group in self.groups:
            group.advance(request, filled)
        self._update_load(request)

    def trim(self, request: Request) -> None:
        for group in self.groups:
            group.trim(request)
        request.allocated_tokens = min(map(len, request.tables)) * self._size
        spare = request.allocated_tokens - request.computed
        request.steps_until_alloc = min(request.steps_until_alloc, spare)

    def close(self, request: Request) -> None:
        for group in self.groups:
            group.close(request)
        request.tables, request.allocated_tokens, request.held_blocks = [], 0, 0
        del self.requests[request]
        self.forget(request)

    def forget(self, request: Request) -> None:
        self.load -= self._loads.pop(request)
        for digest in request.hashes:
            if self._fillers.get(digest) is request:
                del self._fillers[digest]

    def _update_load(self, request: Request) -> None:
        self.load += len(request.tokens) - self._loads.get(request, 0)
        self._loads[request] = len(request.tokens)
