"""A disk that outlasts the workers, under the real tier, agents and file format.

It has dice of its own, so that a run without a disk is the same as if this file did not exist.
"""

import asyncio
import errno
from dataclasses import dataclass, replace
from enum import StrEnum
from random import Random

from disagg_worker.kv_disk import file_format
from disagg_worker.kv_disk.agent import Lane, LocalDiskAgent
from disagg_worker.kv_disk.folder import Outcome
from disagg_worker.kv_disk.ranks import DiskSetup
from disagg_worker.kv_disk.staging import HostStaging
from tests.simulation import pools
from tests.simulation.world import Check

DISK_SHARE = 0.25
MAX_DELAY_S = 0.25
# No request may still wait for a call that has hung this long.
PATIENCE_S = 3.0
_STALE = b"\xee"


class DiskFault(StrEnum):
    SLOW = "disk slow"
    HUNG = "disk hung"
    FULL = "disk full or read-only"
    UNREADABLE = "disk read failed"
    CORRUPT = "file's bytes changed"
    TRUNCATED = "file cut short"
    MISPLACED = "file replaced by another"
    DELETED = "file deleted"


# Reads are few, so those are struck more often.
_TOP_RATES = dict.fromkeys(DiskFault, 0.7) | {
    DiskFault.SLOW: 0.3,
    DiskFault.HUNG: 0.08,
    DiskFault.FULL: 0.2,
}


class DiskPath(StrEnum):
    RESTORED = "block restored from disk"
    FROM_ANOTHER = "file read that another process wrote"
    DAMAGE_FOUND = "damaged file found"
    TOO_SLOW = "request let go by a slow disk"
    MISSED = "block evicted before it was saved"


@dataclass(frozen=True)
class DiskScenario:
    seed: int
    rates: dict[DiskFault, float]
    # If not, each rank of each worker has a disk of its own, which its successor finds.
    is_shared: bool
    batch_bytes: int


def maybe_with_disk(scenario, random):
    """Each request then comes a second time, when its blocks may be gone from the pool."""
    own = Random(hash((*random.getstate()[1], 1)))
    if own.random() >= DISK_SHARE:
        return scenario
    faults = [fault for fault in DiskFault if own.random() < 0.25]
    rates = {fault: own.uniform(0.2, 1) * _TOP_RATES[fault] for fault in faults}
    disk = DiskScenario(own.getrandbits(32), rates, own.random() < 0.7, own.choice([1, 256, 4096]))
    gap_s = own.choice([0.05, 1.0, 3.0])
    again = [replace(r, gap_s=gap_s * own.random()) for r in scenario.requests if not r.is_poison]
    # A large host tier would leave the disk nothing to do.
    workers = tuple(
        replace(w, config=replace(w.config, host_blocks=min(3, w.config.host_blocks)))
        for w in scenario.workers
    )
    return replace(scenario, disk=disk, workers=workers, requests=(*scenario.requests, *again))


class Disks:
    def __init__(self, world, scenario):
        self.world, self.scenario = world, scenario
        self.random = Random(scenario.seed)
        self.is_healed = False
        self._files = {}

    def strikes(self, fault):
        if self.is_healed or self.random.random() >= self.scenario.rates.get(fault, 0):
            return False
        self.world.hit(fault)
        return True

    def setup_for(self, worker, model, unmade_swaps):
        if not worker.config.prefix_reuse:
            return None
        agents = []
        for rank, pool in enumerate(model.pools):
            place = None if self.scenario.is_shared else (id(worker.setup), rank)
            folder = _Folder(self, self._files.setdefault(place, {}), str(worker))
            size = max(self.scenario.batch_bytes, *model.layout.ranks[rank].block_bytes)
            inward, outward = (
                _CheckedStaging(self.world, worker, pool, size, unmade_swaps) for _ in range(2)
            )
            agents.append(LocalDiskAgent(folder, inward, outward, _Threads(self, worker)))
        identity = {"fingerprint": worker.weights}
        return DiskSetup(agents, identity, MAX_DELAY_S, 0.01, self.scenario.batch_bytes)

    def maybe_evict_all(self, workers):
        """Stands for traffic that would have pushed the cached blocks out of a pool."""
        for worker in workers:
            if worker.service.disk and worker.process.alive and self.random.random() < 0.5:
                for group in (g for manager in worker.scheduler.managers for g in manager.groups):
                    if not group.lent:
                        group.lend(group.pool.total)
                        group.take_back()
                worker.service.context.engine.readmit()

    def count_paths(self, worker):
        if tier := worker.service.disk:
            hits = self.world.hits
            hits[DiskPath.RESTORED] += tier.totals.restored_blocks
            hits[DiskPath.DAMAGE_FOUND] += tier.totals.damaged
            hits[DiskPath.TOO_SLOW] += tier.totals.timeouts
            hits[DiskPath.MISSED] += tier.saver.missed


