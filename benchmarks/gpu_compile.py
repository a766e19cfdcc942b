"""Compiles every Triton kernel for H100 and B200, with no GPU, and reports what each one uses.

    python -m benchmarks.gpu_compile

The product's own code runs a step on tensors that have shapes and no memory. Each launch that it
makes is compiled instead, so the report is of the very kernels that would serve.
"""

import argparse
import importlib
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction, driver

from disagg_worker.core.plan import Chunk
from disagg_worker.kernels import triton as back_end
from disagg_worker.kernels.interface import Batch, Matrix, Norm, Rope
from disagg_worker.kernels.triton import TritonKernels
from disagg_worker.kernels.triton.batch import PREFILL_RUN_ROWS
from disagg_worker.models.decoder import Decoder, Layer, Linear

TARGETS = (90, 100)
# The most for one program, on both.
SHARED_BYTES = 227 * 1024
# Decode's tiles have too few lines for the wider instructions.
TENSOR_CORES = {
    90: {"prefill attention": "wgmma", "decode attention": "mma.sync"},
    100: {"prefill attention": "tcgen05.mma", "decode attention": "mma.sync"},
}
_WIDE_LOAD = r"ld\.global\.(v4\.b32|v2\.b64)"
_WIDE_COPY = r"cp\.async\.cg\.shared\.global .*\], 0x10\b"


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    layers: int
    qk_norm: bool = False
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype = torch.bfloat16
    block_tokens: int = 16
    decode_rows: int = 1


SHAPES = (
    Shape("Llama 3 8B", 4096, 14336, 32, 8, 128, 128256, 32),
    Shape("Llama 3 8B, FP8", 4096, 14336, 32, 8, 128, 128256, 32, kv_dtype=torch.float8_e4m3fn),
    Shape("Llama 3 70B", 8192, 28672, 64, 8, 128, 128256, 80),
    Shape("Qwen3 8B", 4096, 12288, 32, 8, 128, 151936, 36, qk_norm=True),
    Shape("SmolLM2 135M", 576, 1536, 9, 3, 64, 49152, 30),
)


@dataclass(frozen=True)
class Usage:
    kernel: str
    function: str
    registers: int
    # The stack, which is where spilled registers go.
    spilled_bytes: int
    shared_bytes: int
    tensor_cores: str | None
    wide_loads: bool
    # Groups of asynchronous copies that stay under way while it computes.
    copies_in_flight: int


def run_step(shape: Shape, rows: int = 2048, sequences: int = 64) -> None:
    """One layer, the sampler and a transfer's copies."""
    kernels = TritonKernels(torch.device("meta"))
    capacity = kernels.capacity(
        rows=rows,
        sequences=sequences,
        list_entries=rows + sequences,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        prefill=rows > sequences * shape.decode_rows,
        decode_rows=shape.decode_rows,
    )
    batch = kernels.upload(capacity, [Chunk([0], 0, [0])])
    block = (shape.layers, 2, shape.kv_heads, shape.block_tokens, shape.head_dim)
    pool = torch.empty((30_000, *block), dtype=shape.kv_dtype, device="meta")
    kernels.sample(_decoder(kernels, shape).forward(pool[:, -1:], cast(Batch, batch)), batch)
    pool_bytes = pool.flatten().view(torch.uint8)
    kernels.gather(pool_bytes, [(0, 16 * rows)], pool_bytes)
    kernels.scatter(pool_bytes, [(16, 16)] * sequences, pool_bytes)


def _decoder(kernels: TritonKernels, shape: Shape) -> Decoder:
    def matrix(rows: int, columns: int) -> Matrix:
        return kernels.pack(torch.empty(rows, columns, dtype=shape.dtype, device="meta"))

    def norm(width: int) -> Norm:
        return Norm(torch.empty(width), 1e-5)

    head_norm = norm(shape.head_dim) if shape.qk_norm else None
    qkv_width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
    up = matrix(shape.intermediate, shape.hidden).data
    layer = Layer(
        attention_norm=norm(shape.hidden),
        qkv=Linear(matrix(qkv_width, shape.hidden), None),
        query_norm=head_norm,
        key_norm=head_norm,
        window=None,
        output=Linear(matrix(shape.hidden, shape.heads * shape.head_dim), None),
        mlp_norm=norm(shape.hidden),
        gate_up=Linear(kernels.pack_gated(up, up), None),
        down=Linear(matrix(shape.hidden, shape.intermediate), None),
    )
    table, angles = matrix(shape.vocab, shape.hidden), torch.empty(1, shape.head_dim // 2)
    rope, scale = Rope(angles, angles), shape.head_dim**-0.5
    return Decoder(kernels, table, (layer,), norm(shape.hidden), table, rope, scale)


@contextmanager
def compiling_for(target: int) -> Iterator[dict[CompiledKernel, str]]:
    """Turns launches into compilations, and collects each distinct kernel with its name."""
    compiled: dict[CompiledKernel, str] = {}
    launch = JITFunction.run

    def compile_only(kernel: JITFunction, *args: Any, warmup: bool, **options: Any) -> None:
        name = kernel.__name__.removesuffix("_kernel")
        if "RUN_ROWS" in options:
            name = f"{'prefill' if options['RUN_ROWS'] == PREFILL_RUN_ROWS else 'decode'} {name}"
        compiled[launch(kernel, *args, warmup=True, **options)] = name

    # Triton keeps its compiled kernels by device, so each target poses as a device of its own.
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{target}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", target, 32),
    )
    with patch.object(JITFunction, "run", compile_only), patch.object(driver, "_active", card):
        yield compiled


