"""The real scheduler with no model behind it."""

import gc
import sys
from collections.abc import Callable
from itertools import count
from time import thread_time
from typing import Any, TypeAlias

from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import FULL_ATTENTION
from disagg_worker.core.request import GenerationParams, Peer, Request
from disagg_worker.core.scheduler_config import SchedulerConfig
from disagg_worker.core.sequence import SeqOutput
from disagg_worker.kv_cache.events import KVEventSubscription
from disagg_worker.scheduler.admission import HEADROOM_DIVISOR
from disagg_worker.scheduler.scheduler import Scheduler, SchedulerOutput
from disagg_worker.utils.process_setup import raise_gc_threshold

# Runs some work, and says what that cost.
Meter: TypeAlias = Callable[[Callable[[], object]], float]

BLOCK_TOKENS = 16
ANSWER_TOKENS = 272
_UNLIMITED = 1 << 30
_SAMPLED, _NOTHING = SeqOutput([7]), SeqOutput()
_distinct = count()


class Rig:
    """Its pools start full of cached blocks, as they are after a while, so each new block evicts
    one. A router listens to the changes."""

    def __init__(self, requests: int, tokens: int, **changes: Any) -> None:
        longest = tokens + ANSWER_TOKENS
        groups = len(changes.get("attention_windows", [FULL_ATTENTION]))
        blocks = requests * (ceil_div(longest, BLOCK_TOKENS) + 1)
        config: dict[str, Any] = {
            "block_counts": (blocks + ceil_div(blocks, HEADROOM_DIVISOR - 1),) * groups,
            "block_tokens": BLOCK_TOKENS,
            "vocab_size": _UNLIMITED,
            "max_seq_len": longest,
            "max_batch_size": requests,
            "max_batch_tokens": _UNLIMITED,
            "max_outputs": requests,
            "max_waiting": _UNLIMITED,
        }
        self.scheduler = Scheduler(SchedulerConfig(**config | changes))
        raise_gc_threshold(requests)
        for dp_rank in self.scheduler.managers:
            for group in dp_rank.groups:
                taken = group.pool.allocate(group.pool.total)
                for block in taken:
                    group.pool.publish(block, next(_distinct).to_bytes(16))
                group.pool.release(taken)
        KVEventSubscription(self.scheduler.kv_events).take(_UNLIMITED)

    def plan(self, token_budget: int = _UNLIMITED) -> SchedulerOutput:
        """All that the engine asks of the scheduler to launch a step."""
        scheduler = self.scheduler
        scheduler.admit()
        scheduler.allocate_slots()
        return scheduler.begin(scheduler.plan(token_budget))

    def record(self, step: SchedulerOutput) -> None:
        self.scheduler.complete(step, outputs_of(step))

    def start(self, requests: list[Request]) -> None:
        """Brings them to their first tokens."""
        for request in requests:
            self.scheduler.add(request)
        self.record(self.plan())
        assert all(request.prefilled for request in requests)


def outputs_of(step: SchedulerOutput) -> list[SeqOutput]:
    return [_NOTHING if seq.sampling is None else _SAMPLED for seq in step.seqs]


def requests_of(count: int, tokens: int, prefill: Peer | None = None) -> list[Request]:
    """They share nothing, and their ends are spread evenly over a block."""
    lengths = (tokens - index % BLOCK_TOKENS for index in range(count))
    return [
        Request([next(_distinct)] * n, GenerationParams(n + ANSWER_TOKENS, prefill=prefill))
        for n in lengths
    ]


def cpu_s(work: Callable[[], object]) -> float:
    """The collector runs as in a worker, but only over what `work` itself makes."""
    gc.freeze()
    started = thread_time()
    work()
    took_s = thread_time() - started
    gc.unfreeze()
    return took_s


def lines_run(work: Callable[[], object]) -> float:
    """Of Python. Unlike a time, it does not depend on the machine or on the processor's caches."""
    lines = count()

    def trace(*_: object) -> Any:
        next(lines)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return next(lines)
