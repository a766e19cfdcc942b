"""The scaling policy: takes a poll and the time, and returns replica counts and Events. No I/O.

The result depends on the load alone, not on how many workers are ready, so a starting worker is
never requested twice. Its state may be lost at any time: it then changes nothing until it has seen
enough polls.
"""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from disagg_api.load import RouterLoad
from disagg_api.spec import ROLES, RoleName, seconds
from disagg_api.spec.autoscaling import Autoscaling
from disagg_operator.autoscaler.budget import (
    GpuRequest,
    RolePool,
    allocate_gpus,
    limit_to_free_gpus,
)
from disagg_operator.autoscaler.capacity import Capacity, DecodeCapacity, PrefillCapacity
from disagg_operator.autoscaler.demand import Demand
from disagg_operator.autoscaler.readings import Rates, Readings
from disagg_operator.autoscaler.sleep import QuietClock, has_requests, sleeping_roles

_TARGETS = {"prefill": "timeToFirstToken", "decode": "timeBetweenTokens"}
MIN_INTERVAL_S = 1.0
# Clients that are refused try again, so refusals count for at most this many times what is served.
MAX_UNSERVED = 2.0
# How far back a forecast looks, for each second that it looks ahead.
HORIZONS_BACK = 2
# Warm-up polls in which nothing is scaled, as a single rate is mostly noise.
FIRST_POLLS = 3
# Consecutive polls with missing figures before an Event reports it.
QUIET_POLLS = 4
FOR_A_REQUEST = "for a request"


class Reason(StrEnum):
    SCALED_UP = "ScaledUp"
    SCALED_DOWN = "ScaledDown"
    LIMITED = "ScalingLimited"
    HELD = "ScalingHeld"
    BLIND = "FiguresMissing"
    UNREACHABLE = "TargetUnreachable"


class ScalingEvent(NamedTuple):
    reason: Reason
    role: RoleName | None
    message: str


def changes(
    name: RoleName,
    role: Demand,
    settings: Autoscaling,
    pool: RolePool,
    replicas: int,
    request: GpuRequest,
) -> list[ScalingEvent]:
    if replicas == pool.replicas:
        return []
    is_up = replicas > pool.replicas
    if replicas == request.has:
        why = "to be within its bounds"
    elif is_up:
        why = f"for the load expected after a start-up of {pool.start_up_s:.0f} s"
    elif replicas < request.goal:
        why = f"to make room within the gpuBudget of {settings.gpu_budget}"
    else:
        why = f"as the rest were spare for {settings.scale_down_after}"
    message = (
        f"{name} from {pool.replicas} to {replicas}, {why}. It needs {role.need:.1f}: "
        f"{role.capacity.describe(role.expected, role.target_s)}"
    )
    return [ScalingEvent(Reason.SCALED_UP if is_up else Reason.SCALED_DOWN, name, message)]


def waking(name: RoleName, why: str = FOR_A_REQUEST) -> ScalingEvent:
    return ScalingEvent(Reason.SCALED_UP, name, f"{name} from 0 to 1, {why}")


def obstacles(
    name: RoleName, role: Demand, settings: Autoscaling, share: int
) -> list[ScalingEvent]:
    notes = []
    if role.need > share:
        at_most = share == settings.bounds(name).max_replicas
        limit = f"{name}.maxReplicas" if at_most else "gpuBudget"
        message = (
            f"{name} needs {math.ceil(role.need)} workers and gets {share}; "
            f"raise autoscaling.{limit}"
        )
        notes.append(ScalingEvent(Reason.LIMITED, name, message))
    if role.capacity.best_s > role.target_s:
        message = (
            f"an idle fleet would take {role.capacity.best_s:.3g} s; raise "
            f"autoscaling.{_TARGETS[name]}, or give each {name} worker more ranks"
        )
        notes.append(ScalingEvent(Reason.UNREACHABLE, name, message))
    return notes


class Poll(NamedTuple):
    pools: Mapping[RoleName, RolePool]
    # From the routers that answered.
    loads: Sequence[RouterLoad]
    # Ready routers that did not, each with the reason.
    silent: Sequence[str] = ()
    is_rolling: bool = False


class Decision(NamedTuple):
    replicas: dict[RoleName, int]
    # One for each change, and one for each thing that is in the way.
    notes: list[ScalingEvent]


def interval_s(settings: Autoscaling) -> float:
    return max(seconds(settings.interval), MIN_INTERVAL_S)


