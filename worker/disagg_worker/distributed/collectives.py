"""All-reduce, all-gather, broadcast and pipeline sends, over gloo or NCCL, and their self-check."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.core.topology import Shard
from disagg_worker.distributed.interface import Collectives, Peers
from disagg_worker.distributed.mesh import Channel, Mesh
from disagg_worker.distributed.nccl_log import NcclLog
from disagg_worker.distributed.one_shot import DTYPES, OneShot, choose_one_shot
from disagg_worker.utils import cuda_driver


@dataclass(frozen=True, slots=True)
class MeshPeers:
    collectives: "HostCollectives | DeviceCollectives"
    mesh: Mesh
    nccl_log: NcclLog | None = None

    def routes(self) -> set[str]:
        """Names the transports that this rank's collectives use."""
        return self.nccl_log.routes() if self.nccl_log else {"gloo"}

    def gather(self, values: Sequence[int]) -> list[list[int]]:
        return self.mesh.gather(values)


def peers_over(mesh: Mesh, device: str, ranks_here: int = 1) -> MeshPeers:
    """Every rank calls it. `ranks_here` counts those in its pod."""
    if device != "cuda":
        return MeshPeers(HostCollectives(mesh), mesh)
    gpu = torch.device("cuda", cuda_driver.selected_gpu())
    torch.cuda.set_device(gpu)
    nccl_log = NcclLog()
    collectives = DeviceCollectives(mesh.shard, mesh.nccl_group, gpu)
    collectives.one_shot = choose_one_shot(mesh, collectives.tp_group, gpu, ranks_here)
    return MeshPeers(collectives, mesh, nccl_log)


class HostCollectives:
    """Collectives over gloo, in which a stage's first rank reduces and broadcasts. A ring
    all-reduce would not be batch-invariant."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        shard = mesh.shard
        self._first = shard.rank - shard.tensor_rank
        self._others = range(self._first + 1, self._first + shard.topology.tensor)

    def all_reduce_name(self, dtype: str) -> str:
        return "gloo"

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        def add(parts: list[Tensor]) -> Tensor:
            total = parts[0].to(torch.float32, copy=True)
            for part in parts[1:]:
                total += part
            return total

        self._combine(x, out, add)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        self._combine(x, out, lambda parts: torch.cat(parts, 1)[:, : out.shape[1]])

    def broadcast(self, x: Tensor) -> None:
        self._combine(x, x, lambda parts: parts[0])

    def send(self, x: Tensor, stage: int) -> None:
        rank = _rank_in(stage, self._mesh.shard)
        self._mesh.wait([self._mesh.send(_never_empty(x), rank, Channel.ACTIVATIONS)])

    def receive(self, out: Tensor, stage: int) -> None:
        rank = _rank_in(stage, self._mesh.shard)
        self._mesh.wait([self._mesh.receive(_never_empty(out), rank, Channel.ACTIVATIONS)])

    def _combine(self, x: Tensor, out: Tensor, combine: Callable[[list[Tensor]], Tensor]) -> None:
        mesh, channel = self._mesh, Channel.ACTIVATIONS
        if not out.numel():
            return
        if mesh.shard.rank != self._first:
            # Both at once, even if `out` is `x`: the result comes only after all of `x` has left.
            mesh.wait([mesh.send(x, self._first, channel), mesh.receive(out, self._first, channel)])
            return
        parts = {rank: torch.empty_like(x) for rank in self._others}
        mesh.wait(mesh.receive(part, rank, channel) for rank, part in parts.items())
        out.copy_(combine([x, *parts.values()]))
        mesh.wait(mesh.send(out, rank, channel) for rank in self._others)


class DeviceCollectives:
    """Collectives over NCCL. `wait` blocks the stream and not the thread, so graphs capture it."""

    def __init__(
        self, shard: Shard, new_group: Callable[[str, int, int], Any], device: torch.device
    ) -> None:
        """Connects the TP and PP groups. `new_group` takes a name, a rank in it, and its size."""
        topology = shard.topology
        self.tp_group = new_group(f"stage-{shard.stage}", shard.tensor_rank, topology.tensor)
        self._pp_group = new_group(f"line-{shard.tensor_rank}", shard.stage, topology.pipeline)
        # It takes the small all-reduces, if it is set.
        self.one_shot: OneShot | None = None
        self._connect(shard, torch.zeros(1, 1, device=device))

    def all_reduce_name(self, dtype: str) -> str:
        return "nccl+one-shot" if self.one_shot and getattr(torch, dtype) in DTYPES else "nccl"

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        if not out.numel():
            return
        if self.one_shot and self.one_shot.takes(x):
            self.one_shot.all_reduce(x, out)
        else:
            self.tp_group.allreduce([out.copy_(x)]).wait()

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        if out.numel():
            parts = [torch.empty_like(x) for _ in range(self.tp_group.size())]
            self.tp_group.allgather([parts], [x]).wait()
            out.copy_(torch.cat(parts, 1)[:, : out.shape[1]])

    def broadcast(self, x: Tensor) -> None:
        self.tp_group.broadcast([x]).wait()

    def send(self, x: Tensor, stage: int) -> None:
        self._pp_group.send([_never_empty(x)], stage, 0).wait()

    def receive(self, out: Tensor, stage: int) -> None:
        self._pp_group.recv([_never_empty(out)], stage, 0).wait()

    def _connect(self, shard: Shard, x: Tensor) -> None:
        """Uses each group once: NCCL connects lazily, which cannot be captured in a graph."""
        stage, stages = shard.stage, shard.topology.pipeline
        if shard.topology.tensor > 1:
            self.all_reduce(x, x)
            self.broadcast(x)
        if stage > 0:
            self.receive(x, stage - 1)
        if stages > 1:
            self.send(x, (stage + 1) % stages)
        if stage == 0 < stages - 1:
            self.receive(x, stages - 1)


def _rank_in(stage: int, shard: Shard) -> int:
    return stage * shard.topology.tensor + shard.tensor_rank


def _never_empty(x: Tensor) -> Tensor:
    """Pads an empty tensor, since its message still synchronizes the stages."""
    return x if x.numel() else x.new_zeros(1)


_NAMES = ("all-reduce", "all-gather", "send and receive", "broadcast")
_SMALLEST, _GROWTH = 256, 4
# A prime, so that the check also catches data shifted by any power of two.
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
        total, gathered = torch.empty_like(own), own.new_empty(1, size * tensor)
        collectives.all_reduce(own, total)
        collectives.all_gather(own, gathered)
        results[0] = torch.equal(total, pattern * tensor + _PERIOD * sum(ranks))
        results[1] = all(map(torch.equal, torch.split(gathered, size, 1), map(part, ranks)))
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
