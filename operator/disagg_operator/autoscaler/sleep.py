"""Scaling to zero: when the roles with `minReplicas: 0` give up their last workers, and wake.

Waking follows from what the routers say now, and from nothing remembered. So a request that comes
as the workers go, or while there is no operator, wakes them at the next look.
"""

from collections.abc import Mapping, Sequence

from disagg_api.load import RouterLoad
from disagg_api.spec import ROLES, RoleName, seconds
from disagg_api.spec.autoscaling import Autoscaling
from disagg_operator.autoscaler.budget import RolePool


def sleeping_roles(settings: Autoscaling, replicas: Mapping[RoleName, int]) -> list[RoleName]:
    return [name for name in ROLES if not (replicas[name] or settings.bounds(name).min_replicas)]


def has_requests(settings: Autoscaling, loads: Sequence[RouterLoad]) -> bool:
    """Whether a router has a request, or has had one within `scaleDownAfter`."""
    window_s = seconds(settings.scale_down_after)
    return any(load.quiet_s is not None and load.quiet_s < window_s for load in loads)


class QuietClock:
    """Times the quiet, beyond the life of any one router."""

    def __init__(self) -> None:
        self._since: float | None = None

    def note(
        self, pools: Mapping[RoleName, RolePool], loads: Sequence[RouterLoad], now: float
    ) -> None:
        """Time counts only while workers are up: a start is not cut short, nor a fault hidden."""
        is_up = all(pool.ready or not pool.replicas for pool in pools.values())
        if self._since is None or not is_up:
            self._since = now
        ends = (now - load.quiet_s for load in loads if load.quiet_s is not None)
        self._since = max([self._since, *ends])

    def roles_to_rest(
        self, settings: Autoscaling, loads: Sequence[RouterLoad], now: float
    ) -> list[RoleName]:
        """Takes the loads of all routers. Each must be ready to hold requests for the role."""
        if self._since is None or now - self._since < seconds(settings.scale_down_after):
            return []
        return [
            name
            for name in ROLES
            if not settings.bounds(name).min_replicas
            and all(name in load.on_demand for load in loads)
        ]
