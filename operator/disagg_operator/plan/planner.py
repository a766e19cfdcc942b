"""Plans a deployment's writes and status from its resource and observed state. No I/O, no clock.

Nothing is remembered between two plans, so the operator can stop after any write.
"""

from dataclasses import dataclass, field

from disagg_api.errors import ConfigError
from disagg_api.kubernetes import ROLE_LABEL, Object, labels_of
from disagg_api.spec import RoleName, Spec
from disagg_api.spec_file import parse_spec
from disagg_operator.plan import problems, rollout, scalers, status
from disagg_operator.plan.observed import Observed, revision_of
from disagg_operator.plan.problems import Problem, Reason
from disagg_operator.plan.readiness import ready_condition
from disagg_operator.resources import kinds
from disagg_operator.resources.children import ROUTER, Children, render
from disagg_operator.resources.owner import MANAGER, Owner, digest, new_event
from disagg_operator.settings import Settings


@dataclass(frozen=True)
class AutoscalerInput:
    """What a reconcile tells the autoscaler about a deployment."""

    # As the user wrote it, without the scalers' replicas.
    spec: Spec
    observed: Observed
    # What the scalers ask for.
    replicas: dict[RoleName, int]
    # Whether workers of an earlier revision are left.
    is_rolling: bool


@dataclass(frozen=True)
class Plan:
    status: Object
    # Objects to apply, in this order.
    objects: list[Object] = field(default_factory=list)
    # Objects of earlier revisions, which are only ever scaled and deleted.
    scalings: list[tuple[Object, int]] = field(default_factory=list)
    deletions: list[Object] = field(default_factory=list)
    event: Object | None = None
    scaler_statuses: list[tuple[Object, Object]] = field(default_factory=list)
    # None while the deployment is blocked.
    autoscaler_input: AutoscalerInput | None = None


def plan(
    resource: Object,
    observed: Observed,
    settings: Settings,
    now: str,
    rejection: Problem | None = None,
) -> Plan:
    """Makes the plan. `rejection` is the API server's refusal of an earlier one for this state."""
    try:
        declared = parse_spec(resource["spec"])
        children = render(observed.owner, declared, settings)
    except ConfigError as error:
        return _blocked(resource, observed, None, Problem(Reason.INVALID_SPEC, str(error)), now)
    if problem := rejection or _obstacle(children, observed):
        return _blocked(resource, observed, children, problem, now)

    wanted = scalers.wanted_replicas(declared, observed)
    spec, sets = declared.with_replicas(wanted), observed.worker_sets
    step = rollout.next_step(
        spec, children.revision, children.model, sets, observed.routers, children.on_demand
    )
    objects = [*children.shared, children.worker_config]
    objects += (
        _scaled(children.scalers[role], wanted[role])
        for role in scalers.outdated(children, observed)
    )
    objects += (_scaled(each, step.new[role]) for role, each in children.worker_sets.items())
    targets = [
        (observed.objects[kinds.LEADER_WORKER_SET.name, name], replicas)
        for name, replicas in step.old.items()
    ]
    if step.routers_may_change:
        objects += (children.router_config, children.router)
    elif observed.router_deployment:
        targets.append((observed.router_deployment, spec.router.replicas))
    readiness = ready_condition(spec, children, observed, resource)
    is_rolling = observed.has_workers_older_than(children.revision)
    return Plan(
        status=status.describe(resource, observed, children, readiness, now),
        objects=objects,
        scalings=[(item, count) for item, count in targets if item["spec"]["replicas"] != count],
        deletions=_unused(children, observed),
        event=_event(resource, readiness.problem, now),
        scaler_statuses=scalers.changed_statuses(observed),
        autoscaler_input=AutoscalerInput(declared, observed, wanted, is_rolling),
    )


def _blocked(
    resource: Object, observed: Observed, children: Children | None, problem: Problem, now: str
) -> Plan:
    """Plans only a status that reports the problem, and leaves the running objects alone."""
    readiness = status.ReadyCondition.blocked_by(problem)
    described = status.describe(resource, observed, children, readiness, now)
    event = _event(resource, problem, now)
    return Plan(described, event=event, scaler_statuses=scalers.changed_statuses(observed))


def _obstacle(children: Children, observed: Observed) -> Problem | None:
    if not observed.has_leader_worker_set_crd:
        return problems.LEADER_WORKER_SET_MISSING
    for kind, name in map(kinds.key_of, children.in_order()):
        existing = observed.objects.get((kind, name))
        if existing and not observed.owner.owns(existing):
            return Problem(
                Reason.NAME_CONFLICT,
                f"{kind} {name} exists and does not belong to this DisaggDeployment: "
                "delete it, or give the DisaggDeployment another name",
            )
    return None


def _scaled(item: Object, replicas: int) -> Object:
    return item | {"spec": item["spec"] | {"replicas": replicas}}


def _unused(children: Children, observed: Observed) -> list[Object]:
    """Returns drained old worker sets, and ConfigMaps that no pod can still mount."""
    # An old model's routers may yet get a request, which wakes that model's workers.
    may_wake = observed.routers.models_in_use - {children.model} if children.on_demand else ()
    drained = [
        observed.objects[kinds.LEADER_WORKER_SET.name, each.name]
        for each in observed.worker_sets
        if each.revision != children.revision and each.footprint == 0 and each.model not in may_wake
    ]
    worker_revisions = {children.revision} | {each.revision for each in observed.worker_sets}
    # While routers roll, an old ReplicaSet may be between two pods.
    routers = [*observed.pods_of(ROUTER), *observed.owned(kinds.DEPLOYMENT.name)]
    routers_have_rolled = set(map(revision_of, routers)) == {children.router_revision}

    def is_unused(config: Object) -> bool:
        if labels_of(config).get(ROLE_LABEL) == ROUTER:
            return routers_have_rolled and revision_of(config) != children.router_revision
        return revision_of(config) not in worker_revisions

    return [*drained, *filter(is_unused, observed.owned(kinds.CONFIG_MAP.name))]


def _event(resource: Object, problem: Problem | None, now: str) -> Object | None:
    """Builds the warning Event, named by its content so that repeats are deduplicated."""
    reported = status.condition_of(resource.get("status", {}), "Ready").get("message")
    if problem is None or problem.message == reported:
        return None
    owner, generation = Owner.of(resource), resource["metadata"]["generation"]
    name = f"{owner.name}.{digest([owner.uid, generation, problem.reason, problem.words], 16)}"
    return new_event(
        owner,
        {"name": name},
        level="Warning",
        reason=problem.reason.value,
        message=problem.message,
        source=MANAGER,
        now=now,
    )
