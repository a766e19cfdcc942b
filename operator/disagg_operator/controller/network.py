"""The NetworkDegraded condition and its Event, from what the workers have told a router."""

from dataclasses import replace

from pydantic import BaseModel

from disagg_api.kubernetes import Object
from disagg_operator.plan.planner import Plan
from disagg_operator.plan.problems import MAX_MESSAGE_CHARACTERS
from disagg_operator.plan.status import condition_of
from disagg_operator.resources.owner import MANAGER, Owner, digest, new_event
from disagg_operator.router_client import Readiness

CONDITION = "NetworkDegraded"
FALLBACK = "SlowFallback"


class Network(BaseModel):
    kv: list[str]
    collectives: list[str]
    fallback: str


def network_in(readiness: Readiness) -> Network | None:
    """Returns None unless the router has a worker's report."""
    try:
        return Network.model_validate(readiness.network)
    except ValueError:
        return None


def with_network(planned: Plan, resource: Object, network: Network | None, now: str) -> Plan:
    """Adds the condition to a plan's status, and the Event of a new fallback."""
    condition = before = condition_of(resource.get("status", {}), CONDITION)
    event = planned.event
    # A plan has room for one Event, so ours waits for the next.
    if network is not None and event is None:
        condition = _condition(network, before, resource["metadata"]["generation"], now)
        if network.fallback and condition["message"] != before.get("message"):
            event = _event(Owner.of(resource), condition["message"], now)
    if not condition:
        return planned
    status = planned.status | {"conditions": [*planned.status["conditions"], condition]}
    return replace(planned, status=status, event=event)


def _condition(network: Network, before: Object, generation: int, now: str) -> Object:
    status = str(bool(network.fallback))
    routes = {"KV": network.kv, "collectives": network.collectives}
    in_use = "; ".join(f"{what}: {', '.join(names)}" for what, names in routes.items() if names)
    return {
        "type": CONDITION,
        "status": status,
        "reason": FALLBACK if network.fallback else "NoFallback",
        "message": (network.fallback or in_use or "no KV has moved yet")[:MAX_MESSAGE_CHARACTERS],
        "observedGeneration": generation,
        "lastTransitionTime": before["lastTransitionTime"]
        if before.get("status") == status
        else now,
    }


def _event(owner: Owner, message: str, now: str) -> Object:
    naming = {"name": f"{owner.name}.{digest([owner.uid, FALLBACK, message], 16)}"}
    return new_event(
        owner, naming, level="Warning", reason=FALLBACK, message=message, source=MANAGER, now=now
    )
