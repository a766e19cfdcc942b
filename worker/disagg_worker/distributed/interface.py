"""What a rank's forward pass needs of the other ranks. Models call these through `Ops.call`."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from torch import Tensor


class Collectives(Protocol):
    """Tensors are contiguous [row, feature] activations, and may have no rows."""

    def all_reduce(self, x: "Tensor", out: "Tensor") -> None:
        """Over the ranks of this stage. On the CPU they are added in the order of the ranks, so a
        row's bits do not depend on the batch."""

    def all_gather(self, x: "Tensor", out: "Tensor") -> None:
        """The columns of this stage's ranks side by side, cut off at the width of `out`."""

    def broadcast(self, x: "Tensor") -> None:
        """From this stage's first rank to its others, in place."""

    def send(self, x: "Tensor", stage: int) -> None:
        """To the rank with this one's place in that stage."""

    def receive(self, out: "Tensor", stage: int) -> None: ...


class Peers(Protocol):
    @property
    def collectives(self) -> Collectives: ...

    def gather(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's values, of any size, in the order of the ranks. It is for start-up, and
        waits until every rank has made the same call."""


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
