"""A request inside one worker, and its lifecycle as a table.

A request is tokens known against tokens computed. That one idea covers chunked prefill, prefix
hits, hand-offs, preemption and a replay after another worker's death.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from disagg_api.errors import RequestError
from disagg_worker.core.plan import PLACEHOLDER_TOKEN, Chunk, Sampling


class State(Enum):
    WAITING = auto()
    # Decode side: the blocks are reserved, and a prefill worker is filling them.
    RECEIVING = auto()
    RUNNING = auto()
    # Prefill side: all is computed, and the blocks are held for the rest of the transfer.
    SENDING = auto()
    ENDED = auto()


class Event(Enum):
    ADMITTED = auto()
    RESERVED = auto()
    RECEIVED = auto()
    PREEMPTED = auto()
    COMPUTED = auto()
    ENDED = auto()


TRANSITIONS: dict[tuple[State, Event], State] = {
    (State.WAITING, Event.ADMITTED): State.RUNNING,
    (State.WAITING, Event.RESERVED): State.RECEIVING,
    (State.RECEIVING, Event.RECEIVED): State.RUNNING,
    (State.RUNNING, Event.PREEMPTED): State.WAITING,
    (State.RUNNING, Event.COMPUTED): State.SENDING,
    **{(state, Event.ENDED): State.ENDED for state in State if state is not State.ENDED},
}


class Pin(Enum):
    """Something that may still touch a request's blocks. An ended request keeps them until it has
    no pin left."""

    STEP = auto()
    TRANSFER = auto()


class Finish(Enum):
    STOP = auto()
    LENGTH = auto()
    HANDED_OFF = auto()
    CANCELLED = auto()


@dataclass(frozen=True, slots=True)
class Peer:
    address: str
    incarnation: str


@dataclass(frozen=True, slots=True)
class Generation:
    """What to generate. The lengths count the prompt too."""

    max_length: int
    min_length: int = 0
    stop_tokens: tuple[int, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)
    prefill: Peer | None = None
    local_prefill_tokens: int = 0


class Partial(NamedTuple):
    """A running step has finished its first `layers` layers, for the tokens before `end`."""

    end: int = 0
    layers: int = 0


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]
    # None for a prefill job, which only computes KV for another worker.
    generation: Generation | None = None

    state: State = State.WAITING
    outcome: Finish | RequestError | None = None
    # The order of arrival, which is also the priority.
    number: int = 0
    computed: int = 0
    # The tokens after those, in steps that have begun and not ended.
    in_flight: int = 0
    partial: Partial = field(default_factory=Partial)
    # Of the tokens that it arrived with, those that no worker had to compute.
    cached: int = 0
    preemptions: int = 0
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    pins: set[Pin] = field(default_factory=set)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def unplanned(self) -> int:
        """Tokens that a new step could take. One that is being sampled counts, unless it is the
        last: should it turn out to be a stop token, that costs one wasted row."""
        known = len(self.tokens)
        if left := known - self.computed - self.in_flight:
            return left
        return int(self.generation is not None and known + 1 < self.generation.max_length)

    @property
    def reusable_tokens(self) -> int:
        """Tokens whose KV may come from elsewhere. Sampling needs the last one to be run here."""
        return len(self.tokens) - (self.generation is not None)

    @property
    def in_transfer(self) -> bool:
        return Pin.TRANSFER in self.pins

    def apply(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state, event]

    def end(self, outcome: Finish | RequestError) -> None:
        self.apply(Event.ENDED)
        self.outcome = outcome

    def next_chunk(self, size: int, last_index: int | None) -> Chunk:
        """`last_index` is this request's place in the step that is running, if it has one."""
        start = self.computed + self.in_flight
        end = start + size
        carried_from = last_index if end > len(self.tokens) else None
        tokens = self.tokens[start:end] or [PLACEHOLDER_TOKEN]
        # A copy, since planning the next step may lengthen the table while the model reads it.
        blocks, wanted = tuple(self.blocks), self.generation
        if wanted is None or end < len(self.tokens):
            return Chunk(tokens, start, blocks)
        banned = wanted.stop_tokens if end < wanted.min_length else ()
        return Chunk(tokens, start, blocks, wanted.sampling, banned, carried_from)

    def append(self, token: int) -> Finish | None:
        assert self.generation is not None
        self.tokens.append(token)
        if token in self.generation.stop_tokens:
            return Finish.STOP
        return Finish.LENGTH if len(self.tokens) >= self.generation.max_length else None

    def summary(self) -> str:
        """For the watchdog's report. Token ids are the users' text, so they stay out."""
        return (
            f"#{self.number} {self.state.name.lower()}, {self.computed} of {len(self.tokens)} "
            f"tokens computed, {len(self.blocks)} blocks"
        )
