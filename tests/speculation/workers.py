"""Real engines over really loaded models in this process, with their ranks on threads."""

import asyncio
import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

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
from disagg_worker.core.sequence import FinishedStep, SamplingParams
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.engine.engine import Engine
from disagg_worker.executor import gpu_startup, startup
from disagg_worker.executor.device import InterpreterDevice
from disagg_worker.executor.executor import Executor
from disagg_worker.executor.startup import load_offloader
from disagg_worker.kv_cache.copy_plan import CopyPlanner
from disagg_worker.kv_cache.rank_mapping import RankMapping
from disagg_worker.loader.memory_budget import KVCacheConfig
from disagg_worker.ops.backend import Backend
from disagg_worker.scheduler.scheduler import Scheduler
from tests.model.harness import runner_for, settings_for
from tests.support.handoff import hand_off
from tests.support.models import SMALL_VOCABULARY
from tests.support.ranks import on_ranks

ONE_RANK = Topology()
SETTINGS = {"max_seq_len": 192, "kv_max_tokens": 2048, "max_batch_tokens": 128, "max_batch_size": 8}
_NAN = 0xFF  # In every floating-point format.


class Ranks:
    """A loaded worker, in place of its leader's followers. Whatever no pass and no hand-off has
    written reads as NaN. With `gpu`, it has the GPU's runner, over torch's own operations."""

    guard = contextlib.nullcontext

    def __init__(self, target, speculation=None, topology=ONE_RANK, *, gpu=False, **changes):
        changes = SETTINGS | changes | {"speculation": Speculation(**speculation or {})}
        changes |= {"kernels": "triton", "graph_sizes": (2, 4)} if gpu else {}
        self.settings = settings_for(target, shard=Shard(topology), **changes)
        with over_torch():
            self._runners = on_ranks(
                topology, lambda shard, peers: runner_for(target, peers, shard=shard, **changes)
            )
        self.leader, *self._followers = self._runners
        self._threads = [ThreadPoolExecutor(1) for _ in self._followers]
        self.pools = [np.asarray(runner.pool_bytes) for runner in self._runners]
        self.wipe()

    def wipe(self):
        for pool in self.pools:
            pool[:] = _NAN

    def announce(self, message):
        pairs = zip(self._threads, self._followers, strict=True) if message.seqs else ()
        others = [thread.submit(r.follow, message.mode, message.seqs) for thread, r in pairs]
        return lambda: [other.result() for other in others]


@contextlib.contextmanager
def over_torch():
    with (
        mock.patch.object(startup, "_prepare_triton"),
        mock.patch.object(gpu_startup, "TritonKernels", Backend),
        mock.patch.object(gpu_startup, "check_copies"),
        mock.patch.object(gpu_startup, "libraries_for", return_value=[]),
        mock.patch.object(gpu_startup, "open_device", return_value=_Device()),
    ):
        yield


class _Device(InterpreterDevice):
    def stream(self):
        stream = super().stream()
        stream.current = contextlib.nullcontext  # Its lock would keep the ranks from each other.
        return stream


class Worker:
    """An empty engine. `proposed` has the drafts that were made after each history."""

    def __init__(self, ranks, *, chunking="firstCome", prepare=None, **changes):
        ranks.wipe()
        runner, settings, spec = ranks.leader, ranks.settings, ranks.settings.speculation
        config = SchedulerConfig(
            block_counts=runner.sizing.block_counts,
            attention_windows=runner.sizing.layout.groups,
            dp_size=runner.sizing.layout.topology.dp_size,
            host_blocks=KVCacheConfig(settings, runner.sizing.layout).host_blocks,
            block_tokens=runner.sizing.layout.block_tokens,
            vocab_size=runner.sizing.architecture.vocab_size,
            max_seq_len=runner.sizing.max_seq_len,
            max_batch_size=settings.max_batch_size,
            max_batch_tokens=settings.max_batch_tokens,
            max_outputs=runner.sizing.max_outputs,
            draft_tokens=spec.most_drafts,
            drafts_on_host=spec.method == "ngram",
            looks_ahead=spec.looks_ahead,
            chunking=CHUNKING[chunking],
        )
        self.ranks, self.scheduler = ranks, Scheduler(replace(config, **changes))
        self.proposed, self._last = {}, FinishedStep()
        offloader = load_offloader(runner, settings)
        executor = Executor(runner, settings, ThreadPoolExecutor(1), ranks, offloader)
        self._run_step = executor.run_step
        self._changed = asyncio.Event()
        self.engine = Engine(
            self.scheduler,
            self._watched_step,
            self._changed.set,
            prepare,
            run_swaps=executor.run_swaps,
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
        routes = RankMapping(
            self.ranks.leader.sizing.layout, decode.ranks.leader.sizing.layout, request.dp_rank
        )
        first_tokens = CopyPlanner(routes, request.computed, len(tokens)).first_tokens
        job = Request(tokens, next_token=last, keep_from=first_tokens)
        self.engine.submit(job, lambda _: self._changed.set())
        await self._until(lambda: job.state is State.SENDING)
        sides = (
            (ranks.leader.sizing.layout, ranks.leader.sizing.block_counts, ranks.pools, each.tables)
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
        size = self.ranks.leader.sizing.layout.ranks[0].block_bytes[0]
        return [self.ranks.pools[0][block * size :][:size].tobytes() for block in blocks]

    async def _until(self, condition):
        while not condition():
            if self._running.done():
                self._running.result()
            self._changed.clear()
            await self._changed.wait()

    async def _watched_step(self, seqs, on_layers):
        outputs = await self._run_step(seqs, on_layers)
        self._last = FinishedStep(self._last.resolve(seqs), outputs)
        for seq, outcome in zip(*self._last, strict=True):
            if outcome.drafts:
                history = (*seq.history(0, seq.settled), *outcome.tokens)
                self.proposed[seq.sampling, history] = tuple(outcome.drafts)
        return outputs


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
