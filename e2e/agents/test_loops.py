"""Each agent library, unmodified, finishes a tool loop on a real model with no setting of ours.

`make test-agents` installs the libraries in an environment of their own, named by AGENTS_PYTHON.
"""

import json
import os
import subprocess

import pytest

from e2e.agents import loops
from tests.support.deployment import DIRECT, deploy

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# By default it samples at a temperature of 1, where so small a model often goes astray.
DRAWS = 5
LOOP_TIMEOUT_S = 180
# Each stops a library from reaching a server of its own.
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
}
# Anthropic's tool runner asks for stored state once, and goes on without it.
HARMLESS_FAILURES = {("/v1/messages", "thread", "needs_state")}


@pytest.fixture(scope="module")
def server():
    with deploy(MODEL) as deployment:
        yield deployment


def run_loop(name, url):
    """Returns what it printed last, or what went wrong. It gets none of the caller's keys."""
    env = OFFLINE | {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
    env |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "none")
    command = [os.environ["AGENTS_PYTHON"], loops.__file__, name, MODEL]
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=LOOP_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return {"error": "it did not end"}
    return {"error": done.stderr} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def failures(url):
    with DIRECT.open(f"{url}/status/requests", timeout=30) as response:
        return {(e["route"], e["field"], e["reason"]) for e in json.load(response)["failures"]}


@pytest.mark.parametrize("name", loops.LOOPS)
def test_the_tool_is_called_and_its_result_is_in_the_answer(server, name):
    for draw in range(1, DRAWS + 1):
        earlier = failures(server.url)
        result = run_loop(name, server.url)
        print(f"{name}, draw {draw}: {result}")
        assert failures(server.url) - earlier <= HARMLESS_FAILURES
        if "Oslo" in result.get("cities", ()) and "17" in (result["answer"] or ""):
            return
    pytest.fail(f"none of {DRAWS} draws finished the loop")
