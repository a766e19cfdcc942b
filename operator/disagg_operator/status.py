"""A deployment's status: its schema, and what goes into it."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from disagg_api.kubernetes import Object
from disagg_api.spec import ROLES, Section, Spec
from disagg_operator.children import COMPONENTS, ROUTER, Children
from disagg_operator.observed import Observed, is_leaving, is_ready, revision_of
from disagg_operator.pods import ROUTER_PORT
from disagg_operator.problems import Problem, Reason, problem_of


class Condition(Section):
    """One aspect of the deployment's state."""

    type: str
    """`Ready`: all that the spec asks for runs. `Available`: a request would be served.
    `Progressing`: the deployment is on its way to its spec, with nothing in the way."""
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
    """Ready, Available and Progressing."""


@dataclass(frozen=True)
class Verdict:
    reason: str
    message: str
    is_ready: bool = False
    is_progressing: bool = False
    problem: Problem | None = None

    @classmethod
    def blocked_by(cls, problem: Problem) -> "Verdict":
        return cls(problem.reason.value, problem.message, problem=problem)


def judge(spec: Spec, children: Children, observed: Observed, resource: Object) -> Verdict:
    current = dict.fromkeys(ROLES, children.revision) | {ROUTER: children.router_revision}
    wanted = {role: spec.role(role).replicas for role in ROLES} | {ROUTER: spec.router.replicas}
    ready = {role: _ready_count(observed, role, current[role]) for role in current}
    summary = "ready: " + ", ".join(f"{role} {ready[role]}/{wanted[role]}" for role in current)
    pods = [(pod, current[role]) for role in current for pod in observed.pods_of(role)]
    old = [pod for pod, revision in pods if revision_of(pod) != revision]
    new = [pod for pod, revision in pods if revision_of(pod) == revision and not is_leaving(pod)]

    if spec.decode.replicas == 0:
        return Verdict("ScaledToZero", "decode.replicas is 0, so nothing is served")
    if all(ready[role] >= wanted[role] for role in current) and all(map(is_leaving, old)):
        return Verdict("AllReady", summary, is_ready=True, is_progressing=bool(old))
    if problems := [*filter(None, map(problem_of, new)), *_router_refusals(observed)]:
        return Verdict.blocked_by(min(problems, key=lambda problem: problem.rank))
    if any(spec.role(role).nodes > 1 for role in ROLES) and (earlier := _last_failure(resource)):
        return earlier
    message = summary + _where_pods_are_missing(children, observed)
    return Verdict("RollingOut" if old else "Starting", message, is_progressing=True)


def _where_pods_are_missing(children: Children, observed: Observed) -> str:
    """Only a StatefulSet's Events tell of worker pods that a quota or a policy refuses."""
    names = [
        each.name
        for each in observed.worker_sets
        if each.revision == children.revision and not each.present >= set(range(each.replicas))
    ]
    if not names:
        return ""
    command = f"kubectl describe -n {observed.owner.namespace} lws,statefulset {min(names)}"
    return f". Some worker pods do not exist yet; if that lasts, see `{command}`"


def _router_refusals(observed: Observed) -> list[Problem]:
    """A quota or an admission policy that keeps the router's pods from being made."""
    status = (observed.router_deployment or {}).get("status", {})
    return [
        Problem(Reason.REJECTED, condition.get("message", ""))
        for condition in status.get("conditions", ())
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True"
    ]


def _last_failure(resource: Object) -> Verdict | None:
    """A group that restarts as a whole loses its pods, and with them their last words."""
    last = condition_of(resource.get("status", {}), "Ready")
    is_current = last.get("observedGeneration") == resource["metadata"]["generation"]
    if is_current and last["reason"] == Reason.WORKER_FAILED:
        return Verdict(last["reason"], last["message"])
    return None


def condition_of(status: Object, name: str) -> Object:
    return next((each for each in status.get("conditions", ()) if each["type"] == name), {})


def _ready_count(observed: Observed, role: str, revision: str | None = None) -> int:
    if role == ROUTER:
        return sum(map(is_ready, observed.pods_of(role, revision)))
    sets = (each for each in observed.worker_sets if revision in (None, each.revision))
    return sum(len(each.ready) for each in sets if each.role == role)


def _count(observed: Observed, role: str, revision: str | None = None) -> int:
    if role == ROUTER:
        return len(observed.pods_of(role, revision))
    sets = (each for each in observed.worker_sets if revision in (None, each.revision))
    return sum(len(each.present) for each in sets if each.role == role)


def describe(
    resource: Object, observed: Observed, children: Children | None, verdict: Verdict, now: str
) -> Object:
    """Equal to the resource's status if nothing has changed. An invalid spec has no children."""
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
            "replicas": _count(observed, role),
            "readyReplicas": _ready_count(observed, role),
            "updatedReplicas": _count(observed, role, revision) if revision else 0,
        }

    is_served = _ready_count(observed, ROUTER) > 0 and _ready_count(observed, "decode") > 0
    availability = _SERVING if is_served else _NOT_SERVING
    owner = observed.owner
    status = {
        "observedGeneration": generation,
        "revision": children.revision if children else before.get("revision", ""),
        "url": f"http://{owner.name}.{owner.namespace}.svc:{ROUTER_PORT}/v1",
        **{role: counts(role) for role in COMPONENTS},
        "conditions": [
            condition("Ready", verdict.is_ready, verdict.reason, verdict.message),
            condition("Available", is_served, *availability),
            condition("Progressing", verdict.is_progressing, verdict.reason, verdict.message),
        ],
    }
    return Status.model_validate(status).as_written()


_SERVING = ("Serving", "a router and a decode worker are ready")
_NOT_SERVING = ("NotServing", "a request needs a ready router and a ready decode worker")
