"""Compiles every Triton kernel for H100 and B200, with no GPU, and reports what each one uses.

    python -m benchmarks.gpu_compile [SHAPE ...]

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
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, product
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction, driver

from benchmarks.gpu_shapes import SHAPES, Shape, run_step
from disagg_worker.ops import triton as back_end
from disagg_worker.ops.triton.multiply import DECODE, MIDDLE, PREFILL, warm_up_rows
from disagg_worker.ops.triton.split_kv import PREFILL_TILE_TOKENS

TARGETS = (90, 100)
# The most for one program, on both.
SHARED_BYTES = 227 * 1024
# The tiles of decode attention and latent attention have too few lines for these.
WIDE_TENSOR_CORES = {90: "wgmma", 100: "tcgen05.mma"}
_MULTIPLIES = ("attention_kernel", "sparse_mla_kernel", "multiply_kernel", "experts_kernel")
_TILINGS = {DECODE.rows: "decode", MIDDLE.rows: "middle", PREFILL.rows: "prefill"}
# Hopper names the operands' type, and Blackwell their kind.
_FP8_TENSOR_CORES = r"wgmma\S*\.e4m3\.e4m3|tcgen05\.mma\S*kind::f8f6f4"
_INT8_TENSOR_CORES = r"mma\S*\.s8\.s8|tcgen05\.mma\S*kind::i8"
# They read a few numbers for each row.
_INDEXES = ("route_kernel", "sort_kernel")
_WIDE_LOAD = r"ld\.global\.(v4\.b32|v2\.b64)"
# In Triton's own code, a load of a matrix inside a loop that was not made asynchronous.
_LOAD_IN_LOOP = r"\n {6,}%\S+ = tt\.load .*: tensor<(\d+)x(\d+)x"
_LEAST_TILE_VALUES = 2048
_WIDE_COPY = r"cp\.async\.cg\.shared\.global .*\], 0x10\b"


@dataclass(frozen=True)
class Usage:
    kernel: str
    function: str
    registers: int
    # The stack, which is where spilled registers go.
    spilled_bytes: int
    shared_bytes: int
    tensor_cores: str | None
    fp8_tensor_cores: bool
    int8_tensor_cores: bool
    wide_loads: bool
    # Groups of asynchronous copies that stay under way while it computes.
    copies_in_flight: int
    waits_for_a_tile: bool


@contextmanager
def compiling_for(target: int) -> Iterator[dict[CompiledKernel, str]]:
    """Turns launches into compilations, and collects each distinct kernel with its name."""
    compiled: dict[CompiledKernel, str] = {}
    launch = JITFunction.run

    def compile_only(kernel: JITFunction, *args: Any, warmup: bool, **options: Any) -> None:
        name = kernel.__name__.removesuffix("_kernel")
        if options.get("TAIL"):
            name = f"latent {name}"
        if tokens := options.get("TILE_TOKENS"):
            name = f"{'prefill' if tokens == PREFILL_TILE_TOKENS else 'decode'} {name}"
        if "x_scales" in options:
            rounded = "INT8 " if options["ELEMENT"] == "int8" else "FP8 "
            inputs = "" if options["x_scales"] is None else rounded
            name = f"{_TILINGS.get(options['ROWS'], 'float32')} {inputs}{name}"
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
        for rows in warm_up_rows(8192)[2:]:
            run_step(shape, rows, sequences=min(rows - 1, 128))
        for rows in (1, 8):
            run_step(shape, rows, sequences=rows)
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
    loads = re.findall(_LOAD_IN_LOOP, kernel.asm["ttgir"])
    return Usage(
        kernel=name,
        function=kernel.name,
        registers=resources["REG"],
        spilled_bytes=resources["STACK"] + resources["LOCAL"],
        shared_bytes=kernel.metadata.shared,
        tensor_cores=tensor_cores[1] if tensor_cores else None,
        fp8_tensor_cores=bool(re.search(_FP8_TENSOR_CORES, ptx)),
        int8_tensor_cores=bool(re.search(_INT8_TENSOR_CORES, ptx)),
        wide_loads=bool(re.search(_WIDE_COPY if waits else _WIDE_LOAD, ptx)),
        copies_in_flight=max(map(int, waits), default=0),
        waits_for_a_tile=any(int(a) * int(b) >= _LEAST_TILE_VALUES for a, b in loads),
    )


def faults(usages: list[Usage], target: int) -> Iterator[str]:
    for used in usages:
        if used.spilled_bytes:
            yield f"{used.kernel} spills {used.spilled_bytes} bytes"
        if used.shared_bytes > SHARED_BYTES:
            yield f"{used.kernel} needs {used.shared_bytes} bytes of shared memory"
        if not used.wide_loads and used.function not in _INDEXES:
            yield f"{used.kernel} has no 16-byte loads"
        if used.function in _MULTIPLIES:
            narrow = "latent" in used.kernel or used.kernel == "decode attention"
            narrow |= "INT8" in used.kernel and target == 100  # Triton has nothing newer there.
            wanted = "mma.sync" if narrow else WIDE_TENSOR_CORES[target]
            if used.tensor_cores != wanted:
                yield f"{used.kernel} lacks {wanted} instructions"
            if "FP8" in used.kernel and not used.fp8_tensor_cores:
                yield f"{used.kernel} lacks FP8 instructions"
            if "INT8" in used.kernel and not used.int8_tensor_cores:
                yield f"{used.kernel} lacks INT8 instructions"
            if used.copies_in_flight < 2 or used.waits_for_a_tile:
                yield f"{used.kernel} does not load its tiles ahead"


def missing(usages: Iterable[Usage]) -> list[str]:
    compiled = {used.function for used in usages}
    return sorted(
        f"{module}.{name}" for module, name in launched_functions() if name not in compiled
    )


def launched_functions() -> set[tuple[str, str]]:
    """Every Triton function of the back end but the helpers."""
    modules = pkgutil.walk_packages(back_end.__path__, f"{back_end.__name__}.")
    return {
        (module.__name__, name)
        for module in (back_end, *(importlib.import_module(found.name) for found in modules))
        for name, value in vars(module).items()
        if isinstance(value, JITFunction) and name.endswith("_kernel")
    }


def table(report: dict[tuple[Shape, int], list[Usage]]) -> Iterator[str]:
    """A kernel that uses the tensor cores has a line for each shape, and any other has one.

    A line has the worst figures of its variants."""
    lines: dict[tuple[str, str], dict[int, list[Usage]]] = {}
    for (shape, target), usages in report.items():
        for used in usages:
            label = (used.kernel, shape.name if used.tensor_cores else "all")
            lines.setdefault(label, {}).setdefault(target, []).append(used)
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="the start of a name; by default, all of them")
    parser.add_argument("--target", type=int, choices=TARGETS, help="by default, both")
    options = parser.parse_args()
    names = [name for name in SHAPES if name.startswith(tuple(options.shapes) or "")]
    if not names:
        parser.error(f"the shapes are: {'; '.join(SHAPES)}")
    targets = [options.target] if options.target else TARGETS
    report = {}
    for shape, target in product((SHAPES[name] for name in names), targets):
        report[shape, target] = measure(shape, target)
        verdict = "; ".join(faults(report[shape, target], target)) or "no fault"
        print(f"{shape.name}, sm_{target}: {verdict}", file=sys.stderr)
    print(f"Triton {triton.__version__}. Where they differ, figures are sm_90 / sm_100.\n")
    print(*table(report), sep="\n")
    left_out = [] if options.shapes else missing(chain(*report.values()))
    for function in left_out:
        print(f"No shape launches {function}", file=sys.stderr)
    faulty = any(any(faults(usages, target)) for (_, target), usages in report.items())
    return int(faulty or bool(left_out))


if __name__ == "__main__":
    sys.exit(main())
