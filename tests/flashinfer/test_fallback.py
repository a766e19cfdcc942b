"""A kernel that is missing, raises or disagrees is replaced, with one log line."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from dockerfile_parse import DockerfileParser
from flashinfer import __main__ as command_line
from flashinfer.jit import fused_moe

from disagg_worker.core.kv_layout import FULL_ATTENTION
from disagg_worker.ops.triton.kernels import TritonKernels
from disagg_worker.ops.vendor.flashinfer import flashinfer_kernels
from disagg_worker.ops.vendor.flashinfer.checks import draw
from disagg_worker.ops.vendor.libraries import libraries_for
from e2e.harness.tools import REPO
from tests.flashinfer.test_attention import BF16, DECODE, GQA, MLA, compare, step
from tests.flashinfer.test_nvfp4 import GROUPED, error, experts_of, mix, rig_for

MOE = "trtllm_fp4_block_scale_moe"


def decode(worker, ops, block=GQA):
    compare(worker, ops, *step(block, BF16, FULL_ATTENTION, (2, 1, 1)), 2)


def unpaged(worker, ops):
    inputs = [rig_for(ops).activations(5, 1, 128)] * 3
    results = (o.unpaged_attention(*inputs, scale=0.1, causal=True) for o in (ops, worker.torch))
    torch.testing.assert_close(*results)


def linear(worker, ops):
    rig = rig_for(ops)
    weight, x = draw(rig, 64, 64), rig.activations(3, 64)
    expected = worker.torch.linear(x.float(), worker.torch.pack(weight))
    assert error(ops.linear(x, ops.pack(weight)), expected) < 0.01


def moe(worker, ops):
    experts = experts_of(rig_for(ops), 6)
    assert error(*(mix(o, experts, range(6), GROUPED) for o in (ops, worker.torch))) < 0.01


def raises(when=lambda given: True):
    def fault(given):
        if when(given):
            raise RuntimeError("Missing TRTLLM-GEN kernel\nand a long trace")

    return fault


def changes(name, change):
    return lambda given: setattr(given, name, change(getattr(given, name)))


def reverses(name):
    return changes(name, lambda t: t.view(torch.uint8).flip(1).view(t.dtype))


RAISES, DISAGREES = "RuntimeError: Missing TRTLLM-GEN kernel (", "from torch's"
FAULTS = {
    "decode raises": (decode, DECODE, raises(), RAISES),
    "decode raises with drafts": (decode, DECODE, raises(lambda a: a.max_q_len > 1), RAISES),
    "decode raises at an unchecked size": (
        decode,
        DECODE,
        raises(lambda a: len(a.query) == 4),
        RAISES,
    ),
    "decode reads other pages": (decode, DECODE, reverses("key_cache"), DISAGREES),
    "MLA scales otherwise": (
        lambda *args: decode(*args, MLA),
        DECODE,
        changes("bmm1_scale", lambda scale: scale * 1.44),
        DISAGREES,
    ),
    "unpaged raises": (unpaged, "trtllm_ragged_attention", raises(), RAISES),
    "unpaged does not mask": (
        unpaged,
        "trtllm_ragged_attention",
        changes("is_causal", lambda _: False),
        DISAGREES,
    ),
    "quantizing raises": (linear, "fp4_quantize", raises(), RAISES),
    "linear raises at the model's size": (
        linear,
        "fp4_gemm",
        raises(lambda a: len(a.mat2) == 64),
        RAISES,
    ),
    "linear has another swizzle": (linear, "fp4_gemm", reverses("mat2Scale"), DISAGREES),
    "experts raise": (moe, MOE, raises(), RAISES),
    "experts raise at the model's size": (
        moe,
        MOE,
        raises(lambda a: a.intermediate_size == 128),
        RAISES,
    ),
    "experts have another shuffle": (moe, MOE, reverses("gemm2_weights_scale"), DISAGREES),
    "experts do not clamp": (moe, MOE, changes("gemm1_clamp_limit", lambda _: None), DISAGREES),
    "experts share a scale": (
        moe,
        MOE,
        changes("output2_scales_scalar", lambda scales: scales[:1].repeat(len(scales))),
        DISAGREES,
    ),
}


@pytest.mark.parametrize(("run", "launcher", "fault", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_bad_kernel_is_replaced_with_one_line(
    worker, native, caplog, run, launcher, fault, reason
):
    ops, native.faults[launcher] = worker.start(), fault
    run(worker, ops)
    tried = len(native.calls[launcher])
    run(worker, ops)

    assert set(ops.kernel_names().values()) == {"torch"}
    assert len(native.calls[launcher]) == tried
    (line,) = caplog.messages
    assert line.startswith("Not using the flashinfer kernel for ")
    assert reason in line


def test_running_out_of_memory_is_not_blamed_on_the_kernel(worker, native):
    def fault(given):
        raise torch.OutOfMemoryError

    ops = worker.start()
    decode(worker, ops)
    native.faults[DECODE] = fault
    with pytest.raises(torch.OutOfMemoryError):
        decode(worker, ops)


@pytest.fixture
def b200(monkeypatch):
    """With none of FlashInfer's settings, and no way to download or compile unnoticed."""
    own = TritonKernels(torch.device("cpu"), BF16)
    own.card, attempts = replace(own.card, major=10), []

    def refuse(*args, **_):
        attempts.append(args)
        raise SystemExit(f"it tried {args}")

    monkeypatch.delenv("FLASHINFER_NO_DOWNLOAD")
    monkeypatch.delenv("FLASHINFER_DISABLE_JIT")
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(subprocess, "Popen", refuse)
    yield own
    assert not attempts


