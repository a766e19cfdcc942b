"""Bugs planted in the real code on purpose, to show that the simulator would find their like.

Each takes the function that it replaces as its first argument.
"""

import asyncio
import copy
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

from disagg_api import blocks
from disagg_router.dispatch import fair_queue, placement, retries
from disagg_router.dispatch.attempts import Attempts
from disagg_router.dispatch.fair_queue import FairQueue
from disagg_router.dispatch.generation import Generation
from disagg_router.dispatch.moves import Moves
from disagg_worker.core.kv_layout import NO_BLOCK
from disagg_worker.core.request import Finish, Request, State
from disagg_worker.core.sequence import FinishedStep
from disagg_worker.engine.engine import Engine
from disagg_worker.kv_cache.copy_plan import CopyPlanner
from disagg_worker.kv_cache.groups import KVCacheGroup, WindowedKVCacheGroup
from disagg_worker.kv_cache.manager import KVCacheManager
from disagg_worker.kv_cache.offload import SwapQueue
from disagg_worker.kv_cache.recurrent import RecurrentStateGroup
from disagg_worker.kv_transfer import sender
from disagg_worker.kv_transfer.fetcher import Fetcher
from disagg_worker.kv_transfer.receiver import Receiver
from disagg_worker.kv_transfer.session import KVTransferSession
from disagg_worker.scheduler import admission
from disagg_worker.scheduler.scheduler import Scheduler
from disagg_worker.scheduler.sharing import Sharing
from tests.simulation.events import Fault
from tests.simulation.world import Check


class Bug(NamedTuple):
    target: object
    attribute: str
    replacement: Callable
    # The check that must catch it.
    check: Check
    # Faults, and traits of a scenario, that bring it out. A search passes over seeds without them.
    needs: tuple[Fault | Callable, ...]
    # One that caught it. A search starts there, and goes on if a change has moved the catch.
    seed: int

    def may_show_in(self, scenario):
        return all(
            need(scenario) if callable(need) else need in scenario.rates for need in self.needs
        )

    def planted(self):
        real = getattr(self.target, self.attribute)

        def buggy(*args, **kwargs):
            return self.replacement(real, *args, **kwargs)

        return mock.patch.object(self.target, self.attribute, buggy)


BUGS = {}


def plant(target, attribute, check, *needs, seed=0):
    def register(replacement):
        BUGS[replacement.__name__] = Bug(target, attribute, replacement, check, needs, seed)
        return replacement

    return register


def split(scenario):
    return scenario.is_split


def crossed(scenario):
    return scenario.is_crossed


def windows(scenario):
    return any(
        attention_window.window for attention_window in scenario.architecture.attention_windows
    )


def mixed_caches(scenario):
    return len(set(scenario.architecture.attention_windows)) > 1


def recurrent(scenario):
    return scenario.architecture.state_tokens is not None


def drafts(scenario):
    return scenario.architecture.drafter is not None


def head(scenario):
    return scenario.architecture.has_head


def dp_size(scenario):
    return any(worker.config.dp_size > 1 for worker in scenario.workers)


def host_tier(scenario):
    return any(worker.config.host_blocks for worker in scenario.workers)


def crowded(scenario):
    return scenario.is_crowded


def sharing(scenario):
    decodes = [worker for worker in scenario.workers if worker.role == "decode"]
    return len(decodes) > 1 and all(worker.config.prefix_reuse for worker in scenario.workers)


def small_prefill_blocks(scenario):
    first, last = scenario.workers[0], scenario.workers[-1]
    return last.role == "prefill" and last.config.block_tokens < first.config.block_tokens


# ---- Blocks ----


@plant(Scheduler, "end", Check.NO_BLOCK_LOST, Fault.CANCEL, Fault.SLOW_LINK, split, seed=143)
def receiver_frees_blocks_mid_transfer(end, self, request, outcome):
    if request.state is State.RECEIVING:
        request.in_transfer = False
    end(self, request, outcome)


@plant(Scheduler, "end", Check.NO_BLOCK_LOST, Fault.SLOW_LINK, split, seed=335)
def sender_frees_blocks_mid_transfer(end, self, request, outcome):
    if request.params is None:
        request.in_transfer = False
    end(self, request, outcome)


@plant(KVTransferSession, "close", Check.NO_BLOCK_LOST, Fault.SLOW_LINK, split, seed=335)
async def receiver_does_not_wait_for_its_link_to_close(close, self):
    asyncio.get_running_loop().create_task(close(self))


@plant(Scheduler, "end", Check.NO_BLOCK_LOST, seed=4)
def blocks_are_released_during_a_step(end, self, request, outcome):
    in_flight, request.in_flight = request.in_flight, 0
    end(self, request, outcome)
    request.in_flight = in_flight


