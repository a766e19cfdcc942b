"""A request inside one worker, and its state machine.

Scheduling only moves `computed` towards `len(tokens)`. That covers chunked prefill, prefix-cache
hits, hand-offs, preemption by recomputation, and a replay after another worker's death.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from disagg_api.errors import RequestError
from disagg_api.fairness import Share
from disagg_worker.core.adapters import Adapter
from disagg_worker.core.drafts import DraftState
from disagg_worker.core.kv_layout import BlockTable
from disagg_worker.core.sequence import (
    NONE,
    PLACEHOLDER_TOKEN,
    LogitsParams,
    Logprobs,
    SamplingContext,
    SamplingParams,
    ScheduledSeq,
    SeqOutput,
)


@dataclass(slots=True)
class Timeline:
    arrived: float = 0.0
    # When it first had blocks.
    admitted: float | None = None
    received: float | None = None
    # The time of its first token or, on a prefill worker, of the last of its KV.
    prefilled: float | None = None
    ended: float | None = None
    # The compute time that the prefill worker reports, on its own clock.
    remote_s: float = 0.0
    # How long a peer's cached prefix took to come, over a session that was open.
    fetch_s: float | None = None

    @property
    def queue_s(self) -> float | None:
        return None if self.admitted is None else self.admitted - self.arrived

    @property
    def transfer_s(self) -> float | None:
        """The hand-off's duration less the remote compute time, which is untrusted and so
        clamped."""
        if self.admitted is None or self.received is None:
            return None
        remote_s = self.remote_s if self.remote_s > 0 else 0.0
        return max(0.0, self.received - self.admitted - remote_s)

    @property
    def prefill_s(self) -> float | None:
        if self.admitted is None or self.prefilled is None:
            return None
        return self.prefilled - self.admitted - (self.transfer_s or 0.0)


_PLACEHOLDER = [PLACEHOLDER_TOKEN]
_allocate = object.__new__


class State(Enum):
    WAITING = auto()
    # Decode side, with no blocks yet: its prompt waits in a prefill worker's queue.
    REQUESTED = auto()
    # Decode side: the prefill worker has started on it, and waits for decode to allocate blocks.
    GRANTED = auto()
    # It has blocks, but its hand-off must wait for pending offload swaps.
    SWAPPING = auto()
    # Decode side: the blocks are reserved, and a prefill worker is filling them.
    RECEIVING = auto()
    # Its KV has arrived, and it waits for a batch slot.
    RECEIVED = auto()
    RUNNING = auto()
    # Prefill side: the prompt is computed, and the blocks are held for the rest of the transfer.
    SENDING = auto()
    # Its blocks are freed as soon as they are unpinned, and it returns to WAITING.
    PREEMPTED = auto()
    # It only holds blocks, while they are copied to or from a peer's prefix cache.
    COPYING = auto()
    ENDED = auto()


# Aliases for the per-batch loops: an enum lookup costs as much as two calls.
RUNNING, ENDED = State.RUNNING, State.ENDED
# The states in which it holds no blocks.
QUEUED = (State.WAITING, State.REQUESTED, State.GRANTED)
PREEMPTIBLE = (State.RECEIVING, State.RECEIVED, State.RUNNING)


class Event(Enum):
    REQUESTED = auto()
    GRANTED = auto()
    WITHDRAWN = auto()
    HELD_BACK = auto()
    ADMITTED = auto()
    RESERVED = auto()
    RECEIVED = auto()
    PREEMPTED = auto()
    RELEASED = auto()
    COMPUTED = auto()
    COPYING = auto()
    ENDED = auto()


TRANSITIONS: dict[tuple[State, Event], State] = {
    (State.WAITING, Event.ADMITTED): State.RUNNING,
    (State.WAITING, Event.HELD_BACK): State.SWAPPING,
    (State.WAITING, Event.REQUESTED): State.REQUESTED,
    (State.WAITING, Event.COPYING): State.COPYING,
    (State.REQUESTED, Event.GRANTED): State.GRANTED,
    (State.GRANTED, Event.WITHDRAWN): State.WAITING,
    (State.GRANTED, Event.RESERVED): State.RECEIVING,
    (State.GRANTED, Event.HELD_BACK): State.SWAPPING,
    (State.SWAPPING, Event.ADMITTED): State.RUNNING,
    (State.SWAPPING, Event.RESERVED): State.RECEIVING,
    (State.RECEIVING, Event.RECEIVED): State.RECEIVED,
    (State.RECEIVED, Event.ADMITTED): State.RUNNING,
    (State.RUNNING, Event.COMPUTED): State.SENDING,
    **{(state, Event.PREEMPTED): State.PREEMPTED for state in PREEMPTIBLE},
    (State.PREEMPTED, Event.RELEASED): State.WAITING,
    **{(state, Event.ENDED): State.ENDED for state in State if state is not State.ENDED},
}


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
class Source:
    """A peer that probably has a request's first `tokens` cached."""

    peer: Peer
    tokens: int
    # Fewer than these are quicker to compute.
    min_tokens: int
    limit_s: float


