"""One life of a worker: the real Worker, with a stand-in for its process and its model's thread.

It starts, drains, crashes and stalls in the order that service/main.py gives those steps.
"""

import asyncio
import ctypes
from bisect import bisect_right

from disagg_api.errors import Code, RequestError
from disagg_worker.core.kv_layout import NO_BLOCK
from disagg_worker.core.request import State
from disagg_worker.core.sequence import FinishedStep, SeqOutput
from disagg_worker.kv_transfer.agent import HostMemory, LocalAgent
from disagg_worker.server.watchdog import StallDetector, describe
from disagg_worker.server.worker import Identity, LoadedModel, Worker
from tests.simulation import model, pools
from tests.simulation.events import Fault, Path
from tests.simulation.loop import Process
from tests.simulation.network import Dialer
from tests.simulation.transport import Transport
from tests.simulation.world import Check

STALL_LIMIT_S = 8.0
SLOWEST_STEP_S = 5.0


class PoisonError(Exception):
    """What a kernel raises on a poison request."""


class WorkerProcess:
    def __init__(self, cluster, name, setup, address, weights):
        self.process = Process(cluster.world.loop, name)
        self.setup = setup
        self.role = setup.role
        self.address = address
        self.config = setup.config
        self.weights = weights
        self.service = Worker(
            Identity(setup.role, name, address, "", 0),
            Dialer(cluster.network, self.process),
            self._crashed,
        )
        # It has crashed or hung, and will exit without being told to.
        self.doomed = False
        self.ending = asyncio.Event()
        self._cluster = cluster
        self._world = cluster.world
        self._model = model.Model(
            model.Weights(weights, cluster.scenario.architecture), setup.config, setup.topology
        )
        self._failed = False
        self._last_step = None
        self._finished = FinishedStep()
        # The last step or moves.
        self._last_work = None
        self._spoiled_blocks = []
        self._unmade = []
        self.process.start(self._run())

    @property
    def scheduler(self):
        return self.service.context.engine.scheduler

    # ---- Life ----

    async def _run(self):
        starting = asyncio.create_task(self._start())
        await self.ending.wait()
        starting.cancel()
        if not self._failed:
            await self.service.drain(self._world.span_s(0.001, 2.0), max_limit_s=4.0)
        if self._failed:
            await self.service.flush()
        self._cluster.exited(self)

    async def _start(self):
        world, fake = self._world, self._model
        if world.faults:
            await asyncio.sleep(world.span_s(0.001, 0.5))  # Loading.
        transport = Transport(self._cluster.fabric, self.process, self._check_transfer)
        loaded = LoadedModel(
            run_step=self._launch,
            run_swaps=self._launch_swaps,
            config=self.config,
            layout=fake.layout,
            agents=[LocalAgent(HostMemory(pool), transport) for pool in fake.pools],
            transport=transport.name,
            fingerprint=str(self.weights),
            device="",
            kernels="",
            takes_both_roles=self._cluster.scenario.is_pooled,
            disk=self._cluster.disks and self._cluster.disks.setup_for(self, fake, self._unmade),
        )
        faults_before = world.faults
        try:
            await self.service.start(loaded)
        except RequestError as error:
            self.doomed = world.faults > faults_before
            self._crashed(error)
            return
        self._check_after_each_step()
        world.loop.call_soon(self._watch, StallDetector(STALL_LIMIT_S))

    def _crashed(self, error):
        if not self.doomed:
            self._world.violate(Check.BYSTANDERS_UNHARMED, f"{self} crashed", error)
        self._failed = True
        self.ending.set()
        self.service.fail(RequestError(Code.WORKER_LOST, f"the worker crashed: {error}"))

    def _watch(self, detector):
        world, engine = self._world, self.service.context.engine
        if not detector.poll(engine.progress, engine.owes_progress):
            world.loop.call_later(detector.interval_s, self._watch, detector)
            return
        report = "; ".join(describe(engine))
        if not self.doomed:
            world.violate(Check.BYSTANDERS_UNHARMED, f"{self} stalled by itself: {report}")
        world.hit(Path.STALL, report)
        self.service.fail(RequestError(Code.WORKER_STALLED, "the worker stalled"))
        world.loop.after(world.span_s(0.001, 15.0), self._cluster.exited, self)

    # ---- The model ----

    def _launch(self, seqs, on_layers):
        if any(seq.dp_rank > seqs[0].dp_rank for seq in seqs):
            self._world.hit(Path.SEVERAL_OWNERS)
        if self.role == "prefill" and any(seq.sampling for seq in seqs):
            self._world.hit(Path.PREFILL_DECODES)
        if self.role == "decode" and any(r.params is None for r in self.scheduler.batch):
            self._world.hit(Path.DECODE_PREFILLS)
        if any(NO_BLOCK in table for seq in seqs for table in seq.tables):
            self._world.hit(Path.WINDOW_MOVED)
        if self._last_step is not None and not self._last_step.done():
            self._world.hit(Path.OVERLAP)
        if any(seq.carried and seq.drafts for seq in seqs):
            self._world.hit(Path.CARRIED_DRAFTS)
        step = self._run_step(seqs, on_layers, self._last_work)
        self._last_step = self._last_work = asyncio.create_task(step)
        return self._last_step

    def _launch_swaps(self, swaps):
        self._unmade += swaps
        self._last_work = asyncio.create_task(self._run_swaps(swaps, self._last_work))
        return self._last_work

    async def _run_swaps(self, swaps, ahead):
        world = self._world
        await _end_of(ahead)
        await asyncio.sleep(world.span_s(0.0001, 0.5 if world.strikes(Fault.SLOW_STEP) else 0.05))
        if any(request.state is State.SWAPPING for request in self.scheduler.active):
            world.hit(Path.HELD_BACK)
        self._model.swap(swaps)
        del self._unmade[: len(swaps)]

    async def _run_step(self, planned, on_layers, ahead):
        world, scenario = self._world, self._cluster.scenario
        await _end_of(ahead)
        # As in the real executor, a step that failed leaves nothing to carry.
        seqs, self._finished = self._finished.resolve(planned), FinishedStep()
        touched = pools.blocks_of_step(seqs, self.config)
        self._check_access("a step", *touched)
        states = self._model.begin(seqs)
        step_s = scenario.step_s * world.random.uniform(0.5, 1.5)
        if world.strikes(Fault.SLOW_STEP):
            step_s = world.span_s(0.1, SLOWEST_STEP_S)
        self._cluster.on_activity(within_s=step_s + 0.005)
        reports = scenario.reports_layers and self.role == "prefill"
        layers = scenario.architecture.layers
        fateful_layer = world.random.randrange(layers)
        for layer in range(layers):
            if reports or layer == 0:
                await asyncio.sleep(step_s / layers if reports else step_s)
                self._check_access("a step", *touched)
            if layer == fateful_layer:
                await self._go_wrong(seqs)
            self._model.run_layer(layer, seqs, states)
            if reports:
                on_layers(layer + 1)
        if any(r.state is State.ENDED and r.in_flight for r in self.scheduler.active):
            world.hit(Path.ENDED_IN_STEP)
        outputs = list(map(self._maybe_spoiled, seqs, self._model.finish(seqs, states)))
        self._finished = FinishedStep(seqs, outputs)
        for seq, output in zip(seqs, outputs, strict=True):
            self._count_state_paths(seq, output)
        return outputs

    def _count_state_paths(self, seq, output):
        size, world = self.config.block_tokens, self._world
        for group, window in enumerate(self.config.attention_windows):
            if not window.recurrent:
                continue
            table, full = seq.tables[group], seq.start // size
            if NO_BLOCK in table[full:]:
                world.hit(Path.STATE_SKIPPED)
            if full and pools.shared(self.scheduler, [(seq.dp_rank, group, table[full - 1])]):
                world.hit(Path.STATE_REUSED)
            if output.tokens and (seq.settled + len(output.tokens) - 1) // size < seq.end // size:
                world.hit(Path.STATE_OF_DRAFT)

    def _maybe_spoiled(self, seq, outcome):
        if seq.sampling is None or not self._world.strikes(Fault.NOT_FINITE):
            return outcome
        self._model.spoil(seq)
        self._spoiled_blocks += pools.blocks_of_step([seq], self.config)[1]
        self._cluster.spoiled_seeds.add(seq.sampling.seed)
        return SeqOutput(error=RequestError(Code.INTERNAL, "the logits are not finite"))

    async def _go_wrong(self, seqs):
        world = self._world
        if any(model.POISON in seq.tokens for seq in seqs):
            world.hit(Fault.POISON)
            await world.random.choice([self._hang, self._raise, self._segfault])()
            await self._raise()
        if self.process is world.spared:
            return
        if world.strikes(Fault.OUT_OF_MEMORY):
            raise MemoryError
        if world.strikes(Fault.HUNG_STEP):
            await self._hang()

    async def _hang(self):
        """It may come back, but only when the worker has been given up."""
        self._doom()
        while self.service.detail != "the worker stalled":
            await asyncio.sleep(STALL_LIMIT_S)

    async def _raise(self):
        self._doom()
        raise PoisonError

    async def _segfault(self):
        self._cluster.exited(self)
        await asyncio.sleep(0)

    def _doom(self):
        self.doomed = True
        self._cluster.went_down(self)

    # ---- Invariants of the pools ----

    def _check_after_each_step(self):
        """Before the next one begins, and pins the same requests again."""
        let_go, withdraw = self.scheduler._unpin, self.scheduler.withdraw

        def let_go_and_check(step):
            let_go(step)
            self.check_pools()
            if pools.shared(self.scheduler, self._spoiled_blocks):
                self._world.violate(
                    Check.BYSTANDERS_UNHARMED, f"{self} offers spoiled KV for reuse"
                )
            self._spoiled_blocks.clear()

        def withdraw_and_count(request):
            self._world.hit(Path.WITHDRAWN)
            withdraw(request)

        def lend_and_count(*args):
            restored = self.scheduler.swaps.restored_blocks
            if (copy := lend(*args)) is None:
                self._world.hit(Path.FETCH_STALE)
            if self.scheduler.swaps.restored_blocks > restored:
                self._world.hit(Path.LENT_FROM_HOST)
            self.check_pools()
            return copy

        lend, self.scheduler.sharing.lend = self.scheduler.sharing.lend, lend_and_count
        self.scheduler._unpin, self.scheduler.withdraw = let_go_and_check, withdraw_and_count

    def check_pools(self):
        if complaint := pools.miscounted(self.scheduler) or pools.hoarded(self.scheduler):
            self._world.violate(Check.NO_BLOCK_LOST, f"{self} {complaint}")

    def _check_transfer(self, buffers, writing):
        blocks = [block for buffer in buffers for block in self._blocks_under(buffer)]
        self._check_access("a link", *(((), blocks) if writing else (blocks, ())))
        unmade = [*self._unmade, *self.scheduler.swaps.unlaunched]
        if complaint := pools.unmoved(unmade, blocks, writing):
            self._world.violate(Check.BYSTANDERS_UNHARMED, f"in {self}, a link {complaint}")
        if blocks and not writing:
            self._cluster.on_activity(within_s=0.002)
        return bool(blocks)

    def _blocks_under(self, buffer):
        fake = self._model
        for shard, pool in zip(self.setup.topology.shards, fake.pools, strict=True):
            if buffer.obj is pool.obj:
                at, offsets = (
                    _address_of(buffer) - _address_of(pool),
                    fake.group_offsets[shard.rank],
                )
                group = bisect_right(offsets, at) - 1
                at, size = at - offsets[group], fake.layout.ranks[shard.rank].block_bytes[group]
                for block in range(at // size, (at + len(buffer) - 1) // size + 1):
                    yield shard.dp_rank, group, block

    def _check_access(self, who, read, written):
        if complaint := pools.unheld(self.scheduler, [*read, *written]):
            self._world.violate(Check.NO_BLOCK_LOST, f"in {self}, {who} {complaint}")
        elif complaint := pools.shared(self.scheduler, written):
            self._world.violate(Check.BYSTANDERS_UNHARMED, f"in {self}, {who} {complaint}")

    def __str__(self):
        return self.process.name


async def _end_of(task):
    if task is not None and not task.done():
        await asyncio.wait([task])


def _address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