@plant(Scheduler, "_start", Check.BYSTANDERS_UNHARMED, split, seed=2)
def blocks_are_published_before_sent(start, self, allocation):
    start(self, allocation)
    if allocation.handed_off:
        request = allocation.request
        KVCacheGroup.advance(allocation.manager.groups[0], request, range(len(request.tables[0])))


@plant(Engine, "transfer_over", Check.NO_BLOCK_LOST, Fault.CANCEL, seed=12)
def cancel_during_a_transfer_leaks_its_blocks(transfer_over, self, request):
    if request.outcome is not Finish.CANCELLED:
        transfer_over(self, request)


@plant(blocks, "block_hash", Check.RIGHT_OR_REFUSED, seed=5)
def block_hash_leaves_out_its_parent(block_hash, parent, tokens):
    return block_hash(b"", tokens)


@plant(Engine, "_out_of_memory", Check.RIGHT_OR_REFUSED, Fault.OUT_OF_MEMORY, seed=23)
def step_that_ran_out_of_memory_counts_as_done(out_of_memory, self, step, error):
    for request, seq in zip(step.requests, step.seqs, strict=True):
        if request.state is State.RUNNING and seq.sampling is None:
            self.scheduler._advance(request, seq.end)
    out_of_memory(self, step, error)


# ---- The host tier ----


@plant(SwapQueue, "take", Check.RIGHT_OR_REFUSED, host_tier, seed=20)
def evicted_block_is_not_saved(take, self):
    return [swap._replace(blocks=[], slots=[]) if swap.to_host else swap for swap in take(self)]


@plant(Engine, "_launch", Check.RIGHT_OR_REFUSED, host_tier, seed=20)
def moves_are_made_after_their_step(launch, self):
    with mock.patch.object(self, "_launch_swaps"):
        return launch(self)


@plant(Scheduler, "open", Check.BYSTANDERS_UNHARMED, host_tier, split, seed=226)
def hand_off_does_not_wait_for_moves(open_request, self, allocation):
    with mock.patch.object(self.swaps, "last_done", math.inf):
        open_request(self, allocation)


# ---- Overlapped steps ----


@plant(Scheduler, "_take_slot", Check.RIGHT_OR_REFUSED, seed=2)
def two_requests_share_a_slot(take_slot, self, request):
    take_slot(self, request)
    request.slot //= 2


@plant(FinishedStep, "_resolved", Check.RIGHT_OR_REFUSED, head, seed=23)
def carried_sequence_starts_as_if_all_drafts_were_accepted(resolved, self, seq, index):
    return dataclasses.replace(resolved(self, seq, index), start=seq.start)


@plant(Engine, "_process_output", Check.RIGHT_OR_REFUSED, Fault.OUT_OF_MEMORY, seed=698)
def step_planned_on_a_failed_one_counts(land, self, launched):
    launched.void = False
    land(self, launched)


@plant(Scheduler, "_unpin", Check.NO_BLOCK_LOST, seed=13)
def blocks_are_released_while_a_second_step_runs(abandon, self, step):
    abandon(self, step)
    for request in step.requests:
        if request.state is State.ENDED and request.tables and not request.in_transfer:
            with mock.patch.object(request, "in_flight", 0):
                self._release(request)


# ---- Windows and owners ----


@plant(WindowedKVCacheGroup, "advance", Check.NO_BLOCK_LOST, windows, seed=6)
def window_moves_on_under_a_running_step(advance, self, request, filled):
    with mock.patch.object(request, "computed", request.computed + request.in_flight):
        advance(self, request, filled)


@plant(WindowedKVCacheGroup, "advance", Check.NO_BLOCK_LOST, windows, seed=5)
def blocks_behind_the_window_are_kept(advance, self, request, filled):
    KVCacheGroup.advance(self, request, filled)


@plant(WindowedKVCacheGroup, "close", Check.NO_BLOCK_LOST, windows, seed=5)
def claim_outlives_its_request(close, self, request):
    KVCacheGroup.close(self, request)


@plant(Scheduler, "add", Check.BYSTANDERS_UNHARMED, windows, small_prefill_blocks, seed=618)
def sender_keeps_only_its_own_window(add, self, request):
    request.keep_from = ()
    add(self, request)


@plant(KVCacheManager, "longest_prefix", Check.RIGHT_OR_REFUSED, mixed_caches, seed=90)
def prefix_is_reused_without_its_window(longest_prefix, self, request, handed_off):
    with mock.patch.object(self, "groups", self.groups[:1]):
        return longest_prefix(self, request, handed_off=handed_off)


