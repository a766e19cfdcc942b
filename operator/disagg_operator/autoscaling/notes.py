"""What the autoscaler tells the user: why it changed a role, and what is in its way."""

import math
from enum import StrEnum
from typing import NamedTuple

from disagg_api.spec import RoleName
from disagg_api.spec.autoscaling import Autoscaling
from disagg_operator.autoscaling.budget import Claim, Pool
from disagg_operator.autoscaling.demand import Demand

_TARGETS = {"prefill": "timeToFirstToken", "decode": "timeBetweenTokens"}


class Reason(StrEnum):
    SCALED_UP = "ScaledUp"
    SCALED_DOWN = "ScaledDown"
    LIMITED = "ScalingLimited"
    HELD = "ScalingHeld"
    BLIND = "FiguresMissing"
    UNREACHABLE = "TargetUnreachable"


class Note(NamedTuple):
    reason: Reason
    role: RoleName | None
    message: str


def changes(
    name: RoleName, role: Demand, settings: Autoscaling, pool: Pool, replicas: int, claim: Claim
) -> list[Note]:
    if replicas == pool.replicas:
        return []
    is_up = replicas > pool.replicas
    if replicas == claim.has:
        why = "to be within its bounds"
    elif is_up:
        why = f"for the load expected after a start-up of {pool.start_up_s:.0f} s"
    elif replicas < claim.goal:
        why = f"to make room within the gpuBudget of {settings.gpu_budget}"
    else:
        why = f"as the rest were spare for {settings.scale_down_after}"
    message = (
        f"{name} from {pool.replicas} to {replicas}, {why}. It needs {role.need:.1f}: "
        f"{role.capacity.describe(role.expected, role.target_s)}"
    )
    return [Note(Reason.SCALED_UP if is_up else Reason.SCALED_DOWN, name, message)]


def obstacles(name: RoleName, role: Demand, settings: Autoscaling, share: int) -> list[Note]:
    notes = []
    if role.need > share:
        at_most = share == settings.bounds(name).max_replicas
        limit = f"{name}.maxReplicas" if at_most else "gpuBudget"
        message = (
            f"{name} needs {math.ceil(role.need)} workers and gets {share}; "
            f"raise autoscaling.{limit}"
        )
        notes.append(Note(Reason.LIMITED, name, message))
    if role.capacity.best_s > role.target_s:
        message = (
            f"an idle fleet would take {role.capacity.best_s:.3g} s; raise "
            f"autoscaling.{_TARGETS[name]}, or give each {name} worker more ranks"
        )
        notes.append(Note(Reason.UNREACHABLE, name, message))
    return notes
