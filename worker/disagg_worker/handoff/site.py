"""What both ends of a hand-off work with, and the deadlines that they agree on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from disagg_worker.core.layout import KvLayout
from disagg_worker.engine import Engine
from disagg_worker.handoff.ports import Port

# A sender with nothing to send yet says so this often, so that silence always means trouble.
HEARTBEAT_S = 2.0
SILENCE_LIMIT_S = 10.0
SLOWEST_LINK_BYTES_PER_S = 10 << 20


@dataclass(slots=True)
class TransferTotals:
    handoffs: int = 0
    failures: int = 0
    bytes: int = 0


@dataclass(frozen=True, slots=True)
class Site:
    incarnation: str
    fingerprint: str
    layout: KvLayout
    # One for each rank.
    ports: Sequence[Port]
    transport: str
    engine: Engine
    totals: TransferTotals = field(default_factory=TransferTotals)

    def group_offsets(self, rank: int) -> list[int]:
        return self.layout.ranks[rank].group_offsets(self.engine.scheduler.limits.block_counts)


def transfer_limit_s(size_bytes: int) -> float:
    return SILENCE_LIMIT_S + size_bytes / SLOWEST_LINK_BYTES_PER_S
