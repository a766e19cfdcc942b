"""The transport interface: a private, ordered link that can be aborted safely."""

import ipaddress
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias


@dataclass(frozen=True, slots=True)
class DeviceBuffer:
    """Bytes on a GPU, sliced like a memoryview. No kernel is using them while a link has them."""

    address: int
    nbytes: int
    # Keeps the memory allocated for as long as any slice of it is held.
    owner: object

    def __len__(self) -> int:
        return self.nbytes

    def __getitem__(self, part: slice) -> "DeviceBuffer":
        kept = range(self.nbytes)[part]
        return DeviceBuffer(self.address + kept.start, len(kept), self.owner)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}


Buffer: TypeAlias = memoryview | DeviceBuffer


class LinkError(Exception):
    """A link has failed permanently, and must be closed."""


class UnsafeBuffersError(Exception):
    """A closed link may still touch its buffers, so the process must exit."""


class Link(Protocol):
    """A one-way message channel, from the worker that made the handshake to the one that connected.

    Each `send` is met by one `receive` with the same sizes in the same order, and may wait for it.
    One call runs at a time. After a failed or cancelled call, the link may still read or write that
    call's buffers until `close` returns. All transports but `tcp` take a DeviceBuffer.
    """

    async def send(self, messages: Sequence[Buffer]) -> None:
        """Returns once the buffers may change. That says nothing of their arrival."""

    async def receive(self, messages: Sequence[Buffer]) -> None:
        """Returns once every buffer is filled."""

    async def close(self) -> None:
        """Once this returns, no buffer is touched again. It never waits for the peer, raises
        only UnsafeBuffersError, and may be called twice."""


class Handshake(Protocol):
    @property
    def text(self) -> bytes:
        """The address and one-use secret, which the peer gets over the authenticated stream."""

    async def accepted(self) -> Link:
        """Waits, with no deadline of its own, for the peer to connect."""

    async def withdraw(self) -> None:
        """Frees whatever `accepted` has not returned. Every handshake is withdrawn in the end."""


@dataclass
class Setups:
    """Counts of link set-ups and teardowns, from which the watchdog detects a hung library."""

    begun: int = 0
    ended: int = 0
    # Only a restart helps. From then on no work counts as ended, which is a stall.
    broken: bool = False

    @property
    def under_way(self) -> bool:
        return self.begun > self.ended


class Routes:
    """What has carried KV, such as `rc_mlx5/mlx5_0:1`, leaving out a pod's trial with itself."""

    def __init__(self, host: str) -> None:
        self.names: set[str] = set()
        # On loopback, other workers have the same address.
        self._own = None if ipaddress.ip_address(host).is_loopback else host

    def add(self, peer: str, names: Iterable[str]) -> None:
        if peer != self._own:
            self.names.update(names)


class Transport(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def setups(self) -> Setups: ...

    @property
    def routes(self) -> Routes: ...

    def new_handshake(self) -> Handshake: ...

    async def connect(self, handshake: bytes) -> Link:
        """Raises LinkError. It has no deadline of its own; cancelling it leaks nothing."""

    async def close(self) -> None: ...
