"""How steps follow one another on the model's thread, with runners of both kinds."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from disagg_api.spec.speculation import Speculation
from disagg_worker.core.sequence import PLACEHOLDER_TOKEN, SamplingContext, ScheduledSeq
from disagg_worker.executor.executor import run_steps
from tests.speculation.toy import GREEDY, LAYOUT, ToyPass, ToyPasses, markov

COUNTS_UP = markov(np.roll(np.eye(10), 1, axis=1))
either_runner = pytest.mark.parametrize("asynchronous", [False, True], ids=["host", "device"])


def steps_of(passes, **spec):
    settings = SimpleNamespace(speculation=Speculation(**spec), max_batch_tokens=64)
    run = run_steps(passes, ThreadPoolExecutor(1), settings, LAYOUT)
    return lambda *seqs: asyncio.ensure_future(run(seqs, lambda layers: None))


def first(context, block=0, **more):
    return ScheduledSeq(list(context.tokens), 0, [[block]], GREEDY, context=context, **more)


def carried(context, start, block=0, index=0, **more):
    more |= {"carried_from": index, "context": context}
    return ScheduledSeq([PLACEHOLDER_TOKEN], start, [[block]], GREEDY, **more)


async def test_a_plain_step_is_launched_before_the_one_before_it_has_ended(monkeypatch):
    passes, context = ToyPasses(COUNTS_UP, asynchronous=True), SamplingContext([3], 1)
    both_launched, tokens, launch = threading.Event(), ToyPass.tokens, passes.launch

    def held_back(self):
        if threading.current_thread().name.startswith("device-events"):
            assert both_launched.wait(30)
        return tokens(self)

    def counted(*arguments):
        launched = launch(*arguments)
        if len(passes.launched) == 2:
            both_launched.set()
        return launched

    monkeypatch.setattr(ToyPass, "tokens", held_back)
    passes.launch, run = counted, steps_of(passes)
    results = await asyncio.gather(run(first(context)), run(carried(context, 1)))
    assert [outcome.tokens for (outcome,) in results] == [[4], [5]]
    assert not passes.fetched


@either_runner
async def test_tokens_are_carried_into_and_out_of_a_step_that_drafts(asynchronous):
    run = steps_of(
        ToyPasses(COUNTS_UP, asynchronous=asynchronous), method="ngram", ngram={"maxMatch": 3}
    )
    looping, other = SamplingContext([1, 2, 3, 9, 0], 5), SamplingContext([6], 1)
    one = run(first(other, 1), first(looping))
    two = run(carried(looping, 5, index=1, propose=2), carried(other, 1, 1))
    three = run(carried(other, 2, 1, index=1))
    assert [outcome.tokens for outcome in await one] == [[7], [1]]
    assert [outcome[:2] for outcome in await two] == [([2], []), ([8], [])]
    assert [outcome.tokens for outcome in await three] == [[9]]
    looping.tokens.extend([1, 2])
    (outcome,) = await run(ScheduledSeq([2], 6, [[0]], GREEDY, propose=2, context=looping))
    assert outcome[:2] == ([3], [9, 0])


@either_runner
async def test_a_token_that_never_came_is_not_carried_and_nothing_is_drafted(asynchronous):
    def model(history):
        return COUNTS_UP(history) * (np.nan if history == [3] else 1)

    run = steps_of(ToyPasses(model, COUNTS_UP, asynchronous), method="draft", model="toy")
    context = SamplingContext([3], 1)
    (failed,), (after,) = await asyncio.gather(
        run(first(context)), run(carried(context, 1, propose=3))
    )
    assert failed.error
    assert not after.tokens
    assert not after.drafts


@either_runner
async def test_a_step_that_fails_does_not_fail_the_next(asynchronous):
    def model(history):
        if history == [3]:
            raise MemoryError
        return COUNTS_UP(history)

    run = steps_of(ToyPasses(model, asynchronous=asynchronous))
    failing, fine = run(first(SamplingContext([3], 1))), run(first(SamplingContext([5], 1), 1))
    with pytest.raises(MemoryError):
        await failing
    assert (await fine)[0].tokens == [6]