@plant(Request, "schedule_tokens", Check.NO_BLOCK_LOST, dp_size, seed=112)
def chunk_runs_in_the_first_owner_s_pool(schedule_tokens, self, *sizes):
    return dataclasses.replace(schedule_tokens(self, *sizes), dp_rank=0)


# ---- Drafts and logits ----


@plant(KVCacheGroup, "trim", Check.NO_BLOCK_LOST, drafts, seed=8)
def rejected_drafts_keep_their_blocks(trim, self, request):
    pass


@plant(Scheduler, "begin", Check.NO_BLOCK_LOST, drafts, seed=3)
def proposals_have_no_blocks(begin, self, plan):
    others = {request: work._replace(propose=0) for request, work in plan.others.items()}
    step = begin(self, dataclasses.replace(plan, others=others))
    for request, seq in zip(step.requests, step.seqs, strict=True):
        if request in others:
            seq.propose = plan.others[request].propose
    return step


@plant(blocks, "block_hash", Check.RIGHT_OR_REFUSED, head, seed=23)
def block_hash_does_not_look_ahead(block_hash, parent, tokens):
    # Blocks have a power of two of tokens, so one of 3, 5 or 9 has the next one too.
    return block_hash(parent, tokens[:-1] if len(tokens) in (3, 5, 9) else tokens)


@plant(Request, "accept", Check.RIGHT_OR_REFUSED, drafts, seed=34)
def accepted_drafts_run_past_a_stop_token(accept, self, outcome):
    self.tokens += outcome.tokens[:-1]
    return accept(self, outcome._replace(tokens=outcome.tokens[-1:]))


@plant(Scheduler, "complete", Check.BYSTANDERS_UNHARMED, Fault.NOT_FINITE, seed=81)
def spoiled_blocks_are_published(complete, self, step, outputs):
    for request, seq, outcome in zip(step.requests, step.seqs, outputs, strict=True):
        if outcome.error and request.state is State.RUNNING:
            self._advance(request, seq.end - seq.drafts)
    complete(self, step, outputs)


# ---- Recurrent state ----


