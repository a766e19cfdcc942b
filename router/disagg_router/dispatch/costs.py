"""What work costs, in seconds, as learned from the workers' reports and from ended requests.

A worker's own steps decide what they can. What it has not done yet, such as decoding on a prefill
worker, is taken from the fleet's steps. All of it is a hint: a wrong cost loses only time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from disagg_router.dispatch.generation import Generation
from disagg_router.dispatch.regression import Regression
from disagg_router.dispatch.worker import Worker

# A worker's steps are summed into samples of at least this long.
SAMPLE_S = 0.1
WORKER_SAMPLES, FLEET_SAMPLES, TRANSFER_SAMPLES = 100, 1000, 50
# A fit is solved again once its samples have grown by this share, or by this many.
REFIT_SHARE, REFIT_SAMPLES = 0.25, 10
# A transfer that once was slow would otherwise never be tried again.
TRANSFER_MEMORY_S = 60.0
# How much each new request moves an average.
SMOOTHING = 0.02
# The share of a step that goes to prompts beside streams: until a worker tells, and at least.
FIRST_PROMPT_SHARE, LEAST_PROMPT_SHARE = 0.4, 0.05
# Reports beyond these are a broken worker's, and would ruin the arithmetic.
_MAX_RATE, _MIN_TRANSFER_S, _LONGEST_S = 1e8, 1e-4, 3600.0


class StepCost(NamedTuple):
    fixed_s: float
    # For each request in the step, and for each token beyond a request's first.
    row_s: float
    token_s: float

    def of(self, rows: float) -> float:
        return self.fixed_s + rows * self.row_s


# Only their proportions outlast the first sample.
_FIRST_STEP_GUESS = StepCost(0.01, 0.0003, 0.0003)
_FIRST_TRANSFER_GUESS = (0.005, 0.00001)


class _StepFit:
    """A fit that leans on a broader one for what its own samples leave open."""

    def __init__(self, memory: int, broader: "_StepFit | None" = None) -> None:
        self._regression = Regression(len(StepCost._fields), memory)
        self._broader = broader
        self._cost = _FIRST_STEP_GUESS
        self._solved_at = 0

    def add(self, counts: Sequence[int], took_s: float) -> None:
        self._regression.add(counts, took_s)
        if self._broader is not None:
            self._broader.add(counts, took_s)

    @property
    def cost(self) -> StepCost:
        regression, broader = self._regression, self._broader
        if broader is not None and not regression.samples:
            return broader.cost
        if regression.samples - self._solved_at > min(REFIT_SAMPLES, REFIT_SHARE * self._solved_at):
            prior = broader.cost if broader else regression.scaled(_FIRST_STEP_GUESS)
            self._cost, self._solved_at = StepCost(*regression.solve(prior)), regression.samples
        return self._cost


@dataclass(slots=True)
class _WorkerSteps:
    # Steps with streams and without differ: a few prompt tokens may ride along nearly for free.
    mixed: _StepFit
    alone: _StepFit
    # The worker's sums at the last sample.
    sums: tuple[int, ...] = ()
    busy_s: float = -math.inf


class TransferCost:
    """A fixed part and a part for each token. It is 0 until known, so that it gets tried."""

    def __init__(self) -> None:
        self._fit = Regression(2, TRANSFER_SAMPLES)
        self._cost = list(_FIRST_TRANSFER_GUESS)
        self._measured_at = -math.inf

    def is_known(self, now: float) -> bool:
        return now - self._measured_at < TRANSFER_MEMORY_S

    def seconds(self, tokens: int, now: float) -> float:
        return self.likely_s(tokens) if self.is_known(now) else 0.0

    def likely_s(self, tokens: int) -> float:
        """By the last measurements however old, and before the first by a guess."""
        fixed_s, token_s = self._cost
        return fixed_s + tokens * token_s

    def record(self, tokens: int, took_s: float, now: float) -> None:
        if not 0 <= took_s < _LONGEST_S:
            return
        if not self.is_known(now):
            self._fit = Regression(2, TRANSFER_SAMPLES)
        self._measured_at = now
        self._fit.add((1, tokens), max(took_s, _MIN_TRANSFER_S))
        self._cost = self._fit.solve(self._fit.scaled(_FIRST_TRANSFER_GUESS))


class Costs:
    def __init__(self) -> None:
        # Averages over recent requests: the tokens answered, the prompt tokens to compute, and
        # those that they found waiting on a worker.
        self.answer_tokens = 128.0
        self._prompt_tokens = self._backlog_tokens = 0.0
        self._usual_prompt_share = FIRST_PROMPT_SHARE
        every_step = _StepFit(FLEET_SAMPLES)
        self._mixed, self._alone = (_StepFit(FLEET_SAMPLES, every_step) for _ in range(2))
        self._workers: dict[Worker, _WorkerSteps] = {}
        # Of a hand-off, only the part that computing does not hide. A fetch is hidden by nothing.
        self.handoff, self.fetch = TransferCost(), TransferCost()

    # ---- Estimates ----

    def compute_s(self, worker: Worker, tokens: int) -> float:
        """How long the worker takes over so many prompt tokens, beside the streams that it has."""
        if worker.streams:
            return tokens * self._token_beside_streams_s(worker)
        return tokens * self._steps_of(worker).alone.cost.token_s

    def wait_s(self, worker: Worker) -> float:
        """How long the prompts that are already on the worker's device will take."""
        own_s = self.compute_s(worker, worker.backlog.estimate)
        return own_s + sum(self.compute_s(n, n.backlog.estimate) for n in worker.neighbours)

    def step(self, worker: Worker) -> StepCost:
        """The cost of the worker's steps when it has streams."""
        return self._steps_of(worker).mixed.cost

    def prompt_speed_lost(self, worker: Worker) -> float:
        """By what share it computes prompts more slowly with streams than without."""
        alone_s = self._steps_of(worker).alone.cost.token_s
        return max(0.0, 1 - alone_s / self._token_beside_streams_s(worker))

    @property
    def queued_prompts(self) -> float:
        """How many prompts a worker has usually had."""
        return self._backlog_tokens / max(1.0, self._prompt_tokens)

    def _token_beside_streams_s(self, worker: Worker) -> float:
        return self.step(worker).token_s / self._prompt_share(worker)

    def _prompt_share(self, worker: Worker) -> float:
        if not (target_s := worker.load.step_target_s) > 0:
            return self._usual_prompt_share
        return max(LEAST_PROMPT_SHARE, 1 - self.step(worker).of(worker.streams) / target_s)

    def _steps_of(self, worker: Worker) -> _WorkerSteps:
        if (steps := self._workers.get(worker)) is None:
            fits = (_StepFit(WORKER_SAMPLES, fleet) for fleet in (self._mixed, self._alone))
            steps = self._workers[worker] = _WorkerSteps(next(fits), next(fits))
        return steps

    # ---- Learning ----

    def record_steps(self, worker: Worker) -> None:
        """Learns from the load that the worker has just reported."""
        own, work = self._steps_of(worker), worker.load.work
        took_s = work.busy_s - own.busy_s
        if not took_s >= SAMPLE_S:
            return
        sums = work.steps, work.batch, work.computed_tokens - work.batch, work.generated_tokens
        if own.sums and took_s < _LONGEST_S:
            *counts, generated = (new - old for new, old in zip(sums, own.sums, strict=True))
            if counts[0] > 0 and 0 <= min(counts) <= max(counts) < _MAX_RATE * took_s:
                (own.mixed if 2 * generated > counts[0] else own.alone).add(counts, took_s)
            change = self._prompt_share(worker) - self._usual_prompt_share
            self._usual_prompt_share += SMOOTHING * change
        own.sums, own.busy_s = sums, work.busy_s

    def forget(self, worker: Worker) -> None:
        self._workers.pop(worker, None)

    def record_placement(self, prompt_tokens: int, backlog_tokens: float) -> None:
        weight = SMOOTHING if self._prompt_tokens else 1.0
        self._prompt_tokens += weight * (max(1, prompt_tokens) - self._prompt_tokens)
        self._backlog_tokens += SMOOTHING * (backlog_tokens - self._backlog_tokens)

    def record_ended(self, generation: Generation, now: float) -> None:
        if generation.tokens:
            self.answer_tokens += SMOOTHING * (len(generation.tokens) - self.answer_tokens)
        for record in generation.records:
            if record.stats.HasField("transfer_s"):
                self.handoff.record(record.sent_tokens, record.stats.transfer_s, now)
            elif record.stats.fetched_bytes:
                self.fetch.record(record.stats.fetched_tokens, record.stats.fetch_s, now)
