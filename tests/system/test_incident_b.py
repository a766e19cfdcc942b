"""DeepSeek-V4 in a decode-only benchmark, with MTP and attention data parallelism.

Another server hung here in silence: each look at its gate grew every waiting request's cache, and
its guard against a gate that can never fill saw only one rank's share.
"""

import asyncio
import json
import random
import subprocess
import time

import openai
import pytest

from tests.model.harness import transformers_logits, transformers_model
from tests.support.deepseek_v4 import CONFIG, tiny_v4
from tests.support.deployment import DISAGG, deploy
from tests.support.quantize import plain_twin, quantize
from tests.support.traffic import all_at_once, arguments, client, total, wait_until_no_block_is_held
from tests.support.trouble import until

# Either side of the window's and the compressors' boundaries.
TOO_LONG, *PROMPTS = (
    random.Random(length).choices(range(CONFIG["vocab_size"]), k=length)
    for length in (900, 380, 257, 129, 120, 2)
)
GATE = len(PROMPTS)
NEW_TOKENS = 14
STALL_S = 3
SETTINGS = {
    "engine.device": "cpu",
    "engine.maxBatchTokens": 100,
    "engine.maxBatchSize": 8,
    "engine.speculation.method": "mtp",
    "engine.speculation.draftTokens": 3,
    "decode.parallel": {"tensor": 2, "expert": 2, "attentionData": True},
    "decode.engine.batchGate": GATE,
    "decode.engine.stallTimeout": f"{STALL_S}s",
    # For each rank: three of the longest prompt, so that neither could fill the gate alone.
    "decode.engine.kvCache.maxTokens": 1536,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v4")
    return quantize(tiny_v4(folder / "plain", mtp=True), folder / "published", "v4")


@pytest.fixture(scope="module")
def reference(model, tmp_path_factory):
    return transformers_model(plain_twin(model, tmp_path_factory.mktemp("v4") / "twin"))


@pytest.fixture(
    scope="module", params=[(True, "ucx"), (False, "nixl")], ids=["overlap-ucx", "no-overlap-nixl"]
)
def gated(model, request):
    overlap, transport = request.param
    settings = SETTINGS | {"engine.overlap": overlap, "engine.transport": transport}
    with deploy(model, settings=settings) as deployment:
        assert [worker["transport"] for worker in deployment.workers()] == [transport] * 2
        yield deployment
        wait_until_no_block_is_held(deployment)
        assert "stalled" not in deployment.log


def decode_state(deployment):
    (worker,) = deployment.workers("decode")
    counters = {name: total(deployment, "decode", name) for name in ("steps", "generated_tokens")}
    return {key: worker[key] for key in ("id", "state", "kv")} | counters


async def settled_decode_state(deployment):
    """A worker's last report of a transfer comes some time after the transfer."""
    before = None
    while (state := decode_state(deployment)) != before:
        before = state
        await asyncio.sleep(1)
    return state


async def test_waiting_at_the_gate_grows_no_cache_and_the_full_batch_is_right(
    gated, model, reference
):
    *early, last = requests = [arguments(model, prompt, NEW_TOKENS) for prompt in PROMPTS]
    handoffs = gated.workers("decode")[0]["handoffs"] + len(early)
    waiting = asyncio.ensure_future(all_at_once(gated, early))
    await until(gated, lambda: gated.workers("decode")[0]["handoffs"] == handoffs)
    before = await settled_decode_state(gated)
    deadline = time.monotonic() + 1.5 * STALL_S
    assert before["state"] == "ready"
    assert before["kv"]["held"] > 0
    while time.monotonic() < deadline:
        await asyncio.sleep(0.25)
        assert decode_state(gated) == before
    assert not waiting.done()

    (last_answer,) = await all_at_once(gated, [last])
    answers = [*await waiting, last_answer]
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        ends = range(len(prompt), len(prompt) + NEW_TOKENS)
        assert answer == transformers_logits(reference, prompt + answer, ends).argmax(1).tolist()
    assert total(gated, "decode", "drafted_tokens") > 0
    assert await all_at_once(gated, requests) == answers
    assert total(gated, "decode", "reused_tokens") > 0


async def test_a_gate_that_cannot_fill_fails_at_once_and_says_how_many_fit(gated, model):
    """One request this long fits on each of the two ranks."""
    steps = total(gated, "prefill", "steps")
    with pytest.raises(openai.BadRequestError, match="5 requests, but only 2 of") as refusal:
        await all_at_once(gated, [arguments(model, TOO_LONG)])
    assert refusal.value.code == "gate_cannot_fill"
    assert total(gated, "prefill", "steps") == steps


async def test_chats_fill_the_gate(gated, model):
    async with client(gated) as api:
        chat = await api.chat.completions.create(
            model=str(model), messages=[{"role": "user", "content": "Hi"}], max_tokens=2, n=GATE
        )
    assert (chat.usage.prompt_tokens, len(chat.choices)) == (6, GATE)


def test_the_decode_only_benchmark_runs(gated, tmp_path):
    options = (
        f"--url={gated.url} --only=decode --concurrency={GATE} --requests={GATE} "
        f"--vocabulary={CONFIG['vocab_size']} --input-tokens=130 --output-tokens=24 --seed=1"
    )
    report = tmp_path / "bench.json"
    subprocess.run([*DISAGG, "bench", *options.split(), "--json", report], check=True)
    (run,) = json.loads(report.read_text())["runs"].values()
    assert (run["requests"], run["failed"], run["output_tokens"]) == (GATE, 0, GATE * 24)
    assert run["full_batch_tokens_per_s"] > 0
