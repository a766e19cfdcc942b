"""Runs the Triton kernels that a model uses against the reference, before they serve anyone."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.ops.interface import Kernels
from disagg_worker.ops.self_check import FP8_TOLERANCE, TOLERANCES, wrong_results
from disagg_worker.ops.torch import ReferenceKernels
from disagg_worker.ops.triton import TritonKernels
from disagg_worker.ops.triton.batch import NONE
from disagg_worker.ops.triton.compressed_check import check_compressed
from disagg_worker.ops.triton.trials import Trials
from disagg_worker.ops.triton.variants import Variants
from disagg_worker.sampling.gumbel import sample

_SAMPLINGS = (
    SamplingParams(),
    SamplingParams(temperature=1.5, seed=1),
    SamplingParams(temperature=2, top_k=40, seed=2, choice=1),
    SamplingParams(temperature=1, top_p=0.8, seed=2**63),
    SamplingParams(temperature=2, top_k=300, top_p=0.9, seed=4),
)


def check(kernels: TritonKernels, variants: Variants) -> None:
    for name, error, tolerance in errors(kernels, kernels.dtype, variants):
        if not error <= tolerance:  # NaN fails too.
            raise wrong_results(
                kernels,
                f"{name} is {error:.1e} from the reference, and the limit is {tolerance:.0e}",
            )
    for sizes in list(kernels.compressed.used):
        check_compressed(kernels, sizes, kernels.dtype)
    _check_sampler(kernels, kernels.dtype)
    _check_copies(kernels)


def errors(
    kernels: Kernels, dtype: torch.dtype, variants: Variants
) -> Iterator[tuple[str, float, float]]:
    """Each trial's name, its largest error as a share of its largest value, and the limit."""
    for name, trial, dtypes in list(_trials(variants)):
        actual, expected = (trial(Trials(each, dtype)) for each in (kernels, ReferenceKernels()))
        limits = (TOLERANCES.get(each, FP8_TOLERANCE) for each in (dtype, *dtypes))
        yield name, float((actual - expected).abs().max() / expected.abs().max()), max(limits)


def _trials(
    variants: Variants,
) -> Iterator[tuple[str, Callable[[Trials], Tensor], list[torch.dtype]]]:
    """With what else rounds in each. All but the first are tiled for decode, then for prefill."""
    yield "a dense layer", Trials.rows, []
    for heads in variants.attention:
        for rows in (1, 9):
            trial = partial(Trials.attention, heads=heads, rows=rows)
            yield f"attention with {heads}", trial, [heads.kv_dtype]
    for form in variants.multiplies:
        for rows, depth in ((3, 1024), (70, 128)):
            trial = partial(Trials.multiply, form=form, rows=rows, depth=depth)
            yield f"a multiply by {form}", trial, []
    for form in variants.experts:
        for rows in (3, 70):
            yield f"a mixture of {form}", partial(Trials.experts, form=form, rows=rows), []


def _check_sampler(kernels: TritonKernels, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    logits = (2 * torch.randn(len(_SAMPLINGS) + 1, 1000, generator=generator)).to(dtype)
    logits[-1, -1] = torch.nan
    expected: list[int] = []
    seqs: list[ScheduledSeq] = []
    for row, sampling in zip(logits.float().numpy(), (*_SAMPLINGS, SamplingParams()), strict=True):
        seq = ScheduledSeq([0], len(seqs), [[0]], sampling, banned_tokens=[int(row.argmax())])
        token = sample(row, sampling, seq.end, seq.banned_tokens)
        seqs.append(seq)
        expected.append(NONE if token is None else token)
    batch = kernels.upload(kernels.fitted(seqs), seqs)
    kernels.sample(logits.to(kernels.device), batch)
    if (actual := batch.sampled.tolist()) != expected:
        raise wrong_results(kernels, f"they sample {actual}, and the reference {expected}")


def _check_copies(kernels: TritonKernels) -> None:
    generator = torch.Generator().manual_seed(0)
    pool = torch.randint(256, (40_000,), dtype=torch.uint8, generator=generator)
    spans = [(20_000, 20_000), (16, 48)]
    expected = torch.zeros_like(pool)
    for offset, size in spans:
        expected[offset : offset + size] = pool[offset : offset + size]
    packed, copy = (torch.zeros_like(pool, device=kernels.device) for _ in range(2))
    kernels.gather(pool.to(kernels.device), spans, packed)
    kernels.scatter(copy, spans, packed)
    if not torch.equal(copy.cpu(), expected):
        raise wrong_results(kernels, "blocks change on their way through a transfer's buffer")
