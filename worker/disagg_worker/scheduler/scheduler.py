"""The scheduler of both roles: keeps the requests and blocks, and decides what each step computes.

A step is `admit`, `allocate_slots`, `plan`, `begin`, and then `complete` or `abandon`. The first
two only allocate blocks, and `plan` only reads, so a plan that does not run changes nothing. One
step may be planned while another runs, and steps end in the order in which they began. With
offloading, `swaps` are launched ahead of the next step, and `swapped` reports them done.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from disagg_api.blocks import block_hashes, salt_hash
from disagg_api.errors import Code, RequestError
from disagg_api.fairness import Ledger
from disagg_worker.core.drafts import AcceptanceStats
from disagg_worker.core.request import (
    ENDED,
    QUEUED,
    RUNNING,
    Event,
    Finish,
    LayerProgress,
    Request,
    RequestSet,
    State,
    TransferResult,
    schedule_decodes,
)
from disagg_worker.core.scheduler_config import SchedulerConfig
from disagg_worker.core.sequence import ScheduledSeq, SeqOutput
from disagg_worker.kv_cache.block_pool import Usage, total_usage
from disagg_worker.kv_cache.events import KVEventPublisher
from disagg_worker.kv_cache.manager import KVCacheManager
from disagg_worker.kv_cache.offload import OffloadingBlockPool, SwapQueue
from disagg_worker.scheduler import preemption
from disagg_worker.scheduler.adapter_slots import AdapterSlots
from disagg_worker.scheduler.admission import Admission, Allocation, BatchGate
from disagg_worker.scheduler.fair_order import OVERHEAD_TOKENS
from disagg_worker.scheduler.pacing import Pacer
from disagg_worker.scheduler.planner import StepPlan, StepPlanner, TokenCounts
from disagg_worker.scheduler.sharing import Sharing

_AGE, _DP_RANK = attrgetter("number"), attrgetter("dp_rank")


@dataclass(frozen=True, slots=True)
class SchedulerOutput:
    requests: Sequence[Request]
    seqs: Sequence[ScheduledSeq]
    tokens: int


@dataclass(slots=True)
class SchedulerStats:
    steps: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    # Prompt tokens of admitted requests, and the local prefix-cache hits among them.
    prompt_tokens: int = 0
    reused_tokens: int = 0
    preemptions: int = 0
    acceptance: AcceptanceStats = field(default_factory=AcceptanceStats)


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.kv_events = KVEventPublisher()
        self.swaps = SwapQueue()
        self.managers = [
            KVCacheManager(config, n, self.kv_events, self.swaps) for n in range(config.dp_size)
        ]
        self.gate = BatchGate(config)
        self.sharing = Sharing(self)
        self.adapters = AdapterSlots(config.adapter_slots)
        self.totals = SchedulerStats()
        # The disk tier may keep a request that could start in the queue, and then calls `readmit`.
        self.defers: Callable[[Allocation], bool] = lambda _: False
        # Both oldest first. An active request holds blocks; it may have ended and still be pinned.
        self.waiting: list[Request] = []
        self.active = RequestSet()
        # The active requests that have a batch slot.
        self.batch: dict[Request, None] = {}
        self._free_slots: list[int] = []
        # Hand-offs to this worker, from REQUESTED until they join the batch or are released.
        self.transfers: dict[Request, None] = {}
        # Preempted requests whose blocks are still pinned.
        self.preempted: dict[Request, None] = {}
        self._prompts: dict[Request, None] = {}
        self._changed: dict[Request, None] = {}
        # Prompt tokens served since the last admission, by which waiting requests age.
        self._served = 0
        self._arrivals = 0
        self._steps_in_flight = self._steps_begun = 0
        # The requests in SWAPPING, each with the number of the last swap that it waits for.
        self._held_back: list[tuple[int, Allocation]] = []
        # A dirty flag: False while nothing has changed that could let `admit` start a request.
        self._may_admit = False
        self._has_windows = any(each.window for each in config.attention_windows)

    @property
    def usage(self) -> Usage:
        return total_usage(group.pool for manager in self.managers for group in manager.groups)

    @property
    def host_usage(self) -> Usage:
        pools = (group.pool for manager in self.managers for group in manager.groups)
        return total_usage(
            pool.host_pool for pool in pools if isinstance(pool, OffloadingBlockPool)
        )

    @property
    def free_tokens(self) -> int:
        """The longest sequence that could be admitted after all those that wait."""
        config, most = self.config, 0
        for manager in self.managers:
            # A window needs only so many blocks, however long the sequence is.
            tokens = (
                config.max_seq_len
                if window.window and free >= config.blocks_to_finish(window)
                else free * config.block_tokens
                for window, free in zip(
                    config.attention_windows, manager.free_blocks(), strict=True
                )
            )
            most = max(most, min(tokens))
        return max(0, most - sum([len(request.tokens) for request in self.waiting]))

    def next_number(self) -> int:
        self._arrivals += 1
        return self._arrivals

    def add(self, request: Request) -> None:
        self.config.check(request)
        request.number, request.replays_answer = self.next_number(), self.config.replays_answers
        if not request.share.request:
            request.share = request.share._replace(request=request.number)
        if self._is_queue_full_for(request):
            self._shed_for(request)
        if not self.managers[0].capacity(request):
            message = (
                "a window of the decode worker's blocks does not fit in the prefill worker's "
                "pool. Give both one engine.kvCache.blockSize, or raise engine.kvCache.maxTokens"
            )
            raise RequestError(Code.HANDOFF_FAILED, message)
        alone = not self.waiting and all(r.state is ENDED for r in self.active)
        self.gate.arrive(request, self.managers[0], alone=alone)
        self.extend_hashes(request)
        self.waiting.append(request)
        self._may_admit = True

    def end(self, request: Request, outcome: Finish | RequestError) -> None:
        """Finishes or aborts a request. Ending it again does nothing."""
        if request.state is ENDED:
            return
        if request.state in QUEUED:
            self._leave_queue(request)
        elif request.wants_move:
            self.sharing.cache_state(request)
        request.end(outcome)
        request.yields_to = None
        self._may_admit = True
        self._release(request)

    def take_changed(self) -> list[Request]:
        """Returns the requests that were started, preempted or shed since the last call."""
        changed, self._changed = list(self._changed), {}
        return changed

    def _is_queue_full_for(self, request: Request) -> bool:
        most = self.config.max_waiting
        if len(self.waiting) < most or request.params is not None:
            return len(self.waiting) >= most
        # This worker's own requests may be waiting for the one that sent this prompt.
        return sum(each.params is None for each in self.waiting) >= most

    def _shed_for(self, request: Request) -> None:
        """Sheds a waiting request that is over its fair share, or else refuses this one."""
        error = RequestError(Code.OVERLOADED, f"{len(self.waiting)} requests wait in this worker")
        ledger = Ledger((each, each.share, 1) for each in self.waiting)
        shed = ledger.to_preempt(request.share, 1, lambda each: each.timeline.admitted is None)
        if shed is None:
            raise error
        self.end(shed, error)
        self._changed[shed] = None

    def _leave_queue(self, request: Request) -> None:
        del self.waiting[bisect_left(self.waiting, request.number, key=_AGE)]
        if request.state is not State.WAITING:
            self.managers[request.dp_rank].forget(request)

    def _apply(self, request: Request, event: Event) -> None:
        request.apply(event)
        self._changed[request] = None

    # ---- Blocks ----

    def admit(self) -> list[Request]:
        """Admits waiting requests, and returns `take_changed()`. The caller must start the hand-off
        of each one in REQUESTED."""
        if self._may_admit:
            served, self._served = self._served, 0
            Admission(self).run(served)
            self._may_admit = False
        self.gate.open_if_full(self.active)
        return self.take_changed()

    def readmit(self) -> None:
        self._may_admit = True

    def unfinished_prompts(self) -> list[Request]:
        """The requests in the batch that have more than their newest token to compute."""
        self._prompts = {r: None for r in self._prompts if r in self.batch and r.uncomputed > 1}
        return [request for request in self._prompts if request.state is not ENDED]

    def swapped(self, count: int) -> list[Request]:
        """Records `count` finished swaps, and returns the requests that could then start."""
        self.swaps.last_done = done = self.swaps.last_done + count
        held = [(last, p) for last, p in self._held_back if p.request.state is State.SWAPPING]
        self._held_back = [(last, allocation) for last, allocation in held if last > done]
        ready = [allocation for last, allocation in held if last <= done]
        for allocation in ready:
            self._start(allocation)
            self._may_admit = True
        self.sharing.swapped(done)
        return self.take_changed()

    def allocate_slots(self) -> bool:
        """Allocates a KV slot for each decode's next token, preempting if no step is running.
        Returns False if a request got none, and so sits this step out."""
        if self.gate.closed:
            return True
        all_fit = True
        for manager in self.managers:
            due = [r for r in manager.requests if r.steps_until_alloc <= 0 and r.state is RUNNING]
            full = [r for r in due if r.needs_block()]
            if full and not manager.grow_each(full):
                for request in full:
                    # Another may have preempted it.
                    all_fit &= request.state is not RUNNING or self._allocate_or_preempt(request)
            if full or self.config.draft_tokens:
                self.sharing.foresee_preemption(manager)
            if not self.config.draft_tokens:  # Speculative decodes have no fast path.
                for request in due:
                    request.plan_next_alloc()
        return all_fit

    def _allocate_or_preempt(self, request: Request) -> bool:
        manager, end = self.managers[request.dp_rank], request.computed + request.in_flight + 1
        while not manager.grow(request, end):
            # A running step may give back what it has borrowed.
            if self._steps_in_flight or any(r.dp_rank == manager.dp_rank for r in self.preempted):
                return False
            if self.sharing.will_free_blocks(manager.dp_rank):
                return False
            if (victim := preemption.for_growth(request, manager.requests)) is None:
                return False
            self.preempt(victim)
        return True

    def preempt(self, request: Request, requester: Request | None = None) -> None:
        """Preempts a request. Any output in flight is dropped, and its full blocks stay cached."""
        self._apply(request, Event.PREEMPTED)
        request.yields_to, request.uncached = requester, None
        request.preemptions += 1
        self.totals.preemptions += 1
        self.preempted[request] = None
        self._release(request)

    def open(self, allocation: Allocation) -> None:
        """Allocates a queued request's blocks in every cache group of one DP rank."""
        request, swaps = allocation.request, self.swaps
        self._leave_queue(request)
        self.active.add(request)
        request.wants_move = request.is_leaving
        allocation.manager.open(request, allocation.start, handed_off=allocation.handed_off)
        if not allocation.handed_off:
            self._take_slot(request)
        self._served += OVERHEAD_TOKENS + allocation.handed_off * (request.uncached or 0)
        if request.preemptions == 0:
            request.cached = allocation.cached
            self.totals.prompt_tokens += len(request.tokens)
            self.totals.reused_tokens += allocation.cached
        # A transfer must not overwrite a block being swapped out, or send one being swapped in.
        sends_prefix = request.params is None and allocation.start.blocks > 0
        last = swaps.last_asked if allocation.handed_off else swaps.last_restore * sends_prefix
        if last > swaps.last_done:
            self._apply(request, Event.HELD_BACK)
            self._held_back.append((last, allocation))
        else:
            self._start(allocation)

    def _take_slot(self, request: Request) -> None:
        request.slot = self._free_slots.pop() if self._free_slots else len(self.batch)
        request.context.epoch += 1
        self.adapters.hold(request)
        self.batch[request] = self._prompts[request] = None

    def _start(self, allocation: Allocation) -> None:
        request = allocation.request
        request.computed = allocation.start.blocks * self.config.block_tokens
        request.in_transfer |= request.params is None
        self._apply(request, Event.RESERVED if allocation.handed_off else Event.ADMITTED)
        self._advance(request, request.computed)

    def _release(self, request: Request) -> None:
        """Frees the slot and blocks of an ended, preempted or withdrawn request, once unpinned."""
        if request.pinned or request.state not in (ENDED, State.PREEMPTED, State.WAITING):
            return
        if request in self.batch:
            self._free_slots.append(request.slot)
            self.adapters.release(request)
        for requests in (self.batch, self.transfers, self.preempted):
            requests.pop(request, None)
        if request.tables:
            self.managers[request.dp_rank].close(request)
            del self.active[request]
        if request.state is State.PREEMPTED:
            request.computed, request.credit = 0, 0.0
            request.wants_move |= request.params is not None and request.prefilled
            self._apply(request, Event.RELEASED)
            insort(self.waiting, request, key=_AGE)
        self._may_admit = True

    # ---- Transfers ----

    def request_transfer(self, allocation: Allocation) -> None:
        request = allocation.request
        self._apply(request, Event.REQUESTED)
        request.in_transfer, request.promised = True, allocation.blocks_needed()
        allocation.manager.expect(request, allocation.start, handed_off=True)
        self.transfers[request] = None

    def granted(self, request: Request) -> None:
        """Records that the prefill worker has started on the request."""
        if request.state is State.REQUESTED:
            self._apply(request, Event.GRANTED)
            self._may_admit = True

    def withdraw(self, request: Request) -> None:
        self._apply(request, Event.WITHDRAWN)
        self.managers[request.dp_rank].forget(request)

    def received(self, request: Request, received: TransferResult) -> None:
        """Records a confirmed hand-off, as a prefix-cache hit that came from elsewhere."""
        if request.state is State.RECEIVING:
            self._apply(request, Event.RECEIVED)
            tokens = request.handoff_tokens
            if not request.prefilled:
                # The sender computed all that it lacked, even what was cached here.
                request.cached = min(received.cached_tokens, tokens)
                # What was read from disk here, the sender may have fetched.
                request.disk_tokens = max(request.disk_tokens, received.disk_tokens)
                request.chunks = min(received.chunks, tokens)
            request.transfer_bytes += received.transfer_bytes
            request.fetched_by_prefill += min(received.fetched_tokens, tokens)
            self._advance(request, tokens)
            self._may_admit = True

    def fetch_over(self, request: Request) -> None:
        """Lets a request be admitted, with whatever its source has added to the cache."""
        request.is_fetching, request.uncached = False, None
        if request.fetched_tokens and request.has_begun:
            self.keep_last_block_local(request)
        self._may_admit = True

    def keep_last_block_local(self, request: Request) -> None:
        """Spares it a hand-off of less than a block, for which prefill would need all the rest."""
        if (params := request.params) is not None and self.config.roles_round_alike:
            local = max(params.local_prefill_tokens, self.config.block_tokens - 1)
            request.params = replace(params, local_prefill_tokens=local)

    def join_batch(self, request: Request) -> None:
        self._apply(request, Event.ADMITTED)
        del self.transfers[request]
        self._take_slot(request)

    def transfer_over(self, request: Request) -> None:
        """Unpins the request's blocks after a transfer, whether it succeeded or not."""
        request.in_transfer = False
        self._release(request)

    # ---- Steps ----

    def plan(
        self, budget: int, brief_tokens: int | None = None, pacer: Pacer | None = None
    ) -> StepPlan:
        """Plans the next step. `brief_tokens` are as many as take a quarter of a second."""
        planner = StepPlanner(self.config, self.managers, budget, brief_tokens or budget, pacer)
        return planner.fill(self.active, gated=self.gate.closed)

    def begin(self, plan: StepPlan) -> SchedulerOutput:
        """Allocates the plan's remaining blocks, and pins its requests."""
        self._steps_in_flight += 1
        self._steps_begun += 1
        # Long prompts come last, where a GPU can give them to another attention kernel.
        by_size = sorted(plan.others, key=lambda request: plan.others[request].size)
        requests = [*plan.plain, *by_size]
        others = [self._begin_work(request, plan.others[request]) for request in by_size]
        seqs = schedule_decodes(plan.plain) + others
        if len(self.managers) > 1:
            requests.sort(key=_DP_RANK)
            seqs.sort(key=_DP_RANK)
        for request in requests:
            request.last_step = self._steps_begun
        if self.config.draft_tokens:
            for request in plan.plain:
                request.drafting.asked = 0
        return SchedulerOutput(requests, seqs, len(plan.plain) + sum(len(c.tokens) for c in others))

    def _begin_work(self, request: Request, work: TokenCounts) -> ScheduledSeq:
        size, drafts, propose = work
        reach = request.computed + request.in_flight + size + drafts + propose
        if reach > request.allocated_tokens:
            grown = self.managers[request.dp_rank].grow(request, reach)
            assert grown
        request.drafting.asked = propose
        self._may_admit |= size > 1  # The next step's prompts can be admitted meanwhile.
        return request.schedule_tokens(size, drafts, propose)

    def layers_done(self, step: SchedulerOutput, layers: int) -> None:
        """Lets the hand-off send a step's first layers while its last ones are computed."""
        for request, seq in zip(step.requests, step.seqs, strict=True):
            if request.params is None:
                request.partial = LayerProgress(seq.end, layers)

    def complete(self, step: SchedulerOutput, outputs: Sequence[SeqOutput]) -> None:
        self.totals.steps += 1
        self.totals.computed_tokens += step.tokens
        for request, seq, output in zip(step.requests, step.seqs, outputs, strict=True):
            if request.state is not RUNNING:
                continue
            if output.error is None:
                self._record(request, seq, output)
            else:
                # The step's KV may be what was wrong, so it is not added to the prefix cache.
                self.end(request, output.error)
        self._unpin(step)

    def abandon(self, step: SchedulerOutput) -> None:
        """Drops a step that failed. Its work will be scheduled again."""
        for request in step.requests:
            request.context.epoch += 1
        self._unpin(step)

    def _unpin(self, step: SchedulerOutput) -> None:
        self._steps_in_flight -= 1
        size = self.config.block_tokens
        # With whole answers reserved, only a sliding-window group has borrowed blocks to free.
        lends = self._has_windows or not self.config.reserve
        for request, seq in zip(step.requests, step.seqs, strict=True):
            request.in_flight -= len(seq.tokens)
            if request.partial.layers:
                request.partial = LayerProgress()
            if request.state is ENDED or request.state is State.PREEMPTED:
                self._release(request)
            elif (
                lends
                and not request.in_flight
                and request.allocated_tokens - request.computed > size
            ):
                self.managers[request.dp_rank].trim(request)
                self._may_admit = True

    def _record(self, request: Request, seq: ScheduledSeq, output: SeqOutput) -> None:
        known = len(request.tokens)
        request.chunks += known == request.initial_length
        if seq.scored:
            request.score(seq.start, output.prompt_logprobs)
        if seq.start + 1 < known or seq.sampling is None:
            self._may_admit = True  # Others may wait for this prompt, or for its blocks.
            self._served += len(seq.tokens)
        if seq.sampling is None:
            self._advance(request, seq.end)
            return
        assert 0 < len(output.tokens) <= 1 + seq.drafts
        if self.config.draft_tokens:
            request.drafting.learn(seq.drafts, output.tokens, seq.propose, output.drafts)
            self.totals.acceptance.count(seq.drafts, len(output.tokens) - 1)
        finish = request.accept(output)
        self.totals.generated_tokens += len(request.tokens) - known
        # The KV of rejected drafts lies beyond this, and will be overwritten.
        self._advance(request, len(request.tokens) - 1)
        if finish is not None:
            self.end(request, finish)

    def _advance(self, request: Request, computed: int) -> None:
        size = self.config.block_tokens
        full_before, request.computed = request.computed // size, computed
        if computed // size > full_before:
            self.extend_hashes(request)
            self.managers[request.dp_rank].advance(request, range(full_before, computed // size))
            self._may_admit |= self._has_windows
        if request.params is None and request.prefilled:
            request.apply(Event.COMPUTED)

    def extend_hashes(self, request: Request) -> None:
        if not self.config.prefix_reuse:
            return
        config, hashes = self.config, request.hashes
        tokens = request.tokens[len(hashes) * config.block_tokens :]
        if request.params is None and config.looks_ahead:
            tokens.append(request.next_token)
        parent = hashes[-1] if hashes else salt_hash(request.salt)
        hashes += block_hashes(parent, tokens, config.block_tokens, looks_ahead=config.looks_ahead)
