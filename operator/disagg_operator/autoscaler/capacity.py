"""Capacity models, fitted online, that turn a load into a number of workers.

Prefill's load is compute seconds per second, and decode's is request-steps per second. A need is a
fractional number of workers.

Either role may do the other's work. So a load is all the work of its kind, whoever did it, at what
it costs on the role that is being sized. It then stays the same as work crosses over.
"""

import math
from typing import NamedTuple, Protocol

from disagg_operator.autoscaler.readings import Rates, StepRates

# Decay factors for each poll. A slope needs a longer history than a mean.
KEEP_MEAN = 0.85
KEEP_SLOPE = 0.98
# The share of requests that may be late for having queued. The rest of the 1% is for surprises.
LATE_SHARE = 0.005
# The most that measured TTFT misses may scale up the model's queueing time.
MAX_CAUTION = 4.0
# Decode's spare capacity, in standard deviations of a Poisson count.
SPARE_DEVIATIONS = 2.0
USABLE_KV = 0.9
# Where a target cannot be met at any size, the aim is this much above the best that can be done.
ABOVE_THE_BEST = 1.25


class DecayingRatio:
    """The ratio of two exponentially decayed sums. It keeps its value while there is no traffic."""

    def __init__(self, keep: float = KEEP_MEAN, unknown: float = 0.0) -> None:
        self.value = unknown
        self._keep = keep
        self._numerator = self._denominator = 0.0

    def add(self, numerator: float, denominator: float) -> None:
        if numerator or denominator > 0:
            self._numerator = self._numerator * self._keep + numerator
            self._denominator = self._denominator * self._keep + max(denominator, 0)
        if self._denominator > 1e-6:
            self.value = self._numerator / self._denominator


class Capacity(Protocol):
    @property
    def per_request(self) -> float:
        """The load that one request brings."""

    @property
    def best_s(self) -> float:
        """The latency on an idle fleet."""

    def learn(self, rates: Rates) -> None: ...

    def done(self, rates: Rates) -> float:
        """The load that was served."""

    def need(self, load: float, target_s: float) -> float: ...

    def describe(self, load: float, target_s: float) -> str: ...


class PrefillCapacity:
    """An M/G/c queue with a server for each worker, since routers pick the least loaded."""

    def __init__(self) -> None:
        self._caution = 1.0
        self._service_s = DecayingRatio()
        self._tokens_per_s = DecayingRatio()
        self._has_own_speed = False
        self._overhead_s = DecayingRatio()
        self._tokens = DecayingRatio()
        self._tokens_squared = DecayingRatio()

    @property
    def per_request(self) -> float:
        return self._service_s.value

    @property
    def best_s(self) -> float:
        return self._overhead_s.value + self._typical_s

    @property
    def _typical_s(self) -> float:
        """The size-biased mean service time, E[S²]/E[S]."""
        mean = self._tokens.value
        return self.per_request * (self._tokens_squared.value / mean**2 if mean >= 1 else 1)

    def learn(self, rates: Rates) -> None:
        # Decode's speed stands in until a prefill worker has computed a prompt.
        if rates.roles["prefill"].prompt_tokens and not self._has_own_speed:
            self._has_own_speed, self._tokens_per_s = True, DecayingRatio()
        role = rates.roles["prefill" if self._has_own_speed else "decode"]
        self._tokens_per_s.add(role.prompt_tokens, role.prompt_s)
        self._service_s.add(self.done(rates), rates.started)
        self._overhead_s.add(rates.overhead_s, rates.started)
        self._tokens.add(rates.prompt_tokens, rates.prompts)
        self._tokens_squared.add(rates.prompt_tokens_squared, rates.prompts)

    def correct(self, rates: Rates) -> None:
        """Feeds measured TTFT misses back into the model, to cover bursts and whatever else it
        lacks. Call it only for a poll in which the fleet was as large as `need` asked."""
        if rates.started:
            excess = min(rates.late / rates.started - LATE_SHARE, 0.05)
            self._caution = min(max(self._caution * math.exp(2 * excess), 1), MAX_CAUTION)

    def done(self, rates: Rates) -> float:
        decode, speed = rates.roles["decode"], self._tokens_per_s.value
        crossed_s = decode.prompt_tokens / speed if speed else decode.prompt_s
        return rates.roles["prefill"].prompt_s + crossed_s * (1 - rates.local_share)

    def need(self, load: float, target_s: float) -> float:
        if load <= 0 or self._typical_s <= 0:
            return load
        may_wait_s = max(target_s, ABOVE_THE_BEST * self.best_s) - self.best_s
        decay = may_wait_s / (self._caution * self._typical_s / 2)
        low, high = load, load + 5 * math.sqrt(load) + 5
        while high - low > 0.01:
            workers = (low + high) / 2
            # Sakasegawa's chance of a wait, times the exponential tail of its length.
            waits = (load / workers) ** (math.sqrt(2 * workers + 2) - 1)
            if waits * math.exp((load - workers) * decay) > LATE_SHARE:
                low = workers
            else:
                high = workers
        return high

    def describe(self, load: float, target_s: float) -> str:
        speed = self._tokens_per_s.value
        return f"{load * speed:.0f} prompt tokens/s, and a worker computes {speed:.0f}"


