"""The one kernel of our own in the FlashInfer back end compiles for B200. Its tests of behaviour
are in tests/flashinfer, whose interpreter cannot compile."""

import pytest
import torch

from benchmarks.gpu_compile import compiling_for
from disagg_worker.ops.interface import KVCache
from disagg_worker.ops.vendor.flashinfer.pages import Pages, clear_masked


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_clearing_masked_entries_compiles_once_for_every_batch(dtype):
    cache = KVCache(torch.empty(9, 61, 1, 1, 32, 576, dtype=dtype, device="meta")[:, 0])
    with compiling_for(100) as compiled:
        for seqs, width in ((1, 4), (16, 4096), (3, 100)):
            tables = torch.empty(seqs, width, dtype=torch.int32, device="meta")
            clear_masked(cache, Pages(tables, tables.new_empty(seqs), tables.new_empty(seqs)))
    assert list(compiled.values()) == ["clear_masked"]
