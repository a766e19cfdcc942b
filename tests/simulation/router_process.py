"""One life of a router: the real Dispatcher, fed by a discovery that hears of changes late."""

import asyncio
import functools

from disagg_api.spec import Spec
from disagg_router.dispatch.dispatcher import Dispatcher
from tests.simulation.loop import Process
from tests.simulation.network import Dialer
from tests.simulation.world import Check


class RouterProcess:
    def __init__(self, cluster, name):
        scenario = cluster.scenario
        self.process = Process(cluster.world.loop, name)
        spec = _spec(
            scenario.is_split,
            scenario.is_pooled,
            scenario.fallback,
            scenario.local_prefill_tokens,
            scenario.max_queue,
            scenario.queue_timeout_s,
        )
        self.dispatcher = Dispatcher(
            spec,
            Dialer(cluster.network, self.process),
            cluster.world.random.getrandbits(32),
            on_cluster=scenario.on_cluster,
        )
        self.endpoints_changed = asyncio.Event()
        self._cluster = cluster
        self._has_served = False
        self.running = self.process.start(self._run())

    @property
    def takes_clients(self):
        """A load balancer waits for a router's first good probe, and is slow to drop it."""
        self._has_served = self._has_served or self.dispatcher.health.is_serving
        return self._has_served and self.process.alive

    async def _run(self):
        try:
            await self.dispatcher.run(self)
        except Exception as error:
            self._cluster.world.violate(Check.BYSTANDERS_UNHARMED, f"{self} crashed", error)

    async def watch(self):
        while True:
            self.endpoints_changed.clear()
            yield self._cluster.endpoints
            await self.endpoints_changed.wait()
            await asyncio.sleep(self._cluster.world.span_s(0.001, 1.0))

    def __str__(self):
        return self.process.name


@functools.cache
def _spec(is_split, is_pooled, fallback, local_prefill_tokens, max_queue, queue_timeout_s):
    router = {
        "split": "auto" if is_pooled else "always",
        "fallback": fallback,
        "localPrefillTokens": local_prefill_tokens,
        "maxQueue": max_queue,
        **dict.fromkeys(("queueTimeout", "pauseTimeout"), f"{queue_timeout_s}s"),
    }
    prefill = {"replicas": int(is_split)}
    return Spec.model_validate({"model": {"name": "fake"}, "prefill": prefill, "router": router})
