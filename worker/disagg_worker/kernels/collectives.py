"""What a rank's forward pass needs of the other ranks. Models call these through `Kernels.call`."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Collectives(Protocol):
    """Tensors are contiguous [row, feature] activations, and may have no rows."""

    def sum(self, x: "Tensor", out: "Tensor") -> None:
        """Over the ranks of this stage. On the CPU they are added in the order of the ranks, so a
        row's bits do not depend on the batch."""

    def join(self, x: "Tensor", out: "Tensor") -> None:
        """The columns of this stage's ranks side by side, cut off at the width of `out`."""

    def send(self, x: "Tensor", stage: int) -> None:
        """To the rank with this one's place in that stage."""

    def receive(self, out: "Tensor", stage: int) -> None: ...
