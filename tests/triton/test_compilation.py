"""Kernels compile for H100 and B200, once, and to code that can be fast.

Compiling is slow, so this is a sample. `make gpu-compile` has every shape for both cards.
"""

from dataclasses import replace

import pytest
import triton
import triton.language as tl
from torch import empty

from benchmarks.gpu_compile import compiling_for, faults, measure, missing, table, usage
from benchmarks.gpu_shapes import SHAPES, run_step
from disagg_worker.ops.triton.multiply import warm_up_rows

DENSE = SHAPES["Llama 3 70B FP8, TP 4"]
SPARSE = SHAPES["DeepSeek-V3 NVFP4, TP 4, FP8 cache, 3 drafts"]
SAMPLE = {"dense on sm_90": (DENSE, 90), "sparse on sm_100": (SPARSE, 100)}


@pytest.fixture(scope="module")
def report():
    return {case: measure(*case) for case in SAMPLE.values()}


@pytest.mark.parametrize("case", SAMPLE.values(), ids=SAMPLE)
def test_no_kernel_spills_and_multiplies_are_pipelined_on_tensor_cores(report, case):
    assert list(faults(report[case], case[1])) == []


def test_fp8_activations_reach_the_fp8_tensor_cores_in_every_tiling(report):
    having = {used.kernel for used in report[DENSE, 90] if used.fp8_tensor_cores}
    assert having == {f"{tiling} FP8 multiply" for tiling in ("decode", "middle", "prefill")}
    assert not any(used.fp8_tensor_cores for used in report[SPARSE, 100])


def test_the_sample_lacks_only_the_kernels_of_single_families(report):
    left_out = missing(used for usages in report.values() for used in usages)
    assert left_out
    own = (".v4_", ".lightning_indexer.", ".sparse_mla.", ".qk_norm.")
    own += (".delta_", ".head_norm_", ".sigmoid_gate_", ".lora.", ".reorder_")
    assert [name for name in left_out if not any(part in name for part in own)] == []


@pytest.mark.parametrize(("shape", "target"), SAMPLE.values(), ids=SAMPLE)
def test_after_the_warm_up_no_batch_compiles_anything(shape, target):
    """Triton would, for an integer that is 1 or a multiple of 16, or for a misaligned pointer."""
    with compiling_for(target) as compiled:
        for rows in warm_up_rows(8192):
            run_step(shape, rows, min(rows, 128))
        first = set(compiled)
        for rows, sequences in ((3, 3), (16, 16), (17, 1), (129, 7), (600, 2), (2**16, 4096)):
            run_step(shape, rows, sequences)
    assert set(compiled) == first


def test_the_report_has_a_line_for_each_kernel(report):
    lines = list(table(report))[2:]
    kernels = {used.kernel for usages in report.values() for used in usages}
    assert {line.split(" | ")[0][2:] for line in lines} == kernels
    assert {"wgmma |", "tcgen05.mma |"} < {line.split(" | ")[-1] for line in lines}


@triton.jit
def clumsy_kernel(x):
    """Holds more values than there are registers, and loads them one by one."""
    places = x + 3 * tl.arange(0, 4096)
    values = tl.load(places)
    tl.store(places, values / tl.sum(values, 0))


def test_a_clumsy_kernel_is_found_out():
    with compiling_for(90) as compiled:
        clumsy_kernel[(1,)](empty(1, device="meta"), num_warps=1, maxnreg=32)
    measured = usage("prefill attention", *compiled)
    clumsy = replace(measured, function="attention_kernel", shared_bytes=228 * 1024)
    found = "\n".join(faults([clumsy], 90))
    for fault in ("spills", "shared", "16-byte", "wgmma", "ahead"):
        assert fault in found
