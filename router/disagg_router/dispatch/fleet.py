"""The fleet: a gRPC session with each discovered worker, and the deployment's health."""

import asyncio
import logging
from collections import Counter
from typing import Protocol

from disagg_api.errors import Code, RequestError
from disagg_api.spec import Spec
from disagg_api.streams import Dialer, SessionCall, StreamEndedError
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.discovery import Discovery, Endpoint
from disagg_router.dispatch.alarm import Alarm, loop_time
from disagg_router.dispatch.costs import Costs
from disagg_router.dispatch.on_demand import commit_to_wake_with, resting_roles, sleeping_health
from disagg_router.dispatch.placement import FreeSlots
from disagg_router.dispatch.prefix_index import PrefixIndex
from disagg_router.dispatch.topology import (
    Health,
    ReadyWorkers,
    assign_neighbours,
    assign_peers,
    exclude_other_models,
    holds_until,
    incumbent,
    running_health,
    start_up_obstacle,
    start_up_patience_s,
)
from disagg_router.dispatch.weight_peers import advise_starting
from disagg_router.dispatch.worker import State, Worker

FIRST_RECONNECT_S = 0.05
MAX_RECONNECT_S = 0.5
GREETING_TIMEOUT_S = 5.0
# A refresh reads every worker, so a large fleet debounces it: until one change for each so many
# workers, or this long. Placement still sees at once that a worker is not ready.
WORKERS_PER_CHANGE = 32
REFRESH_DELAY_S = 0.1

log = logging.getLogger(__name__)


class Listener(Protocol):
    def on_outputs(self, worker: Worker, frame: pb.WorkerFrame) -> None: ...

    def on_worker_failed(self, worker: Worker, error: RequestError) -> None:
        """Reports that all of the worker's attempts are lost."""

    def on_fleet_changed(self) -> None: ...


