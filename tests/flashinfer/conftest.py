"""`make test-flashinfer` installs FlashInfer, and runs these under Triton's interpreter."""

import os
import tempfile
from types import SimpleNamespace

import pytest

# FlashInfer reads these as it is imported.
_home = tempfile.TemporaryDirectory()
os.environ.update(
    FLASHINFER_WORKSPACE_BASE=_home.name,
    FLASHINFER_CUBIN_DIR=f"{_home.name}/cubins",
    FLASHINFER_CUDA_ARCH_LIST="10.0a",
    FLASHINFER_NO_DOWNLOAD="1",
    FLASHINFER_DISABLE_JIT="1",
)


@pytest.fixture(scope="session")
def _library():
    from tests.flashinfer.native import on_a_b200
    from tests.triton.interpreter import hasten

    hasten()
    with on_a_b200() as native:
        yield native


@pytest.fixture
def native(_library):
    """The stand-in for FlashInfer's compiled code."""
    _library.calls.clear()
    _library.faults.clear()
    return _library


@pytest.fixture
def worker(native, monkeypatch):
    """The table of a worker on a B200. Its fallback is torch: our kernels have no bfloat16 here."""
    from dataclasses import replace

    import torch

    from disagg_worker.ops import table
    from disagg_worker.ops.backend import Backend
    from disagg_worker.ops.triton import rowwise
    from disagg_worker.ops.triton.kernels import TritonKernels
    from disagg_worker.ops.vendor import flashinfer

    torch.set_num_threads(1)
    monkeypatch.setattr(table, "_results", {})
    monkeypatch.setattr(flashinfer, "require_prebuilt", lambda: None)
    gate = rowwise.gate
    monkeypatch.setattr(rowwise, "gate", lambda x, limit: gate(x.float(), limit).to(x.dtype))

    def start(dtype=torch.bfloat16):
        own = TritonKernels(torch.device("cpu"), dtype)
        own.card = replace(own.card, major=10)
        return table.Ops(Backend("cpu", dtype), *flashinfer.flashinfer_kernels(own))

    return SimpleNamespace(start=start, torch=table.Ops(Backend()))
