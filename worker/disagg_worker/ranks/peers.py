"""The other ranks of a worker, as the loading of one rank sees them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn, Protocol

from disagg_worker.kernels.collectives import Collectives

if TYPE_CHECKING:
    from torch import Tensor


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

    def sum(self, x: "Tensor", out: "Tensor") -> None:
        out.copy_(x)

    def join(self, x: "Tensor", out: "Tensor") -> None:
        out.copy_(x[:, : out.shape[1]])

    def send(self, x: "Tensor", stage: int) -> NoReturn:
        raise AssertionError("one rank has no other stage")

    def receive(self, out: "Tensor", stage: int) -> NoReturn:
        raise AssertionError("one rank has no other stage")
