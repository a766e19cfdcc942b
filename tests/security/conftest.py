import pytest
import trustme

from disagg_api.security import files
from disagg_router.text.tokenizer import Tokenizer
from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), small_vocabulary=True)


@pytest.fixture(scope="session")
def tokenizer(model):
    return Tokenizer(model)


@pytest.fixture
def authority():
    return trustme.CA()


@pytest.fixture(autouse=True)
def changes_show_at_once(monkeypatch):
    monkeypatch.setattr(files, "RECHECK_S", 0)
