"""What the loader asks of a checkpoint. `weights.py` reads one.

Names are the checkpoint's own. A `shape` is that of the whole tensor, unpacked, and is checked.
`rows` and `columns` choose a rank's part, and nothing else is read.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

    from disagg_worker.ops.interface import KvScales, Weight

Shape: TypeAlias = tuple[int, ...]


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def matrix(
        self,
        module: str,
        shape: Shape,
        dtype: str,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Weight:
        """Loads a module's [out, in] weight, which stays packed if it is quantized."""

    def expert(
        self,
        name: str,
        index: int,
        shape: Shape,
        dtype: str,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Weight:
        """Loads one expert of an [expert, in, out] tensor, transposed to [out, in] and sharded."""

    def expert_rows(
        self,
        name: str,
        index: int,
        shape: Shape,
        dtype: str,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        """Loads one expert of an unquantized [expert, out, in] tensor."""

    def tensor(
        self,
        name: str,
        shape: Shape,
        dtype: str,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        """Loads an unquantized tensor."""

    def kv_scales(self, attention: str) -> KvScales | None:
        """Loads the FP8 KV cache's scales. None unless the cache is FP8 and they exist."""

    def are_equal(self, name: str, other: str) -> bool: ...
