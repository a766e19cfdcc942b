"""The operator's Prometheus metrics and probes.

It is live while it relists or, as a standby, reads the Lease.
"""

import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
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
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from disagg_api.errors import ConfigError
from disagg_api.kubernetes import Object
from disagg_operator.plan.status import condition_of
from disagg_operator.resources.children import COMPONENTS

Outcome: TypeAlias = Literal["ok", "error"]

_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class _Deployments(Collector):
    """Exports each deployment's latest status."""

    def __init__(self) -> None:
        self._statuses: dict[tuple[str, str], Object] = {}

    def note(self, namespace: str, name: str, status: Object) -> None:
        self._statuses[namespace, name] = status

    def forget(self, namespace: str, name: str) -> None:
        self._statuses.pop((namespace, name), None)

    def clear(self) -> None:
        self._statuses.clear()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        ready = GaugeMetricFamily(
            "disagg_operator_deployment_ready",
            "1 while a deployment's Ready condition is true.",
            labels=["namespace", "deployment", "reason"],
        )
        updated = GaugeMetricFamily(
            "disagg_operator_updated_replicas",
            "A deployment's workers and routers that are of its current revision.",
            labels=["namespace", "deployment"],
        )
        for key, status in self._statuses.items():
            condition = condition_of(status, "Ready")
            ready.add_metric([*key, condition["reason"]], condition["status"] == "True")
            updated.add_metric(key, sum(status[role]["updatedReplicas"] for role in COMPONENTS))
        yield from (ready, updated)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.deployments = _Deployments()
        registry.register(self.deployments)
        self._leader = Gauge(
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

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Marks this operator as the leader, and drops deployments' metrics afterwards."""
        try:
            with self._leader.track_inprogress():
                yield
        finally:
            self.deployments.clear()

    def record(self, outcome: Outcome, duration_s: float) -> None:
        self._reconciles.labels(outcome).inc()
        self._seconds.observe(duration_s)

    async def page(self, _: web.Request) -> web.Response:
        body = generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


class Health:
    def __init__(self, limit_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._limit_s = limit_s
        self._clock = clock
        self._last_progress_s = clock()
        self._has_progressed = False

    def note_progress(self) -> None:
        self._last_progress_s, self._has_progressed = self._clock(), True

    async def livez(self, _: web.Request) -> web.Response:
        age_s = self._clock() - self._last_progress_s
        status = 200 if age_s <= self._limit_s else 503
        return web.Response(status=status, text=f"last progress {age_s:.0f} s ago\n")

    async def readyz(self, request: web.Request) -> web.Response:
        if not self._has_progressed:
            return web.Response(status=503, text="no answer from the API server yet\n")
        return await self.livez(request)


@asynccontextmanager
async def serving(health: Health, metrics: Metrics, host: str, port: int) -> AsyncIterator[None]:
    app = web.Application()
    app.add_routes([web.get("/livez", health.livez), web.get("/readyz", health.readyz)])
    app.router.add_get("/metrics", metrics.page)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {host}, port {port} ({error}): choose another --host or --port"
            ) from None
        yield
    finally:
        await runner.cleanup()
