"""Real engines over really loaded models in this process, with their ranks on threads."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from disagg_api.spec.speculation import Speculation
from disagg_worker.core.request import (
    Finish,
    GenerationParams,
    Peer,
    Request,
    State,
    TransferResult,
)
from disagg_worker.core.scheduler_config import CHUNKING, SchedulerConfig
from disagg_worker.core.sequence import SamplingParams
from disagg_worker.core.topology import Topology
from disagg_worker.engine.engine import Engine
from disagg_worker.executor.executor import run_steps, run_swaps
from disagg_worker.executor.offload_startup import load_offloader
from disagg_worker.kv_cache.copy_plan import CopyPlanner
from disagg_worker.kv_cache.rank_mapping import RankMapping
from disagg_worker.loader.kv_cache_config import KVCacheConfig
from disagg_worker.scheduler.scheduler import Scheduler
from tests.model.harness import runner_for, settings_for
from tests.support.handoff import hand_off
from tests.support.models import SMALL_VOCABULARY
from tests.support.ranks import on_ranks

ONE_RANK = Topology()
SETTINGS = {"max_seq_len": 192, "kv_max_tokens": 2048, "max_batch_tokens": 128, "max_batch_size": 8}
_NAN = 0xFF  # In every floating-point format.


class Ranks:
    """A loaded worker's `Passes`. Whatever no pass and no hand-off has written reads as NaN."""

    def __init__(self, target, speculation=None, topology=ONE_RANK, **changes):
        changes = SETTINGS | changes | {"speculation": Speculation(**speculation or {})}
        self.settings = settings_for(target, **changes)
        self._runners = on_ranks(
            topology, lambda shard, peers: runner_for(target, peers, shard=shard, **changes)
        )
        self.leader, self._threads = self._runners[0], ThreadPoolExecutor(topology.ranks)
        self.asynchronous = self.leader.asynchronous
        self.pools = [np.frombuffer(runner.pool_bytes, np.uint8) for runner in self._runners]
        self.wipe()

    def wipe(self):
        for pool in self.pools:
            pool[:] = _NAN

    def launch(self, program, seqs, on_layers=None):
        others = [self._threads.submit(r.launch, program, seqs) for r in self._runners[1:]]
        launched = self.leader.launch(program, seqs, on_layers)
        for other in others:
            other.result()
        return launched


