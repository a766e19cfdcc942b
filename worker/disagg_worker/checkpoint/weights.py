"""Loads a rank's shard of each weight, converting every quantized format to one packed form."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.catalog import Catalog, Packing
from disagg_worker.checkpoint.integers import IntegerWeight
from disagg_worker.checkpoint.interface import Shape
from disagg_worker.checkpoint.reader import Reader, covering
from disagg_worker.checkpoint.tensor_index import damaged
from disagg_worker.ops.interface import KvScales, Weight
from disagg_worker.ops.quantized import ACTIVATION_GROUP, Activations, QuantizedWeight

DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "int32": torch.int32,
}
# Its reciprocal is finite.
_LEAST_SCALE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True, slots=True)
class _Slice:
    """A shard of an [out, in] matrix. With `expert`, the stored tensor is [expert, in, out],
    or [expert, out, ...] if it is `in_blocks`."""

    rows: range
    columns: range
    expert: int | None = None
    in_blocks: bool = False


class StoredWeights:
    def __init__(
        self,
        catalog: Catalog,
        *,
        kv_dtype: str = "auto",
        on_read: Callable[[int], None] = lambda size_bytes: None,
    ) -> None:
        self.catalog = catalog
        self.reader = Reader(catalog.index, on_read)
        self._kv_dtype = kv_dtype

    @classmethod
    def open(cls, folder: Path, *, kv_dtype: str = "auto") -> Self:
        return cls(Catalog.open(folder), kv_dtype=kv_dtype)

    def __contains__(self, name: str) -> bool:
        return name in self.catalog

    def matrix(
        self,
        module: str,
        shape: Shape,
        dtype: str,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Weight:
        cut = _Slice(or_all(rows, shape[0]), or_all(columns, shape[1]))
        return self._weight(module, shape, DTYPES[dtype], cut)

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
        cut = _Slice(or_all(rows, shape[2]), or_all(columns, shape[1]), index)
        return self._weight(name, shape, DTYPES[dtype], cut)

    def expert_rows(
        self,
        name: str,
        index: int,
        shape: Shape,
        dtype: str,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        self.catalog.plain(name, shape)
        first, own = index * shape[1], or_all(rows, shape[1])
        flat = range(first + own.start, first + own.stop)
        return self.reader.rectangle(name, flat, or_all(columns, shape[2])).to(DTYPES[dtype])

    def tensor(
        self,
        name: str,
        shape: Shape,
        dtype: str,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        whole_numbers = not DTYPES[dtype].is_floating_point
        self.catalog.plain(name, shape, whole_numbers=whole_numbers)
        if columns is None:
            stored = self.reader.rows(name, rows)
        else:
            stored = self.reader.rectangle(name, or_all(rows, shape[0]), columns)
        converted = stored.to(DTYPES[dtype])
        if whole_numbers and (converted != stored).any():
            raise self._damaged(name, f"do not fit {dtype}")
        return converted

    def kv_scales(self, attention: str) -> KvScales | None:
        names = self.catalog.kv_scales(attention) if self._kv_dtype == "fp8" else ()
        if not names:
            return None
        scales = (self._checked(name, self.reader.rows(name), divides=True) for name in names)
        return KvScales(*(float(scale) for scale in scales))

    def are_equal(self, name: str, other: str) -> bool:
        return self.reader.digest(name) == self.reader.digest(other)

    def _weight(self, module: str, shape: Shape, dtype: torch.dtype, cut: _Slice) -> Weight:
        packing = self.catalog.matrix(module, shape)
        if isinstance(packing, str):
            return self._read(packing, cut).to(dtype)
        row = packing.format.packed_row(module, cut.columns, shape[1])
        if packing.layout:
            integers = IntegerWeight(self.catalog, self.reader, packing, shape[1], cut.rows)
            return integers.read(cut.columns, row, dtype)
        group = row.group
        per_element = self.catalog.codes_per_element(packing)
        columns = range(cut.columns.start // per_element, cut.columns.stop // per_element)
        codes = self._read(packing.codes, _Slice(cut.rows, columns, cut.expert, packing.in_blocks))
        activations, input_scale = self._activations(packing, group)
        return QuantizedWeight(
            element=packing.format.element,
            codes=codes.view(torch.uint8),
            row_scales=self._row_scales(packing, cut),
            dtype=dtype,
            group_scales=self._group_scales(packing, cut, group) if group else None,
            group=group,
            activations=activations,
            input_scale=input_scale,
        )

    def _activations(self, packing: Packing, group: int) -> tuple[Activations | None, float]:
        """Where the declared scheme cannot be followed, activations keep their precision."""
        declared = packing.format.activations
        if declared not in ("fp8_static", "nvfp4"):
            return declared if group in (0, ACTIVATION_GROUP) else None, 1.0
        if packing.input_scale is None:
            return None, 1.0
        scales = self.reader.rows(packing.input_scale).float()
        scales = scales.reciprocal() if packing.overall_divides else scales
        # An expert that no token reached in calibration has no usable scale.
        largest = max(scales.flatten().tolist(), default=0.0)
        return (declared, largest) if _LEAST_SCALE < largest < math.inf else (None, 1.0)

    def _read(self, name: str, cut: _Slice) -> Tensor:
        shape = self.catalog.index[name].shape
        if cut.expert is None:
            return self.reader.rectangle(name, cut.rows, cut.columns, axes=len(shape) - 1)
        first = cut.expert * shape[1]
        if cut.in_blocks:
            rows = range(first + cut.rows.start, first + cut.rows.stop)
            return self.reader.rectangle(name, rows, cut.columns, axes=len(shape) - 2)
        rows = range(first + cut.columns.start, first + cut.columns.stop)
        return self.reader.rectangle(name, rows, cut.rows).T.contiguous()

    def _row_scales(self, packing: Packing, cut: _Slice) -> Tensor:
        name = packing.overall if packing.format.group else packing.scales
        if name is None:
            return torch.ones(len(cut.rows))
        stored = self.reader.rows(name)
        scales = self._checked(name, stored, divides=packing.overall_divides).float()
        if cut.expert is not None and len(scales) > 1:
            scales = scales[cut.expert]
        scales = scales.flatten().reciprocal() if packing.overall_divides else scales.flatten()
        if len(scales) == 1:
            return scales.repeat(len(cut.rows))
        return scales[cut.rows.start : cut.rows.stop].clone()

    def _group_scales(self, packing: Packing, cut: _Slice, group: int) -> Tensor:
        """Returns a scale per row and `group` columns, repeating those of larger stored blocks."""
        height, width = packing.format.block_rows, packing.format.group
        grid = covering(cut.rows, height), covering(cut.columns, width)
        blocks = _Slice(*grid, cut.expert, packing.in_blocks)
        scales = self._checked(packing.scales, self._read(packing.scales, blocks))
        if scales.element_size() != packing.format.scale_bytes:
            scales = scales.float()
        if group != width:
            starts = torch.arange(cut.columns.start, cut.columns.stop, group)
            scales = scales[:, starts // width - blocks.columns.start]
        if height > 1:
            rows = torch.arange(cut.rows.start, cut.rows.stop)
            scales = scales[rows // height - blocks.rows.start]
        return scales

    def _checked(self, name: str, scales: Tensor, *, divides: bool = False) -> Tensor:
        if scales.element_size() == 1:
            # One comparison finds the NaN of E8M0, and also what is NaN or negative in E4M3.
            largest = 0xFE if scales.dtype == torch.uint8 else 0x7E
            valid = scales.view(torch.uint8) <= largest
        else:
            valid = scales.isfinite() & (scales > 0) if divides else scales.isfinite()
        if not valid.all():
            raise self._damaged(name, "cannot be scales")
        return scales

    def _damaged(self, name: str, how: str) -> ConfigError:
        path = self.catalog.index[name].path
        return damaged(path, f"tensor {name!r} has values that {how}")


def or_all(part: range | None, count: int) -> range:
    assert part is None or 0 <= part.start <= part.stop <= count
    return range(count) if part is None else part