class BatchLimit(NamedTuple):
    batch: float
    cause: str


class DecodeCapacity:
    """Models step time as linear in the batch size. The line goes through the recent mean step, so
    it is exact at the current operating point."""

    def __init__(self, prefill: PrefillCapacity) -> None:
        self._prefill = prefill
        self._steps_per_request = DecayingRatio()
        self._batch = DecayingRatio()
        self._step_s = DecayingRatio()
        self._slope_s = DecayingRatio(KEEP_SLOPE, unknown=math.inf)
        # More than 1 with speculation.
        self._tokens_per_step = DecayingRatio(unknown=1.0)
        self._pool_per_request = DecayingRatio()
        self._max_batch = 1.0
        self._has_own_steps = False

    @property
    def per_request(self) -> float:
        return self._steps_per_request.value

    @property
    def best_s(self) -> float:
        return self._step_at(1) / self._gain

    @property
    def _gain(self) -> float:
        return max(self._tokens_per_step.value, 1)

    @property
    def _batch_limit(self) -> BatchLimit:
        in_pool = max(USABLE_KV / max(self._pool_per_request.value, 1e-9), 1)
        return min(BatchLimit(in_pool, "the KV pool"), BatchLimit(self._max_batch, "maxBatchSize"))

    @property
    def _slope(self) -> float:
        """Seconds per added request. Until batch sizes vary, assumes batching saves nothing."""
        steepest = self._step_s.value / max(self._batch.value, 1)
        return min(max(self._slope_s.value, steepest / 100), steepest)

    def learn(self, rates: Rates) -> None:
        role = rates.roles["decode"]
        self._tokens_per_step.add(role.generated_tokens, role.batch)
        self._steps_per_request.add(self.done(rates), rates.started)
        steps = self._steps_to_fit(rates)
        # The prompts that stay with decode lengthen its steps.
        answers_s = role.busy_s - role.prompt_s
        stretch = 1 + rates.local_share * role.prompt_s / answers_s if answers_s > 0 else 1
        self._batch.add(steps.batch, steps.count)
        self._step_s.add(stretch * steps.busy_s, steps.count)
        if steps.batch_variation > steps.count / 100:
            self._slope_s.add(stretch * steps.covariation, steps.batch_variation)
        if workers := [each for each in role.workers if each.kv_total]:
            held = sum(each.kv_held / each.kv_total for each in workers if each.running)
            self._pool_per_request.add(held, sum(each.running for each in workers))
            self._max_batch = max(min(each.max_batch_size for each in workers), 1)

    def done(self, rates: Rates) -> float:
        return rates.roles["decode"].batch + rates.roles["prefill"].generated_tokens / self._gain

    def need(self, load: float, target_s: float) -> float:
        if load <= 0 or self._step_s.value <= 0:
            return 0.0
        batch = self._limit(target_s).batch
        running = load * self._step_at(batch)
        # A request has its place and its blocks while its prompt is computed, too.
        arriving = load / max(self.per_request, 1) * self._prefill.best_s
        return max(
            _with_spare(running) / batch, _with_spare(running + arriving) / self._batch_limit.batch
        )

    def describe(self, load: float, target_s: float) -> str:
        if self._step_s.value <= 0:
            return "no tokens"
        batch, cause = self._limit(target_s)
        speed = self._gain * batch / self._step_at(batch)
        return (
            f"{load * self._gain:.0f} tokens/s, and a worker gives {speed:.0f} at a batch of "
            f"{batch:.0f} (limited by {cause})"
        )

    def _steps_to_fit(self, rates: Rates) -> StepRates:
        """Returns decode's steps that held only answers or, until it has had any, the next best."""
        decode = rates.roles["decode"]
        self._has_own_steps |= decode.answers.count > 0
        if self._has_own_steps:
            return decode.answers
        return decode.mixed if decode.mixed.count else rates.roles["prefill"].answers

    def _step_at(self, batch: float) -> float:
        return self._step_s.value + self._slope * (batch - self._batch.value)

    def _limit(self, target_s: float) -> BatchLimit:
        step_s = max(target_s, ABOVE_THE_BEST * self.best_s) * self._gain
        mean = self._batch.value
        return min(
            BatchLimit(mean + (step_s - self._step_s.value) / self._slope, "timeBetweenTokens"),
            self._batch_limit,
            # A line says little about batches far beyond those that it was drawn through.
            BatchLimit(4 * mean + 16, "the batches seen so far"),
        )


def _with_spare(requests: float) -> float:
    return requests + SPARE_DEVIATIONS * math.sqrt(requests)
