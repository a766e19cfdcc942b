"""Tells one router which blocks this worker could reuse."""

from disagg_api.blocks import SAMPLED_KEYS, cache_key
from disagg_api.sizes import ceil_div
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.kv_cache.events import KVEventSubscription
from disagg_worker.scheduler.scheduler import Scheduler

# Bounds a frame's size, and the time that the loop spends on it.
HASHES_PER_FRAME = 1024


class KVEventEncoder:
    def __init__(self, scheduler: Scheduler) -> None:
        config = scheduler.config
        self.subscription = KVEventSubscription(scheduler.kv_events)
        self._scheme = pb.CacheScheme(
            block_tokens=config.block_tokens, looks_ahead=config.looks_ahead
        )
        self._stride = max(1, ceil_div(scheduler.kv_events.capacity, SAMPLED_KEYS))

    def next_changes(self) -> pb.CacheChanges | None:
        if not self.subscription.pending:
            return None
        reset, stored, removed = self.subscription.take(HASHES_PER_FRAME)
        changes = pb.CacheChanges(
            reset=self._scheme if reset else None,
            stored=self._sample(stored),
            removed=self._sample(removed),
        )
        return changes if changes.ByteSize() else None

    def _sample(self, hashes: list[bytes]) -> list[int]:
        """Samples hashes by value, so that a block's removal is sent only if its store was."""
        return [key for key in map(cache_key, hashes) if key % self._stride == 0]