def test_without_its_cubins_it_is_off(b200, caplog):
    assert [each.name for each in libraries_for(b200)].count("flashinfer") == 0
    (line,) = caplog.messages
    assert "Artifact not found locally" in line


def test_without_the_package_it_is_off(b200, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "flashinfer.jit", None)
    assert flashinfer_kernels(b200) == []
    (line,) = caplog.messages
    assert "ModuleNotFoundError" in line
    assert "disagg[flashinfer]" in line


@pytest.mark.parametrize("built", [False, True])
def test_it_comes_first_only_with_its_launchers_built(b200, monkeypatch, caplog, tmp_path, built):
    from flashinfer import jit

    spec = jit.core.JitSpecNvcc("fmha_gen", [], None, None, None, None)
    monkeypatch.setattr(jit.env, "FLASHINFER_AOT_DIR", tmp_path)
    monkeypatch.setattr(jit, "gen_trtllm_gen_fmha_module", lambda: spec)
    monkeypatch.setattr(fused_moe, "gen_trtllm_gen_fused_moe_sm100_module", lambda: spec)
    if built:
        (tmp_path / "fmha_gen").mkdir()
        (tmp_path / "fmha_gen/fmha_gen.so").touch()

    assert (libraries_for(b200)[0].name == "flashinfer") == built
    assert len(caplog.messages) == (not built)
    # A module that does not load is not then compiled.
    with pytest.raises(jit.core.MissingJITCacheError):
        spec.build_and_load()


def test_other_cards_do_not_look_for_it(b200, caplog):
    for major in (9, 12):
        b200.card = replace(b200.card, major=major)
        assert (flashinfer_kernels(b200), caplog.messages) == ([], [])


def test_the_image_asks_for_kernels_that_this_release_offers():
    with (REPO / "Dockerfile.worker").open("rb") as file:
        steps = [step["value"] for step in DockerfileParser(fileobj=file).structure]
    (download,) = [step.split("&&")[-1] for step in steps if "download-kernels" in step]
    mirrors = {"FLASHINFER_CUBIN_INDEX_URL": "cubins", "FLASHINFER_JIT_CACHE_INDEX_URL": "built"}
    echo = ["sh", "-c", f"echo {download}"]
    words = subprocess.check_output(echo, env=os.environ | mirrors, text=True).split()

    asked = SimpleNamespace(
        **command_line.cli.commands[words[1]].make_context("", words[2:]).params
    )

    assert (asked.cubin_index_url, asked.jit_cache_index_url) == ("cubins", "built")
    assert asked.sm_architectures == ("sm100a", "sm103a")
    assert asked.cuda_version in map(str, command_line._SUPPORTED_JIT_CACHE_CUDA_VERSIONS)
    assert f"cuda-toolkit=={asked.cuda_version}." in (REPO / "constraints.txt").read_text()
