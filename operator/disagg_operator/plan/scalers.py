"""The DisaggScaler, which holds a role's replica count.

Anyone may write its `replicas`, through /scale. The operator does so only when the deployment's own
`replicas` has changed from the scaler's record, so it never fights an HPA.
"""

from pydantic import Field

from disagg_api.kubernetes import WORKER_INDEX_LABEL, Object, labels_of
from disagg_api.kubernetes_client import MERGE_PATCH, Client
from disagg_api.spec import ROLES, RoleName, Section, Spec
from disagg_api.spec.role import MAX_REPLICAS
from disagg_operator.plan.observed import Observed
from disagg_operator.resources.children import Children
from disagg_operator.resources.kinds import SCALER

AUTOSCALER = "disagg-autoscaler"


class ScalerSpec(Section):
    """How many workers one role of a DisaggDeployment has, for `kubectl scale`, HPA and KEDA."""

    replicas: int = Field(ge=0, le=MAX_REPLICAS)
    """Workers. A change to the role's `replicas` in the DisaggDeployment overwrites it, once."""
    declared_replicas: int = Field(ge=0, le=MAX_REPLICAS)
    """The role's `replicas` in the DisaggDeployment, as last copied. Only for the operator."""
    on_demand: bool = False
    """Whether the DisaggDeployment lets the role sleep with no worker. Only for the operator."""


class ScalerStatus(Section):
    """What the operator last saw."""

    replicas: int
    """Workers of all revisions."""
    ready_replicas: int
    """Those of them that are ready."""
    selector: str
    """Selects one pod of each of them, its leader."""


def wanted_replicas(spec: Spec, observed: Observed) -> dict[RoleName, int]:
    def wanted(role: RoleName) -> int:
        declared, scaler = spec.role(role).replicas, observed.scaler(role)
        if not scaler or scaler["spec"]["declaredReplicas"] != declared:
            return declared
        # Nothing would wake a role that is asleep when it ceases to be on demand.
        must_wake = _is_on_demand(scaler) and role not in spec.on_demand
        return int(scaler["spec"]["replicas"]) or (declared if must_wake else 0)

    return {role: wanted(role) for role in ROLES}


def _is_on_demand(scaler: Object) -> bool:
    return bool(scaler["spec"].get("onDemand"))


def outdated(children: Children, observed: Observed) -> list[RoleName]:
    """Roles whose scaler is missing, has lost a label, or has not had what the spec declares."""

    def is_current(role: RoleName, wanted: Object) -> bool:
        scaler = observed.scaler(role)
        return (
            scaler is not None
            and scaler["spec"]["declaredReplicas"] == wanted["spec"]["declaredReplicas"]
            and _is_on_demand(scaler) == _is_on_demand(wanted)
            and labels_of(scaler).items() >= labels_of(wanted).items()
        )

    return [role for role, each in children.scalers.items() if not is_current(role, each)]


def changed_statuses(observed: Observed) -> list[tuple[Object, Object]]:
    """Returns each scaler whose status is stale, with its new status."""
    statuses = ((observed.scaler(role), _status(observed, role)) for role in ROLES)
    return [(scaler, new) for scaler, new in statuses if scaler and scaler.get("status") != new]


def _status(observed: Observed, role: RoleName) -> Object:
    labels = observed.owner.selector(role) | {WORKER_INDEX_LABEL: "0"}
    status = {
        "replicas": observed.count(role),
        "readyReplicas": observed.ready_count(role),
        "selector": ",".join(f"{label}={value}" for label, value in labels.items()),
    }
    return ScalerStatus.model_validate(status).as_written()


async def set_replicas(client: Client, observed: Observed, role: RoleName, replicas: int) -> None:
    """Patches /scale. Raises ApiError, with a conflict if the scaler changed since it was read."""
    owner, scaler = observed.owner, observed.scaler(role)
    seen = {"resourceVersion": scaler["metadata"]["resourceVersion"]} if scaler else {}
    await client.request(
        "PATCH",
        f"{SCALER.path(owner.namespace, owner.child_name(role))}/scale",
        {"metadata": seen, "spec": {"replicas": replicas}},
        query={"fieldManager": AUTOSCALER},
        headers=MERGE_PATCH,
    )
