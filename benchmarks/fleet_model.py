"""Real dispatchers in virtual time, over workers and clients that follow a cost model."""

import asyncio
import contextlib
import random
import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from disagg_api.blocks import block_hashes, cache_key, salt_hash
from disagg_api.spec import Spec
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.discovery import Endpoint, StaticDiscovery
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.dispatch.generation import EngineRequest
from tests.simulation.loop import VirtualLoop

ROUTERS = 3
PREFILL_SHARE = 0.3
NETWORK_S = 0.005
BLOCK_TOKENS, CACHE_BLOCKS, BATCH = 64, 512, 64
PROMPT_S, COMPUTED_TOKEN_S, SENT_TOKEN_S = 0.01, 1e-4, 5e-6
STEP_S, STEP_REQUEST_S, STEP_CONTEXT_TOKEN_S = 0.01, 2.5e-4, 1e-7

USERS_PER_WORKER = 2
# Half of the conversations share the first system prompt, a quarter the second, and so on.
SYSTEM_WEIGHTS, SYSTEM_TOKENS = [0.5**n for n in range(8)], 1024
FIRST_MESSAGE_TOKENS, LATER_MESSAGE_TOKENS, ANSWER_TOKENS = (500, 3500), (50, 300), (50, 150)
TURNS, MEAN_THINKING_S = (2, 8), 2.0


@dataclass
class Figures:
    """What happened since the last one was taken. The CPU times are the routers' own, and real."""

    first_token_s: list[float] = field(default_factory=list)
    prefill_wait_s: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    computed_tokens: int = 0
    largest_batch: int = 0
    placements: int = 0
    placing_cpu_s: float = 0.0
    frames_cpu_s: float = 0.0


class Simulation:
    """Also the routers' Dialer."""

    def __init__(self, workers, policy, seed):
        self.loop, self.figures = VirtualLoop(), Figures()
        self.users, self.workers = [], {}
        for index in range(workers):
            kind = Prefill if index < workers * PREFILL_SHARE else Decode
            self.workers[f"w{index}"] = kind(self, f"w{index}")
        rng = random.Random(seed)
        self.systems = [_text(rng, SYSTEM_TOKENS) for _ in SYSTEM_WEIGHTS]
        spec = Spec.model_validate({"model": {"name": "model"}, "router": {"placement": policy}})
        self.routers = [Dispatcher(spec, self, rng.getrandbits(32)) for _ in range(ROUTERS)]
        listing = StaticDiscovery(Endpoint(w.info.role, name) for name, w in self.workers.items())
        self._tasks = [self.loop.create_task(router.run(listing)) for router in self.routers]
        self.run(1, Figures())
        assert all(router.health.state == "ready" for router in self.routers)
        for _ in range(workers * USERS_PER_WORKER):
            self.users.append(User(self, len(self.users), random.Random(rng.random())))

    def run(self, seconds, figures):
        self.figures = figures
        self.loop.after(seconds, self.loop.stop)
        self.loop.run(max_turns=10**9)
        for task in self._tasks:
            assert not task.done(), task.exception()

    def close(self):
        self.loop.dismantle()

    def session(self, address):
        return Session(self, self.workers[address])


class Session:
    def __init__(self, simulation, worker, network_s=NETWORK_S):
        self._simulation, self._worker, self._network_s = simulation, worker, network_s
        self._frames = deque([pb.WorkerFrame(info=worker.info)])
        self._arrival = self._read_at = None
        worker.sessions.append(self)

    async def read(self):
        if self._read_at is not None:
            self._simulation.figures.frames_cpu_s += time.process_time() - self._read_at
        if not self._frames:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        self._read_at = time.process_time()
        return self._frames.popleft()

    async def write(self, frame):
        self._simulation.loop.after(self._network_s, self._worker.receive, self, frame)

    def deliver(self, frame):
        self._frames.append(frame)
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def close(self):
        self._worker.sessions.remove(self)


class Worker:
    def __init__(self, simulation, name):
        self.sessions = []
        self.info = pb.WorkerInfo(
            incarnation=name,
            role=type(self).__name__.lower(),
            state=pb.WORKER_STATE_READY,
            fingerprint="model",
            max_seq_len=BLOCK_TOKENS * CACHE_BLOCKS,
            max_batch_size=BATCH,
        )
        self._simulation, self._loop = simulation, simulation.loop
        self._load = pb.WorkerLoad(routers=ROUTERS)
        self._lru = OrderedDict()
        self._is_watched = False

    def receive(self, session, frame):
        if frame.watch_cache:
            self._is_watched = True
            reset = pb.CacheChanges(reset=pb.CacheScheme(block_tokens=BLOCK_TOKENS))
            session.deliver(pb.WorkerFrame(load=self._load, cache=reset))

    def _cached_tokens(self, keys):
        missing = (n for n, key in enumerate(keys) if key not in self._lru)
        return BLOCK_TOKENS * next(missing, len(keys))

    def _store(self, keys):
        cache = self._lru
        stored = [key for key in keys if key not in cache]
        for key in reversed(keys):
            cache[key] = None
            cache.move_to_end(key)
        removed = [cache.popitem(last=False)[0] for _ in range(len(cache) - CACHE_BLOCKS)]
        return pb.CacheChanges(stored=stored, removed=removed) if self._is_watched else None

    def _report(self, cache=None, asker=None, output=None):
        plain = pb.WorkerFrame(load=self._load, cache=cache)
        frames = dict.fromkeys(self.sessions, plain)
        if asker is not None:
            frames[asker] = pb.WorkerFrame(load=self._load, cache=cache, outputs=[output])
        self._loop.after(NETWORK_S, lambda: [to.deliver(frame) for to, frame in frames.items()])


