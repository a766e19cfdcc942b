"""Linear layers (src/linear.h), and MoE routing and experts (src/experts.h)."""

import math

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.recorder import Activation, RecordingBackend, recorded
from disagg_worker.ops.interface import (
    BiasedExperts,
    MoEGate,
    PackedExperts,
    PackedWeight,
    TokenSet,
    require,
)


class LinearKernels(RecordingBackend):
    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        bias: Tensor | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        return self._linear(x, self.recorder.matrix(weight), bias=bias, add=add)

    def gated_linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        bias: Tensor | None = None,
        limit: float | None = None,
    ) -> Tensor:
        return self._linear(x, self.recorder.matrix(weight, gated=True), bias=bias, limit=limit)

    def head_linear(self, x: Tensor, weights: PackedWeight) -> Tensor:
        return self._linear(x, self.recorder.matrix(weights, count=weights.count), weights.count)

    def moe(
        self,
        x: Tensor,
        logits: Tensor,
        gate: MoEGate,
        experts: PackedExperts,
        batch: InputBatch,
        *,
        weigh_input: bool = False,
        limit: float | None = None,
        biased: BiasedExperts | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        routes = self._route(recorded(logits), gate)
        source, count = recorded(x), experts.down.count
        gate_up = self.recorder.matrix(experts.gate_up, gated=True, count=count)
        down = self.recorder.matrix(experts.down, count=count)
        fits = source.width == gate_up.inputs == down.rows and gate_up.rows == down.inputs
        require(fits, f"these experts do not take and give {source.width} features")
        require(routes.kind == source.kind, "the routes are those of other rows")
        out = self.recorder.activation(source.width, source.kind)
        operation = native.Experts(
            x=source.rows,
            routes=routes.rows,
            gate_up=gate_up,
            down=down,
            first=experts.first,
            count=count,
            weigh_input=weigh_input,
            limit=math.inf if limit is None else limit,
            add=_term(add, out),
            out=out.rows,
        )
        if biased:
            require(biased.alpha > 0, "SwiGLU's alpha must be positive")
            apart = torch.unflatten(biased.gate_up, 1, (-1, 2)).mT
            operation.gate_up_bias = self.recorder.floats(apart, count, 2, gate_up.rows)
            operation.alpha = biased.alpha
            if biased.down is not None:
                operation.down_bias = self.recorder.floats(biased.down, count, down.rows)
        return self.recorder.record(operation, out)

    def _route(self, scores: Activation, gate: MoEGate) -> Activation:
        """Gives an int32 expert and a float32 weight for each of the top k."""
        size, rest = divmod(scores.width, gate.groups)
        possible = not rest and 0 < gate.kept_groups <= gate.groups
        possible &= 0 < gate.top_k <= size * gate.kept_groups
        require(possible, f"the router's groups cannot give {gate.top_k} of {scores.width} experts")
        choices = self.recorder.activation(2 * gate.top_k, scores.kind)
        operation = native.Route(
            scores=scores.rows,
            score=native.SCORES.index(gate.score),
            groups=gate.groups,
            kept_groups=gate.kept_groups,
            normalize=gate.normalize,
            scale=gate.scale,
            routes=choices.rows,
        )
        if gate.bias is not None:
            operation.bias = self.recorder.floats(gate.bias, scores.width)
        if gate.by_token is not None:
            operation.by_token = self._by_token(gate.by_token, gate.top_k, scores)
        self.recorder.add(operation)
        return choices

    def _linear(
        self,
        x: Tensor,
        weight: native.Matrix,
        heads: int = 1,
        *,
        bias: Tensor | None = None,
        limit: float | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        source, columns = recorded(x), heads * weight.inputs
        require(source.width == columns, f"{source.width} features meet {columns} columns")
        out = self.recorder.activation(heads * weight.rows, source.kind)
        operation = native.Linear(source.rows, weight, heads, add=_term(add, out), out=out.rows)
        operation.limit = math.inf if limit is None else limit
        if bias is not None:
            shape = (2, out.width) if weight.gated else (out.width,)
            operation.bias = self.recorder.floats(bias, *shape)
        return self.recorder.record(operation, out)

    def _by_token(self, table: Tensor, top_k: int, scores: Activation) -> int:
        require(scores.kind == TokenSet.ALL, "a router that picks by token needs ALL rows")
        fits = table.dtype == torch.int32 and table.shape[1:] == (top_k,)
        require(fits, f"`by_token` must be int32 [vocabulary, {top_k}]")
        known = bool(((table >= 0) & (table < scores.width)).all())
        require(known, f"`by_token` names an expert that is not one of the {scores.width}")
        self.recorder.limit(native.Subject.TOKENS, len(table))
        return self.recorder.program.address(table.contiguous())


def _term(add: Tensor | None, out: Activation) -> native.Rows:
    if add is None:
        return native.Rows()
    term = recorded(add)
    alike = (term.width, term.kind) == (out.width, out.kind)
    require(alike, "`add` must have the shape of the result")
    return term.rows
