"""Runs a policy for each deployment that asks for one: polls its routers and writes its scalers."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from disagg_api.kubernetes_client import ApiError, Client
from disagg_api.spec import ROLES, RoleName
from disagg_api.spec.autoscaling import Autoscaling
from disagg_operator.autoscaler.inputs import pools_of, read_routers
from disagg_operator.autoscaler.policy import Policy, Poll, Reason, ScalingEvent, interval_s, waking
from disagg_operator.autoscaler.sleep import has_requests, sleeping_roles
from disagg_operator.plan.planner import AutoscalerInput
from disagg_operator.plan.scalers import AUTOSCALER, set_replicas
from disagg_operator.resources import kinds
from disagg_operator.resources.owner import Owner, new_event, timestamp

# How often a lasting obstacle's Event is repeated. Events expire after an hour by default.
REMIND_S = 1800.0
# How often routers are asked for requests while a role is asleep, and how long each may take.
WAKE_POLL_S = 1.0
_CHANGES = (Reason.SCALED_UP, Reason.SCALED_DOWN)

logger = logging.getLogger(__name__)


class Autoscaler:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._running: dict[tuple[str, str], tuple[_Deployment, asyncio.Task[None]]] = {}

    def note(self, namespace: str, name: str, inputs: AutoscalerInput | None) -> None:
        key = namespace, name
        # With no decode workers, a deployment is parked.
        settings = inputs.spec.autoscaling if inputs and inputs.spec.decode.replicas else None
        if key in self._running:
            deployment, task = self._running[key]
            if inputs and settings and deployment.can_continue_with(inputs, settings):
                deployment.inputs, deployment.settings = inputs, settings
                return
            task.cancel()
            del self._running[key]
        if inputs and settings:
            deployment = _Deployment(self._client, inputs, settings)
            self._running[key] = deployment, asyncio.create_task(deployment.run())

    async def run(self) -> None:
        """Waits until cancelled, and then stops every deployment's task."""
        try:
            await asyncio.Event().wait()
        finally:
            for _, task in self._running.values():
                task.cancel()


class _Deployment:
    def __init__(self, client: Client, inputs: AutoscalerInput, settings: Autoscaling) -> None:
        self.inputs, self.settings = inputs, settings
        self._client = client
        self._policy = Policy()
        self._recorded_at: dict[tuple[Reason, RoleName | None], float] = {}

    @property
    def _owner(self) -> Owner:
        return self.inputs.observed.owner

    def can_continue_with(self, inputs: AutoscalerInput, settings: Autoscaling) -> bool:
        """Whether the policy's state still applies. It is counted in polls of one interval."""
        return inputs.observed.owner == self._owner and settings.interval == self.settings.interval

    async def run(self) -> None:
        while True:
            began_s = time.monotonic()
            next_poll_s = began_s + interval_s(self.settings)
            await self._try(self._poll)
            while (began_s := max(began_s + WAKE_POLL_S, time.monotonic())) < next_poll_s:
                await asyncio.sleep(began_s - time.monotonic())
                await self._try(self._wake)
            await asyncio.sleep(next_poll_s - time.monotonic())

    async def _try(self, action: Callable[[], Awaitable[None]]) -> None:
        owner = self._owner
        try:
            await action()
        except ApiError as error:
            # A conflict only means that the scaler has changed since the last reconcile.
            level = logging.INFO if error.status == HTTPStatus.CONFLICT else logging.WARNING
            logger.log(level, "%s/%s: will scale later: %s", owner.namespace, owner.name, error)
        except Exception:
            # A fault of ours, which may have spoilt what the policy knows.
            logger.exception("%s/%s: cannot be autoscaled", owner.namespace, owner.name)
            self._policy = Policy()

    async def _wake(self) -> None:
        inputs = self.inputs
        if not (asleep := sleeping_roles(self.settings, inputs.replicas)):
            return
        loads, _ = await read_routers(inputs, WAKE_POLL_S)
        if has_requests(self.settings, loads):
            for role in reversed(asleep):  # Decode first, since it can serve alone.
                await set_replicas(self._client, inputs.observed, role, 1)
                await self._record_event(waking(role))

    async def _poll(self) -> None:
        loads, silent = await read_routers(self.inputs)
        inputs, now = self.inputs, time.monotonic()
        poll = Poll(pools_of(inputs), loads, silent, inputs.is_rolling)
        replicas, notes = self._policy.decide(self.settings, poll, now)
        for note in notes:
            if note.reason not in _CHANGES and self._is_due(note, now):
                await self._record_event(note)
        # Down first, so that a failure between the two cannot break the budget.
        for role in sorted(ROLES, key=lambda role: replicas[role] - inputs.replicas[role]):
            for note in notes:
                if note.reason in _CHANGES and note.role == role:
                    await set_replicas(self._client, inputs.observed, role, replicas[role])
                    await self._record_event(note)

    def _is_due(self, note: ScalingEvent, now: float) -> bool:
        key = note.reason, note.role
        if key in self._recorded_at and now < self._recorded_at[key] + REMIND_S:
            return False
        self._recorded_at[key] = now
        return True

    async def _record_event(self, note: ScalingEvent) -> None:
        owner = self._owner
        logger.info("%s/%s: %s: %r", owner.namespace, owner.name, note.reason, note.message)
        event = new_event(
            owner,
            {"generateName": f"{owner.name}-"},
            level="Normal" if note.reason in (*_CHANGES, Reason.HELD) else "Warning",
            reason=note.reason.value,
            message=note.message,
            source=AUTOSCALER,
            now=timestamp(),
        )
        try:
            await self._client.request("POST", kinds.EVENT.path(owner.namespace), event)
        except ApiError as error:
            # Scaling must go on when events are over their quota.
            logger.warning("%s/%s: cannot record that: %s", owner.namespace, owner.name, error)
