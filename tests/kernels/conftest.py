"""Every path that this machine can run, and the BF16 path over emulated instructions."""

import fcntl
import os
from functools import partial
from pathlib import Path

import pytest
import torch

from disagg_worker.ops.cpu import CpuKernels
from disagg_worker.ops.cpu.build import PATH_FLAGS, compile_library, library_file
from disagg_worker.ops.cpu.native import usable_paths

EMULATED = "avx512-emulated"


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """On tensors this small, torch's threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    """Compiled once for all of a run's processes."""
    base = tmp_path_factory.getbasetemp()
    library = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "emulated.so"
    headers = Path(__file__).with_name("emulated_avx512")
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            real = PATH_FLAGS["avx512f"].split() if "avx512f" in usable_paths() else []
            flags = [f"-DDISAGG_{part}" for part in ("AVX512", "VNNI", "BF16")]
            flags += [f"-I{headers}", "-O1", "-Wno-psabi"]
            compile_library([*real, *flags], library)
    return library


@pytest.fixture(scope="session", params=[*usable_paths(), EMULATED])
def make_kernels(request):
    """Takes the number of threads."""
    if request.param == EMULATED:
        return partial(CpuKernels, EMULATED, request.getfixturevalue("emulated_library"))
    return partial(CpuKernels, request.param, library_file(request.param))


@pytest.fixture
def kernels(make_kernels):
    return make_kernels(2)
