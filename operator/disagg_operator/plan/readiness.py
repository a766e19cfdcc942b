"""The Ready condition: whether a deployment matches its spec and, if not, the main reason."""

from dataclasses import replace

from disagg_api.kubernetes import ROLE_LABEL, Object, labels_of
from disagg_api.spec import ROLES, Spec
from disagg_operator.plan import problems
from disagg_operator.plan.advice import with_advice
from disagg_operator.plan.observed import Observed, is_leaving, is_ready, revision_of
from disagg_operator.plan.problems import Problem, Reason
from disagg_operator.plan.status import ReadyCondition, condition_of
from disagg_operator.resources.children import ROUTER, Children

_MAKE_ROOM = (
    "The old workers keep their places until new ones of both roles are ready. Make room for one "
    "more worker of each role, or set rollout.maxUnavailable to 1"
)


def ready_condition(
    spec: Spec, children: Children, observed: Observed, resource: Object
) -> ReadyCondition:
    """Computes the condition. `spec` must already have the scalers' replicas."""
    current = dict.fromkeys(ROLES, children.revision) | {ROUTER: children.router_revision}
    wanted = {role: spec.role(role).replicas for role in ROLES} | {ROUTER: spec.router.replicas}
    ready = {role: observed.ready_count(role, current[role]) for role in current}
    summary = "ready: " + ", ".join(f"{role} {ready[role]}/{wanted[role]}" for role in current)
    pods = [(pod, current[role]) for role in current for pod in observed.pods_of(role)]
    old = [pod for pod, revision in pods if revision_of(pod) != revision]
    short = {role: current[role] for role in current if ready[role] < wanted[role]}

    if spec.decode.replicas == 0 and "decode" not in children.on_demand:
        return ReadyCondition("ScaledToZero", "decode has 0 replicas, so nothing is served")
    if not short and all(map(is_leaving, old)):
        if spec.decode.replicas == 0:
            return ReadyCondition("Idle", f"{summary}. A request starts workers", is_ready=True)
        return _all_ready(summary, observed, is_draining=bool(old))
    is_rolling = observed.has_workers_older_than(children.revision)
    found = [
        _during_rollout(spec, observed, role, problem) if is_rolling else problem
        for role, revision in short.items()
        for problem in _problems_of(spec, observed, role, revision)
    ]
    if first := min(filter(None, found), key=lambda problem: problem.rank, default=None):
        return ReadyCondition.blocked_by(with_advice(first, spec.model))
    if _roles_with_groups(spec) and (earlier := _last_failure(resource)):
        return earlier
    message = summary + _where_pods_are_missing(children, observed)
    return ReadyCondition("RollingOut" if old else "Starting", message, is_progressing=True)


def _roles_with_groups(spec: Spec) -> list[str]:
    return [role for role in ROLES if spec.role(role).nodes > 1]


def _all_ready(summary: str, observed: Observed, *, is_draining: bool) -> ReadyCondition:
    # Until the old workers have gone, a router may be speaking of one of them.
    if observed.handoff_failure and not is_draining:
        return ReadyCondition.blocked_by(Problem(Reason.HANDOFF_FAILED, observed.handoff_failure))
    if observed.is_router_silent:
        summary += ". The operator cannot reach a router, so it does not know if hand-offs work"
    return ReadyCondition("AllReady", summary, is_ready=True, is_progressing=is_draining)


def _problems_of(spec: Spec, observed: Observed, role: str, revision: str) -> list[Problem]:
    pods = [
        pod
        for pod in observed.pods
        if (labels_of(pod).get(ROLE_LABEL), revision_of(pod)) == (role, revision)
    ]
    waiting = (pod for pod in pods if not (is_leaving(pod) or is_ready(pod)))
    found = [problems.problem_of(pod, observed.warnings) for pod in waiting]
    if role in _roles_with_groups(spec):
        found += map(problems.cause_of_restart, filter(is_leaving, pods))
    if role == ROUTER:
        found += _router_refusals(observed)
    else:
        found += (each.refusal for each in observed.sets_of(role, revision))
    return [*filter(None, found)]


def _during_rollout(spec: Spec, observed: Observed, role: str, problem: Problem) -> Problem | None:
    """Drops a capacity problem that the rollout will work around, or adds advice to it."""
    if role == ROUTER or not problem.is_for_room:
        return problem
    placed = {name: sum(each.placed for each in observed.sets_of(name)) for name in ROLES}
    surplus: dict[str, int] = {name: placed[name] - spec.role(name).replicas for name in ROLES}
    if spec.rollout.max_unavailable == 0:
        advised = replace(problem, words=f"{problem.words.rstrip('.')}. {_MAKE_ROOM}")
        return advised if surplus[role] >= 0 else problem
    will_get_room = any(
        surplus[name] > 0 and placed[name] > observed.ready_count(name) for name in ROLES
    )
    return None if surplus[role] >= 0 or will_get_room else problem


def _where_pods_are_missing(children: Children, observed: Observed) -> str:
    names = [
        each.name
        for each in observed.worker_sets
        if each.revision == children.revision and (each.missing or each.partial)
    ]
    if not names:
        return ""
    command = f"kubectl describe -n {observed.owner.namespace} lws,statefulset {min(names)}"
    return f". Some worker pods do not exist yet; if that lasts, see `{command}`"


def _router_refusals(observed: Observed) -> list[Problem]:
    """Finds a quota or an admission policy that blocks the router's pods."""
    status = (observed.router_deployment or {}).get("status", {})
    return [
        Problem(Reason.REJECTED, condition.get("message", ""))
        for condition in status.get("conditions", ())
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True"
    ]


def _last_failure(resource: Object) -> ReadyCondition | None:
    """Keeps the last reported failure, since a restarting group loses its pods' messages."""
    status = resource.get("status", {})
    last, stalled = condition_of(status, "Ready"), condition_of(status, "Stalled")
    is_current = last.get("observedGeneration") == resource["metadata"]["generation"]
    if is_current and last["reason"] == Reason.WORKER_FAILED:
        return ReadyCondition(last["reason"], last["message"], is_stalled=bool(stalled))
    return None
