"""Checks each collective's result at start-up. A wrong one would give fluent, wrong tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.core.topology import Shard
from disagg_worker.distributed.interface import Collectives, Peers

_NAMES = ("all-reduce", "all-gather", "send and receive", "broadcast")
_SMALLEST, _GROWTH = 256, 4
# A prime, so that a part that is shifted by any power of two shows too.
_PERIOD = 251


def check_collectives(peers: Peers, shard: Shard, device: torch.device, largest: int) -> None:
    """Checks each collective at start-up, since a wrong one would give fluent, wrong tokens. Every
    rank calls it, and all raise ConfigError if any saw a wrong result."""
    wrong = {
        index
        for size in _sizes(largest)
        for index, is_right in enumerate(_try(peers.collectives, shard, device, size))
        if not is_right
    }
    for rank, theirs in enumerate(peers.gather(sorted(wrong))):
        if theirs:
            raise ConfigError(
                f"parallel: {_NAMES[theirs[0]]} gave rank {rank} a wrong result. List the GPUs in "
                "CUDA_VISIBLE_DEVICES in the order of their PCI addresses, or set "
                "NCCL_NVLS_ENABLE=0"
            )


def _sizes(largest: int) -> Iterator[int]:
    size = _SMALLEST
    while size < largest:
        yield size
        size *= _GROWTH
    yield max(largest, _SMALLEST)


def _try(collectives: Collectives, shard: Shard, device: torch.device, size: int) -> list[bool]:
    tensor, stages, stage = shard.topology.tensor, shard.topology.pipeline, shard.stage
    pattern = (torch.arange(size, device=device) % _PERIOD).float()[None]

    def part(rank: int) -> Tensor:
        return pattern + _PERIOD * rank

    own, ranks = part(shard.rank), range(stage * tensor, (stage + 1) * tensor)
    results = [True] * len(_NAMES)
    if tensor > 1:
        total, joined = torch.empty_like(own), own.new_empty(1, size * tensor)
        collectives.all_reduce(own, total)
        collectives.all_gather(own, joined)
        results[0] = torch.equal(total, pattern * tensor + _PERIOD * sum(ranks))
        results[1] = all(map(torch.equal, torch.split(joined, size, 1), map(part, ranks)))
        collectives.broadcast(shared := own.clone())
        results[3] = torch.equal(shared, part(ranks[0]))
    if stages > 1:
        received = torch.empty_like(own)
        if stage > 0:
            collectives.receive(received, stage - 1)
        collectives.send(own, (stage + 1) % stages)
        if stage == 0:
            collectives.receive(received, stages - 1)
        results[2] = torch.equal(received, part((shard.rank - tensor) % shard.topology.ranks))
    return results
