"""A real dispatcher in virtual time, over workers whose every step takes its estimated time."""

import contextlib
import heapq
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from benchmarks.fleet_model import Figures, Session
from benchmarks.split_fleet import day, gpu
from disagg_api.errors import RequestError
from disagg_api.spec import Spec
from disagg_api.streams import ROLL_CALL_S
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.discovery import Endpoint, StaticDiscovery
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.dispatch.generation import EngineRequest
from disagg_worker.scheduler.pacing import BRIEF_STEP_S, BURST_PROMPTS, default_target_s
from tests.simulation.loop import VirtualLoop

BATCH, MAX_TOKENS, MAX_SEQ_LEN = 256, 4096, 1 << 15
LEAST_CHUNK = 16
BRIEF_TOKENS = gpu.tokens_within(BRIEF_STEP_S, 0, 0, 0)
# A real worker reports after each step. These do so with each output, and otherwise this often.
REPORT_S = 0.05
NETWORK_S = 0.001


class SetUp(NamedTuple):
    prefills: int
    decodes: int
    split: str = "always"
    # `engine.maxBatchTokens`, for workers that do not size their steps by time.
    chunk: int | None = None
    # `engine.timeBetweenTokens`.
    target_s: float | None = None


class Outcome(NamedTuple):
    # Requests within the SLO by hour of arrival, and attempts by the way that they went.
    good: Counter
    ways: Counter


def simulate(setup, arrivals):
    fleet = _Fleet(setup)
    try:
        return fleet.serve(arrivals)
    finally:
        fleet.loop.dismantle()


@dataclass(eq=False, slots=True)
class _Request:
    arrival: day.Arrival
    # Prompt tokens still to compute.
    left: int
    admitted: contextlib.ExitStack
    id: int = 0
    decode: "_Worker | None" = None
    computed_on: "_Worker | None" = None
    has_begun: bool = False
    # Its worker's count of slow steps at its first token.
    slow_before: int = 0


class _Fleet:
    """Also the router's Dialer, and its clients."""

    def __init__(self, setup):
        self.loop, self.figures, self.requests, self.good = VirtualLoop(), Figures(), [], Counter()
        roles = ["prefill"] * setup.prefills + ["decode"] * setup.decodes
        self.workers = {f"{r}{n}": _Worker(self, f"{r}{n}", r, setup) for n, r in enumerate(roles)}
        spec = {"prefill": {"replicas": setup.prefills}, "router": {"split": setup.split}}
        self._router = Dispatcher(Spec.model_validate({"model": {"name": "model"}} | spec), self)

    def session(self, address):
        return Session(self, self.workers[address], NETWORK_S)

    def serve(self, arrivals):
        listing = StaticDiscovery(Endpoint(w.info.role, name) for name, w in self.workers.items())
        routing = self.loop.create_task(self._router.run(listing))
        for arrival in arrivals:
            self.loop.after(1 + arrival.at_s, self._ask, arrival)
        self.loop.after(arrivals[-1].at_s + 300, self.loop.stop)
        self.loop.run(max_turns=10**9)
        assert not routing.done(), routing.exception()
        assert (
            not self._router.running + self._router.waiting + self._router.attempts.retries.total()
        )
        return Outcome(self.good, Counter(leg.way for leg in self._router.legs.elements()))

    def _ask(self, arrival):
        request = _Request(arrival, arrival.prompt, contextlib.ExitStack())
        sampling = pb.Sampling(seed=len(self.requests))
        self.requests.append(request)
        with contextlib.suppress(RequestError):
            admission = request.admitted.enter_context(self._router.admit(1))
            prompt = bytes(arrival.prompt)  # No worker reports a cache, so no prefix is shared.
            self._router.start(admission, [EngineRequest(prompt, MAX_TOKENS, sampling=sampling)])
            self.loop.after(day.first_token_limit_s(arrival.prompt), self._lose_patience, request)

    def _lose_patience(self, request):
        if not request.has_begun:
            request.admitted.close()


