"""Sizes the KV cache: the memory left on each rank, and the blocks and sequence length it
allows."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div, format_bytes
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.kv_layout import (
    FULL_ATTENTION,
    AttentionWindow,
    KvLayout,
    RankLayout,
    window_blocks,
)
from disagg_worker.kv_cache.recurrent import SNAPSHOT_BLOCKS

# A sliding-window group holds a full batch this many times, to leave blocks for prefix caching.
WINDOW_HEADROOM = 2
# Recurrent state: a request holds two blocks, and a third while a step crosses a block's end. The
# fourth is its snapshot. Short of that, the pool has at most what requests of 1,024 tokens hold.
STATES_PER_REQUEST = 4
TOKENS_PER_STATE = 512
SPARE_STATES = 16

Counts: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class KVCacheConfig:
    """Block counts per cache group, for one DP rank. Groups grow block for block, but a
    sliding-window group stops where a full batch can use no more."""

    settings: RuntimeSettings
    layout: KvLayout

    @property
    def host_blocks(self) -> int:
        """Blocks per group in the offload pool."""
        return self._blocks(self.settings.kv_host_tokens)

    def for_request(self, tokens: int) -> Counts:
        """Returns the fewest blocks that one request of that length needs."""
        blocks = self._blocks(tokens)
        return tuple(
            blocks if group == FULL_ATTENTION else min(blocks, self._window(group, draft_tokens=0))
            for group in self.layout.groups
        )

    def for_pool(self, tokens: int) -> Counts:
        blocks = self._blocks(tokens)
        if FULL_ATTENTION not in self.layout.groups:
            return (blocks,) * len(self.layout.groups)
        others = self.layout.groups[1:]
        return blocks, *(min(blocks, self._useful(group, tokens)) for group in others)

    def longest_request(self, counts: Counts, limit: int) -> int:
        def fits(tokens: int) -> bool:
            pairs = zip(self.for_request(tokens), counts, strict=True)
            return all(needed <= count for needed, count in pairs)

        return largest(fits, limit)

    def requests(self, counts: Counts, tokens: int) -> int:
        """Returns how many requests of that length all DP ranks hold at once."""
        pairs = zip(counts, self.for_request(tokens), strict=True)
        return self.layout.topology.dp_size * min(count // needed for count, needed in pairs)

    def _useful(self, group: AttentionWindow, tokens: int) -> int:
        requests = ceil_div(self.settings.max_batch_size, self.layout.topology.dp_size)
        if group.recurrent:
            most = STATES_PER_REQUEST * requests + self._blocks(tokens) // SNAPSHOT_BLOCKS
            return SPARE_STATES + min(most, tokens // self._tokens_per_state(group))
        each = self._window(group, self.settings.speculation.most_drafts)
        # With overlap, two steps are under way at a time.
        return WINDOW_HEADROOM * requests * each + self._blocks(2 * self.settings.max_batch_tokens)

    def _tokens_per_state(self, group: AttentionWindow) -> int:
        """States get no more memory than KV. An even split holds at least half as many requests as
        the best one, whatever their length."""
        layout = self.layout
        kv_bytes, state_bytes = (
            sum(rank.block_bytes[index] for rank in layout.ranks)
            for index in (0, layout.groups.index(group))
        )
        return max(TOKENS_PER_STATE, ceil_div(state_bytes * layout.block_tokens, kv_bytes))

    def _window(self, group: AttentionWindow, draft_tokens: int) -> int:
        block_tokens = self.layout.block_tokens
        return window_blocks(group, block_tokens, step_tokens=1, draft_tokens=draft_tokens)

    def _blocks(self, tokens: int) -> int:
        return ceil_div(tokens, self.layout.block_tokens)


def at_least(counts: Sequence[int], floor: Sequence[int]) -> Counts:
    return tuple(map(max, counts, floor))


def largest(fits: Callable[[int], bool], limit: int) -> int:
    """Bisects for the largest number up to `limit` that fits, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda number: not fits(number))


DEFAULT_POOL_TOKENS = 32768
MAX_POOL_TOKENS = 1 << 30


class DoesNotFitError(ConfigError):
    """The model does not fit in this parallel layout, but might in another."""


@dataclass(frozen=True, slots=True)
class Stage:
    """What each rank of one pipeline stage needs."""

    weight_bytes: int
    # The process itself, and the activations of the largest step.
    running_bytes: int
    # RoPE table bytes per position.
    position_bytes: int
    kv: RankLayout
    # The part of `weight_bytes` that is kept for adapters.
    adapter_bytes: int = 0

    def working_bytes(self, max_seq_len: int) -> int:
        return self.running_bytes + self.position_bytes * max_seq_len


