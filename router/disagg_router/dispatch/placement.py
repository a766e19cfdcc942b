"""Load balancing: picks a request's decode and prefill workers, without changing the fleet.

A policy compares a few candidates, however many workers there are. Faults rank before cost: best is
a decode worker that has not just failed this request, then one with a usable prefill worker.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from disagg_router.dispatch.costs import Costs
from disagg_router.dispatch.generation import Generation
from disagg_router.dispatch.paths import Why
from disagg_router.dispatch.prefix_index import PrefixMatch
from disagg_router.dispatch.worker import Worker

# How long to skip a worker that other routers have filled.
COOLDOWN_S = 0.1


class FreeSlots:
    def __init__(self) -> None:
        # Free slots over all workers that decode, counting only this router's requests.
        self.total = 0
        self.open: list[Worker] = []
        self._positions: dict[Worker, int] = {}
        self._slots: dict[Worker, int] = {}
        # The end of each worker's cooldown, soonest first.
        self._cooling: dict[Worker, float] = {}

    def __contains__(self, decode: Worker) -> bool:
        return decode in self._positions

    def reset(self, decodes: Sequence[Worker]) -> None:
        self.total, self.open, self._positions = 0, [], {}
        self._slots = dict.fromkeys(decodes, 0)
        for decode in decodes:
            self.recount(decode)

    def recount(self, decode: Worker) -> None:
        if decode not in self._slots:
            return
        free = decode.free_slots
        self.total += free - self._slots[decode]
        self._slots[decode] = free
        if not free or decode in self._cooling:
            self._close(decode)
        elif decode not in self._positions:
            self._positions[decode] = len(self.open)
            self.open.append(decode)

    def cool_down(self, decode: Worker, now: float) -> None:
        self._cooling.pop(decode, None)
        self._cooling[decode] = now + COOLDOWN_S
        self._close(decode)

    def end_cooldowns(self, now: float) -> float:
        """Ends the cooldowns that have expired, and returns when the next one will."""
        while self._cooling:
            decode, until = next(iter(self._cooling.items()))
            if until > now:
                return until
            del self._cooling[decode]
            self.recount(decode)
        return math.inf

    def _close(self, decode: Worker) -> None:
        if (position := self._positions.pop(decode, None)) is not None:
            last = self.open.pop()
            if last is not decode:
                self.open[position], self._positions[last] = last, position


# After this many failed hand-offs, a request that may be prefilled locally stops trying others.
HANDOFFS_BEFORE_LOCAL = 2
# For each role, how many workers are compared for their load, and how many for their cache.
BY_LOAD = 4
BY_CACHE = 2
# The search for decode workers without a fault ends after this many with one.
MAX_FAULTY = 16

# Costs are in tokens that wait ahead of the request. One that it computes delays later ones too.
COMPUTED_TOKEN = 2
SENT_TOKEN = 1 / 4
# What each step of a decode worker spends on a token of context, and on a request as such.
CONTEXT_TOKEN = 1 / 16
REQUEST = 16
# No cached prefix draws a request to a worker with more requests than this, against the emptiest.
CROWDED_RATIO = 1.25
CROWDED_SLACK = 4

# An odd number whose multiples are spread evenly over any range: 2**32 over the golden ratio.
_SCATTER = 2654435769


class Placement(NamedTuple):
    decode: Worker
    # None: the decode worker computes the prompt. If it has nearly all of it, it does so anyway.
    prefill: Worker | None
    # The worker expected to compute the prompt, and the tokens that it has cached.
    computed_on: Worker
    cached_tokens: int
    cost: float
    # Set by a policy that chooses the way as well as the workers.
    why: Why | None = None


class PlacementPolicy:
    """One request's search for workers. Subclasses choose the candidates and their cost."""

    # How many decode workers without a fault are enough.
    choices: int

    def __init__(
        self,
        generation: Generation,
        match: PrefixMatch,
        turn: int,
        costs: Costs,
        now: float,
        *,
        hands_off: bool,
        allow_local: bool,
        local_tokens: int,
    ) -> None:
        """`turn` grows with each placement, from a number that differs between routers."""
        history = generation.history
        gave_up = allow_local and history and history.failed_handoffs >= HANDOFFS_BEFORE_LOCAL
        self._generation = generation
        self._length = generation.length
        self._failed_on = history.failed_on if history else ()
        self._match = match
        self._turn = turn
        self._costs = costs
        self._now = now
        self._hands_off = hands_off and not gave_up
        self._allow_local = allow_local
        self._local_tokens = local_tokens

    def among(self, free_slots: FreeSlots) -> Placement | None:
        """The best place, or None if the request has to wait."""
        options = [*self._options(d for d in self._cache_candidates() if d in free_slots)]
        sound = faulty = 0
        for option in self._options(self._walk(free_slots.open)):
            options.append(option)
            if any(self._faults(option)):
                faulty += 1
            else:
                sound += 1
            if sound == self.choices or faulty == MAX_FAULTY:
                break
        return self._best(options) if options else None

    def last_chance(self, decodes: Sequence[Worker], free_slots: FreeSlots) -> Placement | None:
        """Places a suspected poison request on as few workers as possible, the longest-lived first.

        A crash-looping worker is always new and empty, and would otherwise always win. One that
        survives but keeps failing the request comes last, or it would get every remaining attempt.
        """

        def doubts(decode: Worker) -> tuple[bool, float]:
            return self._failed_on.count(
                decode.incarnation.id
            ) > 1, decode.incarnation.first_seen_at

        self._hands_off &= not self._allow_local
        options = [*self._options(decodes)]
        least = min((doubts(option.decode) for option in options), default=None)
        options = [o for o in options if doubts(o.decode) == least and o.decode in free_slots]
        return self._best(options) if options else None

    def _options(self, decodes: Iterable[Worker]) -> Iterator[Placement]:
        for decode in decodes:
            if self._may_decode(decode):
                prefill = self._prefill_for(decode) if self._hands_off else None
                # A replay waits for the trial transfer, since a local prefill may round
                # differently.
                waits = self._hands_off and bool(self._generation.tokens) and decode.is_on_trial
                if prefill or (self._allow_local and not waits):
                    yield self._with_cost(decode, prefill)

    def _may_decode(self, decode: Worker) -> bool:
        return decode.is_ready and fits(decode, self._generation)

    def _cached(self, worker: Worker) -> int:
        return min(self._match.tokens_on(worker), self._length - 1)

    def _faults(self, option: Placement) -> tuple[int, bool]:
        failures = self._failed_on.count(option.decode.incarnation.id)
        return failures, self._hands_off and option.prefill is None

    def _prefill_for(self, decode: Worker) -> Worker | None:
        if best := self._choose_prefill(decode):
            return best
        usable = () if self._allow_local else filter(decode.can_receive_from, decode.peers)
        return min(usable, key=lambda p: (self._drawbacks(p), p.backlog.estimate), default=None)

    def _usable_prefills(self, decode: Worker, prefills: Iterable[Worker]) -> Iterator[Worker]:
        for prefill in prefills:
            if decode.can_receive_from(prefill) and self._drawbacks(prefill) == (False, 0):
                yield prefill

    def _drawbacks(self, prefill: Worker) -> tuple[bool, int]:
        return self._length > prefill.max_seq_len, self._failed_on.count(prefill.incarnation.id)

    # ---- What a policy decides ----

    def _cache_candidates(self) -> Iterable[Worker]:
        return ()

    def _walk(self, workers: Sequence[Worker]) -> Iterator[Worker]:
        return _rotated(self._turn, workers)

    def _choose_prefill(self, decode: Worker) -> Worker | None:
        """Picks among the prefill workers that fit the request and have not failed it."""
        return min(
            self._usable_prefills(decode, decode.peers), key=lambda p: p.last_attempt, default=None
        )

    def _with_cost(self, decode: Worker, prefill: Worker | None) -> Placement:
        return Placement(decode, prefill, prefill or decode, 0, 0)

    def _best(self, options: Sequence[Placement]) -> Placement:
        return min(options, key=self._faults)


