"""Which LoRA adapter a request wants, and how much room a worker has for them."""

from typing import NamedTuple

# Kernels take this many of an adapter's rows at a time. Zeros fill the last ones.
RANK_STEP = 4


class Adapter(NamedTuple):
    """One version of an adapter's files. See `Adapter` in worker.proto."""

    name: str
    path: str
    version: str


class LoraLimits(NamedTuple):
    slots: int
    max_rank: int


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_STEP