@dataclass(frozen=True, slots=True)
class MemoryBudget:
    settings: RuntimeSettings
    kv_config: KVCacheConfig
    memory_bytes: int
    stages: tuple[Stage, ...]

    def holds(self, counts: Counts, max_seq_len: int) -> bool:
        return all(self._spare_bytes(stage, counts, max_seq_len) >= 0 for stage in self.stages)

    def most_tokens(self, longest: int, limit: int = MAX_POOL_TOKENS) -> int:
        """Returns the tokens in the largest pool that fits, with RoPE tables to match."""

        def fits(tokens: int) -> bool:
            counts = self.kv_config.for_pool(tokens)
            return self.holds(counts, self.kv_config.longest_request(counts, longest))

        return largest(fits, limit)

    def explain(self, longest: int) -> str:
        """Explains the fullest stage's memory use, for an error message."""
        tokens = self.most_tokens(longest)
        counts = self.kv_config.for_pool(tokens)
        length = self.kv_config.longest_request(counts, longest)
        stage = min(self.stages, key=lambda each: self._spare_bytes(each, counts, length))
        ranks, neighbours = self.settings.shard.topology.ranks, self.settings.neighbours
        who, sharers = ("the worker", "workers") if ranks == 1 else ("each rank", "ranks")
        shared = f" ({neighbours} {sharers} share {format_bytes(self.memory_bytes)})"
        offload_bytes = self.offload_bytes(stage)
        offload = f"the host tier takes {format_bytes(offload_bytes)}, " if offload_bytes else ""
        lora = f" ({format_bytes(stage.adapter_bytes)} for engine.lora)" * bool(stage.adapter_bytes)
        others = "recurrent state" if self.kv_config.layout.is_recurrent else "windows"
        return (
            f"{who} has {format_bytes(self._share_bytes)}{shared if neighbours > 1 else ''}, "
            f"weights take {format_bytes(stage.weight_bytes)}{lora}, {offload}running takes "
            f"{format_bytes(stage.working_bytes(length))}, and engine.kvCache.memoryFraction "
            f"({self.settings.kv_memory_fraction}) of the rest holds {tokens} tokens of "
            f"{format_bytes(stage.kv.block_bytes[0] / self.kv_config.layout.block_tokens)}"
            f"{f', with their {others}' if len(stage.kv.block_bytes) > 1 else ''}"
        )

    def offload_bytes(self, stage: Stage) -> int:
        """Returns what the offload pool takes of this memory, which is nothing of a GPU's."""
        on_gpu = self.settings.device == "cuda"
        return 0 if on_gpu else stage.kv.offload_bytes(self.kv_config.host_blocks)

    @property
    def _share_bytes(self) -> int:
        return self.memory_bytes // self.settings.neighbours

    def _spare_bytes(self, stage: Stage, counts: Counts, max_seq_len: int) -> float:
        left_bytes = self._share_bytes - stage.weight_bytes - stage.working_bytes(max_seq_len)
        left_bytes -= self.offload_bytes(stage)
        return left_bytes * self.settings.kv_memory_fraction - stage.kv.pool_bytes(counts)


class PoolSize(NamedTuple):
    block_counts: Counts
    max_seq_len: int
    notes: tuple[str, ...]


def size_pool(budget: MemoryBudget, longest: int, dtype: str) -> PoolSize:
    """Sizes the pool. Explicit settings must fit, and defaults shrink with a note."""
    settings, kv_config = budget.settings, budget.kv_config
    if not budget.most_tokens(longest=1, limit=1):
        if replace(budget, kv_config=_without_offload(kv_config)).most_tokens(longest=1, limit=1):
            raise DoesNotFitError(
                f"engine.kvCache.hostTokens: {settings.kv_host_tokens} tokens do not fit: "
                f"{budget.explain(longest)}; lower it, or give the worker more memory"
            )
        narrower = ", set model.dtype to bfloat16" if dtype == "float32" else ""
        raise DoesNotFitError(
            f"model.name: the model does not fit: {budget.explain(longest)}; give the worker more "
            f"memory{narrower}, lower engine.maxBatchTokens or use a smaller model"
        )
    floor = _demanded(budget, longest)
    unlimited = settings.device == "cuda" and settings.kv_max_tokens is None
    wanted = settings.kv_max_tokens or max(DEFAULT_POOL_TOKENS, longest)

    def pool_of(tokens: int) -> tuple[Counts, int]:
        counts = at_least(kv_config.for_pool(tokens), floor)
        return counts, kv_config.longest_request(counts, longest)

    limit = MAX_POOL_TOKENS if unlimited else wanted
    tokens = largest(lambda tokens: budget.holds(*pool_of(tokens)), limit)
    counts, max_seq_len = pool_of(tokens)
    notes = []
    if counts != pool_of(wanted)[0] and not unlimited:
        size = "engine.kvCache.maxTokens needs" if settings.kv_max_tokens else "its default of"
        notes.append(
            f"the KV pool is smaller than {size} {wanted} tokens: {budget.explain(longest)}"
        )
    if max_seq_len < longest:
        notes.append(
            f"engine.maxSeqLen is {max_seq_len}, all that the KV pool holds, and not the model's "
            f"limit of {longest}"
        )
    return PoolSize(counts, max_seq_len, tuple(notes))


def _without_offload(kv_config: KVCacheConfig) -> KVCacheConfig:
    return replace(kv_config, settings=replace(kv_config.settings, kv_host_tokens=0))


def _demanded(budget: MemoryBudget, longest: int) -> Counts:
    settings, kv_config = budget.settings, budget.kv_config
    floor = kv_config.for_request(1)
    for field, tokens in (
        ("engine.kvCache.maxTokens", settings.kv_max_tokens),
        ("engine.maxSeqLen", settings.max_seq_len),
    ):
        if tokens is None:
            continue
        first, *windows = kv_config.for_request(tokens)
        if field == "engine.kvCache.maxTokens":
            first = kv_config.for_pool(tokens)[0]
        floor = at_least(floor, (first, *windows))
        if not budget.holds(floor, kv_config.longest_request(floor, longest)):
            raise DoesNotFitError(
                f"{field}: {tokens} tokens do not fit: {budget.explain(longest)}; lower it, or "
                "give the worker more memory"
            )
    return floor
