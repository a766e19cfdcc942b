"""Loads the library and mirrors the plain structs of its C interface (src/step.h and the rest)."""

import ctypes
from ctypes import POINTER, Structure, c_bool, c_char_p, c_float, c_int, c_int64, c_void_p
from enum import IntEnum
from pathlib import Path

from disagg_worker.ops.cpu.build import PATH_FLAGS, library_file


def fields(names: str, kind: type) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Status(IntEnum):
    OK = 0
    OUT_OF_MEMORY = 1
    CALL_FAILED = 2
    OTHER_VERSION = 3


class Element(IntEnum):
    NONE = 0
    FLOAT = 1
    BF16 = 2
    E4M3 = 3
    E2M1 = 4
    INT4 = 5
    E8M0 = 6
    INT8 = 7
    FLOAT16 = 8


class Subject(IntEnum):
    """What a `Bound` limits."""

    TOKENS = 0
    POSITIONS = 1
    KEPT_ROWS = 2
    FEATURE_ROWS = 3
    OTHERS_ROWS = 4


SCORES = ("softmax", "sigmoid", "sqrt_softplus")
Callback = ctypes.CFUNCTYPE(c_bool)


class Batch(Structure):
    _fields_ = (
        *fields("rows own_rows outputs first_own_row groups sequences table_width", c_int64),
        *fields("tokens output_rows feature_rows positions row_starts block_tables", c_void_p),
        ("adapters", c_void_p),
    )


class Rows(Structure):
    _fields_ = (("data", c_void_p), *fields("width kind", c_int64))


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields("rows columns gated inputs element scale_element group", c_int64),
        *fields("has_zero_points has_column_order may_round_inputs", c_int64),
    )


class Source(Structure):
    _fields_ = fields("data group_scales zero_points row_scales column_order", c_void_p)


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class Rope(Structure):
    _fields_ = (*fields("cos sin", c_void_p), ("half", c_int64))


class Retention(Structure):
    _fields_ = fields("window chunked", c_int64)


class Cache(Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields("block_stride heads block_rows width element group", c_int64),
        ("attention_window", Retention),
        *fields("key_scale value_scale", c_float),
    )


# ---- Checks of a batch ----


class ShapeBound(Structure):
    _fields_ = fields("max_rows max_outputs", c_int64)


class Bound(Structure):
    _fields_ = fields("subject limit", c_int64)


class TableBound(Structure):
    _fields_ = (*fields("group blocks block_tokens", c_int64), ("attention_window", Retention))


# ---- Operations ----


class Call(Structure):
    _fields_ = (("function", Callback),)


class Embed(Structure):
    _fields_ = (("table", Matrix), ("first", c_int64), ("out", Rows))


class RmsNorm(Structure):
    _fields_ = (("x", Rows), ("norm", Norm), ("out", Rows))


class QkSquares(Structure):
    _fields_ = (("qkv", Rows), *fields("queries keys", c_int64), ("out", Rows))


class QkNorm(Structure):
    _fields_ = (
        *fields("qkv squares", Rows),
        *fields("query_norm key_norm", Norm),
        *fields("queries keys ranks", c_int64),
        ("out", Rows),
    )


class Add(Structure):
    _fields_ = fields("x y out", Rows)


class CopyColumns(Structure):
    _fields_ = (*fields("x out", Rows), *fields("start to width", c_int64))


class PickRows(Structure):
    _fields_ = fields("x out", Rows)


class Linear(Structure):
    _fields_ = (
        ("x", Rows),
        ("weight", Matrix),
        ("heads", c_int64),
        ("bias", c_void_p),
        ("limit", c_float),
        *fields("add out", Rows),
        ("alpha", c_float),
    )


class Route(Structure):
    _fields_ = (
        ("scores", Rows),
        ("score", c_int64),
        *fields("bias by_token", c_void_p),
        *fields("groups kept_groups normalize", c_int64),
        ("scale", c_float),
        ("routes", Rows),
    )


class Experts(Structure):
    _fields_ = (
        *fields("x routes", Rows),
        *fields("gate_up down", Matrix),
        *fields("first count weigh_input", c_int64),
        ("limit", c_float),
        *fields("add out", Rows),
        *fields("gate_up_bias down_bias", c_void_p),
        ("alpha", c_float),
    )


class RopeAndCache(Structure):
    _fields_ = (
        ("qkv", Rows),
        ("rope", Rope),
        *fields("query_norm key_norm", Norm),
        ("query_scales", c_void_p),
        ("cache", Cache),
        ("queries", Rows),
    )


class LatentRopeAndCache(Structure):
    _fields_ = (
        *fields("latent_queries rope_queries kv", Rows),
        ("norm", Norm),
        ("rope", Rope),
        ("cache", Cache),
        ("queries", Rows),
    )


class Attention(Structure):
    _fields_ = (
        ("queries", Rows),
        ("cache", Cache),
        *fields("value_offset value_width", c_int64),
        ("scale", c_float),
        ("out", Rows),
        ("sinks", c_void_p),
    )


def load_library(file: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(file))

    def declare(name: str, result: object, *arguments: type) -> None:
        function = getattr(library, f"disagg_{name}")
        function.restype, function.argtypes = result, arguments

    declare("supports", c_bool, c_char_p)
    declare("packed_bytes", c_int64, POINTER(Matrix))
    declare("pack", None, POINTER(Matrix), c_int64, POINTER(Source), POINTER(Source))
    declare("create", c_void_p, c_int64)
    declare("limit_threads", None, c_int64)
    declare("destroy", None, c_void_p)
    declare("run", c_int, c_void_p, POINTER(Batch), POINTER(c_char_p))
    return library


def usable_paths() -> list[str]:
    """The instruction sets that were built and that this CPU has, fastest first."""
    built = [path for path in PATH_FLAGS if library_file(path).exists()]
    if "portable" not in built:
        return []
    portable = load_library(library_file("portable"))
    return [path for path in built if portable.disagg_supports(path.encode())]