@dataclass(frozen=True, slots=True)
class GenerationParams:
    """A request's stop conditions, sampling and prefill worker. Lengths include the prompt."""

    max_length: int
    min_length: int = 0
    stop_tokens: tuple[int, ...] = ()
    sampling: SamplingParams = field(default_factory=SamplingParams)
    prefill: Peer | None = None
    prefill_source: Source | None = None
    local_prefill_tokens: int = 0
    # How many of the request's last tokens were generated by earlier attempts.
    generated_tokens: int = 0
    logits_params: LogitsParams | None = None
    # Deadlines for the first admission, and for each wait after that.
    queue_limit_s: float = math.inf
    pause_limit_s: float = math.inf


class TransferResult(NamedTuple):
    """A finished hand-off's statistics. All but the bytes come from the prefill worker."""

    cached_tokens: int = 0
    computing_s: float = 0.0
    chunks: int = 0
    transfer_bytes: int = 0
    # Those of `cached_tokens` that the prefill worker read from disk.
    disk_tokens: int = 0
    fetched_tokens: int = 0


class LayerProgress(NamedTuple):
    """A running step has finished its first `layers` layers, for the tokens before `end`."""

    end: int = 0
    layers: int = 0


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]
    # None for a prefill job, which only computes KV for another worker.
    params: GenerationParams | None = None
    # Requests share cached blocks only if this is equal.
    salt: bytes = b""
    traceparent: str = ""
    share: Share = field(default_factory=Share)
    # Prefill only: the token after its last and, per group, the first token whose blocks stay held
    # until the transfer is over.
    next_token: int = PLACEHOLDER_TOKEN
    keep_from: tuple[int, ...] = ()
    source: Source | None = None
    # `salt` covers it too.
    adapter: Adapter | None = None

    state: State = State.WAITING
    outcome: Finish | RequestError | None = None
    # Its arrival number: a lower one is older.
    number: int = 0
    # For `fair_order`: its uncached tokens, its ageing credit, and its position (0 is first).
    uncached: int | None = None
    credit: float = 0.0
    priority: int = 0
    # The request that preempted it, which must start before this one resumes.
    yields_to: "Request | None" = None
    # It is not admitted while its source is tried.
    is_fetching: bool = False
    # Nor while its adapter is downloaded and checked.
    awaits_adapter: bool = False
    # Its router is asked to move it: while the pool is too full, or for good if it drains.
    wants_move: bool = False
    is_leaving: bool = False
    # Its blocks were gone when prefill started on it.
    lost_its_blocks: bool = False
    # Per group, the blocks that it will allocate once its hand-off is granted.
    promised: Sequence[int] = ()
    # While it waits for its prefill worker, it holds up no prompt that another worker waits for.
    gives_way: bool = False
    # It waits for the disk tier, with blocks `promised`. That is asked once for each preemption.
    restoring: bool = False
    disk_asked_at: int = -1
    # Its generated tokens are recomputed here, never by a prefill worker.
    replays_answer: bool = False
    # Tokens whose KV is in the cache: vLLM's num_computed_tokens.
    computed: int = 0
    # Tokens after `computed`, drafts included, in steps that are still running.
    in_flight: int = 0
    last_step: int = 0
    # Its batch slot and its adapter's, while it is in the batch.
    slot: int = 0
    adapter_slot: int = NONE
    in_transfer: bool = False
    partial: LayerProgress = field(default_factory=LayerProgress)
    drafting: DraftState = field(default_factory=DraftState)
    context: SamplingContext = field(init=False)

    dp_rank: int = 0
    # A block table per group. Replaced, never mutated, since a running step reads them.
    tables: list[BlockTable] = field(default_factory=list)
    allocated_tokens: int = 0
    # Decode steps left before it needs a block. While positive, it takes the scheduler's fast path.
    steps_until_alloc: int = 0
    held_blocks: int = 0
    # Per sliding-window group, the blocks reserved for it, allocated or not.
    reserved_blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    # The blocks, by index, whose recurrent state it leaves in the prefix cache.
    snapshots: Collection[int] = ()

    # The session drains `logprobs` as it sends them.
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    # How many of `prompt_logprobs` are still to come.
    unscored: int = field(init=False)

    timeline: Timeline = field(default_factory=Timeline)
    # `len(tokens)` on arrival, which includes what earlier attempts generated.
    initial_length: int = field(init=False)
    # Prompt tokens that hit a prefix cache, on either worker.
    cached: int = 0
    # Tokens that were read from disk for it. Some may have been evicted again before it started.
    disk_tokens: int = 0
    # Chunked-prefill steps before its first token, on either worker.
    chunks: int = 0
    peak_blocks: int = 0
    transfer_bytes: int = 0
    preemptions: int = 0
    # From a peer's cache: by this worker, and by its prefill worker.
    fetched_tokens: int = 0
    fetched_bytes: int = 0
    fetched_by_prefill: int = 0

    def __post_init__(self) -> None:
        self.initial_length = len(self.tokens)
        params = self.params or GenerationParams(0)
        length, logits_params = len(self.tokens) - params.generated_tokens, params.logits_params
        self.context = SamplingContext(
            self.tokens, length, params.stop_tokens, params.min_length, logits_params
        )
        self.context.client = self.share.client
        self.unscored = (
            length - 1 if logits_params and logits_params.prompt_logprobs is not None else 0
        )

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable_tokens(self) -> int:
        """Tokens whose KV may come from a cache or a peer: those whose logits are not needed."""
        if self.unscored:
            return len(self.prompt_logprobs)
        return len(self.tokens) - (self.params is not None)

    @property
    def handoff_tokens(self) -> int:
        most = self.reusable_tokens
        return min(most, self.context.prompt_length - 1) if self.replays_answer else most

    @property
    def prompt_left(self) -> int:
        """Prompt tokens to schedule before it can sample or be sent."""
        return max(0, self.uncomputed - self.in_flight - (self.params is not None))

    @property
    def prefilled(self) -> bool:
        if self.params is None:
            return self.computed == len(self.tokens)
        return len(self.tokens) > self.initial_length

    @property
    def has_begun(self) -> bool:
        """Whether its client has had a token, from this worker or an earlier one."""
        return len(self.tokens) > self.context.prompt_length

    @property
    def is_waiting(self) -> bool:
        return self.state in QUEUED or self.state is State.RECEIVED

    @property
    def pinned(self) -> bool:
        """Whether a step or a transfer still uses its blocks, which it then keeps even if ended."""
        return self.in_flight > 0 or self.in_transfer

    def apply(self, event: Event) -> None:
        self.state, self.steps_until_alloc = TRANSITIONS[self.state, event], 0

    def end(self, outcome: Finish | RequestError) -> None:
        self.apply(Event.ENDED)
        self.outcome = outcome

    def needs_block(self) -> bool:
        """Whether its next decode token needs a new block. A token still being sampled counts,
        unless it is the last."""
        position, known, params = self.computed + self.in_flight, len(self.tokens), self.params
        if position < self.allocated_tokens:
            return False
        if position >= known:
            return params is not None and position + 1 < params.max_length
        return position == known - 1

    def plan_next_alloc(self) -> None:
        """Sets `steps_until_alloc` for a decoding request, up to its last block or token."""
        params = self.params
        if self.state is RUNNING and params is not None and len(self.tokens) - self.computed == 1:
            end = min(self.allocated_tokens, params.max_length - 1)
            self.steps_until_alloc = end - self.computed - self.in_flight

    def is_scored(self, start: int, end: int) -> bool:
        """Whether positions [start, end) yield prompt logprobs that are still missing."""
        done = len(self.prompt_logprobs)
        return max(start, done) < min(end, done + self.unscored)

    def schedule_tokens(self, size: int, drafts: int, propose: int) -> ScheduledSeq:
        """Puts its next `size` tokens and `drafts` draft tokens in flight."""
        start, tokens = self.computed + self.in_flight, self.tokens
        end = start + size
        if self.params is not None and end >= len(tokens):
            self.in_flight += size - 1
            (seq,) = schedule_decodes([self])
            guesses = _PLACEHOLDER * drafts if seq.carried else self.drafting.drafts[:drafts]
            seq.tokens = [*tokens[start : end - 1], *seq.tokens, *guesses]
            seq.start, seq.drafts, seq.propose = start, drafts, propose
            self.in_flight += drafts
        else:
            seq = ScheduledSeq(tokens[start:end], start, self.tables, None, self.slot)
            seq.dp_rank, seq.adapter = self.dp_rank, self.adapter_slot
            seq.next_token = tokens[end] if end < len(tokens) else self.next_token
            seq.context = self.context
            self.in_flight += size
        if self.unscored:
            seq.scored = self.is_scored(start, end)
        return seq

    def score(self, start: int, logprobs: Sequence[Logprobs]) -> None:
        """Appends prompt logprobs, skipping those already computed before a preemption."""
        new = logprobs[len(self.prompt_logprobs) - start :]
        self.prompt_logprobs += new
        self.unscored -= len(new)

    def accept(self, output: SeqOutput) -> Finish | None:
        """Appends a step's sampled tokens, and returns the finish reason if one ends it."""
        params, tokens = self.params, self.tokens
        assert params is not None
        known = len(tokens)
        for token in output.tokens:
            if output.logprobs:
                self.logprobs.append(output.logprobs[len(tokens) - known])
            tokens.append(token)
            if token in params.stop_tokens:
                return Finish.STOP
            if len(tokens) >= params.max_length:
                return Finish.LENGTH
        return None

    def summary(self) -> str:
        """Describes it for the watchdog. Token ids are the users' text, so they stay out."""
        return (
            f"#{self.number} {self.state.name.lower()}, {self.computed} of {len(self.tokens)} "
            f"tokens computed, {self.held_blocks} blocks"
        )


