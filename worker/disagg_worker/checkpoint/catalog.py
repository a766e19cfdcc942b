"""Finds the tensors that make up each weight, and checks them by the files' headers alone.

A module's format is told by the tensors that it has. The configs must name that format, and they
give its group or block size, which the scales' shape is checked against.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeAlias

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_worker.checkpoint.config import read_config
from disagg_worker.checkpoint.formats import (
    AWQ,
    BLOCK_FP8,
    FP8,
    GPTQ_INT4,
    GPTQ_INT8,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    Format,
)
from disagg_worker.checkpoint.interface import Shape
from disagg_worker.checkpoint.quantization import Formats, Quantization, read_quantization
from disagg_worker.checkpoint.tensor_index import (
    STORED_BYTES,
    StoredTensor,
    is_all_zeros,
    read_index,
)

FLOATS = ("BF16", "F16", "F32")
_INTEGERS = ("I64", "I32", "I16")
_BYTES, _E4M3, _E8M0 = ("U8", "I8"), ("F8_E4M3",), ("F8_E8M0", "U8")
# gpt-oss's codes, which are [expert, out, group, byte] where other stacks are [expert, in, out].
_BLOCKS = "blocks"
_KV_SCALES = (("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale"), ("kv_scale",) * 2)

# How a tool lays out integer weights. A word is an int32 of codes, unsigned, lowest bits first.
#
#            codes               scales         zero points
#   bytes    [out, in], signed   [out, group]   [out, group], signed
#   words    [out, in words]     [out, group]   [out words, group], or as for bytes
#   gptq     [in words, out]     [group, out]   [group, out words]
#   awq      [in, out words]     [group, out]   [group, out words]; its words are interleaved
IntegerLayout: TypeAlias = Literal["bytes", "words", "gptq", "awq"]
WORD_BYTES = 4


class _TensorNames(NamedTuple):
    """One quantization tool's names and dtypes for a format's tensors."""

    format: Format
    codes: str
    code_dtypes: tuple[str, ...]
    scales: str
    scale_dtypes: tuple[str, ...]
    # A second scale, for the whole tensor.
    overall: str | None = None
    overall_divides: bool = False
    layout: IntegerLayout | None = None


_CONVENTIONS = (
    _TensorNames(NVFP4, "weight", _BYTES, "weight_scale", _E4M3, "weight_scale_2"),
    _TensorNames(
        NVFP4, "weight_packed", _BYTES, "weight_scale", _E4M3, "weight_global_scale", True
    ),
    _TensorNames(MXFP4, "weight", _BYTES, "scale", _E8M0),
    _TensorNames(MXFP4, "weight_packed", _BYTES, "weight_scale", _E8M0),
    _TensorNames(MXFP4, _BLOCKS, _BYTES, "scales", _E8M0),
    _TensorNames(INT4, "weight_packed", ("I32",), "weight_scale", FLOATS, layout="words"),
    _TensorNames(INT8, "weight_packed", ("I32",), "weight_scale", FLOATS, layout="words"),
    _TensorNames(INT8, "weight", ("I8",), "weight_scale", FLOATS, layout="bytes"),
    _TensorNames(GPTQ_INT4, "qweight", ("I32",), "scales", FLOATS, layout="gptq"),
    _TensorNames(GPTQ_INT8, "qweight", ("I32",), "scales", FLOATS, layout="gptq"),
    _TensorNames(AWQ, "qweight", ("I32",), "scales", FLOATS, layout="awq"),
    _TensorNames(FP8, "weight", _E4M3, "weight_scale", FLOATS),
    _TensorNames(BLOCK_FP8, "weight", _E4M3, "weight_scale_inv", FLOATS + _E8M0),
    _TensorNames(BLOCK_FP8, "weight", _E4M3, "scale", FLOATS + _E8M0),
    _TensorNames(BLOCK_FP8, "weight", _E4M3, "weight_scale", FLOATS),
)


class WrongTensorError(ConfigError):
    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(
            f"{folder}: the weights do not match the config: {problem}; use the config and the "
            "weights of one checkpoint"
        )
        self.problem = problem


@dataclass(frozen=True, slots=True)
class Packing:
    """The names of a quantized weight's tensors."""

    format: Format
    codes: str
    # One for each group or block, for each row, or for the tensor.
    scales: str
    overall: str | None
    overall_divides: bool
    # The activations' scale, if the checkpoint has one. `overall_divides` holds for it too.
    input_scale: str | None
    # The rest is for integers.
    layout: IntegerLayout | None = None
    # A symmetric weight may have them too, and one that is not reordered its columns' groups.
    zero_points: str | None = None
    column_groups: str | None = None
    # Tensors that tools write, and that change nothing here.
    idle: tuple[str, ...] = ()

    @property
    def groups_first(self) -> bool:
        return self.layout in ("gptq", "awq")

    @property
    def in_blocks(self) -> bool:
        return self.codes.endswith(_BLOCKS)

    @property
    def names(self) -> tuple[str, ...]:
        """Those that identify the weight. Workers that differ in activations may still pair."""
        optional = self.overall, self.zero_points, self.column_groups
        return self.codes, self.scales, *filter(None, optional), *self.idle


