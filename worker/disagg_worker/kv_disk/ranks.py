"""The leader's view of the disk: one group's blocks, each with a file for every rank's share.

A file's key covers all that decides its bytes. Ranks with the same share, such as copies of an MLA
latent or the pools of data-parallel attention, have the same keys.
"""

import asyncio
import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from disagg_api.v1.ranks_pb2 import DiskCall
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.kv_disk.agent import DiskAgent
from disagg_worker.kv_disk.file_format import HEADER_BYTES, KEY_BYTES, VERSION
from disagg_worker.kv_disk.folder import Outcome

log = logging.getLogger(__name__)

# Each staging buffer has this size, or that of one block if that is more.
BATCH_BYTES = 32 << 20
BATCH_BLOCKS = 256
_WARN_EVERY_S = 60.0


class DiskError(Exception):
    """A call has failed on some rank, and has ended on all."""


@dataclass(slots=True)
class DiskTotals:
    saved_blocks: int = 0
    restored_blocks: int = 0
    written_bytes: int = 0
    read_bytes: int = 0
    damaged: int = 0
    errors: int = 0
    timeouts: int = 0


class Reporter:
    """Counts what happens, and logs each kind of trouble once a minute."""

    def __init__(self) -> None:
        self.totals = DiskTotals()
        self._warned_at: dict[str, float] = {}

    def warn(self, what: str, detail: str) -> None:
        now = asyncio.get_running_loop().time()
        if now - self._warned_at.get(what, -math.inf) >= _WARN_EVERY_S:
            self._warned_at[what] = now
            log.warning("engine.kvCache.disk: %s, so prompts are computed again: %s", what, detail)


@dataclass(frozen=True, slots=True)
class DiskSetup:
    # One for each rank.
    agents: Sequence[DiskAgent]
    # What decides the KV's values, besides the layout: the fingerprint and the kernels.
    identity: Mapping[str, object]
    max_delay_s: float
    # The time to compute a prompt's token, until some have been timed.
    assumed_token_s: float
    batch_bytes: int = BATCH_BYTES


class _Share(NamedTuple):
    agent: DiskAgent
    scope: bytes
    start: int
    block_bytes: int


class GroupFiles:
    """The files of one cache group of one DP rank."""

    def __init__(
        self,
        setup: DiskSetup,
        layout: KvLayout,
        block_counts: Sequence[int],
        reporter: Reporter,
        *,
        dp_rank: int,
        group: int,
    ) -> None:
        self._reporter = reporter
        self._shares = [
            _Share(
                setup.agents[shard.rank],
                _scope(setup.identity, layout, shard.rank, group),
                layout.ranks[shard.rank].group_offsets(block_counts)[group],
                size,
            )
            for shard in layout.topology.shards_of(dp_rank)
            if (size := layout.ranks[shard.rank].block_bytes[group])
        ]
        self.block_bytes = max(share.block_bytes for share in self._shares)
        self.batch_blocks = max(1, min(BATCH_BLOCKS, setup.batch_bytes // self.block_bytes))

    async def find(self, hashes: Sequence[bytes]) -> list[bool]:
        return _on_all(await self._call(DiskCall.OP_FIND, self._shares, hashes))

    async def read(self, hashes: Sequence[bytes]) -> int:
        """Stages the blocks, and returns how many of the first are good on every rank."""
        good = _on_all(await self._call(DiskCall.OP_READ, self._shares, hashes))
        count = [*good, False].index(False)
        self._reporter.totals.read_bytes += count * _file_bytes(self._shares)
        return count

    async def to_pool(self, blocks: Sequence[int]) -> None:
        await self._call(DiskCall.OP_TO_POOL, self._shares, blocks=blocks)

    async def touch(self, hashes: Sequence[bytes]) -> list[bool]:
        """Marks the blocks as used just now, and returns which of them are on disk."""
        return _on_all(await self._call(DiskCall.OP_TOUCH, self._shares, hashes))

    async def from_pool(self, blocks: Sequence[int]) -> None:
        await self._call(DiskCall.OP_FROM_POOL, self._shares, blocks=blocks)

    async def write(self, hashes: Sequence[bytes]) -> None:
        """Writes the staged blocks, but for those whose hash is empty."""
        # Of the ranks with equal shares, one writes. The others do only if they cannot see that.
        firsts = list({share.scope: share for share in reversed(self._shares)}.values())
        count = await self._write(firsts, hashes)
        if others := [share for share in self._shares if share not in firsts]:
            seen = await self._call(DiskCall.OP_TOUCH, others, list(filter(None, hashes)))
            blind = [share for share, found in zip(others, seen, strict=True) if not any(found)]
            await self._write(blind, hashes)
        self._reporter.totals.saved_blocks += count

    async def _write(self, shares: Sequence[_Share], hashes: Sequence[bytes]) -> int:
        count = min(map(len, await self._call(DiskCall.OP_WRITE, shares, hashes)), default=0)
        self._reporter.totals.written_bytes += count * _file_bytes(shares)
        return count

    async def _call(
        self,
        op: "DiskCall.Op.ValueType",
        shares: Sequence[_Share],
        hashes: Sequence[bytes] = (),
        blocks: Sequence[int] = (),
    ) -> list[list[bool]]:
        """Returns, for each share, which of its files are good."""
        calls = (
            agent(
                DiskCall(
                    op=op,
                    keys=[digest and _digest(scope + digest) for digest in hashes],
                    offsets=[start + block * size for block in blocks],
                    block_bytes=size,
                )
            )
            for agent, scope, start, size in shares
        )
        replies, reporter = await asyncio.gather(*calls), self._reporter
        if error := next((reply.error for reply in replies if reply.error), None):
            reporter.totals.errors += 1
            reading = op in (DiskCall.OP_FIND, DiskCall.OP_READ, DiskCall.OP_TO_POOL)
            reporter.warn(f"cannot {'read' if reading else 'write'}", error)
            raise DiskError(error)
        if damaged := sum(each == Outcome.DAMAGED for reply in replies for each in reply.outcomes):
            reporter.totals.damaged += damaged
            reporter.warn("files are damaged", f"{damaged} had a wrong size or checksum")
        return [[each == Outcome.GOOD for each in reply.outcomes] for reply in replies]


def _scope(identity: Mapping[str, object], layout: KvLayout, rank: int, group: int) -> bytes:
    topology = layout.topology
    description = {
        "version": VERSION,
        "identity": identity,
        "block_tokens": layout.block_tokens,
        # Sums over ranks round differently.
        "ranks": [topology.tensor, topology.pipeline, topology.expert, topology.attention_data],
        "caches": [
            [each.spec.layer, each.spec.name, list(each.heads), each.dtype, each.offset]
            for each in layout.ranks[rank].caches
            if each.group == group
        ],
    }
    return _digest(json.dumps(description, sort_keys=True).encode())


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=KEY_BYTES, person=b"disk").digest()


def _on_all(by_share: Sequence[Sequence[bool]]) -> list[bool]:
    return list(map(all, zip(*by_share, strict=True)))


def _file_bytes(shares: Sequence[_Share]) -> int:
    return sum(HEADER_BYTES + share.block_bytes for share in shares)
