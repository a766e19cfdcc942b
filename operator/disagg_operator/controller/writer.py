"""Carries out a plan, with no request for what is already as planned."""

import logging
from http import HTTPStatus

from disagg_api.kubernetes import Object
from disagg_api.kubernetes_client import MERGE_PATCH, ApiError, Client
from disagg_operator.controller import drift, tokens
from disagg_operator.plan.observed import Observed, is_leaving
from disagg_operator.plan.planner import Plan
from disagg_operator.resources import kinds
from disagg_operator.resources.owner import MANAGER, Owner

# Answers that are about the object: its schema, a quota, a policy, a webhook, a missing role.
# The API server gives 500 for an unknown field in an applied object.
_REJECTIONS = (400, 403, 404, 413, 422, 500)

logger = logging.getLogger(__name__)


class RejectedError(Exception):
    """The API server will not take one of the planned objects."""


class Writer:
    def __init__(self, client: Client, token_key: bytes) -> None:
        self._client = client
        self._token_key = token_key

    async def write_children(self, plan: Plan, observed: Observed) -> None:
        """Applies the objects, and scales down or deletes only once all of them are accepted."""
        for wanted in plan.objects:
            try:
                await self._ensure(wanted, observed)
            except ApiError as error:
                if error.status not in _REJECTIONS:
                    raise
                raise RejectedError(f"{' '.join(kinds.key_of(wanted))}: {error}") from None
        for item, replicas in plan.scalings:
            _log(f"scaling to {replicas}", item)
            patch = {"metadata": _identity(item), "spec": {"replicas": replicas}}
            await self._merge(kinds.path_of(item), patch)
        for item in plan.deletions:
            if not is_leaving(item):
                _log("deleting", item)
                options = {"preconditions": _identity(item)}
                await self._client.request("DELETE", kinds.path_of(item), options)

    async def write_status(self, plan: Plan, resource: Object) -> None:
        """Writes the Event before the status, since a plan omits an Event already in the status."""
        owner = Owner.of(resource)
        if plan.event:
            await self._record(plan.event)
        if plan.status != resource.get("status"):
            kind = kinds.DISAGG_DEPLOYMENT
            update = kind.new({"name": owner.name, **_identity(resource)}, status=plan.status)
            await self._apply(f"{kind.path(owner.namespace, owner.name)}/status", update)
        for scaler, status in plan.scaler_statuses:
            await self._merge(f"{kinds.path_of(scaler)}/status", {"status": status})

    async def _ensure(self, wanted: Object, observed: Observed) -> None:
        existing = observed.objects.get(kinds.key_of(wanted))
        if wanted["kind"] == kinds.SECRET.name:
            if existing is None:
                _log("creating", wanted)
                secret = tokens.with_token(wanted, observed.owner, self._token_key)
                path = kinds.SECRET.path(observed.owner.namespace)
                await self._client.request("POST", path, secret, query={"fieldManager": MANAGER})
        elif existing is None:
            if wanted["kind"] == kinds.LEADER_WORKER_SET.name:
                await self._check_pods(wanted)
            _log("creating", wanted)
            # Not forced, in case someone has taken the name since we looked.
            await self._apply(kinds.path_of(wanted), drift.stamped(wanted), force=False)
        elif not is_leaving(existing) and not drift.is_current(wanted, existing):
            _log("updating", wanted)
            await self._update(drift.stamped(wanted), existing)

    async def _check_pods(self, worker_set: Object) -> None:
        """Validates the pod template with a dry-run Deployment.

        A LeaderWorkerSet accepts an invalid template, and then makes no pods. Quota and policy
        errors are ignored, as they are about Deployments.
        """
        metadata = worker_set["metadata"]
        template = worker_set["spec"]["leaderWorkerTemplate"]["workerTemplate"]
        spec = {"selector": {"matchLabels": template["metadata"]["labels"]}, "template": template}
        trial = kinds.DEPLOYMENT.new({"name": metadata["name"]}, spec=spec)
        path = kinds.DEPLOYMENT.path(metadata["namespace"])
        try:
            stored = await self._client.request("POST", path, trial, query={"dryRun": "All"})
        except ApiError as error:
            if error.status not in _REJECTIONS:
                raise
            if faults := str(error).partition(" is invalid: ")[2]:
                raise ApiError(error.status, faults) from None
            return
        if lacking := _dropped_feature(template["spec"], stored["spec"]["template"]["spec"]):
            raise ApiError(HTTPStatus.UNPROCESSABLE_ENTITY, lacking)

    async def _update(self, wanted: Object, existing: Object) -> None:
        path = kinds.path_of(wanted)
        wanted = wanted | {"metadata": wanted["metadata"] | _identity(existing)}
        try:
            await self._apply(path, wanted)
        except ApiError as error:
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
            # Someone's list item can clash with ours, as a renumbered port does by its name.
            # Applying never removes another's item, whereas a merge patch replaces whole lists.
            await self._merge(path, wanted)
            await self._apply(path, wanted)

    async def _record(self, event: Object) -> None:
        logger.warning("%s: %r", _name(event["involvedObject"]), event["message"])
        try:
            path = kinds.EVENT.path(event["metadata"]["namespace"])
            await self._client.request("POST", path, event)
        except ApiError as error:
            # It is there already, or events are over their quota. The status must go out anyway.
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN):
                raise

    async def _apply(self, path: str, item: Object, *, force: bool = True) -> None:
        query = {"fieldManager": MANAGER, "force": str(force).lower()}
        headers = {"Content-Type": "application/apply-patch+yaml"}
        await self._client.request("PATCH", path, item, query=query, headers=headers)

    async def _merge(self, path: str, patch: Object) -> None:
        query = {"fieldManager": MANAGER}
        await self._client.request("PATCH", path, patch, query=query, headers=MERGE_PATCH)


def _dropped_feature(sent: Object, stored: Object) -> str | None:
    """An API server drops, with no error, the fields of a pod whose feature it has turned off."""

    def has_image_volume(pod: Object) -> bool:
        return any("image" in volume for volume in pod.get("volumes", ()))

    if has_image_volume(sent) and not has_image_volume(stored):
        return (
            "this cluster has no image volumes, which model.image needs. Turn on the ImageVolume "
            "feature gate (Kubernetes 1.31 or later), or put the model on a claim, with model.cache"
        )
    if sent.get("resourceClaims") and not stored.get("resourceClaims"):
        return (
            "this cluster has no dynamic resource allocation, which the template's resourceClaims "
            "need. Use Kubernetes 1.34 or later, or ask for the devices in resources.limits"
        )
    return None


def _identity(item: Object) -> Object:
    """Returns a uid precondition, which fails the write if the object has been replaced."""
    return {"uid": item["metadata"]["uid"]}


def _name(metadata: Object) -> str:
    return f"{metadata['namespace']}/{metadata['name']}"


def _log(action: str, item: Object) -> None:
    logger.info("%s %s: %s", item["kind"], _name(item["metadata"]), action)
