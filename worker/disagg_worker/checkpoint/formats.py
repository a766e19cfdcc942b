"""The quantized weight formats, and the memory that a shard of a matrix takes in each."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import ELEMENT_BYTES

if TYPE_CHECKING:
    from disagg_worker.ops.quantized import Activations

# Kernels take groups of any multiple of this many columns.
GROUP_STEP = 16
_ROW_SCALE_BYTES = _COLUMN_INDEX_BYTES = 4
# A row with one zero point is one group, which is made a whole number of the kernels' tiles.
_TILE_COLUMNS = 128


class UnalignedShardError(ConfigError):
    """A tensor-parallel shard's columns do not align with the quantization groups."""


class PackedRow(NamedTuple):
    """A shard's row in memory."""

    # With any padding.
    columns: int
    group: int


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    element: Literal["e4m3", "e2m1", "int4", "int8"]
    # The columns and rows that share a scale. With no group there is one for a row or the tensor.
    group: int = 0
    block_rows: int = 1
    zero_points: bool = False
    # GPTQ's first format stores each zero point less one.
    zeros_less_one: bool = False
    # A tensor gives each column's group, since a group's columns are not neighbours.
    reordered: bool = False
    # Configs do not say this, so it is the usual size until the tensors are known.
    scale_bytes: int = field(default=0, compare=False)
    # It changes nothing that is stored, so configs that differ in it still agree.
    activations: Activations | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.block_rows > 1:
            return f"{self.name} ({self.block_rows} x {self.group})"
        traits = {
            f"groups of {self.group}": self.group,
            "zero points": self.zero_points,
            "activation order": self.reordered,
            "v1": self.zeros_less_one,
        }
        listed = ", ".join(trait for trait, holds in traits.items() if holds)
        return f"{self.name} ({listed})" if listed else self.name

    @property
    def is_integer(self) -> bool:
        return self.element in ("int4", "int8")

    @property
    def codes_per_byte(self) -> int:
        return 1 if self.element in ("e4m3", "int8") else 2

    def with_activations(self, declared: Activations | None) -> Format:
        """A pairing that no tensor core multiplies stays weight-only."""
        paired = {
            ("e4m3", 0): ("fp8_static", "fp8_token"),
            ("e4m3", BLOCK_FP8.group): ("fp8_group", "fp8_group_ue8m0"),
            ("e2m1", NVFP4.group): ("nvfp4",),
            ("int8", 0): () if self.zero_points else ("int8_token",),
        }.get((self.element, self.group), ())
        return replace(self, activations=declared if declared in paired else None)

    def packed_row(self, module: str, columns: range, width: int) -> PackedRow:
        """For those of `width` columns. Groups shrink if the shard starts inside one."""
        group = math.gcd(self.group, columns.start) if self.group else 0
        if group % GROUP_STEP or (self.codes_per_byte > 1 and len(columns) % GROUP_STEP):
            raise UnalignedShardError(
                f"{module} is {self.name}, whose columns can be cut only at multiples of "
                f"{GROUP_STEP}, and a rank would get {len(columns)} from column {columns.start}"
            )
        if self.reordered and len(columns) < width:
            # The shard has some columns of each group, and each such run is padded. Room is kept
            # for the worst case, so that the size is known without the tensors, and experts match.
            most = len(columns) + (GROUP_STEP - 1) * ceil_div(width, self.group)
            steps = min(most // GROUP_STEP, ceil_div(width, GROUP_STEP))
            return PackedRow(steps * GROUP_STEP, GROUP_STEP)
        if self.zero_points and not group:
            group = ceil_div(len(columns), _TILE_COLUMNS) * _TILE_COLUMNS
        return PackedRow(len(columns), group)

    def packed_bytes(self, module: str, rows: int, columns: range, width: int) -> int:
        stored, group = self.packed_row(module, columns, width)
        scales = ceil_div(stored, group) * (self.scale_bytes + self.zero_points) if group else 0
        order = _COLUMN_INDEX_BYTES * stored if self.reordered else 0
        return rows * (stored // self.codes_per_byte + scales + _ROW_SCALE_BYTES) + order


def plain_bytes(rows: int, columns: range, dtype: str) -> int:
    return rows * len(columns) * ELEMENT_BYTES[dtype]


FP8 = Format("FP8", "e4m3")
BLOCK_FP8 = Format("block FP8", "e4m3", group=128, block_rows=128, scale_bytes=4)
NVFP4 = Format("NVFP4", "e2m1", group=16, scale_bytes=1)
MXFP4 = Format("MXFP4", "e2m1", group=32, scale_bytes=1)
INT4 = Format("INT4", "int4", group=32, scale_bytes=2)
INT8 = Format("INT8", "int8", scale_bytes=2)
AWQ = Format("AWQ", "int4", scale_bytes=2, zero_points=True)
GPTQ_INT4 = Format("GPTQ INT4", "int4", scale_bytes=2)
GPTQ_INT8 = Format("GPTQ INT8", "int8", scale_bytes=2)