class Policy:
    def __init__(self) -> None:
        self._readings = Readings()
        self._prefill = PrefillCapacity()
        self._roles: dict[RoleName, Demand] = {
            "prefill": Demand(self._prefill),
            "decode": Demand(DecodeCapacity(self._prefill)),
        }
        # Time counts toward scaling down only while all the load can be seen.
        self._watched_s = 0.0
        self._polls = self._polls_with_gaps = self._polls_with_silence = 0
        self._quiet = QuietClock()

    def decide(self, settings: Autoscaling, poll: Poll, now: float) -> Decision:
        self._roles["prefill"].target_s = late_s = seconds(settings.time_to_first_token)
        self._roles["decode"].target_s = seconds(settings.time_between_tokens)
        rates = self._readings.rates(poll.loads, now, late_s)
        gap = _gap_in(rates, poll)
        self._polls += 1
        # A role with no ready worker is already reported in the deployment's status.
        is_amiss = gap and all(pool.ready for pool in poll.pools.values())
        self._polls_with_silence = self._polls_with_silence + 1 if poll.silent else 0
        self._polls_with_gaps = self._polls_with_gaps + 1 if is_amiss else 0
        self._observe(settings, poll, rates, now, is_whole=not gap)
        unchanged = {name: pool.replicas for name, pool in poll.pools.items()}
        self._quiet.note(poll.pools, poll.loads, now)
        asleep = sleeping_roles(settings, unchanged)
        if asleep and (why := self._why_wake(settings, poll)):
            notes = [waking(name, why) for name in asleep]
            return Decision(unchanged | dict.fromkeys(asleep, 1), notes)
        if poll.is_rolling:
            return Decision(unchanged, [ScalingEvent(Reason.HELD, None, "a rollout is under way")])
        if self._polls <= FIRST_POLLS:
            return Decision(unchanged, [])
        notes = []
        if self._polls_with_gaps >= QUIET_POLLS:
            notes.append(ScalingEvent(Reason.BLIND, None, f"no worker will be removed: {gap}"))
        requests = {
            name: self._gpu_request(name, settings, poll, may_shrink=not gap) for name in ROLES
        }
        if gap:
            requests = {
                name: _without_giving(request, settings, requests)
                for name, request in requests.items()
            }
        shares = allocate_gpus(requests, settings.gpu_budget)
        replicas = limit_to_free_gpus(shares, poll.pools, settings.gpu_budget)
        resting = [] if gap else self._quiet.roles_to_rest(settings, poll.loads, now)
        for name in ROLES:
            if name in asleep or name in resting:
                replicas[name] = 0
                if had := unchanged[name]:
                    why = f"as no request has come for {settings.scale_down_after}"
                    message = f"{name} from {had} to 0, {why}"
                    notes.append(ScalingEvent(Reason.SCALED_DOWN, name, message))
                continue
            role = self._roles[name]
            notes += changes(name, role, settings, poll.pools[name], replicas[name], requests[name])
            notes += obstacles(name, role, settings, shares[name])
        return Decision(replicas, notes)

    def _why_wake(self, settings: Autoscaling, poll: Poll) -> str | None:
        if has_requests(settings, poll.loads):
            return FOR_A_REQUEST
        if self._polls_with_silence >= QUIET_POLLS:
            return f"as requests may be held unseen: {poll.silent[0]}"
        return None

    def _observe(
        self, settings: Autoscaling, poll: Poll, rates: Rates, now: float, *, is_whole: bool
    ) -> None:
        poll_s, is_enough = interval_s(settings), is_whole
        self._watched_s += poll_s if is_whole else 0
        for name, role in self._roles.items():
            pool, capacity = poll.pools[name], role.capacity
            # With a router missing, the workers' work would be put down to too few requests.
            if is_whole:
                capacity.learn(rates)
            horizon_s = pool.start_up_s + 2 * poll_s
            load = _offered(capacity, rates, horizon_s)
            # Part of the load is still a lower bound on it.
            if is_whole or load > role.forecast.level:
                role.forecast.add(now, load, window_s=HORIZONS_BACK * horizon_s)
            is_enough = is_enough and capacity.need(load, role.target_s) <= pool.ready
            role.expected = role.forecast.after(horizon_s)
            padded = role.expected * (1 + settings.headroom_percent / 100)
            need = capacity.need(padded, role.target_s)
            role.note_replicas(pool.replicas, now)
            if role.is_settling(pool, now):
                need = min(need, pool.replicas)
            role.note_need(need, self._watched_s, seconds(settings.scale_down_after))
        if is_enough:
            self._prefill.correct(rates)

    def _gpu_request(
        self, name: RoleName, settings: Autoscaling, poll: Poll, *, may_shrink: bool
    ) -> GpuRequest:
        role, pool, bounds = self._roles[name], poll.pools[name], settings.bounds(name)

        def bounded(count: int) -> int:
            return min(max(count, bounds.least_awake), bounds.max_replicas)

        goal = bounded(role.goal(pool.replicas, may_shrink=may_shrink))
        return GpuRequest(
            pool.gpus_each, bounds.least_awake, bounded(pool.replicas), goal, role.need
        )


def _gap_in(rates: Rates, poll: Poll) -> str:
    """Returns why the measured rates may understate the load, or "" if they are complete."""
    if poll.silent:
        return poll.silent[0]
    if not poll.loads or rates.routers < len(poll.loads):
        return "the routers have given no figures to compare yet"
    for name, pool in poll.pools.items():
        seen = len(rates.roles[name].workers)
        if seen < max(pool.ready, min(pool.replicas, 1)):
            return f"the routers have figures of {seen} {name} workers, and {pool.ready} are ready"
    if rates.waiting and not any(role.busy_s for role in rates.roles.values()):
        return "requests wait, and no worker has finished a step"
    return ""


def _offered(capacity: Capacity, rates: Rates, horizon_s: float) -> float:
    """Estimates offered load: served, refused, and enough to drain the queue in one start-up."""
    done = capacity.done(rates)
    unserved = (rates.unserved + rates.waiting / horizon_s) * capacity.per_request
    return max(done + min(unserved, MAX_UNSERVED * done), 0)


def _without_giving(
    request: GpuRequest, settings: Autoscaling, requests: Mapping[RoleName, GpuRequest]
) -> GpuRequest:
    """Keeps a role from giving up GPUs, unless the budget itself has been cut."""
    fits = sum(each.has * each.gpus_each for each in requests.values()) <= settings.gpu_budget
    return request._replace(least=request.has) if fits else request
