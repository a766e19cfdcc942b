"""A forward pass as native operations over fixed buffers, which runs in one call."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.cpu import native
from disagg_worker.ops.interface import TokenSet


@dataclass
class CurrentPass:
    """What callbacks share with `run`. It is apart from the program, so that no reference cycle
    keeps the program's threads alive."""

    batch: InputBatch | None = None
    counts: Sequence[int] = ()  # For each `TokenSet`.
    failure: BaseException | None = None


class NativeProgram:
    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library = library
        self._in_use: list[object] = []
        self.current = CurrentPass()
        self._handle = library.disagg_create(threads)
        if not self._handle:
            raise MemoryError(f"cannot start {threads} threads; lower engine.threads")
        # Not at exit, when another thread may still be in the middle of a step.
        weakref.finalize(self, library.disagg_destroy, self._handle).atexit = False

    def address(self, tensor: Tensor) -> int:
        """Keeps `tensor` alive for as long as the program may read it."""
        self._in_use.append(tensor)
        return tensor.data_ptr()

    def view(self, buffer: Tensor, kind: TokenSet) -> Callable[[], Tensor]:
        """Gives the rows of `buffer` that the latest batch fills."""
        values, current = buffer.numpy(), self.current  # Slicing in torch would give up the GIL.
        return lambda: torch.from_numpy(values[: current.counts[kind]])

    def add(self, operation: ctypes.Structure) -> None:
        add = getattr(self._library, f"disagg_add_{type(operation).__name__}")
        size = ctypes.c_int64(ctypes.sizeof(operation))
        self._raise_for(add(ctypes.c_void_p(self._handle), ctypes.byref(operation), size))

    def add_call(self, function: Callable[[], None]) -> None:
        current = self.current

        def succeeds() -> bool:
            try:
                function()
            except BaseException as error:  # ctypes would print it and carry on.
                current.failure = error
                return False
            return True

        self._in_use.append(callback := native.Callback(succeeds))
        self.add(native.Call(callback))

    def run(self, batch: InputBatch) -> None:
        tables = batch.block_tables
        lists = (batch.input_ids, batch.logits_indices, batch.hidden_indices, batch.positions)
        tensors = (*lists, batch.query_start_loc, tables)
        tokens, outputs, hidden, local, starts, _ = (tensor.numel() for tensor in tensors)
        groups, sequences, table_width = tables.shape
        if hidden != tokens or starts != sequences + 1:
            raise ValueError("the batch's tensors disagree about its size")
        if not all(each.dtype == torch.int32 and each.is_contiguous() for each in tensors):
            raise ValueError("the batch's tensors must be contiguous int32")
        self.current.batch, self.current.counts = batch, (tokens, local, outputs)
        sizes = (
            tokens,
            local,
            outputs,
            *batch.first_local.tolist(),
            groups,
            sequences,
            table_width,
        )
        described = native.Batch(*sizes, *(tensor.data_ptr() for tensor in tensors))
        if (adapters := batch.adapters) is not None:
            if (adapters.dtype, adapters.shape) != (torch.int32, (tokens,)):
                raise ValueError("the batch must have an int32 adapter for each token")
            described.adapters = adapters.data_ptr()
        problem = ctypes.c_char_p()
        self._raise_for(self._library.disagg_run(self._handle, described, problem))
        if problem.value:
            raise ValueError(problem.value.decode())

    def _raise_for(self, status: int) -> None:
        if status == native.Status.OUT_OF_MEMORY:
            raise MemoryError("the cpu kernels ran out of memory")
        if status == native.Status.OTHER_VERSION:
            raise RuntimeError("the cpu kernels were built from other source; reinstall disagg")
        if status == native.Status.CALL_FAILED:
            failure, self.current.failure = self.current.failure, None
            raise failure or RuntimeError("a call from the cpu kernels was interrupted")
