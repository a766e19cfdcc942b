"""A bad batch or a bad model is refused before native code can leave its memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import bfloat16, float32

from disagg_api.errors import ConfigError
from disagg_worker.core.plan import Chunk, Sampling
from disagg_worker.kernels.cpu import CpuKernels
from disagg_worker.kernels.cpu.build import library_file
from disagg_worker.kernels.interface import Batch, Norm
from disagg_worker.kernels.self_check import Probe

GOOD = Batch.from_chunks([Chunk([1, 2], 0, [0], Sampling())])


@pytest.fixture
def kernels():
    return CpuKernels("portable", library_file("portable"), 2)


def batch_of(*chunks):
    return Batch.from_chunks(chunks)


def good_but(**fields):
    return replace(GOOD, **{name: np.array(values, np.int32) for name, values in fields.items()})


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (batch_of(Chunk([101], 0, [0])), "vocabulary"),
        (batch_of(Chunk([-1], 0, [0])), "vocabulary"),
        (batch_of(Chunk([1], 32, [0, 1, 0])), "rope"),
        (batch_of(Chunk([1], -1, [0])), "rope"),
        (batch_of(Chunk([1], 0, [2])), "outside the pool"),
        (batch_of(Chunk([1], 16, [0])), "too short"),
        (batch_of(Chunk([1], 16, [0, 1]), Chunk([1], 16, [0])), "too short"),
        (batch_of(Chunk([1] * 33, 0, [0, 1, 0])), "max_rows"),
        (batch_of(Chunk([1], 0, [0]), Chunk([], 0, [1])), "row_starts"),
        (good_but(row_starts=[0, 3]), "row_starts"),
        (good_but(positions=[20, 0]), "gap"),
        (good_but(positions=[0]), "disagree"),
        (good_but(output_rows=[2]), "not a row"),
        (good_but(output_rows=[0] * 33), "max_outputs"),
    ],
)
def test_a_bad_batch_is_refused_untouched_and_the_next_one_runs(kernels, batch, words):
    probe = Probe(float32, float32, max_tokens=32)
    pool = probe.empty_pool()
    run = probe.compile(kernels, pool)
    with pytest.raises(ValueError, match=words):
        run(batch)
    assert pool.isnan().all()
    assert run(GOOD).isfinite().all()


@pytest.mark.parametrize(
    ("shape", "words"),
    [({"hidden": 33}, "33 columns; set model.dtype"), ({"head_dim": 258}, "258; set engine")],
)
def test_a_size_that_the_kernels_lack_names_the_fix(kernels, shape, words):
    with pytest.raises(ConfigError, match=words):
        Probe(bfloat16, bfloat16, **shape).error(kernels)


@pytest.mark.parametrize(
    ("operation", "error", "words"),
    [
        (lambda k, x: x * 2, TypeError, "Activation"),
        (lambda k, x: torch.ones(1, 8), TypeError, "straight from another kernel"),
        (lambda k, x: k.linear(x, k.pack(torch.ones(8, 6))), ValueError, "8 features meet 6"),
        (lambda k, x: k.linear(x, k.pack(torch.ones(6, 8)), add=x), ValueError, "`add`"),
        (lambda k, x: k.linear(x, k.pack(torch.ones(8, 8).half())), ValueError, "float16"),
        (lambda k, x: k.gated_linear(x, k.pack(torch.ones(8, 8))), ValueError, "pack_gated"),
        (lambda k, x: k.rms_norm(x, Norm(torch.ones(8).bfloat16(), 0)), ValueError, "float32"),
        (lambda k, x: k.attention(x, torch.ones(1, 2, 3, 4, 2), None, scale=1), ValueError, "head"),
    ],
)
def test_a_mistake_in_a_model_fails_as_it_is_recorded(kernels, operation, error, words):
    table = kernels.pack(torch.ones(4, 8))
    with pytest.raises(error, match=words):
        kernels.compile(
            lambda b: operation(kernels, kernels.embed(table, b)), max_rows=1, max_outputs=1
        )


def test_an_operation_outside_compile_says_so(kernels):
    with pytest.raises(RuntimeError, match="compile"):
        kernels.embed(kernels.pack(torch.ones(4, 8)), GOOD)
