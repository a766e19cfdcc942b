"""One life of a worker: the real Worker, with a stand-in for its process and its model's thread.

It starts, drains, crashes and stalls in the order that service/main.py gives those steps.
"""

import asyncio
import ctypes
from collections import Counter

from disagg_api.errors import Code, RequestError
from disagg_worker.core.plan import with_carried
from disagg_worker.core.request import State
from disagg_worker.core.stall import StallDetector
from disagg_worker.handoff.memory import HostMemory
from disagg_worker.service.watchdog import describe
from disagg_worker.service.worker import Identity, LoadedModel, Worker
from tests.simulation import model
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
    def __init__(self, cluster, name, role, address, limits, weights):
        self.process = Process(cluster.world.loop, name)
        self.role = role
        self.address = address
        self.limits = limits
        self.weights = weights
        self.service = Worker(
            Identity(role, name, address, "", 0),
            Dialer(cluster.network, self.process),
            self._crashed,
        )
        # It has crashed or hung, and will exit without being told to.
        self.doomed = False
        self.ending = asyncio.Event()
        self._cluster = cluster
        self._world = cluster.world
        self._model = model.Model(
            model.Weights(weights, cluster.scenario.layers), limits.block_tokens, limits.block_count
        )
        self._pool_address = _address_of(self._model.pool)
        self._failed = False
        self._last_step = None
        self.process.start(self._run())

    @property
    def scheduler(self):
        return self.service.site.engine.scheduler

    # ---- Life ----

    async def _run(self):
        starting = asyncio.create_task(self._start())
        await self.ending.wait()
        starting.cancel()
        if not self._failed:
            await self.service.drain(self._world.span_s(0.001, 2.0))
        if self._failed:
            await self.service.flush()
        self._cluster.exited(self)

    async def _start(self):
        world, fake = self._world, self._model
        if world.faults:
            await asyncio.sleep(world.span_s(0.001, 0.5))  # Loading.
        memory, fingerprint = HostMemory(fake.pool), str(self.weights)
        loaded = LoadedModel(self._launch, self.limits, fake.layout, memory, fingerprint, "", "")
        faults_before = world.faults
        try:
            await self.service.start(
                loaded, Transport(self._cluster.fabric, self.process, self._check_transfer)
            )
        except RequestError as error:
            self.doomed = world.faults > faults_before
            self._crashed(error)
            return
        world.loop.call_soon(self._watch, StallDetector(STALL_LIMIT_S))

    def _crashed(self, error):
        if not self.doomed:
            self._world.violate(Check.BYSTANDERS_UNHARMED, f"{self} crashed", error)
        self._failed = True
        self.ending.set()
        self.service.fail(RequestError(Code.WORKER_LOST, f"the worker crashed: {error}"))

    def _watch(self, detector):
        world, engine = self._world, self.service.site.engine
        if not detector.look(engine.progress, engine.owes_progress):
            world.loop.call_later(detector.interval_s, self._watch, detector)
            return
        report = "; ".join(describe(engine))
        if not self.doomed:
            world.violate(Check.BYSTANDERS_UNHARMED, f"{self} stalled by itself: {report}")
        world.hit(Path.STALL, report)
        self.service.fail(RequestError(Code.WORKER_STALLED, "the worker stalled"))
        world.loop.after(world.span_s(0.001, 15.0), self._cluster.exited, self)

    # ---- The model ----

    def _launch(self, chunks, on_layers):
        self.check_pool()
        if self._last_step is not None and not self._last_step.done():
            self._world.hit(Path.OVERLAP)
        self._last_step = asyncio.create_task(self._run_step(chunks, on_layers, self._last_step))
        return self._last_step

    async def _run_step(self, planned, on_layers, before):
        world, scenario = self._world, self._cluster.scenario
        if before is not None and not before.done():
            await asyncio.wait([before])
        chunks = with_carried(planned, before.result() if before and not before.exception() else ())
        written = [block for chunk in chunks for block in self._blocks_written(chunk)]
        self._check_access(written, "a step", writing=True)
        states = self._model.begin(chunks)
        step_s = scenario.step_s * world.random.uniform(0.5, 1.5)
        if world.strikes(Fault.SLOW_STEP):
            step_s = world.span_s(0.1, SLOWEST_STEP_S)
        self._cluster.on_activity(within_s=step_s + 0.005)
        reports = scenario.reports_layers and self.role == "prefill"
        fateful_layer = world.random.randrange(scenario.layers)
        for layer in range(scenario.layers):
            if reports or layer == 0:
                await asyncio.sleep(step_s / scenario.layers if reports else step_s)
                self._check_access(written, "a step", writing=True)
            if layer == fateful_layer:
                await self._go_wrong(chunks)
            self._model.run_layer(layer, chunks, states)
            if reports:
                on_layers(layer + 1)
        if any(r.state is State.ENDED and r.in_flight for r in self.scheduler.active):
            world.hit(Path.ENDED_IN_STEP)
        return self._model.sample(chunks, states)

    async def _go_wrong(self, chunks):
        world = self._world
        if any(model.POISON in chunk.tokens for chunk in chunks):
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

    def _blocks_written(self, chunk):
        size = self.limits.block_tokens
        return chunk.blocks[chunk.start // size : (chunk.end - 1) // size + 1]

    # ---- Invariants of the pool ----

    def check_pool(self):
        pool = self.scheduler.pool
        holders = Counter(block for request in self.scheduler.active for block in request.blocks)
        if holders != {block: count for block, count in enumerate(pool._holders) if count}:
            self._world.violate(Check.NO_BLOCK_LOST, f"{self} miscounts who holds its blocks")
        everywhere = [*holders, *pool._free, *pool._least_recent_first]
        if sorted(everywhere) != list(range(self.limits.block_count)):
            detail = f"{self} has a block that is not exactly one of held, free and cached"
            self._world.violate(Check.NO_BLOCK_LOST, detail)

    def _check_transfer(self, buffers, writing):
        size, blocks = self._model.layout.block_bytes, []
        for buffer in buffers:
            if buffer.obj is self._model.pool.obj:
                at = _address_of(buffer) - self._pool_address
                blocks += range(at // size, (at + len(buffer) - 1) // size + 1)
        self._check_access(blocks, "a link", writing)
        if blocks and not writing:
            self._cluster.on_activity(within_s=0.002)
        return bool(blocks)

    def _check_access(self, blocks, who, writing):
        pool = self.scheduler.pool
        for block in blocks:
            if not pool._holders[block]:
                detail = f"{who} touches block {block} of {self}, which nobody holds"
                self._world.violate(Check.NO_BLOCK_LOST, detail)
            elif writing and (pool._holders[block] > 1 or block in pool._hash_of):
                detail = f"{who} writes block {block} of {self}, which others may read"
                self._world.violate(Check.BYSTANDERS_UNHARMED, detail)

    def __str__(self):
        return self.process.name


def _address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
