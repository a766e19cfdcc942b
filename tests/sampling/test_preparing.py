"""A request waits for its grammar outside the batch."""

import asyncio

import pytest

from disagg_api.errors import Code, RequestError
from disagg_worker.core.request import Finish
from disagg_worker.core.sequence import Grammar, LogitsParams
from disagg_worker.engine.engine import Engine
from tests.worker.driving import request_for, scheduler, sevens
from tests.worker.test_engine import settle


@pytest.fixture
async def overtaken():
    """An engine, its request that waits for a grammar while another has been served, and the
    future that it waits for."""
    grammar = asyncio.get_running_loop().create_future()

    async def run_step(seqs, on_layers):
        return [sevens(seq) for seq in seqs]

    engine = Engine(scheduler(), run_step, lambda: None, lambda *_: grammar)
    running = asyncio.create_task(engine.run())
    waiting, plain = (
        request_for(2, logits_params=LogitsParams(grammar=Grammar("a"))),
        request_for(3),
    )
    for request in (waiting, plain):
        engine.submit(request, lambda _: None)
    await settle()
    assert (waiting.outcome, waiting.held_blocks, plain.outcome) == (None, 0, Finish.LENGTH)
    assert not engine.owes_progress
    yield engine, waiting, grammar
    assert not engine.requests
    assert not running.done()
    running.cancel()


async def test_it_runs_once_its_grammar_is_ready(overtaken):
    _, request, grammar = overtaken
    grammar.set_result(None)
    await settle()
    assert request.outcome is Finish.LENGTH


@pytest.mark.parametrize(
    ("error", "code"),
    [(RequestError(Code.INVALID_REQUEST, "no"), Code.INVALID_REQUEST), (OSError(), Code.INTERNAL)],
)
async def test_it_ends_with_its_grammar_s_failure(overtaken, error, code):
    _, request, grammar = overtaken
    grammar.set_exception(error)
    await settle()
    assert request.outcome.code is code


async def test_its_end_stops_the_work_on_its_grammar(overtaken):
    engine, request, grammar = overtaken
    engine.end(request, Finish.CANCELLED)
    await settle()
    assert grammar.cancelled()