class Prefill(Worker):
    """Computes one prompt at a time, in order of arrival."""

    def __init__(self, simulation, name):
        super().__init__(simulation, name)
        self._queue = deque()

    def compute(self, user, then):
        missing = len(user.tokens) - self._cached_tokens(user.keys)
        self._queue.append((user, then, missing, self._loop.now))
        self._load.pending_tokens += missing
        self._report()
        if len(self._queue) == 1:
            self._begin()

    def _begin(self):
        user, _, _, arrived_at = self._queue[0]
        missing, figures = (
            len(user.tokens) - self._cached_tokens(user.keys),
            self._simulation.figures,
        )
        figures.prefill_wait_s.append(self._loop.now - arrived_at)
        figures.prompt_tokens += len(user.tokens)
        figures.computed_tokens += missing
        self._loop.after(PROMPT_S + missing * COMPUTED_TOKEN_S, self._end)

    def _end(self):
        user, then, missing, _ = self._queue.popleft()
        self._load.pending_tokens -= missing
        self._report(self._store(user.keys))
        then()
        if self._queue:
            self._begin()


class Decode(Worker):
    """Sends only a request's first token and its last. The pace is that at the first."""

    def receive(self, session, frame):
        super().receive(session, frame)
        if frame.HasField("prefill_peers"):
            del self.info.pairings[:]
            for peer in frame.prefill_peers.peers:
                self.info.pairings.add(incarnation=peer.incarnation)
            session.deliver(pb.WorkerFrame(info=self.info, load=self._load))
        for submit in frame.submits:
            self._admit(session, submit)

    def _admit(self, session, submit):
        load, figures = self._load, self._simulation.figures
        user, request_id = self._simulation.users[submit.sampling.seed], submit.id
        length = len(user.tokens)
        load.requests += 1
        load.context_tokens += length
        figures.largest_batch = max(figures.largest_batch, load.requests)
        self._report()
        sending_s = NETWORK_S + (length - self._cached_tokens(user.keys)) * SENT_TOKEN_S

        def first_token():
            self._report(self._store(user.keys), session, pb.Output(id=request_id, token_ids=[1]))
            self._loop.after(user.answer_tokens * self._step_s(), last_token)

        def last_token():
            load.requests -= 1
            load.context_tokens -= length
            user.extend(user.answer_tokens)
            output = pb.Output(id=request_id, token_ids=[1], finish=pb.FINISH_STOP)
            self._report(self._store(user.keys), session, output)

        def computed():
            self._loop.after(sending_s + self._step_s(), first_token)

        prefill = self._simulation.workers[submit.prefill.address]
        self._loop.after(NETWORK_S, prefill.compute, user, computed)

    def _step_s(self):
        load = self._load
        return STEP_S + load.requests * STEP_REQUEST_S + load.context_tokens * STEP_CONTEXT_TOKEN_S


class User:
    """Holds one conversation after another. Each turn goes to any router."""

    def __init__(self, simulation, number, rng):
        self._simulation, self._number, self._rng = simulation, number, rng
        self._turns_left = 0
        self._think()

    def extend(self, count):
        self.tokens += _text(self._rng, count)
        rest = self.tokens[len(self.keys) * BLOCK_TOKENS :]
        for digest in block_hashes(self._last_hash, rest, BLOCK_TOKENS, looks_ahead=False):
            self.keys.append(cache_key(digest))
            self._last_hash = digest

    def _think(self):
        self._simulation.loop.after(self._rng.expovariate(1 / MEAN_THINKING_S), self._ask)

    def _ask(self):
        rng, simulation = self._rng, self._simulation
        if self._turns_left:
            self.extend(rng.randint(*LATER_MESSAGE_TOKENS))
        else:
            self.tokens = list(rng.choices(simulation.systems, SYSTEM_WEIGHTS)[0])
            self.keys, self._last_hash, self._turns_left = [], salt_hash(b""), rng.randint(*TURNS)
            self.extend(rng.randint(*FIRST_MESSAGE_TOKENS))
        self._turns_left -= 1
        self.answer_tokens = rng.randint(*ANSWER_TOKENS)
        request = EngineRequest(
            list(self.tokens), self.answer_tokens, sampling=pb.Sampling(seed=self._number)
        )
        router, self._asked_at = rng.choice(simulation.routers), simulation.loop.now
        self._admitted = contextlib.ExitStack()
        started = time.process_time()
        admission = self._admitted.enter_context(router.admit(1))
        (self._generation,) = router.start(admission, [request], self._on_news)
        simulation.figures.placing_cpu_s += time.process_time() - started
        simulation.figures.placements += 1

    def _on_news(self):
        simulation, generation = self._simulation, self._generation
        if len(generation.tokens) == 1 and generation.error is None:
            simulation.figures.first_token_s.append(simulation.loop.now - self._asked_at)
        elif self._admitted is not None:
            simulation.loop.after(0, self._leave, self._admitted)
            self._admitted = None

    def _leave(self, admitted):
        assert self._generation.finish, self._generation.error
        admitted.close()
        self._think()


_VOCABULARY = random.Random(0).choices(range(50_000), k=1 << 16)


def _text(rng, count):
    """A run of the vocabulary behind a token of its own, so that no two texts start alike."""
    start = rng.randrange(len(_VOCABULARY) - count)
    return [rng.getrandbits(31), *_VOCABULARY[start : start + count - 1]]
