"""Moves: begun answers that leave a draining or overloaded worker, and take their KV along.

A worker asks for one, and the answer stays where it is until another has room. A draining worker
then stays until the answers that left it have resumed.
"""

from typing import NamedTuple

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.fleet import Fleet
from disagg_router.dispatch.generation import Generation
from disagg_router.dispatch.paths import Why
from disagg_router.dispatch.placement import Placement, fits
from disagg_router.dispatch.retries import Incarnation
from disagg_router.dispatch.worker import Attempt, State, Worker

# At once from one worker, so that an answer pauses for its own copy and not for all the others'.
MAX_MOVES = 4
# A destination has room for the context and for the rest of the answer, up to so many tokens.
GROWTH_TOKENS = 1024
# Frames come far more often than room appears, and a search reads every worker.
SEARCH_EVERY_S = 0.05


class _Left(NamedTuple):
    worker: Worker
    incarnation: Incarnation


class Moves:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        # The attempts whose workers ask for a move, oldest first.
        self._wanted: dict[Attempt, None] = {}
        # For each answer that is between two workers, the one that has its KV.
        self._left: dict[Generation, _Left] = {}
        self._search_at = 0.0

    def set_wanted(self, attempt: Attempt, *, is_wanted: bool) -> None:
        if not is_wanted:
            self._wanted.pop(attempt, None)
        elif attempt not in self._wanted:
            self._wanted[attempt], self._search_at = None, 0.0

    def next_move(self, now: float) -> tuple[Attempt, Placement] | None:
        if not self._wanted or now < self._search_at:
            return None
        for attempt in self._wanted:
            if attempt.decode.loans < MAX_MOVES and (placement := self._destination(attempt)):
                return attempt, placement
        self._search_at = now + SEARCH_EVERY_S
        return None

    # ---- Where an answer's KV is ----

    def leaves(self, attempt: Attempt) -> None:
        """Notes that an attempt is about to be closed, and that its answer will go on."""
        if attempt.pending_prefill is None:
            self._left[attempt.generation] = _Left(attempt.decode, attempt.decode.incarnation)
            attempt.decode.loans += 1

    def left_by(self, generation: Generation) -> Worker | None:
        left = self._left.get(generation)
        return left.worker if left and left.worker.incarnation is left.incarnation else None

    def settled(self, generation: Generation) -> None:
        """Notes that an answer has resumed or ended, and needs its last worker no more."""
        if left := self._left.pop(generation, None):
            left.worker.loans -= 1
            self._search_at = 0.0
            self.release_if_done(left.worker)
            self._fleet.drop_if_finished(left.worker)

    def release_if_done(self, worker: Worker) -> None:
        """Tells a draining worker when nobody will come for its KV any more."""
        if worker.state is State.DRAINING and not worker.attempts:
            successors = self._fleet.ready_workers.decoders
            if not (worker.loans and any(_could_succeed(d, worker) for d in successors)):
                worker.outbox.set_fields(may_exit=True)

    # ---- Where it goes ----

    def _destination(self, attempt: Attempt) -> Placement | None:
        fleet, generation, source = self._fleet, attempt.generation, attempt.decode
        if attempt.pending_prefill or generation.implied_finish():
            return None
        # An answer never returns to a worker for its room, so it cannot go back and forth.
        visited = () if source.state is State.DRAINING else [r.decode for r in generation.records]
        why = why_leave(generation, source)
        roomy = (
            decode
            for decode in fleet.free_slots.open
            if _has_room_for(generation, decode)
            and decode.endpoint.address not in visited
            and _could_succeed(decode, source)
            and fits(decode, generation)
        )
        for decode in sorted(roomy, key=lambda each: (each.requests.estimate, -_room(each))):
            # If the KV does not come, this is a replay, whose prompt a prefill worker computes.
            usable = filter(decode.can_receive_from, decode.peers)
            prefill = min(usable, key=lambda each: each.backlog.estimate, default=None)
            if prefill or (fleet.allow_local and not decode.is_on_trial):
                return Placement(decode, prefill, decode, generation.length - 1, 0, why)
        return None


def why_leave(generation: Generation, source: Worker) -> Why:
    """The worker's own reason, if it asked for the move."""
    if asked := generation.records[-1].stats.wants_move:
        return Why.DRAINING if asked == pb.MOVE_REASON_DRAINING else Why.FULL
    return Why.DRAINING if source.state is State.DRAINING else Why.FULL


def _could_succeed(decode: Worker, source: Worker) -> bool:
    # One without a prefix cache fetches nothing, and would compute the whole context again.
    fetches = bool(decode.info.rounding) and decode.fingerprint == source.fingerprint
    return decode is not source and decode.is_ready and fetches


def _has_room_for(generation: Generation, decode: Worker) -> bool:
    rest = generation.max_tokens - len(generation.tokens)
    growth = rest if decode.info.never_pauses else min(rest, GROWTH_TOKENS)
    has_slot = decode.requests.estimate < decode.info.max_batch_size
    return has_slot and _room(decode) >= generation.length + growth


def _room(decode: Worker) -> int:
    """Returns its free tokens, less what has been sent there since it reported them."""
    return decode.load.free_tokens - max(0, decode.context.estimate - decode.load.context_tokens)
