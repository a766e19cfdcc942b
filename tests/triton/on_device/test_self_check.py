"""The check at start-up runs every kernel, and fails when one is wrong."""

from collections import Counter

import pytest
import torch
from triton.runtime import KernelInterface

from disagg_api.errors import ConfigError
from disagg_worker.kernels.self_check import Probe
from disagg_worker.kernels.triton import TritonKernels, attention, copies, rope, rowwise, sampler
from disagg_worker.kernels.triton.self_check import check


def test_it_launches_every_kernel_and_merges_for_both_prefill_and_decode(monkeypatch):
    launched, merged, bind = set(), Counter(), KernelInterface.__getitem__

    def recording(kernel, grid):
        def launch(*args, **options):
            launched.add(kernel)
            if kernel is attention.merge_kernel:
                merged[options["RUN_ROWS"]] += int((args[4] >= 0).sum())
            bind(kernel, grid)(*args, **options)

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", recording)
    check(TritonKernels())
    modules = (attention, copies, rope, rowwise, sampler)
    assert launched == {v for m in modules for k, v in vars(m).items() if k.endswith("_kernel")}
    assert len(+merged) == 2


class Idle:
    def __getitem__(self, grid):
        return lambda *args, **options: None


@pytest.mark.parametrize(
    ("module", "name", "finding"),
    [
        (attention, "merge_kernel", "from the reference"),
        (sampler, "draw_kernel", "they sample"),
        (copies, "copy_kernel", "blocks change"),
    ],
)
def test_a_kernel_that_does_nothing_fails_it(kernels, monkeypatch, module, name, finding):
    monkeypatch.setattr(module, name, Idle())
    if module is not attention:
        monkeypatch.setattr(Probe, "check", lambda probe, kernels: None)
    with pytest.raises(ConfigError, match=f"wrong results.*{finding}"):
        check(kernels, Probe(torch.float32, torch.float32, heads=1, kv_heads=1, layers=1))
