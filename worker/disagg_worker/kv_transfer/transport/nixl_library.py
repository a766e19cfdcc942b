"""Loads NIXL, and wraps its agents. Each link has its own, for the reasons in `ucx.py`.

A window is a link's registered bounce buffer, so NIXL never sees the KV pool. It has a few
slots, which batches take in turn.
"""

import ctypes
import importlib.machinery
import importlib.util
import mmap
import os
import struct
import uuid
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from disagg_api.errors import ConfigError
from disagg_api.open_files import raise_open_file_limit
from disagg_worker.kv_transfer.transport.interface import Buffer, DeviceBuffer, LinkError
from disagg_worker.kv_transfer.transport.tcp import BATCH_BYTES, on_host
from disagg_worker.kv_transfer.transport.ucx_library import (
    SetupThread,
    check_spare_fds,
    prepare_process,
    with_memlock_advice,
)
from disagg_worker.utils import cuda_driver, rdma

MORE_DETAIL = "NIXL_LOG_LEVEL=info and UCX_LOG_LEVEL=info tell more"
PACKAGE = "nixl_cu13"
# One batch each can be filled, read and drained at once.
WINDOW_SLOTS = 3
WINDOW_BYTES = WINDOW_SLOTS * BATCH_BYTES
# The slots that this end would use, and a `_Place`. The agent's metadata follows.
_GREETING = struct.Struct("<BQ?H")
# A dead peer must fail a read. NIXL ignores an option that it does not know.
_BACKEND_OPTIONS = {"ucx_error_handling_mode": "peer"}


class _Place(NamedTuple):
    """Where a window lies. NIXL matches a read to a registration by all three."""

    address: int
    on_gpu: bool
    gpu: int


class HostWindow:
    """An anonymous mapping, whose pages cost nothing until a batch touches them."""

    def __init__(self) -> None:
        self._bytes = memoryview(mmap.mmap(-1, WINDOW_BYTES, flags=mmap.MAP_PRIVATE))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._bytes))

    def fill(self, slot: int, batch: Sequence[Buffer]) -> None:
        offset = slot * BATCH_BYTES
        for piece in on_host(batch):
            self._bytes[offset : offset + len(piece)] = piece
            offset += len(piece)

    def drain(self, slot: int, batch: Sequence[Buffer]) -> None:
        offset = slot * BATCH_BYTES
        for piece in on_host(batch):
            piece[:] = self._bytes[offset : offset + len(piece)]
            offset += len(piece)


class DeviceWindow:
    def __init__(self) -> None:
        self.address = cuda_driver.allocate(WINDOW_BYTES)
        weakref.finalize(self, cuda_driver.free, self.address).atexit = False

    def fill(self, slot: int, batch: Sequence[Buffer]) -> None:
        cuda_driver.copy([(own, piece, size) for own, piece, size in self._places(slot, batch)])

    def drain(self, slot: int, batch: Sequence[Buffer]) -> None:
        cuda_driver.copy([(piece, own, size) for own, piece, size in self._places(slot, batch)])

    def _places(self, slot: int, batch: Sequence[Buffer]) -> Iterator[tuple[int, int, int]]:
        address = self.address + slot * BATCH_BYTES
        for piece in batch:
            assert isinstance(piece, DeviceBuffer), "a GPU's link is given only its memory"
            yield address, piece.address, len(piece)
            address += len(piece)


Window: TypeAlias = HostWindow | DeviceWindow


