"""One request, made as the HTTP layer makes it, with every token held against the oracle."""

import asyncio
import itertools

from disagg_api.errors import RequestError
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.fair_queue import Client as Sender
from tests.simulation import model
from tests.simulation.events import Path
from tests.simulation.excuses import is_excused
from tests.simulation.world import Check


class Client:
    def __init__(self, cluster, router, request):
        world = cluster.world
        self.cluster = cluster
        self.router = router
        self.request = request
        self.name = f"request {request.engine_requests[0].sampling.seed}"
        self.faults_before = world.faults
        # The sequences that this router had when it was asked for these. None once admitted.
        self.ahead = None
        self.open_sequences = 0
        self._world = world
        self._choices = []
        self._changed = asyncio.Event()
        self._task = router.process.start(self._run())

    @property
    def is_over(self):
        return self._task.done() or not self.router.process.alive

    @property
    def tokens(self):
        return sum(len(choice.generation.tokens) for choice in self._choices)

    def leave(self):
        self._task.cancel()

    async def _run(self):
        dispatcher, engine_requests = self.router.dispatcher, self.request.engine_requests
        self.ahead = sum(c.open_sequences for c in self.cluster.clients if c.router is self.router)
        try:
            with dispatcher.admit(
                len(engine_requests), Sender(self.request.client), self.request.priority
            ) as admission:
                self.ahead, self.open_sequences = None, len(engine_requests)
                if self._world.chance(0.2):
                    await asyncio.sleep(0.001)  # Tokenizing.
                generations = dispatcher.start(admission, engine_requests, self._notified)
                self._choices = [_Choice(self, generation) for generation in generations]
                self._notified()
                await self._read_to_the_end()
            self._world.hit(Path.ANSWERED, self.name)
        except RequestError as error:
            self._judge(error)
        finally:
            self.open_sequences = 0
            self._world.hits[Path.PAUSED] += sum(c.generation.pauses for c in self._choices)
            for choice in self._choices:
                self._count_moves(choice.generation.records)

    def _count_moves(self, records):
        for before, after in itertools.pairwise(records):
            if before.stats.wants_move and after.stats.moved:
                for_room = before.stats.wants_move == pb.MOVE_REASON_FULL
                self._world.hit(Path.MOVED_FOR_ROOM if for_room else Path.MOVED_BY_DRAIN)

    async def _read_to_the_end(self):
        while True:
            self._changed.clear()
            for choice in self._choices:
                if choice.generation.error:
                    raise choice.generation.error
            if all(choice.generation.finish for choice in self._choices):
                return
            await self._changed.wait()

    def _notified(self):
        for choice in self._choices:
            choice.check()
        self._changed.set()

    def _judge(self, error):
        failed = next((c for c in self._choices if c.generation.error is error), None)
        detail = f"{self.name} got {error.code.value}: {error.message}"
        if path := is_excused(self, failed, error):
            self._world.hit(path, detail)
        else:
            self._world.violate(Check.BYSTANDERS_UNHARMED, f"with no good cause, {detail}")


class _Choice:
    def __init__(self, client, generation):
        self.generation = generation
        self.progress_at = client.cluster.world.loop.now
        # Those of the model whose answer this is, once it has begun.
        self.weights = None
        self._client = client
        self._world = client.cluster.world
        self._seen = []
        self._ending = None

    def check(self):
        generation, world = self.generation, self._world
        ending = (generation.finish, generation.error)
        name = f"{self._client.name} choice {generation.request.sampling.choice}"
        if self._ending is not None:
            if (ending, generation.tokens) != (self._ending, self._seen):
                world.violate(Check.ENDS_ONCE, f"{name} changed after its end")
            return
        if generation.tokens != self._seen:
            self._check_tokens(name)
        if generation.finish or generation.error:
            self._ending = ending
        if generation.finish:
            self._check_finish(name)

    def _check_tokens(self, name):
        tokens = list(self.generation.tokens)
        if self.weights is None:
            self.weights = min(tokens[0] % 2, self._client.cluster.newest_weights)
            self._right = self._answer()
        if tokens != self._right[: len(tokens)] or len(tokens) < len(self._seen):
            self._world.violate(Check.RIGHT_OR_REFUSED, f"{name} got {tokens}, not {self._right}")
        self._seen, self.progress_at = tokens, self._world.loop.now

    def _check_finish(self, name):
        generation = self.generation
        if not self._seen or self._seen != self._right or generation.error:
            self._world.violate(Check.RIGHT_OR_REFUSED, f"{name} was cut short at {self._seen}")
            return
        stopped = self._seen[-1] in generation.request.stop_token_ids
        if generation.finish != (pb.FINISH_STOP if stopped else pb.FINISH_LENGTH):
            self._world.violate(Check.RIGHT_OR_REFUSED, f"{name} has the wrong finish reason")
        if stopped:
            self._world.hit(Path.STOP_TOKEN)

    def _answer(self):
        engine_request = self.generation.request
        limits = (
            engine_request.max_tokens,
            engine_request.min_tokens,
            engine_request.stop_token_ids,
        )
        weights = model.Weights(self.weights, self._client.cluster.scenario.architecture)
        return model.answer(weights, engine_request.prompt, engine_request.sampling, *limits)
