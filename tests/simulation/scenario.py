"""What a seed picks before the run starts: topology, configuration, workload and faults."""

import re
from dataclasses import dataclass, replace
from random import Random

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.generation import EngineRequest
from tests.simulation import model
from tests.simulation.disk import DiskScenario, maybe_with_disk
from tests.simulation.events import Fault
from tests.simulation.setups import Setup, pick_architecture, pick_setups, pooled_setups

# Far longer than any outage, so that it explains no failure.
PATIENT_S = 120
CROWDED_SHARE = 0.04
LATECOMER_SHARE = 0.05
POOLED_SHARE = 0.4
CONVERSATION_SHARE = 0.08
MOVING_SHARE = 0.08

# How often each fault strikes, at most, for each message, piece of data or step.
_TOP_RATES = dict.fromkeys(Fault, 0.08) | {
    Fault.DELAY: 0.1,
    Fault.REPEAT: 0.2,
    Fault.SESSION_NOISE: 0.2,
    Fault.CUT_SESSION: 0.04,
    Fault.SLOW_LINK: 0.5,
    Fault.HUNG_STEP: 0.05,
    Fault.OUT_OF_MEMORY: 0.2,
    Fault.NOT_FINITE: 0.15,
    Fault.KILL_ROUTER: 0.03,
    Fault.KILL: 0.12,
    Fault.NEW_MODEL: 1.0,
    Fault.NEW_ADDRESS: 1.0,
    Fault.CANCEL: 0.25,
    Fault.POISON: 1.0,
}

# Faults that do their worst together, and that chance alone would seldom pair.
_THEMES = (
    (Fault.KILL, Fault.DRAIN, Fault.NEW_MODEL),
    (Fault.SLOW_LINK, Fault.CANCEL, Fault.CUT_TRANSFER),
    (Fault.REPEAT, Fault.REORDER),
)


@dataclass(frozen=True)
class Request:
    """One engine request for each choice. The sampling seed is the request's number."""

    engine_requests: tuple[EngineRequest, ...]
    # The time since the request before it.
    gap_s: float = 0.0
    client: bytes = b""
    priority: int = 0

    @property
    def is_poison(self):
        return model.POISON in self.engine_requests[0].prompt


@dataclass(frozen=True)
class Scenario:
    routers: int
    workers: tuple[Setup, ...]
    max_seq_len: int
    fallback: str
    local_prefill_tokens: int
    max_queue: int
    queue_timeout_s: int
    step_s: float
    architecture: model.Architecture
    # Whether a prefill worker's model says when each layer is done, so that they are sent early.
    reports_layers: bool
    rates: dict[Fault, float]
    # Whether the first decode worker is kept from harm.
    spares_one: bool
    requests: tuple[Request, ...]
    on_cluster: bool
    # With no faults, a greedy client and a modest one take the place of `requests`.
    is_crowded: bool = False
    # `router.split` is auto. If `is_crossed`, the router hands off at random, between any two.
    is_pooled: bool = False
    is_crossed: bool = False
    disk: DiskScenario | None = None

    @property
    def is_split(self):
        return any(worker.role == "prefill" for worker in self.workers)

    @property
    def is_impatient(self):
        return self.queue_timeout_s < PATIENT_S

    def describe(self):
        for name, value in vars(self).items():
            for item in value if type(value) is tuple else [value]:
                yield f"{name}: " + re.sub(r" at 0x\w+|\s+", " ", str(item))


def pick_scenario(random):
    scenario = maybe_with_disk(_pick_faulty(random), random)
    draw = random.random()
    if draw < CROWDED_SHARE:
        return _crowded(scenario)
    if draw < CROWDED_SHARE + CONVERSATION_SHARE:
        scenario = _with_conversation(random, _sharing(random, scenario))
    elif draw < CROWDED_SHARE + CONVERSATION_SHARE + MOVING_SHARE:
        scenario = _with_moves(random, _sharing(random, scenario))
    elif draw > 1 - LATECOMER_SHARE:
        scenario = _with_latecomer(random, scenario)
    return _maybe_pooled(Random(draw), scenario)


