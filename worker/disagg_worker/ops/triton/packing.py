"""Weights on the GPU keep their checkpoint's format. Several are stacked by rows."""

from typing import cast

import torch
from torch import Tensor

from disagg_worker.ops.interface import PackedWeight
from disagg_worker.ops.quantized import QuantizedWeight, format_of, sharing_inputs, stacking_key

_ORDER = "column_order"


class Stack:
    """Room for `count` weights like `first`, filled one by one, so that none is ever held twice.

    They belong in turn to that many `experts`. Each expert has one order of columns, and the
    stack's `column_order` has them one after another."""

    def __init__(
        self, first: Tensor | QuantizedWeight, count: int, device: torch.device, experts: int = 1
    ) -> None:
        def room(name: str, part: Tensor) -> Tensor:
            copies = experts if name == _ORDER else count
            shape = (copies * len(part), *part.shape[1:])
            return torch.empty(shape, dtype=part.dtype, device=device)

        self.weight = room("", first) if isinstance(first, Tensor) else first.with_tensors(room)
        self._shape, self._each, self._filled = first.shape, count // experts, 0
        self._key = stacking_key(first)

    def append(self, weight: Tensor | QuantizedWeight) -> None:
        if format_of(weight) != format_of(self.weight) or weight.shape != self._shape:
            raise ValueError("weights that are packed together must have one shape and format")
        expert, later = divmod(self._filled, self._each)
        previous, self._key = self._key, stacking_key(weight)
        if later and previous != self._key:
            raise ValueError("weights that multiply one input must have one order of columns")
        wholes = _tensors(self.weight)
        for name, part in _tensors(weight).items():
            start = (expert if name == _ORDER else self._filled) * len(part)
            wholes[name][start : start + len(part)].copy_(part)
        self._filled += 1
        self.weight, _ = sharing_inputs([self.weight, weight])


def weight_of(matrix: PackedWeight) -> Tensor | QuantizedWeight:
    return cast("Tensor | QuantizedWeight", matrix.data)


def _tensors(weight: Tensor | QuantizedWeight) -> dict[str, Tensor]:
    return {"": weight} if isinstance(weight, Tensor) else weight.tensors