class _Threads:
    """Does the work late, at the last instant of its call."""

    def __init__(self, disks, worker):
        self._disks, self._worker = disks, worker

    async def __call__(self, lane, work):
        disks = self._disks
        await asyncio.sleep(0.0001 * 300 ** disks.random.random())
        if lane is not Lane.COPY and disks.strikes(DiskFault.SLOW):
            await asyncio.sleep(disks.random.random())
        elif lane is not Lane.COPY and disks.strikes(DiskFault.HUNG):
            await asyncio.sleep(PATIENCE_S)
            await asyncio.sleep(0.1)  # In a process that was frozen, all timers are due at once.
            if lane is not Lane.WRITE and any(r.restoring for r in self._worker.scheduler.waiting):
                disks.world.violate(Check.BYSTANDERS_UNHARMED, "a request waits for a hung disk")
            await asyncio.sleep(disks.random.uniform(0, 10))
        return work()


class _CheckedStaging(HostStaging):
    def __init__(self, world, worker, pool, size_bytes, unmade_swaps):
        super().__init__(pool, size_bytes)
        self._world, self._worker, self._whole, self._unmade = world, worker, pool, unmade_swaps

    def copy(self, offsets, size, *, to_pool):
        worker, scheduler = self._worker, self._worker.scheduler
        blocks = [b for at in offsets for b in worker._blocks_under(self._whole[at : at + size])]
        swaps = [*self._unmade, *scheduler.swaps.unlaunched]
        super().copy(offsets, size, to_pool=to_pool)
        if not to_pool:
            # A wrong file is seldom read in so short a run, so it is caught as it is written.
            for slot, block in enumerate(blocks):
                if not pools.shared(scheduler, [block]) or pools.unmoved(swaps, [block], False):
                    self.buffer[slot * size : (slot + 1) * size] = _STALE * size
        elif any(b not in scheduler.managers[dp].groups[group].lent for dp, group, b in blocks):
            self._world.violate(Check.NO_BLOCK_LOST, f"in {worker}, a restore outlasts its blocks")
        elif complaint := pools.shared(scheduler, blocks) or pools.unmoved(swaps, blocks, True):
            self._world.violate(Check.BYSTANDERS_UNHARMED, f"in {worker}, a restore {complaint}")


class _Folder:
    """Keeps each file's writer and bytes."""

    def __init__(self, disks, files, name):
        self._disks, self._files, self._name = disks, files, name

    def find(self, key, size):
        if key not in self._files:
            return Outcome.ABSENT
        is_whole = len(self._files[key][1]) == file_format.HEADER_BYTES + size
        return Outcome.GOOD if is_whole else Outcome.DAMAGED

    touch = find

    def read(self, key, block):
        disks = self._disks
        if disks.strikes(DiskFault.UNREADABLE):
            block[:] = disks.random.randbytes(len(block))
            raise OSError(errno.EIO, "Input/output error")
        if key not in self._files or disks.strikes(DiskFault.DELETED):
            self._files.pop(key, None)
            return Outcome.ABSENT
        writer, data = self._files[key]
        data, start = self._maybe_damaged(data), file_format.HEADER_BYTES
        body = data[start:][: len(block)]
        block[: len(body)] = body
        if not file_format.is_good(key, data[:start], block[: len(body)], len(block)):
            del self._files[key]
            return Outcome.DAMAGED
        if writer != self._name:
            disks.world.hit(DiskPath.FROM_ANOTHER)
        return Outcome.GOOD

    def _maybe_damaged(self, data):
        disks, random = self._disks, self._disks.random
        if disks.strikes(DiskFault.CORRUPT):
            at = random.randrange(len(data))
            return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        if disks.strikes(DiskFault.TRUNCATED):
            return data[: random.randrange(len(data))]
        if disks.strikes(DiskFault.MISPLACED):
            return random.choice(list(self._files.values()))[1]
        return data

    def write(self, blocks):
        if self._disks.strikes(DiskFault.FULL):
            raise OSError(errno.ENOSPC, "No space left on device")
        for key, block in blocks.items():
            if block == _STALE * len(block):
                detail = f"{self._name} saves a block that was not cached when it was copied"
                self._disks.world.violate(Check.RIGHT_OR_REFUSED, detail)
            self._files[key] = self._name, file_format.header_of(key, block) + block
        return len(blocks)