def _maybe_pooled(random, scenario):
    """Its generator is its own, so that the share of these changes no other seed's run."""
    if not scenario.is_split or scenario.fallback == "never" or random.random() >= POOLED_SHARE:
        return scenario
    workers = pooled_setups(scenario.workers, scenario.max_seq_len)
    return replace(scenario, workers=workers, is_pooled=True, is_crossed=random.random() < 0.6)


def _sharing(random, scenario):
    """Several decode workers that all keep prefixes, and sequences of several blocks."""
    roles = ["decode"] * random.choice([2, 2, 3]) + ["prefill"] * random.choice([0, 1, 2])
    workers = (
        replace(
            each,
            config=replace(each.config, prefix_reuse=True, host_blocks=random.choice([0, 3, 40])),
        )
        for each in pick_setups(random, roles, scenario.architecture, 20)
    )
    return replace(scenario, workers=tuple(workers), max_seq_len=20, max_queue=256)


def _with_conversation(random, scenario):
    """Each turn repeats the one before and its answer. Others' prompts evict them in between."""
    weights, requests = model.Weights(0, scenario.architecture), []
    history = random.choices(range(model.POISON), k=random.randint(3, 8))
    while len(history) < scenario.max_seq_len - 3:
        for prompt in (history, random.choices(range(model.POISON), k=random.randint(2, 16))):
            choices = _pick_engine_requests(random, weights, len(requests), prompt, 4)
            requests.append(Request(choices, scenario.step_s * random.uniform(0, 12)))
        answer = model.answer(weights, history, requests[-2].engine_requests[0].sampling, 4)
        history = [*history, *answer[: random.choice([3, 4, 4])], random.randrange(model.POISON)]
    return replace(scenario, requests=tuple(requests))


def _with_moves(random, scenario):
    """Long answers, which outgrow a pool or outlast a drain."""
    weights, requests = model.Weights(0, scenario.architecture), []
    for number in range(random.randint(5, 7)):
        prompt = random.choices(range(model.POISON), k=random.randint(2, 9))
        answer_tokens = scenario.max_seq_len - len(prompt) - random.choice([0, 4])
        choices = _pick_engine_requests(random, weights, number, prompt, answer_tokens)
        requests.append(Request(choices[:1], scenario.step_s * random.random()))
    rates = {fault: rate / 4 for fault, rate in scenario.rates.items()}
    rates |= {Fault.DRAIN: 0.05} if random.random() < 0.5 else {}
    # The first worker, which may be spared, has room for the answers that leave the others.
    workers = [
        replace(w, config=replace(w.config, max_batch_size=8, reserve=False))
        for w in scenario.workers
    ]
    roomy = tuple(8 * blocks for blocks in workers[0].config.block_counts)
    workers[0] = replace(workers[0], config=replace(workers[0].config, block_counts=roomy))
    return replace(
        scenario, workers=tuple(workers), requests=tuple(requests), rates=rates, step_s=0.05
    )


def _with_latecomer(random, scenario):
    """One client's long answers fill every batch before the other requests come."""
    weights, prompt = model.Weights(0, scenario.architecture), [1, 2]
    answer_tokens, number = scenario.max_seq_len - len(prompt), len(scenario.requests)
    engine_request, *_ = _pick_engine_requests(random, weights, number, prompt, answer_tokens)
    samplings = (pb.Sampling(top_p=1, seed=number, choice=choice) for choice in range(6))
    hog = Request(
        tuple(replace(engine_request, sampling=each) for each in samplings), client=b"hog"
    )
    first, *rest = scenario.requests
    late = replace(first, gap_s=scenario.step_s * random.uniform(2, 10))
    workers = (replace(w, config=replace(w.config, max_batch_size=2)) for w in scenario.workers)
    return replace(scenario, workers=tuple(workers), requests=(hog, late, *rest))


def _crowded(scenario):
    """One small decode worker, so that a few dozen sequences are a long queue."""
    decode, *_ = scenario.workers
    config = replace(decode.config, max_batch_size=min(4, decode.config.max_batch_size))
    workers = [
        replace(decode, config=config),
        *(w for w in scenario.workers if w.role == "prefill"),
    ]
    return replace(
        scenario,
        workers=tuple(replace(w, config=replace(w.config, max_waiting=1024)) for w in workers),
        max_queue=256,
        queue_timeout_s=PATIENT_S,
        rates={},
        requests=(),
        is_crowded=True,
    )


