"""Loads UCXX, with the settings that the link's guarantees rest on. A user's UCX_* values win.

The UCX inside NIXL gets the same settings.
"""

import asyncio
import ipaddress
import logging
import os
import re
import resource
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import psutil

from disagg_api.errors import ConfigError
from disagg_api.open_files import raise_open_file_limit
from disagg_worker.kv_transfer.transport.interface import LinkError, Setups
from disagg_worker.kv_transfer.transport.ucx_requests import MAX_MESSAGES_IN_FLIGHT, Calls
from disagg_worker.kv_transfer.transport.ucx_routes import RouteLog
from disagg_worker.utils import cuda_driver, rdma

T = TypeVar("T")
MORE_DETAIL = "UCX_LOG_LEVEL=info tells more"
# A UCX worker that runs out of fds half-way can leave UCX unable ever to make another.
_SPARE_FDS = 64
_USE_TCP = "set engine.transport to tcp"
_BROKEN = "UCX once ran out of open files, and can make no more links; raise the limit (ulimit -n)"
# UCX reads some of these as it is loaded, so they go through the environment.
_DEFAULTS = {
    # Without these two, an endpoint that survives its peer gives up shared memory and CMA.
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_CMA_MEMORY_INVALIDATE": "y",
    # A sender that writes into the peer's memory could thaw and hit blocks long since reused.
    # UCX_RNDV_SCHEME=get_zcopy would not do: over TCP it turns rendezvous off altogether.
    "UCX_PROTOS": "^rndv/put/*",
    "UCX_TCP_PUT_ENABLE": "n",
    # So the receiver must pull, which by default cuda_ipc allows only on a GPU with NVLink.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # Eager messages pile up in copies, and closing cannot abort one that has half arrived.
    "UCX_RNDV_THRESH": "0",
    # An unreachable peer must not block the event loop.
    "UCX_TCP_CONN_NB": "y",
    # Each link has a UCX worker of its own, and the default pools take 5 MB for each.
    "UCX_MM_FIFO_SIZE": str(MAX_MESSAGES_IN_FLIGHT),
    "UCX_MM_RX_BUFS_GROW": str(MAX_MESSAGES_IN_FLIGHT + 8),
    "UCX_MM_HUGETLB_MODE": "n",
    # Without GPUDirect, a GPU's bytes pass through fragments: by default 128 for each link.
    "UCX_RNDV_FRAG_ALLOC_COUNT": "host:8,cuda:2",
    # The cache learns what is GPU memory from hooks, which can miss torch's allocations.
    "UCX_MEMTYPE_CACHE": "n",
    # UCX would take over SIGHUP.
    "UCX_DEBUG_SIGNO": "0",
    # Both print an error on stdout whenever a peer closes early. Failures reach us as statuses.
    "UCX_LOG_LEVEL": "fatal",
    "UCXX_LOG_LEVEL": "fatal",
}

log = logging.getLogger(__name__)


class SetupThread:
    """Creates and destroys links' UCX workers or NIXL agents off the event loop, which they would
    block for milliseconds each, and counts that work so that the watchdog can see it hang."""

    def __init__(self, name: str, *, cuda: bool) -> None:
        self.setups = Setups()
        self._executor = ThreadPoolExecutor(
            1, name, initializer=cuda_driver.enter_context if cuda else None
        )

    async def build(self, job: Callable[[], T]) -> T:
        # As a future's result, what no one waits for any more would be destroyed on the loop.
        made: list[T] = []
        making = self._executor.submit(self._counted, lambda: made.append(job()))
        try:
            await asyncio.wrap_future(making)
        except asyncio.CancelledError:
            self.destroy_later(made.clear)
            raise
        return made.pop()

    def destroy_later(self, job: Callable[[], None]) -> None:
        self._executor.submit(self._counted, job)

    def _counted(self, job: Callable[[], None]) -> None:
        self.setups.begun += 1
        try:
            job()
        finally:
            if not self.setups.broken:
                self.setups.ended += 1


_transports_loaded: set[str] = set()


