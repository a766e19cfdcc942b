"""What the how-tos show beyond their commands: the agent's loop, and a request's figures."""

import asyncio
import json
import re
import sys

import aiohttp
import pytest

from disagg_api.model_files import fetch
from disagg_router.dispatch.timeline import Phase
from disagg_router.text.tokenizer import Tokenizer
from e2e.harness.tools import REPO
from tests.release.manual import blocks_in
from tests.router.scripted import ScriptedWorker, make_spec
from tests.support.models import REAL_MODEL
from tests.support.polling import until
from tests.support.routers import listening, running_router

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def block_of(page, language):
    (text,) = (b.text for b in blocks_in(language) if b.place.startswith(f"docs/how-to/{page}:"))
    return text


@pytest.fixture
async def url():
    """A real router. Its worker calls the tool, and then repeats the result that it is shown."""
    tokenizer, worker = Tokenizer(fetch(REAL_MODEL, None, weights=False)), ScriptedWorker()

    def choose_answer(submit):
        prompt = tokenizer.decode(submit.token_ids, skip_special_tokens=False)
        result = re.search(r"It is \d+ degrees.*?\.", prompt)
        worker.script = tokenizer.backend.encode(f"{result[0] if result else CALL}<|im_end|>").ids

    worker.on_submit = choose_answer
    async with (
        listening(worker) as endpoint,
        running_router(make_spec(), tokenizer, [endpoint]) as router,
    ):
        await until(lambda: router.dispatcher.health.is_serving)
        yield router.url


async def test_the_agent_calls_its_tool_and_answers_with_the_result(url):
    script = block_of("agent.md", "python")
    assert "http://localhost:8000" in script
    script = script.replace("http://localhost:8000", url)
    agent = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, stdout=asyncio.subprocess.PIPE, env={}
    )
    output, _ = await agent.communicate()
    assert output.decode().splitlines() == [
        'Calling get_weather {"city": "Oslo"}',
        "It is 17 degrees and sunny in Oslo.",
    ]


async def test_the_figures_of_a_slow_request_are_those_of_a_real_reply(url):
    shown = json.loads(block_of("slow-request.md", "json"))
    body = {"prompt": "Hello", "return_stats": True}
    async with aiohttp.ClientSession(url) as http, http.post("/v1/completions", json=body) as reply:
        assert shown.keys() <= (await reply.json())["stats"].keys()
    assert sum(phase["us"] for phase in shown["phases"].values()) == shown["total_us"]
    page = (REPO / "docs/how-to/slow-request.md").read_text()
    # A request that spent time in `starting` never got an answer.
    assert [phase for phase in Phase if f"`{phase}`" not in page] == [Phase.STARTING]
