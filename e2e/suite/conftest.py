"""The chart's whole-cluster release and the tiny model, which the suite's tests share."""

import pytest

from e2e.harness.chart import Release
from e2e.harness.deployment import TINY_MODEL
from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def release(cluster):
    folder = tiny_model(cluster.shared / TINY_MODEL, small_vocabulary=True)
    for file in folder.iterdir():
        file.chmod(0o644)
    cluster.create_namespace("disagg-system")
    release = Release(cluster, "disagg-system")
    release.install("resyncSeconds=3")
    return release