class RoundRobin(PlacementPolicy):
    choices = 1


class ByCacheAndLoad(PlacementPolicy):
    """Cache-aware routing: the longest prefixes compete with a power-of-k-choices sample, so that
    routers with the same stale loads do not all rush to the emptiest worker."""

    choices = BY_LOAD
    _holding_prefills: Sequence[Worker] = ()
    _first_peers: Sequence[Worker] = ()

    def _cache_candidates(self) -> Iterable[Worker]:
        start = scattered(self._turn)
        decodes = [*islice(self._match.best("decode", start), BY_CACHE)]
        if self._hands_off:
            self._holding_prefills = [*islice(self._match.best("prefill", start), BY_CACHE)]
            # A prefill worker's cache is of use only through a decode worker paired with it.
            decodes += (p.peers[start % len(p.peers)] for p in self._holding_prefills if p.peers)
        return dict.fromkeys(decodes)

    def _walk(self, workers: Sequence[Worker]) -> Iterator[Worker]:
        return _rotated(scattered(self._turn) if len(workers) > BY_LOAD else 0, workers)

    def _choose_prefill(self, decode: Worker) -> Worker | None:
        self._first_peers = self._first_peers or decode.peers
        # In a large fleet each decode worker has other peers, and they would multiply the work.
        by_load = BY_LOAD if decode.peers == self._first_peers else 1
        candidates = [
            *self._usable_prefills(decode, self._holding_prefills),
            *islice(self._usable_prefills(decode, self._walk(decode.peers)), by_load),
        ]
        return min(candidates, key=lambda p: (self._prefill_cost(p), p.last_attempt), default=None)

    def _prefill_cost(self, prefill: Worker) -> float:
        return prefill.backlog.estimate + COMPUTED_TOKEN * (self._length - self._cached(prefill))

    def _with_cost(self, decode: Worker, prefill: Worker | None) -> Placement:
        cached = self._cached(decode)
        missing = self._length - 1 - cached
        cost = (
            decode.backlog.estimate
            + CONTEXT_TOKEN * decode.context.estimate
            + REQUEST * decode.requests.estimate
        )
        if prefill is None or missing <= self._local_tokens:
            return Placement(decode, prefill, decode, cached, cost + COMPUTED_TOKEN * missing)
        cost += SENT_TOKEN * missing + self._prefill_cost(prefill)
        return Placement(decode, prefill, prefill, self._cached(prefill), cost)

    def _best(self, options: Sequence[Placement]) -> Placement:
        most = CROWDED_SLACK + CROWDED_RATIO * min(o.decode.requests.estimate for o in options)

        def rank(option: Placement) -> tuple[object, ...]:
            decode, requests = option.decode, option.decode.requests.estimate
            is_full, is_crowded = requests >= decode.info.max_batch_size, requests >= most
            return self._faults(option), is_full, is_crowded, option.cost, decode.last_attempt

        return min(options, key=rank)


POLICIES: dict[str, type[PlacementPolicy]] = {
    "cacheAndLoad": ByCacheAndLoad,
    "roundRobin": RoundRobin,
}


def fits(decode: Worker, generation: Generation) -> bool:
    return (
        generation.fingerprint in ("", decode.fingerprint)
        and len(generation.request.prompt) + generation.max_tokens <= decode.max_seq_len
    )


def scattered(turn: int) -> int:
    return turn * _SCATTER >> 16


def _rotated(start: int, workers: Sequence[Worker]) -> Iterator[Worker]:
    total = len(workers)
    return (workers[place % total] for place in range(start, start + total))
