"""These tests also run on a bare GPU host, so they import neither pydantic nor hypothesis."""

import pytest
import torch

from disagg_worker.ops.triton.kernels import TritonKernels
from tests.triton.interpreter import hasten

hasten()


@pytest.fixture(scope="session")
def kernels():
    torch.set_num_threads(1)
    return TritonKernels()


@pytest.fixture(scope="session")
def narrow(kernels):
    """The 16-bit dtype that serves on a GPU, or the one that the interpreter gets right."""
    return torch.bfloat16 if kernels.device.type == "cuda" else torch.float16


@pytest.fixture(params=["float32", "narrow"])
def dtype(request, narrow):
    return narrow if request.param == "narrow" else torch.float32


@pytest.fixture(autouse=True)
def _seeded_and_poisoned(monkeypatch):
    """The kernels' new tensors start as NaN, so a value that none wrote cannot pass by luck."""
    allocate = torch.Tensor.new_empty

    def poisoned(*args, **options):
        tensor = allocate(*args, **options)
        return tensor.fill_(
            torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max
        )

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    torch.manual_seed(0)