class Fleet:
    def __init__(self, spec: Spec, dialer: Dialer, listener: Listener, on_cluster: bool) -> None:
        self._dialer = dialer
        self._greeting_s = max(GREETING_TIMEOUT_S, spec.peer_timeout_s)
        self._on_cluster = on_cluster
        self._listener = listener
        self.split = spec.prefill.replicas > 0
        self._by_cache = spec.router.placement == "cacheAndLoad"
        self.allow_local = spec.router.fallback == "local" or not self.split
        self.on_demand = spec.on_demand if on_cluster else []
        self._may_pool = self.split and spec.router.chooses_split
        self._sessions: dict[Endpoint, tuple[Worker, asyncio.Task[None]]] = {}
        self._first_ready_at: float | None = None
        self._changes = 0
        self._alarm = Alarm(self._refresh)
        self.ready_workers = ReadyWorkers()
        self.free_slots = FreeSlots()
        self.prefix_index = PrefixIndex()
        self.costs = Costs()
        self.health = Health(State.STARTING, "the router has not looked for workers yet")
        self.times_degraded = 0
        # The minimum over the decode workers that are ready, or that last were. A router that may
        # serve before it has seen one begins with the spec's.
        self.max_seq_len = spec.engine_for("decode").max_seq_len if self.on_demand else None
        # The model that the deployment serves, and the digest of the router's tokenizer.
        self.source = pb.ModelSource()
        self._tokenizer = ""
        # The same model, kept while no decode worker is there to hold it.
        self._last_source = pb.ModelSource()
        self._tokenizer_files: asyncio.Future[bytes] | None = None

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker, _ in self._sessions.values()]

    @property
    def expects_decode(self) -> bool:
        """Whether a worker that can decode has been ready, or one is loading or can be woken."""
        if self.health.is_holding:
            return True
        return self._first_ready_at is not None or any(
            worker.endpoint.role == "decode" and worker.state is State.STARTING
            for worker in self.ready_workers.listed
        )

    @property
    def is_cache_aware(self) -> bool:
        """Whether to route by prefix cache. One worker in each fixed role leaves no choice."""
        ready = self.ready_workers
        most = max(len(ready.decodes) + len(ready.decoding_prefills), len(ready.prefills))
        return self._by_cache and most > 1

    async def run(self, discovery: Discovery) -> None:
        """Follow discovery until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                async for endpoints in discovery.watch():
                    self._update_endpoints(endpoints, tasks)
        finally:
            self._alarm.cancel()

    def accepts_tokenizer(self, tokenizer: str) -> bool:
        """Compares a tokenizer digest with the workers'. An empty one matches any."""
        return not tokenizer or self.source.tokenizer in ("", tokenizer)

    async def wait_for_other_tokenizer(self, digest: str) -> bytes:
        """Waits until the workers have another tokenizer, and gives its packed files."""
        self._tokenizer = digest
        self._tokenizer_files = asyncio.get_running_loop().create_future()
        if self._sessions:
            self._refresh(loop_time())
        return await self._tokenizer_files

    def drop_if_finished(self, worker: Worker) -> None:
        """Forget a worker that has left discovery, once nothing depends on its session."""
        if worker.listed or (worker.connected and not worker.is_idle):
            return
        known, task = self._sessions.get(worker.endpoint, (None, None))
        if known is worker and task is not None:
            del self._sessions[worker.endpoint]
            self.prefix_index.forget(worker)
            self.costs.forget(worker)
            task.cancel()

    def _update_endpoints(self, endpoints: frozenset[Endpoint], tasks: asyncio.TaskGroup) -> None:
        for endpoint in sorted(endpoints.difference(self._sessions)):
            worker = Worker(endpoint)
            self._sessions[endpoint] = worker, tasks.create_task(self._stay_connected(worker))
        for worker in self.workers:
            worker.listed = worker.endpoint in endpoints
            self.drop_if_finished(worker)
        self._refresh(loop_time())

    async def _stay_connected(self, worker: Worker) -> None:
        delay_s = FIRST_RECONNECT_S
        while True:
            reason = await self._run_session(worker)
            # A task group loses a cancellation that coincides with an error of its own.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError
            if worker.connected:
                delay_s = FIRST_RECONNECT_S
            self._on_session_ended(worker, reason)
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, MAX_RECONNECT_S)

    async def _run_session(self, worker: Worker) -> str:
        """Returns why it ended."""
        call = self._dialer.session(worker.endpoint.address)
        try:
            self._on_frame(worker, await _read_greeting(call, worker.endpoint, self._greeting_s))
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_write_frames(call, worker))
                while True:
                    self._on_frame(worker, await call.read())
        except* StreamEndedError as ended:
            reason = str(ended.exceptions[0])
        finally:
            call.close()
        return reason

    def _on_frame(self, worker: Worker, frame: pb.WorkerFrame) -> None:
        # The state comes first, so that a request given back is not placed here again.
        if frame.HasField("info"):
            self._on_info(worker, frame.info)
        if frame.HasField("cache"):
            self.prefix_index.apply(worker, frame.cache)
        if frame.tokenizer_files and self._tokenizer_files and not self._tokenizer_files.done():
            self._tokenizer_files.set_result(frame.tokenizer_files)
        if len(frame.next_ids) != len(frame.next_token_ids):
            raise StreamEndedError("it sent more ids than tokens, or fewer")
        if frame.next_ids or frame.outputs or frame.alive_ids:
            self._listener.on_outputs(worker, frame)
        worker.record_load(frame.load)
        if worker.listed:
            self.costs.record_steps(worker)
        if worker.state is State.UNAVAILABLE:
            error = RequestError(Code.WORKER_STALLED, f"{worker} is unavailable: {worker.detail}")
            self._listener.on_worker_failed(worker, error)

    def _on_info(self, worker: Worker, info: pb.WorkerInfo) -> None:
        before = worker.state
        worker.record_info(info, loop_time())
        if worker.state is not before:
            log.info("%s is %s", worker, worker.state)
        self._note_change(loop_time())

    def _on_session_ended(self, worker: Worker, reason: str) -> None:
        if worker.connected:
            level = logging.INFO if worker.state is State.DRAINING else logging.WARNING
            log.log(level, "lost %s with %d requests: %s", worker, len(worker.attempts), reason)
        worker.record_loss(reason, loop_time())
        self.prefix_index.forget(worker)
        self.costs.forget(worker)
        self._note_change(loop_time())
        error = RequestError(Code.WORKER_LOST, f"lost {worker}: {reason}")
        self._listener.on_worker_failed(worker, error)
        self.drop_if_finished(worker)

    def _note_change(self, now: float) -> None:
        self._changes += 1
        if self._changes * WORKERS_PER_CHANGE >= len(self._sessions):
            self._refresh(now)
        else:
            self._alarm.ring_by(now + REFRESH_DELAY_S)

    def _refresh(self, now: float) -> None:
        self._changes = 0
        self._alarm.cancel()
        self._settle_model(now)
        self.ready_workers = self._find_ready()
        if decoders := self.ready_workers.decodes or self.ready_workers.decoding_prefills:
            self.max_seq_len = min(decode.max_seq_len for decode in decoders)
            if self._first_ready_at is None:
                self._first_ready_at = now
        assign_peers(self.ready_workers)
        assign_neighbours(self.ready_workers)
        self.free_slots.reset(self.ready_workers.decoders)
        if self.is_cache_aware:
            for worker in (*self.ready_workers.decodes, *self.ready_workers.prefills):
                worker.outbox.set_fields(watch_cache=True)
        if self._on_cluster:
            self._announce_successors()
        self._set_health(self._assess(now))
        self._listener.on_fleet_changed()

    def _find_ready(self) -> ReadyWorkers:
        ready = ReadyWorkers.of(self.workers)
        if not self._may_pool:
            return ready
        pooled = ready.pooled(self._last_source)
        # Only a decode worker's tokenizer is ever taken over.
        tokenizers = {prefill.info.source.tokenizer for prefill in pooled.decoding_prefills}
        is_foreign = self._tokenizer and tokenizers - {"", self._tokenizer}
        return ready if is_foreign and not ready.decodes else pooled

    def _settle_model(self, now: float) -> None:
        workers = self.workers
        holder = incumbent(workers, now)
        self.source = holder.info.source if holder else pb.ModelSource()
        self._last_source = self.source if holder else self._last_source
        exclude_other_models(workers, self.source)
        if holder and not holder.connected:
            self._alarm.ring_by(holds_until(holder))
        elif holder and not self.accepts_tokenizer(self._tokenizer):
            holder.outbox.set_fields(send_tokenizer=True)
        advise_starting(workers, self.source.commit or commit_to_wake_with(self.on_demand, workers))

    def _announce_successors(self) -> None:
        decoders = set(self.ready_workers.decoders)
        ready = Counter(decode.fingerprint for decode in decoders)
        for worker in self.workers:
            may_decode = worker.endpoint.role == "decode" or worker.info.takes_both_roles
            if worker.connected and may_decode:
                worker.outbox.set_fields(
                    has_no_successor=ready[worker.fingerprint] == (worker in decoders)
                )

    def _assess(self, now: float) -> Health:
        if not self.accepts_tokenizer(self._tokenizer):
            state = State.STARTING if self.health.state is State.STARTING else State.UNAVAILABLE
            return Health(state, "the router is taking over the workers' tokenizer; see its log")
        is_new = self.health.state is State.STARTING
        resting = resting_roles(self.on_demand, self.ready_workers, is_new=is_new)
        if asleep := sleeping_health(resting, self.ready_workers, allow_local=self.allow_local):
            return asleep
        split = self.split and "prefill" not in resting
        if is_new:
            obstacle = start_up_obstacle(self.ready_workers, split=split)
            if obstacle and self._waits_for_start_up(now):
                return Health(State.STARTING, obstacle)
        return running_health(self.ready_workers, split=split, allow_local=self.allow_local)

    def _waits_for_start_up(self, now: float) -> bool:
        if self._first_ready_at is None:
            return True
        until = self._first_ready_at + start_up_patience_s(self.ready_workers)
        if now < until:
            self._alarm.ring_by(until)
        return now < until

    def _set_health(self, health: Health) -> None:
        if health.state is State.READY and self.health.state is not State.READY:
            log.info("the deployment is ready")
        elif health.state is not self.health.state:
            level = logging.INFO if health.is_holding else logging.WARNING
            log.log(level, "the deployment is %s: %s", health.state, health.detail)
            self.times_degraded += health.state is State.DEGRADED
        self.health = health


async def _read_greeting(call: SessionCall, endpoint: Endpoint, limit_s: float) -> pb.WorkerFrame:
    try:
        async with asyncio.timeout(limit_s):
            frame = await call.read()
    except TimeoutError:
        raise StreamEndedError(f"it said nothing for {limit_s:g} s") from None
    if frame.info.role != endpoint.role:
        raise StreamEndedError(f"its role is {frame.info.role!r}, not {endpoint.role!r}")
    return frame


async def _write_frames(call: SessionCall, worker: Worker) -> None:
    while True:
        await call.write(await worker.outbox.next_frame())
