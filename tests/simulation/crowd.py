"""A greedy client beside a modest one, with no faults.

Waits are counted in the sequences that others finish meanwhile, so the bounds hold at any speed.
"""

import asyncio

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.generation import EngineRequest
from tests.simulation import model
from tests.simulation.client import Client
from tests.simulation.events import Path
from tests.simulation.scenario import Request
from tests.simulation.world import Check

ANSWER_TOKENS = 4
# The greedy client's backlog, in batches. First come, first served would wait for all of it.
BACKLOG = 14
# For a first token: what is running, and what starts while its own prompt is computed.
MOST_BATCHES_AHEAD = 7
# For a long request to end, among short ones of its own client's that never stop coming.
MOST_BATCHES_PAST = 40


class Crowd:
    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._batch = cluster.scenario.workers[0].config.max_batch_size
        self._poll_s = cluster.scenario.step_s / 2

    async def run(self):
        await self._world.random.choice([self._modest_beside_greedy, self._long_among_short])()
        for client in self._cluster.clients:
            client.leave()

    async def _modest_beside_greedy(self):
        random, sequences = self._world.random, BACKLOG * self._batch
        # As one request, the modest one may also be the same client's.
        choices = random.choice([1, sequences])
        length = random.randint(1, self._cluster.scenario.max_seq_len - ANSWER_TOKENS)
        greedy = [self._send(b"greedy", length, choices) for _ in range(sequences // choices)]
        while not any(client.tokens for client in greedy):
            await asyncio.sleep(self._poll_s)
        name = random.choice([b"modest", b"greedy"]) if choices > 1 else b"modest"
        modest = self._send(name, random.randint(1, 3))
        await self._wait(lambda: modest.tokens, greedy, MOST_BATCHES_AHEAD, Check.FAIR)
        self._world.hit(Path.CROWD)

    async def _long_among_short(self):
        shorts = []

        def keep_coming():
            while sum(not client.is_over for client in shorts) < 3 * self._batch:
                shorts.append(self._send(b"greedy", 2))

        keep_coming()
        long = self._send(b"greedy", self._cluster.scenario.max_seq_len - ANSWER_TOKENS)
        check = Check.NONE_STARVES
        await self._wait(lambda: keep_coming() or long.is_over, shorts, MOST_BATCHES_PAST, check)

    async def _wait(self, is_served, others, most_batches, check):
        def batches():
            return sum(client.tokens for client in others) / ANSWER_TOKENS / self._batch

        before = batches()
        while not is_served():
            if batches() - before > most_batches:
                self._world.violate(check, f"it has waited for {most_batches} batches of others")
            await asyncio.sleep(self._poll_s)

    def _send(self, name, length, choices=1):
        cluster, random = self._cluster, self._world.random
        prompt, number = random.choices(range(model.POISON), k=length), len(cluster.clients)
        engine_requests = tuple(
            EngineRequest(
                prompt, ANSWER_TOKENS, sampling=pb.Sampling(top_p=1, seed=number, choice=choice)
            )
            for choice in range(choices)
        )
        client = Client(
            cluster, random.choice(cluster.routers), Request(engine_requests, client=name)
        )
        cluster.clients.append(client)
        return client
