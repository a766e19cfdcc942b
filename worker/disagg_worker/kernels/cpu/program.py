"""A forward pass recorded as native operations over fixed buffers, and replayed in one call."""

import ctypes
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from disagg_worker.kernels.cpu import native
from disagg_worker.kernels.cpu.arena import Arena
from disagg_worker.kernels.interface import Batch


class Activation:
    """Stands for a tensor during recording. It is not one, so that a torch operation on it, which
    a replay would leave out, fails at once."""

    def __init__(self, buffer: Tensor, selected: bool) -> None:
        self.buffer = buffer
        self.selected = selected
        self.width = buffer.shape[1]
        self.rows = native.Rows(buffer.data_ptr(), self.width, selected)


class Program:
    def __init__(self, library: ctypes.CDLL, threads: int, max_rows: int, max_outputs: int) -> None:
        self._library = library
        self._max_rows, self._max_outputs = max_rows, max_outputs
        self._arena = Arena()
        self._spare: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)
        self._in_use: list[Tensor] = []
        self._handle = library.disagg_create(threads, max_rows, max_outputs)
        if not self._handle:
            raise MemoryError(f"cannot start {threads} threads; lower engine.threads")
        # Not at exit, when another thread may still be in the middle of a step.
        weakref.finalize(self, library.disagg_destroy, self._handle).atexit = False

    def activation(self, width: int, *, selected: bool) -> Activation:
        """Its buffer serves later operations once the forward function has let go of it."""
        height = self._max_outputs if selected else self._max_rows
        spare = self._spare[height, width]
        if not spare:
            memory = self._arena.allocate(height * width * torch.float32.itemsize)
            spare.append(memory.view(torch.float32).view(height, width))
            self.address(memory)
        activation = Activation(spare.pop(), selected)
        weakref.finalize(activation, spare.append, activation.buffer)
        return activation

    def address(self, tensor: Tensor) -> int:
        """Keeps `tensor` alive for as long as the program may read it."""
        self._in_use.append(tensor)
        return tensor.data_ptr()

    def add(self, operation: native.Operation) -> None:
        getattr(self._library, f"disagg_add_{type(operation).__name__}")(self._handle, operation)

    def run(self, batch: Batch) -> None:
        fields = (batch.tokens, batch.positions, batch.row_starts, batch.block_tables)
        arrays = [np.ascontiguousarray(a, np.int32) for a in (*fields, batch.output_rows)]
        rows, (sequences, table_width) = len(batch.tokens), batch.block_tables.shape
        if len(batch.positions) != rows or len(batch.row_starts) != sequences + 1:
            raise ValueError("the batch's arrays disagree about its size")
        sizes = (rows, sequences, table_width, len(batch.output_rows))
        described = native.Batch(*sizes, *(array.ctypes.data for array in arrays))
        problem = ctypes.c_char_p()
        self._library.disagg_run(self._handle, described, problem)
        if problem.value:
            raise ValueError(problem.value.decode())
