"""Loads the library and mirrors the plain structs of its C interface (src/step.h and the rest)."""

import ctypes
from ctypes import POINTER, Structure, c_bool, c_char_p, c_float, c_int64, c_void_p
from pathlib import Path
from typing import get_args

from disagg_worker.kernels.cpu.build import PATH_FLAGS, library_file


def _fields(names: str, kind: type) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Batch(Structure):
    _fields_ = (
        *_fields("rows sequences table_width outputs", c_int64),
        *_fields("tokens positions row_starts block_tables output_rows", c_void_p),
    )


class Rows(Structure):
    _fields_ = (("data", c_void_p), *_fields("width selected", c_int64))


class Matrix(Structure):
    _fields_ = (("words", c_void_p), *_fields("rows columns is_bf16 gated", c_int64))


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class Cache(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields("blocks block_stride heads block_tokens head_dim is_bf16", c_int64),
    )


class Embed(Structure):
    _fields_ = (("table", Matrix), ("out", Rows))


class RmsNorm(Structure):
    _fields_ = (("x", Rows), ("norm", Norm), ("out", Rows))


class Linear(Structure):
    _fields_ = (
        ("x", Rows),
        ("weight", Matrix),
        ("bias", c_void_p),
        *_fields("add scratch out", Rows),
    )


class RopeAndCache(Structure):
    _fields_ = (
        ("qkv", Rows),
        *_fields("cos sin", c_void_p),
        ("positions", c_int64),
        *_fields("query_norm key_norm", Norm),
        ("cache", Cache),
        ("queries", Rows),
    )


class Attention(Structure):
    _fields_ = (("queries", Rows), ("cache", Cache), ("scale", c_float), ("out", Rows))


class SelectOutputs(Structure):
    _fields_ = (("x", Rows), ("out", Rows))


Operation = Embed | RmsNorm | Linear | RopeAndCache | Attention | SelectOutputs


def _raise_if_out_of_memory(status: int) -> None:
    if status:
        raise MemoryError("the cpu kernels ran out of memory")


def load_library(file: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(file))

    def declare(name: str, result: object, *arguments: type) -> None:
        function = getattr(library, f"disagg_{name}")
        function.restype, function.argtypes = result, arguments

    declare("supports", c_bool, c_char_p)
    declare("max_head_dim", c_int64)
    declare("packed_bytes", c_int64, POINTER(Matrix))
    declare("pack", None, POINTER(Matrix), c_void_p, c_void_p)
    declare("create", c_void_p, c_int64, c_int64, c_int64)
    declare("destroy", None, c_void_p)
    declare("run", _raise_if_out_of_memory, c_void_p, POINTER(Batch), POINTER(c_char_p))
    for operation in get_args(Operation):
        declare(f"add_{operation.__name__}", _raise_if_out_of_memory, c_void_p, POINTER(operation))
    return library


def usable_paths() -> list[str]:
    """The instruction sets that were built and that this CPU has, fastest first."""
    built = [path for path in PATH_FLAGS if library_file(path).exists()]
    if "portable" not in built:
        return []
    portable = load_library(library_file("portable"))
    return [path for path in built if portable.disagg_supports(path.encode())]
