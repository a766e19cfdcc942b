"""The router's view of one worker: what it last reported, and the work that it has from us."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.discovery import Endpoint
from disagg_router.dispatch.generation import Generation
from disagg_router.dispatch.retries import Incarnation

# Keeps a frame of many long prompts well under the limit on a message's size.
MAX_FRAME_TOKENS = 1 << 20


class Outbox:
    def __init__(self) -> None:
        self._submits: dict[int, pb.Submit] = {}
        self._cancels: list[int] = []
        # The frame's other fields: the latest value of each, and those that are still to be sent.
        self._settings: dict[str, Any] = {}
        self._unsent: dict[str, Any] = {}
        self._filled = asyncio.Event()

    def submit(self, submit: pb.Submit) -> None:
        self._submits[submit.id] = submit
        self._filled.set()

    def cancel(self, attempt_id: int) -> None:
        if self._submits.pop(attempt_id, None) is None:
            self._cancels.append(attempt_id)
            self._filled.set()

    def set_fields(self, **fields: Any) -> None:
        """Sends those of a frame's fields that differ from what this session was last told."""
        for name, value in fields.items():
            if self._settings.get(name) != value:
                self._settings[name] = self._unsent[name] = value
                self._filled.set()

    async def next_frame(self) -> pb.RouterFrame:
        while not (self._submits or self._cancels or self._unsent):
            self._filled.clear()
            await self._filled.wait()
        frame = pb.RouterFrame(cancels=self._cancels, **self._unsent)
        self._unsent = {}
        # A worker applies submits before cancels, so in one frame they could overfill its batch.
        if self._cancels:
            self._cancels = []
        else:
            self._move_submits(frame)
        return frame

    def _move_submits(self, frame: pb.RouterFrame) -> None:
        tokens = 0
        while self._submits and tokens < MAX_FRAME_TOKENS:
            submit = self._submits.pop(next(iter(self._submits)))
            frame.submits.append(submit)
            tokens += len(submit.token_ids)


@dataclass(slots=True)
class LoadEstimate:
    """A load measure: the worker's last report, plus this router's changes since.

    Until the next report, every router sees the same worker as the best. So what we add in that
    time counts once for each of them, and together they send about what one router would.
    """

    ours: int = 0
    estimate: int = 0
    _unreported: int = 0
    _routers: int = 1

    def add(self, amount: int) -> None:
        self.ours += amount
        self._unreported += amount
        self.estimate += amount * self._routers

    def remove(self, amount: int) -> None:
        unreported = min(amount, self._unreported)
        self.ours -= amount
        self._unreported -= unreported
        self.estimate -= amount + unreported * (self._routers - 1)

    def record(self, total: int, routers: int) -> None:
        self.estimate = max(total, self.ours)
        self._unreported, self._routers = 0, routers or 1


class State(StrEnum):
    """The state of a worker or of the deployment. Only the latter has the last three."""

    STARTING = "starting"
    READY = "ready"
    UNAVAILABLE = "unavailable"
    DRAINING = "draining"
    DEGRADED = "degraded"
    # Requests are held: workers on demand are absent, or on their way.
    IDLE = "idle"
    WAKING = "waking"


_REPORTED_STATES = {
    pb.WORKER_STATE_STARTING: State.STARTING,
    pb.WORKER_STATE_READY: State.READY,
    pb.WORKER_STATE_DRAINING: State.DRAINING,
}


@dataclass(eq=False, slots=True)
class Attempt:
    """One Submit, from when it is sent to its last output."""

    id: int
    generation: Generation
    decode: "Worker"
    # Its length when it was placed.
    context_tokens: int
    # None from the first token on.
    pending_prefill: "PendingPrefill | None"
    # Heartbeat checks since the worker last gave a token for it or listed it as alive.
    missed_heartbeats: int = 0


@dataclass(frozen=True, slots=True)
class PendingPrefill:
    """The part of an attempt before its first token."""

    # The prefill worker that the Submit names, and its incarnation at the time.
    prefill: "Worker | None"
    prefill_incarnation: Incarnation | None
    # The worker that we expect to compute the prompt, and how many tokens of it.
    computed_on: "Worker"
    tokens: int
    remove_pending: Callable[[], None]


