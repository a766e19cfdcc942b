"""The generations that wait for a worker: new ones, and those whose last attempt failed."""

import logging

from disagg_api.errors import Code, RequestError
from disagg_api.spec import seconds
from disagg_api.spec.router import Router
from disagg_router.dispatch.alarm import Alarm, loop_time
from disagg_router.dispatch.attempts import Attempts
from disagg_router.dispatch.fleet import Fleet
from disagg_router.dispatch.generation import Generation, answer_limit
from disagg_router.dispatch.placement import POLICIES
from disagg_router.dispatch.retries import judge, without_cleared

log = logging.getLogger(__name__)


class Queue:
    """Each leaves as an attempt, with an error, or by `remove`."""

    def __init__(self, settings: Router, fleet: Fleet, attempts: Attempts, seed: int) -> None:
        self._settings = settings
        self._timeout_s = seconds(settings.queue_timeout)
        self._policy = POLICIES[settings.placement]
        self._fleet = fleet
        self._attempts = attempts
        self._turn = seed
        # Both by the generation's number.
        self._new: dict[int, Generation] = {}
        self._retrying: dict[int, Generation] = {}
        self.alarm = Alarm(self.advance)

    def __len__(self) -> int:
        return len(self._new) + len(self._retrying)

    @property
    def generations(self) -> list[Generation]:
        return [*self._retrying.values(), *self._new.values()]

    def add(self, generation: Generation, now: float) -> None:
        history = generation.history
        # A worker that turned out to be full does not start the wait again.
        if history is None or history.last_error.code is not Code.OVERLOADED:
            generation.deadline = now + self._timeout_s
        (self._new if history is None else self._retrying)[generation.number] = generation

    def remove(self, generation: Generation) -> None:
        self._new.pop(generation.number, None)
        self._retrying.pop(generation.number, None)

    def advance(self, now: float) -> None:
        """Place or fail whatever can be, oldest first, and set the alarm for the rest."""
        if not (self._new or self._retrying):
            return
        next_wake = self._fleet.vacancies.wake(now)
        for number in sorted(self._retrying):
            self._advance_retry(self._retrying[number], now)
        # New generations are alike to placement and expire in order, so only the head matters.
        while self._new:
            head = next(iter(self._new.values()))
            if not self._try_first_attempt(head, now) and not self._expire(head, now):
                break
        if self:
            self.alarm.ring_by(next_wake)

    def _advance_retry(self, generation: Generation, now: float) -> None:
        assert generation.history is not None
        verdict = judge(generation.history, now)
        if verdict.error is not None:
            log.warning("giving up on a request: %s", verdict.error.message)
            self._fail(generation, verdict.error)
            return
        if now < verdict.not_before:
            self.alarm.ring_by(verdict.not_before)
        elif self._try(generation, now, last_chance=verdict.last_chance):
            generation.history = without_cleared(generation.history, now)
            return
        self._expire(generation, now)

    def _try_first_attempt(self, generation: Generation, now: float) -> bool:
        """Whether it has left the queue."""
        if not self._fleet.health.is_serving or self._fleet.max_seq_len is None:
            return False
        try:
            generation.max_tokens = answer_limit(generation.job, self._fleet.max_seq_len)
        except RequestError as error:
            self._fail(generation, error)
            return True
        return self._try(generation, now)

    def _try(self, generation: Generation, now: float, *, last_chance: bool = False) -> bool:
        fleet, prompt = self._fleet, generation.prompt
        if not generation.tokens and not fleet.takes_ids_of(generation.job.tokenizer):
            message = "the model changed while the request waited; try again"
            self._fail(generation, RequestError(Code.UNAVAILABLE, message))
            return True
        if not fleet.vacancies.open or (last_chance and self._attempts.on_last_chance):
            return False
        # A prompt that is to be scored is computed whole, by the decode worker.
        scored = generation.wants_prompt_logprobs
        if fleet.places_by_cache and not scored and not prompt.hash_more(fleet.prefixes.schemes):
            self.alarm.ring_by(now)
            return False
        search = self._policy(
            generation,
            fleet.prefixes.match(prompt),
            self._turn,
            hands_off=bool(fleet.roster.prefills),
            allow_local=fleet.allow_local,
            local_tokens=generation.length if scored else self._settings.local_prefill_tokens,
        )
        if last_chance:
            placement = search.last_chance(fleet.roster.decodes, fleet.vacancies)
        else:
            placement = search.among(fleet.vacancies)
        if placement is None:
            return False
        self._turn += 1
        self.remove(generation)
        self._attempts.begin(generation, placement, last_chance=last_chance)
        generation.timeline.placed(now)
        return True

    def _expire(self, generation: Generation, now: float) -> bool:
        """Fail a waiting generation if its time is up, or else make sure that we look again."""
        if now < generation.deadline:
            self.alarm.ring_by(generation.deadline)
            return False
        code, reason = self._why_waiting(generation)
        if generation.history is not None:
            reason += f". Its last attempt: {generation.history.last_error.message}"
        limit = self._settings.queue_timeout
        message = f"no worker took the request within router.queueTimeout ({limit}): {reason}"
        self._fail(generation, RequestError(code, message))
        return True

    def _why_waiting(self, generation: Generation) -> tuple[Code, str]:
        if not self._fleet.health.is_serving:
            return Code.UNAVAILABLE, self._fleet.health.detail
        fingerprints = ["", *(decode.fingerprint for decode in self._fleet.roster.decodes)]
        if generation.fingerprint not in fingerprints:
            return Code.UNAVAILABLE, "no decode worker has the model that began this answer"
        return Code.OVERLOADED, "the decode workers are full"

    def _fail(self, generation: Generation, error: RequestError) -> None:
        self.remove(generation)
        generation.end(loop_time(), error=error)
