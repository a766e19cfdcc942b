"""Moves KV bytes between the pools of two workers. `interface.py` is the contract."""

import importlib.util
import logging
from functools import partial

from disagg_api.errors import ConfigError
from disagg_worker.kv_transfer.transport.interface import Routes, Transport
from disagg_worker.utils import cuda_driver

log = logging.getLogger(__name__)


async def open_transport(name: str, host: str, device: str = "cpu") -> Transport:
    """Listens on `host` and nowhere else. Raises ConfigError."""
    if name == "auto":
        name = _best_installed()
    if name not in ("ucx", "nixl", "tcp"):
        raise ConfigError(f"engine.transport: {name!r} is unknown; use ucx, nixl or tcp")
    # Imported here, so that the interface alone brings in no sockets and no UCX.
    import asyncio

    from disagg_worker.kv_transfer.transport import nixl, nixl_library, tcp, ucx, ucx_library
    from disagg_worker.kv_transfer.transport.rendezvous import RendezvousTransport, listen

    listener, cuda = await listen(host), device == "cuda"
    try:
        if cuda:
            await asyncio.to_thread(cuda_driver.enter_context)  # The first call takes a while.
            cuda_driver.enter_context()  # This thread posts transfers, and frees their buffers.
        address = listener.getsockname()[0]
        routes = Routes(address)
        if name == "tcp":
            return RendezvousTransport(name, listener, tcp.make_link, routes)
        if name == "ucx":
            ucxx = await asyncio.to_thread(ucx_library.load_ucx, address, cuda=cuda)
            make_link, setups = partial(ucx.make_link, ucxx, routes), ucxx.setups
        else:
            library = await asyncio.to_thread(nixl_library.load_nixl, address, cuda=cuda)
            make_link, setups = partial(nixl.make_link, library, routes, set()), library.setups
    except BaseException:
        listener.close()
        raise
    return RendezvousTransport(name, listener, make_link, routes, setups)


def _best_installed() -> str:
    """A UCX that is installed and broken is still chosen, so that its error is seen."""
    if importlib.util.find_spec("ucxx"):
        return "ucx"
    log.warning("Using the tcp transport: UCX is not installed; on Linux, install ucxx-cu13")
    return "tcp"
