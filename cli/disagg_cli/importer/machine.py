"""What a launch script leaves to the machine: the device and the address."""

import ctypes
import logging
import socket
from collections.abc import Mapping

from disagg_api.errors import ConfigError
from disagg_worker.server.fork import VISIBLE_GPUS
from disagg_worker.utils import cuda_driver

MANY_HOSTS = (
    "this server's ranks are on several hosts, which this command cannot do. Use `disagg import`, "
    "then Kubernetes or `disagg worker --nodes N --node I --leader HOST` on each host"
)

log = logging.getLogger(__name__)


def choose_device(environment: Mapping[str, str]) -> str:
    """Picks cuda wherever there is a driver, so a missing GPU is an error, not a slow server."""
    visible = environment.get(VISIBLE_GPUS)
    if visible in ("", "-1"):
        log.warning("%s hides every GPU, so this server runs on the CPU", VISIBLE_GPUS)
        return "cpu"
    try:
        ctypes.CDLL(cuda_driver.LIBRARY)
    except OSError:
        unused = "" if visible is None else f", and {VISIBLE_GPUS} has no effect"
        log.warning("there is no NVIDIA driver, so this server runs on the CPU%s", unused)
        return "cpu"
    return "cuda"


def resolve(host: str) -> str:
    """Resolves a host, preferring IPv4 as TensorRT-LLM and vLLM do for `localhost`."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"host {host!r}: no such address. Give one such as localhost or 0.0.0.0"
        ) from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