@dataclass(frozen=True)
class Catalog(Formats):
    """A checkpoint's tensor index, read with its quantization config."""

    folder: Path
    index: Mapping[str, StoredTensor]
    quantization: Quantization

    @classmethod
    def open(cls, folder: Path) -> Self:
        index, config = read_index(folder), read_config(folder)
        if not config.has("text_config"):
            index = _without_wrapper(index)
        return cls(folder, index, read_quantization(config))

    def __contains__(self, name: object) -> bool:
        return name in self.index

    def name_of(self, module: str, part: str) -> str:
        """Returns the tensor name of a module's part. Fused experts' scales are sibling tensors."""
        if module not in self.index and f"{module}_{_BLOCKS}" not in self.index:
            return f"{module}.{part}"
        return module if part == "weight" else f"{module}_{part}"

    def format_of(self, module: str) -> Format | None:
        packing = self._packing(module)
        return None if packing is None else packing.format

    def matrix(self, module: str, shape: Shape) -> Packing | str:
        """Returns a plain weight's name or a quantized one's Packing, checked against `shape`,
        which is [out, in] or [expert, in, out]."""
        packing = self._packing(module)
        if packing is None:
            return self.plain(self.name_of(module, "weight"), shape)
        if packing.layout:
            return self._integers(module, packing, shape)
        experts, found = shape[:-2], packing.format
        rows, columns = (shape[2], shape[1]) if experts else shape
        if packing.in_blocks:
            groups = (*experts, rows, ceil_div(columns, found.group))
            self._check_shape(packing.codes, (*groups, found.group // found.codes_per_byte))
            self._check_shape(packing.scales, groups)
            return packing

        def laid_out(rows: int, columns: int) -> Shape:
            return (*experts, columns, rows) if experts else (rows, columns)

        per_element = self.codes_per_element(packing)
        self._check_shape(packing.codes, laid_out(rows, ceil_div(columns, per_element)))
        scalars = [(), (1,), *([experts, (*experts, 1, 1)] if experts else [])]
        if found.group:
            grid = ceil_div(rows, found.block_rows), ceil_div(columns, found.group)
            self._check_shape(packing.scales, laid_out(*grid))
        else:
            self._check_shape(packing.scales, laid_out(rows, 1), (*experts, rows), *scalars)
        if packing.overall:
            self._check_shape(packing.overall, *scalars)
        return packing

    def codes_per_element(self, packing: Packing) -> int:
        return packing.format.codes_per_byte * STORED_BYTES[self.index[packing.codes].dtype]

    def plain(self, name: str, shape: Shape, *, whole_numbers: bool = False) -> str:
        self._check_dtype(name, _INTEGERS if whole_numbers else FLOATS)
        self._check_shape(name, shape)
        return name

    def holds_whole_numbers(self, name: str) -> bool:
        return name in self and self.index[name].dtype in _INTEGERS

    def kv_scales(self, attention: str) -> tuple[str, ...]:
        """The names of the keys' and the values' scale, or none."""
        for key, value in (tuple(f"{attention}.{part}" for part in pair) for pair in _KV_SCALES):
            if key in self or value in self:
                for name in (key, value):
                    self._check_dtype(name, FLOATS)
                    self._check_shape(name, (), (1,))
                return key, value
        return ()

    def _integers(self, module: str, packing: Packing, shape: Shape) -> Packing:
        """Checks an integer weight's shapes, and adds the tensors that only integers have."""
        if len(shape) != 2:
            raise WrongTensorError(self.folder, f"tensor {packing.codes!r} holds several experts")
        (rows, columns), found = shape, packing.format
        per_word = found.codes_per_byte * WORD_BYTES
        row_words, column_words = ceil_div(rows, per_word), ceil_div(columns, per_word)
        groups = ceil_div(columns, found.group or columns)
        codes = {
            "words": (rows, column_words),
            "gptq": (column_words, rows),
            "awq": (columns, row_words),
        }
        self._check_shape(packing.codes, codes.get(str(packing.layout), shape))
        zero_shapes: dict[str, list[Shape]]
        if packing.groups_first:
            zero_points, column_groups = f"{module}.qzeros", f"{module}.g_idx"
            self._check_shape(packing.scales, (groups, rows))
            zero_shapes = {"I32": [(groups, row_words)]}
        else:
            zero_points, column_groups = f"{module}.weight_zero_point", f"{module}.weight_g_idx"
            unpacked = [(rows, groups), *([] if found.group else [(rows,), (1,), ()])]
            self._check_shape(packing.scales, *unpacked)
            zero_shapes = {"I32": [(row_words, groups)], "I8": unpacked}
        if found.zero_points or zero_points in self:
            self._check_dtype(zero_points, zero_shapes)
            self._check_shape(zero_points, *zero_shapes[self.index[zero_points].dtype])
            packing = replace(packing, zero_points=zero_points)
        if found.reordered or column_groups in self:
            self.plain(column_groups, (columns,), whole_numbers=True)
            packing = replace(packing, column_groups=column_groups)
        return replace(packing, idle=tuple(self._idle(module, packing)))

    def _idle(self, module: str, packing: Packing) -> Iterator[str]:
        if (name := f"{module}.input_zero_point") in self:
            yield name
        # AutoGPTQ gave every module a bias, with zeros if the model has none.
        bias = f"{module}.bias"
        if packing.layout == "gptq" and bias in self and is_all_zeros(self.index[bias]):
            yield bias

    def _packing(self, module: str) -> Packing | None:
        convention = self._convention(module)
        if convention is None:
            return None
        codes, scales = (
            self.name_of(module, convention.codes),
            self.name_of(module, convention.scales),
        )
        found = self._declared(module, convention.format)
        if found is None:
            said = ", and ".join(self.quantization.sources) or "no config says how it is quantized"
            dtype = self.index[codes].dtype
            raise WrongTensorError(
                self.folder,
                f"tensor {codes!r} is {dtype}, as in {convention.format.name}, but {said}",
            )
        self._check_dtype(scales, convention.scale_dtypes)
        overall = convention.overall and self.name_of(module, convention.overall)
        if overall:
            self._check_dtype(overall, FLOATS)
        found = replace(found, scale_bytes=_kept_scale_bytes(found, self.index[scales].dtype))
        divides = convention.overall_divides
        inputs = self.name_of(module, "input_global_scale" if divides else "input_scale")
        is_scale = inputs in self and self.index[inputs].dtype in FLOATS
        input_scale = inputs if is_scale else None
        return Packing(found, codes, scales, overall, divides, input_scale, convention.layout)

    def _convention(self, module: str) -> _TensorNames | None:
        """Returns the closest naming convention, so that an error can name the missing tensor."""

        def dtype(part: str) -> str | None:
            tensor = self.index.get(self.name_of(module, part))
            return None if tensor is None else tensor.dtype

        def closeness(convention: _TensorNames) -> tuple[bool, ...]:
            scales = dtype(convention.scales)
            declared = self._declared(module, convention.format)
            # Four and eight bits have the same tensors, and one checkpoint may have both.
            own = declared is not None and declared == self.quantization.format_if_packed(module)
            return scales in convention.scale_dtypes, declared is not None, own, scales is not None

        possible = [each for each in _CONVENTIONS if dtype(each.codes) in each.code_dtypes]
        return max(possible, key=closeness, default=None)

    def _declared(self, module: str, kind: Format) -> Format | None:
        declared = (rule.format for rule in self.quantization.rules)
        alike = [each for each in declared if each and each.name == kind.name]
        if len(alike) > 1 and (own := self.quantization.format_if_packed(module)) in alike:
            return own
        return alike[0] if alike else None

    def _check_dtype(self, name: str, dtypes: Collection[str]) -> None:
        if name not in self.index:
            raise WrongTensorError(self.folder, f"tensor {name!r} is missing")
        if (found := self.index[name].dtype) not in dtypes:
            raise WrongTensorError(
                self.folder, f"tensor {name!r} is {found}, not {' or '.join(dtypes)}"
            )

    def _check_shape(self, name: str, *shapes: Shape) -> None:
        if (found := self.index[name].shape) not in shapes:
            raise WrongTensorError(
                self.folder, f"tensor {name!r} is {[*found]}, not {[*shapes[0]]}"
            )


def _without_wrapper(index: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """transformers saves a text model that it took from a multimodal one under the names it had
    there, and drops the prefix again as it loads."""
    renamed = {re.sub(r"^model\.language_model\.", "model.", n): t for n, t in index.items()}
    return renamed if len(renamed) == len(index) else index


def _kept_scale_bytes(found: Format, dtype: str) -> int:
    """Returns a scale's size in memory: as stored, except that floats' 16-bit ones are widened."""
    return 4 if dtype in FLOATS and not found.is_integer else STORED_BYTES[dtype]
