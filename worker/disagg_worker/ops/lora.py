"""The LoRA weights of one fused linear layer, for each of a worker's adapter slots."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from disagg_worker.core.adapters import LoraLimits, padded_rank
from disagg_worker.ops.interface import require

if TYPE_CHECKING:
    from disagg_worker.ops.backend import Backend


class LoraPair(NamedTuple):
    """What an adapter adds to one projection: `scale * x @ a.T @ b.T`."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float


@dataclass(frozen=True, slots=True)
class LoraWeights:
    """A layer's parts, such as Q, K and V, each have their own pair and rank.

    An adapter fills the first rows of a part's room, so that a kernel reads one unbroken run of
    memory, no longer than its rank needs. The rows beyond may hold anything."""

    widths: tuple[int, ...]
    a: Tensor  # [slot, part, rank, in]
    b: Tensor  # [slot, rank * out]: one [rank, width] after another
    ranks: Tensor  # int32 [slot, part]: padded, and 0 for a part that the adapter leaves alone
    scales: Tensor  # float32 [slot, part]
    starts: Tensor  # int32 [part + 1]: each part's first output

    @classmethod
    def empty(
        cls,
        backend: Backend,
        dtype: torch.dtype,
        limits: LoraLimits,
        columns: int,
        widths: Sequence[int],
    ) -> Self:
        slots, parts, rank = limits.slots, len(widths), padded_rank(limits.max_rank)
        return cls(
            tuple(widths),
            a=backend.zeros((slots, parts, rank, columns), dtype),
            b=backend.zeros((slots, rank * sum(widths)), dtype),
            ranks=backend.zeros((slots, parts), torch.int32),
            scales=backend.zeros((slots, parts), torch.float32),
            starts=torch.tensor([0, *accumulate(widths)], dtype=torch.int32).to(backend.device),
        )

    def check(self, inputs: int, outputs: int) -> None:
        """Raises ValueError unless it is for a layer of that shape."""
        fits = (inputs, outputs) == (self.a.shape[3], sum(self.widths))
        require(fits, f"the adapters are not for a layer from {inputs} to {outputs} features")

    def part(self, slot: int, part: int, rank: int) -> tuple[Tensor, Tensor]:
        """Views of A, and of B transposed."""
        start, width = self.a.shape[2] * sum(self.widths[:part]), self.widths[part]
        return self.a[slot, part, :rank], self.b[slot, start:][: rank * width].view(rank, width)

    def writes(
        self, slot: int, pairs: Sequence[LoraPair | None]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the copies that fill a slot, each as a place and its values."""
        ranks = [padded_rank(len(pair.a)) if pair else 0 for pair in pairs]
        for part, (pair, rank) in enumerate(zip(pairs, ranks, strict=True)):
            if pair:
                places = self.part(slot, part, rank)
                for place, values in zip(places, (pair.a, pair.b.T), strict=True):
                    padded = pad(values.to(place.dtype), (0, 0, 0, rank - len(values)))
                    yield place, padded.contiguous()
        yield self.ranks[slot], torch.tensor(ranks, dtype=torch.int32)
        yield self.scales[slot], torch.tensor([pair.scale if pair else 0.0 for pair in pairs])
