"""Sparse MLA's kernels, in the cases that their start-up checks do not reach."""

from dataclasses import replace

import pytest
import torch

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.ops import checks
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.interface import KVCache, RopeTables
from disagg_worker.ops.table import Ops
from disagg_worker.ops.torch import sparse_mla as reference
from disagg_worker.ops.triton import lightning_indexer, sparse_mla


def test_odd_sizes_and_several_tiles_of_heads(kernels, monkeypatch):
    cache = KVCache(torch.empty(1, 1, 1, 8, 22 + 6))
    check = checks.sparse_mla_attention(
        torch.empty(1, 19 * 28), torch.empty(1, 37), cache, None, scale=1, kv_lora_rank=22
    )
    sides = Ops(type(kernels)(dtype=torch.float32)), Ops(Backend())
    monkeypatch.setattr(Ops, "_passing", lambda ops, *_: iter([ops.backend] * (ops is sides[0])))
    assert check.compare(*sides) is None

    attend = sparse_mla.attend
    monkeypatch.setattr(sparse_mla, "attend", lambda q, picks, *rest: attend(q, picks // 2, *rest))
    assert "from torch's" in check.compare(*sides)


@pytest.mark.parametrize("heads", [3, 32])
def test_a_step_is_scored_in_slices_that_fit_its_longest_sequence(kernels, monkeypatch, heads):
    """The scratch holds one token of the longest possible sequence, and 4 of this step."""
    monkeypatch.setattr(lightning_indexer, "_SCORE_BYTES", 1)
    keys, top_k = KVCache(torch.randn(40, 1, 1, 8, 16).round()), 9
    rope = RopeTables(torch.ones(850, 2), torch.zeros(850, 2))
    seqs = [
        ScheduledSeq([0], 150, [range(20)]),
        ScheduledSeq([0] * 2, 3, [range(20, 21)]),
        ScheduledSeq([0] * 10, 70, [range(39, 29, -1)]),
        ScheduledSeq([0] * 12, 0, [range(21, 23)]),
    ]
    batch = InputBatch.from_seqs(seqs)
    queries, weights = torch.randn(25, heads * 16).round(), torch.randn(25, heads).round()
    expected = reference.select_tokens(queries, weights, keys, rope, batch, top_k=top_k)
    is_set = torch.arange(top_k) <= batch.positions[:, None]
    on_device = replace(batch.to(kernels.device), max_seq_len=151)
    queries, weights, data = (x.to(kernels.device) for x in (queries, weights, keys.data))
    found = kernels.select_tokens(queries, weights, KVCache(data), rope, on_device, top_k=top_k)
    assert torch.equal(found.view(torch.int32).cpu()[is_set], expected.view(torch.int32)[is_set])
