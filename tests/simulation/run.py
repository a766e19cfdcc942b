"""One seed from start to end: traffic under faults, then recovery, then a search for leaks."""

import asyncio
import contextlib
import gc
import logging
from collections import Counter
from typing import NamedTuple
from unittest import mock

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch import sources
from disagg_router.dispatch.retries import MAX_DEATHS
from disagg_router.dispatch.worker import State
from disagg_worker.kv_transfer import receiver
from tests.simulation.client import Client
from tests.simulation.cluster import Cluster
from tests.simulation.crossed import crossed_placement
from tests.simulation.crowd import Crowd
from tests.simulation.events import Fault, Path
from tests.simulation.scenario import fresh_request, pick_scenario
from tests.simulation.world import Check, Violation, World

FAULTY_S = 20.0
# Enough for a poison request to hang three workers with each of its choices.
LONGEST_REQUEST_S = 400.0
# How long anything may take once the faults are over.
SETTLE_S = 60.0
MAX_TURNS = 200_000
# Each fresh request may use up a transfer session that broke while it was idle.
FRESH_REQUESTS = 8


class Result(NamedTuple):
    violation: Violation | None
    hits: Counter


def simulate(seed, trace=None):
    """`trace` is given each line of the run's story."""
    world = World(seed, trace)
    with _surroundings(world), contextlib.ExitStack() as stack:
        run = _Run(world)
        if run.is_crossed:
            stack.enter_context(crossed_placement(world))
        script = world.loop.create_task(run.script())
        script.add_done_callback(lambda _: world.finish())
        try:
            if not world.loop.run(MAX_TURNS):
                world.violate(Check.ENDS_ONCE, "the run spins without end")
        except Exception as error:
            world.violate(Check.BYSTANDERS_UNHARMED, "a callback raised", error)
        if script.done():
            script.result()
        world.loop.dismantle()
    return Result(world.violation, +world.final_hits)


