"""Drives a scheduler by hand, with blocks of four tokens."""

import itertools

from disagg_api.fairness import Share
from disagg_worker.core.request import GenerationParams, Peer, Request
from disagg_worker.core.scheduler_config import SchedulerConfig
from disagg_worker.core.sequence import SeqOutput
from disagg_worker.scheduler.scheduler import Scheduler

PREFILL = Peer("127.0.0.1:1", "life")
_distinct = itertools.count(100)


def scheduler(*blocks, **config):
    counts = blocks or (8,)
    sizes = {"max_seq_len": counts[0] * 4, "max_batch_size": 8, "max_batch_tokens": 64}
    sizes |= {"max_outputs": 64, "block_tokens": 4, "vocab_size": 10**6}
    return Scheduler(SchedulerConfig(block_counts=counts, **(sizes | config)))


def request_for(prompt, new=4, salt=b"", share=Share(), **wanted):  # noqa: B008
    tokens = [next(_distinct)] * prompt if isinstance(prompt, int) else list(prompt)
    return Request(
        tokens, GenerationParams(len(tokens) + new, **wanted) if new else None, salt, share=share
    )


def add(to, *args, **kwargs):
    request = request_for(*args, **kwargs)
    to.add(request)
    return request


def grant(of, request):
    """As if its prefill worker started on it at once."""
    of.admit()
    of.granted(request)
    of.admit()
    return request


def begin(of, budget=64):
    of.admit()
    of.allocate_slots()
    return of.begin(of.plan(budget))


def sampled(*tokens):
    return [SeqOutput([] if token is None else [token]) for token in tokens]


def sevens(seq):
    """A model that only says 7, with a drafter that knows it."""
    return SeqOutput([7] * seq.outputs, [7] * seq.propose)


def step(of, budget=64, model=sevens):
    begun = begin(of, budget)
    of.complete(begun, [model(seq) for seq in begun.seqs])
    return begun.seqs


def run(of, budget=64):
    return [(seq.start, seq.end) for seq in step(of, budget)]


def finish(of, budget=64):
    for _ in range(200):
        if not run(of, budget):
            return
    raise AssertionError("still running")


def held(of, dp_rank=0):
    return [group.pool.usage.held for group in of.managers[dp_rank].groups]
