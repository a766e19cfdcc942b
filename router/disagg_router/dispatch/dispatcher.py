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
from disagg_router.dispatch.placement import Placement, place, steadiest
from disagg_router.dispatch.retries import Life, after_failure, judge, without_cleared
from disagg_router.dispatch.timeline import Phase, Timeline
from disagg_router.dispatch.worker import Attempt, State, Worker

# How long a worker that other routers have filled is left alone.
OVERLOAD_REST_S = 0.1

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

    def __init__(self, spec: Spec, dialer: Dialer) -> None:
        self._settings = spec.router
        self._queue_timeout_s = seconds(spec.router.queue_timeout)
        self._split = spec.prefill.replicas > 0
        self._allow_local = spec.router.fallback == "local" or not self._split
        self.fleet = Fleet(dialer, self, split=self._split, allow_local=self._allow_local)
        # The three places, each by the generation's number.
        self._new: dict[int, Generation] = {}
        self._retrying: dict[int, Generation] = {}
        self._running: dict[int, Attempt] = {}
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
        decodes = self.fleet.roster.decodes if self.health.is_serving else ()
        free = sum(decode.free_places for decode in decodes)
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
        for job in jobs:
            timeline = Timeline(now if arrived_at is None else arrived_at)
            timeline.enter(Phase.QUEUE, now)
            generation = Generation(job, notify, next(self._ids), deadline, timeline)
            admission.generations.append(generation)
            self._new[generation.number] = generation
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

    def on_outputs(self, worker: Worker, outputs: Sequence[pb.Output]) -> None:
        now = loop_time()
        for output in outputs:
            # An unknown id is normal: the output crossed our cancel.
            if attempt := worker.attempts.get(output.id):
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
            if attempt.prompt_tokens:
                self._on_first_token(attempt, output)
            room = generation.max_tokens - len(generation.tokens)
            generation.tokens += token_ids[:room]
            if generation.job.controls is not None:
                generation.logprobs += map(copy.copy, output.logprobs[:room])
            generation.timeline.got_tokens(visit.stats, now)
            generation.notify()
        if output.HasField("error"):
            error = error_from_wire(output.error)
            self._on_attempt_failed(attempt, error, _blamed(attempt, error))
        elif output.finish:
            self._close(attempt)
            generation.end(now, finish=output.finish)

    def _on_first_token(self, attempt: Attempt, output: pb.Output) -> None:
        generation = attempt.generation
        if generation.tokens:
            self.migrations += 1
            generation.migrations += 1
        else:
            generation.prompt_logprobs = list(map(copy.copy, output.prompt_logprobs))
            generation.fingerprint = attempt.decode.info.fingerprint
            generation.cached_tokens = min(output.cached_tokens, len(generation.job.prompt))
        generation.history = None
        self._leave_prefill(attempt)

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
            attempt.decode.resting_until = now + OVERLOAD_REST_S
        else:
            generation.deadline = now + self._queue_timeout_s
            log.debug("retrying a request after %s: %s", error.code.value, error.message)
        self.retries[error.code] += 1
        generation.timeline.given_back(for_lack_of_room=error.code is Code.OVERLOADED)
        generation.history = after_failure(generation.history, error, blamed, now)
        self._retrying[generation.number] = generation

    # ---- Moving generations on ----

    def _advance(self, now: float) -> None:
        """Place or fail whatever can be, oldest first, and set the alarm for the rest."""
        for number in sorted(self._retrying):
            self._advance_retry(self._retrying[number], now)
        # New generations are alike to placement and expire in order, so only the head matters.
        while self._new:
            head = next(iter(self._new.values()))
            if not self._try_first_attempt(head, now) and not self._expire(head, now):
                break
        if self.waiting:
            for decode in self.fleet.roster.decodes:
                if decode.resting_until > now:
                    self._alarm.ring_by(decode.resting_until)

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
        _, decodes, prefills = self.fleet.roster
        if last_chance:
            # It depends on as few workers as it can, and on those least likely to die anyway.
            if self._allow_local:
                prefills = ()
            else:
                decodes = [d for d in decodes if any(map(d.can_receive_from, prefills))]
            decodes = () if self._on_last_chance else steadiest(generation, decodes)
        placement = place(generation, decodes, prefills, allow_local=self._allow_local, now=now)
        if placement is not None:
            self._withdraw(generation)
            self._submit(generation, placement)
            generation.timeline.placed(now)
            if last_chance:
                self._on_last_chance = self._running[generation.number]
        return placement is not None

    def _submit(self, generation: Generation, placement: Placement) -> None:
        decode, prefill = placement
        submit = generation.remainder()
        submit.id = decode.last_attempt = next(self._ids)
        submit.local_prefill_tokens = self._settings.local_prefill_tokens
        if prefill is not None:
            submit.prefill.CopyFrom(prefill.as_peer())
            prefill.last_attempt = submit.id
            prefill.prompt_tokens += generation.length
        elif self._split:
            self.local_prefills += 1
        prefill_life = prefill.life if prefill else None
        attempt = Attempt(submit.id, generation, decode, prefill, prefill_life, generation.length)
        self._running[generation.number] = decode.attempts[attempt.id] = attempt
        generation.visits.append(Visit(decode.endpoint.address, submit.prefill.address))
        decode.outbox.submit(submit)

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
        fingerprints = ["", *(decode.info.fingerprint for decode in self.fleet.roster.decodes)]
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
        if attempt := self._running.get(generation.number):
            attempt.decode.outbox.cancel(attempt.id)
            self._close(attempt)

    def _close(self, attempt: Attempt) -> None:
        del self._running[attempt.generation.number], attempt.decode.attempts[attempt.id]
        self._leave_prefill(attempt)
        self.fleet.drop_if_finished(attempt.decode)

    def _leave_prefill(self, attempt: Attempt) -> None:
        if attempt.prefill is not None:
            attempt.prefill.prompt_tokens -= attempt.prompt_tokens
            self.fleet.drop_if_finished(attempt.prefill)
        attempt.prefill, attempt.prefill_life, attempt.prompt_tokens = None, None, 0
        if self._on_last_chance is attempt:
            self._on_last_chance = None


def _blamed(attempt: Attempt, error: RequestError) -> tuple[Life, ...]:
    """Where a retryable error came from: decode reports all of prefill's as a failed hand-off."""
    if error.code is Code.HANDOFF_FAILED and attempt.prefill_life is not None:
        return (attempt.prefill_life,)
    return (attempt.decode.life,)
