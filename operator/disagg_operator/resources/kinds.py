"""The kinds of object that the operator reads and writes."""

from typing import TypeAlias

from disagg_api.kubernetes import Kind, Object
from disagg_api.spec import GROUP, KIND, VERSION

DISAGG_DEPLOYMENT = Kind(f"{GROUP}/{VERSION}", KIND, "disaggdeployments")
SCALER = Kind(f"{GROUP}/{VERSION}", "DisaggScaler", "disaggscalers")
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
DISRUPTION_BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
EVENT = Kind("v1", "Event", "events")
LEADER_WORKER_SET = Kind("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "leaderworkersets")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
NETWORK_POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
ROLE_BINDING = Kind("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings")
SECRET = Kind("v1", "Secret", "secrets")
SERVICE = Kind("v1", "Service", "services")
SERVICE_ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")
STATEFUL_SET = Kind("apps/v1", "StatefulSet", "statefulsets")

# Secrets are not among these: the operator may not list or watch them.
LISTED_CHILDREN = (
    CONFIG_MAP,
    DEPLOYMENT,
    DISRUPTION_BUDGET,
    LEADER_WORKER_SET,
    NETWORK_POLICY,
    SCALER,
    SERVICE,
)
ROUTER_ACCESS = (SERVICE_ACCOUNT, ROLE_BINDING)
BY_NAME = {kind.name: kind for kind in (*LISTED_CHILDREN, *ROUTER_ACCESS, SECRET)}

# An object's kind and name, which tell it from the others in its namespace.
Key: TypeAlias = tuple[str, str]


def key_of(item: Object) -> Key:
    return item["kind"], item["metadata"]["name"]


def path_of(child: Object) -> str:
    metadata = child["metadata"]
    return BY_NAME[child["kind"]].path(metadata["namespace"], metadata["name"])
