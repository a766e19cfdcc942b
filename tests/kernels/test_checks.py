"""Each kernel is checked against torch by itself, and only one that fails is dropped."""

from dataclasses import replace

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float32

from disagg_worker.core.sequence import SamplingParams
from disagg_worker.ops import checks, table
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.cpu import CpuKernels
from disagg_worker.ops.cpu.build import library_file
from disagg_worker.ops.interface import Norm
from disagg_worker.ops.quantized import QuantScheme
from disagg_worker.ops.selection import select_backend
from disagg_worker.ops.table import Ops
from disagg_worker.ops.torch import attention as gqa
from disagg_worker.ops.torch import elementwise, linear, sampling
from tests.kernels.harness import on_rows
from tests.kernels.probes import FORMS, Probe, SparseProbe
from tests.support.kernel_checks import (
    cache_checks,
    failures,
    kernels_of,
    other_checks,
    weight_checks,
)
from tests.support.paged import sampling_tensors

STEPS = ((20, 3), (1, 1))
DENSE = Probe(float32, float32, layers=1, steps=STEPS)
SPARSE = SparseProbe(float32, float32, layers=1, steps=STEPS, forms=(QuantScheme(),))
SCHEMES = [QuantScheme(), QuantScheme("int8"), QuantScheme("e4m3", 128, float32), *FORMS]
X, NORM = torch.arange(1.0, 25).view(3, 8), Norm(torch.ones(8), 1e-3)


@pytest.fixture(autouse=True)
def _nothing_is_checked_yet(monkeypatch):
    monkeypatch.setattr(table, "_results", {})


@pytest.fixture
def portable():
    return CpuKernels("portable", library_file("portable"), 1)


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_matmul_passes_its_check(kernels, dtype, scheme):
    assert failures(kernels, weight_checks(dtype, scheme)) == []


@pytest.mark.parametrize("dtype", [float32, bfloat16, float8_e4m3fn], ids=str)
def test_every_kernel_of_a_cache_passes_its_check(kernels, dtype):
    assert failures(kernels, cache_checks(dtype)) == []


@pytest.mark.parametrize("dtype", [float32, bfloat16, float8_e4m3fn], ids=str)
def test_the_fastest_kernels_pass_at_published_sizes(dtype):
    listed = [*cache_checks(dtype, published=True), *other_checks(hidden=4096)]
    assert failures(select_backend("cpu", 1), listed) == []


def test_every_other_kernel_passes_its_check(kernels):
    assert failures(kernels, other_checks()) == []


def test_those_checks_leave_no_kernel_out(portable):
    listed = [*weight_checks(float32, QuantScheme()), *cache_checks(float32), *other_checks()]
    assert kernels_of(portable) <= {name for name, _ in listed}


@pytest.mark.parametrize("kv_dtype", [bfloat16, float8_e4m3fn], ids=str)
def test_rounding_to_bfloat16_stays_well_inside_the_limits(monkeypatch, kv_dtype):
    """Torch's own versions on bfloat16 activations stand in for a GPU's kernels."""
    monkeypatch.setitem(checks.TOLERANCES, bfloat16, checks.TOLERANCES[bfloat16] / 2)
    listed = [*cache_checks(kv_dtype, published=True), *other_checks(hidden=4096)]
    for dtype, scheme in ((float32, QuantScheme()), *((bfloat16, each) for each in SCHEMES)):
        listed += weight_checks(dtype, scheme) if kv_dtype == bfloat16 else []
    for name, check in listed:
        assert check.compare(Ops(Backend(dtype=bfloat16)), Ops(Backend())) is None, (name, check)


def scaled(argument):
    def spoil(right, factor):
        return lambda *args, **kw: right(*args, **kw | {argument: kw[argument] * factor})

    return spoil


def scaled_norm(right, factor):
    return lambda self, x, norm: right(self, x, replace(norm, weight=norm.weight * factor))


def scaled_weight(right, factor):
    return lambda self, gate, up: right(self, gate, up * factor)


