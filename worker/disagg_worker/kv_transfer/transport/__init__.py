"""Moves KV bytes between the pools of two workers. `interface.py` is the contract."""

import importlib.util
import logging

from disagg_api.errors import ConfigError
from disagg_worker.kv_transfer.transport.interface import Transport

log = logging.getLogger(__name__)


async def open_transport(name: str, host: str, device: str = "cpu") -> Transport:
    """Listens on `host` and nowhere else. Raises ConfigError."""
    if name == "auto":
        name = _best_installed()
    # Imported here, so that the interface alone brings in no sockets and no UCX.
    if name == "ucx":
        from disagg_worker.kv_transfer.transport.ucx import open_ucx

        return await open_ucx(host, cuda=device == "cuda")
    if name == "nixl":
        from disagg_worker.kv_transfer.transport.nixl import open_nixl

        return await open_nixl(host, cuda=device == "cuda")
    if name == "tcp":
        from disagg_worker.kv_transfer.transport.tcp import open_tcp

        return await open_tcp(host)
    raise ConfigError(f"engine.transport: {name!r} is unknown; use ucx, nixl or tcp")


def _best_installed() -> str:
    """A UCX that is installed and broken is still chosen, so that its error is seen."""
    if importlib.util.find_spec("ucxx"):
        return "ucx"
    log.warning("Using the tcp transport: UCX is not installed; on Linux, install ucxx-cu13")
    return "tcp"