@contextlib.contextmanager
def rare_collections():
    """A run frees little before its end, and a test process may hold all of torch."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(20_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


class _Run:
    def __init__(self, world):
        self._world = world
        self._scenario = pick_scenario(world.random)
        self.is_crossed = self._scenario.is_crossed

    async def script(self):
        world, scenario = self._world, self._scenario
        for line in scenario.describe() if world.trace else ():
            world.note(line)
        self._cluster = Cluster(world, scenario)
        await self._require(self._not_ready, Check.RECOVERS)
        world.rates = scenario.rates
        healing = world.loop.after(FAULTY_S, self._cluster.heal)
        if scenario.is_crowded:
            await Crowd(self._cluster).run()
        for request in scenario.requests:
            await asyncio.sleep(request.gap_s)
            await self._send(request)
        await self._require(self._unanswered, Check.ENDS_ONCE, LONGEST_REQUEST_S)
        healing.cancel()
        self._cluster.heal()
        self._check_poison()
        await self._require(self._not_ready, Check.RECOVERS)
        if world.faults:
            await self._check_fresh_request()
        await self._require(self._still_held, Check.NO_BLOCK_LOST)
        await self._check_shutdown()

    async def _send(self, request):
        routers = self._cluster.routers
        await self._require(
            lambda: not any(r.takes_clients for r in routers) and "no router takes clients",
            Check.RECOVERS,
            FAULTY_S + SETTLE_S,
        )
        router = self._world.random.choice([r for r in routers if r.takes_clients])
        if self._cluster.disks:
            self._cluster.disks.maybe_evict_all(self._cluster.workers)
        self._cluster.clients.append(Client(self._cluster, router, request))
        self._cluster.on_activity(within_s=0.003)

    async def _require(self, complaint, check, limit_s=SETTLE_S):
        """Waits until there is nothing to complain of."""
        started_at = self._world.loop.now
        while text := complaint():
            waited_s = self._world.loop.now - started_at
            if waited_s > limit_s:
                self._world.violate(check, f"after {limit_s:g} s, {text}")
            await asyncio.sleep(0.02 + waited_s / 3)

    def _check_poison(self):
        hits = self._world.hits
        choices = sum(len(r.engine_requests) for r in self._scenario.requests if r.is_poison)
        if self._world.faults == hits[Fault.POISON] > MAX_DEATHS * choices:
            detail = f"{choices} poison sequences killed {hits[Fault.POISON]} workers"
            self._world.violate(Check.BYSTANDERS_UNHARMED, detail)

    async def _check_fresh_request(self):
        for _ in range(FRESH_REQUESTS):
            await self._require(self._not_ready, Check.RECOVERS)
            await self._require(self._still_held, Check.NO_BLOCK_LOST)
            # Again: a poison request that was cancelled may only now have ended its worker.
            await self._require(self._not_ready, Check.RECOVERS)
            decodes = [
                w.service.context.totals for w in self._cluster.workers if w.role == "decode"
            ]
            handoffs, answers = sum(t.handoffs for t in decodes), self._world.hits[Path.ANSWERED]
            await self._send(fresh_request(self._scenario, len(self._cluster.clients)))
            await self._require(self._unanswered, Check.RECOVERS)
            handed_off = sum(t.handoffs for t in decodes) > handoffs or not self._scenario.is_split
            handed_off |= self._scenario.is_pooled  # The router may see no gain in one.
            if handed_off and self._world.hits[Path.ANSWERED] > answers:
                return
        self._world.violate(Check.RECOVERS, "no fresh request is answered through a hand-off")

    async def _check_shutdown(self):
        for router in self._cluster.routers:
            self._world.hits[Path.REPLAY] += router.dispatcher.attempts.migrations
            self._world.hits[Path.MOVED] += router.dispatcher.attempts.moves
            router.running.cancel()
        await self._require(self._still_open, Check.NO_BLOCK_LOST)
        for worker in self._cluster.workers:
            worker.check_pools()
            self._cluster.count_paths(worker)
        if self._world.hits[Path.FETCH_FAILED] and not self._world.faults:
            self._world.violate(Check.BYSTANDERS_UNHARMED, "a fetch failed with no fault")
        living = (process for process in self._world.loop.processes if process.alive)
        for task in (task for process in living for task in process.tasks):
            if task._log_traceback:
                detail = "nobody heard of a task's exception"
                self._world.violate(Check.BYSTANDERS_UNHARMED, detail, task.exception())

    # ---- Complaints ----

    def _unanswered(self):
        return next(
            (f"{c.name} has not ended" for c in self._cluster.clients if not c.is_over), None
        )

    def _not_ready(self):
        workers = self._cluster.workers
        for member in (*workers, *self._cluster.routers):
            if member.process.frozen or not member.process.alive:
                return f"{member} is down"
        for worker in workers:
            if worker.doomed or worker.ending.is_set():
                return f"{worker} has not exited"
            if worker.service.state != pb.WORKER_STATE_READY:
                return f"{worker} is not ready"
        lives = sorted(map(str, workers))
        for router in self._cluster.routers:
            if router.dispatcher.health.state is not State.READY:
                return f"{router} is not ready: {router.dispatcher.health.detail}"
            if sorted(w.info.incarnation for w in router.dispatcher.fleet.workers) != lives:
                return f"{router} has the wrong workers"
        return None

    def _still_held(self):
        for worker in self._cluster.workers:
            load = worker.service.load()
            if load.kv_held or load.requests:
                return f"{worker} has {load.requests} requests and holds {load.kv_held} blocks"
        for router in self._cluster.routers:
            if router.dispatcher.running or router.dispatcher.waiting:
                return f"{router} still has requests"
            if any(worker.loans for worker in router.dispatcher.fleet.workers):
                return f"{router} still counts on a worker's KV"
        return None

    def _still_open(self):
        """With the routers gone, a worker is left with its main task and its engine's."""
        cluster = self._cluster
        for call in cluster.network.unclosed_calls:
            if call.process.alive:
                return f"{call} was never closed"
        if cluster.fabric.open_links or cluster.fabric.handshakes:
            return "a link or a handshake is still open"
        for members, expected in ((cluster.workers, 2), (cluster.routers, 0)):
            for member in members:
                tasks = [t.get_coro().__qualname__ for t in member.process.tasks if not t.done()]
                if len(tasks) != expected:
                    return f"{member} runs {tasks}"
        return None


@contextlib.contextmanager
def _surroundings(world):
    """Sends logs to the trace, and scales the trial transfer and the least fetch to tiny runs."""

    def is_enabled(*_):
        return world.trace is not None

    def log(_, record):
        world.note(f"logs: {record.getMessage()}")

    with (
        mock.patch.object(logging.Logger, "isEnabledFor", is_enabled),
        mock.patch.object(logging.Logger, "handle", log),
        mock.patch.object(receiver, "PAIRING_TRIAL_BYTES", 64),
        mock.patch.object(sources.Sources, "_is_cheaper_to_fetch", return_value=True),
    ):
        yield
