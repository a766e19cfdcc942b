"""Times the Triton kernels on a GPU, in Llama 3 8B's shape, and prints them beside their targets.

    python -m benchmarks.gpu

Each figure is the median of replays of a CUDA graph, on random data in shuffled blocks. Before
each replay a large read empties the L2 cache. `--toy` runs the same code at sizes that the
interpreter can manage, and its figures mean nothing.
"""

import argparse
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.ops.interface import KVCache, SamplingTensors
from disagg_worker.ops.table import Ops
from disagg_worker.ops.triton.kernels import TritonKernels

BANDWIDTH_TARGET = 0.85
BLOCK_TOKENS = 16
REPLAYS = 30
FLUSH_BYTES = 512 << 20
BACK_ENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
SAMPLINGS = {
    "greedy": SamplingParams(),
    "temperature": SamplingParams(temperature=1),
    "top-k 50": SamplingParams(temperature=1, top_k=50),
    "top-p 0.95": SamplingParams(temperature=1, top_p=0.95),
}


@dataclass(frozen=True)
class Sizes:
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    copy_bytes: int
    # (requests, tokens in each)
    decodes: tuple[tuple[int, int], ...]
    prefills: tuple[tuple[int, int], ...]


FULL = Sizes(
    heads=32,
    kv_heads=8,
    head_dim=128,
    vocab=128256,
    copy_bytes=2 << 30,
    decodes=((1, 100_000), (8, 32_768), (64, 2048), (256, 1024)),
    prefills=((8, 1024), (1, 2048), (1, 8192), (1, 32_768)),
)
TOY = Sizes(2, 1, 16, vocab=300, copy_bytes=1 << 16, decodes=((2, 40),), prefills=((2, 20),))


class Bench:
    def __init__(self, kernels: TritonKernels, sizes: Sizes) -> None:
        self._kernels, self._sizes, self._device = kernels, sizes, kernels.device
        self._on_gpu = kernels.device.type == "cuda"
        self._dtype = torch.bfloat16 if self._on_gpu else torch.float32

    def lines(self) -> Iterator[str]:
        sizes = self._sizes
        source = torch.randint(256, (sizes.copy_bytes,), dtype=torch.uint8, device=self._device)
        # In a graph, a plain copy would go to the copy engine, which is slower than a kernel.
        bandwidth = 2 * sizes.copy_bytes / self._seconds(source.view(torch.float32).neg)
        yield f"Memory bandwidth, as bytes read and written by a copy: {bandwidth / 1e9:.0f} GB/s"
        for kv_dtype in (self._dtype, torch.float8_e4m3fn):
            for requests, tokens in sizes.decodes:
                yield self._decode(requests, tokens, kv_dtype, bandwidth)
        for requests, tokens in sizes.prefills:
            yield self._prefill(requests, tokens)
        for name, sampling in SAMPLINGS.items():
            yield self._sampling(name, sampling, requests=sizes.decodes[-1][0])

    def _decode(self, requests: int, tokens: int, kv_dtype: torch.dtype, bandwidth: float) -> str:
        attend, _, cache, _ = self._attention(requests, tokens, 1, kv_dtype)
        seconds = self._seconds(attend)
        share = requests * tokens * cache[0].nbytes / BLOCK_TOKENS / seconds / bandwidth
        return (
            f"Decode attention, {requests} x {tokens} tokens, {kv_dtype}: {seconds * 1e6:.0f} us, "
            f"{share:.0%} of bandwidth; target {BANDWIDTH_TARGET:.0%}: "
            f"{_verdict(share >= BANDWIDTH_TARGET)}"
        )

    def _prefill(self, requests: int, tokens: int) -> str:
        """Torch gets the same values in one piece, which is easier than pages."""
        heads, head_dim = self._sizes.heads, self._sizes.head_dim
        attend, queries, cache, tables = self._attention(requests, tokens, tokens, self._dtype)
        q = queries.view(requests, tokens, heads, head_dim).transpose(1, 2)
        k, v = cache[tables].permute(2, 0, 3, 1, 4, 5).flatten(3, 4)[..., :tokens, :].contiguous()
        rivals = dict(self._rivals(q, k, v, attend().view(requests, tokens, heads, head_dim)))
        fastest, seconds = min(rivals, key=rivals.__getitem__), self._seconds(attend)
        operations = 2 * requests * heads * head_dim * tokens**2
        return (
            f"Prefill attention, {requests} x {tokens} tokens: {seconds * 1e6:.0f} us, "
            f"{operations / seconds / 1e12:.0f} TFLOP/s; target, torch's fastest ({fastest}), "
            f"{rivals[fastest] * 1e6:.0f} us: {_verdict(seconds <= rivals[fastest])}"
        )

    def _rivals(self, q: Tensor, k: Tensor, v: Tensor, ours: Tensor) -> Iterator[tuple[str, float]]:
        """Each back end of torch's that takes this shape. Its result must be ours."""
        attend = partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
        for back_end in BACK_ENDS:
            with sdpa_kernel(back_end):
                theirs = None
                with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                    theirs = attend()
                if theirs is not None:
                    torch.testing.assert_close(ours, theirs.transpose(1, 2), atol=0.03, rtol=0.03)
                    yield back_end.name.lower(), self._seconds(attend)

    def _attention(
        self, requests: int, tokens: int, new_tokens: int, kv_dtype: torch.dtype
    ) -> tuple[Callable[[], Tensor], Tensor, Tensor, Tensor]:
        """The launch, and its queries, cache and block tables."""
        sizes, blocks = self._sizes, requests * ceil_div(tokens, BLOCK_TOKENS)
        tables = torch.tensor(random.Random(0).sample(range(blocks), blocks)).view(requests, -1)
        seqs = [
            ScheduledSeq([0] * new_tokens, tokens - new_tokens, [table])
            for table in tables.tolist()
        ]
        self._kernels.heads = sizes.heads, sizes.kv_heads
        batch = Ops(self._kernels).upload(InputBatch.from_seqs(seqs))
        cache = self._noise(blocks, 2, sizes.kv_heads, BLOCK_TOKENS, sizes.head_dim).to(kv_dtype)
        queries = self._noise(requests * new_tokens, sizes.heads * sizes.head_dim)
        attend = partial(
            self._kernels.attention, queries, KVCache(cache), batch, scale=sizes.head_dim**-0.5
        )
        return attend, queries, cache, tables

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

    def _seconds(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()  # On a GPU, this run only compiles.
        return replay_seconds(work) if self._on_gpu else time.perf_counter() - started


def replay_seconds(work: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    flush = torch.ones(FLUSH_BYTES // 4, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPLAYS)]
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
