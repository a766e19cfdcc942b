"""Weights on the GPU keep their checkpoint's format. Several are stacked by rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from disagg_worker.ops.interface import PackedWeight
from disagg_worker.ops.quantized import QuantizedWeight, format_of, sharing_inputs


class Stack:
    """Room for `count` weights like `first`, filled one by one, so that none is ever held twice."""

    def __init__(self, first: Tensor | QuantizedWeight, count: int, device: torch.device) -> None:
        def room(part: Tensor) -> Tensor:
            shape = (count * len(part), *part.shape[1:])
            return torch.empty(shape, dtype=part.dtype, device=device)

        self.weight = _mapped(first, room)
        self._shape, self._filled = first.shape, 0

    def append(self, weight: Tensor | QuantizedWeight) -> None:
        if format_of(weight) != format_of(self.weight) or weight.shape != self._shape:
            raise ValueError("weights that are packed together must have one shape and format")
        start, self._filled = self._filled, self._filled + weight.shape[0]
        for whole, part in zip(_tensors(self.weight), _tensors(weight), strict=True):
            whole[start : self._filled].copy_(part)
        self.weight, _ = sharing_inputs([self.weight, weight])


def weight_of(matrix: PackedWeight) -> Tensor | QuantizedWeight:
    return cast("Tensor | QuantizedWeight", matrix.data)


def _tensors(weight: Tensor | QuantizedWeight) -> list[Tensor]:
    if isinstance(weight, Tensor):
        return [weight]
    parts = (weight.codes, weight.row_scales, weight.group_scales)
    return [part for part in parts if part is not None]


def _mapped(
    weight: Tensor | QuantizedWeight, change: Callable[[Tensor], Tensor]
) -> Tensor | QuantizedWeight:
    if isinstance(weight, Tensor):
        return change(weight)
    codes, row_scales, *rest = map(change, _tensors(weight))
    return replace(weight, codes=codes, row_scales=row_scales, group_scales=next(iter(rest), None))
