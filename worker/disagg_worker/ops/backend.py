"""How a device runs a forward function. Tuned kernels are further methods, named as in `Ops`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import Forward, InputBatch
from disagg_worker.ops.interface import TokenSet


class Backend:
    """Runs eagerly, with no tuned kernel. On the `meta` device it can pack a model of any size."""

    name = "reference"

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32):
        self.device = torch.device(device)
        # Of activations.
        self.dtype = dtype

    def compile(self, forward: Forward, *, max_tokens: int, max_outputs: int) -> Forward:
        """A result of the returned function is valid until its next call."""
        return forward

    def limit_threads(self, threads: int) -> None:
        """Leaves the other cores to neighbours, even in mid-step. Torch's kernels cannot."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates weights that are written later, as an adapter's are."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def run_torch(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        gives: TokenSet | None,
    ) -> Any:
        """Runs an operation's torch implementation."""
        return function(*args, **kwargs)

    def call(
        self,
        function: Callable[..., None],
        inputs: Sequence[Tensor],
        batch: InputBatch,
        *,
        width: int,
        rows: TokenSet | None = None,
        in_place: bool = False,
    ) -> Tensor:
        """Calls `function(*inputs, out)` in every pass, even with no rows. Collectives use it.

        `out` has `width` features, and the first input's rows and dtype unless `rows` is given.
        With `in_place`, a GPU may pass that input itself, which saves NCCL a copy."""
        if (
            in_place
            and not (x := inputs[0]).is_cpu
            and x.is_contiguous()
            and not x.storage_offset()
        ):
            out = x
        elif rows is None:
            out = inputs[0].new_empty((len(inputs[0]), width))
        else:
            count = len((batch.input_ids, batch.positions, batch.logits_indices)[rows])
            out = torch.empty(count, width, dtype=self.dtype, device=self.device)
        function(*(x.contiguous() for x in inputs), out)
        return out