@dataclass(eq=False, slots=True)
class Worker:
    """One endpoint's worker. The object outlives its sessions and restarts."""

    endpoint: Endpoint
    # False once it has left discovery.
    listed: bool = True
    connected: bool = False
    was_ready: bool = False
    state: State = State.UNAVAILABLE
    detail: str = "not reached yet"
    # Why it last failed, until it is ready again.
    last_failure: str = ""
    # Why it gets no requests although it is ready.
    excluded: str = ""
    info: pb.WorkerInfo = field(default_factory=pb.WorkerInfo)
    # Copied from `info`, since protobuf reads cost ten times as much.
    fingerprint: str = ""
    max_seq_len: int = 0
    load: pb.WorkerLoad = field(default_factory=pb.WorkerLoad)
    incarnation: Incarnation = field(default_factory=lambda: Incarnation(""))
    # The workers of the other role that it is meant to work with.
    peers: list["Worker"] = field(default_factory=list)
    # The workers that it may take KV from: its peers and, under `split: auto`, some of either role.
    sources: list["Worker"] = field(default_factory=list)
    # The other workers that compete for its cores or GPU.
    neighbours: list["Worker"] = field(default_factory=list)
    # The outcome of each trial transfer by the prefill worker's incarnation: "" if it worked.
    pairings: dict[str, str] = field(default_factory=dict)
    outbox: Outbox = field(default_factory=Outbox)
    # Those that it decodes, by id.
    attempts: dict[int, Attempt] = field(default_factory=dict)
    # The per-token fast path: generations past their first token with no logprobs, by attempt id.
    decoding: dict[int, Generation] = field(default_factory=dict)
    # The attempts that name it for their prompt and have no token yet.
    prompts: int = 0
    # Answers that have left it and not yet resumed, and so may still fetch their KV from it.
    loans: int = 0
    # Over all routers: tokens to compute, and the requests that it decodes and their tokens.
    backlog: LoadEstimate = field(default_factory=LoadEstimate)
    requests: LoadEstimate = field(default_factory=LoadEstimate)
    context: LoadEstimate = field(default_factory=LoadEstimate)
    # The id of the last attempt placed here, so that ties rotate.
    last_attempt: int = 0
    # The peers' incarnations that this session has been told of.
    _announced: list[Incarnation] | None = None

    def __str__(self) -> str:
        return f"{self.endpoint.role} worker {self.endpoint.address}"

    @property
    def is_ready(self) -> bool:
        return self.listed and self.state is State.READY and not self.excluded

    @property
    def is_idle(self) -> bool:
        return not self.attempts and not self.prompts and not self.loans

    @property
    def streams(self) -> int:
        """The requests that it decodes, or soon will."""
        return self.requests.estimate

    @property
    def free_slots(self) -> int:
        return max(0, self.info.max_batch_size - len(self.attempts))

    @property
    def is_on_trial(self) -> bool:
        peers = self.peers if self.endpoint.role == "decode" else ()
        return any(prefill.incarnation.id not in self.pairings for prefill in peers)

    def as_peer(self) -> pb.Peer:
        return pb.Peer(address=self.endpoint.address, incarnation=self.incarnation.id)

    def can_receive_from(self, prefill: "Worker") -> bool:
        return (
            self.pairings.get(prefill.incarnation.id) == ""
            and prefill.fingerprint == self.fingerprint
            and prefill.is_ready
        )

    def pair_with(self, sources: list["Worker"]) -> None:
        self.sources, incarnations = sources, [source.incarnation for source in sources]
        if incarnations != self._announced:
            self._announced = incarnations
            self.outbox.set_fields(
                prefill_peers=pb.PrefillPeers(peers=[p.as_peer() for p in sources])
            )

    def record_info(self, info: pb.WorkerInfo, now: float) -> None:
        if info.incarnation != self.incarnation.id:
            self._record_fate(died=True)
            self.incarnation, self.excluded = Incarnation(info.incarnation, first_seen_at=now), ""
        if self.incarnation.lost_at is not None and info.state == pb.WORKER_STATE_READY:
            self.incarnation.returned_at = now
        self.incarnation.lost_at = None
        self.connected = True
        self.info, self.fingerprint, self.max_seq_len = info, info.fingerprint, info.max_seq_len
        self.state = _REPORTED_STATES.get(info.state, State.UNAVAILABLE)
        self.detail = info.detail
        self.pairings = {pairing.incarnation: pairing.error for pairing in info.pairings}
        self.was_ready |= self.state is State.READY
        if self.state is not State.STARTING:
            self.last_failure = info.detail if self.state is State.UNAVAILABLE else ""
        self._recall_failure()
        if self.state in (State.UNAVAILABLE, State.DRAINING):
            self._record_fate(died=self.state is State.UNAVAILABLE)

    def record_load(self, load: pb.WorkerLoad) -> None:
        self.load, routers = load, load.routers
        self.backlog.record(load.pending_tokens, routers)
        self.requests.record(load.requests - load.prompts_for_others, routers)
        self.context.record(load.context_tokens, routers)

    def record_loss(self, reason: str, now: float) -> None:
        if self.connected:
            self.incarnation.lost_at = now
        self.connected = False
        self.state = State.UNAVAILABLE
        self.detail, self.excluded = f"not reachable: {reason}", ""
        self._recall_failure()
        self.record_load(pb.WorkerLoad())
        self.outbox, self._announced = Outbox(), None

    def _recall_failure(self) -> None:
        if self.last_failure and self.detail != self.last_failure:
            self.detail += f"; it last failed with: {self.last_failure}"

    def _record_fate(self, *, died: bool) -> None:
        if self.incarnation.fate == "unknown":
            self.incarnation.fate = "dead" if died else "retired"
