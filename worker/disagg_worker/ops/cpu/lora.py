"""LoRA's term, and the activation that follows it in a gated MLP (src/lora.h)."""

import math
from ctypes import Structure, c_float, c_int64, c_void_p
from functools import cached_property

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.arena import Arena
from disagg_worker.ops.cpu.recorder import ELEMENTS, RecordingBackend, recorded
from disagg_worker.ops.interface import TokenSet, require
from disagg_worker.ops.lora import LoraWeights


class AddLora(Structure):
    _fields_ = (
        *native.fields("x out", native.Rows),
        *native.fields("a b ranks scales starts", c_void_p),
        *native.fields("slots parts max_rank element", c_int64),
    )


class AdapterBound(Structure):
    _fields_ = (("slots", c_int64),)


class SiluAndMul(Structure):
    _fields_ = (*native.fields("x out", native.Rows), ("limit", c_float))


class LoraKernels(RecordingBackend):
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._adapters.allocate(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def add_lora(
        self, x: Tensor, out: Tensor, weights: LoraWeights, batch: InputBatch, rows: TokenSet
    ) -> Tensor:
        source, total = recorded(x), recorded(out)
        weights.check(source.width, total.width)
        require(source.kind == total.kind == rows, f"expected {rows.name} rows")
        require(weights.a.dtype in (torch.float32, torch.bfloat16), "adapters cannot be that dtype")
        slots, parts, max_rank, _ = weights.a.shape
        self.recorder.check(AdapterBound(slots))
        tensors = (weights.a, weights.b, weights.ranks, weights.scales, weights.starts)
        addresses = map(self.recorder.program.address, tensors)
        sizes = (slots, parts, max_rank, ELEMENTS[weights.a.dtype])
        return self.recorder.record(AddLora(source.rows, total.rows, *addresses, *sizes), total)

    def silu_and_mul(self, gate_up: Tensor, limit: float | None) -> Tensor:
        source = recorded(gate_up)
        require(source.width % 2 == 0, "each gate needs its value")
        out = self.recorder.activation(source.width // 2, source.kind)
        operation = SiluAndMul(source.rows, out.rows, math.inf if limit is None else limit)
        return self.recorder.record(operation, out)

    @cached_property
    def _adapters(self) -> Arena:
        return Arena()
