"""Running attempts: each is one Submit to a decode worker, followed to its last output.

An attempt counts in its workers' load from `begin` until `_close`, and at no other time.
"""

import copy
import itertools
import logging
from collections import Counter
from collections.abc import Callable

from disagg_api.errors import Code, RequestError
from disagg_api.fairness import Ledger, Share
from disagg_api.spec import seconds
from disagg_api.spec.router import Router
from disagg_api.streams import ROLL_CALL_S, error_from_wire
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.fleet import Fleet
from disagg_router.dispatch.generation import AttemptRecord, Generation
from disagg_router.dispatch.moves import Moves, why_leave
from disagg_router.dispatch.paths import Why
from disagg_router.dispatch.placement import Placement
from disagg_router.dispatch.prefix_index import PrefixMatch
from disagg_router.dispatch.retries import Incarnation, after_failure
from disagg_router.dispatch.sources import Sources
from disagg_router.dispatch.worker import Attempt, PendingPrefill, Worker

MAX_MISSED_HEARTBEATS = 6
# To a worker, 0 is no limit.
MIN_LIMIT_S = 0.001

log = logging.getLogger(__name__)


class Attempts:
    def __init__(
        self,
        settings: Router,
        fleet: Fleet,
        retry: Callable[[Generation, float], None],
        slots_changed: Callable[[Share], None],
    ) -> None:
        self._slots_changed = slots_changed
        self._pause_timeout_s = seconds(settings.pause_timeout)
        self._fleet = fleet
        self._retry = retry
        self._local_prefill_tokens = settings.local_prefill_tokens
        self._ids = itertools.count(1)
        self.running: dict[Generation, Attempt] = {}
        self.slots: Ledger[Generation] = Ledger()
        # Requests on their last chance run one at a time, so that a poison one takes no others.
        self.on_last_chance: Attempt | None = None
        self.retries: Counter[Code] = Counter()
        self._moves = Moves(fleet)
        # Begun answers that resumed on another worker, and those of them that took their KV along.
        self.migrations = self.moves = 0
        self.local_prefills = 0

    def begin(
        self,
        generation: Generation,
        placement: Placement,
        match: PrefixMatch,
        now: float,
        *,
        last_chance: bool,
    ) -> None:
        submit, prefill = generation.to_submit(), placement.prefill
        if generation.tokens:
            generation.deadline = now + self._pause_timeout_s
        submit.queue_limit_s = max(generation.deadline - now, MIN_LIMIT_S)
        submit.pause_limit_s = self._pause_timeout_s
        # The match holds only until `_open` indexes the prompt as pending.
        missing = generation.length - match.tokens_on(placement.decode)
        left = self._moves.left_by(generation)
        sources = Sources(match, self._fleet.costs, now, submit.queue_limit_s)
        sources.name(submit, placement.decode, prefill, left)
        is_move = left is not None and submit.source.peer.incarnation == left.incarnation.id
        attempt = self._open(generation, placement)
        if last_chance:
            self.on_last_chance = attempt
        submit.id, submit.local_prefill_tokens = attempt.id, self._local_prefill_tokens
        if prefill is not None:
            submit.prefill.CopyFrom(prefill.as_peer())
        elif placement.why is Why.FALLBACK:
            self.local_prefills += 1
        generation.records.append(
            AttemptRecord(
                attempt.decode.endpoint.address,
                submit.prefill.address,
                why=placement.why or Why.ALWAYS,
                why_moved=why_leave(generation, left) if left and is_move else None,
                sent_tokens=missing,
            )
        )
        attempt.decode.outbox.submit(submit)

    def cancel(self, generation: Generation) -> None:
        if attempt := self.running.get(generation):
            attempt.decode.outbox.cancel(attempt.id)
            self._close(attempt)
        self._moves.settled(generation)

    def pause(self, generation: Generation) -> None:
        """Preempts a generation to free its slot. Its blocks stay in the worker's prefix cache."""
        self._take_back(self.running[generation])
        generation.is_paused = bool(generation.tokens)
        generation.pauses += generation.is_paused
        generation.timeline.requeued(generation.last_token_at, for_lack_of_room=True)

    def _take_back(self, attempt: Attempt) -> None:
        attempt.decode.outbox.cancel(attempt.id)
        self._moves.leaves(attempt)
        self._close(attempt)

    def _make_moves(self, now: float) -> None:
        while move := self._moves.next_move(now):
            attempt, placement = move
            generation = attempt.generation
            self._take_back(attempt)
            generation.timeline.requeued(generation.last_token_at, for_lack_of_room=True)
            match = self._fleet.prefix_index.match(generation.prompt)
            self.begin(generation, placement, match, now, last_chance=False)

    def check_heartbeats(self, now: float) -> None:
        """Retries lost attempts. Counts checks, not seconds, so a frozen router blames nobody."""
        for attempt in list(self.running.values()):
            if now - attempt.generation.last_token_at < ROLL_CALL_S:
                attempt.missed_heartbeats = 0
            attempt.missed_heartbeats += 1
            if attempt.missed_heartbeats > MAX_MISSED_HEARTBEATS:
                silence_s = MAX_MISSED_HEARTBEATS * ROLL_CALL_S
                message = f"{attempt.decode} has said nothing of a request for {silence_s:g} s"
                log.warning("%s", message)
                attempt.decode.outbox.cancel(attempt.id)
                error = RequestError(Code.WORKER_LOST, message)
                self._on_failure(attempt, error, attempt.decode.incarnation, now)

    # ---- What workers send ----

    def on_outputs(self, worker: Worker, frame: pb.WorkerFrame, now: float) -> None:
        """Applies a frame's outputs. An unknown id is normal: the output crossed our cancel."""
        attempts, decoding = worker.attempts, worker.decoding
        # A slice is a plain list, and far quicker to walk than the message's own.
        for attempt_id, token in zip(frame.next_ids[:], frame.next_token_ids[:], strict=True):
            generation = decoding.get(attempt_id)
            if generation is not None and len(generation.tokens) < generation.max_tokens:
                generation.tokens.append(token)
                generation.last_token_at = now
                generation.notify()
            elif attempt := attempts.get(attempt_id):
                self._on_output(attempt, pb.Output(token_ids=[token]), now)
        for output in frame.outputs[:]:
            if attempt := attempts.get(output.id):
                self._on_output(attempt, output, now)
        for attempt in filter(None, map(attempts.get, frame.alive_ids)):
            attempt.missed_heartbeats = 0
        self._make_moves(now)

    def on_worker_failed(self, worker: Worker, error: RequestError, now: float) -> None:
        for attempt in list(worker.attempts.values()):
            if worker.connected:
                worker.outbox.cancel(attempt.id)
            self._on_failure(attempt, error, worker.incarnation, now)

    def _on_output(self, attempt: Attempt, output: pb.Output, now: float) -> None:
        generation = attempt.generation
        if violation := generation.find_violation(output):
            error = RequestError(Code.WORKER_LOST, f"{attempt.decode} sent {violation}")
            log.warning("%s", error.message)
            attempt.decode.outbox.cancel(attempt.id)
            self._on_failure(attempt, error, attempt.decode.incarnation, now)
            return
        if output.HasField("stats"):
            # Copied, because a reference into the frame would keep all of it alive.
            generation.records[-1].stats.CopyFrom(output.stats)
            self._moves.set_wanted(attempt, is_wanted=bool(output.stats.wants_move))
        if has_tokens := bool(output.token_ids):
            if attempt.pending_prefill:
                self._on_first_token(attempt, output, now)
            generation.add(output, now)
        if output.HasField("error"):
            error = error_from_wire(output.error)
            self._on_failure(attempt, error, _blamed(attempt, error), now)
        elif output.finish:
            self._close(attempt)
            generation.end(now, finish=output.finish)
        if has_tokens:
            generation.notify()

    def _on_first_token(self, attempt: Attempt, output: pb.Output, now: float) -> None:
        generation = attempt.generation
        if generation.is_paused:
            generation.is_paused = False
        elif generation.tokens:
            self.migrations += 1
            generation.migrations += 1
        else:
            generation.prompt_logprobs = list(map(copy.copy, output.prompt_logprobs))
            generation.fingerprint = attempt.decode.fingerprint
            generation.cached_tokens = min(output.cached_tokens, len(generation.request.prompt))
        self.moves += generation.records[-1].has_moved
        self._moves.settled(generation)
        generation.history = None
        generation.timeline.got_first_token(generation.records[-1].stats, now)
        if not generation.wants_logprobs:
            attempt.decode.decoding[attempt.id] = generation
        self._end_prefill(attempt)

    def _on_failure(
        self, attempt: Attempt, error: RequestError, blamed: Incarnation, now: float
    ) -> None:
        generation, is_full = attempt.generation, error.code is Code.OVERLOADED
        self._moves.leaves(attempt)
        self._close(attempt)
        if finish := generation.implied_finish():
            generation.end(now, finish=finish)
            return
        if not error.code.meaning.retryable:
            generation.end(now, error=error)
            return
        if not is_full:
            log.debug("retrying a request after %s: %s", error.code.value, error.message)
        elif now < generation.deadline:
            self._fleet.free_slots.cool_down(attempt.decode, now)
        self.retries[error.code] += 1
        generation.timeline.requeued(generation.last_token_at, for_lack_of_room=is_full)
        generation.history = after_failure(generation.history, error, blamed, now)
        self._retry(generation, now)

    # ---- What an attempt holds ----

    def _open(self, generation: Generation, placement: Placement) -> Attempt:
        decode, prefill, computed_on, cached, *_ = placement
        length = generation.length
        remove_pending = self._fleet.prefix_index.add_pending(
            computed_on, generation.prompt, cached
        )
        incarnation = prefill.incarnation if prefill else None
        pending_prefill = PendingPrefill(
            prefill, incarnation, computed_on, length - cached, remove_pending
        )
        attempt = Attempt(next(self._ids), generation, decode, length, pending_prefill)
        self.running[generation] = decode.attempts[attempt.id] = attempt
        self.slots.add(generation, generation.share)
        self._slots_changed(generation.share)
        decode.last_attempt = computed_on.last_attempt = attempt.id
        decode.requests.add(1)
        decode.context.add(length)
        computed_on.backlog.add(pending_prefill.tokens)
        if prefill is not None:
            prefill.prompts += 1
        self._fleet.free_slots.recount(decode)
        return attempt

    def _end_prefill(self, attempt: Attempt) -> None:
        if pending_prefill := attempt.pending_prefill:
            attempt.pending_prefill = None
            pending_prefill.computed_on.backlog.remove(pending_prefill.tokens)
            pending_prefill.remove_pending()
            if pending_prefill.prefill is not None:
                pending_prefill.prefill.prompts -= 1
                self._fleet.drop_if_finished(pending_prefill.prefill)
        if self.on_last_chance is attempt:
            self.on_last_chance = None

    def _close(self, attempt: Attempt) -> None:
        decode = attempt.decode
        del self.running[attempt.generation], decode.attempts[attempt.id]
        self.slots.remove(attempt.generation, attempt.generation.share)
        self._slots_changed(attempt.generation.share)
        decode.decoding.pop(attempt.id, None)
        decode.requests.remove(1)
        decode.context.remove(attempt.context_tokens)
        self._fleet.free_slots.recount(decode)
        self._end_prefill(attempt)
        self._moves.set_wanted(attempt, is_wanted=False)
        self._moves.release_if_done(decode)
        self._fleet.drop_if_finished(decode)


def _blamed(attempt: Attempt, error: RequestError) -> Incarnation:
    """Finds the worker at fault. Decode reports any prefill error as a failed hand-off."""
    prefill_incarnation = (
        attempt.pending_prefill.prefill_incarnation if attempt.pending_prefill else None
    )
    if error.code is Code.HANDOFF_FAILED and prefill_incarnation is not None:
        return prefill_incarnation
    return attempt.decode.incarnation
