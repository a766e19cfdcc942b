"""Workers and routers, request by request, under a cost model that the autoscaler never sees.

A decode worker's requests all advance at one pace, which changes only when one joins or ends. So
its steps between two such events are a division, and a day takes seconds.
"""

import math
from collections import deque
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter

import orjson

from disagg_api.load import RouterLoad, Traffic, Work, WorkerLoad

GPUS = {"prefill": 1, "decode": 2}
START_UP_S = 300
# From its last request until its GPUs are free.
EXIT_S = 30
FIRST_TOKEN_S, BETWEEN_TOKENS_S = 6.0, 0.040
MAX_BATCH, KV_TOKENS, MAX_QUEUE = 128, 240_000, 512
ROUTERS = 2
# How much longer a worker takes at the other role's work than that role's own workers do.
CROSSED_PROMPT, CROSSED_STEP = 0.6, 1.8
CHUNK_TOKENS = 512


def prefill_s(tokens):
    return 0.015 + tokens / 3000 + 5e-9 * tokens * tokens


def transfer_s(tokens):
    return 0.02 + 1e-5 * tokens


def step_s(batch, context_tokens):
    """A batch is padded to a multiple of 4."""
    return 0.012 + 0.001 * ((batch + 3) // 4) + 1.5e-7 * context_tokens


def count_steps(work, kind, count, busy_s, batch=0, prompt_tokens=0):
    work.steps += count
    work.generated_tokens += count * batch
    kind.count += count
    kind.busy_s += busy_s
    kind.batch += count * batch
    kind.batch_squared += count * batch * batch
    kind.batch_times_s += busy_s * batch
    kind.prompt_tokens += prompt_tokens


class Worker:
    def __init__(self, number, role, ready_at):
        self.id, self.role, self.ready_at = f"worker-{number}", role, ready_at
        # Workers differ by up to 10%.
        self.slowness = 0.95 + 0.1 * (number * 0.618 % 1)
        self.work = Work()
        self.is_draining = False
        self.free_at = 0.0
        # Requests from their placement on, and the tokens reserved for them.
        self.placed = self.held = 0
        # Those that are generating, by the step at which each ends.
        self.batch = []
        self.context = 0
        self.steps = self.step_s = self.stepped_at = 0.0
        self.version = 0

    def step_until(self, now):
        if now <= self.stepped_at:
            return
        if size := len(self.batch):
            busy_s = now - self.stepped_at
            self.steps += busy_s / self.step_s
            count_steps(self.work, self.work.answers, busy_s / self.step_s, busy_s, size)
        self.stepped_at = now

    def compute(self, prompt, now):
        """Queues a prompt, whose chunks join the steps of any answers. Returns its steps."""
        self.step_until(now)
        busy_s = prefill_s(prompt) * self.slowness
        busy_s *= CROSSED_PROMPT if self.role == "decode" else 1
        kind, chunks = self.work.prompts, 1
        if self.batch:
            kind, chunks = self.work.mixed, math.ceil(prompt / CHUNK_TOKENS)
            busy_s += chunks * self.step_s
            self.steps += chunks
        self.free_at = self.stepped_at = max(self.free_at, now) + busy_s
        return kind, chunks, busy_s, len(self.batch), prompt

    def slack_s(self):
        """How long a prompt may hold up its answers, before one of them misses the target."""
        ends = (
            began_at + BETWEEN_TOKENS_S * answer - (last_step - self.steps) * self.step_s
            for last_step, began_at, _, answer, *_ in self.batch
        )
        return min(ends, default=math.inf) - self.stepped_at

    def load(self, now):
        self.step_until(now)
        return WorkerLoad(
            self.id, self.role, MAX_BATCH, self.placed, self.held, KV_TOKENS, self.work
        )


class Router:
    def __init__(self, name):
        self.id, self.traffic, self.waiting = name, Traffic(), 0
        self.open, self.last_request_at = 0, None

    def load(self, workers, now):
        load = RouterLoad(self.id, self.waiting, self.traffic, workers, on_demand=list(GPUS))
        if self.last_request_at is not None:
            load.quiet_s = 0 if self.open else now - self.last_request_at
        return load


_FREE_AT, _PLACED = attrgetter("free_at"), attrgetter("placed")


def when_idle(fleet, prefill, decode):
    """A stand-in for `split: auto`: a worker with time to spare takes the other role's work."""
    now, is_easy = fleet.now, decode.step_s < 0.65 * BETWEEN_TOKENS_S
    free = [each for each in fleet.serving["prefill"] if not each.placed]
    prefill = min(free, key=_FREE_AT, default=prefill)
    if prefill.free_at > now >= decode.free_at and is_easy and decode.slack_s() > 3:
        return decode, decode
    idle = [each for each in free if each.free_at <= now]
    if len(idle) > 2 and len(free) > 0.8 * len(fleet.serving["prefill"]) and not is_easy:
        return idle[-1], idle[-1]
    return prefill, decode


class Fleet:
    def __init__(self, replicas):
        self.now = 0.0
        self.missed = 0
        # Takes the fleet and the least busy worker of each role. Returns the workers that are to
        # compute a request's prompt and its answer.
        self.choose = lambda fleet, prefill, decode: (prefill, decode)
        # Prompts of at most this many tokens stay with decode.
        self.local_tokens = 0
        self.routers = [Router(f"router-{index}") for index in range(ROUTERS)]
        # All that hold GPUs, oldest first, and those of them that take requests.
        self.workers = []
        self.serving = {"prefill": [], "decode": []}
        self._numbers = count()
        self._queue = deque()
        self._events = []
        for role, number in replicas.items():
            self.scale(role, number, start_up_s=0)
        self.run_until(0)

    def wanted(self, role):
        return [w for w in self.workers if w.role == role and not w.is_draining]

    def scale(self, role, replicas, start_up_s=START_UP_S):
        wanted = self.wanted(role)
        for _ in range(replicas - len(wanted)):
            worker = Worker(next(self._numbers), role, self.now + start_up_s)
            self.workers.append(worker)
            self._at(worker.ready_at, self._become_ready, worker)
        for worker in wanted[replicas:]:
            worker.is_draining = True
            if worker in self.serving[role]:
                self.serving[role].remove(worker)
            self._at(self.now, self._exit_when_idle, worker)

    def figures(self):
        """What each router would answer."""
        loads = [worker.load(self.now) for worker in self.workers if worker.ready_at <= self.now]
        return [
            orjson.dumps(r.load(loads, self.now), option=orjson.OPT_NON_STR_KEYS)
            for r in self.routers
        ]

    def run_until(self, time):
        events = self._events
        while events and events[0][0] <= time:
            self.now, _, action, subject = heappop(events)
            action(subject)
        self.now = time

    def arrive(self, time, prompt, answer):
        self.run_until(time)
        router = self.routers[prompt % ROUTERS]
        router.last_request_at = time
        if len(self._queue) >= MAX_QUEUE:
            router.traffic.turned_away += 1
            self.missed += 1
            return
        router.waiting += 1
        router.open += 1
        self._queue.append((time, prompt, answer, router))
        self._place()

    def finish(self):
        self.run_until(math.inf)

    def _at(self, time, action, subject):
        heappush(self._events, (time, next(self._numbers), action, subject))

    def _become_ready(self, worker):
        if not worker.is_draining:
            self.serving[worker.role].append(worker)
            self._place()

    def _exit_when_idle(self, worker):
        if worker.placed or worker.free_at > self.now:
            self._at(self.now + 1, self._exit_when_idle, worker)
        else:
            self._at(self.now + EXIT_S, self.workers.remove, worker)

    def _place(self):
        """As the router does: on the workers that have least to do."""
        queue = self._queue
        while queue and self.serving["decode"]:
            _, prompt, answer, _ = request = queue[0]
            decode = min(self.serving["decode"], key=_PLACED)
            prefill = min(self.serving["prefill"], key=_FREE_AT, default=decode)
            prefill, decode = self.choose(self, prefill, decode)
            if prompt <= self.local_tokens:
                prefill = decode
            if decode.placed >= MAX_BATCH or decode.held + prompt + answer > KV_TOKENS:
                return
            queue.popleft()
            decode.placed += 1
            decode.held += prompt + answer
            steps = prefill.compute(prompt, self.now)
            self._set_pace(prefill)
            first_at = prefill.free_at + transfer_s(prompt) + decode.step_s
            self._at(first_at, self._first_token, (request, prefill, steps, decode))

    def _first_token(self, subject):
        (arrived_at, prompt, answer, router), prefill, steps, decode = subject
        now, traffic = self.now, router.traffic
        count_steps(prefill.work, *steps)
        router.waiting -= 1
        traffic.count_first_token(now - arrived_at)
        if prompt <= self.local_tokens:
            traffic.local_tokens += prompt
        else:
            traffic.count_prompt(prompt)
        traffic.overhead_s += transfer_s(prompt)
        decode.step_until(now)
        was_late = now - arrived_at > FIRST_TOKEN_S
        heappush(
            decode.batch,
            (decode.steps + answer, now, prompt, answer, was_late, router),
        )
        decode.context += prompt + answer // 2
        self._set_pace(decode)

    def _end_request(self, subject):
        decode, version = subject
        if version != decode.version:
            return
        decode.step_until(self.now)
        _, began_at, prompt, answer, was_late, router = heappop(decode.batch)
        router.open -= 1
        router.last_request_at = self.now
        self.missed += was_late or self.now - began_at > BETWEEN_TOKENS_S * answer
        decode.placed -= 1
        decode.held -= prompt + answer
        decode.context -= prompt + answer // 2
        self._set_pace(decode)
        self._place()

    def _set_pace(self, decode):
        decode.version += 1
        decode.step_s = step_s(len(decode.batch), decode.context) * decode.slowness
        decode.step_s *= CROSSED_STEP if decode.role == "prefill" else 1
        if decode.batch:
            left_s = max(decode.batch[0][0] - decode.steps, 0) * decode.step_s
            self._at(decode.stepped_at + left_s, self._end_request, (decode, decode.version))
