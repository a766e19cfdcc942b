"""What a pass over a deployment reports to Prometheus and to the autoscaler."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from disagg_api.kubernetes_client import ApiError
from disagg_operator.controller import watcher
from disagg_operator.controller.loop import Controller
from disagg_operator.controller.monitoring import Metrics
from disagg_operator.controller.reconciler import Reconciler
from disagg_operator.controller.writer import Writer
from disagg_operator.resources import kinds
from disagg_operator.settings import Settings
from tests.support.simulated_cluster import Cluster


class EmptyNamespace:
    """Has one deployment and none of its children, and answers the first write with `status`."""

    def __init__(self, status):
        self._refusals = [status] if status else []
        self.resources = [Cluster().resource]

    async def find(self, path, headers=None):
        if path == kinds.DISAGG_DEPLOYMENT.path("team", "chat"):
            return next(iter(self.resources), None)
        is_discovery = path.endswith(kinds.LEADER_WORKER_SET.api_version)
        return {"resources": [{"name": kinds.LEADER_WORKER_SET.plural}]} if is_discovery else None

    async def list_all(self, kind, namespace, selector=""):
        return list(self.resources) if kind == kinds.DISAGG_DEPLOYMENT else [], "1"

    async def request(self, method, path, body, query=None, headers=None):
        if self._refusals:
            raise ApiError(self._refusals.pop(), "no")
        return body


async def values_of(metrics):
    families = text_string_to_metric_families((await metrics.page(None)).body.decode())
    samples = (sample for family in families for sample in family.samples)
    return {(each.name, *each.labels.values()): each.value for each in samples}


@pytest.mark.parametrize(
    ("status", "outcome", "again", "autoscaled"),
    [
        (None, "ok", [], [True]),
        (409, "ok", ["chat"], []),
        (403, "error", [], [False]),
        (429, "error", ["chat"], []),
    ],
)
async def test_a_pass_is_counted_by_its_outcome(status, outcome, again, autoscaled):
    client, metrics, noted = EmptyNamespace(status), Metrics(), []
    reconciler = Reconciler(
        client, Writer(client, b"key"), Settings(), metrics, lambda *note: noted.append(note)
    )

    assert await reconciler.reconcile("team", ["chat"]) == again

    values = await values_of(metrics)
    for each in ("ok", "error"):
        assert values["disagg_operator_reconciles_total", each] == (each == outcome)
    assert values["disagg_operator_reconcile_seconds_count",] == 1
    assert values["disagg_operator_leader",] == 0
    assert [autoscaler_input is not None for _, _, autoscaler_input in noted] == autoscaled


async def test_a_deployment_has_gauges_only_while_this_operator_leads():
    metrics, status = Metrics(), Cluster(decode={"replicas": 3}).settle().resource["status"]
    with metrics.leading():
        metrics.deployments.note("team", "chat", status)
        values = await values_of(metrics)
    assert values["disagg_operator_leader",] == 1
    assert values["disagg_operator_deployment_ready", "chat", "team", "AllReady"] == 1
    assert values["disagg_operator_updated_replicas", "chat", "team"] == 5
    assert not [key for key in await values_of(metrics) if "chat" in key]


async def test_a_deletion_that_no_watch_told_of_ends_the_gauges(monkeypatch):
    client, metrics, noted = EmptyNamespace(None), Metrics(), asyncio.Queue()
    monkeypatch.setattr(watcher, "watch", lambda *_: asyncio.Event().wait())
    reconciler = Reconciler(
        client, Writer(client, b"key"), Settings(), metrics, lambda *note: noted.put_nowait(note[2])
    )
    controller = Controller(
        client, reconciler, Settings(), namespace=None, relist_s=0.05, on_relist=lambda: None
    )
    running = asyncio.create_task(controller.run())
    try:
        async with asyncio.timeout(60):
            assert await noted.get()
            values = await values_of(metrics)
            assert values["disagg_operator_deployment_ready", "chat", "team", "Starting"] == 0
            client.resources.clear()
            while await noted.get():
                pass
    finally:
        running.cancel()
    assert not [key for key in await values_of(metrics) if "chat" in key]