class Ucx:
    """UCXX's synchronous layer. Its asyncio one shares a worker, and listens on every address."""

    def __init__(self, api: Any, array: Any, settings: dict[str, str], *, cuda: bool) -> None:
        self.api = api
        self.calls = Calls(array)
        self.routes = RouteLog()
        self._settings = settings
        self._thread = SetupThread("ucx-setup", cuda=cuda)
        self.setups = self._thread.setups

    def new_context(self) -> Any:
        return self.api.UCXContext(self._settings, (self.api.Feature.TAG, self.api.Feature.WAKEUP))

    async def new_worker(self) -> Any:
        return await self._thread.build(self._build_worker)

    def destroy_later(self, last_references: list[Any]) -> None:
        self._thread.destroy_later(last_references.clear)

    def _build_worker(self) -> Any:
        check_spare_fds()
        if self.setups.broken:
            raise LinkError(_BROKEN)
        try:
            worker = self.api.UCXWorker(self.new_context())
            worker.init_blocking_progress_mode()
        except self.api.UCXAlreadyExistsError as error:
            # A listener that has no fd for a connection closes, and leaves its handler behind.
            # A worker that gets the same fd then fails or spins.
            self.setups.broken = True
            log.error("%s. UCX said: %s", _BROKEN, error)
            raise LinkError(_BROKEN) from None
        return worker


def load_ucx(host: str, *, cuda: bool = False) -> Ucx:
    """Blocks for about half a second. `host` is an IP address of this machine."""
    if cuda:
        cuda_driver.enter_context()
    settings = prepare_process("ucx", host)
    try:
        from ucxx._lib import arr, libucxx

        ucx = Ucx(libucxx, arr.Array, settings, cuda=cuda)
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise ConfigError(
            f"engine.transport: ucx needs UCXX, which cannot be imported ({error}); "
            f"install ucxx-cu13, or {_USE_TCP}"
        ) from None
    try:
        context = ucx.new_context()
        description = context.info
        if rdma.memlock_limit_bytes() is not None:
            libucxx.UCXWorker(context)  # It pins each device's queues, so try it before loading.
    except libucxx.UCXError as error:
        raise ConfigError(
            with_memlock_advice(
                f"engine.transport: UCX cannot start ({error}; {MORE_DETAIL}); "
                f"check the UCX_* environment variables, or {_USE_TCP}"
            )
        ) from None
    if cuda and "cuda_copy" not in description:
        raise ConfigError(
            "engine.transport: UCX cannot reach the GPU's memory, as it has no cuda_copy; "
            f"allow that in UCX_TLS and use a UCX built with CUDA, or {_USE_TCP}"
        )
    _log_resources(description, settings)
    raise_open_file_limit()  # A link takes six fds or more.
    return ucx


def prepare_process(transport: str, host: str) -> dict[str, str]:
    """Sets the UCX_* defaults, which must precede loading UCX, and returns `device_settings`."""
    if others := _transports_loaded - {transport}:
        raise ConfigError(
            f"engine.transport: {transport} cannot share a process with {others.pop()}, "
            "as each brings its own UCX"
        )
    _transports_loaded.add(transport)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    return device_settings(host, rdma.ports(), os.environ)


def check_spare_fds() -> None:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if psutil.Process().num_fds() > limit - _SPARE_FDS:
        raise LinkError(f"too near the limit of {limit} open files; raise it (ulimit -n)")


def device_settings(
    host: str, ports: Sequence[str], environment: Mapping[str, str]
) -> dict[str, str]:
    """Restricts UCX to `host`'s interface, since its TCP transport listens on every device."""
    # System V memory does all that POSIX memory does, with fewer fds and no room in /dev/shm.
    loopback = ipaddress.ip_address(host).is_loopback
    if loopback and not {"UCX_TLS", "UCX_NET_DEVICES"} & environment.keys():
        return {"TLS": "^posix,tcp"}
    interface = "lo" if loopback else _interface_with(host)
    settings = {"TLS": "^posix", "NET_DEVICES": ",".join([interface, *ports])}
    return {name: value for name, value in settings.items() if f"UCX_{name}" not in environment}


def _log_resources(description: str, settings: Mapping[str, str]) -> None:
    resources = re.findall(r"resource \d+ .* (\S+/\S+)$", description, re.MULTILINE)
    log.info("UCX chooses among %s", ", ".join(resources))
    # Shared memory would hide a missing device until the first peer on another machine.
    if "TLS" in settings and "NET_DEVICES" in settings:
        usable = {name.partition("/")[2] for name in resources}
        if missing := sorted(set(settings["NET_DEVICES"].split(",")) - usable):
            log.warning("UCX cannot use network devices %s (%s)", ", ".join(missing), MORE_DETAIL)


def _interface_with(host: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return name
    raise ConfigError(
        f"--host: no network interface has the address {host}; give the address of one"
    )


def with_memlock_advice(failure: str) -> str:
    """UCX names that limit only in its log, which is off, and then fails with an I/O error."""
    return ". ".join(filter(None, (failure, rdma.memlock_advice())))
