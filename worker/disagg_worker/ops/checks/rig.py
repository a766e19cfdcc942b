"""Runs a check on a kernel and on torch, with the same random inputs, and compares them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import AttentionWindow
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.ops.interface import (
    KVCache,
    TokenSet,
)
from disagg_worker.ops.noise import Noise

if TYPE_CHECKING:
    from disagg_worker.ops.table import Ops

# The largest error, as a share of the largest value: a few roundings of the coarsest dtype in use.
TOLERANCES = {
    torch.float32: 5e-5,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.float8_e4m3fn: 0.13,
}


class Check(NamedTuple):
    run: Callable[..., Iterator[Tensor]]
    # Of the weights or the cache.
    dtype: torch.dtype = torch.float32
    sizes: tuple[Hashable, ...] = ()
    # For an operation that rounds more coarsely than its dtypes say.
    tolerance: float = 0.0

    def compare(self, tuned: Ops, reference: Ops) -> str | None:
        """Returns what is wrong, if anything."""
        activations = tuned.backend.dtype
        limit = max(TOLERANCES[activations], TOLERANCES[self.dtype], self.tolerance)
        rigs = (Rig(ops, self.dtype, activations) for ops in (tuned, reference))
        for actual, expected in zip(*(self.run(rig, *self.sizes) for rig in rigs), strict=True):
            difference = (actual.cpu().float() - expected.float()).abs().max()
            error = float(difference / expected.float().abs().max())
            if not error <= (limit if expected.is_floating_point() else 0):  # NaN fails too.
                return f"its result is {error:.1e} from torch's, and the limit is {limit:.0e}"
        return None

    def __str__(self) -> str:
        return ", ".join(map(str, (self.dtype, *self.sizes)))


class Rig(Noise):
    """Draws the same inputs for both sides, and runs a function of them."""

    def __init__(self, ops: Ops, dtype: torch.dtype, activations: torch.dtype) -> None:
        super().__init__(dtype, ops.device)
        self.ops, self.dtype, self._activations = ops, dtype, activations

    def run(
        self,
        forward: Callable[..., Tensor],
        seqs: Sequence[ScheduledSeq],
        *inputs: int | Tensor,
        decode_query_len: int = 1,
    ) -> Tensor:
        """Calls `forward(batch, *activations)`. A number gives a random one of that width."""
        batch = InputBatch.from_seqs(seqs)
        tokens = len(batch.input_ids)
        given = [x if isinstance(x, Tensor) else self.floats(tokens, x) for x in inputs]

        def feed(batch: InputBatch, x: Tensor) -> Tensor:
            def fill(out: Tensor) -> None:
                out.copy_(x.to(self._activations))

            return self.ops.call(fill, [], batch, width=x.shape[1], rows=TokenSet.ALL)

        compiled = self.ops.compile(
            lambda batch: forward(batch, *(feed(batch, x) for x in given)), tokens, decode_query_len
        )
        return compiled(batch).clone()

    def activations(self, *shape: int) -> Tensor:
        """For an operation that is never recorded, and so needs no `run`."""
        return self.floats(*shape).to(self._activations).to(self.ops.backend.dtype)

    def cache(self, tokens: int, block_shape: Sequence[int], window: int | None) -> KVCache:
        """Its values have a trend, so that a wrongly weighted KV split shows in the result."""
        data = self.floats(blocks := ceil_div(tokens, block_shape[2]) + 2, *block_shape)
        data[:, -1] += torch.linspace(-1, 1, blocks).to(data)[:, None, None, None]
        # As in a pool, each block has other layers' entries beside this one's.
        pool = torch.zeros(blocks, 2, *block_shape, dtype=self.dtype, device=data.device)
        pool[:, 1] = data.to(self.dtype)
        return KVCache(pool[:, 1], attention_window=AttentionWindow(window))


def prompt(tokens: int) -> list[ScheduledSeq]:
    return [ScheduledSeq(range(tokens), 0, [[0]])]


def two_seqs(context: int, tokens: int, block_size: int) -> list[ScheduledSeq]:
    """One after a context, in blocks out of order, and one from the start."""
    table = range(ceil_div(context + tokens, block_size), 0, -1)
    return [ScheduledSeq([0] * tokens, context, [table]), ScheduledSeq([0] * 5, 0, [[0]])]


def of_cache(run: Callable[..., Iterator[Tensor]], cache: KVCache, *sizes: Hashable) -> Check:
    return Check(run, cache.data.dtype, (cache.data.shape[1:], *sizes))
