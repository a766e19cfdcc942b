"""What a pass over a deployment reports to Prometheus and to the autoscaler."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from disagg_api.kubernetes_client import ApiError
from disagg_operator import kinds
from disagg_operator.metrics import Metrics
from disagg_operator.reconciler import Reconciler
from disagg_operator.settings import Settings
from disagg_operator.writer import Writer
from tests.support.simulated_cluster import Cluster


class EmptyNamespace:
    """Has one deployment and none of its children, and answers the first write with `status`."""

    def __init__(self, status):
        self._refusals = [status] if status else []

    async def find(self, path, headers=None):
        if path == kinds.DISAGG_DEPLOYMENT.path("team", "chat"):
            return Cluster().resource
        is_discovery = path.endswith(kinds.LEADER_WORKER_SET.api_version)
        return {"resources": [{"name": kinds.LEADER_WORKER_SET.plural}]} if is_discovery else None

    async def list_all(self, kind, namespace, selector=""):
        return [], "1"

    async def request(self, method, path, body, query=None, headers=None):
        if self._refusals:
            raise ApiError(self._refusals.pop(), "no")


@pytest.mark.parametrize(
    ("status", "outcome", "again", "sightings"),
    [
        (None, "ok", [], [True]),
        (409, "ok", ["chat"], []),
        (403, "error", [], [False]),
        (429, "error", ["chat"], []),
    ],
)
async def test_a_pass_is_counted_by_its_outcome(status, outcome, again, sightings):
    client, metrics, noted = EmptyNamespace(status), Metrics(), []
    reconciler = Reconciler(
        client, Writer(client, b"key"), Settings(), metrics, lambda *note: noted.append(note)
    )

    assert await reconciler.reconcile("team", ["chat"]) == again

    families = text_string_to_metric_families((await metrics.page(None)).body.decode())
    values = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    for each in ("ok", "error"):
        assert values["disagg_operator_reconciles_total", each] == (each == outcome)
    assert values["disagg_operator_reconcile_seconds_count",] == 1
    assert values["disagg_operator_leader",] == 0
    assert [sighting is not None for _, _, sighting in noted] == sightings
