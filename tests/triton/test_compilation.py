"""Every kernel compiles for H100 and B200, once, and to code that can be fast."""

from dataclasses import replace

import pytest
import triton
import triton.language as tl
from torch import empty

from benchmarks.gpu_compile import (
    SHAPES,
    TARGETS,
    compiling_for,
    faults,
    measure,
    run_step,
    table,
    usage,
)

SMALL = SHAPES[-1]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_no_kernel_spills_and_attention_is_pipelined_on_tensor_cores(shape, target):
    assert list(faults(measure(shape, target), target)) == []


def test_no_other_batch_compiles_anything_new():
    """Triton would, for an integer that is 1 or a multiple of 16, or for a misaligned pointer."""
    with compiling_for(90) as compiled:
        run_step(SMALL)
        first = set(compiled)
        for rows, sequences in ((1, 1), (3, 3), (16, 16), (17, 1), (129, 7), (2**20, 4096)):
            run_step(SMALL, rows, sequences)
    assert set(compiled) == first


def test_the_report_has_a_line_for_each_kernel():
    report = {(SMALL, target): measure(SMALL, target) for target in TARGETS}
    lines = list(table(report))[2:]
    assert {line.split(" | ")[0][2:] for line in lines} == {u.kernel for u in report[SMALL, 90]}
    assert any(line.endswith("| wgmma / tcgen05.mma |") for line in lines)


@triton.jit
def clumsy_kernel(x):
    """Holds more values than there are registers, and loads them one by one."""
    places = x + 3 * tl.arange(0, 4096)
    values = tl.load(places)
    tl.store(places, values / tl.sum(values, 0))


def test_a_clumsy_kernel_is_found_out():
    with compiling_for(90) as compiled:
        clumsy_kernel[(1,)](empty(1, device="meta"), num_warps=1, maxnreg=32)
    clumsy = replace(usage("prefill attention", *compiled), shared_bytes=228 * 1024)
    found = "\n".join(faults([clumsy], 90))
    for fault in ("draw_kernel is missing", "spills", "shared", "16-byte", "wgmma", "ahead"):
        assert fault in found
