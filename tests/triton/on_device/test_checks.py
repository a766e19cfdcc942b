"""Every kernel passes its start-up check, which fails if any of its launches is wrong."""

from collections import Counter

import pytest
import torch
from triton.runtime import KernelInterface

from disagg_api.errors import ConfigError
from disagg_worker.core.sequence import SamplingParams
from disagg_worker.ops import table
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.quantized import QuantScheme
from disagg_worker.ops.table import Ops
from disagg_worker.ops.triton import (
    attention,
    copies,
    delta_rule,
    lightning_indexer,
    lora,
    moe,
    multiply,
    qk_norm,
    rope,
    rowwise,
    sampler,
    sparse_mla,
    unpaged,
    v4_attention,
    v4_compress,
    v4_streams,
)
from disagg_worker.ops.triton.kernels import TritonKernels
from disagg_worker.ops.vendor.cublas import Cublas
from tests.kernels.probes import FORMS, Probe
from tests.support.kernel_checks import (
    cache_checks,
    failures,
    kernels_of,
    other_checks,
    weight_checks,
)
from tests.support.paged import FP8, sampling_tensors

NVFP4 = QuantScheme("e2m1", 16, FP8)
MODULES = (attention, delta_rule, lora, moe, multiply, qk_norm, rope, rowwise, sampler, unpaged)
V4_MODULES = (sparse_mla, v4_attention, v4_compress, lightning_indexer, v4_streams)


@pytest.fixture(autouse=True)
def _nothing_is_checked_yet(monkeypatch):
    monkeypatch.setattr(table, "_results", {})


@pytest.fixture
def serving(narrow):
    return TritonKernels(dtype=narrow)


def every_check(dtype):
    return [
        *weight_checks(dtype, NVFP4),
        *weight_checks(dtype, QuantScheme()),
        *cache_checks(dtype),
        *other_checks(),
    ]


def test_the_checks_pass_launch_every_kernel_and_merge_in_prefill_and_decode(dtype, monkeypatch):
    launched, merged, bind = set(), Counter(), KernelInterface.__getitem__

    def recording(kernel, grid):
        def launch(*args, **options):
            launched.add(kernel)
            if kernel is attention.merge_kernel:
                merged[options["TILE_TOKENS"]] += int((args[4] >= 0).sum())
            bind(kernel, grid)(*args, **options)

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", recording)
    kernels, listed = TritonKernels(dtype=dtype), every_check(dtype)
    assert kernels_of(kernels) <= {name for name, _ in listed}
    assert failures(kernels, listed) == []
    modules = (*MODULES, *V4_MODULES)
    packed = Ops(kernels, Cublas(kernels)).pack(Noise(dtype).stored(NVFP4, 4, 32))
    assert packed.kernel.name == "cublas"
    assert launched == {v for m in modules for k, v in vars(m).items() if k.endswith("_kernel")}
    assert set(+merged) == {1, 4, 128}


@pytest.mark.parametrize("scheme", [form for form in FORMS if form != NVFP4], ids=str)
def test_every_other_weight_format_passes(serving, scheme):
    assert failures(serving, weight_checks(serving.dtype, scheme)) == []


@pytest.mark.parametrize(
    "scheme",
    [
        QuantScheme("e4m3", activations="fp8_static"),
        QuantScheme("e4m3", 128, torch.float32, "fp8_group"),
        QuantScheme("int8", activations="int8_token"),
        QuantScheme("int4", 16, torch.float16, zero_points=True, reordered=True, padded=True),
    ],
    ids=str,
)
def test_rounded_and_reordered_activations_pass(serving, scheme):
    assert failures(serving, weight_checks(serving.dtype, scheme)) == []


@pytest.mark.parametrize("fault", [None, "raises", "disagrees"])
def test_our_own_kernel_replaces_a_faulty_scaled_mm(serving, monkeypatch, caplog, fault):
    right = torch.nn.functional.scaled_mm

    def scaled_mm(*args, **options):
        if fault == "raises":
            raise NotImplementedError("not on this card")
        return right(*args, **options) * (1.2 if fault else 1)

    monkeypatch.setattr(torch.nn.functional, "scaled_mm", scaled_mm)
    weight = Noise(serving.dtype).stored(QuantScheme("e4m3", activations="fp8_static"), 16, 32)
    ops = Ops(serving, Cublas(serving))
    assert {ops.pack(weight).kernel.name for _ in range(2)} == {"triton" if fault else "cublas"}
    assert len(caplog.records) == bool(fault)


def test_a_float32_gate_and_an_fp8_cache_pass(serving):
    listed = [weight_checks(torch.float32, QuantScheme())[0], *cache_checks(FP8)]
    assert failures(serving, listed) == []


def test_the_copy_kernel_passes_unless_it_does_nothing(kernels, monkeypatch):
    copies.check_copies(kernels.device)
    monkeypatch.setattr(copies, "copy_kernel", Idle())
    with pytest.raises(ConfigError, match="blocks change"):
        copies.check_copies(kernels.device)


if torch.cuda.is_available():

    @pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8], ids=str)
    def test_the_published_sizes_pass(serving, kv_dtype):
        listed = [*cache_checks(kv_dtype, published=True), *other_checks(hidden=4096)]
        assert failures(serving, listed) == []


class Idle:
    def __getitem__(self, grid):
        return lambda *args, **options: None


@pytest.mark.parametrize(
    ("module", "launch", "name"),
    [
        (attention, "merge_kernel", "attention"),
        (attention, "merge_kernel", "mla_attention"),
        (multiply, "multiply_kernel", "pack"),
        (moe, "experts_kernel", "pack_experts"),
        (rowwise, "norm_kernel", "rms_norm"),
        (v4_compress, "pooled_row_kernel", "compress"),
    ],
)
def test_a_launch_that_does_nothing_fails_its_check(serving, monkeypatch, module, launch, name):
    monkeypatch.setattr(module, launch, Idle())
    check = next(check for each, check in every_check(serving.dtype) if each == name)
    assert failures(serving, [(name, check)])


def test_torch_samples_in_place_of_a_wrong_kernel(serving, monkeypatch, caplog):
    monkeypatch.setattr(sampler, "draw_kernel", Idle())
    ops, params = Ops(serving), sampling_tensors([SamplingParams()] * 2, [1, 2], serving.device)
    assert ops.sample(torch.eye(2, device=serving.device), params).tolist() == [0, 1]
    assert (ops.kernel_names(), ops.capturable) == ({"sample": "torch"}, True)
    assert "triton kernel for sample" in caplog.text


def test_a_model_stays_right_without_its_attention_kernel_and_cannot_be_captured(monkeypatch):
    right = TritonKernels.attention
    monkeypatch.setattr(
        TritonKernels, "attention", lambda *args, scale: right(*args, scale=1.01 * scale)
    )
    ops = Ops(TritonKernels(dtype=torch.float32))
    probe = Probe(
        torch.float32, torch.float32, layers=1, heads=2, kv_heads=1, steps=((9, 3), (1, 1))
    )
    assert probe.error(ops) <= probe.tolerance
    assert [op for op, name in ops.kernel_names().items() if name != "triton"] == [
        "attention",
        "concat",
    ]
    assert not ops.capturable
