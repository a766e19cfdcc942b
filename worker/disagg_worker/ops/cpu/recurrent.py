"""Checks and records the delta rule and the gates. The structs mirror those of src/recurrent.h."""

from ctypes import Structure, c_float, c_int64, c_void_p

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import STATE_TOKENS
from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.native import fields
from disagg_worker.ops.cpu.recorder import RecordingBackend, recorded
from disagg_worker.ops.interface import Norm, require
from disagg_worker.ops.recurrent import L2_EPSILON, DeltaRule


class GatedDeltaRule(Structure):
    _fields_ = (
        *fields("qkv gates out", native.Rows),
        *fields("key_heads group key_dim value_dim taps", c_int64),
        *fields("filters log_rates step_biases inputs states", c_void_p),
        *fields("input_stride state_stride blocks block_tokens cache_group", c_int64),
        ("epsilon", c_float),
    )


class GatedHeadNorm(Structure):
    _fields_ = (
        *fields("x gate", native.Rows),
        ("norm", native.Norm),
        ("head_dim", c_int64),
        ("out", native.Rows),
    )


class SigmoidGate(Structure):
    _fields_ = fields("x gate add out", native.Rows)


class RecurrentKernels(RecordingBackend):
    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, rule: DeltaRule, batch: InputBatch
    ) -> Tensor:
        recorder, shape = self.recorder, rule.shape
        source, gating = recorder.own(qkv), recorder.own(gates)
        rule.check(source.width, gating.width)
        out = recorder.activation(shape.widths[2], source.kind)
        filters = torch.cat([f.view(shape.key_heads, -1, shape.taps) for f in rule.filters], 1).mT
        caches = rule.inputs.data, rule.states.data
        operation = GatedDeltaRule(
            *(source.rows, gating.rows, out.rows, *shape),
            *(recorder.floats(t, *t.shape) for t in (filters, rule.log_rates, rule.step_biases)),
            *map(recorder.program.address, caches),
            *(cache.stride(0) for cache in caches),
            *(len(caches[0]), STATE_TOKENS, rule.states.group, L2_EPSILON),
        )
        return recorder.record(operation, out)

    def gated_head_norm(self, x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        source, gating, size = recorded(x), recorded(gate), len(norm.weight)
        alike = (source.width, source.kind) == (gating.width, gating.kind)
        require(alike and source.width % size == 0, "each whole head needs a gate")
        out = self.recorder.activation(source.width, source.kind)
        weights = self.recorder.norm(norm, size)
        operation = GatedHeadNorm(source.rows, gating.rows, weights, size, out.rows)
        return self.recorder.record(operation, out)

    def sigmoid_gate(self, x: Tensor, gate: Tensor, *, add: Tensor | None = None) -> Tensor:
        source, gating = recorded(x), recorded(gate)
        term = source if add is None else recorded(add)
        fits = gating.width in (1, source.width) and term.width == source.width
        require(fits and source.kind == gating.kind == term.kind, "terms must have one shape")
        out = self.recorder.activation(source.width, source.kind)
        added = native.Rows() if add is None else term.rows
        return self.recorder.record(SigmoidGate(source.rows, gating.rows, added, out.rows), out)
