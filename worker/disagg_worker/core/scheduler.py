"""Decides which requests hold blocks and what each step computes, for both roles.

A step is `make_room`, `admit`, `plan`, `begin`, and then `complete` or `abandon`. The first two
only bring each request up to the blocks that it needs, and `plan` only reads, so planning a step
that does not run changes nothing. Older requests always come first.

One step may be planned while another runs. Steps end in the order in which they began.
"""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from disagg_api.errors import Code, RequestError
from disagg_worker.core.layout import blocks_for
from disagg_worker.core.limits import Limits
from disagg_worker.core.plan import Chunk
from disagg_worker.core.pool import BlockPool, block_hash
from disagg_worker.core.request import Event, Finish, Partial, Pin, Request, State

_AGE = attrgetter("number")


@dataclass(frozen=True, slots=True)
class Step:
    requests: Sequence[Request]
    chunks: Sequence[Chunk]

    @property
    def tokens(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)


@dataclass(slots=True)
class Totals:
    steps: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    reused_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.block_count)
        self.totals = Totals()
        # Both oldest first. An active request holds blocks; it may have ended and still be pinned.
        self.waiting: list[Request] = []
        self.active: list[Request] = []
        self._arrivals = 0
        self._newest_step = Step((), ())

    def add(self, request: Request) -> None:
        self.limits.check(request)
        if len(self.waiting) >= self.limits.max_waiting:
            raise RequestError(Code.OVERLOADED, f"{len(self.waiting)} requests wait in this worker")
        self._arrivals += 1
        request.number = self._arrivals
        self._extend_hashes(request)
        self.waiting.append(request)

    def end(self, request: Request, outcome: Finish | RequestError) -> None:
        """The first outcome stands; ending a request again does nothing."""
        if request.state is State.ENDED:
            return
        if request.state is State.WAITING:
            self.waiting.remove(request)
        request.end(outcome)
        self._release_if_done(request)

    # ---- Blocks ----

    def make_room(self) -> bool:
        """Gives each running request a place for its newest token, at the cost of the newest
        requests. False if one finds no place: it sits out until some blocks are let go."""
        all_have_room = True
        for request in list(self.active):
            if request.state is not State.RUNNING or self._has_room(request):
                continue
            while self.pool.available == 0 and (victim := self._newest_after(request)):
                self._preempt(victim)
            if self.pool.available:
                request.blocks += self.pool.take((), 1)
            else:
                all_have_room = False
        return all_have_room

    def admit(self) -> list[Request]:
        """Gives waiting requests all their blocks or none, and returns those that got them.
        Those in RECEIVING are pinned, and the caller must start their hand-off."""
        admitted = []
        for request in list(self.waiting):
            if len(self.active) >= self.limits.max_batch_size:
                break
            reusable = request.reusable_tokens // self.limits.block_tokens
            matched = self.pool.match(request.hashes[:reusable])
            if len(matched) < reusable and any(
                self._is_worth_waiting_for(other, request, len(matched)) for other in self.active
            ):
                continue
            fresh = self._blocks_to_start(request) - len(matched)
            if self.pool.cost(matched, fresh) + self._headroom() > self.pool.available:
                break  # Nobody overtakes, or a long prompt could wait for ever.
            self._start(request, matched, fresh)
            admitted.append(request)
        return admitted

    def _has_room(self, request: Request) -> bool:
        tokens = request.computed + request.in_flight + request.unplanned
        return tokens <= len(request.blocks) * self.limits.block_tokens

    def _newest_after(self, request: Request) -> Request | None:
        for other in reversed(self.active):
            if other is request:
                break
            if other.state is State.RUNNING and not other.pins:
                return other
        return None

    def _preempt(self, request: Request) -> None:
        request.apply(Event.PREEMPTED)
        self._release(request)
        request.computed = 0
        request.preemptions += 1
        self.totals.preemptions += 1
        insort(self.waiting, request, key=_AGE)

    def _is_worth_waiting_for(self, other: Request, request: Request, index: int) -> bool:
        """Whether `other` is about to fill the block that `request` lacks first. Waiting means that
        a burst of prompts with one prefix computes and transfers that prefix once."""
        size = self.limits.block_tokens
        if other.state is State.ENDED or other.computed >= (index + 1) * size:
            return False
        if other.state is State.RECEIVING:
            # Its blocks come all at once, so they must be mostly the ones that are wanted.
            index = max(index, (other.computed + other.reusable_tokens) // 2 // size)
        theirs = other.hashes[index : index + 1]
        return bool(theirs) and theirs == request.hashes[index : index + 1]

    def _blocks_to_start(self, request: Request) -> int:
        tokens = len(request.tokens)
        if self.limits.reserve and request.generation is not None:
            tokens = request.generation.max_length - 1  # The last token is never computed.
        return blocks_for(tokens, self.limits.block_tokens)

    def _headroom(self) -> int:
        """A spare block for each request that grows, or a newcomer would be preempted at once."""
        if self.limits.reserve:
            return 0
        return sum(request.generation is not None for request in self.active)

    def _start(self, request: Request, matched: Sequence[int], fresh: int) -> None:
        self.waiting.remove(request)
        insort(self.active, request, key=_AGE)
        request.blocks = self.pool.take(matched, fresh)
        request.computed = len(matched) * self.limits.block_tokens
        if request.preemptions == 0:
            request.cached = request.computed
            self.totals.reused_tokens += request.computed
        wanted = request.generation
        if wanted is None:
            request.pins.add(Pin.TRANSFER)
            request.apply(Event.ADMITTED)
            self._advance(request, request.computed)
        elif (
            wanted.prefill is not None
            and request.preemptions == 0
            and request.reusable_tokens - request.computed > wanted.local_prefill_tokens
        ):
            request.pins.add(Pin.TRANSFER)
            request.apply(Event.RESERVED)
        else:
            request.apply(Event.ADMITTED)

    def _release_if_done(self, request: Request) -> None:
        if request.state is State.ENDED and request.blocks and not request.pins:
            self._release(request)

    def _release(self, request: Request) -> None:
        self.pool.release(request.blocks)
        request.blocks = []
        self.active.remove(request)

    # ---- Transfers ----

    def received(self, request: Request, cached_tokens: int) -> None:
        """The sender has confirmed a hand-off: a prefix-cache hit that came from elsewhere."""
        if request.state is State.RECEIVING:
            request.apply(Event.RECEIVED)
            request.cached = max(request.cached, min(cached_tokens, request.reusable_tokens))
            self._advance(request, request.reusable_tokens)

    def transfer_over(self, request: Request) -> None:
        """The transport is done with the request's blocks, whether it succeeded or not."""
        request.pins.discard(Pin.TRANSFER)
        self._release_if_done(request)

    # ---- Steps ----

    def plan(self, token_budget: int) -> Step:
        """Requests that generate go first, and prompts share the rest of the budget."""
        ready = [r for r in self.active if r.state is State.RUNNING and self._has_room(r)]
        decoding = [r for r in ready if r.unplanned == 1][:token_budget]
        prompts = [r for r in ready if r.unplanned > 1]
        grants = self.limits.chunking([r.unplanned for r in prompts], token_budget - len(decoding))
        sizes = [(r, 1) for r in decoding]
        sizes += [(r, size) for r, size in zip(prompts, grants, strict=True) if size]
        last_index = {request: index for index, request in enumerate(self._newest_step.requests)}
        chunks = [r.next_chunk(size, last_index.get(r)) for r, size in sizes]
        return Step([r for r, _ in sizes], chunks)

    def begin(self, step: Step) -> None:
        self._newest_step = step
        for request, chunk in zip(step.requests, step.chunks, strict=True):
            request.pins.add(Pin.STEP)
            request.in_flight += len(chunk.tokens)

    def layers_done(self, step: Step, layers: int) -> None:
        """Lets the hand-off send a step's first layers while its last ones are computed."""
        for request, chunk in zip(step.requests, step.chunks, strict=True):
            if request.generation is None:
                request.partial = Partial(chunk.end, layers)

    def complete(self, step: Step, tokens: Sequence[int | None]) -> None:
        self.totals.steps += 1
        self.totals.computed_tokens += step.tokens
        for request, chunk, token in zip(step.requests, step.chunks, tokens, strict=True):
            if request.state is State.RUNNING:
                self._advance(request, chunk.end)
                if chunk.sampling is not None:
                    self._append(request, token)
        self.abandon(step)

    def abandon(self, step: Step) -> None:
        """Lets go of a step's blocks. With no `complete`, its work will be planned again."""
        for request, chunk in zip(step.requests, step.chunks, strict=True):
            request.in_flight -= len(chunk.tokens)
            if request.partial.layers:
                request.partial = Partial()
            if request.in_flight == 0:
                request.pins.discard(Pin.STEP)
                self._release_if_done(request)

    def _advance(self, request: Request, computed: int) -> None:
        size = self.limits.block_tokens
        if self.limits.prefix_reuse:
            for index in range(request.computed // size, computed // size):
                self.pool.publish(request.blocks[index], request.hashes[index])
        request.computed = computed
        if request.generation is None and request.uncomputed == 0:
            request.apply(Event.COMPUTED)

    def _append(self, request: Request, token: int | None) -> None:
        if token is None:
            message = "the model gave no finite logit to sample; try model.dtype float32"
            self.end(request, RequestError(Code.INTERNAL, message))
            return
        self.totals.generated_tokens += 1
        if finish := request.append(token):
            self.end(request, finish)
        else:
            self._extend_hashes(request)

    def _extend_hashes(self, request: Request) -> None:
        if not self.limits.prefix_reuse:
            return
        size, hashes = self.limits.block_tokens, request.hashes
        for start in range(len(hashes) * size, len(request.tokens) - size + 1, size):
            parent = hashes[-1] if hashes else b""
            hashes.append(block_hash(parent, request.tokens[start : start + size]))
