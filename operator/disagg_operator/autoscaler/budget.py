"""Divides the GPU budget between prefill and decode."""

from collections.abc import Mapping
from typing import NamedTuple

from disagg_api.sizes import ceil_div
from disagg_api.spec import RoleName

# GPUs move only if the taker is this much worse off than the giver will be, since they serve
# neither role while they do.
WORTH_MOVING = 1.1


class RolePool(NamedTuple):
    """One role's workers."""

    replicas: int
    ready: int
    # Includes draining workers, which still hold their GPUs.
    present: int
    gpus_each: int
    start_up_s: float


class GpuRequest(NamedTuple):
    gpus_each: int
    least: int
    has: int
    # The replicas that it would get with an unlimited budget.
    goal: int
    need: float


def allocate_gpus(requests: Mapping[RoleName, GpuRequest], budget: int) -> dict[RoleName, int]:
    """Returns each role's goal or, if the budget is short, minimizes the worse role's overload."""
    shares = {role: min(request.has, request.goal) for role, request in requests.items()}

    def free() -> int:
        return budget - sum(shares[role] * requests[role].gpus_each for role in shares)

    def pressure(role: RoleName, fewer: int = 0) -> float:
        return requests[role].need / (shares[role] - fewer)

    def add_one(taker: RoleName) -> bool:
        (giver,) = (role for role in shares if role != taker)
        lacking = requests[taker].gpus_each - free()
        if lacking > 0:
            given = ceil_div(lacking, requests[giver].gpus_each)
            if shares[giver] - given < requests[giver].least:
                return False
            if pressure(taker) <= max(WORTH_MOVING * pressure(giver, given), 1):
                return False
            shares[giver] -= given
        shares[taker] += 1
        return True

    while free() < 0:
        givers = [role for role in shares if shares[role] > requests[role].least]
        shares[min(givers, key=lambda role: pressure(role, 1))] -= 1
    while True:
        short = [role for role in shares if shares[role] < requests[role].goal]
        if not any(map(add_one, sorted(short, key=pressure, reverse=True))):
            return shares


def limit_to_free_gpus(
    shares: Mapping[RoleName, int], pools: Mapping[RoleName, RolePool], budget: int
) -> dict[RoleName, int]:
    """Caps each role's growth at the GPUs that draining workers have already released."""
    held = {
        name: max(pool.present, min(pool.replicas, shares[name])) for name, pool in pools.items()
    }
    free = budget - sum(held[name] * pool.gpus_each for name, pool in pools.items())
    replicas = {}
    for name, pool in pools.items():
        replicas[name] = min(shares[name], held[name] + max(free, 0) // pool.gpus_each)
        free -= max(replicas[name] - held[name], 0) * pool.gpus_each
    return replicas
