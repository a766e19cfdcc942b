"""The processes of a run: what strikes them down, and the supervisor that brings them back."""

import functools
import itertools

from disagg_router.discovery import Endpoint
from tests.simulation.disk import Disks
from tests.simulation.events import Fault, Path
from tests.simulation.network import KEEPALIVE_S, Network
from tests.simulation.router_process import RouterProcess
from tests.simulation.tampering import tamper
from tests.simulation.transport import Fabric
from tests.simulation.worker_process import WorkerProcess

LONGEST_FREEZE_S = 15.0
LONGEST_RESTART_S = 8.0


class Cluster:
    def __init__(self, world, scenario):
        self.world = world
        self.scenario = scenario
        self.network = Network(world, functools.partial(tamper, world))
        self.fabric = Fabric(world)
        self.disks = scenario.disk and Disks(world, scenario.disk)
        self.endpoints = frozenset()
        # For each life of a worker that has died, hung or long been frozen: when it last did.
        self.down_at = {}
        self.newest_weights = 0
        # Of the requests that have had logits that were not finite.
        self.spoiled_seeds = set()
        # Those that every worker must have in the end.
        self._final_weights = None
        self._lives = itertools.count(1)
        self.clients = []
        self.routers = []
        self.workers = []
        self.workers += [self._start_worker(setup, 0) for setup in scenario.workers]
        self.routers += [self._start_router() for _ in range(scenario.routers)]
        self.first_decodes = [
            str(w) for w in self.workers if w.role == "decode" or scenario.is_pooled
        ]
        self._publish()
        if scenario.spares_one:
            world.spared = self.workers[0].process
        worker_faults = {
            Fault.KILL: self.exited,
            Fault.POWER_LOSS: functools.partial(self.exited, silently=True),
            Fault.FREEZE: self._freeze,
            Fault.DRAIN: self._drain,
        }
        router_faults = {Fault.FREEZE_ROUTER: self._freeze, Fault.KILL_ROUTER: self._kill_router}
        self._blows = [
            (fault, blow, victims)
            for faults, victims in ((worker_faults, self.workers), (router_faults, self.routers))
            for fault, blow in faults.items()
            if fault in scenario.rates
        ]

    # ---- Faults ----

    def on_activity(self, within_s):
        """Blows fall during a request, a step or a transfer, when there is most to break."""
        world = self.world
        if world.chance(world.rates.get(Fault.CANCEL, 0)):
            world.loop.after(world.random.random() * within_s, self._lose_a_client)
        for fault, blow, victims in self._blows:
            if world.chance(world.rates.get(fault, 0)):
                delay_s = world.random.random() * within_s
                world.loop.after(delay_s, self._strike, fault, blow, victims)

    def _lose_a_client(self):
        present = [client for client in self.clients if not client.is_over]
        if self.world.rates and present:
            client = self.world.random.choice(present)
            self.world.hit(Fault.CANCEL, client.name)
            client.leave()

    def _strike(self, fault, blow, victims):
        victim = self.world.random.choice(victims)
        if self.world.rates and victim.process.alive and victim.process is not self.world.spared:
            self.world.hit(fault, victim)
            blow(victim)

    def _freeze(self, victim):
        if victim.process.frozen:
            return
        victim.process.frozen = True
        self.network.fell_silent(victim.process)
        freeze_s = self.world.random.choice([0.1, 4, LONGEST_FREEZE_S]) * self.world.random.random()
        if freeze_s >= KEEPALIVE_S[0] and victim in self.workers:
            self.went_down(victim, freeze_s)
        self.world.loop.after(freeze_s, self._thaw, victim.process)

    def _thaw(self, process):
        if process.alive:
            self.world.note(f"{process.name} thaws")
            process.thaw()

    def _drain(self, worker):
        worker.ending.set()
        if self.world.strikes(Fault.NEW_ADDRESS, worker):
            self._replace(worker, address=None)

    def _kill_router(self, router):
        self._remove(router.process, silently=False)
        self.world.loop.after(self.world.span_s(0.01, 1.0), self._restart_router, router)

    def heal(self):
        """No more faults. A rollout is finished, or undone if it cannot include every worker."""
        self.world.rates = {}
        if self.disks:
            self.disks.is_healed = True
        self._final_weights = 0 if self.world.spared else self.newest_weights
        for worker in self.workers:
            if worker.weights != self._final_weights:
                worker.ending.set()

    # ---- The supervisor ----

    def went_down(self, worker, for_s=0.0):
        self.down_at[worker] = self.world.loop.now + for_s

    def exited(self, worker, silently=False):
        if not worker.process.alive:
            return
        self.world.note(f"{worker} exits")
        self.went_down(worker)
        self.count_paths(worker)
        self._remove(worker.process, silently)
        if not silently:
            del self.network.listeners[worker.address]
        self.world.loop.after(self.world.span_s(0.01, LONGEST_RESTART_S), self._restart, worker)

    def count_paths(self, worker):
        if self.disks:
            self.disks.count_paths(worker)
        if context := worker.service.context:
            hits, totals = self.world.hits, worker.scheduler.totals
            hits[Path.PREEMPTION] += totals.preemptions
            hits[Path.PREFIX_HIT] += totals.reused_tokens > 0
            hits[Path.RESTORED] += worker.scheduler.swaps.restored_blocks
            accepted = sum(totals.acceptance.accepted)
            hits[Path.DRAFT_ACCEPTED] += accepted
            hits[Path.DRAFT_REJECTED] += sum(totals.acceptance.drafted) - accepted
            hits[Path.HANDOFF] += context.totals.handoffs * (worker.role == "decode")
            fetch = Path.FETCH_BY_DECODE if worker.role == "decode" else Path.FETCH_BY_PREFILL
            hits[fetch] += context.totals.fetched_tokens > 0
            hits[Path.FETCH_FAILED] += context.totals.failed_fetches

    def _remove(self, process, silently):
        process.alive = False
        self.fabric.reset(process)
        if silently:
            process.frozen = True
            self.network.fell_silent(process)
        else:
            self.network.reset(process)

    def _restart(self, worker):
        if worker in self.workers:
            swaps = self.world.strikes(Fault.NEW_ADDRESS, worker)
            self._replace(worker, None if swaps else worker.address)

    def _replace(self, worker, address):
        weights = worker.weights if self._final_weights is None else self._final_weights
        if self.world.strikes(Fault.NEW_MODEL, worker):
            weights = self.newest_weights = 1
        successor = self._start_worker(worker.setup, weights, address)
        self.workers[self.workers.index(worker)] = successor
        self._publish()

    def _start_worker(self, setup, weights, address=None):
        name = f"{setup.role}-{next(self._lives)}"
        worker = WorkerProcess(self, name, setup, address or f"{name}:1", weights)
        self.world.note(f"{worker} starts at {worker.address} with weights {weights}")
        self.network.listeners[worker.address] = worker
        return worker

    def _restart_router(self, router):
        self.routers[self.routers.index(router)] = self._start_router()

    def _start_router(self):
        return RouterProcess(self, f"router-{next(self._lives)}")

    def _publish(self):
        self.endpoints = frozenset(Endpoint(w.role, w.address) for w in self.workers)
        for router in self.routers:
            router.endpoints_changed.set()