def measure(shape: Shape, target: int) -> list[Usage]:
    with compiling_for(target) as compiled:
        run_step(shape)
    return [usage(name, kernel) for kernel, name in compiled.items()]


def usage(name: str, kernel: CompiledKernel) -> Usage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    resources = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", report)}
    ptx = kernel.asm["ptx"]
    tensor_cores = re.search(r"\b(tcgen05\.mma|wgmma|mma\.sync)\b", ptx)
    waits = re.findall(r"cp\.async\.wait_group\s+(\d+)", ptx)
    return Usage(
        kernel=name,
        function=kernel.name,
        registers=resources["REG"],
        spilled_bytes=resources["STACK"] + resources["LOCAL"],
        shared_bytes=kernel.metadata.shared,
        tensor_cores=tensor_cores[1] if tensor_cores else None,
        wide_loads=bool(re.search(_WIDE_COPY if waits else _WIDE_LOAD, ptx)),
        copies_in_flight=max(map(int, waits), default=0),
    )


def faults(usages: list[Usage], target: int) -> Iterator[str]:
    for function in sorted(launched_functions() - {used.function for used in usages}):
        yield f"{function} is missing from the report"
    for used in usages:
        if used.spilled_bytes:
            yield f"{used.kernel} spills {used.spilled_bytes} bytes"
        if used.shared_bytes > SHARED_BYTES:
            yield f"{used.kernel} needs {used.shared_bytes} bytes of shared memory"
        if not used.wide_loads:
            yield f"{used.kernel} has no 16-byte loads"
        if wanted := TENSOR_CORES[target].get(used.kernel):
            if used.tensor_cores != wanted:
                yield f"{used.kernel} lacks {wanted} instructions"
            if used.copies_in_flight < 2:
                yield f"{used.kernel} does not load a tile's keys and values ahead"


def launched_functions() -> set[str]:
    """Every Triton function of the back end but the helpers, whose names are private."""
    modules = pkgutil.walk_packages(back_end.__path__, f"{back_end.__name__}.")
    return {
        name
        for module in (back_end, *(importlib.import_module(found.name) for found in modules))
        for name, value in vars(module).items()
        if isinstance(value, JITFunction) and not name.startswith("_")
    }


def table(report: dict[tuple[Shape, int], list[Usage]]) -> Iterator[str]:
    """Attention has a line for each shape. Any other kernel has one, with its worst figures."""
    lines: dict[tuple[str, str], dict[int, list[Usage]]] = {}
    for (shape, target), usages in report.items():
        for used in usages:
            label = (used.kernel, shape.name if used.tensor_cores else "all")
            lines.setdefault(label, {each: [] for each in TARGETS})[target].append(used)
    yield "| Kernel | Shape | Registers | Spilled bytes | Shared KiB | Tensor cores |"
    yield "|---|---|---|---|---|---|"
    for label in sorted(lines, key=lambda label: (label[1] == "all", label[0])):
        figures = [
            (
                max(used.registers for used in usages),
                max(used.spilled_bytes for used in usages),
                triton.cdiv(max(used.shared_bytes for used in usages), 1024),
                usages[0].tensor_cores or "",
            )
            for usages in lines[label].values()
        ]
        cells = [" / ".join(map(str, dict.fromkeys(pair))) for pair in zip(*figures, strict=True)]
        yield f"| {' | '.join([*label, *cells])} |"


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    report = {(shape, target): measure(shape, target) for shape in SHAPES for target in TARGETS}
    print(f"Triton {triton.__version__}. Where they differ, figures are sm_90 / sm_100.\n")
    print(*table(report), sep="\n")
    found = [
        f"{shape.name}, sm_{target}: {fault}"
        for (shape, target), usages in report.items()
        for fault in faults(usages, target)
    ]
    print(*found, sep="\n", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
