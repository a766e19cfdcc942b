"""The routes that only report: models, health, status and metrics."""

import time
from collections.abc import Iterable
from dataclasses import fields
from datetime import UTC, datetime

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from disagg_api import __version__
from disagg_api.load import RouterLoad, Steps, Work, WorkerLoad
from disagg_router.adapters import ServedModels
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.dispatch.worker import State, Worker
from disagg_router.http.access import caller_of
from disagg_router.http.errors import is_anthropic, json_response
from disagg_router.protocols.messages import Json
from disagg_router.telemetry.meter import Telemetry

# The operator reads only short answers, and a fleet may name its devices in many ways.
MAX_ROUTES = 64


class StatusRoutes:
    def __init__(self, models: ServedModels, dispatcher: Dispatcher, telemetry: Telemetry) -> None:
        self._models = models
        self._dispatcher = dispatcher
        self._telemetry = telemetry
        self._created = int(time.time())

    async def models(self, request: web.Request) -> web.Response:
        names = self._models.names
        page: Json = {"object": "list", "data": [self._model_card(request, n) for n in names]}
        if is_anthropic(request):
            page |= {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response(page)

    async def model(self, request: web.Request) -> web.Response:
        self._models.require(name := request.match_info["name"])
        return json_response(self._model_card(request, name))

    async def version(self, _: web.Request) -> web.Response:
        return json_response({"version": __version__})

    async def livez(self, _: web.Request) -> web.Response:
        return json_response({"alive": True})

    async def health(self, _: web.Request) -> web.Response:
        health = self._dispatcher.health
        return json_response(health._asdict(), 200 if health.takes_requests else 503)

    async def status(self, _: web.Request) -> web.Response:
        dispatcher = self._dispatcher
        workers = sorted(dispatcher.fleet.workers, key=lambda worker: worker.endpoint)
        return json_response(
            {
                **dispatcher.health._asdict(),
                "model": self._models.base,
                "running": dispatcher.running,
                "waiting": dispatcher.waiting,
                "workers": [_worker_status(worker) for worker in workers],
            }
        )

    async def recent_requests(self, request: web.Request) -> web.Response:
        telemetry, may_see = self._telemetry, caller_of(request).may_see
        requests = telemetry.request_log.recent(may_see)
        failures = telemetry.metrics.failures.recent(may_see)
        return json_response({"requests": requests, "failures": failures})

    async def load(self, _: web.Request) -> web.Response:
        """Reports the counters that the autoscaler reads."""
        telemetry, workers = self._telemetry, self._dispatcher.fleet.workers
        placed = sum(not a.generation.tokens for w in workers for a in w.attempts.values())
        waiting = self._dispatcher.waiting + placed
        loaded = [_worker_load(worker) for worker in workers if worker.load.kv_total]
        load = RouterLoad(telemetry.router_id, waiting, telemetry.traffic, loaded)
        load.quiet_s, load.on_demand = self._dispatcher.quiet_s, self._dispatcher.fleet.on_demand
        body = orjson.dumps(load, option=orjson.OPT_NON_STR_KEYS)
        return web.Response(body=body, content_type="application/json")

    async def metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._telemetry.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _model_card(self, request: web.Request, name: str) -> Json:
        if is_anthropic(request):
            return {
                "id": name,
                "type": "model",
                "display_name": name,
                "created_at": datetime.fromtimestamp(self._created, UTC),
                "lifecycle": "active",
                "max_input_tokens": self._dispatcher.fleet.max_seq_len,
            }
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "disagg",
            "max_model_len": self._dispatcher.fleet.max_seq_len,
        } | ({} if name == self._models.base else {"parent": self._models.base})


def _worker_status(worker: Worker) -> Json:
    """An unreachable worker keeps the identity that it last reported, and has no load."""
    info, load = worker.info, worker.load
    return {
        "id": info.incarnation,
        "role": worker.endpoint.role,
        "address": worker.endpoint.address,
        # A stale pid may by now be another process's.
        "pid": info.pid if worker.connected else None,
        "rank_pids": list(info.rank_pids) if worker.connected else [],
        "state": State.UNAVAILABLE if worker.excluded else worker.state,
        "detail": worker.excluded or worker.detail,
        "device": info.device,
        "kernels": info.kernels,
        "operations": dict(sorted(info.operations.items())),
        "transport": info.transport,
        "network": {
            "kv": list(info.network.kv),
            "collectives": list(info.network.collectives),
            "rdma": list(info.network.rdma),
            "fallback": info.network.fallback,
        },
        "fingerprint": info.fingerprint,
        "probes": info.probe_address,
        "requests": load.requests,
        "waiting": load.waiting,
        "handoffs": load.handoffs,
        "kv": {
            "total": load.kv_total,
            "free": load.kv_free,
            "cached": load.kv_cached,
            "held": load.kv_held,
        },
    }


def network_summary(workers: Iterable[Worker]) -> Json | None:
    """Sums up the connected workers' networks for the operator, or None if none has reported."""
    reports = [
        (worker.endpoint, worker.info.network)
        for worker in sorted(workers, key=lambda worker: worker.endpoint)
        if worker.connected and worker.info.HasField("network")
    ]
    if not reports:
        return None
    fallbacks = (f"{at.role} at {at.address}, {n.fallback}" for at, n in reports if n.fallback)
    return {
        "kv": sorted({name for _, each in reports for name in each.kv})[:MAX_ROUTES],
        "collectives": sorted({name for _, each in reports for name in each.collectives}),
        "fallback": next(fallbacks, ""),
    }


def _worker_load(worker: Worker) -> WorkerLoad:
    load, work = worker.load, worker.load.work
    kinds = (
        Steps(*(getattr(steps, each.name) for each in fields(Steps)))
        for steps in (work.answers, work.prompts, work.mixed)
    )
    return WorkerLoad(
        id=worker.info.incarnation,
        role=worker.endpoint.role,
        max_batch_size=worker.info.max_batch_size,
        running=max(0, load.requests - load.waiting),
        kv_held=load.kv_held,
        kv_total=load.kv_total,
        work=Work(work.steps, work.generated_tokens, *kinds),
    )
