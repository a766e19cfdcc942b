"""A DisaggDeployment's identity, and the names, labels and Events that refer to it."""

import hashlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from disagg_api.kubernetes import DEPLOYMENT_LABEL, ROLE_LABEL, Object
from disagg_operator.resources.kinds import DISAGG_DEPLOYMENT, EVENT

MANAGER = "disagg-operator"


def digest(value: object, length: int = 7) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


@dataclass(frozen=True)
class Owner:
    name: str
    namespace: str
    # None for a file that is only being rendered.
    uid: str | None = None

    @classmethod
    def of(cls, resource: Object) -> "Owner":
        metadata = resource["metadata"]
        return cls(metadata["name"], metadata["namespace"], metadata["uid"])

    def child_name(self, *parts: str) -> str:
        return "-".join((self.name, *parts))

    def selector(self, role: str | None = None) -> dict[str, str]:
        return {DEPLOYMENT_LABEL: self.name} | ({ROLE_LABEL: role} if role else {})

    def labels(self, role: str | None = None) -> dict[str, str]:
        common = {"app.kubernetes.io/name": "disagg", "app.kubernetes.io/instance": self.name}
        component = {"app.kubernetes.io/component": role} if role else {}
        return common | component | self.selector(role)

    def metadata(self, name: str, labels: dict[str, str] | None = None) -> Object:
        """Builds a child's metadata, with an owner reference for garbage collection."""
        metadata: Object = {
            "name": name,
            "namespace": self.namespace,
            "labels": (labels or self.labels()) | {"app.kubernetes.io/managed-by": MANAGER},
        }
        if self.uid:
            metadata["ownerReferences"] = [self.reference() | {"controller": True}]
        return metadata

    def reference(self) -> Object:
        kind = DISAGG_DEPLOYMENT
        return {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "name": self.name,
            "uid": self.uid,
        }

    def owns(self, child: Object) -> bool:
        return any(ref["uid"] == self.uid for ref in child["metadata"].get("ownerReferences", ()))


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def new_event(
    owner: Owner,
    naming: Object,
    *,
    level: Literal["Normal", "Warning"],
    reason: str,
    message: str,
    source: str,
    now: str,
) -> Object:
    """Builds an Event. `naming` holds its `name` or its `generateName`."""
    return EVENT.new(
        naming | {"namespace": owner.namespace},
        involvedObject=owner.reference() | {"namespace": owner.namespace},
        type=level,
        reason=reason,
        message=message,
        source={"component": source},
        firstTimestamp=now,
        lastTimestamp=now,
        count=1,
    )