@plant(Scheduler, "_record", Check.BYSTANDERS_UNHARMED, recurrent, drafts, seed=8)
def rejected_draft_s_state_is_committed(record, self, request, seq, output):
    """It takes every block that the step filled for final, without asking what was accepted."""
    record(self, request, seq, output)
    if len(output.tokens) <= seq.drafts and request.tables:
        self.extend_hashes(request)
        for group in self.managers[request.dp_rank].groups:
            if isinstance(group, RecurrentStateGroup):
                group._publish(request, seq.end // self.config.block_tokens - 1)


@plant(RecurrentStateGroup, "trim", Check.NO_BLOCK_LOST, recurrent, Fault.OUT_OF_MEMORY, seed=1463)
def retry_keeps_the_gaps_of_the_step_that_failed(trim, self, request):
    if NO_BLOCK not in request.tables[self._index][request.computed // self._size :]:
        trim(self, request)


@plant(CopyPlanner, "_pieces", Check.RIGHT_OR_REFUSED, recurrent, split, seed=8)
def hand_off_leaves_out_the_state(pieces, self, region, group, slices, sides):
    return pieces(self, region, group, [each for each in slices if not each.is_state], sides)


# ---- The hand-off ----


@plant(CopyPlanner, "_units", Check.RIGHT_OR_REFUSED, seed=1)
def copy_offset_ignores_the_slot_in_the_block(units, *args):
    found = units(*args)
    return found._replace(places=0 * found.places)


@plant(Receiver, "_open", Check.RECOVERS, seed=15)
async def failed_transfer_session_bans_its_peer(open_transfer_session, self, peer, *args):
    if self._context.totals.failures:
        peer = dataclasses.replace(peer, address="nowhere:1")
    return await open_transfer_session(self, peer, *args)


@plant(sender, "_checked_job", Check.BYSTANDERS_UNHARMED, Fault.UNKNOWN, seed=164)
def sender_asserts_on_what_its_peer_says(checked_job, call, *args):
    assert call.HasField("request")
    return checked_job(call, *args)


@plant(Scheduler, "layers_done", Check.RIGHT_OR_REFUSED, seed=7)
def layer_is_sent_before_it_is_done(layers_done, self, step, layers):
    layers_done(self, step, layers + 1)


@plant(Receiver, "_drop_if_idle", Check.NO_BLOCK_LOST, seed=44)
def idle_transfer_session_that_broke_is_never_closed(drop_if_idle, self, session):
    with mock.patch.object(self._background, "start", lambda closing: closing.close()):
        drop_if_idle(self, session)


@plant(admission.Admission, "_passes", Check.BYSTANDERS_UNHARMED, crossed, seed=329)
def two_pools_wait_for_each_other(passes, self, request):
    return False


@plant(Scheduler, "_is_queue_full_for", Check.BYSTANDERS_UNHARMED, crossed, seed=379)
def two_full_queues_wait_for_each_other(is_queue_full_for, self, request):
    return len(self.waiting) >= self.config.max_waiting


# ---- Fetches from peers, and moves ----


@plant(sender._Loan, "_send", Check.NO_BLOCK_LOST, sharing, seed=16)
async def lender_does_not_hold_its_blocks(send, self, *args):
    scheduler, held = self._context.engine.scheduler, self._request
    self._request = copy.copy(held)
    if held.tables:
        scheduler.managers[held.dp_rank].close(held)
        del scheduler.active[held]
    await send(self, *args)


@plant(Engine, "end", Check.NO_BLOCK_LOST, sharing, Fault.SLOW_LINK, seed=1790)
def fetch_frees_blocks_before_its_links_close(end, self, request, outcome):
    if request.state is State.COPYING:
        request.in_transfer = False
    end(self, request, outcome)


@plant(Engine, "end", Check.RIGHT_OR_REFUSED, sharing, seed=52)
def failed_fetch_is_cached(end, self, request, outcome):
    if request.state is State.COPYING:
        self.scheduler.sharing.arrived(request)
    end(self, request, outcome)


@plant(Sharing, "swapped", Check.BYSTANDERS_UNHARMED, sharing, host_tier, seed=450)
def fetch_does_not_wait_for_the_host_tier(swapped, self, last_done):
    swapped(self, math.inf)


@plant(Sharing, "lend", Check.BYSTANDERS_UNHARMED, sharing, windows, seed=542)
def lender_holds_only_its_own_window(lend, self, wanted, least, unit, first_tokens, on_ready):
    return lend(self, wanted, least, unit, lambda _: (), on_ready)


@plant(Scheduler, "fetch_over", Check.BYSTANDERS_UNHARMED, sharing, seed=63)
def request_waits_on_after_a_failed_fetch(fetch_over, self, request):
    if request.fetched_tokens:
        fetch_over(self, request)


@plant(Fetcher, "_keep", Check.NO_BLOCK_LOST, sharing, seed=21)
def idle_fetch_session_is_never_closed(keep, self, session):
    pass


@plant(Moves, "set_wanted", Check.BYSTANDERS_UNHARMED, sharing, seed=92)
def ended_attempt_is_moved(set_wanted, self, attempt, is_wanted):
    if is_wanted:
        set_wanted(self, attempt, is_wanted=True)


@plant(Moves, "settled", Check.NO_BLOCK_LOST, sharing, Fault.CANCEL, seed=156)
def answer_that_ends_in_mid_move_keeps_its_worker(settled, self, generation):
    if generation.records and generation.records[-1].stats.HasField("prefill_s"):
        settled(self, generation)


# ---- Migration ----


@plant(Generation, "to_submit", Check.RIGHT_OR_REFUSED, seed=54)
def replay_repeats_a_token(to_submit, self):
    submit = to_submit(self)
    if self.tokens:
        del submit.token_ids[-1]
    return submit


@plant(placement, "fits", Check.RIGHT_OR_REFUSED, Fault.NEW_MODEL, seed=102)
def answer_migrates_across_fingerprints(fits, decode, generation):
    return fits(decode, dataclasses.replace(generation, fingerprint=""))


@plant(Generation, "implied_finish", Check.RIGHT_OR_REFUSED, seed=18)
def cut_off_answer_is_served_as_finished(implied_finish, self):
    return implied_finish(dataclasses.replace(self, max_tokens=1))


@plant(retries, "_is_cleared", Check.BYSTANDERS_UNHARMED, Fault.CUT_SESSION, seed=332)
def cut_connection_counts_as_a_death(is_cleared, suspect, now):
    return False


@plant(Attempts, "check_heartbeats", Check.ENDS_ONCE, Fault.LOST_END, seed=171)
def lost_output_is_awaited_for_ever(check_heartbeats, self, now):
    pass


# ---- Fairness ----


@plant(FairQueue, "head", Check.FAIR, crowded, seed=6)
def router_serves_first_come_first(head, self):
    queues = self._queues.values()
    firsts = (queue.first_of(request) for queue in queues for request in queue.choices)
    return min(firsts, key=lambda generation: generation.number, default=None)


@plant(FairQueue, "remove", Check.NONE_STARVES, crowded, seed=70)
def router_s_queue_does_not_age(remove, self, generation):
    with mock.patch.object(fair_queue, "AGEING_RATE", 0):
        remove(self, generation)


@plant(admission, "fair_order", Check.NONE_STARVES, crowded, seed=754)
def worker_s_queue_does_not_age(fair_order, prompts, held, served):
    return fair_order(prompts, held, 0)
