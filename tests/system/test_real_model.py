"""The documented example: the real model, two prefill workers and one decode worker."""

import json
import subprocess

import openai
import pytest
from click.testing import CliRunner

from disagg_cli.main import main
from tests.release.commands import send_the_requests
from tests.support.deployment import deploy
from tests.support.models import REAL_MODEL, real_model
from tests.support.traffic import all_at_once, arguments, one_by_one, total

PROMPT = "NVIDIA is a great company because"


@pytest.fixture(scope="module")
def example():
    with deploy(REAL_MODEL, prefill=2, decode=1) as deployment:
        yield deployment


@pytest.fixture
def api(example):
    with openai.OpenAI(base_url=f"{example.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_incident_d_the_example_works_on_its_first_request_with_no_variable_set(example, api):
    request = {"model": REAL_MODEL, "prompt": PROMPT, "max_tokens": 16, "temperature": 0}
    curl = ["curl", "-sS", "--fail-with-body", "--noproxy", "*", f"{example.url}/v1/completions"]
    curl += ["-H", "Content-Type: application/json", "-d", json.dumps(request)]
    through_curl = json.loads(subprocess.run(curl, capture_output=True, check=True).stdout)
    through_client = api.completions.create(**request)

    assert through_curl["choices"][0]["text"] == through_client.choices[0].text
    assert through_client.usage.completion_tokens == 16
    example.wait_for(lambda: sum(w["handoffs"] for w in example.workers("prefill")) == 2)
    example.wait_for(lambda: example.workers("decode")[0]["handoffs"] == 2)
    for worker in example.workers():
        assert (worker["state"], worker["transport"]) == ("ready", "ucx")
        assert worker["kernels"].startswith("cpu-")


def test_decode_does_not_compute_the_prompt(example, api):
    before = {role: total(example, role, "computed_tokens") for role in ("prefill", "decode")}
    api.completions.create(**arguments(REAL_MODEL, list(range(1000, 1100)), max_tokens=5))
    assert total(example, "prefill", "computed_tokens") - before["prefill"] == 99
    assert total(example, "decode", "computed_tokens") - before["decode"] == 5


def test_blocks_that_decode_has_are_not_sent_again(example, api):
    token_bytes, prefix = 30 * 2 * 3 * 64 * 2, list(range(2000, 2064))
    api.completions.create(**arguments(REAL_MODEL, [*prefix, 5], max_tokens=1))
    before = total(example, "decode", "handoff_bytes")
    reply = api.completions.create(**arguments(REAL_MODEL, [*prefix, 6, 7, 8], max_tokens=1))
    assert total(example, "decode", "handoff_bytes") - before == 16 * token_bytes
    assert reply.usage.prompt_tokens_details.cached_tokens == 64


def test_a_streamed_chat_equals_the_whole_one_and_ends_by_itself(api):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": REAL_MODEL, "messages": messages, "temperature": 0, "max_tokens": 60}
    whole = api.chat.completions.create(**request).choices[0]
    chunks = api.chat.completions.create(**request, stream=True)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == whole.message.content
    assert "Paris" in whole.message.content
    assert whole.finish_reason == "stop"


def test_the_manual_s_requests_work(example, tmp_path, monkeypatch):
    def disagg(*words, stdin):
        result = CliRunner().invoke(main, words, stdin, catch_exceptions=False)
        assert result.exit_code == 0, result.output

    monkeypatch.chdir(tmp_path)
    send_the_requests(example.url, disagg, tmp_path)


@pytest.mark.long
async def test_bfloat16_tokens_are_the_same_split_in_a_batch_as_unsplit_and_alone(example):
    requests = [
        arguments(REAL_MODEL, f"{index}. {PROMPT} " * (1 + index % 3), 4, seed=index or None)
        for index in range(32)
    ]
    with deploy(REAL_MODEL, prefill=0) as unsplit:
        expected = await one_by_one(unsplit, requests)
    assert await all_at_once(example, requests) == expected


@pytest.mark.long
async def test_float32_tokens_through_the_hand_off_are_those_of_transformers():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(real_model())(PROMPT, return_tensors="pt")
    reference = AutoModelForCausalLM.from_pretrained(real_model(), dtype=torch.float32)
    expected = reference.generate(**prompt, max_new_tokens=16, do_sample=False)[0, -16:].tolist()
    with deploy(REAL_MODEL, settings={"model.dtype": "float32"}) as split:
        assert await one_by_one(split, [arguments(REAL_MODEL, PROMPT, 16)]) == [expected]
        assert total(split, "decode", "handoffs") == 1
