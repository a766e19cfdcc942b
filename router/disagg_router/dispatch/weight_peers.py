"""Tells each starting worker which commit to load, and which ready workers have its files."""

import zlib
from collections.abc import Sequence

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.worker import State, Worker

MAX_PEERS = 8


def advise_starting(workers: Sequence[Worker], commit: str) -> None:
    """With no commit, as when only prefill workers are ready, any downloaded model will do."""
    holders = [
        worker.endpoint.address
        for worker in workers
        if worker.state is State.READY
        and (theirs := worker.info.source.commit)
        and commit in ("", theirs)
    ]
    for worker in workers:
        if worker.state is State.STARTING:
            # Each gets another stretch of the list, so that a large scale-up spreads over all.
            first = zlib.crc32(worker.endpoint.address.encode())
            chosen = [holders[(first + n) % len(holders)] for n in range(len(holders[:MAX_PEERS]))]
            worker.outbox.set_fields(commit=commit, weight_peers=pb.WeightPeers(addresses=chosen))
