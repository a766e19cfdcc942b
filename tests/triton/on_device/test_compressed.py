"""DeepSeek-V4's kernels against the reference."""

import pytest
import torch

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.ops.interface import Compressor, IndexerInputs, KVCache, RopeTables
from disagg_worker.ops.table import Ops
from disagg_worker.ops.triton import lightning_indexer, v4_attention
from tests.triton.on_device.compressed_probes import (
    AttentionSizes,
    IndexSizes,
    StreamSizes,
    check_compressed,
)

FP8 = torch.float8_e4m3fn
SMALL = AttentionSizes(
    heads=3, width=22, pairs=3, window=20, block_tokens=8, kv_dtype=torch.float32
)
INDEXED = SMALL._replace(ratio=4, overlaps=True, indexer=IndexSizes(heads=5, width=10, picks=50))


@pytest.mark.parametrize("sizes", [(4, 600, 24, 20), (2, 38, 8, 1), (4, 64, 4, 20)], ids=str)
def test_hyper_connections(kernels, sizes):
    check_compressed(kernels, StreamSizes(*sizes), torch.float32)


@pytest.mark.parametrize(
    "sizes",
    [SMALL._replace(heads=19), SMALL._replace(ratio=16, block_tokens=16), INDEXED],
    ids=["window", "pooled", "indexed"],
)
def test_attention_of_odd_sizes(kernels, sizes):
    check_compressed(kernels, sizes, torch.float32)


def test_narrow_activations_and_an_fp8_cache(kernels, narrow):
    check_compressed(kernels, StreamSizes(4, 128, 24, 3), narrow)
    check_compressed(kernels, INDEXED._replace(heads=34, width=64, kv_dtype=FP8), narrow)


if torch.cuda.is_available():

    @pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8], ids=str)
    @pytest.mark.parametrize("heads", [8, 128])
    def test_the_published_sizes(kernels, heads, kv_dtype):
        check_compressed(kernels, StreamSizes(4, 4 * 7168, 24, 20), torch.bfloat16)
        window = AttentionSizes(heads, 512, 32, 128, 128, kv_dtype)
        indexed = window._replace(ratio=4, overlaps=True, indexer=IndexSizes(64, 128, 1024))
        for sizes in (window, window._replace(ratio=128), indexed):
            check_compressed(kernels, sizes, torch.bfloat16)


def test_the_check_finds_a_lost_sink(kernels, monkeypatch):
    attend = v4_attention.attend
    monkeypatch.setattr(
        v4_attention, "attend", lambda q, sinks, *rest: attend(q, sinks - 50, *rest)
    )
    with pytest.raises(AssertionError, match="attended rows"):
        check_compressed(kernels, SMALL, torch.float32)


def test_the_indexer_breaks_ties_by_position_in_any_slice_of_a_long_context(kernels, monkeypatch):
    monkeypatch.setattr(lightning_indexer, "_SCORE_BYTES", 1)
    monkeypatch.setattr(lightning_indexer, "_SCORES_AT_ONCE", 256)
    monkeypatch.setattr(lightning_indexer, "_PROGRAMS_PER_MULTIPROCESSOR", 1)
    seen, count = 600, 300
    data = torch.zeros(seen // 8, 1, 1, 8, 16)
    data[..., 0] = matches = torch.randint(-2, 6, data.shape[:-1]).float()
    keys = Compressor(
        ratio=4, bias=None, norm=None, tail=None, rows=KVCache(data.to(kernels.device))
    )
    seqs = [ScheduledSeq([0], 4 * seen - 1, [range(len(data))])] * 3
    rope = RopeTables(torch.ones(4 * seen, 1), torch.zeros(4 * seen, 1))
    weights = torch.tensor([[1.0], [-1.0], [torch.nan]])
    inputs = [x.to(kernels.device) for x in (torch.ones(3, 16), weights)]
    batch = Ops(kernels).upload(InputBatch.from_seqs(seqs))
    picks = kernels.select(IndexerInputs(*inputs, keys, count), rope, batch).cpu()
    best = (weights[:2] * matches.flatten().relu()).argsort(descending=True, stable=True)
    assert picks[:2].tolist() == best[:, :count].sort().values.tolist()
    # Scores that are not numbers still pick rows that exist.
    assert len(set(picks[2].tolist()) & set(range(seen))) == count