class Worker:
    """An empty engine. `proposed` has the drafts that were made after each history."""

    def __init__(self, ranks, *, chunking="firstCome", **changes):
        ranks.wipe()
        runner, settings, spec = ranks.leader, ranks.settings, ranks.settings.speculation
        limits = SchedulerConfig(
            block_counts=runner.block_counts,
            attention_windows=runner.layout.groups,
            dp_size=runner.layout.topology.dp_size,
            host_blocks=KVCacheConfig(settings, runner.layout).host_blocks,
            block_tokens=runner.layout.block_tokens,
            vocab_size=runner.vocab_size,
            max_seq_len=runner.max_seq_len,
            max_batch_size=settings.max_batch_size,
            max_batch_tokens=settings.max_batch_tokens,
            max_outputs=runner.max_outputs,
            draft_tokens=spec.most_drafts,
            looks_ahead=spec.looks_ahead,
            chunking=CHUNKING[chunking],
        )
        self.ranks, self.scheduler = ranks, Scheduler(replace(limits, **changes))
        self.proposed = {}
        thread, tier = ThreadPoolExecutor(1), load_offloader(runner, settings)
        self._run_step = run_steps(ranks, thread, settings, runner.layout)
        self._changed = asyncio.Event()
        self.engine = Engine(
            self.scheduler,
            self._watched_step,
            self._changed.set,
            run_swaps=tier and run_swaps(tier, thread),
        )

    async def __aenter__(self):
        self._running = asyncio.create_task(self.engine.run())
        self._running.add_done_callback(lambda _: self._changed.set())
        return self

    async def __aexit__(self, kind, *_):
        if kind is None:
            await self._until(lambda: not self.engine.in_step)
            assert self.scheduler.usage.held == 0
            assert not self.scheduler.active
        self._running.cancel()

    async def serve(self, prompt, wanted, prefill=None):
        """Gives the finished request."""
        peer = prefill and Peer("here", "first")
        request = Request(list(prompt), replace(wanted, prefill=peer))
        self.engine.submit(request, lambda _: self._changed.set())
        await self._until(lambda: request.state is not State.WAITING)
        if request.state is State.REQUESTED:
            self.engine.granted(request)
            await self._until(lambda: request.state not in (State.GRANTED, State.SWAPPING))
        if request.state is State.RECEIVING:
            await prefill.compute_for(self, request)
            self.engine.received(request, TransferResult())
            self.engine.transfer_over(request)
        await self._until(lambda: request.state is State.ENDED)
        assert isinstance(request.outcome, Finish), request.outcome
        return request

    async def one_by_one(self, jobs, prefill=None):
        return [await self.serve(*job, prefill) for job in jobs]

    async def all_at_once(self, jobs, prefill=None):
        return await asyncio.gather(*(self.serve(*job, prefill) for job in jobs))

    async def compute_for(self, decode, request):
        *tokens, last = request.tokens
        routes = RankMapping(self.ranks.leader.layout, decode.ranks.leader.layout, request.dp_rank)
        first_tokens = CopyPlanner(routes, request.computed, len(tokens)).first_tokens
        job = Request(tokens, next_token=last, keep_from=first_tokens)
        self.engine.submit(job, lambda _: self._changed.set())
        await self._until(lambda: job.state is State.SENDING)
        sides = (
            (ranks.leader.layout, ranks.leader.block_counts, ranks.pools, each.tables)
            for ranks, each in ((self.ranks, job), (decode.ranks, request))
        )
        hand_off(
            *sides, len(tokens), start=request.computed, dp_size=(job.dp_rank, request.dp_rank)
        )
        self.engine.end(job, Finish.HANDED_OFF)
        self.engine.transfer_over(job)

    def cached_bytes(self, request):
        """The first rank's share of the request's full blocks, in the group that keeps them all."""
        blocks = self.scheduler.managers[request.dp_rank].groups[0].pool.match(request.hashes)
        size = self.ranks.leader.layout.ranks[0].block_bytes[0]
        return [self.ranks.pools[0][block * size :][:size].tobytes() for block in blocks]

    async def _until(self, condition):
        while not condition():
            if self._running.done():
                self._running.result()
            self._changed.clear()
            await self._changed.wait()

    async def _watched_step(self, seqs, on_layers):
        outcomes = await self._run_step(seqs, on_layers)
        for seq, outcome in zip(seqs, outcomes, strict=True):
            known = seq.end - seq.drafts
            if outcome.drafts and known <= len(seq.context.tokens):
                history = (*seq.context.tokens[:known], *outcome.tokens)
                self.proposed[seq.sampling, history] = tuple(outcome.drafts)
        return outcomes


def jobs(count=6, length=40, seed=0):
    """Prompts that part from one another at and around the ends of blocks, greedy and seeded."""
    rng = random.Random(seed)
    shared = rng.choices(range(SMALL_VOCABULARY), k=64)
    made = []
    for index in range(count):
        own = rng.choices(range(SMALL_VOCABULARY), k=rng.randint(1, 20))
        prompt = shared[: (64, 32, 48, 33, 15, 0)[index % 6]] + own
        sampling = SamplingParams(0.7, top_p=0.95, seed=index) if index % 2 else SamplingParams()
        made.append((prompt, GenerationParams(len(prompt) + length, sampling=sampling)))
    return made


def tokens_of(requests):
    return [request.tokens for request in requests]


def accepted_share(requests):
    """Of first drafts."""
    counts = [request.drafting.acceptance for request in requests]
    return sum(sum(c.accepted[:1]) for c in counts) / sum(sum(c.drafted[:1]) for c in counts)