@pytest.mark.parametrize("factor", [1.01, float("nan")])
@pytest.mark.parametrize(
    ("probe", "method", "spoil", "dropped"),
    [
        (DENSE, "attention", scaled("scale"), "attention"),
        (DENSE, "rms_norm", scaled_norm, "rms_norm"),
        (DENSE, "pack_gated", scaled_weight, "gated_linear"),
        (SPARSE, "mla_attention", scaled("scale"), "mla_attention"),
        (SPARSE, "moe", scaled("limit"), "moe"),
    ],
)
def test_a_wrong_kernel_is_dropped_alone_and_a_recorded_step_stays_right(
    portable, monkeypatch, caplog, probe, method, spoil, dropped, factor
):
    monkeypatch.setattr(CpuKernels, method, spoil(getattr(CpuKernels, method), factor))
    assert not probe.error(portable) <= probe.tolerance
    ops = Ops(portable)
    assert probe.error(ops) <= probe.tolerance
    names = ops.kernel_names()
    assert names.pop(dropped) == "torch"
    assert set(names.values()) == {"portable"}
    assert caplog.records
    assert all("Not using the portable kernel" in line for line in caplog.messages)


class Library:
    name = "library"

    def __init__(self, **kernels):
        vars(self).update(kernels)


@pytest.mark.parametrize(
    ("sample", "chosen"),
    [
        (sampling.sample, "library"),
        (lambda logits, params: sampling.sample(logits.nan_to_num(), params), "torch"),
        (lambda logits, p: sampling.sample(logits, p._replace(choices=0 * p.choices)), "torch"),
        (lambda logits, p: sampling.sample(logits, p._replace(top_ks=0 * p.top_ks)), "torch"),
        (lambda logits, p: sampling.sample(logits, p._replace(top_ps=1 + 0 * p.top_ps)), "torch"),
    ],
    ids=["right", "hides NaN", "no choice", "no top-k", "no top-p"],
)
def test_a_sampler_is_used_only_if_it_picks_the_same_tokens(caplog, sample, chosen):
    ops = Ops(Backend(), Library(sample=sample))
    assert ops.sample(X, sampling_tensors([SamplingParams()] * 3, range(3))).tolist() == [7] * 3
    assert ops.kernel_names() == {"sample": chosen}
    assert ("library kernel for sample" in caplog.text) == (chosen == "torch")


def refuse(*_):
    raise NotImplementedError("it needs another shape")


@pytest.mark.parametrize("refuses", [False, True])
def test_a_library_is_preferred_unless_it_refuses(portable, caplog, refuses):
    ops = Ops(portable, Library(rms_norm=refuse if refuses else portable.rms_norm))
    actual = on_rows(ops, X, lambda x, _: ops.rms_norm(x, NORM))
    torch.testing.assert_close(actual, elementwise.rms_norm(X, NORM))
    chosen = "portable" if refuses else "library"
    assert ops.kernel_names() == {"embed": "portable", "rms_norm": chosen}
    assert ("it needs another shape" in caplog.text) == refuses


def test_a_library_may_refuse_one_weight_of_a_format_that_it_takes():
    def pack(weight):
        return refuse() if weight.shape[1] % 128 else linear.pack(weight, device="cpu")

    library = Library(pack=pack, linear=linear.linear, embed=linear.embed)
    ops = Ops(Backend(), library)
    for width in (128, 8):
        assert ops.linear(torch.ones(1, width), ops.pack(torch.ones(1, width))).item() == width
    assert ops.kernel_names() == {"linear": "library+torch"}


def test_a_kernel_may_leave_some_calls_to_the_next_in_line(caplog):
    def rms_norm(x, norm):
        return refuse() if len(x) == 1 else elementwise.rms_norm(x, norm)

    ops = Ops(Backend(), Library(rms_norm=rms_norm))
    for x in (X, X[:1]):
        torch.testing.assert_close(ops.rms_norm(x, NORM), elementwise.rms_norm(x, NORM))
    assert (ops.kernel_names(), caplog.text) == ({"rms_norm": "library+torch"}, "")


def test_an_attention_back_end_gets_its_own_plan_in_its_check_too():
    class Planner:
        words = 4

        def write(self, plan, query_lens, seq_lens):
            plan[0] = query_lens.sum()

        def view(self, plan):
            return plan[:1]

    def attention(queries, cache, batch, scale):
        assert batch.attention_plans["library"] == len(queries)
        return gqa.attention(queries, cache, batch, scale=scale)

    library = Library(attention=attention, attention_planner=lambda shape: Planner())
    ops = Ops(Backend(), library)
    assert DENSE.error(ops) <= DENSE.tolerance
    assert ops.kernel_names()["attention"] == "library"
