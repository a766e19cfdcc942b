"""An earlier commit's operator, routers and workers are replaced by this checkout's, under load."""

import os

import pytest

from disagg_api.spec import ROLES
from e2e.harness.chart import CHART, IMAGES, Release
from e2e.harness.client import Client, Load
from e2e.harness.deployment import TINY_MODEL, Deployment, tiny_spec
from e2e.harness.node.sandbox import EARLIER_SOURCE, EARLIER_TAG
from e2e.harness.tools import REPO
from e2e.harness.waiting import wait_for
from e2e.suite.injection import ordered, with_faults
from tests.support.earlier import source_of
from tests.support.models import tiny_model


@pytest.fixture
def earlier_chart():
    commit = os.environ.get("UPGRADE_FROM") or pytest.fail("name a commit: make e2e-upgrade FROM=")
    with source_of(commit, EARLIER_SOURCE):
        yield EARLIER_SOURCE / CHART.relative_to(REPO)


def test_an_upgrade_loses_no_request(cluster, namespace, earlier_chart):
    for file in tiny_model(cluster.shared / TINY_MODEL, small_vocabulary=True).iterdir():
        file.chmod(0o644)
    cluster.create_namespace("disagg-system")
    earlier = {name: f"{image.partition(':')[0]}:{EARLIER_TAG}" for name, image in IMAGES.items()}
    Release(cluster, "disagg-system", earlier_chart).install(*as_values(earlier))
    chat = Deployment(cluster, namespace, "chat")
    spec = tiny_spec({role: {"replicas": 2} for role in ROLES})
    del spec["router"]["split"]  # The release has no such field, so the upgrade ends in `auto`.
    chat.apply(with_faults(chat, spec))
    chat.wait_until_ready()
    client = Client(chat)
    client.wait_until_ready(workers=4)
    before = client.fingerprints()

    def images():
        return [pod["spec"]["containers"][0]["image"] for pod in chat.owned("pods")]

    with ordered(cluster, "step-seconds", 0.02), Load(client).running() as load:
        cluster.kubectl("apply", "--server-side", "--force-conflicts", "-f", str(CHART / "crds"))
        Release(cluster, "disagg-system").upgrade(*as_values(IMAGES))
        new = sorted([IMAGES["control"], *[IMAGES["worker"]] * 4])
        wait_for("every pod to be replaced", lambda: sorted(images()) == new, poll_s=0.5)
        chat.wait_until_ready()

    client.wait_until_ready(workers=4)
    print(f"{load.count} answers, from {before} to {client.fingerprints()}")


def as_values(images):
    return [f"images.{name}={image}" for name, image in images.items()]
