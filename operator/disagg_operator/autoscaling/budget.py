"""Sharing out GPUs when the roles want more than there are."""

from collections.abc import Mapping
from typing import NamedTuple

from disagg_api.spec import RoleName

# GPUs move only if the taker is this much worse off than the giver will be, since they serve
# neither role while they do.
WORTH_MOVING = 1.1


class Claim(NamedTuple):
    gpus_each: int
    least: int
    has: int
    # With GPUs for all.
    goal: int
    need: float


def share_out(claims: Mapping[RoleName, Claim], budget: int) -> dict[RoleName, int]:
    """Each role's goal, or else what leaves the harder pressed of them least short."""
    shares = {role: min(claim.has, claim.goal) for role, claim in claims.items()}

    def free() -> int:
        return budget - sum(shares[role] * claims[role].gpus_each for role in shares)

    def pressure(role: RoleName, fewer: int = 0) -> float:
        return claims[role].need / (shares[role] - fewer)

    def add_one(taker: RoleName) -> bool:
        (giver,) = (role for role in shares if role != taker)
        lacking = claims[taker].gpus_each - free()
        if lacking > 0:
            given = -(-lacking // claims[giver].gpus_each)
            if shares[giver] - given < claims[giver].least:
                return False
            if pressure(taker) <= max(WORTH_MOVING * pressure(giver, given), 1):
                return False
            shares[giver] -= given
        shares[taker] += 1
        return True

    while free() < 0:
        givers = [role for role in shares if shares[role] > claims[role].least]
        shares[min(givers, key=lambda role: pressure(role, 1))] -= 1
    while True:
        short = [role for role in shares if shares[role] < claims[role].goal]
        if not any(map(add_one, sorted(short, key=pressure, reverse=True))):
            return shares
