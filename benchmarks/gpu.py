"""Times attention and sampling on a GPU, and prints them beside their targets.

    python -m benchmarks.gpu

GQA has Llama 3 8B's shape, and MLA that of a DeepSeek-V3 rank at TP 4. Each line names the kernel
that a worker would choose. A figure is the median of replays of a CUDA graph, on random data in
shuffled blocks. Before each replay a large read empties the L2 cache. `--toy` runs the same code
at sizes that the interpreter can manage, and its figures mean nothing.
"""

import argparse
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import InputBatch, LongPrompt
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.loader.sizing import DEFAULT_BLOCK_TOKENS
from disagg_worker.ops.interface import KVCache, SamplingTensors
from disagg_worker.ops.table import Ops
from disagg_worker.ops.triton.kernels import TritonKernels
from disagg_worker.ops.vendor.libraries import libraries_for

ROOFLINE_TARGET = 0.85
PREFILL_TARGET = 0.95
MLA_BLOCK_TOKENS = 32
REPLAYS = 30
FLUSH_BYTES = 512 << 20
BACK_ENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
SAMPLINGS = {
    "greedy": SamplingParams(),
    "temperature": SamplingParams(temperature=1),
    "top-k 50": SamplingParams(temperature=1, top_k=50),
    "top-p 0.95": SamplingParams(temperature=1, top_p=0.95),
}


class Load(NamedTuple):
    requests: int
    tokens: int
    new_tokens: int = 1

    def __str__(self) -> str:
        return f"{self.requests} x {self.tokens} tokens, {self.new_tokens} new"

    @property
    def pairs(self) -> float:
        return self.requests * self.new_tokens * (self.tokens - self.new_tokens / 2)


@dataclass(frozen=True)
class Sizes:
    heads: int
    kv_heads: int
    # Also that of MLA's values, and of its keys without RoPE.
    head_dim: int
    latent: int
    rope_dim: int
    vocab: int
    copy_bytes: int
    matrix_side: int
    decodes: tuple[Load, ...]
    prefills: tuple[Load, ...]
    mla_decodes: tuple[Load, ...]
    mla_prefills: tuple[Load, ...]


FULL = Sizes(
    heads=32,
    kv_heads=8,
    head_dim=128,
    latent=512,
    rope_dim=64,
    vocab=128256,
    copy_bytes=2 << 30,
    matrix_side=8192,
    decodes=(Load(1, 100_000), Load(8, 32_768), Load(64, 2048), Load(256, 1024)),
    prefills=(Load(8, 1024, 1024), Load(1, 2048, 2048), Load(1, 8192, 8192), Load(1, 32768, 8192)),
    mla_decodes=(Load(1, 100_000), Load(1, 100_000, 4), Load(64, 2048), Load(64, 2048, 4)),
    mla_prefills=(Load(1, 2048, 2048), Load(1, 8192, 8192), Load(1, 98_304, 8192)),
)
_FEW, _CHUNK = (Load(2, 40, 2),), (Load(1, 30, 20),)
TOY = Sizes(2, 1, 16, 32, 16, 300, 1 << 16, 16, _FEW, _CHUNK, _FEW, _CHUNK)


