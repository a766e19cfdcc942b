"""The chart's whole-cluster release and the tiny models, which the suite's tests share."""

import pytest

from e2e.harness.chart import Release
from e2e.harness.deployment import OTHER_MODEL, TINY_MODEL
from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def release(cluster):
    for seed, name in enumerate((TINY_MODEL, OTHER_MODEL)):
        for file in tiny_model(cluster.shared / name, seed=seed, small_vocabulary=True).iterdir():
            file.chmod(0o644)
    cluster.create_namespace("disagg-system")
    release = Release(cluster, "disagg-system")
    # Under a user that the image does not know, as on OpenShift.
    release.install("resyncSeconds=3", "podSecurityContext.runAsUser=1000680000")
    return release
