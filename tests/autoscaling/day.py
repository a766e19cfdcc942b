"""A day under the real policy, and the search for the fixed fleet that it is compared with."""

import random
from dataclasses import dataclass, field
from functools import cache
from itertools import count, pairwise

from disagg_api.load import parse_load
from disagg_api.spec import ROLES
from disagg_api.spec.autoscaling import Autoscaling
from disagg_operator.autoscaler.budget import RolePool
from disagg_operator.autoscaler.policy import Policy, Poll, interval_s
from tests.autoscaling.fleet import (
    BETWEEN_TOKENS_S,
    FIRST_TOKEN_S,
    GPUS,
    START_UP_S,
    Fleet,
    Router,
)
from tests.autoscaling.traffic import HOUR_S

MAY_MISS = 0.01
# A reversal this soon means that the change before it was not worth making.
FLAP_S = 2 * START_UP_S
START = {"prefill": 4, "decode": 4}
MISSED_POLLS = 0.02
ROUTER_RESTARTS_S = (5 * HOUR_S, 13 * HOUR_S)
OPERATOR_RESTARTS_S = (7 * HOUR_S, 19 * HOUR_S)


def settings(**fields):
    targets = {"timeToFirstToken": f"{FIRST_TOKEN_S}s", "timeBetweenTokens": f"{BETWEEN_TOKENS_S}s"}
    return Autoscaling.model_validate(targets | {"gpuBudget": 64} | fields)


def gpus(replicas):
    return sum(GPUS[role] * number for role, number in replicas.items())


@dataclass
class Outcome:
    met: float = 0.0
    gpu_hours: float = 0.0
    most_gpus: int = 0
    most: dict = field(default_factory=lambda: dict.fromkeys(ROLES, 0))
    # For each role: when, and by how many workers.
    changes: dict = field(default_factory=lambda: {role: [] for role in ROLES})
    notes: list = field(default_factory=list)

    def reversals(self, within_s=float("inf")):
        return sum(
            first * second < 0 and later - earlier <= within_s
            for changes in self.changes.values()
            for (earlier, first), (later, second) in pairwise(changes)
        )


class Run:
    """Polls get lost, and routers and the operator restart."""

    def __init__(self, autoscaling, start=START, seed=0):
        self.autoscaling, self.fleet, self.policy = autoscaling, Fleet(start), Policy()
        self.outcome = Outcome()
        # Takes a poll, and returns the one that the policy is to see.
        self.spoil = lambda poll: poll
        self._random = random.Random(seed)
        self._poll_at = 0

    def serve(self, requests):
        for request in requests:
            self.poll_until(request[0])
            self.fleet.arrive(*request)

    def poll_until(self, time):
        while time >= self._poll_at:
            self._poll()

    def whole_day(self, requests):
        self.serve(requests)
        self.fleet.finish()
        self.outcome.met = 1 - self.fleet.missed / len(requests)
        return self.outcome

    def _poll(self):
        fleet, outcome, now = self.fleet, self.outcome, self._poll_at
        poll_s = interval_s(self.autoscaling)
        self._poll_at += poll_s
        fleet.run_until(now)
        if now in ROUTER_RESTARTS_S:
            fleet.routers[0] = Router(f"router-of-{now}")
        if now in OPERATOR_RESTARTS_S:
            self.policy = Policy()
        answers = [each for each in fleet.figures() if self._random.random() >= MISSED_POLLS]
        silent = ["no answer"] * (len(fleet.routers) - len(answers))
        poll = Poll({role: self._pool(role) for role in ROLES}, [*map(parse_load, answers)], silent)
        decision = self.policy.decide(self.autoscaling, self.spoil(poll), now)
        outcome.notes += [(now, note) for note in decision.notes]
        for role, replicas in decision.replicas.items():
            outcome.most[role] = max(outcome.most[role], replicas)
            if change := replicas - poll.pools[role].replicas:
                outcome.changes[role].append((now, change))
                fleet.scale(role, replicas)
        # Starting and draining workers count, to the end of the poll in which they go.
        held = sum(GPUS[worker.role] for worker in fleet.workers)
        outcome.gpu_hours += held * poll_s / HOUR_S
        outcome.most_gpus = max(outcome.most_gpus, held)

    def _pool(self, role):
        fleet = self.fleet
        present = sum(worker.role == role for worker in fleet.workers)
        return RolePool(
            len(fleet.wanted(role)), len(fleet.serving[role]), present, GPUS[role], START_UP_S
        )


def misses_at_most(allowed, requests, prefill, decode):
    fleet = Fleet({"prefill": prefill, "decode": decode})
    for request in requests:
        fleet.arrive(*request)
        if fleet.missed > allowed:
            return False
    fleet.finish()
    return fleet.missed <= allowed


def smallest_fixed_fleet(requests, guess):
    """Finds each role's least beside plenty of the other, and then tries fleets from those up, by
    their GPUs. It assumes only that another worker never does harm."""

    @cache
    def works(prefill, decode):
        return misses_at_most(MAY_MISS * len(requests), requests, prefill, decode)

    def least(start, enough):
        if not enough(start):
            return next(number for number in count(start + 1) if enough(number))
        return next(n for n in range(start, 0, -1) if n == 1 or not enough(n - 1))

    prefill = least(guess["prefill"], lambda number: works(number, 3 * guess["decode"]))
    decode = least(guess["decode"], lambda number: works(3 * guess["prefill"], number))
    fleets = (
        (prefill + (spare - more * GPUS["decode"]) // GPUS["prefill"], decode + more)
        for spare in count()
        for more in range(spare // GPUS["decode"] + 1)
    )
    return dict(zip(ROLES, next(each for each in fleets if works(*each)), strict=True))
