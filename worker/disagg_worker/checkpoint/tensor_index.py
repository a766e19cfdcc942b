"""Where each tensor lies in a checkpoint's safetensors files, checked before any is read.

A file is a little-endian 8-byte length, a JSON header of that length, and the data. The header is
parsed here, as the safetensors library neither gives offsets nor names the tensor at fault.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.model_files import weight_files
from disagg_worker.checkpoint.interface import Shape

MAX_HEADER_BYTES = 100_000_000
STORED_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("BF16", "F16", "I16"), 2),
    **dict.fromkeys(("F32", "I32"), 4),
    **dict.fromkeys(("F64", "I64"), 8),
}
_LENGTH_BYTES = 8
_GIT_LFS_POINTER = b"version "


@dataclass(frozen=True, slots=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: Shape
    offset: int
    size_bytes: int

    @property
    def extent(self) -> tuple[int, int]:
        return self.offset, self.offset + self.size_bytes


def read_index(folder: Path) -> dict[str, StoredTensor]:
    index: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        for name, tensor in tensors_in(path):
            if name in index:
                raise ConfigError(
                    f"{folder}: tensor {name!r} is in both {index[name].path.name} and "
                    f"{path.name}; use the files of one checkpoint only"
                )
            index[name] = tensor
    return index


def is_all_zeros(tensor: StoredTensor) -> bool:
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            return not any(file.read(tensor.size_bytes))
    except OSError as error:
        raise ConfigError(f"cannot read {tensor.path}: {error.strerror}") from error


def tensors_in(path: Path) -> Iterator[tuple[str, StoredTensor]]:
    try:
        header, data_offset = _read_header(path)
        file_bytes = path.stat().st_size
        tensors = {name: _parse_entry(path, entry, data_offset) for name, entry in header.items()}
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(path, "it has no valid safetensors header") from error
    end = data_offset
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].extent):
        if tensor.dtype not in STORED_BYTES:
            raise ConfigError(
                f"{path}: tensor {name!r} is {tensor.dtype}; use a checkpoint whose tensors are "
                f"each one of: {', '.join(STORED_BYTES)}"
            )
        size_bytes = math.prod(tensor.shape) * STORED_BYTES[tensor.dtype]
        if (tensor.offset, tensor.size_bytes) != (end, size_bytes):
            raise damaged(path, f"the offsets of tensor {name!r} are wrong")
        end += size_bytes
        if end > file_bytes:
            raise damaged(path, f"it is truncated, within tensor {name!r}")
        yield name, tensor
    if end != file_bytes:
        raise damaged(path, "it goes on after its last tensor")


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    with path.open("rb") as file:
        start = file.read(_LENGTH_BYTES)
        if start == _GIT_LFS_POINTER:
            raise ConfigError(f"{path} is a Git LFS pointer; run `git lfs pull` to get the weights")
        length = int.from_bytes(start, "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError("the header is too long")
        header = dict(json.loads(file.read(length)))
    header.pop("__metadata__", None)
    return header, _LENGTH_BYTES + length


def _parse_entry(path: Path, entry: Any, data_offset: int) -> StoredTensor:
    shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise ValueError("sizes and offsets are whole numbers")
    return StoredTensor(path, str(entry["dtype"]), shape, data_offset + begin, end - begin)


def damaged(path: Path, how: str) -> ConfigError:
    return ConfigError(f"{path} is damaged: {how}; delete {path.resolve()} and download it again")
