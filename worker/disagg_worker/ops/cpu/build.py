"""Compiles the library, once for each instruction set that this kind of machine may have.

The package's build hook runs this file by itself, so it imports only the standard library.
After a change to src/, run it as a script to rebuild in place: every path, or those named.
"""

import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent

_AVX512_FLAGS = "-DDISAGG_AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl"
_VNNI_FLAGS = f"{_AVX512_FLAGS} -DDISAGG_VNNI -mavx512vnni"
# Fastest first.
PATH_FLAGS = {
    "avx512": f"{_VNNI_FLAGS} -DDISAGG_BF16 -mavx512bf16 -mavx512vbmi",
    "avx512vnni": _VNNI_FLAGS,
    "avx512f": _AVX512_FLAGS,
    "avx2": "-DDISAGG_AVX2 -mfma -mavx2 -mf16c",
    "portable": "",
}
# With contraction on, the compiler could round the same sum differently in two tile shapes.
_COMMON_FLAGS = (
    "-std=c++17 -O2 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra "
    "-shared -fPIC -fvisibility=hidden -pthread"
)


def library_file(path: str) -> Path:
    return FOLDER / f"libdisagg_{path}.so"


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compile_library(flags: Sequence[str], target: Path) -> Path:
    # A running worker has the old file mapped, so that one is replaced and never written to.
    partial = target.with_suffix(f".{os.getpid()}.so")
    source = FOLDER / "src" / "library.cpp"
    subprocess.run([*compiler(), *_COMMON_FLAGS.split(), *flags, source, "-o", partial], check=True)
    return partial.replace(target)


def build(paths: Sequence[str] = ()) -> list[Path]:
    paths = paths or (list(PATH_FLAGS) if platform.machine() == "x86_64" else ["portable"])
    with ThreadPoolExecutor() as executor:
        flags = (PATH_FLAGS[path].split() for path in paths)
        return list(executor.map(compile_library, flags, map(library_file, paths)))


if __name__ == "__main__":
    build(sys.argv[1:])