def schedule_decodes(requests: Sequence[Request]) -> list[ScheduledSeq]:
    """Schedules one decode token per request, though a running step may still be sampling it."""
    seqs = []
    for request in requests:
        params = request.params
        assert params is not None
        # The hot path of a large batch: calling the constructor takes twice as long.
        seq = _allocate(ScheduledSeq)
        seq.start = position = request.computed + request.in_flight
        seq.carried = carried = position >= len(request.tokens)
        seq.tokens = _PLACEHOLDER if carried else [request.tokens[position]]
        seq.tables, seq.dp_rank, seq.slot = request.tables, request.dp_rank, request.slot
        seq.sampling, seq.context, seq.accepted = params.sampling, request.context, ()
        seq.drafts = seq.propose = seq.hidden_from = 0
        seq.next_token, seq.scored, seq.adapter = PLACEHOLDER_TOKEN, False, request.adapter_slot
        request.in_flight += 1
        request.steps_until_alloc -= 1
        seqs.append(seq)
    return seqs


class RequestSet(dict[Request, None]):
    """Requests in arrival order, with O(1) removal and nearly O(1) insertion."""

    def add(self, request: Request) -> None:
        newer = []
        while self and next(reversed(self)).number > request.number:
            newer.append(self.popitem())
        self[request] = None
        self.update(reversed(newer))
