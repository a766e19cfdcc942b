import pytest
import torch

from tests.lora.saved import KINDS, save_adapter
from tests.support.models import tiny_model


@pytest.fixture(scope="module", autouse=True)
def _one_torch_thread():
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("base"), small_vocabulary=True)


@pytest.fixture(scope="session")
def adapters(base, tmp_path_factory):
    return {
        name: save_adapter(base, tmp_path_factory.mktemp(name), seed, **config)
        for seed, (name, config) in enumerate(KINDS.items())
    }
