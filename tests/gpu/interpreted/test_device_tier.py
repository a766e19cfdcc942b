import torch

from disagg_worker.core.kv_layout import AttentionWindow, CacheSpec, KvLayout
from disagg_worker.executor import offload
from disagg_worker.executor.offload import OffloadLayout
from disagg_worker.kv_cache.offload import SwapOp
from tests.gpu.strict_device import StrictDevice


def test_moves_keep_their_place_on_the_stream_and_never_make_the_host_wait(monkeypatch):
    monkeypatch.setattr(offload, "SLAB_BYTES", 48)  # Blocks of 32 bytes straddle them.
    caches = (
        CacheSpec(layer=0, width=1),
        CacheSpec(layer=1, width=1, attention_window=AttentionWindow(4)),
    )
    layout = OffloadLayout(KvLayout(caches, 2, "float32", 4), 0, (4, 3), host_blocks=3)
    device, pool = StrictDevice(), torch.arange(7 * 32, dtype=torch.uint8)
    stream, before = device.stream(), pool.clone().view(7, 32)
    tier = offload.GPUOffloader(layout, pool, device, stream)

    tier.swap([SwapOp(0, 0, [1, 2], [1, 2], to_host=True), SwapOp(0, 1, [2], [1], to_host=True)])
    with stream.current():
        pool.fill_(0)
    wait = tier.swap(
        [SwapOp(0, 0, [3, 0], [1, 2], to_host=False), SwapOp(0, 1, [0], [1], to_host=False)]
    )
    assert stream.done == 0
    wait()
    expected = torch.zeros_like(before)
    expected[[3, 0, 4]] = before[[1, 2, 6]]
    assert torch.equal(pool.view(7, 32), expected)
