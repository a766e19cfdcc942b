"""Finds the tensors that make up each weight, and checks them by the files' headers alone.

A module's format is told by the tensors that it has. The configs must name that format, and they
give its group or block size, which the scales' shape is checked against.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_worker.checkpoint.config import read_config
from disagg_worker.checkpoint.formats import BLOCK_FP8, FP8, INT4, MXFP4, NVFP4, Format
from disagg_worker.checkpoint.interface import Shape
from disagg_worker.checkpoint.quantization import Formats, Quantization, read_quantization
from disagg_worker.checkpoint.tensor_index import STORED_BYTES, StoredTensor, read_index

FLOATS = ("BF16", "F16", "F32")
_INTEGERS = ("I64", "I32", "I16")
_BYTES, _E4M3, _E8M0 = ("U8", "I8"), ("F8_E4M3",), ("F8_E8M0", "U8")
# gpt-oss's codes, which are [expert, out, group, byte] where other stacks are [expert, in, out].
_BLOCKS = "blocks"
_KV_SCALES = (("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale"), ("kv_scale",) * 2)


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


_CONVENTIONS = (
    _TensorNames(NVFP4, "weight", _BYTES, "weight_scale", _E4M3, "weight_scale_2"),
    _TensorNames(
        NVFP4, "weight_packed", _BYTES, "weight_scale", _E4M3, "weight_global_scale", True
    ),
    _TensorNames(MXFP4, "weight", _BYTES, "scale", _E8M0),
    _TensorNames(MXFP4, "weight_packed", _BYTES, "weight_scale", _E8M0),
    _TensorNames(MXFP4, _BLOCKS, _BYTES, "scales", _E8M0),
    _TensorNames(INT4, "weight_packed", ("I32",), "weight_scale", FLOATS),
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

    @property
    def in_blocks(self) -> bool:
        return self.codes.endswith(_BLOCKS)

    @property
    def names(self) -> tuple[str, ...]:
        """Those that identify the weight. Workers that differ in activations may still pair."""
        return self.codes, self.scales, *([self.overall] if self.overall else [])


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
        return Packing(found, codes, scales, overall, divides, inputs if is_scale else None)

    def _convention(self, module: str) -> _TensorNames | None:
        """Returns the closest naming convention, so that an error can name the missing tensor."""

        def dtype(part: str) -> str | None:
            tensor = self.index.get(self.name_of(module, part))
            return None if tensor is None else tensor.dtype

        def closeness(convention: _TensorNames) -> tuple[bool, bool, bool]:
            scales = dtype(convention.scales)
            declared = self._declared(module, convention.format) is not None
            return scales in convention.scale_dtypes, declared, scales is not None

        possible = [each for each in _CONVENTIONS if dtype(each.codes) in each.code_dtypes]
        return max(possible, key=closeness, default=None)

    def _declared(self, module: str, kind: Format) -> Format | None:
        alike = [rule.format for rule in self.quantization.rules if rule.format.name == kind.name]
        if len(alike) > 1 and (own := self.quantization.format_of(module)) in alike:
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
    """Returns a scale's size in memory: as stored, except 16-bit ones that kernels widen."""
    widened = dtype == "F16" or (dtype == "BF16" and found.element != "int4")
    return 4 if widened else STORED_BYTES[dtype]
