"""A deployment's status: its schema, and what goes into it."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from disagg_api.kubernetes import Object
from disagg_api.spec import Section
from disagg_operator.plan.observed import Observed
from disagg_operator.plan.problems import Problem, Reason
from disagg_operator.resources.children import COMPONENTS, ROUTER, Children


class Condition(Section):
    """One aspect of the deployment's state."""

    type: str
    """`Ready`: all that the spec asks for runs. `Available`: a request would be served.
    `Progressing`: the deployment is on its way to its spec, with nothing in the way.
    `Reconciling` and `Stalled` are there only while true: waiting may help, or will not.
    `NetworkDegraded`: NCCL or KV uses TCP on a node that has RDMA."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in full. For a failure, in the words of whatever failed."""
    observed_generation: int
    """The generation of the spec that this describes."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When `status` last changed."""


class Counts(Section):
    """How many workers of a role, or routers, there are. A worker is a whole group of pods."""

    replicas: int
    """Of all revisions."""
    ready_replicas: int
    """Those of them that are ready."""
    updated_replicas: int
    """Those of them that are of the current revision."""


class Status(Section):
    """What the operator last saw."""

    observed_generation: int
    """The generation of the spec that this describes."""
    revision: str
    """The hash in the names of the current workers."""
    url: str
    """The OpenAI base URL inside the cluster."""
    prefill: Counts
    decode: Counts
    router: Counts
    conditions: list[Condition] = Field(
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """Ready, Available, Progressing and NetworkDegraded, and at times Reconciling or Stalled."""


# What the API server shows until the operator's first write. With no observedGeneration at all,
# kstatus would call a new deployment done.
UNOBSERVED: Object = {
    "observedGeneration": -1,
    "revision": "",
    "url": "",
    **{role: {"replicas": 0, "readyReplicas": 0, "updatedReplicas": 0} for role in COMPONENTS},
    "conditions": [],
}


@dataclass(frozen=True)
class ReadyCondition:
    reason: str
    message: str
    is_ready: bool = False
    is_progressing: bool = False
    problem: Problem | None = None
    is_stalled: bool = False

    @classmethod
    def blocked_by(cls, problem: Problem) -> "ReadyCondition":
        return cls(
            problem.reason.value, problem.message, problem=problem, is_stalled=problem.is_stalled
        )

    @property
    def kstatus_conditions(self) -> list[str]:
        """The condition by which Flux and other users of kstatus wait, or give up."""
        if self.is_stalled:
            return ["Stalled"]
        is_under_way = self.is_progressing or self.reason in set(Reason)
        return ["Reconciling"] if is_under_way and not self.is_ready else []


def condition_of(status: Object, name: str) -> Object:
    return next((each for each in status.get("conditions", ()) if each["type"] == name), {})


def describe(
    resource: Object,
    observed: Observed,
    children: Children | None,
    readiness: ReadyCondition,
    now: str,
) -> Object:
    """Builds the status, equal to the old if nothing changed. An invalid spec has no children."""
    before, generation = resource.get("status", {}), resource["metadata"]["generation"]

    def condition(name: str, holds: bool, reason: str, message: str) -> Condition:
        status: Literal["True", "False"] = "True" if holds else "False"
        last = condition_of(before, name)
        since = last["lastTransitionTime"] if last.get("status") == status else now
        fields = {"type": name, "status": status, "reason": reason, "message": message}
        return Condition.model_validate(
            fields | {"observedGeneration": generation, "lastTransitionTime": since}
        )

    def counts(role: str) -> Object:
        revision = children and (children.router_revision if role == ROUTER else children.revision)
        return {
            "replicas": observed.count(role),
            "readyReplicas": observed.ready_count(role),
            "updatedReplicas": observed.count(role, revision) if revision else 0,
        }

    is_served = any(
        each.role == "decode" and each.ready and each.model in observed.routers.ready_models
        for each in observed.worker_sets
    )
    is_held = (
        children is not None
        and "decode" in children.on_demand
        and bool(observed.routers.ready_models)
        and (readiness.is_ready or readiness.is_progressing)
    )
    availability = _SERVING if is_served else _ON_DEMAND if is_held else _NOT_SERVING
    status = {
        "observedGeneration": generation,
        "revision": children.revision if children else before.get("revision", ""),
        "url": children.url if children else before.get("url", ""),
        **{role: counts(role) for role in COMPONENTS},
        "conditions": [
            condition("Ready", readiness.is_ready, readiness.reason, readiness.message),
            condition("Available", is_served or is_held, *availability),
            condition("Progressing", readiness.is_progressing, readiness.reason, readiness.message),
            *(
                condition(name, True, readiness.reason, readiness.message)
                for name in readiness.kstatus_conditions
            ),
        ],
    }
    return Status.model_validate(status).as_written()


_SERVING = ("Serving", "a router and a decode worker are ready")
_ON_DEMAND = ("OnDemand", "a router is ready, and holds requests until workers have started")
_NOT_SERVING = (
    "NotServing",
    "a request needs a ready router and a ready decode worker of its model",
)
