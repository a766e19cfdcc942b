"""The dispatcher: admission control, and each generation's lifecycle across workers.

A generation that has not ended is in exactly one of two places: the `Queue`, or the `Attempts`.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from disagg_api.errors import Code, RequestError
from disagg_api.fairness import Ledger, Share
from disagg_api.spec import Spec, seconds
from disagg_api.streams import ROLL_CALL_S, Dialer
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.discovery import Discovery
from disagg_router.dispatch.alarm import Alarm, loop_time
from disagg_router.dispatch.attempts import Attempts
from disagg_router.dispatch.fair_queue import ANONYMOUS, Client
from disagg_router.dispatch.fleet import Fleet
from disagg_router.dispatch.generation import EngineRequest, Generation, PromptHashes, output_limit
from disagg_router.dispatch.paths import Leg
from disagg_router.dispatch.queue import Queue
from disagg_router.dispatch.timeline import Phase, Timeline
from disagg_router.dispatch.topology import Health
from disagg_router.dispatch.worker import State, Worker


@dataclass(eq=False, slots=True)
class Admission:
    """One request's reserved queue slots, and later its generations."""

    slots: int
    client: Client
    share: Share
    generations: list[Generation] = field(default_factory=list)


class Dispatcher:
    """Entry point of this package. While `run` runs, call `start` inside an `admit` block."""

    def __init__(
        self, spec: Spec, dialer: Dialer, seed: int = 0, *, on_cluster: bool = False
    ) -> None:
        """Takes a seed so that different routers sample different workers first."""
        self._settings = spec.router
        self.fleet = Fleet(spec, dialer, self, on_cluster)
        self.attempts = Attempts(
            spec.router,
            self.fleet,
            retry=lambda generation, now: self._queue.add(generation, now),
            slots_changed=lambda share: self._queue.slots_changed(share),
        )
        self._queue: Queue = Queue(spec.router, self.fleet, self.attempts, seed)
        self._reserved_slots = 0
        self._admitted: Ledger[Admission] = Ledger()
        self._admissions = 0
        self._last_request_at: float | None = None
        # With the seed, so that two routers' requests do not pass for one on a worker.
        self._request_ids = itertools.count((seed << 32) + 1)
        self._heartbeat_alarm = Alarm(self._check_heartbeats)
        self._draining = False
        self._aborted: RequestError | None = None
        self._idle = asyncio.Event()
        self._numbers = itertools.count(1)
        # The ways that ended requests went.
        self.legs: Counter[Leg] = Counter()

    @property
    def health(self) -> Health:
        if self._draining:
            return Health(State.DRAINING, "the router is shutting down")
        return self.fleet.health

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def queued(self) -> Iterable[Generation]:
        return self._queue.generations

    @property
    def held(self) -> int:
        """The waiting choices that wait for workers on demand."""
        return self.waiting if self.fleet.health.is_holding else 0

    @property
    def quiet_s(self) -> float | None:
        """The time since the last request, or None if there has been none."""
        if self._last_request_at is None:
            return None
        return 0 if self._admissions else loop_time() - self._last_request_at

    @property
    def running(self) -> int:
        return len(self.attempts.running)

    async def run(self, discovery: Discovery) -> None:
        """Serve until cancelled."""
        try:
            await self.fleet.run(discovery)
        finally:
            self.abort(RequestError(Code.UNAVAILABLE, "the router has stopped"))
            self._queue.alarm.cancel()
            self._heartbeat_alarm.cancel()

    # ---- Requests ----

    def check_open(self) -> None:
        """Raises what `admit` would for any request."""
        if self._draining:
            raise RequestError(Code.DRAINING, "the router is shutting down; try again")
        if not self.fleet.expects_decode:
            raise RequestError(Code.UNAVAILABLE, self.health.detail)

    def _check_room(self, slots: int, share: Share) -> None:
        most, admitted = self._settings.max_queue, self._admitted
        free = self.fleet.free_slots.total if self.health.is_serving else 0
        room = free + most - self.waiting - self._reserved_slots
        if slots <= room:
            return
        # A full queue still admits a request within its client's fair share of all slots, or within
        # its own share of that.
        capacity = most + free + self.running
        fair = capacity / admitted.clients_with(share)
        is_modest = (
            admitted.of_client(share) + share.among_clients(slots) <= fair
            or (admitted.requests_of(share) + 1) * slots * 2 <= fair
        )
        if not is_modest or slots > room + capacity:
            raise RequestError(
                Code.OVERLOADED,
                f"the queue has room for {max(room, 0)} more sequences and this request needs "
                f"{slots} (router.maxQueue is {most}); try again later",
            )

    @contextmanager
    def admit(
        self, slots: int, client: Client = ANONYMOUS, priority: int = 0
    ) -> Iterator[Admission]:
        """Reserves all of a request's slots or none. Leaving the block cancels what still runs."""
        self.check_open()
        ceiling = priority if client.priority_ceiling is None else client.priority_ceiling
        share = Share.of(client.name, next(self._request_ids), max(priority, ceiling), priority)
        self._last_request_at = loop_time()  # One that finds no room also wants workers.
        self._check_room(slots, share)
        admission = Admission(slots, client, share)
        self._reserved_slots += slots
        self._admitted.add(admission, share, slots)
        self._admissions += 1
        try:
            yield admission
        finally:
            self._reserved_slots -= admission.slots
            self._admitted.remove(admission, share)
            self._admissions -= 1
            self._last_request_at = loop_time()
            self.cancel(admission.generations)
            for generation in admission.generations:
                generation.siblings = ()  # A reference cycle would keep their tokens in memory.
                self.fleet.costs.record_ended(generation, loop_time())
                self.legs.update(leg for record in generation.records for leg in record.legs)
            if not self._admissions:
                self._idle.set()

    def start(
        self,
        admission: Admission,
        engine_requests: Sequence[EngineRequest],
        notify: Callable[[], None] = lambda: None,
        *,
        arrived_at: float | None = None,
    ) -> list[Generation]:
        """Queues one generation for each engine request, in the admission's reserved slots."""
        if self._aborted is not None:
            raise RequestError(self._aborted.code, self._aborted.message)
        if self.fleet.max_seq_len is not None:
            for request in engine_requests:
                output_limit(request, self.fleet.max_seq_len)
        now = loop_time()
        self._reserved_slots -= admission.slots
        admission.slots = 0
        prompts = {
            (id(request.prompt), request.cache_salt): PromptHashes(
                request.prompt, request.cache_salt
            )
            for request in engine_requests
        }
        for request in engine_requests:
            timeline = Timeline(now if arrived_at is None else arrived_at)
            timeline.enter(Phase.QUEUE, now)
            prompt = prompts[id(request.prompt), request.cache_salt]
            generation = Generation(
                request, prompt, notify, next(self._numbers), timeline, admission.share
            )
            generation.siblings = admission.generations if len(engine_requests) > 1 else ()
            admission.generations.append(generation)
            self._queue.add(generation, now)
        self._queue.advance(now)
        self._heartbeat_alarm.ring_by(now + ROLL_CALL_S)
        return admission.generations

    def cancel(self, generations: Sequence[Generation]) -> None:
        """Stops generations with neither a finish nor an error. Ended ones are unchanged."""
        now = loop_time()
        for generation in generations:
            self._withdraw(generation)
            generation.ended_at = min(generation.ended_at, now)
        self._queue.advance(now)

    # ---- Shutting down ----

    async def drain(self) -> None:
        limit = self._settings.drain_timeout
        await self.drain_within(seconds(limit), f"router.drainTimeout ({limit})")

    async def drain_within(self, limit_s: float, setting: str) -> None:
        """Refuse new requests, wait for the others, and fail those that outlast the time limit."""
        self._draining = True
        try:
            async with asyncio.timeout(limit_s):
                while self._admissions:
                    self._idle.clear()
                    await self._idle.wait()
        except TimeoutError:
            message = f"the router shut down, and {setting} ran out; try again"
            self.abort(RequestError(Code.DRAINING, message))

    def abort(self, error: RequestError) -> None:
        """Fail every request, now and from now on."""
        self._draining = True
        self._aborted = error
        for generation in (*self.attempts.running, *self._queue.generations):
            self._withdraw(generation)
            generation.end(loop_time(), error=error)

    # ---- What the fleet reports ----

    def on_outputs(self, worker: Worker, frame: pb.WorkerFrame) -> None:
        now = loop_time()
        self.attempts.on_outputs(worker, frame, now)
        self._queue.advance(now)

    def on_worker_failed(self, worker: Worker, error: RequestError) -> None:
        now = loop_time()
        self.attempts.on_worker_failed(worker, error, now)
        self._queue.advance(now)

    def on_fleet_changed(self) -> None:
        # Deferred, so that the retries which this change causes get in ahead of new requests.
        if self.waiting:
            self._queue.alarm.ring_by(loop_time())

    def _check_heartbeats(self, now: float) -> None:
        self.attempts.check_heartbeats(now)
        self._queue.advance(now)
        if self.running or self.waiting:
            self._heartbeat_alarm.ring_by(now + ROLL_CALL_S)

    def _withdraw(self, generation: Generation) -> None:
        self._queue.remove(generation)
        self.attempts.cancel(generation)
