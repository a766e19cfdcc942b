import pytest

from tests.support.models import tiny_model


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama that the test may damage."""
    return tiny_model(tmp_path / "model", small_vocabulary=True)
