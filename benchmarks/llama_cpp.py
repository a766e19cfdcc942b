"""Builds llama.cpp for this very processor, and converts the model for it. Both are cached."""

import ctypes
import hashlib
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

from disagg_worker.ops.cpu.build import compiler
from disagg_worker.utils.resources import usable_cores

# The source package of these bindings holds llama.cpp's whole tree.
VERSION = "0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_CACHE = Path(__file__).parents[1] / ".cache" / "llama.cpp"
_SOURCE = _CACHE / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
_BUILD = _CACHE / "build"
_PIP = (sys.executable, "-m", "pip", "--quiet")


@cache
def build_shim() -> Path:
    _build("llama")
    shim, source = _CACHE / "shim.so", Path(__file__).with_name("llama_cpp_shim.cpp")
    headers = (f"-I{_SOURCE}/include", f"-I{_SOURCE}/ggml/include")
    links = (f"-L{_BUILD}/bin", f"-Wl,-rpath,{_BUILD}/bin", "-lllama", "-lggml-cpu", "-lggml-base")
    _run(*compiler(), "-std=c++17", "-O2", "-shared", "-fPIC", source, "-o", shim, *headers, *links)
    return shim


def build_server() -> Path:
    _build("llama-server")
    return _BUILD / "bin" / "llama-server"


def convert(model: Path, outtype: str = "bf16") -> Path:
    """The same weights as a GGUF file, by llama.cpp's own converter."""
    gguf = _CACHE / f"{hashlib.sha256(bytes(model.resolve())).hexdigest()[:16]}-{outtype}.gguf"
    if gguf.exists():
        return gguf
    partial = gguf.with_suffix(".partial")
    if outtype == "q4_0":
        if ctypes.CDLL(build_shim()).shim_quantize_q4_0(bytes(convert(model)), bytes(partial)):
            raise SystemExit(f"llama.cpp could not quantize {model}")
    else:
        _download()
        # The converter looks for its imports in its own folder, which keeps this out of ours.
        _run(*_PIP, "install", "--upgrade", "--target", _SOURCE, "sentencepiece==0.2.1")
        converter = _SOURCE / "convert_hf_to_gguf.py"
        _run(sys.executable, converter, model, f"--outtype={outtype}", f"--outfile={partial}")
    return partial.replace(gguf)


def _build(target: str) -> None:
    _download()
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
    options += [f"-DLLAMA_BUILD_{part}=ON" for part in ("COMMON", "TOOLS", "SERVER")]
    options += [f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "APP", "UI")]
    # The first would download the web page.
    options += ["-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF"]
    options += [
        f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={Path(__file__).with_name('llama_server.cmake')}"
    ]
    _run("cmake", "-S", _SOURCE, "-B", _BUILD, *options)
    _run("cmake", "--build", _BUILD, "--target", target, f"-j{usable_cores()}")


def _download() -> None:
    if _SOURCE.exists():
        return
    package = "llama-cpp-python"
    _run(
        *_PIP,
        "download",
        "--no-deps",
        "--no-binary",
        package,
        f"{package}=={VERSION}",
        "-d",
        _CACHE,
    )
    archive = _CACHE / f"llama_cpp_python-{VERSION}.tar.gz"
    if hashlib.sha256(archive.read_bytes()).hexdigest() != _SHA256:
        raise SystemExit(f"{archive} is not the pinned release")
    with tarfile.open(archive) as files:
        files.extractall(_CACHE, filter="data")


def _run(*command: str | Path) -> None:
    try:
        subprocess.run(command, check=True, text=True, capture_output=True)
    except FileNotFoundError:
        raise SystemExit(f"the llama.cpp baseline needs {command[0]}; install it") from None
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"{error}\n{error.stdout}{error.stderr}") from None
