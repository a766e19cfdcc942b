import pytest
import torch

from tests.support.models import tiny_model


@pytest.fixture(scope="module", autouse=True)
def _one_torch_thread():
    """More would spin on the core that the other test process needs."""
    torch.set_num_threads(1)


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama that the test may damage."""
    return tiny_model(tmp_path / "model", small_vocabulary=True)
