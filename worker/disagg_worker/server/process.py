"""The base of the leader's and followers' processes: signals, fatal errors and exit codes.

SIGTERM drains and exits 0. A spec that cannot work exits 2, and a crash or a stall exits 1; their
reason goes to the log, to the routers and to the termination log.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NoReturn

from disagg_api import termination_log
from disagg_api.errors import ConfigError, RequestError
from disagg_worker.distributed.interface import PeerLostError, RankError
from disagg_worker.server.fork import watch_children
from disagg_worker.server.pod import Pod
from disagg_worker.utils.device_failures import DeviceError

log = logging.getLogger(__name__)

# How long a PeerLostError is held back, so that the rank at fault can report the root cause.
CAUSE_LIMIT_S = 2.0
# These explain themselves, and a traceback would add nothing.
_FORESEEN = (ConfigError, RequestError, DeviceError, RankError)


class RankProcess(ABC):
    def __init__(self, pod: Pod, rank: int, probe_listener: socket.socket) -> None:
        self.pod = pod
        self.rank = rank
        # Open only in the pod's first rank.
        self.probe_listener = probe_listener
        self.loop = asyncio.get_running_loop()
        self.crash: BaseException | None = None

    @property
    def is_first_in_pod(self) -> bool:
        return self.rank == self.pod.ranks[0]

    async def run(self, children: Mapping[int, int]) -> int:
        """Returns the exit code."""
        for signum in (signal.SIGTERM, signal.SIGINT):
            self.loop.add_signal_handler(signum, self.begin_shutdown)
        watch_children(children, self.crashed_threadsafe)
        try:
            return await self.serve()
        except ConfigError as error:
            self.log_exit_reason(str(error))
            return 2

    @abstractmethod
    async def serve(self) -> int:
        """Runs until shutdown, and returns the exit code."""

    @abstractmethod
    def begin_shutdown(self) -> None: ...

    @abstractmethod
    def fail(self, error: BaseException) -> None:
        """Handles the first fatal error. Later ones are dropped."""

    def crashed(self, error: BaseException) -> None:
        if isinstance(error, PeerLostError):
            self.loop.call_later(CAUSE_LIMIT_S, self._fail_once, error)
        else:
            self._fail_once(error)

    def crashed_threadsafe(self, error: BaseException) -> None:
        self.loop.call_soon_threadsafe(self.crashed, error)

    def _fail_once(self, error: BaseException) -> None:
        if self.crash is None:
            self.crash = error
            self.fail(error)

    def log_exit_reason(self, *parts: str) -> None:
        text = "\n".join(parts).rstrip()
        log.error("%s", text)
        if self.is_first_in_pod:
            termination_log.write(self.pod.termination_log, text)


def reason_of(error: BaseException) -> str:
    if isinstance(error, _FORESEEN):
        return str(error)
    return f"the worker crashed: {type(error).__name__}: {error}"


def report_of(error: BaseException) -> str:
    if isinstance(error, RankError):
        return error.report
    return "" if isinstance(error, _FORESEEN) else "".join(traceback.format_exception(error))


def exit_code_of(error: BaseException) -> int:
    return 2 if isinstance(error, ConfigError) else 1


def exit_now(code: int) -> NoReturn:
    """Exits without joining the model's thread, which may be loading or hung."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(code)
