"""From the routers' counters to rates.

Each process is compared with its own last reading, over the time since then. So a missed poll
loses nothing, a restart gives no negative rate, and a worker that all routers see counts once.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Generic, TypeVar

from disagg_api.load import RouterLoad, Steps, Work, WorkerLoad, share_beyond
from disagg_api.spec import ROLES, RoleName

# Polls after which a process that has not been heard of is forgotten.
REMEMBERED_POLLS = 20
# Of a mixed step's time. Small chunks may seem free beside answers, and would not be alone.
LEAST_PROMPT_SHARE = 0.1

T = TypeVar("T", RouterLoad, WorkerLoad)


@dataclass(slots=True)
class StepRates:
    """Per-second rates of one kind of step, summed over a role's workers."""

    count: float = 0.0
    busy_s: float = 0.0
    batch: float = 0.0
    # Centred on each worker's own means, so that neither a slow worker nor drift looks like a
    # slope.
    batch_variation: float = 0.0
    covariation: float = 0.0

    def add(self, steps: Steps, elapsed_s: float) -> None:
        if steps.count <= 0:
            return
        mean_batch = steps.batch / steps.count
        self.count += steps.count / elapsed_s
        self.busy_s += steps.busy_s / elapsed_s
        self.batch += steps.batch / elapsed_s
        self.batch_variation += (steps.batch_squared - mean_batch * steps.batch) / elapsed_s
        self.covariation += (steps.batch_times_s - mean_batch * steps.busy_s) / elapsed_s


@dataclass(slots=True)
class RoleRates:
    """Per-second rates, summed over a role's workers, of both kinds of work."""

    # Steps with only answers, and with prompts too.
    answers: StepRates = field(default_factory=StepRates)
    mixed: StepRates = field(default_factory=StepRates)
    generated_tokens: float = 0.0
    prompt_tokens: float = 0.0
    # All time in steps, and the part of it that prompts took.
    busy_s: float = 0.0
    prompt_s: float = 0.0
    # The workers that these cover, as they are now.
    workers: list[WorkerLoad] = field(default_factory=list)

    @property
    def batch(self) -> float:
        return self.answers.batch + self.mixed.batch

    def add(self, before: Work, worker: WorkerLoad, elapsed_s: float) -> None:
        work = worker.work
        if work.steps and not (work.answers.count or work.prompts.count or work.mixed.count):
            return  # It does not say what its steps held, which is not the same as being idle.
        self.workers.append(worker)
        if work.steps <= before.steps:
            return
        answers = _since(before.answers, work.answers)
        prompts = _since(before.prompts, work.prompts)
        mixed = _since(before.mixed, work.mixed)
        self.answers.add(answers, elapsed_s)
        self.mixed.add(mixed, elapsed_s)
        self.generated_tokens += (work.generated_tokens - before.generated_tokens) / elapsed_s
        self.prompt_tokens += (prompts.prompt_tokens + mixed.prompt_tokens) / elapsed_s
        self.busy_s += (answers.busy_s + prompts.busy_s + mixed.busy_s) / elapsed_s
        added_s = _added_by_prompts(mixed, answers if answers.count else work.answers)
        self.prompt_s += (prompts.busy_s + added_s) / elapsed_s


def _since(before: Steps, now: Steps) -> Steps:
    return Steps(*(getattr(now, each.name) - getattr(before, each.name) for each in fields(Steps)))


def _added_by_prompts(mixed: Steps, answers: Steps) -> float:
    """Returns how much longer the mixed steps took than as many with only answers."""
    plain_s = mixed.count * answers.busy_s / answers.count if answers.count else 0
    return max(mixed.busy_s - plain_s, LEAST_PROMPT_SHARE * mixed.busy_s)


@dataclass(slots=True)
class Rates:
    """Per-second rates, summed over the routers."""

    roles: Mapping[RoleName, RoleRates]
    started: float = 0.0
    late: float = 0.0
    # Turned away, or added to the queue. Negative while the queue shrinks.
    unserved: float = 0.0
    overhead_s: float = 0.0
    prompts: float = 0.0
    prompt_tokens: float = 0.0
    prompt_tokens_squared: float = 0.0
    local_tokens: float = 0.0
    # Counts and not rates: choices with no token yet, and the routers that answered.
    waiting: float = 0.0
    routers: int = 0

    @property
    def local_share(self) -> float:
        """The share of decode's prompt tokens that no number of prefill workers would take."""
        computed = self.roles["decode"].prompt_tokens
        return min(self.local_tokens / computed, 1) if computed else 0

    def add(self, before: RouterLoad, router: RouterLoad, elapsed_s: float, late_s: float) -> None:
        old, new = before.traffic, router.traffic
        for bucket, count in new.first_tokens.items():
            rate = (count - old.first_tokens.get(bucket, 0)) / elapsed_s
            if rate > 0:
                self.started += rate
                self.late += rate * share_beyond(bucket, late_s)
        queued = router.waiting - before.waiting
        self.unserved += (new.turned_away - old.turned_away + queued) / elapsed_s
        self.overhead_s += (new.overhead_s - old.overhead_s) / elapsed_s
        self.prompts += (new.prompts - old.prompts) / elapsed_s
        self.prompt_tokens += (new.prompt_tokens - old.prompt_tokens) / elapsed_s
        squares = new.prompt_tokens_squared - old.prompt_tokens_squared
        self.prompt_tokens_squared += squares / elapsed_s
        self.local_tokens += (new.local_tokens - old.local_tokens) / elapsed_s
        self.waiting += router.waiting
        self.routers += 1


class _LastReadings(Generic[T]):
    def __init__(self) -> None:
        self._polls = 0
        self._by_id: dict[str, tuple[T, float, int]] = {}

    def exchange(self, readings: Iterable[T], now: float) -> list[tuple[T, T, float]]:
        """Stores the readings. Returns (previous, current, seconds) for those seen before."""
        self._polls += 1
        oldest = self._polls - REMEMBERED_POLLS
        known = self._by_id = {key: each for key, each in self._by_id.items() if each[2] >= oldest}
        pairs = []
        for reading in readings:
            before, then, _ = known.get(reading.id, (reading, now, 0))
            known[reading.id] = reading, now, self._polls
            if now > then:
                pairs.append((before, reading, now - then))
        return pairs


class Readings:
    def __init__(self) -> None:
        self._routers = _LastReadings[RouterLoad]()
        self._workers = _LastReadings[WorkerLoad]()

    def rates(self, routers: Sequence[RouterLoad], now: float, late_s: float) -> Rates:
        rates = Rates({role: RoleRates() for role in ROLES})
        for before, router, elapsed_s in self._routers.exchange(routers, now):
            rates.add(before, router, elapsed_s, late_s)
        for earlier, worker, elapsed_s in self._workers.exchange(_freshest(routers), now):
            rates.roles[worker.role].add(earlier.work, worker, elapsed_s)
        return rates


def _freshest(routers: Sequence[RouterLoad]) -> Iterable[WorkerLoad]:
    workers: dict[str, WorkerLoad] = {}
    for router in routers:
        for worker in router.workers:
            if worker.work.steps > workers.setdefault(worker.id, worker).work.steps:
                workers[worker.id] = worker
    return workers.values()
