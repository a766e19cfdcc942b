"""What a CUDA graph needs: neither we nor FlashInfer's Python read a tensor's values in a step."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import FULL_ATTENTION
from disagg_worker.ops.checks.rig import prompt
from disagg_worker.ops.vendor.flashinfer.checks import draw
from tests.flashinfer.test_attention import BF16, FP8, GQA, MLA, SLIDING, attend, step
from tests.flashinfer.test_nvfp4 import GROUPED, HIDDEN, experts_of, rig_for

aten = torch.ops.aten


class NoHostValues(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = (aten._local_scalar_dense, aten.nonzero, aten.equal)
        if func.overloadpacket in waits:
            pytest.fail(f"{func} would wait for the device")
        return func(*args, **kwargs or {})


def test_a_read_is_noticed():
    with NoHostValues(), pytest.raises(pytest.fail.Exception, match="would wait"):
        bool(torch.ones(1))


@pytest.mark.parametrize("cache", [(GQA, BF16, SLIDING), (MLA, FP8, FULL_ATTENTION)], ids=str)
def test_decode_reads_nothing(worker, cache):
    ops = worker.start()
    for lengths in ((1, 1, 1), (3, 1, 2)):
        queries, held, batch = step(*cache, lengths, padding=1)
        first, second = (ops.upload(batch, max(lengths)) for _ in range(2))
        attend(ops, queries.bfloat16(), held, first)
        with NoHostValues():
            attend(ops, queries.bfloat16(), held, second)
    assert set(ops.kernel_names().values()) == {"flashinfer"}


def test_multiplies_read_nothing(worker):
    ops = worker.start()
    rig, batch = rig_for(ops), InputBatch.from_seqs(prompt(3))
    weight = ops.pack(draw(rig, 32, HIDDEN))
    experts = ops.pack_experts(range(6), experts_of(rig, 6).__getitem__)
    x, logits = rig.activations(3, HIDDEN), rig.floats(3, 6)
    with NoHostValues():
        ops.linear(x, weight)
        ops.moe(x, logits, GROUPED, experts, batch, limit=1.0)
    assert set(ops.kernel_names().values()) == {"flashinfer"}
