"""Runs DeepSeek-V4's kernels against the reference, at the sizes that a model uses.

Each operation starts from what the device computed before it, so that a rounding which changes a
pick cannot pass for a fault. Every cached row that nobody may read holds NaN.
"""

from dataclasses import replace
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import FULL_ATTENTION, NO_BLOCK, AttentionWindow
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.ops.checks import TOLERANCES
from disagg_worker.ops.interface import (
    Compressor,
    HyperConnection,
    IndexerInputs,
    KVCache,
    Norm,
    RopeTables,
)
from disagg_worker.ops.table import Ops
from disagg_worker.ops.torch import deepseek_v4 as reference
from disagg_worker.ops.triton.kernels import TritonKernels
from tests.support.paged import padded

_PADDING_ROWS = 2
# One more than a tile of the kernels that make the gates.
_STREAM_ROWS = 17
_EPSILON = 1e-3


class StreamSizes(NamedTuple):
    streams: int
    width: int
    gates: int
    rounds: int


class IndexSizes(NamedTuple):
    heads: int
    width: int
    picks: int


class AttentionSizes(NamedTuple):
    heads: int
    width: int
    pairs: int
    window: int
    block_tokens: int
    kv_dtype: torch.dtype
    # 0 without compressed rows.
    ratio: int = 0
    overlaps: bool = False
    indexer: IndexSizes | None = None


def check_compressed(
    kernels: TritonKernels, sizes: StreamSizes | AttentionSizes, dtype: torch.dtype
) -> None:
    if isinstance(sizes, StreamSizes):
        _check_streams(_Probe(kernels, dtype), sizes)
    else:
        _AttentionProbe(kernels, dtype, sizes).check()


class _Probe:
    def __init__(self, kernels: TritonKernels, dtype: torch.dtype) -> None:
        self.kernels, self.dtype = kernels, dtype
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def activation(self, rows: int, width: int) -> tuple[Tensor, Tensor]:
        """On the host, and on the device with padding."""
        x = self.random(rows, width).to(self.dtype)
        padding = x.new_full((_PADDING_ROWS, width), torch.nan)
        return x.float(), torch.cat([x, padding]).to(self.kernels.device)

    def compare(self, subject: str, actual: Tensor, expected: Tensor) -> None:
        error = max(TOLERANCES[actual.dtype], TOLERANCES[self.dtype])
        actual, expected = actual[: len(expected)].cpu().float(), expected.float()
        limit = error * float(expected.nan_to_num().abs().max())
        assert torch.allclose(actual, expected, rtol=0, atol=limit, equal_nan=True), subject


def _check_streams(probe: _Probe, sizes: StreamSizes) -> None:
    writes, device = sizes.gates > sizes.streams, probe.kernels
    connection = HyperConnection(
        streams=sizes.streams,
        weight=probe.random(sizes.gates, sizes.width) * sizes.width**-0.5,
        scales=probe.random(3 if writes else 1),
        bias=probe.random(sizes.gates),
        norm_epsilon=_EPSILON,
        epsilon=_EPSILON,
        rounds=sizes.rounds,
    )
    x, sent = probe.activation(_STREAM_ROWS, sizes.width)
    expected, actual = reference.hc_gates(x, connection), device.hc_gates(sent, connection)
    read = device.hc_read(sent, actual, sizes.streams)
    probe.compare("merged streams", read, reference.hc_read(x, expected, sizes.streams))
    if writes:
        result, sent_result = probe.activation(_STREAM_ROWS, read.shape[1])
        written = device.hc_write(sent, actual, sent_result)
        probe.compare("streams", written, reference.hc_write(x, expected, result))