class _Worker:
    """Sends only a request's first token and its last. Short prompts overtake long ones."""

    def __init__(self, fleet, name, role, setup):
        self.sessions = []
        self.info = pb.WorkerInfo(
            incarnation=name,
            role=role,
            state=pb.WORKER_STATE_READY,
            fingerprint="model",
            max_seq_len=MAX_SEQ_LEN,
            max_batch_size=BATCH,
            takes_both_roles=True,
        )
        self._fleet, self._loop, self._setup = fleet, fleet.loop, setup
        self._budget = setup.chunk or (8192 if role == "prefill" else 2048)
        self._requests, self._prompts, self._starting = {}, [], []
        # By the step at which each ends.
        self._streams = []
        self._context = self._steps = self._slow_steps = self._batch = self._tokens = 0
        self._generated = 0
        self._busy_s = self._target_s = self._reported_at = self._called_at = 0.0
        self._is_running = False

    def receive(self, session, frame):
        if frame.HasField("prefill_peers"):
            del self.info.pairings[:]
            for peer in frame.prefill_peers.peers:
                self.info.pairings.add(incarnation=peer.incarnation)
            session.deliver(pb.WorkerFrame(info=self.info))
        for submit in frame.submits:
            request = self._requests[submit.id] = self._fleet.requests[submit.sampling.seed]
            request.id, request.decode = submit.id, self
            request.computed_on = self._fleet.workers.get(submit.prefill.address, self)
            request.computed_on._prompts.append(request)
            request.computed_on._wake()
        for request in filter(None, (self._requests.pop(each, None) for each in frame.cancels)):
            if request in request.computed_on._prompts:
                request.computed_on._prompts.remove(request)

    def _wake(self):
        if not self._is_running:
            self._begin_step()

    def _begin_step(self):
        starting, self._starting = self._starting, []
        rows = len(self._streams) + len(starting)
        self._is_running = bool(rows or self._prompts)
        if not self._is_running:
            self._target_s = 0.0
            self._report()
            return
        self._prompts.sort(key=attrgetter("left"))
        context = self._context + sum(request.arrival.prompt for request in starting)
        room, chunks, pairs = self._room(rows, context), [], 0
        for request in self._prompts:
            if (size := min(room, request.left)) <= 0:
                break
            chunks.append((request, size))
            pairs += size * (request.arrival.prompt - request.left + size / 2)
            room -= size
        tokens = rows + sum(size for _, size in chunks)
        took_s = gpu.step_s(tokens, context, pairs)
        counts = rows + len(chunks), tokens
        self._loop.after(took_s, self._end_step, took_s, counts, starting, chunks)

    def _room(self, rows, context):
        room, self._target_s = self._budget - rows, 0.0
        if self._setup.chunk or not self._streams:
            return room
        times_s = gpu.step_s(rows, context), gpu.step_s(1, context // rows)
        in_burst = sum(r.arrival.prompt <= BRIEF_TOKENS for r in self._prompts) >= BURST_PROMPTS
        self._target_s = self._setup.target_s or default_target_s(*times_s, in_burst=False)
        aim_s = self._setup.target_s or default_target_s(*times_s, in_burst=in_burst)
        position = sum(first.arrival.prompt - first.left for first in self._prompts[:1])
        timely = gpu.tokens_within(aim_s, rows, context, position)
        return min(room, max(LEAST_CHUNK, timely))

    def _end_step(self, took_s, counts, starting, chunks):
        self._steps += 1
        self._slow_steps += took_s > day.GAP_LIMIT_S
        self._busy_s += took_s
        self._batch += counts[0]
        self._tokens += counts[1]
        self._context += len(self._streams)
        self._generated += len(self._streams) + len(starting)
        outputs, has_changed = [], False
        for request, size in chunks:
            if request not in self._prompts:
                continue  # It was cancelled, and may since have gone to another worker.
            request.left -= size
            if not request.left:
                self._prompts.remove(request)
                has_changed = True
                if request.decode is self:
                    starting.append(request)
                else:
                    sending_s = gpu.transfer_s(request.arrival.prompt)
                    self._loop.after(sending_s, request.decode._received, request)
        outputs += (self._first_token(each) for each in starting if each.id in self._requests)
        while self._streams and self._streams[0][0] <= self._steps:
            outputs.append(self._last_token(heapq.heappop(self._streams)[2]))
        if outputs or has_changed or self._loop.now - self._reported_at > REPORT_S:
            self._report(outputs)
        self._begin_step()

    def _received(self, request):
        self._starting.append(request)
        self._wake()

    def _first_token(self, request):
        arrival = request.arrival
        # A client that hung up just now has not had it.
        limit_s = day.first_token_limit_s(arrival.prompt)
        request.has_begun = self._loop.now < 1 + arrival.at_s + limit_s
        request.slow_before = self._slow_steps
        if request.has_begun:
            self._context += arrival.prompt
            heapq.heappush(self._streams, (self._steps + arrival.answer - 1, request.id, request))
        stats = pb.Stats(prefill_s=0)
        if request.computed_on is not self:
            stats.transfer_s = gpu.transfer_s(arrival.prompt)
        return pb.Output(id=request.id, token_ids=[1], stats=stats)

    def _last_token(self, request):
        arrival = request.arrival
        del self._requests[request.id]
        self._context -= arrival.prompt + arrival.answer - 1
        slow_gaps = self._slow_steps - request.slow_before
        self._fleet.good[arrival.hour] += slow_gaps <= arrival.answer / 100
        self._loop.after(3 * NETWORK_S, request.admitted.close)
        return pb.Output(id=request.id, token_ids=[1] * (arrival.answer - 1), finish=pb.FINISH_STOP)

    def _report(self, outputs=()):
        self._reported_at = now = self._loop.now
        for_others = sum(request.decode is not self for request in self._prompts)
        load = pb.WorkerLoad(
            routers=1,
            requests=len(self._requests) + for_others,
            prompts_for_others=for_others,
            pending_tokens=sum(request.left for request in self._prompts),
            context_tokens=self._context,
            step_target_s=self._target_s,
            work=pb.Work(
                steps=self._steps,
                busy_s=self._busy_s,
                batch=self._batch,
                computed_tokens=self._tokens,
                generated_tokens=self._generated,
            ),
        )
        frame = pb.WorkerFrame(load=load, outputs=outputs)
        if now - self._called_at > ROLL_CALL_S:
            self._called_at = now
            frame.alive_ids.extend(self._requests)
        self._loop.after(NETWORK_S, self.sessions[0].deliver, frame)
