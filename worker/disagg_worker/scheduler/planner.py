"""Continuous batching: divides a step's token budget among decodes, drafts and chunked prefill.

Planning only reads the requests and pools.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from disagg_worker.core.request import RUNNING, Request
from disagg_worker.core.scheduler_config import SchedulerConfig
from disagg_worker.kv_cache.manager import KVCacheManager
from disagg_worker.scheduler.fair_order import fair_decodes
from disagg_worker.scheduler.pacing import BRIEF_STEP_S, Chunk, Pacer

_PRIORITY = attrgetter("priority")


class TokenCounts(NamedTuple):
    """A request's next `size` tokens, `drafts` to verify, and new drafts to `propose`."""

    size: int
    drafts: int
    propose: int


@dataclass(frozen=True, slots=True)
class StepPlan:
    # The fast path: one decode token each, with its block allocated and no speculation.
    plain: Sequence[Request]
    others: Mapping[Request, TokenCounts]
    # The same work as the pacer sees it.
    streams: int = 0
    chunks: Sequence[Chunk] = ()

    def __bool__(self) -> bool:
        return bool(self.plain or self.others)


class StepPlanner:
    def __init__(
        self,
        config: SchedulerConfig,
        managers: Sequence[KVCacheManager],
        budget: int,
        brief: int,
        pacer: Pacer | None,
    ) -> None:
        self._pacer = pacer
        self._brief_tokens = brief
        self._config = config
        self._managers = managers
        # The remaining budgets.
        self._tokens = budget
        self._outputs = config.max_outputs
        self._free_blocks = [manager.free_blocks() for manager in managers]

    def fill(self, active: Iterable[Request], *, gated: bool) -> StepPlan:
        """Schedules decodes, then drafts, then prompts. If `gated`, no last token is scheduled."""
        decoding, prompts, starting = [], {}, []
        waits_for_drafts = self._config.drafts_on_host
        for request in active:
            if request.steps_until_alloc > 0:
                decoding.append(request)
                continue
            if request.state is not RUNNING:
                continue
            if waits_for_drafts and request.in_flight and request.drafting.awaited:
                # Not waiting for its n-gram drafts would split the batch in two for good.
                return StepPlan([], {})
            start = request.computed + request.in_flight
            left, params = len(request.tokens) - start, request.params
            if left > 1 or gated or params is None:
                if left > gated:
                    prompts[request] = left - gated
            elif start < request.allocated_tokens and start + 1 < params.max_length:
                decoding.append(request)
                if not request.prefilled:
                    starting.append(request)
        decoding = fair_decodes(decoding, self._config.interactive_tokens)[
            : min(self._tokens, self._outputs)
        ]
        depth = self._draft_depth(len(decoding), with_prompts=bool(prompts))
        others = {request: self._work(request, 1, depth) for request in decoding} if depth else {}
        num_tokens = len(decoding) + sum(work.drafts for work in others.values())
        self._outputs -= num_tokens
        prompts = {request: prompts[request] for request in sorted(prompts, key=_PRIORITY)}
        tokens = min(self._tokens - num_tokens, self._prefill_budget(prompts, starting))
        if decoding and prompts and self._pacer:
            wanted = [Chunk(r.computed + r.in_flight, left) for r, left in prompts.items()]
            paced = self._pacer.prompt_tokens(len(decoding), wanted, self._brief_tokens)
            tokens = min(tokens, paced)
        grants, chunks = self._config.chunking(list(prompts.values()), tokens), []
        for request, grant in zip(prompts, grants, strict=True):
            if grant and (work := self._prompt(request, grant, depth)).size:
                others[request] = work
                chunks.append(Chunk(request.computed + request.in_flight, work.size))
        return StepPlan([] if depth else decoding, others, len(decoding), chunks)

    def _prefill_budget(self, prompts: Mapping[Request, int], starting: list[Request]) -> int:
        """Caps a step's prompt tokens, since every request in it waits for its end."""
        first = next(iter(prompts), None)
        if first is None:
            return self._tokens
        # A short or cached prompt has overtaken, and gets its first token from this step.
        short = [*starting, first] if prompts[first] <= self._brief_tokens else starting
        oldest = min(other.number for other in prompts)
        return self._brief_tokens if any(r.number > oldest for r in short) else self._tokens

    def _draft_depth(self, decoding: int, *, with_prompts: bool) -> int:
        """Returns the drafts per request: fewer in a large batch, leaving prompts half the
        budget."""
        config = self._config
        tokens = (self._tokens + decoding) // 2 if with_prompts else self._tokens
        num_tokens = min(tokens, self._outputs, config.max_spec_tokens)
        return max(0, min(config.draft_tokens, num_tokens // max(1, decoding) - 1))

    def _prompt(self, request: Request, size: int, depth: int) -> TokenCounts:
        start = request.computed + request.in_flight

        def outputs(size: int) -> int:
            if request.is_scored(start, start + size):
                return size
            return int(request.params is not None and start + size == len(request.tokens))

        if outputs(size) > self._outputs:
            size = self._outputs if request.unscored else size - 1
        work = self._work(request, size, depth)
        self._outputs -= outputs(work.size)
        return work

    def _work(self, request: Request, size: int, depth: int) -> TokenCounts:
        """Trims the request's tokens to the free blocks, so that it never forces a preemption."""
        start = request.computed + request.in_flight
        drafts, propose = self._draft_counts(request, start + size, depth)
        reach = start + size + drafts + propose
        if reach > request.allocated_tokens:
            dp_rank = request.dp_rank
            reach = self._managers[dp_rank].fit_tokens(request, reach, self._free_blocks[dp_rank])
        size = min(size, reach - start)
        drafts = min(drafts, reach - start - size)
        return TokenCounts(size, drafts, reach - start - size - drafts)

    def _draft_counts(self, request: Request, end: int, depth: int) -> tuple[int, int]:
        params = request.params
        if params is None or end < len(request.tokens):
            return 0, 0
        carried = end > len(request.tokens)
        drafts, propose = request.drafting.draft_counts(depth, carried=carried)
        if self._config.drafts_on_host if carried else request.uncomputed > 1:
            drafts = 0
        left = params.max_length - 1 - end
        drafts = min(drafts, left)
        return drafts, min(propose, left - drafts)


RECOVERY_STEPS = 16
# The budget until a step has been timed. Even a slow device stays well within the stall timeout.
FIRST_STEP_TOKENS = 256
# A prompt that arrives waits for the running step, so even a full one takes only about a second.
BRIEF_STEPS_IN_A_FULL_ONE = 4
# In a smaller step, the time is mostly that of reading the weights.
MIN_TIMED_TOKENS = 64


class TokenBudget:
    """A step's token budget, which shrinks after running out of memory or a slow step."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._fitting = config.max_batch_tokens
        self._timely = FIRST_STEP_TOKENS if config.step_target_s < math.inf else self._fitting
        self._good_steps = 0
        # In the latest step that was large enough to tell.
        self.token_s: float | None = None

    @property
    def brief_tokens(self) -> int:
        if self.token_s is None:
            return self._config.max_batch_tokens
        return max(MIN_TIMED_TOKENS, round(BRIEF_STEP_S / self.token_s))

    @property
    def tokens(self) -> int:
        # However slow the device is, every request in the batch gets its token.
        timely = min(self._timely, BRIEF_STEPS_IN_A_FULL_ONE * self.brief_tokens)
        return min(self._fitting, max(timely, self._config.max_batch_size))

    def step_did_not_fit(self, step_tokens: int) -> None:
        self._fitting = max(1, step_tokens // 2)
        self._good_steps = 0

    def step_took(self, step_tokens: int, took_s: float) -> None:
        """Adapts the budget. The memory limit doubles after a run of good steps, and the time limit
        at most doubles after a quick step."""
        most, target_s = self._config.max_batch_tokens, self._config.step_target_s
        self._good_steps += 1
        if self._good_steps % RECOVERY_STEPS == 0:
            self._fitting = min(most, self._fitting * 2)
        if step_tokens >= MIN_TIMED_TOKENS and took_s > 0:
            self.token_s = took_s / step_tokens
        if took_s > target_s:
            self._timely = max(1, int(step_tokens * target_s / took_s))
        elif took_s <= target_s / 2:
            self._timely = max(self._timely, min(most, step_tokens * 2))