class Agent:
    """A NIXL agent with one window and one peer, and no listener or thread."""

    def __init__(self, api: Any, window: Window) -> None:
        self.window = window
        self._api = api
        on_gpu = isinstance(window, DeviceWindow)
        self._own = _Place(window.address, on_gpu, cuda_driver.selected_gpu() if on_gpu else 0)
        # Over shared memory the CPU does the reading, and more slots would only spill its cache.
        self.slots = WINDOW_SLOTS if on_gpu or rdma.ports() else 1
        self._reads: deque[int] = deque()
        self._peer_name = ""
        self._peer = _Place(0, False, 0)
        config = api.nixlAgentConfig()
        config.useProgThread = config.useListenThread = False
        self._native = api.nixlAgent(uuid.uuid4().hex, config)
        self._native.createBackend("UCX", _BACKEND_OPTIONS)
        region = (window.address, WINDOW_BYTES, self._own.gpu, "")
        self._native.registerMem(api.nixlRegDList(self._kind(on_gpu), [region]))

    def greeting(self) -> bytes:
        return _GREETING.pack(self.slots, *self._own) + bytes(self._native.getLocalMD())

    def meet(self, greeting: bytes) -> bool:
        """Loads the peer's metadata. Returns False if UCX cannot reach it."""
        if len(greeting) <= _GREETING.size or not greeting[0]:
            raise LinkError("the peer's greeting is malformed")
        slots, *place = _GREETING.unpack_from(greeting)
        self.slots, self._peer = min(self.slots, slots), _Place(*place)
        try:
            self._peer_name = self._native.loadRemoteMD(greeting[_GREETING.size :])
        except self._api.nixlBackendError:
            return False
        return True

    def start_read(self, slot: int, size_bytes: int) -> None:
        here, there = (
            self._api.nixlXferDList(
                self._kind(on_gpu), [(start + slot * BATCH_BYTES, size_bytes, gpu)]
            )
            for start, on_gpu, gpu in (self._own, self._peer)
        )
        read = self._native.createXferReq(self._api.NIXL_READ, here, there, self._peer_name)
        self._reads.append(read)
        self._native.postXferReq(read)

    @property
    def is_reading(self) -> bool:
        return bool(self._reads)

    def finish_read(self) -> bool:
        """Polls, and says whether the oldest read has landed, which ends it."""
        if self._native.getXferStatus(self._reads[0]) != self._api.NIXL_SUCCESS:
            return False
        self._native.releaseXferReq(self._reads.popleft())
        return True

    def poll(self) -> None:
        """Serves the peer's read. Asking for notifications is the only call that does."""
        self._native.getNotifs({})

    def destroy(self) -> None:
        """The window goes last, since a released read may land for as long as its agent lives."""
        try:
            while self._reads:
                self._native.releaseXferReq(self._reads.popleft())
        finally:
            del self._native
            del self.window

    def _kind(self, on_gpu: bool) -> Any:
        return self._api.VRAM_SEG if on_gpu else self._api.DRAM_SEG


class Nixl:
    def __init__(self, api: Any, *, cuda: bool, has_transports: bool) -> None:
        self._api = api
        # Without any, no agent can be made.
        self.has_transports = has_transports
        self.cuda = cuda
        self._new_window = DeviceWindow if cuda else HostWindow
        # NIXL's own errors have no base class.
        own = [value for name, value in vars(api).items() if name.endswith("Error")]
        self.errors: tuple[type[Exception], ...] = (RuntimeError, OSError, *own)
        self._thread = SetupThread("nixl-setup", cuda=cuda)
        self.setups = self._thread.setups

    async def new_agent(self) -> Agent:
        return await self._thread.build(self.build_agent)

    def build_agent(self) -> Agent:
        check_spare_fds()
        return Agent(self._api, self._new_window())

    def destroy_later(self, agent: Agent) -> None:
        self._thread.destroy_later(agent.destroy)


def load_nixl(host: str, *, cuda: bool = False) -> Nixl:
    """Blocks for a moment. `host` is an IP address of this machine."""
    if cuda:
        cuda_driver.enter_context()
    # NIXL's own way to pass settings to UCX cannot carry a list.
    for name, value in prepare_process("nixl", host).items():
        os.environ[f"UCX_{name}"] = value
    transports = os.environ["UCX_TLS"] = without_tcp(os.environ["UCX_TLS"])
    # It logs an error whenever a peer closes early. Failures reach us as exceptions.
    os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")
    raise_open_file_limit()
    try:
        nixl = Nixl(_import_bindings(), cuda=cuda, has_transports=transports not in ("", "self"))
    except ImportError as error:
        raise ConfigError(
            f"engine.transport: nixl needs NIXL, which cannot be imported ({error}); "
            "run `pip install '.[nixl]'`, or set engine.transport to ucx"
        ) from None
    try:
        if nixl.has_transports:
            nixl.build_agent().destroy()
    except nixl.errors as error:
        failure = (
            f"engine.transport: NIXL cannot start on {'GPU' if cuda else 'host'} memory ({error}; "
            f"{MORE_DETAIL}); check the UCX_* environment variables, or set engine.transport to tcp"
        )
        raise ConfigError(with_memlock_advice(failure)) from None
    return nixl


def without_tcp(transports: str) -> str:
    """Removes TCP from a UCX_TLS value, for the reason in `nixl.py`."""
    names = [name for name in transports.removeprefix("^").split(",") if name not in ("tcp", "")]
    if transports.startswith("^"):
        return "^" + ",".join([*names, "tcp"])
    return "^tcp" if "all" in names else ",".join(names)


def _import_bindings() -> Any:
    """Imports NIXL's bindings alone, since its package imports torch and reconfigures logging."""
    package = importlib.util.find_spec(PACKAGE)
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec(f"{PACKAGE}._bindings", folders or [])
    if spec is None or spec.loader is None:
        raise ImportError(f"{PACKAGE} is not installed")
    bindings = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bindings)
    return bindings