class Bench:
    def __init__(self, kernels: TritonKernels, sizes: Sizes) -> None:
        self._kernels, self._sizes, self._device = kernels, sizes, kernels.device
        self._on_gpu, self._dtype = kernels.device.type == "cuda", kernels.dtype
        source = torch.randint(256, (sizes.copy_bytes,), dtype=torch.uint8, device=self._device)
        # In a graph, a plain copy would go to the copy engine, which is slower than a kernel.
        self._bandwidth = 2 * sizes.copy_bytes / self._seconds(source.view(torch.float32).neg)
        square = self._noise(sizes.matrix_side, sizes.matrix_side)
        self._flop_per_s = 2 * sizes.matrix_side**3 / self._seconds(partial(square.mm, square))

    def lines(self) -> Iterator[str]:
        sizes, kv_dtypes = self._sizes, (self._dtype, torch.float8_e4m3fn)
        yield f"Memory bandwidth, read and written by a copy: {self._bandwidth / 1e9:.0f} GB/s"
        yield f"A large multiply in {self._dtype}: {self._flop_per_s / 1e12:.0f} TFLOP/s"
        for kv_dtype, load in product(kv_dtypes, sizes.decodes):
            yield self._decode(load, kv_dtype, mla=False)
        for kv_dtype, load in product(kv_dtypes, sizes.mla_decodes):
            yield self._decode(load, kv_dtype, mla=True)
        yield from map(self._prefill, sizes.prefills)
        yield from map(self._mla_prefill, sizes.mla_prefills)
        for name, sampling in SAMPLINGS.items():
            yield self._sampling(name, sampling, sizes.decodes[-1].requests)

    def _decode(self, load: Load, kv_dtype: torch.dtype, *, mla: bool) -> str:
        sizes, ops = self._sizes, self._ops()
        cache, upload = self._paged(ops, load, kv_dtype, mla=mla)
        key_dim, value_dim = cache.data.shape[-1], sizes.latent if mla else sizes.head_dim
        queries = self._noise(load.requests * load.new_tokens, sizes.heads * key_dim)
        attend = partial(ops.mla_attention, kv_lora_rank=sizes.latent) if mla else ops.attention
        attend = partial(attend, queries, cache, scale=key_dim**-0.5)
        # A first call shows the planner this shape, as a worker's trial step does.
        attend(upload(load.new_tokens))
        seconds = self._seconds(partial(attend, upload(load.new_tokens)))
        flop = 2 * load.pairs * sizes.heads * (key_dim + value_dim)
        share = max(cache.data.nbytes / self._bandwidth, flop / self._flop_per_s) / seconds
        (kernel,) = ops.kernel_names().values()
        return (
            f"{'MLA decode' if mla else 'Decode attention'}, {load}, {kv_dtype}, {kernel}: "
            f"{seconds * 1e6:.0f} us, {share:.0%} of the roofline; target {ROOFLINE_TARGET:.0%}: "
            f"{_verdict(share >= ROOFLINE_TARGET)}"
        )

    def _prefill(self, load: Load) -> str:
        sizes, ops = self._sizes, self._ops()
        cache, upload = self._paged(ops, load, self._dtype, mla=False)
        queries = self._noise(load.requests * load.new_tokens, sizes.heads * sizes.head_dim)
        paged = partial(ops.attention, queries, cache, scale=sizes.head_dim**-0.5)
        paged(upload(1))
        batch = _all_long(upload(1), load)
        unpaged = partial(ops.long_prompts.gqa, queries, cache, batch, scale=sizes.head_dim**-0.5)
        return "Prefill attention, " + self._beside_torch(
            ops, load, unpaged, partial(paged, batch), sizes.kv_heads, sizes.head_dim
        )

    def _mla_prefill(self, load: Load) -> str:
        sizes, ops = self._sizes, self._ops()
        cache, upload = self._paged(ops, load, self._dtype, mla=True)
        heads, latent, key_dim = sizes.heads, sizes.latent, sizes.head_dim + sizes.rope_dim
        queries, scale = self._noise(load.new_tokens, heads * key_dim), key_dim**-0.5
        w_uk = self._noise(heads * latent, sizes.head_dim) * latent**-0.5
        w_uv = self._noise(heads * sizes.head_dim, latent) * latent**-0.5
        w_uk, w_uv = (ops.pack_heads(weight.cpu(), heads) for weight in (w_uk, w_uv))

        def absorbed(batch: InputBatch) -> Tensor:
            nope, rope = queries.view(len(queries), heads, -1).tensor_split([sizes.head_dim], 2)
            folded = ops.head_linear(nope.flatten(1), w_uk).view(len(queries), heads, latent)
            both = torch.cat([folded, rope], dim=2).flatten(1)
            mixed = ops.mla_attention(both, cache, batch, scale=scale, kv_lora_rank=latent)
            return ops.head_linear(mixed, w_uv)

        absorbed(upload(1))
        batch = _all_long(upload(1), load)
        expanded = partial(ops.long_prompts.mla, queries, w_uk, w_uv, cache, batch, scale=scale)
        return "MLA prefill, " + self._beside_torch(
            ops, load, expanded, partial(absorbed, batch), heads, key_dim
        )

    def _beside_torch(
        self,
        ops: Ops,
        load: Load,
        unpaged: Callable[[], Tensor],
        paged: Callable[[], Tensor],
        kv_heads: int,
        key_dim: int,
    ) -> str:
        """Our time includes gathering, expanding and merging. Torch's keys are ready for it."""
        heads, value_dim, started = self._sizes.heads, self._sizes.head_dim, time.perf_counter()
        result = unpaged()
        first_s = time.perf_counter() - started
        torch.testing.assert_close(result, paged(), atol=0.06, rtol=0.06)
        rivals = dict(self._rivals(load, kv_heads, key_dim))
        fastest, seconds = min(rivals, key=rivals.__getitem__), self._seconds(unpaged)
        flop, share = 2 * load.pairs * heads * (key_dim + value_dim), rivals[fastest] / seconds
        return (
            f"{load}, {ops.kernel_names()['unpaged_attention']}: {seconds * 1e6:.0f} us, "
            f"{flop / seconds / 1e12:.0f} TFLOP/s, first call {first_s:.1f} s; paged "
            f"{self._seconds(paged, replays=3) * 1e6:.0f} us; {share:.0%} of torch's fastest "
            f"({fastest}); target {PREFILL_TARGET:.0%}: {_verdict(share >= PREFILL_TARGET)}"
        )

    def _rivals(self, load: Load, kv_heads: int, key_dim: int) -> Iterator[tuple[str, float]]:
        """Each back end of torch's that takes this shape: the chunk, and its prefix unmasked."""
        queries, calls = self._noise(load.requests, self._sizes.heads, load.new_tokens, key_dim), []
        # On the CPU, FlashAttention needs values as wide as the keys.
        widths = (key_dim, self._sizes.head_dim if self._on_gpu else key_dim)
        for tokens, causal in ((load.new_tokens, True), (load.tokens - load.new_tokens, False)):
            if tokens:
                kv = [self._noise(load.requests, kv_heads, tokens, width) for width in widths]
                attend = partial(scaled_dot_product_attention, queries, *kv, is_causal=causal)
                calls.append(partial(attend, enable_gqa=kv_heads < self._sizes.heads))
        for back_end in BACK_ENDS:
            seconds, quiet = None, warnings.catch_warnings(action="ignore")
            with sdpa_kernel(back_end), suppress(RuntimeError), quiet:
                seconds = sum(self._seconds(call, replays=9) for call in calls)
            if seconds:
                yield back_end.name.lower(), seconds

    def _ops(self) -> Ops:
        """New kernels each time, since they keep their largest head shape."""
        kernels = TritonKernels(self._device, self._dtype)
        return Ops(kernels, *libraries_for(kernels))

    def _paged(
        self, ops: Ops, load: Load, kv_dtype: torch.dtype, *, mla: bool
    ) -> tuple[KVCache, Callable[[int], InputBatch]]:
        """A cache, and what plans the load's batch for a decode of so many tokens."""
        sizes, block_tokens = self._sizes, MLA_BLOCK_TOKENS if mla else DEFAULT_BLOCK_TOKENS
        blocks = load.requests * ceil_div(load.tokens, block_tokens)
        tables = torch.tensor(random.Random(0).sample(range(blocks), blocks))
        seqs = [
            ScheduledSeq([0] * load.new_tokens, load.tokens - load.new_tokens, [table])
            for table in tables.view(load.requests, -1).tolist()
        ]
        shape = (2, sizes.kv_heads, block_tokens, sizes.head_dim)
        if mla:
            shape = (1, 1, block_tokens, sizes.latent + sizes.rope_dim)
        cache = KVCache(self._noise(blocks, *shape).to(kv_dtype))
        return cache, partial(ops.upload, InputBatch.from_seqs(seqs))

    def _sampling(self, name: str, sampling: SamplingParams, requests: int) -> str:
        column = partial(torch.full, (requests,), device=self._device)
        params = SamplingTensors(
            positions=torch.arange(requests, dtype=torch.int32, device=self._device),
            temperatures=column(sampling.temperature, dtype=torch.float32),
            top_ks=column(sampling.top_k, dtype=torch.int32),
            top_ps=column(sampling.top_p, dtype=torch.float64),
            seeds=column(sampling.seed, dtype=torch.int64),
            choices=column(sampling.choice, dtype=torch.int32),
        )
        logits = 3 * self._noise(requests, self._sizes.vocab)
        seconds = self._seconds(partial(self._kernels.sample, logits, params))
        return f"Sampling, {requests} rows, {name}: {seconds * 1e6:.0f} us"

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device)

    def _seconds(self, work: Callable[[], object], replays: int = REPLAYS) -> float:
        started = time.perf_counter()
        work()  # On a GPU, this run only compiles.
        return replay_seconds(work, replays) if self._on_gpu else time.perf_counter() - started


def _all_long(batch: InputBatch, load: Load) -> InputBatch:
    count, start = load.new_tokens, load.tokens - load.new_tokens
    prompts = (LongPrompt(slot * count, count, start, slot) for slot in range(load.requests))
    return replace(batch, long_prompts=tuple(prompts))


def replay_seconds(work: Callable[[], object], replays: int = REPLAYS) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    flush = torch.ones(FLUSH_BYTES // 4, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(replays)]
    for start, end in events:
        flush.sum()  # A write would leave lines for the timed work to write back.
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the code")
    toy, kernels = parser.parse_args(arguments).toy, TritonKernels()
    if kernels.device.type == "cuda":
        print(torch.cuda.get_device_name(kernels.device))
    elif not toy:
        parser.error("the interpreter is too slow for real sizes; add --toy")
    for line in Bench(kernels, TOY if toy else FULL).lines():
        print(line, flush=True)


if __name__ == "__main__":
    main()
