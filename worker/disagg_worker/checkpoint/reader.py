"""Reads tensors, or rectangles of them, holding at most one slab beyond what was asked for.

Files are read and not mapped, so one that is cut short or lost gives an error and not a signal.
"""

import math
import mmap
from collections.abc import Callable, Mapping

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_worker.checkpoint.tensor_index import STORED_BYTES, StoredTensor, damaged

SLAB_BYTES = 1 << 20
_HEAP_BYTES = 64 << 10
_DTYPES = {
    **dict.fromkeys(("U8", "I8", "F8_E8M0"), torch.uint8),
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}

Bytes = NDArray[np.uint8]


class Reader:
    def __init__(self, index: Mapping[str, StoredTensor], on_read: Callable[[int], None]) -> None:
        self._index = index
        self._on_read = on_read
        # Digests of tensors that were read whole, which saves reading them again.
        self._digests: dict[str, int] = {}

    def rows(self, name: str, rows: range | None = None) -> Tensor:
        """Reads a slice of the first axis. A scalar has one row."""
        stored = self._index[name]
        count, *rest = stored.shape or (1,)
        rows = range(count) if rows is None else rows
        row_bytes = math.prod(rest) * STORED_BYTES[stored.dtype]
        data = self._read(name, rows, row_bytes, range(row_bytes))
        return _typed(data, stored).view(len(rows), *rest)

    def rectangle(self, name: str, rows: range, columns: range, *, axes: int = 1) -> Tensor:
        """Reads a 2-D slice. The last `axes` are flattened into columns, and the rest into rows."""
        stored = self._index[name]
        size = STORED_BYTES[stored.dtype]
        cut = range(columns.start * size, columns.stop * size)
        data = self._read(name, rows, math.prod(stored.shape[-axes:]) * size, cut)
        return _typed(data, stored).view(len(rows), len(columns))

    def digest(self, name: str) -> int:
        """Hashes a tensor's dtype and bytes, whichever file holds it."""
        if name not in self._digests:
            stored = self._index[name]
            digest, slab = xxhash.xxh3_128(stored.dtype.encode()), _allocate(SLAB_BYTES)
            for start in range(0, stored.size_bytes, SLAB_BYTES):
                digest.update(self._fill(name, start, slab[: stored.size_bytes - start]).data)
            self._digests[name] = digest.intdigest()
        return self._digests[name]

    def _read(self, name: str, rows: range, row_bytes: int, cut: range) -> Bytes:
        stored, data = self._index[name], _allocate(len(rows) * len(cut))
        out = data.reshape(len(rows), len(cut))
        if len(cut) == row_bytes:
            self._fill(name, rows.start * row_bytes, data)
            if data.size == stored.size_bytes:
                digest = xxhash.xxh3_128(stored.dtype.encode())
                digest.update(data.data)
                self._digests[name] = digest.intdigest()
            return out
        step = max(1, min(len(rows), SLAB_BYTES // row_bytes))
        slab = _allocate(step * row_bytes)
        for first in range(0, len(rows), step):
            part = out[first : first + step]
            whole = self._fill(name, rows[first] * row_bytes, slab[: len(part) * row_bytes])
            part[:] = whole.reshape(-1, row_bytes)[:, cut.start : cut.stop]
        return out

    def _fill(self, name: str, start: int, data: Bytes) -> Bytes:
        stored = self._index[name]
        assert start + data.size <= stored.size_bytes
        try:
            with stored.path.open("rb") as file:
                file.seek(stored.offset + start)
                if file.readinto(data.data) != data.size:
                    raise damaged(stored.path, f"it is truncated, within tensor {name!r}")
        except OSError as error:
            raise ConfigError(f"cannot read {stored.path}: {error.strerror}") from error
        self._on_read(data.size)
        return data


def covering(part: range, size: int) -> range:
    """The blocks of that size that hold `part`."""
    return range(part.start // size, ceil_div(part.stop, size))


def _allocate(size_bytes: int) -> Bytes:
    if size_bytes < _HEAP_BYTES:
        return np.empty(size_bytes, np.uint8)
    # An mmap, since the heap would keep the space after the tensor is packed and dropped.
    return np.frombuffer(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE), np.uint8)


def _typed(data: Bytes, stored: StoredTensor) -> Tensor:
    dtype = _DTYPES[stored.dtype]
    return torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)
