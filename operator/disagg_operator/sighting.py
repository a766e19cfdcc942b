"""What a reconcile tells the autoscaler about a deployment."""

from dataclasses import dataclass

from disagg_api.spec import RoleName, Spec
from disagg_operator.observed import Observed


@dataclass(frozen=True)
class Sighting:
    # As the user wrote it.
    spec: Spec
    observed: Observed
    # What the scalers ask for.
    replicas: dict[RoleName, int]
    # Whether workers of an earlier revision are left.
    is_rolling: bool
