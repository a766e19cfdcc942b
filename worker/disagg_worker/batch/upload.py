"""Gathers a step's writes to device tensors into one host-to-device copy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

_ALIGNMENT_BYTES = 16
_DTYPES = {
    torch.bool: np.bool_,
    torch.uint8: np.uint8,
    torch.int32: np.int32,
    torch.int64: np.int64,
    torch.float32: np.float32,
    torch.float64: np.float64,
}


class Upload:
    def __init__(self) -> None:
        self._whole: list[tuple[Tensor, NDArray[Any]]] = []
        self._indexed: dict[Tensor, list[tuple[ArrayLike, ArrayLike]]] = {}

    def put(self, target: Tensor, values: NDArray[Any]) -> None:
        """Writes `target[: len(values)]`."""
        self._whole.append((target, values))

    def put_at(self, target: Tensor, indices: ArrayLike, values: ArrayLike) -> None:
        """Writes `target[indices]`. No index may come twice in an upload."""
        self._indexed.setdefault(target, []).append((indices, values))

    def stage(self, pinned: Callable[[int], Tensor], device: torch.device) -> Callable[[], None]:
        """Fills pinned memory, and returns a function that launches the copy and the writes.

        Torch's caching allocator keeps that memory from reuse until the copy has run."""
        arrays = [(target.dtype, values) for target, values in self._whole]
        for target, writes in self._indexed.items():
            indices, values = zip(*writes, strict=True)
            arrays += [
                (torch.int64, np.concatenate(indices)),
                (target.dtype, np.concatenate(values)),
            ]
        places, end = [], 0
        for dtype, array in arrays:
            places.append(slice(end, end + array.size * dtype.itemsize))
            end = places[-1].stop + -places[-1].stop % _ALIGNMENT_BYTES
        staged = pinned(end)
        host = staged.numpy()
        for (dtype, array), place in zip(arrays, places, strict=True):
            host[place].view(_DTYPES[dtype])[:] = array.ravel()

        def launch() -> None:
            arrived = torch.empty(end, dtype=torch.uint8, device=device)
            arrived.copy_(staged, non_blocking=True)
            views = (
                arrived[place].view(dtype).view(array.shape)
                for (dtype, array), place in zip(arrays, places, strict=True)
            )
            for target, array in self._whole:
                target[: len(array)].copy_(next(views))
            for target in self._indexed:
                target.index_copy_(0, next(views), next(views))

        return launch
