"""The quantized weight formats, and the memory that a shard of a matrix takes in each."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import ELEMENT_BYTES

if TYPE_CHECKING:
    from disagg_worker.ops.quantized import Activations

# Kernels take groups of any multiple of this many columns.
GROUP_STEP = 16
_ROW_SCALE_BYTES = 4


class UnalignedShardError(ConfigError):
    """A tensor-parallel shard's columns do not align with the quantization groups."""


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    element: Literal["e4m3", "e2m1", "int4", "int8"]
    # The columns and rows that share a scale. With no group there is one for a row or the tensor.
    group: int = 0
    block_rows: int = 1
    # Configs do not say this, so it is the usual size until the tensors are known.
    scale_bytes: int = field(default=0, compare=False)
    # It changes nothing that is stored, so configs that differ in it still agree.
    activations: Activations | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.block_rows > 1:
            return f"{self.name} ({self.block_rows} x {self.group})"
        return f"{self.name} (groups of {self.group})" if self.group else self.name

    @property
    def codes_per_byte(self) -> int:
        return 1 if self.element in ("e4m3", "int8") else 2

    def with_activations(self, declared: Activations | None) -> Format:
        """A pairing that no tensor core multiplies stays weight-only."""
        paired = {
            ("e4m3", 0): ("fp8_static", "fp8_token"),
            ("e4m3", BLOCK_FP8.group): ("fp8_group", "fp8_group_ue8m0"),
            ("e2m1", NVFP4.group): ("nvfp4",),
        }.get((self.element, self.group), ())
        return replace(self, activations=declared if declared in paired else None)

    def group_within(self, module: str, columns: range) -> int:
        """Returns a shard's group size, which shrinks if the shard starts inside a group."""
        group = math.gcd(self.group, columns.start) if self.group else 0
        if group % GROUP_STEP or (self.codes_per_byte > 1 and len(columns) % GROUP_STEP):
            raise UnalignedShardError(
                f"{module} is {self.name}, whose columns can be cut only at multiples of "
                f"{GROUP_STEP}, and a rank would get {len(columns)} from column {columns.start}"
            )
        return group

    def packed_bytes(self, module: str, rows: int, columns: range) -> int:
        group = self.group_within(module, columns)
        scales = ceil_div(len(columns), group) * self.scale_bytes if group else 0
        return rows * (len(columns) // self.codes_per_byte + scales + _ROW_SCALE_BYTES)


def plain_bytes(rows: int, columns: range, dtype: str) -> int:
    return rows * len(columns) * ELEMENT_BYTES[dtype]


FP8 = Format("FP8", "e4m3")
BLOCK_FP8 = Format("block FP8", "e4m3", group=128, block_rows=128, scale_bytes=4)
NVFP4 = Format("NVFP4", "e2m1", group=16, scale_bytes=1)
MXFP4 = Format("MXFP4", "e2m1", group=32, scale_bytes=1)
INT4 = Format("INT4", "int4", group=32, scale_bytes=2)
# Quantized at load time, and never read from a checkpoint.
INT8 = Format("INT8", "int8")
