"""Shared by the two folders that run in processes of their own."""

import pytest

from tests.gpu.harness import DEVICE, GREEDY, SEEDED, continuation, prompt, reference_for
from tests.support.models import tiny_model
from tests.triton.interpreter import hasten

hasten()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its second layer has a window."""
    window = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen2", small_vocabulary=True, **window)


@pytest.fixture(scope="session")
def reference(model):
    return reference_for(model)


@pytest.fixture(scope="session")
def jobs():
    """Two chunks, a whole block and a short prompt; a GPU has time for answers that span blocks."""
    count = 3 if DEVICE == "cpu" else 40
    return [(prompt(38), count, GREEDY), (prompt(16), count + 1, SEEDED), (prompt(3), 2, GREEDY)]


@pytest.fixture(scope="session")
def expected(reference, jobs):
    return [continuation(reference, *job) for job in jobs]


@pytest.fixture(scope="session", autouse=True)
def check_kernels():
    """Loads skip the kernels' checks, which have tests of their own. Its value turns them on."""
    from disagg_worker.ops import table

    with pytest.MonkeyPatch.context() as patch:
        real = table.passes
        patch.setattr(table, "passes", lambda *_: True)
        yield lambda monkeypatch: monkeypatch.setattr(table, "passes", real)
