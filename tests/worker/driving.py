"""Drives a scheduler by hand, with blocks of four tokens."""

import itertools

from disagg_api.fairness import Share
from disagg_worker.core.request import Generation, Peer, Request
from disagg_worker.core.scheduler_config import Limits
from disagg_worker.core.sequence import Outcome
from disagg_worker.scheduler.scheduler import Scheduler

PREFILL = Peer("127.0.0.1:1", "life")
_distinct = itertools.count(100)


def scheduler(*blocks, **limits):
    counts = blocks or (8,)
    sizes = {"max_seq_len": counts[0] * 4, "max_batch_size": 8, "max_batch_tokens": 64}
    sizes |= {"max_outputs": 64, "block_tokens": 4, "vocab_size": 10**6}
    return Scheduler(Limits(block_counts=counts, **(sizes | limits)))


def request_for(prompt, new=4, salt=b"", share=Share(), **wanted):  # noqa: B008
    tokens = [next(_distinct)] * prompt if isinstance(prompt, int) else list(prompt)
    return Request(
        tokens, Generation(len(tokens) + new, **wanted) if new else None, salt, share=share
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
    of.make_room()
    return of.begin(of.plan(budget))


def sampled(*tokens):
    return [Outcome([] if token is None else [token]) for token in tokens]


def sevens(chunk):
    """A model that only says 7, with a drafter that knows it."""
    return Outcome([7] * chunk.outputs, [7] * chunk.propose)


def step(of, budget=64, model=sevens):
    begun = begin(of, budget)
    of.complete(begun, [model(chunk) for chunk in begun.chunks])
    return begun.chunks


def run(of, budget=64):
    return [(chunk.start, chunk.end) for chunk in step(of, budget)]


def finish(of, budget=64):
    for _ in range(200):
        if not run(of, budget):
            return
    raise AssertionError("still running")


def held(of, owner=0):
    return [group.pool.usage.held for group in of.owners[owner].groups]
