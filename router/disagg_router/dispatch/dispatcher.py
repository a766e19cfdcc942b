"""Takes each generation from admission to its end, through as many workers as that needs.

A generation that has not ended is in exactly one of three places: the queue of new ones, the
ones that wait for another attempt, or an attempt on a decode worker.
"""

import asyncio
import copy
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from disagg_api.errors import Code, RequestError
from disagg_api.spec import Spec, seconds
from disagg_api.streams import Dialer, error_from_wire
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.discovery import Discovery
from disagg_router.dispatch.alarm import Alarm, loop_time
from disagg_router.dispatch.fleet import Fleet
from disagg_router.dispatch.generation import Generation, Job, Visit, answer_limit
from disagg_router.dispatch.health import Health
from disagg_router.dispatch.placement import POLICIES, Placement
from disagg_router.dispatch.prefixes import Prompt
from disagg_router.dispatch.retries import Life, after_failure, judge, without_cleared
from disagg_router.dispatch.timeline import Phase, Timeline
from disagg_router.dispatch.worker import Attempt, Prompting, State, Worker

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Admission:
    """One request's places in the queue, and later its generations."""

    places: int
    generations: list[Generation] = field(default_factory=list)


class Dispatcher:
    """While `run` runs:

    with dispatcher.admit(len(jobs)) as admission:
        generations = dispatcher.start(admission, jobs, notify)
        ...  # Leaving the block cancels what has not ended.
    """

    def __init__(self, spec: Spec, dialer: Dialer, seed: int = 0) -> None:
        """Routers with different seeds look at different workers first."""
        self._settings = spec.router
        self._queue_timeout_s = seconds(spec.router.queue_timeout)
        self._split = spec.prefill.replicas > 0
        self._allow_local = spec.router.fallback == "local" or not self._split
        self._policy = POLICIES[spec.router.placement]
        self._turn = seed
        by_cache = spec.router.placement == "cacheAndLoad"
        self.fleet = Fleet(
            dialer, self, split=self._split, allow_local=self._allow_local, by_cache=by_cache
        )
        # The three places, each by the generation's number.
        self._new: dict[int, Generation] = {}
        self._retrying: dict[int, Generation] = {}
        self._running: dict[int, Attempt] = {}
        # Of those that wait. The choices of a request share one, and so the work of hashing it.
        self._prompts: dict[int, Prompt] = {}
        # Requests on their last chance run one at a time, so that a poison one takes no others.
        self._on_last_chance: Attempt | None = None
        self._reserved_places = 0
        self._admissions = 0
        self._draining = False
        self._aborted: RequestError | None = None
        self._idle = asyncio.Event()
        self._ids = itertools.count(1)
        self._alarm = Alarm(self._advance)
        self.retries: Counter[Code] = Counter()
        self.migrations = 0
        self.local_prefills = 0

    @property
    def health(self) -> Health:
        if self._draining:
            return Health(State.DRAINING, "the router is shutting down")
        return self.fleet.health

    @property
    def waiting(self) -> int:
        return len(self._new) + len(self._retrying)

    @property
    def running(self) -> int:
        return len(self._running)

    async def run(self, discovery: Discovery) -> None:
        """Serve until cancelled."""
        try:
            await self.fleet.run(discovery)
        finally:
            self.abort(RequestError(Code.UNAVAILABLE, "the router has stopped"))
            self._alarm.cancel()

    # ---- Requests ----

    def check_room(self, places: int) -> None:
        """Raises what `admit` would."""
        if self._draining:
            raise RequestError(Code.DRAINING, "the router is shutting down; try again")
        if not self.fleet.expects_decode:
            raise RequestError(Code.UNAVAILABLE, self.health.detail)
        free = self.fleet.vacancies.places if self.health.is_serving else 0
        room = free + self._settings.max_queue - self.waiting - self._reserved_places
        if places > room:
            raise RequestError(
                Code.OVERLOADED,
                f"the queue has room for {max(room, 0)} more sequences and this request needs "
                f"{places} (router.maxQueue is {self._settings.max_queue}); try again later",
            )

    @contextmanager
    def admit(self, places: int) -> Iterator[Admission]:
        """Reserve all of a request's places or none, before any work is spent on it."""
        self.check_room(places)
        admission = Admission(places)
        self._reserved_places += places
        self._admissions += 1
        try:
            yield admission
        finally:
            self._reserved_places -= admission.places
            self._admissions -= 1
            self.cancel(admission.generations)
            if not self._admissions:
                self._idle.set()

    def start(
        self,
        admission: Admission,
        jobs: Sequence[Job],
        notify: Callable[[], None],
        arrived_at: float | None = None,
    ) -> list[Generation]:
        """Turn the admission's places into generations, one for each job."""
        if self._aborted is not None:
            raise RequestError(self._aborted.code, self._aborted.message)
        if self.fleet.max_seq_len is not None:
            for job in jobs:
                answer_limit(job, self.fleet.max_seq_len)
        now = loop_time()
        deadline = now + self._queue_timeout_s
        self._reserved_places -= admission.places
        admission.places = 0
        prompts = {(id(job.prompt), job.cache_salt): _prompt_of(job) for job in jobs}
        for job in jobs:
            timeline = Timeline(now if arrived_at is None else arrived_at)
            timeline.enter(Phase.QUEUE, now)
            generation = Generation(job, notify, next(self._ids), deadline, timeline)
            admission.generations.append(generation)
            self._new[generation.number] = generation
            self._prompts[generation.number] = prompts[id(job.prompt), job.cache_salt]
        self._advance(now)
        return admission.generations

    def cancel(self, generations: Sequence[Generation]) -> None:
        """They get no more tokens, and neither a finish nor an error. Ended ones stay as is."""
        now = loop_time()
        for generation in generations:
            self._withdraw(generation)
            generation.ended_at = min(generation.ended_at, now)
        self._advance(now)

    # ---- Shutting down ----

    async def drain(self) -> None:
        """Refuse new requests, wait for the others, and fail those that outlast the time limit."""
        self._draining = True
        limit = self._settings.drain_timeout
        try:
            async with asyncio.timeout(seconds(limit)):
                while self._admissions:
                    self._idle.clear()
                    await self._idle.wait()
        except TimeoutError:
            message = f"the router shut down, and router.drainTimeout ({limit}) ran out; try again"
            self.abort(RequestError(Code.DRAINING, message))

    def abort(self, error: RequestError) -> None:
        """Fail every request, now and from now on."""
        self._draining = True
        self._aborted = error
        running = [attempt.generation for attempt in self._running.values()]
        for generation in (*running, *self._retrying.values(), *self._new.values()):
            self._fail(generation, error)

    # ---- What the fleet reports ----

    def on_outputs(self, worker: Worker, frame: pb.WorkerFrame) -> None:
        now, attempts = loop_time(), worker.attempts
        # A slice is a plain list, and far quicker to walk than the message's own.
        for attempt_id, token in zip(frame.next_ids[:], frame.next_token_ids[:], strict=True):
            # An unknown id is normal: the output crossed our cancel.
            if (attempt := attempts.get(attempt_id)) is None:
                continue
            if attempt.prompting or not attempt.generation.add_plain(token, now):
                self._on_output(attempt, pb.Output(token_ids=[token]), now)
        for output in frame.outputs:
            if attempt := attempts.get(output.id):
                self._on_output(attempt, output, now)
        self._advance(now)

    def on_worker_failed(self, worker: Worker, error: RequestError) -> None:
        for attempt in list(worker.attempts.values()):
            if worker.connected:
                worker.outbox.cancel(attempt.id)
            self._on_attempt_failed(attempt, error, (worker.life,))
        self._advance(loop_time())

    def on_fleet_changed(self) -> None:
        # Not at once: requests that this change gives back must get in ahead of the new ones.
        if self.waiting:
            self._alarm.ring_by(loop_time())

    def _on_output(self, attempt: Attempt, output: pb.Output, now: float) -> None:
        generation = attempt.generation
        if flaw := generation.flaw_in(output):
            error = RequestError(Code.WORKER_LOST, f"{attempt.decode} sent {flaw}")
            log.warning("%s", error.message)
            attempt.decode.outbox.cancel(attempt.id)
            self._on_attempt_failed(attempt, error, (attempt.decode.life,))
            return
        visit = generation.visits[-1]
        if output.HasField("stats"):
            visit.stats.CopyFrom(output.stats)  # A part of the frame would keep all of it alive.
        if token_ids := output.token_ids:
            if attempt.prompting:
                self._on_first_token(attempt, output)
            room = generation.max_tokens - len(generation.tokens)
            generation.tokens += token_ids[:room]
            if generation.job.controls is not None:
                generation.logprobs += map(copy.copy, output.logprobs[:room])
            generation.timeline.got_tokens(visit.stats, now)
        if output.HasField("error"):
            error = error_from_wire(output.error)
            self._on_attempt_failed(attempt, error, _blamed(attempt, error))
        elif output.finish:
            self._close(attempt)
            generation.end(now, finish=output.finish)
        if token_ids:
            generation.notify()

    def _on_first_token(self, attempt: Attempt, output: pb.Output) -> None:
        generation = attempt.generation
        if generation.tokens:
            self.migrations += 1
            generation.migrations += 1
        else:
            generation.prompt_logprobs = list(map(copy.copy, output.prompt_logprobs))
            generation.fingerprint = attempt.decode.fingerprint
            generation.cached_tokens = min(output.cached_tokens, len(generation.job.prompt))
        generation.history = None
        self._end_prompting(attempt)

    def _on_attempt_failed(
        self, attempt: Attempt, error: RequestError, blamed: tuple[Life, ...]
    ) -> None:
        generation, now = attempt.generation, loop_time()
        self._close(attempt)
        if finish := generation.implied_finish():
            generation.end(now, finish=finish)
            return
        if not error.code.meaning.retryable:
            self._fail(generation, error)
            return
        if error.code is Code.OVERLOADED:
            self.fleet.vacancies.rest(attempt.decode, now)
        else:
            generation.deadline = now + self._queue_timeout_s
            log.debug("retrying a request after %s: %s", error.code.value, error.message)
        self.retries[error.code] += 1
        generation.timeline.given_back(for_lack_of_room=error.code is Code.OVERLOADED)
        generation.history = after_failure(generation.history, error, blamed, now)
        self._retrying[generation.number] = generation
        self._prompts[generation.number] = _prompt_of(generation.job)

    # ---- Moving generations on ----

    def _advance(self, now: float) -> None:
        """Place or fail whatever can be, oldest first, and set the alarm for the rest."""
        if not (self._new or self._retrying):
            return
        next_wake = self.fleet.vacancies.wake(now)
        for number in sorted(self._retrying):
            self._advance_retry(self._retrying[number], now)
        # New generations are alike to placement and expire in order, so only the head matters.
        while self._new:
            head = next(iter(self._new.values()))
            if not self._try_first_attempt(head, now) and not self._expire(head, now):
                break
        if self.waiting:
            self._alarm.ring_by(next_wake)

    def _advance_retry(self, generation: Generation, now: float) -> None:
        assert generation.history is not None
        verdict = judge(generation.history, now)
        if verdict.error is not None:
            log.warning("giving up on a request: %s", verdict.error.message)
            self._fail(generation, verdict.error)
            return
        if now < verdict.not_before:
            self._alarm.ring_by(verdict.not_before)
        elif self._try(generation, now, last_chance=verdict.last_chance):
            generation.history = without_cleared(generation.history, now)
            return
        self._expire(generation, now)

    def _try_first_attempt(self, generation: Generation, now: float) -> bool:
        """Whether it has left the queue."""
        if not self.fleet.health.is_serving or self.fleet.max_seq_len is None:
            return False
        try:
            generation.max_tokens = answer_limit(generation.job, self.fleet.max_seq_len)
        except RequestError as error:
            self._fail(generation, error)
            return True
        return self._try(generation, now)

    def _try(self, generation: Generation, now: float, *, last_chance: bool = False) -> bool:
        fleet, prompt = self.fleet, self._prompts[generation.number]
        if not fleet.vacancies.open or (last_chance and self._on_last_chance):
            return False
        # A prompt that is to be scored is computed whole, by the decode worker.
        scored = _wants_prompt_logprobs(generation)
        if fleet.places_by_cache and not scored and not prompt.hash_more(fleet.prefixes.schemes):
            self._alarm.ring_by(now)
            return False
        search = self._policy(
            generation,
            fleet.prefixes.match(prompt),
            self._turn,
            hands_off=bool(fleet.roster.prefills),
            allow_local=self._allow_local,
            local_tokens=generation.length if scored else self._settings.local_prefill_tokens,
        )
        if last_chance:
            placement = search.last_chance(fleet.roster.decodes, fleet.vacancies)
        else:
            placement = search.among(fleet.vacancies)
        if placement is None:
            return False
        self._turn += 1
        self._withdraw(generation)
        attempt = self._open(generation, placement, prompt)
        self._submit(attempt, placement.prefill)
        generation.timeline.placed(now)
        if last_chance:
            self._on_last_chance = attempt
        return True

    def _submit(self, attempt: Attempt, prefill: Worker | None) -> None:
        submit = attempt.generation.remainder()
        submit.id = attempt.id
        submit.local_prefill_tokens = self._settings.local_prefill_tokens
        if prefill is not None:
            submit.prefill.CopyFrom(prefill.as_peer())
        elif self._split:
            self.local_prefills += 1
        visit = Visit(attempt.decode.endpoint.address, submit.prefill.address)
        attempt.generation.visits.append(visit)
        attempt.decode.outbox.submit(submit)

    def _expire(self, generation: Generation, now: float) -> bool:
        """Fail a waiting generation if its time is up, or else make sure that we look again."""
        if now < generation.deadline:
            self._alarm.ring_by(generation.deadline)
            return False
        code, reason = self._why_waiting(generation)
        if generation.history is not None:
            reason += f". Its last attempt: {generation.history.last_error.message}"
        limit = self._settings.queue_timeout
        message = f"no worker took the request within router.queueTimeout ({limit}): {reason}"
        self._fail(generation, RequestError(code, message))
        return True

    def _why_waiting(self, generation: Generation) -> tuple[Code, str]:
        if not self.fleet.health.is_serving:
            return Code.UNAVAILABLE, self.fleet.health.detail
        fingerprints = ["", *(decode.fingerprint for decode in self.fleet.roster.decodes)]
        if generation.fingerprint not in fingerprints:
            return Code.UNAVAILABLE, "no decode worker has the model that began this answer"
        return Code.OVERLOADED, "the decode workers are full"

    def _fail(self, generation: Generation, error: RequestError) -> None:
        self._withdraw(generation)
        generation.end(loop_time(), error=error)

    def _withdraw(self, generation: Generation) -> None:
        """Take it out of whichever place it is in."""
        self._new.pop(generation.number, None)
        self._retrying.pop(generation.number, None)
        self._prompts.pop(generation.number, None)
        if attempt := self._running.get(generation.number):
            attempt.decode.outbox.cancel(attempt.id)
            self._close(attempt)

    # ---- What an attempt holds ----

    def _open(self, generation: Generation, placement: Placement, prompt: Prompt) -> Attempt:
        decode, prefill, computer, cached, _ = placement
        length, promise = generation.length, self.fleet.prefixes.promise(computer, prompt, cached)
        life = prefill.life if prefill else None
        prompting = Prompting(prefill, life, computer, length - cached, promise)
        attempt = Attempt(next(self._ids), generation, decode, length, prompting)
        self._running[generation.number] = decode.attempts[attempt.id] = attempt
        decode.last_attempt = computer.last_attempt = attempt.id
        decode.requests.add(1)
        decode.context.add(length)
        computer.backlog.add(prompting.tokens)
        if prefill is not None:
            prefill.prompts += 1
        self.fleet.vacancies.recount(decode)
        return attempt

    def _end_prompting(self, attempt: Attempt) -> None:
        if prompting := attempt.prompting:
            attempt.prompting = None
            prompting.computer.backlog.remove(prompting.tokens)
            prompting.withdraw_promise()
            if prompting.prefill is not None:
                prompting.prefill.prompts -= 1
                self.fleet.drop_if_finished(prompting.prefill)
        if self._on_last_chance is attempt:
            self._on_last_chance = None

    def _close(self, attempt: Attempt) -> None:
        decode = attempt.decode
        del self._running[attempt.generation.number], decode.attempts[attempt.id]
        decode.requests.remove(1)
        decode.context.remove(attempt.context_tokens)
        self.fleet.vacancies.recount(decode)
        self._end_prompting(attempt)
        self.fleet.drop_if_finished(decode)


def _prompt_of(job: Job) -> Prompt:
    return Prompt(job.prompt, job.cache_salt)


def _wants_prompt_logprobs(generation: Generation) -> bool:
    controls = generation.job.controls
    return controls is not None and controls.HasField("prompt_logprobs") and not generation.tokens


def _blamed(attempt: Attempt, error: RequestError) -> tuple[Life, ...]:
    """Where a retryable error came from: decode reports all of prefill's as a failed hand-off."""
    prefill_life = attempt.prompting.prefill_life if attempt.prompting else None
    if error.code is Code.HANDOFF_FAILED and prefill_life is not None:
        return (prefill_life,)
    return (attempt.decode.life,)
