"""The built-in autoscaler's targets and limits."""

from pydantic import Field

from disagg_api.spec.base import Duration, Section
from disagg_api.spec.role import ROLES, Role, RoleName


class Bounds(Section):
    """How many workers the autoscaler may give one role."""

    min_replicas: int = Field(1, ge=0, le=1000)
    """The fewest. These are all that meets a sudden rush after a quiet time. With 0, the role has
    no worker after `scaleDownAfter` without a request, and the next request starts one."""
    max_replicas: int = Field(1000, ge=1, le=1000)
    """The most."""

    @property
    def least_awake(self) -> int:
        """The fewest while there are requests."""
        return max(self.min_replicas, 1)


class Autoscaling(Section):
    """Has the operator size both roles from the routers' figures. Each role's `replicas` is then
    where it starts."""

    time_to_first_token: Duration
    """The target for 99% of requests, from arrival at a router."""
    time_between_tokens: Duration
    """The target for 99% of requests, as the mean over an answer."""
    gpu_budget: int = Field(ge=2, le=1 << 20)
    """The most GPUs for both roles together. A worker counts its ranks, on the CPU too."""
    prefill: Bounds = Bounds.model_validate({})
    """Bounds on prefill workers."""
    decode: Bounds = Bounds.model_validate({})
    """Bounds on decode workers."""
    headroom_percent: int = Field(10, ge=0, le=1000)
    """Load to be ready for beyond the forecast: the size of a burst that does no harm."""
    scale_down_after: Duration = "15m"
    """How long a worker must have been spare before it goes."""
    interval: Duration = "15s"
    """How often the routers are read. Less than 1s counts as 1s."""

    def bounds(self, name: RoleName) -> Bounds:
        return self.prefill if name == "prefill" else self.decode


def check_autoscaling(autoscaling: Autoscaling | None, prefill: Role, decode: Role) -> None:
    if autoscaling is None:
        return
    if bool(prefill.replicas) != bool(decode.replicas):
        raise ValueError(
            "autoscaling: it sizes both roles, and one has 0 replicas; give each at least 1, or "
            "both 0 to park the deployment"
        )
    least = 0
    for name, role in zip(ROLES, (prefill, decode), strict=True):
        bounds = autoscaling.bounds(name)
        if bounds.min_replicas > bounds.max_replicas:
            raise ValueError(
                f"autoscaling.{name}.minReplicas: {bounds.min_replicas} is above maxReplicas, "
                f"{bounds.max_replicas}; change one of them"
            )
        least += bounds.least_awake * role.parallel.ranks
    if least > autoscaling.gpu_budget:
        raise ValueError(
            f"autoscaling.gpuBudget: the roles' minReplicas, and at least one worker of each, "
            f"take {least} GPUs, more than {autoscaling.gpu_budget}; raise the budget "
            "or lower those"
        )
