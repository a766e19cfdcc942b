"""The generations that wait for a worker: new ones, paused ones, and those that are retried."""

import logging
import math
from itertools import islice

from disagg_api.errors import Code, RequestError
from disagg_api.fairness import Share
from disagg_api.spec import seconds
from disagg_api.spec.router import Router
from disagg_router.dispatch.alarm import Alarm, loop_time
from disagg_router.dispatch.attempts import Attempts
from disagg_router.dispatch.auto_split import ByLearnedCosts
from disagg_router.dispatch.fair_queue import FairQueue
from disagg_router.dispatch.fleet import Fleet
from disagg_router.dispatch.generation import EngineRequest, Generation, output_limit
from disagg_router.dispatch.paths import Why
from disagg_router.dispatch.placement import POLICIES, Placement, fits
from disagg_router.dispatch.retries import decide_retry, without_cleared

# A prompt may preempt one of its client's newest that is this many times as long and has no token.
OVERTAKING_RATIO = 4
OVERTAKING_CANDIDATES = 8

log = logging.getLogger(__name__)


class Queue:
    """Holds each generation until it is placed, fails or is removed."""

    def __init__(self, settings: Router, fleet: Fleet, attempts: Attempts, seed: int) -> None:
        self._settings = settings
        self._timeout_s = seconds(settings.queue_timeout)
        self._pause_timeout_s = seconds(settings.pause_timeout)
        # How much longer a request waits while workers on demand start.
        self._hold_s = max(seconds(settings.wake_timeout) - self._timeout_s, 0)
        self._was_holding = False
        self._policy = POLICIES[settings.placement]
        self._fleet = fleet
        self._attempts = attempts
        self._turn = seed
        # All by the generation's number. The first two are in `_fair`, and expire in their order.
        self._new: dict[int, Generation] = {}
        self._paused: dict[int, Generation] = {}
        self._retrying: dict[int, Generation] = {}
        self._fair = FairQueue(attempts.slots)
        # The head of `_fair`, once it is known that nothing can be preempted for it.
        self._blocked: Generation | None = None
        self.alarm = Alarm(self.advance)

    def __len__(self) -> int:
        return len(self._new) + len(self._paused) + len(self._retrying)

    @property
    def generations(self) -> list[Generation]:
        return [*self._retrying.values(), *self._paused.values(), *self._new.values()]

    def add(self, generation: Generation, now: float) -> None:
        if (history := generation.history) is not None:
            # A rejection by a full worker does not restart the queue timeout.
            if history.last_error.code is not Code.OVERLOADED:
                generation.deadline = now + self._timeout_s
            self._retrying[generation.number] = generation
            return
        (self._paused if generation.tokens else self._new)[generation.number] = generation
        self._fair.add(generation)
        if generation.tokens:
            generation.deadline = now + self._pause_timeout_s
        elif generation.records:  # It was overtaken, which does not restart its timeout.
            self._sort_new()
        else:
            generation.deadline = now + self._timeout_s

    def remove(self, generation: Generation) -> None:
        number = generation.number
        self._retrying.pop(number, None)
        if self._new.pop(number, None) or self._paused.pop(number, None):
            self._fair.remove(generation)
            self._blocked = None

    def slots_changed(self, share: Share) -> None:
        self._blocked = None
        self._fair.retag(share)

    def advance(self, now: float) -> None:
        """Place or fail whatever can be, and set the alarm for the rest."""
        if not (self._new or self._paused or self._retrying):
            return
        self._note_holding(now)
        next_wake = self._fleet.free_slots.end_cooldowns(now)
        for number in sorted(self._retrying):
            self._advance_retry(self._retrying[number], now)
        while (head := self._fair.head()) and self._advance_head(head, now):
            pass
        for line in (self._new, self._paused):
            while line and self._expire(next(iter(line.values())), now):
                pass
        if self:
            self.alarm.ring_by(next_wake)

    def _note_holding(self, now: float) -> None:
        """Starts the queue timeout afresh once workers on demand have come."""
        is_holding = self._fleet.health.is_holding
        if self._was_holding and not is_holding:
            for generation in self.generations:
                generation.deadline = max(generation.deadline, now + self._timeout_s)
        self._was_holding = is_holding

    def _advance_retry(self, generation: Generation, now: float) -> None:
        history = generation.history
        if history is None:
            if not self._try(generation, now):
                self._expire(generation, now)
            return
        # A worker returns a request as overloaded when its queue time is up.
        if history.last_error.code is Code.OVERLOADED and self._expire(generation, now):
            return
        decision = decide_retry(history, now)
        if decision.error is not None:
            log.warning("giving up on a request: %s", decision.error.message)
            self._fail(generation, decision.error)
            return
        if now < decision.not_before:
            self.alarm.ring_by(decision.not_before)
        elif self._try(generation, now, last_chance=decision.last_chance):
            generation.history = without_cleared(history, now)
            return
        self._expire(generation, now)

    def _check_releases(self, request: EngineRequest) -> None:
        params, decodes = request.logits_params, self._fleet.ready_workers.decodes
        has_bans = params is not None and (params.bad_words or params.allowed_token_ids)
        if has_bans and not all(decode.info.bans_tokens for decode in decodes):
            ignored = "bad_words and allowed_token_ids"
        elif request.adapter and not all(decode.info.knows_adapters for decode in decodes):
            ignored = "the adapter"
        else:
            return
        raise RequestError(
            Code.UNAVAILABLE,
            f"some workers are of a release that would ignore {ignored}; retry when the upgrade "
            "has finished",
        )

    def _advance_head(self, head: Generation, now: float) -> bool:
        """Places, fails or sets aside the head. Returns whether it has left the fair queue."""
        fleet = self._fleet
        if not fleet.health.is_serving or fleet.max_seq_len is None:
            return False
        if not head.tokens:
            try:
                head.max_tokens = output_limit(head.request, fleet.max_seq_len)
                self._check_releases(head.request)
            except RequestError as error:
                self._fail(head, error)
                return True
        if not fleet.free_slots.total and head is not self._blocked:
            self._make_room_for(head, now)
        if self._try(head, now):
            return True
        open_now = fleet.free_slots.open
        if head.tokens and any(d.is_on_trial or not fits(d, head) for d in open_now):
            # Only some workers can resume it, so set it aside to avoid head-of-line blocking.
            self.remove(head)
            self._retrying[head.number] = head
            return True
        return False

    def _make_room_for(self, head: Generation, now: float) -> None:
        attempts, slots = self._attempts, self._attempts.slots

        def may_go(other: Generation) -> bool:
            decode = attempts.running[other].decode
            is_of_use = decode.is_ready and fits(decode, head)
            return (
                is_of_use and not other.history and not (other.tokens and decode.info.never_pauses)
            )

        def is_overtaken(other: Generation) -> bool:
            pending_prefill = attempts.running[other].pending_prefill
            is_longer = pending_prefill and pending_prefill.tokens >= OVERTAKING_RATIO * head.length
            is_as_urgent = other.share.priority >= head.share.priority
            return bool(is_longer) and is_as_urgent and not other.records[1:] and may_go(other)

        own = islice(slots.newest_of(head.share), OVERTAKING_CANDIDATES)
        victim = slots.to_preempt(head.share, 1, may_go) or next(filter(is_overtaken, own), None)
        if victim is None:
            self._blocked = head
        else:
            attempts.pause(victim)
            self.add(victim, now)

    def _try(self, generation: Generation, now: float, *, last_chance: bool = False) -> bool:
        fleet, prompt = self._fleet, generation.prompt
        if not generation.tokens and not fleet.accepts_tokenizer(generation.request.tokenizer):
            message = "the model changed while the request waited; try again"
            self._fail(generation, RequestError(Code.UNAVAILABLE, message))
            return True
        if not fleet.free_slots.open or (last_chance and self._attempts.on_last_chance):
            return False
        # A prompt that is to be scored is computed whole, by the decode worker.
        scored = generation.wants_prompt_logprobs
        if fleet.is_cache_aware and not scored and not prompt.hash_more(fleet.prefix_index.schemes):
            self.alarm.ring_by(now)
            return False
        ready, match = fleet.ready_workers, fleet.prefix_index.match(prompt)
        search = (ByLearnedCosts if ready.is_pooled else self._policy)(
            generation,
            match,
            self._turn,
            fleet.costs,
            now,
            hands_off=ready.is_pooled or bool(ready.prefills),
            allow_local=fleet.allow_local,
            local_tokens=generation.length if scored else self._settings.local_prefill_tokens,
        )
        if last_chance:
            placement = search.last_chance(ready.decoders, fleet.free_slots)
        else:
            placement = search.among(fleet.free_slots)
        if placement is None:
            return False
        self._turn += 1
        self.remove(generation)
        placement = placement._replace(why=self._why(generation, placement))
        self._attempts.begin(generation, placement, match, now, last_chance=last_chance)
        generation.timeline.placed(now)
        return True

    def _why(self, generation: Generation, placement: Placement) -> Why:
        if not self._fleet.split:
            return Why.UNSPLIT
        if generation.wants_prompt_logprobs:
            return Why.PROMPT_LOGPROBS
        if placement.why is not None:
            return placement.why
        if placement.prefill is None:
            return Why.FALLBACK
        return Why.FIXED_ROLES if self._settings.chooses_split else Why.ALWAYS

    def _expire(self, generation: Generation, now: float) -> bool:
        """Fail a waiting generation if its time is up, or else make sure that we look again."""
        hold_s = self._hold_s if self._fleet.health.is_holding else 0
        if now < generation.deadline + hold_s:
            self.alarm.ring_by(generation.deadline + hold_s)
            return False
        # A request that is getting tokens waits only for its own earlier choices.
        progress_at = max(
            (each.last_token_at for each in generation.siblings if each.tokens), default=-math.inf
        )
        if not generation.tokens and now < progress_at + self._timeout_s:
            generation.deadline = progress_at + self._timeout_s
            self._sort_new()
            self.alarm.ring_by(now)
            return False
        code, reason = self._why_waiting(generation)
        history, settings = generation.history, self._settings
        if history is not None:
            reason += f". Its last attempt: {history.last_error.message}"
        if hold_s:
            what = f"the workers did not start within router.wakeTimeout ({settings.wake_timeout})"
        elif generation.tokens and (history is None or history.last_error.code is Code.OVERLOADED):
            what = f"the answer stayed paused for router.pauseTimeout ({settings.pause_timeout})"
        else:
            what = (
                f"no worker took the request within router.queueTimeout ({settings.queue_timeout})"
            )
        self._fail(generation, RequestError(code, f"{what}: {reason}"))
        return True

    def _sort_new(self) -> None:
        ordered = sorted(self._new.items(), key=lambda item: item[1].deadline)
        self._new.clear()
        self._new.update(ordered)

    def _why_waiting(self, generation: Generation) -> tuple[Code, str]:
        if not self._fleet.health.is_serving:
            return Code.UNAVAILABLE, self._fleet.health.detail
        fingerprints = ["", *(decode.fingerprint for decode in self._fleet.ready_workers.decoders)]
        if generation.fingerprint not in fingerprints:
            return Code.UNAVAILABLE, "no decode worker has the model that began this answer"
        return (
            Code.OVERLOADED,
            "the workers are busy" if generation.records else "the decode workers are full",
        )

    def _fail(self, generation: Generation, error: RequestError) -> None:
        self.remove(generation)
        generation.end(loop_time(), error=error)
