"""What the operator tells Prometheus about itself."""

from typing import Literal, TypeAlias, get_args

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

Outcome: TypeAlias = Literal["ok", "error"]

_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.leader = Gauge(
            "disagg_operator_leader", "1 while this operator holds the Lease.", registry=registry
        )
        self._reconciles = Counter(
            "disagg_operator_reconciles",
            "Passes over a deployment.",
            ["outcome"],
            registry=registry,
        )
        self._seconds = Histogram(
            "disagg_operator_reconcile_seconds",
            "From reading a deployment's objects to the last write.",
            buckets=_BUCKETS_S,
            registry=registry,
        )
        for outcome in get_args(Outcome):
            self._reconciles.labels(outcome)

    def record(self, outcome: Outcome, duration_s: float) -> None:
        self._reconciles.labels(outcome).inc()
        self._seconds.observe(duration_s)

    async def page(self, _: web.Request) -> web.Response:
        body = generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
