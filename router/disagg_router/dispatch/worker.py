"""The router's view of one worker: what it last reported, and the work that it has from us."""

from dataclasses import dataclass, field
from enum import StrEnum

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.discovery import Endpoint
from disagg_router.dispatch.generation import Generation
from disagg_router.dispatch.outbox import Outbox
from disagg_router.dispatch.retries import Life


class State(StrEnum):
    """Of a worker or of the whole deployment. Only the latter can be degraded."""

    STARTING = "starting"
    READY = "ready"
    DEGRADED = "degraded"
    UNAVAILABLE = "unavailable"
    DRAINING = "draining"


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
    # These three are cleared at the first token: who computes the prompt, which life of that
    # worker was asked, and how long the prompt is.
    prefill: "Worker | None"
    prefill_life: Life | None
    prompt_tokens: int


@dataclass(eq=False, slots=True)
class Worker:
    """Outlives sessions and restarts: there is one for each endpoint."""

    endpoint: Endpoint
    # False once it has left discovery.
    listed: bool = True
    connected: bool = False
    was_ready: bool = False
    state: State = State.UNAVAILABLE
    detail: str = "not reached yet"
    info: pb.WorkerInfo = field(default_factory=pb.WorkerInfo)
    load: pb.WorkerLoad = field(default_factory=pb.WorkerLoad)
    life: Life = field(default_factory=lambda: Life(""))
    # The outcome of each trial transfer by the prefill worker's incarnation: "" if it worked.
    pairings: dict[str, str] = field(default_factory=dict)
    outbox: Outbox = field(default_factory=Outbox)
    # For a decode worker, by id.
    attempts: dict[int, Attempt] = field(default_factory=dict)
    other_routers_requests: int = 0
    # For a prefill worker: the size of the prompts that we are waiting for.
    prompt_tokens: int = 0
    # The id of the last attempt placed here, so that ties rotate.
    last_attempt: int = 0
    # It said that it is full, and gets nothing until then.
    resting_until: float = 0.0

    def __str__(self) -> str:
        return f"{self.endpoint.role} worker {self.endpoint.address}"

    @property
    def is_ready(self) -> bool:
        return self.listed and self.state is State.READY

    @property
    def is_idle(self) -> bool:
        return not self.attempts and not self.prompt_tokens

    @property
    def free_places(self) -> int:
        return max(0, self.info.max_batch_size - len(self.attempts))

    def as_peer(self) -> pb.Peer:
        return pb.Peer(address=self.endpoint.address, incarnation=self.info.incarnation)

    def can_receive_from(self, prefill: "Worker") -> bool:
        return (
            prefill.info.fingerprint == self.info.fingerprint
            and self.pairings.get(prefill.info.incarnation) == ""
        )

    def record_info(self, info: pb.WorkerInfo, now: float) -> None:
        if info.incarnation != self.life.incarnation:
            self._seal_fate(died=True)
            self.life = Life(info.incarnation, first_seen_at=now)
        if self.life.lost_at is not None and info.state == pb.WORKER_STATE_READY:
            self.life.returned_at = now
        self.life.lost_at = None
        self.connected = True
        self.info = info
        self.state = _REPORTED_STATES.get(info.state, State.UNAVAILABLE)
        self.detail = info.detail
        self.pairings = {pairing.incarnation: pairing.error for pairing in info.pairings}
        self.was_ready |= self.state is State.READY
        if self.state in (State.UNAVAILABLE, State.DRAINING):
            self._seal_fate(died=self.state is State.UNAVAILABLE)

    def record_load(self, load: pb.WorkerLoad) -> None:
        self.load = load
        self.other_routers_requests = max(0, load.requests - len(self.attempts))

    def record_loss(self, reason: str, now: float) -> None:
        if self.connected:
            self.life.lost_at = now
        self.connected = False
        self.state = State.UNAVAILABLE
        self.detail = f"not reachable: {reason}"
        self.load = pb.WorkerLoad()
        self.outbox = Outbox()

    def _seal_fate(self, *, died: bool) -> None:
        if self.life.fate == "unknown":
            self.life.fate = "dead" if died else "retired"
