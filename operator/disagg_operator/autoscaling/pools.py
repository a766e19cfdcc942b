"""A deployment's workers as the policy sees them, from what the last reconcile found."""

from datetime import datetime
from statistics import median

from disagg_api.kubernetes import Object
from disagg_api.spec import ROLES, RoleName
from disagg_operator.autoscaling.budget import Pool
from disagg_operator.observed import is_ready
from disagg_operator.sighting import Sighting

UNKNOWN_START_UP_S = 300.0
# A pod that took longer was waiting for something else, such as a node.
MAX_START_UP_S = 1800.0
NEWEST_PODS = 5


def pools_of(sighting: Sighting) -> dict[RoleName, Pool]:
    observed = sighting.observed
    return {
        role: Pool(
            replicas=sighting.replicas[role],
            ready=observed.ready_count(role),
            present=observed.count(role),
            gpus_each=sighting.spec.role(role).parallel.ranks,
            start_up_s=start_up_s(observed.pods_of(role)),
        )
        for role in ROLES
    }


def start_up_s(pods: list[Object]) -> float:
    """From creation to readiness. The pods keep it, so a new operator knows it at once."""
    spans = sorted(span for pod in pods if (span := _start_up(pod)))[-NEWEST_PODS:]
    if not spans:
        return UNKNOWN_START_UP_S
    return min(median(max(ready - created, 0) for created, ready in spans), MAX_START_UP_S)


def _start_up(pod: Object) -> tuple[float, float] | None:
    status = pod.get("status", {})
    if not is_ready(pod) or any(
        each["restartCount"] for each in status.get("containerStatuses", ())
    ):
        return None
    ready = next(each for each in status["conditions"] if each["type"] == "Ready")
    if not (ready_at := ready.get("lastTransitionTime")):
        return None
    return _unix_s(pod["metadata"]["creationTimestamp"]), _unix_s(ready_at)


def _unix_s(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
