"""Starts a pod's ranks: the worker's leader, its followers, or both."""

import logging
from typing import NoReturn

import uvloop

from disagg_worker.ranks.pod import Pod
from disagg_worker.ranks.processes import fork_ranks
from disagg_worker.service.follower import FollowerProcess
from disagg_worker.service.leader import LeaderProcess


def run(pod: Pod) -> NoReturn:
    rank, children = fork_ranks(pod.ranks, pod.device)
    if rank:
        _name_in_log(rank)

    async def live() -> NoReturn:
        await (FollowerProcess if rank else LeaderProcess)(pod, rank).run(children)

    uvloop.run(live())


def _name_in_log(rank: int) -> None:
    """A pod's ranks share its log."""

    def prefix(record: logging.LogRecord) -> bool:
        record.msg = f"rank {rank}: {record.msg}"
        return True

    for handler in logging.root.handlers:
        handler.addFilter(prefix)
