"""The one form that every quantized checkpoint format is read into, without widening it.

    stored[n, k] = value(codes[n, k]) * group_scales[n, k // group] * row_scales[n]
    result[t, n] = sum(stored[n, k] * x[t, column_order[k]] for k in range(stored_columns))

Every scale and zero point belongs to one row, so rows can be cut, reordered and stacked freely, and
fused projections keep their own scales. A weight also says how its checkpoint quantizes the
activations that it is multiplied by. The loader drops that on the CPU.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from disagg_worker.ops.interface import FP8_MAX

Element: TypeAlias = Literal["e4m3", "e2m1", "int4", "int8"]
# How activations are scaled before they are rounded:
# - fp8_static: by `input_scale`;
# - fp8_token: by each token's largest value;
# - fp8_group: by the largest of each ACTIVATION_GROUP values, which fp8_group_ue8m0 rounds up to a
#   power of two;
# - int8_token: by each token's largest value, and to whole numbers;
# - nvfp4: by `input_scale`, and then by an E4M3 scale for each 16 values.
Activations: TypeAlias = Literal[
    "fp8_static", "fp8_token", "fp8_group", "fp8_group_ue8m0", "int8_token", "nvfp4"
]

ACTIVATION_GROUP = 128
# A scale that is found at run time is at least this, so that zeros stay zeros.
LEAST_INPUT_SCALE = 1e-12
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The zero point of a symmetric weight.
MIDDLE_CODES = {"int4": 8, "int8": 128}
INT8_LIMIT = 127
_BY_ROW = ("codes", "row_scales", "group_scales", "zero_points")
# Rounding works on this many values at a time, which stay in the cache.
_ROUNDED_AT_ONCE = 1 << 17


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    element: Element
    # uint8 [rows, stored_columns] or, for 4 bits, half as wide with the even column in the low
    # half. In e2m1 bit 3 is the sign. An int4 code is unsigned, and an int8 code is signed.
    codes: Tensor
    # float32 [rows].
    row_scales: Tensor
    # Of the activations, before any rounding: bfloat16, float16 or float32.
    dtype: torch.dtype
    # [rows, ceil(stored_columns / group)]: float32, bfloat16, float16, float8_e4m3fn, or uint8 for
    # 2**(byte - 127).
    group_scales: Tensor | None = None
    # A multiple of 16, where there are group scales.
    group: int = 0
    # None if only the weight is quantized.
    activations: Activations | None = None
    # For fp8_static and nvfp4: activations are divided by it. It is ModelOpt's `input_scale`, and
    # the reciprocal of compressed-tensors' `input_global_scale`.
    input_scale: float = 1.0
    # uint8, one for each group scale. An int4 value is `code - zero_point`, and an int8 value is
    # `code + 128 - zero_point`. None stands for 8 and for 128.
    zero_points: Tensor | None = None
    # int32 [stored_columns]: the input that each stored column multiplies. GPTQ's groups are not
    # neighbouring inputs, so their columns are brought together.
    column_order: Tensor | None = None
    # How many more columns are stored than there are inputs. A rank that has only some inputs has
    # uneven parts of their groups, which are filled up with zeros. `column_order` covers those too.
    padding: int = 0

    @property
    def stored_columns(self) -> int:
        return self.codes.shape[1] * (1 if self.element in ("e4m3", "int8") else 2)

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        return len(self.codes), self.stored_columns - self.padding

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By field."""
        held = {name: getattr(self, name) for name in (*_BY_ROW, "column_order")}
        return {name: tensor for name, tensor in held.items() if tensor is not None}

    def with_tensors(self, make: Callable[[str, Tensor], Tensor]) -> Self:
        """Replaces each tensor by `make(field, tensor)`."""
        made: dict[str, Any] = {name: make(name, part) for name, part in self.tensors.items()}
        return replace(self, **made)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self.with_tensors(lambda name, part: part[rows] if name in _BY_ROW else part)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The matrix of `shape`, with its columns in the order of the inputs."""

        def by_column(by_group: Tensor) -> Tensor:
            return by_group.to(dtype).repeat_interleave(self.group, 1)[:, : self.stored_columns]

        values = self._values().to(dtype)
        if self.zero_points is not None:
            values += MIDDLE_CODES[self.element] - by_column(self.zero_points)
        if (scales := self.group_scales) is not None:
            values *= by_column(
                torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales
            )
        values = values * self.row_scales[:, None].to(dtype)
        if self.column_order is None:
            return values
        return values.new_zeros(self.shape).index_add_(1, self.column_order, values)

    @property
    def has_fp8_inputs(self) -> bool:
        return self.activations not in (None, "int8_token", "nvfp4")

    @property
    def has_8_bit_inputs(self) -> bool:
        return self.activations not in (None, "nvfp4")

    def rounded_inputs(self, x: Tensor) -> Tensor:
        """What is multiplied in place of `x`, in float64. Kernels take the same float32 steps."""
        if not self.has_8_bit_inputs:
            return x.double()
        x, width = x.to(self.dtype).float(), self.group or x.shape[1]
        padded = torch.nn.functional.pad(x, (0, -x.shape[1] % width))
        groups = torch.unflatten(padded, 1, (-1, width))
        limit = FP8_MAX if self.has_fp8_inputs else INT8_LIMIT
        scales = (groups.abs().amax(2, keepdim=True) * (1 / limit)).clamp(min=LEAST_INPUT_SCALE)
        if self.activations == "fp8_static":
            scales = torch.full_like(scales, self.input_scale)
        elif self.activations == "fp8_group_ue8m0":
            scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        codes = (groups * scales.reciprocal()).clamp(-limit, limit)
        codes = codes.to(torch.float8_e4m3fn) if self.has_fp8_inputs else codes.round()
        return (codes.double() * scales).flatten(1)[:, : x.shape[1]]

    def _values(self) -> Tensor:
        if self.element == "e4m3":
            return self.codes.view(torch.float8_e4m3fn)
        if self.element == "int8":
            return self.codes.view(torch.int8)
        nibbles = torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(1).int()
        if self.element == "int4":
            return nibbles - 8
        return _e2m1_values(self.codes.device)[nibbles]


@cache
def _e2m1_values(device: torch.device) -> Tensor:
    """Kept, since an upload would make the host wait for the device."""
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=device)
    return torch.cat([magnitudes, -magnitudes])


class QuantScheme(NamedTuple):
    """How a weight is stored. A plain one has no element."""

    element: Element | None = None
    group: int = 0
    scales: torch.dtype | None = None
    activations: Activations | None = None
    zero_points: bool = False
    reordered: bool = False
    padded: bool = False

    @classmethod
    def of(cls, weight: Tensor | QuantizedWeight) -> "QuantScheme":
        if isinstance(weight, Tensor):
            return cls()
        scales = weight.group_scales
        return cls(
            weight.element,
            group=0 if scales is None else weight.group,
            scales=None if scales is None else scales.dtype,
            activations=weight.activations,
            zero_points=weight.zero_points is not None,
            reordered=weight.column_order is not None,
            padded=weight.padding > 0,
        )


def round_to_int8(weight: Tensor, columns: range) -> QuantizedWeight:
    """Quantizes those columns. Scales come from whole rows, so sharding changes no value."""
    codes = torch.empty(len(weight), len(columns), dtype=torch.int8)
    scales = torch.empty(len(weight))
    height = max(1, _ROUNDED_AT_ONCE // weight.shape[1])
    for top in range(0, len(weight), height):
        rows = slice(top, top + height)
        values = weight[rows].float()
        scales[rows] = (values.abs().amax(1) / INT8_LIMIT).clamp(min=torch.finfo(values.dtype).tiny)
        codes[rows] = (values[:, columns.start : columns.stop] / scales[rows, None]).round_()
    return QuantizedWeight("int8", codes.view(torch.uint8), scales, weight.dtype)


def format_of(weight: Tensor | QuantizedWeight) -> torch.dtype | QuantScheme:
    """Equal for two weights only if one kernel can multiply both."""
    return weight.dtype if isinstance(weight, Tensor) else QuantScheme.of(weight_only(weight))


def stacking_key(weight: Tensor | QuantizedWeight) -> Hashable:
    """Equal for two weights only if `stack_rows` can join them, or they can be gate and up."""
    order = None if isinstance(weight, Tensor) else weight.column_order
    return format_of(
        weight
    ), None if order is None or order.is_meta else order.cpu().numpy().tobytes()


def weight_only(weight: Tensor | QuantizedWeight) -> Tensor | QuantizedWeight:
    return weight if isinstance(weight, Tensor) else replace(weight, activations=None)


def sharing_inputs(parts: Sequence[Tensor | QuantizedWeight]) -> list[Tensor | QuantizedWeight]:
    """Gives weights whose inputs are quantized together one scheme, and the largest scale."""
    packed = [part for part in parts if isinstance(part, QuantizedWeight)]
    if len(packed) < len(parts) or len({part.activations for part in packed}) > 1:
        return [weight_only(part) for part in parts]
    largest = max(part.input_scale for part in packed)
    return [replace(part, input_scale=largest) for part in packed]


def stack_rows(parts: Sequence[Tensor | QuantizedWeight]) -> Tensor | QuantizedWeight:
    assert len({stacking_key(part) for part in parts}) == 1
    if len(parts) == 1:
        return parts[0]
    packed = [part for part in sharing_inputs(parts) if isinstance(part, QuantizedWeight)]
    if not packed:
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    return packed[0].with_tensors(
        lambda name, first: (
            torch.cat([part.tensors[name] for part in packed]) if name in _BY_ROW else first
        )
    )