class _AttentionProbe(_Probe):
    def __init__(self, kernels: TritonKernels, dtype: torch.dtype, sizes: AttentionSizes) -> None:
        super().__init__(kernels, dtype)
        self.sizes = sizes
        ratio = max(sizes.ratio, 1)
        # The window, the pooled rows, and the tails.
        self.attention_windows = (
            AttentionWindow(sizes.window),
            FULL_ATTENTION,
            AttentionWindow(2 * ratio),
        )
        # Past the window and the picks, and across a block's edge; from the start; a decode step.
        reach = max(sizes.window, ratio * (3 * sizes.indexer.picks // 2 if sizes.indexer else 40))
        edge = (ceil_div(reach, sizes.block_tokens) + 1) * sizes.block_tokens
        # Block 0 stays unused.
        self.numbers = [count(1) for _ in self.attention_windows]
        self.seqs = [self._chunk(edge - 2, 3), self._chunk(0, 4), self._chunk(ratio - 1, 1)]
        self.blocks = [next(numbers) for numbers in self.numbers]
        self.batch = InputBatch.from_seqs(self.seqs)
        self.rows = len(self.batch.input_ids)
        self.sent = Ops(kernels).upload(padded(self.batch, _PADDING_ROWS))
        angles = self.random(edge + 1, sizes.pairs) * 3
        self.rope = RopeTables(angles.cos(), angles.sin())

    def check(self) -> None:
        sizes, indexer, sent_indexer, picks = self.sizes, None, None, []
        window, sent_window = self._write_window()
        pooled, sent_pooled = self._compress(sizes.width) if sizes.ratio else (None, None)
        if sizes.indexer:
            indexer, sent_indexer, picks = self._select(sizes.indexer)
        queries, sent_queries = self.activation(self.rows, sizes.heads * sizes.width)
        sinks = 3 * self.random(sizes.heads)
        with patch.object(reference, "_select", lambda token, *_: picks[token.row]):
            expected = reference.sparse_attention(
                *(queries, sinks, window, self.rope, self.batch),
                norm_epsilon=_EPSILON,
                compressed=pooled,
                indexer=indexer,
            )
        actual = self.kernels.sparse_attention(
            *(sent_queries, sinks, sent_window, self.rope, self.sent),
            norm_epsilon=_EPSILON,
            compressed=sent_pooled,
            indexer=sent_indexer,
        )
        self.compare("attended rows", actual, expected)

    def _write_window(self) -> tuple[KVCache, KVCache]:
        width = self.sizes.width
        window, sent = self._cache(0, width, self.sizes.kv_dtype)
        (x, sent_x), norm = self.activation(self.rows, width), Norm(self.random(width), _EPSILON)
        reference.cache_window(x, norm, self.rope, window, self.batch)
        self.kernels.cache_window(sent_x, norm, self.rope, sent, self.sent)
        self._adopt("window rows", sent, window)
        return window, sent

    def _compress(self, width: int) -> tuple[Compressor, Compressor]:
        ratio, values = self.sizes.ratio, 2 * width if self.sizes.overlaps else width
        rows, sent_rows = self._cache(1, width, self.sizes.kv_dtype, ratio)
        tail, sent_tail = self._cache(2, 2 * values, torch.float32)
        bias, norm = self.random(ratio, values), Norm(self.random(width), _EPSILON)
        compressor = Compressor(ratio=ratio, bias=bias, norm=norm, tail=tail, rows=rows)
        sent = replace(compressor, tail=sent_tail, rows=sent_rows)
        x, sent_x = self.activation(self.rows, 2 * values)
        reference.compress(x, compressor, self.rope, self.batch)
        self.kernels.compress(sent_x, sent, self.rope, self.sent)
        self._adopt("tails", sent_tail, tail)
        self._adopt("pooled rows", sent_rows, rows)
        return compressor, sent

    def _select(self, index: IndexSizes) -> tuple[IndexerInputs, IndexerInputs, list[Tensor]]:
        keys, sent_keys = self._compress(index.width)
        queries, sent_queries = self.activation(self.rows, index.heads * index.width)
        weights, sent_weights = self.activation(self.rows, index.heads)
        indexer = IndexerInputs(queries, weights, keys, index.picks)
        sent = IndexerInputs(sent_queries, sent_weights, sent_keys, index.picks)
        best = [reference._select(t, indexer, self.rope) for t in reference.tokens_of(self.batch)]
        selection = self.kernels.select(sent, self.rope, self.sent).cpu()
        picks = [row[: len(own)].long() for row, own in zip(selection, best, strict=False)]
        for actual, expected in zip(picks, best, strict=True):
            # In 16 bits, rows that nearly tie may change places.
            allowed = 0 if self.dtype == torch.float32 else 1 + index.picks // 32
            assert len(set(expected.tolist()) - set(actual.tolist())) <= allowed
        return indexer, sent, picks

    def _chunk(self, start: int, tokens: int) -> ScheduledSeq:
        size = self.sizes.block_tokens
        tables = [
            [
                next(numbers) if block >= attention_window.first_read(start) // size else NO_BLOCK
                for block in range(ceil_div(start + tokens, size))
            ]
            for attention_window, numbers in zip(self.attention_windows, self.numbers, strict=True)
        ]
        return ScheduledSeq([0] * tokens, start, tables)

    def _cache(
        self, group: int, width: int, dtype: torch.dtype, ratio: int = 1
    ) -> tuple[KVCache, KVCache]:
        """On the host and on the device, with the rows that came before the chunks."""
        block_rows, attention_window = (
            self.sizes.block_tokens // ratio,
            self.attention_windows[group],
        )
        data = torch.full((self.blocks[group], 1, 1, block_rows, width), torch.nan)
        for seq in self.seqs:
            entries = torch.arange(
                attention_window.first_read(seq.start) // ratio, seq.start // ratio
            )
            blocks = torch.tensor(seq.tables[group])[entries // block_rows]
            data[blocks, 0, 0, entries % block_rows] = self.random(len(entries), width)
        cache = KVCache(data.to(dtype), group, attention_window)
        return cache, replace(cache, data=cache.data.to(self.kernels.device, copy=True))

    def _adopt(self, subject: str, sent: KVCache, cache: KVCache) -> None:
        self.compare(subject, sent.data, cache.data)
        cache.data.copy_(sent.data)
