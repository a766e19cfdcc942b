"""What must be true of a scheduler's pools at any time. Each function gives a complaint or None."""

from collections import Counter

from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import NO_BLOCK
from disagg_worker.kv_cache.groups import WindowedKVCacheGroup
from disagg_worker.kv_cache.offload import OffloadingBlockPool


def miscounted(scheduler):
    for manager in scheduler.managers:
        requests = [request for request in scheduler.active if request.dp_rank == manager.dp_rank]
        for index, group in enumerate(manager.groups):
            pool = group.pool
            holders = Counter(block for request in requests for block in request.tables[index])
            del holders[NO_BLOCK]
            holders.update(group.lent)
            if holders != {block: count for block, count in enumerate(pool._holders) if count}:
                return "miscounts who holds its blocks"
            everywhere = [*holders, *pool._free, *pool._lru]
            if sorted(everywhere) != list(range(pool.total)):
                return "has a block that is not exactly one of held, free and cached"
            if group.growing != sum(map(group.may_grow, requests)):
                return "miscounts the requests that grow"
            if isinstance(pool, OffloadingBlockPool) and pool.host_pool.usage.held:
                return "holds a slot of its host tier"
            if isinstance(group, WindowedKVCacheGroup):
                claimed = sum(request.reserved_blocks[index] for request in requests)
                claimed += len(group.lent)
                if not holders.total() <= claimed == pool.total - group.free_blocks:
                    return "miscounts its reserved blocks"
    for request in scheduler.active:
        if request.held_blocks != sum(len(t) - t.count(NO_BLOCK) for t in request.tables):
            return "miscounts a request's blocks"
        if request.steps_until_alloc > max(
            0, request.allocated_tokens - request.computed - request.in_flight
        ):
            return "has a request that would outrun its blocks"
    return None


def hoarded(scheduler):
    """Between its steps, a request holds no block behind its window or beyond its tokens."""
    config, size = scheduler.config, scheduler.config.block_tokens
    for request in scheduler.active:
        if request.pinned:
            continue
        for table, attention_window in zip(request.tables, config.attention_windows, strict=True):
            if set(table[: attention_window.first_block(request.computed, size)]) - {NO_BLOCK}:
                return "keeps a block that has left its window"
            if not config.reserve and len(table) > ceil_div(len(request.tokens), size):
                return "keeps a block for drafts that were rejected"
    return None


def blocks_of_step(seqs, config):
    """Those that it reads and those that it writes, each as (dp_rank, group, block)."""
    size, read, written = config.block_tokens, [], []
    for seq in seqs:
        end = ceil_div(seq.end + seq.propose, size)
        for group, (table, attention_window) in enumerate(
            zip(seq.tables, config.attention_windows, strict=True)
        ):
            for index in range(attention_window.first_read(seq.start) // size, end):
                block = table[index] if index < len(table) else NO_BLOCK
                # A step needs no recurrent state between its start and its last full block.
                between = ceil_div(seq.start, size) <= index < seq.settled // size - 1
                if attention_window.recurrent and between and block == NO_BLOCK:
                    continue
                (read if index < seq.start // size else written).append((seq.dp_rank, group, block))
    return read, written


def unheld(scheduler, blocks):
    for dp_rank, group, block in blocks:
        if block == NO_BLOCK or not scheduler.managers[dp_rank].groups[group].pool._holders[block]:
            return f"touches block {block} of group {group}, which nobody holds"
    return None


def shared(scheduler, blocks):
    for dp_rank, group, block in blocks:
        pool = scheduler.managers[dp_rank].groups[group].pool
        if pool._holders[block] > 1 or block in pool._hash_of:
            return f"writes block {block} of group {group}, which others may read"
    return None


def unmoved(swaps, blocks, writing):
    for swap in swaps:
        for block in swap.blocks:
            if (swap.dp_rank, swap.group, block) in blocks and (writing or not swap.to_host):
                return f"touches block {block} of group {swap.group}, which is still to be moved"
    return None
