"""What a rank's forward pass needs of the other ranks. Models call these through `Ops.call`."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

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


class Alone:
    """The peers of a worker's only rank."""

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
