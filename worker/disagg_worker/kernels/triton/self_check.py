"""Runs every Triton kernel against the reference, before the back end serves anyone."""

from dataclasses import replace

import torch

from disagg_worker.core.plan import Chunk, Sampling
from disagg_worker.kernels.self_check import Probe, wrong_results
from disagg_worker.kernels.triton import TritonKernels
from disagg_worker.kernels.triton.batch import NONE
from disagg_worker.runtime.sampler import sample

_SAMPLINGS = (
    Sampling(),
    Sampling(temperature=1.5, seed=1),
    Sampling(temperature=2, top_k=40, seed=2, choice=1),
    Sampling(temperature=1, top_p=0.8, seed=2**63),
    Sampling(temperature=2, top_k=300, top_p=0.9, seed=4),
)


def check(kernels: TritonKernels, probe: Probe | None = None) -> None:
    """A probe with the model's heads, block size and dtypes checks the attention that serves it."""
    dtype = torch.bfloat16 if kernels.device.type == "cuda" else torch.float32
    probe = probe or Probe(dtype, dtype)
    lengthened(probe).check(kernels)
    _check_sampler(kernels, probe.dtype)
    _check_copies(kernels)


def lengthened(probe: Probe) -> Probe:
    """With a context that both prefill and decode split and merge, and a window's edge in it."""
    return replace(probe, max_tokens=2560, history=1100, window=1000, steps=((9, 3), (1, 1)))


def _check_sampler(kernels: TritonKernels, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    logits = (2 * torch.randn(len(_SAMPLINGS) + 1, 1000, generator=generator)).to(dtype)
    logits[-1, -1] = torch.nan
    expected: list[int] = []
    chunks: list[Chunk] = []
    for row, sampling in zip(logits.float().numpy(), (*_SAMPLINGS, Sampling()), strict=True):
        chunk = Chunk([0], len(chunks), [0], sampling, banned_tokens=[int(row.argmax())])
        token = sample(row, sampling, chunk.end, chunk.banned_tokens)
        chunks.append(chunk)
        expected.append(NONE if token is None else token)
    batch = kernels.upload(kernels.fitted(chunks), chunks)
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
