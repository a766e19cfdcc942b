"""Events about a deployment, which `kubectl describe` shows."""

from datetime import UTC, datetime
from typing import Literal

from disagg_api.kubernetes import Object
from disagg_operator.kinds import EVENT
from disagg_operator.owner import Owner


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
    """`naming` has its `name`, or its `generateName`."""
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
