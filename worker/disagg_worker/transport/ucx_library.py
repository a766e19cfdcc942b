"""Loads UCXX, with the settings that the link's guarantees rest on. A user's UCX_* values win."""

import ctypes
import ipaddress
import logging
import os
import re
import resource
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from disagg_api.errors import ConfigError
from disagg_worker.transport.messages import BATCH_PIECES

log = logging.getLogger(__name__)

_RDMA_DEVICES = Path("/sys/class/infiniband")
_USE_TCP = "set engine.transport to tcp"
# ucxx::Endpoint::getCancelingSize() const
_GET_CANCELING_SIZE = "_ZNK4ucxx8Endpoint16getCancelingSizeEv"

# UCX reads some of these as it is loaded, so they go through the environment.
_DEFAULTS = {
    # Without these two, an endpoint that survives its peer gives up shared memory and CMA.
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_CMA_MEMORY_INVALIDATE": "y",
    # The receiver pulls. A sender that pushed could thaw and write into blocks long since reused.
    "UCX_RNDV_SCHEME": "get_zcopy",
    "UCX_TCP_PUT_ENABLE": "n",
    # Small messages too: sent eagerly, they would pile up in copies until the receiver is ready.
    "UCX_RNDV_THRESH": "0",
    # An unreachable peer must not block the event loop.
    "UCX_TCP_CONN_NB": "y",
    # Each link has a UCX worker of its own, and the default pools take 5 MB for each.
    "UCX_MM_FIFO_SIZE": str(2 * BATCH_PIECES),
    "UCX_MM_RX_BUFS_GROW": str(2 * BATCH_PIECES + 8),
    "UCX_MM_HUGETLB_MODE": "n",
    # UCX would take over SIGHUP.
    "UCX_DEBUG_SIGNO": "0",
    # It warns of a variable that UCXX itself sets.
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}


class Ucx(NamedTuple):
    # UCXX's synchronous layer. Its asyncio layer shares one worker, and listens on every address.
    api: Any
    array: Any
    new_context: Callable[[], Any]
    get_canceling_size: Callable[[int], int]

    def forget_aborted_requests(self, worker: Any, endpoint: Any) -> None:
        """UCXX keeps them in lists that form a reference cycle with the worker and all its fds.

        These two calls prune the lists as a side effect. The second has no Python binding.
        """
        worker.cancel_inflight_requests()
        self.get_canceling_size(endpoint.ucxx_ptr)


def load_ucx(host: str) -> Ucx:
    """Blocks for about half a second. `host` is an IP address of this machine."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        from ucxx._lib import arr, libucxx

        signature = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)
        get_canceling_size = signature((_GET_CANCELING_SIZE, ctypes.CDLL(libucxx.__file__)))
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise ConfigError(
            f"engine.transport: ucx needs UCXX, which cannot be imported ({error}); "
            f"install ucxx-cu12, or {_USE_TCP}"
        ) from None
    features = (libucxx.Feature.TAG, libucxx.Feature.WAKEUP)
    new_context = partial(libucxx.UCXContext, device_settings(host, os.environ), features)
    try:
        context = new_context()
    except libucxx.UCXError as error:
        raise ConfigError(
            f"engine.transport: UCX cannot start ({error}); "
            f"check the UCX_* environment variables, or {_USE_TCP}"
        ) from None
    _raise_open_file_limit()
    resources = re.findall(r"resource \d+ .* (\S+/\S+)$", context.info, re.MULTILINE)
    log.info("UCX chooses among: %s", ", ".join(resources))
    return Ucx(libucxx, arr.Array, new_context, get_canceling_size)


def device_settings(host: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Keeps UCX, whose TCP transport opens a port on each device that it may use, to `host`."""
    # System V memory does all that POSIX memory does, with fewer fds and no room in /dev/shm.
    if not ipaddress.ip_address(host).is_loopback:
        devices = [_interface_with(host), *_rdma_ports()]
        settings = {"TLS": "^posix", "NET_DEVICES": ",".join(devices)}
    elif "UCX_TLS" in environment:
        settings = {"NET_DEVICES": "lo"}
    else:
        settings = {"TLS": "^posix,tcp"}
    return {name: value for name, value in settings.items() if f"UCX_{name}" not in environment}


def _interface_with(host: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return name
    raise ConfigError(f"--host: no network interface has the address {host}; give one's own")


def _rdma_ports() -> list[str]:
    return [f"{port.parts[-3]}:{port.name}" for port in sorted(_RDMA_DEVICES.glob("*/ports/*"))]


def _raise_open_file_limit() -> None:
    """A link takes six fds or more, and the usual soft limit is only 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
