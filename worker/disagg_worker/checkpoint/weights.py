"""Reads tensors one at a time, and takes a digest of every byte that it reads."""

import mmap
from collections.abc import Callable, Mapping

import torch
import xxhash
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_api.model_files import format_bytes
from disagg_worker.checkpoint.tensor_index import StoredTensor, damaged

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_PROGRESS_STEPS = 10


class Weights:
    def __init__(self, index: Mapping[str, StoredTensor], progress: Callable[[str], None]) -> None:
        self._index = index
        self._progress = progress
        self._total_bytes = sum(tensor.size_bytes for tensor in index.values())
        self._read_bytes = 0
        self._digests: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        stored, data = self._index[name], self._read_data(name)
        self._digests[name] = _digest(stored, data)
        return torch.frombuffer(data, dtype=_DTYPES[stored.dtype]).view(stored.shape).to(dtype)

    def are_equal(self, name: str, already_read: str) -> bool:
        return _digest(self._index[name], self._read_data(name)) == self._digests[already_read]

    def digest(self) -> str:
        """Of the tensors read so far. Which file held each makes no difference."""
        return xxhash.xxh3_128_hexdigest(repr(sorted(self._digests.items())).encode())

    def _read_data(self, name: str) -> mmap.mmap:
        stored = self._index[name]
        # Not the heap, which would keep the space once the tensor has been packed and dropped.
        data = mmap.mmap(-1, stored.size_bytes, flags=mmap.MAP_PRIVATE)
        try:
            with stored.path.open("rb") as file:
                file.seek(stored.offset)
                if file.readinto(data) != stored.size_bytes:
                    raise damaged(stored.path, f"it is truncated, within tensor {name!r}")
        except OSError as error:
            raise ConfigError(f"cannot read {stored.path}: {error.strerror}") from error
        self._advance(stored.size_bytes)
        return data

    def _advance(self, size_bytes: int) -> None:
        before, total = self._read_bytes, self._total_bytes
        self._read_bytes += size_bytes
        if self._read_bytes * _PROGRESS_STEPS // total > before * _PROGRESS_STEPS // total:
            done = format_bytes(self._read_bytes)
            self._progress(f"loading weights: {done} of {format_bytes(total)}")


def _digest(stored: StoredTensor, data: mmap.mmap) -> str:
    return f"{stored.dtype}:{xxhash.xxh3_128_hexdigest(memoryview(data))}"
