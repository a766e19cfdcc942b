"""Weights with shapes and formats but no data, to build a model of any size from its config."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from disagg_api.sizes import ceil_div
from disagg_worker.checkpoint.formats import NVFP4
from disagg_worker.checkpoint.interface import Shape
from disagg_worker.checkpoint.quantization import Formats
from disagg_worker.checkpoint.weights import DTYPES, or_all
from disagg_worker.ops.interface import KvScales, Weight
from disagg_worker.ops.quantized import QuantizedWeight

_SCALE_DTYPES = {1: torch.uint8, 2: torch.bfloat16, 4: torch.float32}


@dataclass(frozen=True, slots=True)
class MetaWeights:
    """It has whatever a model requires, and nothing that is optional."""

    formats: Formats

    def __contains__(self, name: str) -> bool:
        return False

    def matrix(
        self,
        module: str,
        shape: Shape,
        dtype: str,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Weight:
        found = self.formats.format_of(module)
        if found is None:
            return self.tensor(module, shape, dtype, rows=rows, columns=columns)
        height, columns = len(or_all(rows, shape[0])), or_all(columns, shape[1])
        stored, group = found.packed_row(module, columns, shape[1])
        codes = _empty(torch.uint8, height, stored // found.codes_per_byte)
        weight = QuantizedWeight(
            found.element,
            codes,
            _empty(torch.float32, height),
            DTYPES[dtype],
            activations=found.activations,
            column_order=_empty(torch.int32, stored) if found.reordered else None,
            padding=stored - len(columns),
        )
        if not group:
            return weight
        kind = torch.float8_e4m3fn if found == NVFP4 else _SCALE_DTYPES[found.scale_bytes]
        scales = _empty(kind, height, ceil_div(stored, group))
        zero_points = _empty(torch.uint8, *scales.shape) if found.zero_points else None
        return replace(weight, group_scales=scales, group=group, zero_points=zero_points)

    def expert(
        self,
        name: str,
        index: int,
        shape: Shape,
        dtype: str,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Weight:
        return self.matrix(name, (shape[2], shape[1]), dtype, rows=rows, columns=columns)

    def tensor(
        self,
        name: str,
        shape: Shape,
        dtype: str,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        rest = shape[1:] if columns is None else (len(columns),)
        return _empty(DTYPES[dtype], len(or_all(rows, shape[0])), *rest)

    def kv_scales(self, attention: str) -> KvScales | None:
        return None

    def are_equal(self, name: str, other: str) -> bool:
        return True


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
