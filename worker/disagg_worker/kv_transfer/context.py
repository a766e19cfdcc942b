"""What both ends of a KV transfer share: the worker's state, timeouts and wire encodings."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.adapters import Adapter
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.request import Peer, Request, Source
from disagg_worker.core.topology import Topology
from disagg_worker.engine.engine import Engine, Watcher
from disagg_worker.kv_cache.copy_plan import Tables
from disagg_worker.kv_transfer.agent import TransferAgent

# A sender with nothing to send yet sends heartbeats, so that silence always means trouble.
HEARTBEAT_S = 2.0
SILENCE_LIMIT_S = 10.0
# Time for decode to allocate its blocks, which may have to wait for a step to end.
RESERVE_LIMIT_S = 20.0
SLOWEST_LINK_BYTES_PER_S = 10 << 20

# Wraps a request's watcher so that it also records a trace span, if tracing is on.
Traced: TypeAlias = Callable[[Request, Watcher], Watcher]
MAX_RANKS = 1024
MAX_BLOCK_TOKENS = 256


def untraced(request: Request, watcher: Watcher) -> Watcher:
    return watcher


@dataclass(slots=True)
class TransferTotals:
    handoffs: int = 0
    failures: int = 0
    bytes: int = 0
    # Time spent transferring those bytes.
    seconds: float = 0.0
    # From and to peers' prefix caches.
    fetched_tokens: int = 0
    lent_tokens: int = 0
    failed_fetches: int = 0


@dataclass(frozen=True, slots=True)
class TransferContext:
    incarnation: str
    fingerprint: str
    layout: KvLayout
    # One for each rank.
    agents: Sequence[TransferAgent]
    transport: str
    engine: Engine
    totals: TransferTotals = field(default_factory=TransferTotals)
    peer_timeout_s: float = 0.0

    def limit_s(self, usual_s: float) -> float:
        """No wait for a peer is shorter than spec.peerTimeout."""
        return max(usual_s, self.peer_timeout_s)

    @asynccontextmanager
    async def moving(self, size_bytes: int) -> AsyncIterator[None]:
        """Adds the enclosed transfer's bytes and time to the totals, if it succeeds."""
        now = asyncio.get_running_loop().time
        began = now()
        yield
        self.totals.bytes += size_bytes
        self.totals.seconds += now() - began

    def group_offsets(self, rank: int) -> list[int]:
        return self.layout.ranks[rank].group_offsets(self.engine.scheduler.config.block_counts)


def transfer_limit_s(size_bytes: int) -> float:
    return SILENCE_LIMIT_S + size_bytes / SLOWEST_LINK_BYTES_PER_S


def layout_to_wire(layout: KvLayout) -> pb.Layout:
    return pb.Layout(
        block_tokens=layout.block_tokens,
        tensor=layout.topology.tensor,
        pipeline=layout.topology.pipeline,
        attention_data=layout.topology.attention_data,
    )


def peer_layout(ours: KvLayout, theirs: pb.Layout) -> KvLayout:
    """Builds the peer's KV layout from ours, since equal fingerprints mean equal caches. Raises
    ValueError for a topology or block size that cannot exist."""
    topology = Topology(theirs.tensor, theirs.pipeline, attention_data=theirs.attention_data)
    if not 1 <= topology.ranks <= MAX_RANKS:
        raise ValueError(f"a worker cannot have {topology.ranks} ranks")
    if not 1 <= theirs.block_tokens <= MAX_BLOCK_TOKENS:
        raise ValueError(f"a block cannot have {theirs.block_tokens} tokens")
    return replace(ours, block_tokens=theirs.block_tokens, topology=topology)


def source_from_wire(source: pb.Source) -> Source | None:
    if not (source.tokens and source.limit_s > 0):
        return None
    peer = Peer(source.peer.address, source.peer.incarnation)
    return Source(peer, source.tokens, source.min_tokens, source.limit_s)


def adapter_to_wire(adapter: Adapter | None) -> pb.Adapter | None:
    return pb.Adapter(**adapter._asdict()) if adapter else None


def adapter_from_wire(wire: pb.Adapter) -> Adapter | None:
    return Adapter(wire.name, wire.path, wire.version) if wire.name else None


def source_to_wire(source: Source) -> pb.Source:
    return pb.Source(
        peer=pb.Peer(address=source.peer.address, incarnation=source.peer.incarnation),
        tokens=source.tokens,
        min_tokens=source.min_tokens,
        limit_s=source.limit_s,
    )


def tables_to_wire(tables: Tables) -> list[pb.BlockTable]:
    return [pb.BlockTable(blocks=table) for table in tables]


def tables_from_wire(tables: Iterable[pb.BlockTable]) -> list[list[int]]:
    return [list(table.blocks) for table in tables]
