"""What a router tells the autoscaler.

Counters only grow while their process lives, so a reader that misses a poll loses nothing, and a
new `id` tells it of a restart. Nothing here depends on the autoscaler's targets.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, TypeAlias

from pydantic import Field, TypeAdapter

from disagg_api.spec import RoleName

LOAD_PATH = "/status/load"
BUCKETS_PER_DOUBLING = 4
# Bucket 0 has all up to 1 ms, and the last one all beyond some 17 minutes.
LAST_BUCKET = 20 * BUCKETS_PER_DOUBLING

Amount: TypeAlias = Annotated[float, Field(ge=0, le=1e30)]


def bucket_of(duration_s: float) -> int:
    return min(math.ceil(_position(duration_s)), LAST_BUCKET)


def share_beyond(bucket: int, duration_s: float) -> float:
    """Returns the fraction of a histogram bucket that lies above `duration_s`."""
    return min(max(bucket - _position(duration_s), 0), 1)


def _position(duration_s: float) -> float:
    return BUCKETS_PER_DOUBLING * math.log2(max(duration_s * 1000, 1))


@dataclass(slots=True)
class Steps:
    """Sums over some of a worker's steps, for a least-squares fit of step time to batch size."""

    count: Amount = 0
    busy_s: Amount = 0
    # A step's batch is the answers that it advances. Prompts are not in it.
    batch: Amount = 0
    batch_squared: Amount = 0
    batch_times_s: Amount = 0
    prompt_tokens: Amount = 0


@dataclass(slots=True)
class Work:
    """What a worker has done. One of either role may compute prompts and advance answers."""

    steps: Amount = 0
    generated_tokens: Amount = 0
    # Those steps, by what they held: only answers, only prompts, or both.
    answers: Steps = field(default_factory=Steps)
    prompts: Steps = field(default_factory=Steps)
    mixed: Steps = field(default_factory=Steps)


@dataclass(slots=True)
class WorkerLoad:
    id: str
    role: RoleName
    max_batch_size: Amount
    # Requests that hold blocks now, the blocks that they hold, and the pool's size.
    running: Amount
    kv_held: Amount
    kv_total: Amount
    work: Work


@dataclass(slots=True)
class Traffic:
    """One router's counters. They count choices, not requests."""

    # Refused, timed out or given up on, with no token.
    turned_away: Amount = 0
    # The others, by the bucket of their time to first token.
    first_tokens: dict[int, Amount] = field(default_factory=dict)
    # The part of those times that no worker would shorten: tokenizing, transfer and network.
    overhead_s: Amount = 0
    # Prompts, and their tokens that were in no cache.
    prompts: Amount = 0
    prompt_tokens: Amount = 0
    prompt_tokens_squared: Amount = 0
    # The tokens of other prompts, which decode computes however many prefill workers there are.
    local_tokens: Amount = 0

    def count_first_token(self, after_s: float) -> None:
        bucket = bucket_of(after_s)
        self.first_tokens[bucket] = self.first_tokens.get(bucket, 0) + 1

    def count_prompt(self, tokens: int) -> None:
        self.prompts += 1
        self.prompt_tokens += tokens
        self.prompt_tokens_squared += tokens * tokens


@dataclass(slots=True)
class RouterLoad:
    id: str
    # Choices that have no token yet, wherever they wait.
    waiting: Amount
    traffic: Traffic
    # The loaded workers that it has a session with.
    workers: list[WorkerLoad]
    # The time since its last request ended: 0 while it has one, and None before the first.
    quiet_s: Amount | None = None
    # The roles whose absence it takes for sleep, and not for a fault.
    on_demand: list[RoleName] = field(default_factory=list)


_ADAPTER = TypeAdapter(RouterLoad)


def parse_load(data: bytes) -> RouterLoad:
    """Raises ValueError. Unknown fields pass, since a router may be newer than its reader."""
    return _ADAPTER.validate_json(data)