def _pick_faulty(random):
    longest = random.choice([10, 10, 12, 16, 20])
    share = random.choice([0.05, 0.1, 0.1, 0.2, 0.2, 0.4])
    rates = {
        fault: rate * random.uniform(0.2, 1)
        for fault, rate in _TOP_RATES.items()
        if random.random() < share
    }
    if random.random() < 0.25:
        rates |= {fault: _TOP_RATES[fault] for fault in random.choice(_THEMES)}
    poisoned = rates.pop(Fault.POISON, None) is not None and random.random() < 0.5
    roles = ["decode"] * random.choice([1, 1, 1, 2, 2, 2, 3]) + ["prefill"] * random.choice(
        [0, 1, 1, 1, 2]
    )
    architecture = pick_architecture(random)
    return Scenario(
        routers=random.choice([1, 1, 1, 1, 2]),
        workers=pick_setups(random, roles, architecture, longest),
        max_seq_len=longest,
        fallback=random.choice(["local", "local", "never"]),
        local_prefill_tokens=random.choice([0, 0, 0, 3]),
        max_queue=random.choice([0, 2, 256, 256, 256, 256]),
        queue_timeout_s=random.choice([1] + [PATIENT_S] * 9),
        step_s=random.choice([0.001, 0.005, 0.05]),
        architecture=architecture,
        reports_layers=random.random() < 0.4,
        rates=rates,
        spares_one=not poisoned and random.random() < 0.5,
        requests=_pick_requests(random, model.Weights(0, architecture), longest, poisoned),
        on_cluster=random.random() < 0.5,
    )


def _pick_requests(random, weights, longest, poisoned):
    # Prompts are made of few phrases, so they share prefixes, and blocks that follow other ones.
    phrases = [random.choices(range(model.POISON), k=4) for _ in range(random.choice([2, 3]))]
    # Short prompts with long answers, all at once, outgrow the pool.
    growing = longest < 16 and random.random() < 0.2
    longest_prompt, longest_answer = (4, 10) if growing else (longest - 1, 4)
    longest_answer += 3 * (weights.architecture.drafter is not None)
    longest_gap_s = random.choice([0.002] if growing else [0.002, 0.05, 0.05, 3.0])
    lengths = [1] + [random.randint(2, longest_prompt) for _ in range(3)] * 3
    count = random.randint(2, 5)
    poison_at = random.randrange(count) if poisoned else None
    requests = []
    for number in range(count):
        prompt = [token for phrase in random.choices(phrases, k=longest) for token in phrase]
        del prompt[random.choice(lengths) :]
        if number == poison_at:
            prompt[random.choice([0, -1])] = model.POISON
        room = longest - len(prompt)
        max_tokens = min(room, random.randint(1 + longest_answer // 2 * growing, longest_answer))
        max_tokens = room + 1 if random.random() < 0.02 else max_tokens
        who = random.choice([b"a", b"a", b"b"]), random.choice([0, 0, 0, -1, 2])
        engine_requests = _pick_engine_requests(random, weights, number, prompt, max_tokens)
        requests.append(Request(engine_requests, longest_gap_s * random.random() ** 2, *who))
    return tuple(requests)


def _pick_engine_requests(random, weights, number, prompt, max_tokens):
    min_tokens = random.choice([0, 0, random.randint(0, max_tokens)])
    temperature = random.choice([0, 1])
    samplings = [
        pb.Sampling(temperature=temperature, top_p=1, seed=number, choice=choice)
        for choice in range(random.choice([1] * 7 + [2, 3, 4]))
    ]
    stops = ()
    if random.random() < 0.3:
        stops = (random.choice(model.answer(weights, prompt, samplings[0], max_tokens)),)
    return tuple(
        EngineRequest(prompt, max_tokens, min_tokens, stops, sampling) for sampling in samplings
    )


def fresh_request(scenario, number):
    """Shares no prefix with any other, and is too long for a decode worker to prefill."""
    prompt = [(number + position) % model.POISON for position in range(5)]
    assert len(prompt) - 1 > scenario.local_prefill_tokens
    return Request((EngineRequest(prompt, 1, sampling=pb.Sampling(top_p=1, seed=number)),))
