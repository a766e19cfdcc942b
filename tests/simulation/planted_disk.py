"""Bugs planted in the disk tier. Importing this adds them to `planted.BUGS`."""

import contextlib

from disagg_worker.kv_cache.unsaved import UnsavedBlocks
from disagg_worker.kv_disk import file_format, ranks
from disagg_worker.kv_disk.restorer import Restorer
from disagg_worker.kv_disk.tier import DiskTier
from tests.simulation.disk import DiskFault
from tests.simulation.events import Fault
from tests.simulation.planted import host_tier, plant
from tests.simulation.world import Check


def disk(*faults):
    return lambda scenario: scenario.disk and set(faults) <= scenario.disk.rates.keys()


@plant(file_format, "is_good", Check.RIGHT_OR_REFUSED, disk(DiskFault.CORRUPT), seed=826)
def file_s_checksum_is_not_checked(is_good, key, header, block, size):
    return len(block) == size


@plant(UnsavedBlocks, "is_intact", Check.RIGHT_OR_REFUSED, disk(DiskFault.SLOW), seed=5)
def block_is_saved_after_its_eviction(is_intact, self, block):
    return True


@plant(ranks, "_scope", Check.RIGHT_OR_REFUSED, disk(), Fault.NEW_MODEL, seed=147)
def files_are_shared_across_fingerprints(scope, identity, *rest):
    return scope({}, *rest)


@plant(DiskTier, "_swapped", Check.BYSTANDERS_UNHARMED, disk(), host_tier, seed=632)
async def restore_does_not_wait_for_the_host_tier(swapped, self, last):
    self._engine.readmit()


@plant(Restorer, "_timed", Check.BYSTANDERS_UNHARMED, disk(DiskFault.HUNG), seed=59)
def read_has_no_deadline(timed, self, job, blocks):
    return contextlib.nullcontext()
