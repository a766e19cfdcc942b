"""Tool loops on the real model, through the `openai` and `anthropic` SDKs."""

import asyncio
import os
import signal

import pytest

from tests.support.deployment import deploy
from tests.support.dialects import strict_clients
from tests.support.models import REAL_MODEL
from tests.support.traffic import metric
from tests.support.trouble import held_streams, until

# The model is too small to choose a call, so it must make one, and within this schema.
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "pattern": "^[A-Z][a-z]{20}$"}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTIONS = [{"name": "weather", "description": "The weather", "parameters": PLACE}]
# Sampled, so that any difference between the prompts shows.
SAMPLING = {"temperature": 1, "seed": 3}


@pytest.fixture(scope="module")
def fleet(faults):
    with deploy(REAL_MODEL, prefill=0, env=faults.env) as deployment:
        yield deployment


@pytest.fixture
async def new_talks(fleet):
    async with strict_clients(fleet.url) as sdks:
        yield lambda: sdks.conversations(REAL_MODEL, "What is the weather in Oslo?", FUNCTIONS)


async def ask(talk, **fields):
    """Leaves out the cached tokens, which depend on the earlier requests."""
    reply = await talk.reply(**fields, **SAMPLING)
    return reply._replace(usage=reply.usage[:1] + reply.usage[2:])


async def test_the_dialects_finish_the_same_loop_whole_and_streamed(new_talks):
    async def loop(talk, stream):
        first = await ask(talk, stream=stream, choice="weather")
        talk.give("It is 17 degrees and foggy.")
        return first, await ask(talk, stream=stream, choice="none", limit=12)

    runs = [(talk, stream) for stream in (False, True) for talk in new_talks()]
    expected = await loop(*runs[0])
    assert [name for name, _ in expected[0].calls] == ["weather"]
    assert expected[1].text
    assert await asyncio.gather(*(loop(*run) for run in runs[1:])) == [expected] * 5


async def test_a_worker_killed_in_the_middle_of_a_streamed_call_changes_nothing(
    fleet, faults, new_talks
):
    expected, talks = await ask(new_talks()[0], choice="weather"), new_talks()
    streams = (ask(talk, stream=True, choice="weather") for talk in talks)
    async with held_streams(fleet, faults, expected.usage[1] - 8, streams) as replies:
        await until(fleet, lambda: all("city" in "".join(talk.pieces) for talk in talks))
        assert not any("".join(talk.pieces).endswith("}") for talk in talks)
        os.kill(fleet.workers("decode")[0]["pid"], signal.SIGKILL)
    assert await replies == [expected] * 3
    assert metric(fleet.url, "disagg_migrations_total") == 3
