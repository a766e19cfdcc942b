"""Times our quantized multiplies and experts on a GPU, beside `scaled_mm` and 16-bit cuBLAS.

    python -m benchmarks.gpu_matmuls

Dense layers are one rank's of Llama 3 70B at TP 4, and experts one rank's of DeepSeek-V3 at EP 8.
They are timed as in `benchmarks.gpu`, with the quantization of their activations. The lines show
where `ops/vendor/cublas.py` should switch from our kernel. With `--toy`, figures mean nothing.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from benchmarks.gpu import replay_seconds
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.checks.rig import prompt
from disagg_worker.ops.interface import ExpertWeights, MoEGate
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.quantized import QuantizedWeight, QuantScheme
from disagg_worker.ops.triton.kernels import TritonKernels
from disagg_worker.ops.vendor import cublas

SCALED_MM_TARGET = 0.9
SCHEMES = {
    "static FP8": QuantScheme("e4m3", activations="fp8_static"),
    "block FP8": QuantScheme("e4m3", 128, torch.float32, "fp8_group"),
    "NVFP4": QuantScheme("e2m1", 16, torch.float8_e4m3fn),
    "AWQ": QuantScheme("int4", 128, torch.float16, zero_points=True),
}
# A large weight repeats this many random rows, which are slow to make.
_DISTINCT_ROWS = 128


@dataclass(frozen=True)
class Sizes:
    # (N, K)
    layers: tuple[tuple[int, int], ...]
    rows: tuple[int, ...]
    hidden: int
    expert_width: int
    own_experts: int
    experts: int
    top_k: int
    expert_tokens: tuple[int, ...]


FULL = Sizes(
    layers=((2560, 8192), (8192, 2048), (14336, 8192), (8192, 7168)),
    rows=(1, 16, 64, 65, 128, 256, 512, 1024, 8192),
    hidden=7168,
    expert_width=2048,
    own_experts=32,
    experts=256,
    top_k=8,
    expert_tokens=(4, 256, 1024, 8192),
)
TOY = Sizes(((16, 128),), (2,), 128, 16, own_experts=2, experts=2, top_k=1, expert_tokens=(3,))


class Bench:
    def __init__(self, kernels: TritonKernels, sizes: Sizes) -> None:
        self._kernels, self._sizes, self._on_gpu = kernels, sizes, kernels.device.type == "cuda"
        self._noise = partial(torch.randn, dtype=kernels.dtype, device=kernels.device)

    def lines(self) -> Iterator[str]:
        for name, layer in product(SCHEMES, self._sizes.layers):
            yield from self._dense(name, *layer)
        for name in SCHEMES:
            yield from self._experts(name)

    def _dense(self, name: str, width: int, depth: int) -> Iterator[str]:
        weight, plain = self._weight(name, width, depth), self._noise(width, depth)
        packed = cublas.Cublas(self._kernels).pack(weight)
        # The CPU's `scaled_mm` has no block scales.
        has_library = packed.kernel is None and (self._on_gpu or name != "block FP8")
        for rows in self._sizes.rows:
            x = self._noise(rows, depth)
            ours = partial(self._kernels.linear, x, packed)
            ours_s, plain_s = self._seconds(ours), self._seconds(partial(torch.mm, x, plain.T))
            line = (
                f"Multiply, {name}, {rows} x {width} x {depth}: ours "
                f"{_rates(ours_s, 2 * rows * width * depth, _size_bytes(weight))}; "
                f"16-bit cuBLAS {plain_s * 1e6:.0f} us"
            )
            if has_library:
                theirs = partial(cublas.multiply, x, packed)
                torch.testing.assert_close(ours(), theirs(), atol=0.05, rtol=0.03)
                line += _beside_library(weight, rows, ours_s, self._seconds(theirs))
            yield line

    def _experts(self, name: str) -> Iterator[str]:
        """cuBLAS gets the same pairs spread evenly, with nothing to route, sort or sum."""
        sizes, kernels = self._sizes, self._kernels
        hidden, width, own = sizes.hidden, sizes.expert_width, sizes.own_experts
        inward = self._weight(name, width, hidden)
        expert = ExpertWeights(inward, inward, self._weight(name, hidden, width))
        packed = kernels.pack_experts(range(own), lambda _: expert)
        gate = MoEGate(top_k=sizes.top_k, score="sigmoid")
        plain = self._noise(own, 3 * width, hidden)
        for tokens in sizes.expert_tokens:
            x, logits = self._noise(tokens, hidden), self._noise(tokens, sizes.experts).float()
            batch = InputBatch.from_seqs(prompt(tokens)).to(kernels.device)
            chosen = logits.topk(sizes.top_k).indices
            here = chosen[chosen < own]
            pairs, active = len(here), max(len(here.unique()), 1)
            ours_s = self._seconds(partial(kernels.moe, x, logits, gate, packed, batch))
            even = self._noise(active, max(round(pairs / active), 1), hidden)
            plain_s = self._seconds(partial(torch.bmm, even, plain[:active].mT))
            read_bytes = active * sum(map(_size_bytes, expert))
            yield (
                f"Experts, {name}, {tokens} tokens, {pairs} pairs here: ours "
                f"{_rates(ours_s, 6 * pairs * width * hidden, read_bytes)}; "
                f"16-bit cuBLAS {plain_s * 1e6:.0f} us"
            )

    def _weight(self, name: str, width: int, depth: int) -> QuantizedWeight:
        few = Noise(self._kernels.dtype).quantized(_DISTINCT_ROWS, depth, SCHEMES[name])
        if few.activations == "fp8_static":
            few.row_scales.fill_(depth**-0.5)  # One scale for the weight, as ModelOpt writes it.
        return few[torch.arange(width) % _DISTINCT_ROWS]

    def _seconds(self, work: Callable[[], Tensor]) -> float:
        started = time.perf_counter()
        work()  # On a GPU, this run only compiles.
        return replay_seconds(work) if self._on_gpu else time.perf_counter() - started


def _beside_library(weight: QuantizedWeight, rows: int, ours_s: float, theirs_s: float) -> str:
    library = "scaled_mm" if weight.has_fp8_inputs else "dequantized cuBLAS"
    used, used_s = ("ours", ours_s) if rows <= cublas.own_rows(weight) else (library, theirs_s)
    text = f"; {library} {theirs_s * 1e6:.0f} us; a worker uses {used}"
    if not weight.has_fp8_inputs:
        return text
    verdict = "met" if theirs_s / used_s >= SCALED_MM_TARGET else "MISSED"
    return f"{text}; target {SCALED_MM_TARGET:.0%} of scaled_mm: {verdict}"


def _rates(seconds: float, flop: int, weight_bytes: int) -> str:
    speeds = f"{flop / seconds / 1e12:.0f} TFLOP/s, {weight_bytes / seconds / 1e9:.0f} GB/s"
    return f"{seconds * 1e6:.0f} us, {speeds}"


def _size_bytes(weight: QuantizedWeight) -> int:
    return sum(part.nbytes for part in weight.tensors.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the code")
    toy, kernels = parser.parse_args().toy, TritonKernels()
    if kernels.device.type != "cuda":
        if not toy:
            parser.error("the interpreter is too slow for real sizes; add --toy")
        kernels = TritonKernels(dtype=torch.float16)
    elif not kernels.card.has_fp8:
        print("This GPU is older than FP8, which all of these formats need")
        return
    for line in Bench(kernels, TOY if toy else FULL).lines():
        print(line, flush=True)


if __name__ == "__main__":
    main()
