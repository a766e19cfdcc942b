"""Observe, plan, write, for some deployments of one namespace.

Each round reads afresh from the API server. With no cache, there is no stale view to act on and
no memory that grows with the cluster. Deployments share a round's lists, to keep requests few.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import TypeAlias

from disagg_api.kubernetes import DEPLOYMENT_LABEL, POD, Kind, Object, labels_of
from disagg_api.kubernetes_client import ApiError, Client
from disagg_operator import router_client
from disagg_operator.controller.monitoring import Metrics, Outcome
from disagg_operator.controller.network import Network, network_in, with_network
from disagg_operator.controller.writer import RejectedError, Writer
from disagg_operator.plan.observed import Observed, is_leaving
from disagg_operator.plan.planner import AutoscalerInput, Plan, plan
from disagg_operator.plan.problems import Problem, Reason
from disagg_operator.resources import kinds
from disagg_operator.resources.owner import Owner, timestamp
from disagg_operator.settings import Settings

# Takes a deployment's namespace and name. None stands for one that is gone, or may not be changed.
OnReconciled: TypeAlias = Callable[[str, str, AutoscalerInput | None], None]

CONCURRENT_DEPLOYMENTS = 8
# So that no Secret's data ever reaches the operator.
_METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
# Without those that a busy namespace has most of, which pods' statuses repeat.
_WARNINGS = "type=Warning,reason!=Unhealthy,reason!=BackOff,reason!=FailedScheduling"

logger = logging.getLogger(__name__)


def listed_kinds(settings: Settings, *, with_leader_worker_sets: bool) -> list[Kind]:
    access = () if settings.router_service_account else kinds.ROUTER_ACCESS
    found = [POD, *kinds.LISTED_CHILDREN, *access]
    return [kind for kind in found if with_leader_worker_sets or kind != kinds.LEADER_WORKER_SET]


async def serves_leader_worker_sets(client: Client) -> bool:
    group = await client.find(f"/apis/{kinds.LEADER_WORKER_SET.api_version}")
    resources = group["resources"] if group else ()
    return any(each["name"] == kinds.LEADER_WORKER_SET.plural for each in resources)


class _ReconcileBatch:
    """State shared by the deployments that are reconciled together."""

    def __init__(self, client: Client, namespace: str, has_crd: bool, began_s: float) -> None:
        self._client = client
        self.namespace = namespace
        self.has_crd = has_crd
        self.began_s = began_s
        self._reading = asyncio.Lock()
        self._warnings: tuple[Object, ...] | None = None

    async def warnings(self) -> tuple[Object, ...]:
        async with self._reading:
            if self._warnings is None:
                found = self._client.list_all(kinds.EVENT, self.namespace, fields=_WARNINGS)
                self._warnings = tuple((await found)[0])
            return self._warnings


class Reconciler:
    def __init__(
        self,
        client: Client,
        writer: Writer,
        settings: Settings,
        metrics: Metrics,
        on_reconciled: OnReconciled,
    ) -> None:
        self._client = client
        self._writer = writer
        self._settings = settings
        self._metrics = metrics
        self._on_reconciled = on_reconciled
        self._slots = asyncio.Semaphore(CONCURRENT_DEPLOYMENTS)

    async def reconcile(self, namespace: str, names: Sequence[str]) -> list[str]:
        """Returns the names to try again soon."""
        began_s = time.monotonic()
        try:
            has_crd = await serves_leader_worker_sets(self._client)
            listed = await self._list(namespace, names, has_crd)
        except ApiError as error:
            logger.warning("cannot read namespace %s: %s", namespace, error)
            for _ in names:
                self._metrics.record("error", time.monotonic() - began_s)
            return list(names)
        batch = _ReconcileBatch(self._client, namespace, has_crd, began_s)
        done = await asyncio.gather(*(self._try(batch, name, listed[name]) for name in names))
        return [name for name, is_done in zip(names, done, strict=True) if not is_done]

    async def _list(
        self, namespace: str, names: Sequence[str], has_crd: bool
    ) -> dict[str, list[Object]]:
        selector = f"{DEPLOYMENT_LABEL} in ({','.join(names)})"
        by_deployment = defaultdict(list)
        for kind in listed_kinds(self._settings, with_leader_worker_sets=has_crd):
            items, _ = await self._client.list_all(kind, namespace, selector)
            for item in items:
                by_deployment[labels_of(item)[DEPLOYMENT_LABEL]].append(_slim(item))
        return by_deployment

    async def _try(self, batch: _ReconcileBatch, name: str, items: list[Object]) -> bool:
        """Reconciles one deployment. Returns False if it should be retried soon."""
        outcome: Outcome = "error"
        is_done = True
        try:
            outcome = await self._reconcile(batch, name, items)
        except ApiError as error:
            is_race = error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
            level = logging.INFO if is_race else logging.WARNING
            logger.log(level, "%s/%s: will try again: %s", batch.namespace, name, error)
            outcome, is_done = "ok" if is_race else "error", False
        except Exception:
            # A fault of ours. It must not stop the other deployments, and the next relist retries.
            logger.exception("%s/%s: cannot be reconciled", batch.namespace, name)
        self._metrics.record(outcome, time.monotonic() - batch.began_s)
        return is_done

    async def _reconcile(self, batch: _ReconcileBatch, name: str, items: list[Object]) -> Outcome:
        async with self._slots:
            resource = await self._client.find(kinds.DISAGG_DEPLOYMENT.path(batch.namespace, name))
        if not resource or is_leaving(resource):
            self._on_reconciled(batch.namespace, name, None)
            self._metrics.deployments.forget(batch.namespace, name)
            return "ok"
        observed = _observed(resource, items, batch.has_crd)
        if observed.is_waiting:
            observed = replace(observed, warnings=await batch.warnings())
        observed, network = await ask_router(observed)
        async with self._slots:
            return await self._write(resource, observed, network)

    async def _write(
        self, resource: Object, observed: Observed, network: Network | None
    ) -> Outcome:
        outcome: Outcome = "ok"
        now = timestamp()
        planned = plan(resource, observed, self._settings, now)
        if unlisted := await self._find_unlisted(planned, observed):
            observed = replace(observed, objects=observed.objects | unlisted)
            planned = plan(resource, observed, self._settings, now)
        try:
            await self._writer.write_children(planned, observed)
        except RejectedError as error:
            rejection = Problem(Reason.REJECTED, str(error))
            planned = plan(resource, observed, self._settings, now, rejection)
            outcome = "error"
        owner = observed.owner
        self._on_reconciled(owner.namespace, owner.name, planned.autoscaler_input)
        self._metrics.deployments.note(owner.namespace, owner.name, planned.status)
        await self._writer.write_status(with_network(planned, resource, network, now), resource)
        return outcome

    async def _find_unlisted(self, planned: Plan, observed: Observed) -> dict[kinds.Key, Object]:
        """Fetches planned objects that the label query missed: the Secret, a child that lost its
        label, or someone else's object with a name that we want."""
        found = {}
        for wanted in planned.objects:
            key = kinds.key_of(wanted)
            if key not in observed.objects:
                headers = _METADATA_ONLY if wanted["kind"] == kinds.SECRET.name else None
                if item := await self._client.find(kinds.path_of(wanted), headers):
                    found[key] = item | {"kind": wanted["kind"]}
        return found


async def ask_router(observed: Observed) -> tuple[Observed, Network | None]:
    """Adds how hand-offs fare, where there is a prefill worker, and returns the network too."""
    if observed.is_waiting or not observed.router_addresses:
        return observed, None
    hands_off = bool(observed.ready_count("prefill"))
    try:
        readiness = await router_client.read_readiness(observed.router_addresses[0])
    except ConnectionError:
        return replace(observed, is_router_silent=hands_off), None
    failure = readiness.handoff_failure if hands_off else None
    return replace(observed, handoff_failure=failure), network_in(readiness)


def _slim(item: Object) -> Object:
    if item["kind"] != POD.name:
        return item
    item["metadata"].pop("managedFields", None)
    gates = {"schedulingGates": item.get("spec", {}).get("schedulingGates", [])}
    return POD.new(item["metadata"], spec=gates, status=item.get("status", {}))


def _observed(resource: Object, items: list[Object], has_crd: bool) -> Observed:
    return Observed(
        Owner.of(resource),
        objects={kinds.key_of(item): item for item in items if item["kind"] != POD.name},
        pods=tuple(item for item in items if item["kind"] == POD.name),
        has_leader_worker_set_crd=has_crd,
    )
