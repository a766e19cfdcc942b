"""Embedding, RMSNorm, and the kernels that add or move activations (src/rowwise.h)."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.recorder import Activation, RecordingBackend, recorded
from disagg_worker.ops.interface import Norm, PackedWeight, TokenSet, require


class ElementwiseKernels(RecordingBackend):
    def embed(self, table: PackedWeight, batch: InputBatch, *, first: int = 0) -> Tensor:
        layout = self.recorder.matrix(table)
        known = layout.element in (native.Element.FLOAT, native.Element.BF16, native.Element.INT8)
        known &= not (layout.scale_element or layout.has_column_order)
        require(known, "an embedding cannot be quantized, except to int8 with a scale for each row")
        out = self.recorder.activation(table.columns, TokenSet.ALL)
        return self.recorder.record(native.Embed(layout, first, out.rows), out)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        source = recorded(x)
        out = self.recorder.activation(source.width, source.kind)
        operation = native.RmsNorm(source.rows, self.recorder.norm(norm, source.width), out.rows)
        return self.recorder.record(operation, out)

    def add_rms_norm(self, residual: Tensor, x: Tensor, norm: Norm) -> Tensor:
        total, term = recorded(residual), recorded(x)
        require((total.width, total.kind) == (term.width, term.kind), "terms must have one shape")
        self.recorder.add(native.Add(total.rows, term.rows, total.rows))
        return self.rms_norm(residual, norm)

    def qk_squares(self, qkv: Tensor, query_width: int, key_width: int) -> Tensor:
        source = recorded(qkv)
        fits = min(query_width, key_width) > 0 and query_width + key_width <= source.width
        require(fits, "queries and keys must fit in a row")
        out = self.recorder.activation(2, source.kind)
        operation = native.QkSquares(source.rows, query_width, key_width, out.rows)
        return self.recorder.record(operation, out)

    def qk_norm(
        self, qkv: Tensor, squares: Tensor, query_norm: Norm, key_norm: Norm, ranks: int
    ) -> Tensor:
        source, sums = recorded(qkv), recorded(squares)
        widths = len(query_norm.weight), len(key_norm.weight)
        fits = sum(widths) <= source.width and (sums.width, sums.kind) == (2, source.kind)
        require(fits, "the norms must be those of these rows")
        norms = map(self.recorder.norm, (query_norm, key_norm), widths)
        out = self.recorder.activation(source.width, source.kind)
        operation = native.QkNorm(source.rows, sums.rows, *norms, *widths, ranks, out.rows)
        return self.recorder.record(operation, out)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        left, right = recorded(x), recorded(y)
        require((left.width, left.kind) == (right.width, right.kind), "terms must have one shape")
        out = self.recorder.activation(left.width, left.kind)
        return self.recorder.record(native.Add(left.rows, right.rows, out.rows), out)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        sources = [recorded(part) for part in parts]
        require(len({source.kind for source in sources}) == 1, "parts must have the same rows")
        out = self.recorder.activation(sum(source.width for source in sources), sources[0].kind)
        column = 0
        for source in sources:
            self.recorder.add(native.CopyColumns(source.rows, out.rows, 0, column, source.width))
            column += source.width
        return cast(Tensor, out)

    def columns(self, x: Tensor, start: int, end: int) -> Tensor:
        source = recorded(x)
        require(
            0 <= start <= end <= source.width, f"{start}:{end} is outside {source.width} columns"
        )
        out = self.recorder.activation(end - start, source.kind)
        operation = native.CopyColumns(source.rows, out.rows, start, 0, out.width)
        return self.recorder.record(operation, out)

    def select_outputs(self, x: Tensor, batch: InputBatch) -> Tensor:
        return self._pick(_with_rows(x, TokenSet.ALL), TokenSet.OUTPUTS)

    def local_tokens(self, x: Tensor, batch: InputBatch) -> Tensor:
        return self._pick(_with_rows(x, TokenSet.ALL), TokenSet.LOCAL)

    def all_tokens(self, x: Tensor, batch: InputBatch) -> Tensor:
        return self._pick(_with_rows(x, TokenSet.LOCAL), TokenSet.ALL)

    def store_hidden(self, x: Tensor, states: Tensor) -> None:
        source, kept = _with_rows(x, TokenSet.ALL), self._kept(states, native.Subject.KEPT_ROWS)
        require(source.width == kept.width, f"{source.width} features are kept as {kept.width}")
        self.recorder.add(native.CopyColumns(source.rows, kept.rows, 0, 0, source.width))

    def load_hidden(self, states: Tensor, batch: InputBatch) -> Tensor:
        return self._pick(self._kept(states, native.Subject.FEATURE_ROWS), TokenSet.ALL)

    def _pick(self, source: Activation, kind: TokenSet) -> Tensor:
        out = self.recorder.activation(source.width, kind)
        return self.recorder.record(native.PickRows(source.rows, out.rows), out)

    def _kept(self, states: Tensor, limited: native.Subject) -> Activation:
        self.recorder.program.address(states)
        self.recorder.limit(limited, len(states))
        return Activation(states, TokenSet.ALL)


def _with_rows(x: Tensor, kind: TokenSet) -> Activation:
    source = recorded(x)
    require(source.kind == kind, f"expected {kind.name} rows, not {source.kind.name}")
    return source
