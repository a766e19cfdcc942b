"""Observe, plan, write, for some deployments of one namespace.

Each round reads afresh from the API server. With no cache, there is no stale view to act on and
no memory that grows with the cluster. Deployments share a round's lists, to keep requests few.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from http import HTTPStatus

from disagg_api.kubernetes import DEPLOYMENT_LABEL, POD, Kind, Object, labels_of
from disagg_api.kubernetes_client import ApiError, Client
from disagg_operator import kinds
from disagg_operator.observed import Observed, is_leaving
from disagg_operator.owner import Owner
from disagg_operator.planner import Plan, plan
from disagg_operator.problems import Problem, Reason
from disagg_operator.settings import Settings
from disagg_operator.writer import RejectedError, Writer

CONCURRENT_DEPLOYMENTS = 8
# So that no Secret's data ever reaches the operator.
_METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}

logger = logging.getLogger(__name__)


def listed_kinds(settings: Settings, *, with_leader_worker_sets: bool) -> list[Kind]:
    access = () if settings.router_service_account else kinds.ROUTER_ACCESS
    found = [POD, *kinds.LISTED_CHILDREN, *access]
    return [kind for kind in found if with_leader_worker_sets or kind != kinds.LEADER_WORKER_SET]


async def serves_leader_worker_sets(client: Client) -> bool:
    group = await client.find(f"/apis/{kinds.LEADER_WORKER_SET.api_version}")
    resources = group["resources"] if group else ()
    return any(each["name"] == kinds.LEADER_WORKER_SET.plural for each in resources)


class Reconciler:
    def __init__(self, client: Client, writer: Writer, settings: Settings) -> None:
        self._client = client
        self._writer = writer
        self._settings = settings
        self._slots = asyncio.Semaphore(CONCURRENT_DEPLOYMENTS)

    async def reconcile(self, namespace: str, names: Sequence[str]) -> list[str]:
        """Returns the names to try again soon."""
        try:
            has_crd = await serves_leader_worker_sets(self._client)
            listed = await self._list(namespace, names, has_crd)
        except ApiError as error:
            logger.warning("cannot read namespace %s: %s", namespace, error)
            return list(names)
        rounds = (self._try(namespace, name, listed[name], has_crd) for name in names)
        done = await asyncio.gather(*rounds)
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

    async def _try(self, namespace: str, name: str, items: list[Object], has_crd: bool) -> bool:
        try:
            async with self._slots:
                resource = await self._client.find(kinds.DISAGG_DEPLOYMENT.path(namespace, name))
                if resource and not is_leaving(resource):
                    await self._reconcile(resource, _observed(resource, items, has_crd))
        except ApiError as error:
            is_race = error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
            level = logging.INFO if is_race else logging.WARNING
            logger.log(level, "%s/%s: will try again: %s", namespace, name, error)
            return False
        except Exception:
            # A fault of ours. It must not stop the other deployments, and the next relist retries.
            logger.exception("%s/%s: cannot be reconciled", namespace, name)
        return True

    async def _reconcile(self, resource: Object, observed: Observed) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        planned = plan(resource, observed, self._settings, now)
        if unlisted := await self._find_unlisted(planned, observed):
            observed = replace(observed, objects=observed.objects | unlisted)
            planned = plan(resource, observed, self._settings, now)
        try:
            await self._writer.write_children(planned, observed)
        except RejectedError as error:
            rejection = Problem(Reason.REJECTED, str(error))
            planned = plan(resource, observed, self._settings, now, rejection)
        await self._writer.write_status(planned, resource)

    async def _find_unlisted(self, planned: Plan, observed: Observed) -> dict[kinds.Key, Object]:
        """The Secret, a child that has lost its label, or a stranger with a name that we want."""
        found = {}
        for wanted in planned.objects:
            key = kinds.key_of(wanted)
            if key not in observed.objects:
                headers = _METADATA_ONLY if wanted["kind"] == kinds.SECRET.name else None
                if item := await self._client.find(kinds.path_of(wanted), headers):
                    found[key] = item | {"kind": wanted["kind"]}
        return found


def _slim(item: Object) -> Object:
    if item["kind"] != POD.name:
        return item
    item["metadata"].pop("managedFields", None)
    return POD.new(item["metadata"], status=item.get("status", {}))


def _observed(resource: Object, items: list[Object], has_crd: bool) -> Observed:
    return Observed(
        Owner.of(resource),
        objects={kinds.key_of(item): item for item in items if item["kind"] != POD.name},
        pods=tuple(item for item in items if item["kind"] == POD.name),
        has_leader_worker_set_crd=has_crd,
    )
