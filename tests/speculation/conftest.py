import os

import pytest


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.speculation.zoo import Zoo

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "zoo"
    folder.mkdir(exist_ok=True)
    return Zoo(folder)
