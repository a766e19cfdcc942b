"""Starts a pod's ranks: the worker's leader, its followers, or both."""

import logging
import sys
from functools import partial
from typing import NoReturn

import uvloop

from disagg_api.tracing import tracing
from disagg_worker.server.early_probes import early_probes
from disagg_worker.server.follower import FollowerProcess
from disagg_worker.server.fork import fork_ranks
from disagg_worker.server.leader import LeaderProcess
from disagg_worker.server.node_checks import check_node
from disagg_worker.server.pod import Pod
from disagg_worker.server.probes import probe_listener
from disagg_worker.server.process import exit_now
from disagg_worker.server.telemetry import traced
from disagg_worker.utils.process_setup import import_torch, raise_gc_threshold


def run(pod: Pod) -> NoReturn:
    raise_gc_threshold(pod.engine.max_batch_size)
    check_node(pod)
    listener = probe_listener(pod.host, pod.http_port)
    if len(pod.ranks) > 1 and sys.platform == "linux":
        # Before the fork, so that the ranks share the import's time and memory.
        with early_probes(listener, "importing torch", pod.engine.load_timeout_s):
            import_torch()
    rank, children = fork_ranks(pod.ranks, pod.device)
    if rank != pod.ranks[0]:
        listener.close()

    async def serve() -> NoReturn:
        if rank:
            _name_in_log(rank)
            exit_now(await FollowerProcess(pod, rank, listener).run(children))
        with tracing(pod.spec.tracing, f"disagg-{pod.role}") as tracer:
            code = await LeaderProcess(pod, listener, partial(traced, tracer)).run(children)
        exit_now(code)

    uvloop.run(serve())


def _name_in_log(rank: int) -> None:
    """Prefixes log lines with the rank, since a pod's ranks share its log."""

    def prefix(record: logging.LogRecord) -> bool:
        record.msg = f"rank {rank}: {record.msg}"
        return True

    for handler in logging.root.handlers:
        handler.addFilter(prefix)
