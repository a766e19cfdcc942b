"""What the operator puts on pods and the router reads from them: labels, ports and paths."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from disagg_api.spec import GROUP

Object: TypeAlias = dict[str, Any]

DEPLOYMENT_LABEL = f"{GROUP}/deployment"
ROLE_LABEL = f"{GROUP}/role"
REVISION_LABEL = f"{GROUP}/revision"
# A hash of what a router and its workers must agree on. A router selects its workers by it.
MODEL_LABEL = f"{GROUP}/model"
GROUP_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/group-index"
WORKER_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/worker-index"

# The bytes that a pod may put on its node's disk before it is evicted.
DISK_LIMIT_VARIABLE = "DISAGG_DISK_LIMIT"
WORKER_GRPC_PORT = 9000
# The router's readiness probe, and the field of its answer that the operator reads.
ROUTER_READY_PATH = "/readyz"
HANDOFF_FAILURE_FIELD = "handoff_failure"
# How long a terminating router waits for its Service to stop sending to it.
ROUTER_PAUSE_S = 5


@dataclass(frozen=True)
class Kind:
    """A namespaced kind of object, and where the API server keeps it."""

    api_version: str
    name: str
    plural: str

    def path(self, namespace: str | None, name: str | None = None) -> str:
        """Returns the API path of one object, a namespace's collection, or the cluster's."""
        root = "/apis" if "/" in self.api_version else "/api"
        scope = namespace and f"namespaces/{namespace}"
        return "/".join(filter(None, (root, self.api_version, scope, self.plural, name)))

    def new(self, metadata: Object, **fields: object) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **fields}


POD = Kind("v1", "Pod", "pods")


def labels_of(item: Object) -> dict[str, str]:
    return item["metadata"].get("labels") or {}


def has_ended(pod: Object) -> bool:
    """Whether the pod has terminated. An evicted one stays listed, and its IP may be reused."""
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
