"""What a rank needs of the others, without torch: collectives, a rendezvous store, and errors."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Collectives(Protocol):
    """Collectives on contiguous [token, hidden] activations, which may have no tokens."""

    def all_reduce(self, x: "Tensor", out: "Tensor") -> None:
        """Sums over the TP group. The CPU adds in rank order, so that it is batch-invariant."""

    def all_gather(self, x: "Tensor", out: "Tensor") -> None:
        """Concatenates the TP group's columns, truncated to the width of `out`."""

    def broadcast(self, x: "Tensor") -> None:
        """Copies the TP group's first rank's `x` to the others, in place."""

    def send(self, x: "Tensor", stage: int) -> None:
        """Sends to the same TP rank in that pipeline stage."""

    def receive(self, out: "Tensor", stage: int) -> None: ...


class Peers(Protocol):
    @property
    def collectives(self) -> Collectives: ...

    def gather(self, values: Sequence[int]) -> list[list[int]]:
        """All-gathers integers of any size, in rank order. A barrier, for start-up only."""


class SingleRank:
    """No-op collectives and peers, for a worker with one rank."""

    @property
    def collectives(self) -> Collectives:
        return self

    def gather(self, values: Sequence[int]) -> list[list[int]]:
        return [list(values)]

    def all_reduce(self, x: "Tensor", out: "Tensor") -> None:
        out.copy_(x)

    def all_gather(self, x: "Tensor", out: "Tensor") -> None:
        out.copy_(x[:, : out.shape[1]])

    def broadcast(self, x: "Tensor") -> None:
        pass

    def send(self, x: "Tensor", stage: int) -> NoReturn:
        raise AssertionError("one rank has no other stage")

    def receive(self, out: "Tensor", stage: int) -> NoReturn:
        raise AssertionError("one rank has no other stage")


class RankError(Exception):
    """One rank failed, which fails the worker, since its collectives are then out of step."""

    def __init__(self, message: str, report: str = "", *, stalled: bool = False) -> None:
        super().__init__(message)
        self.report = report
        self.stalled = stalled


class PeerLostError(RankError):
    """A broken connection to another rank, which has the root cause."""


class Store:
    """The rendezvous store, replicated over the authenticated control streams. Torch's TCPStore
    would open a port that accepts writes from anyone."""

    def __init__(self, publish: Callable[[str, bytes], None]) -> None:
        """`publish` may be called on any thread, and must call `receive` on every rank."""
        self.publish = publish
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def receive(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def read(self, key: str) -> bytes:
        """Blocks until the key is set. The leader's watchdog bounds it, once all have joined."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._values)
            return self._values[key]
