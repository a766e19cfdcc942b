"""The check at start-up runs every kernel, and fails when one is wrong."""

from collections import Counter

import pytest
import torch
from triton.runtime import KernelInterface

from disagg_api.errors import ConfigError
from disagg_worker.ops.quantized import QuantScheme
from disagg_worker.ops.triton import (
    attention,
    copies,
    experts,
    multiply,
    rope,
    rowwise,
    sampler,
)
from disagg_worker.ops.triton.self_check import check
from disagg_worker.ops.triton.variants import Heads, Variants

NVFP4 = QuantScheme("e2m1", 16, torch.float8_e4m3fn)


@pytest.fixture(autouse=True)
def without_deepseek_v4(kernels, monkeypatch):
    """Other tests have used these kernels for it, and the check would follow suit."""
    monkeypatch.setattr(kernels.compressed, "used", type(kernels.compressed.used)())


def grouped(kernels):
    return Heads(2, 1, 16, 16, kernels.dtype)


def test_it_launches_every_kernel_and_merges_for_both_prefill_and_decode(kernels, monkeypatch):
    launched, merged, bind = set(), Counter(), KernelInterface.__getitem__

    def recording(kernel, grid):
        def launch(*args, **options):
            launched.add(kernel)
            if kernel is attention.merge_kernel:
                merged[options["RUN_ROWS"]] += int((args[4] >= 0).sum())
            bind(kernel, grid)(*args, **options)

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", recording)
    latent = Heads(2, 1, 24, 16, kernels.dtype, latent=16)
    check(kernels, Variants({grouped(kernels), latent}, {NVFP4}, {NVFP4}))
    modules = (attention, copies, experts, multiply, rope, rowwise, sampler)
    assert launched == {v for m in modules for k, v in vars(m).items() if k.endswith("_kernel")}
    assert len(+merged) == 2


class Idle:
    def __getitem__(self, grid):
        return lambda *args, **options: None


@pytest.mark.parametrize(
    ("module", "name", "finding"),
    [
        (attention, "merge_kernel", "attention .* from the reference"),
        (multiply, "multiply_kernel", "a multiply by .*e2m1"),
        (experts, "experts_kernel", "a mixture of .*e2m1"),
        (sampler, "draw_kernel", "they sample"),
        (copies, "copy_kernel", "blocks change"),
    ],
)
def test_a_kernel_that_does_nothing_fails_it(kernels, monkeypatch, module, name, finding):
    monkeypatch.setattr(module, name, Idle())
    variants = {
        attention: Variants(attention={grouped(kernels)}),
        multiply: Variants(multiplies={NVFP4}),
        experts: Variants(experts={NVFP4}),
    }
    with pytest.raises(ConfigError, match=f"wrong results.*{finding}"):
        check(kernels, variants.get(module, Variants()))
