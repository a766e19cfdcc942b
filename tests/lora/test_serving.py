"""Real processes give peft's tokens: in one batch, through a hand-off, a kill and the tiers."""

import os
import shutil
import signal

import anthropic
import openai
import pytest

from tests.lora.saved import greedy_tokens, peft_model, save_adapter
from tests.model.harness import random_tokens
from tests.support.deployment import deploy
from tests.support.injection import Injector
from tests.support.models import SMALL_VOCABULARY
from tests.support.polling import attempts
from tests.support.traffic import all_at_once, arguments, client, metric, total
from tests.support.trouble import busy, is_gone, stream_through, until

PROMPT = random_tokens(40, SMALL_VOCABULARY)
LONG = 100


def listed(folders):
    return [{"name": name, "path": str(folder)} for name, folder in folders.items()]


@pytest.fixture(scope="module")
def expected(base, adapters):
    folders = adapters | {"base": None}
    answers = {n: greedy_tokens(peft_model(base, f), PROMPT, LONG) for n, f in folders.items()}
    assert len({tuple(answer[:12]) for answer in answers.values()}) == len(answers)
    return answers


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Injector(tmp_path_factory.mktemp("orders"))


@pytest.fixture(scope="module")
def changing(adapters, tmp_path_factory):
    return shutil.copytree(adapters["plain"], tmp_path_factory.mktemp("changing") / "adapter")


@pytest.fixture(scope="module")
def fleet(base, adapters, changing, faults, tmp_path_factory):
    dora = save_adapter(base, tmp_path_factory.mktemp("dora"), use_dora=True)
    others = {"changing": changing, "dora": dora, "absent": dora / "absent"}
    settings = {
        "model.servedName": "base",
        "model.adapters": listed(adapters | others),
        "engine.lora": {"slots": 4, "maxRank": 16},
        "engine.drainTimeout": "300ms",
    }
    with deploy(base, settings=settings, env=faults.env) as deployment:
        yield deployment


async def ask(fleet, name, count=12, prompt=PROMPT):
    """Gives the tokens, and how many of the prompt's were cached."""
    async with client(fleet) as api:
        reply = await api.completions.create(**arguments(name, prompt, count))
    assert reply.model == name
    return reply.choices[0].token_ids, reply.usage.prompt_tokens_details.cached_tokens


async def test_no_cached_block_is_shared_between_adapters(fleet, expected):
    for cached in (0, 32):
        for name, answer in expected.items():
            assert await ask(fleet, name) == (answer[:12], cached)
    assert total(fleet, "decode", "handoffs") >= len(expected)


async def test_new_files_are_a_new_version_with_no_cached_block(
    fleet, adapters, changing, expected
):
    assert await ask(fleet, "changing") == (expected["plain"][:12], 0)
    shutil.copytree(adapters["patterned"], changing, dirs_exist_ok=True)
    for _ in attempts(60):
        if (answer := await ask(fleet, "changing")) != (expected["plain"][:12], 32):
            break
    assert answer == (expected["patterned"][:12], 0)


@pytest.mark.parametrize(
    ("name", "words"), [("dora", "it sets use_dora"), ("absent", "the folder .* does not exist")]
)
async def test_a_bad_adapter_is_refused_by_name(fleet, expected, name, words):
    workers = {worker["id"] for worker in fleet.workers()}
    with pytest.raises(openai.BadRequestError, match=f"adapter '{name}' is refused: {words}"):
        await ask(fleet, name)
    assert (await ask(fleet, "plain"))[0] == expected["plain"][:12]
    assert {worker["id"] for worker in fleet.workers()} == workers


async def test_a_client_cannot_give_a_path(fleet, adapters):
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        await ask(fleet, str(adapters["plain"]))


async def test_every_dialect_lists_and_chooses_adapters(fleet, adapters):
    talk = [{"role": "user", "content": "Hello"}]
    async with (
        client(fleet) as api,
        anthropic.AsyncAnthropic(base_url=fleet.url, api_key="-") as other,
    ):
        names = [model.id async for model in api.models.list()]
        assert names[:5] == ["base", *adapters]
        assert [model.id async for model in other.models.list()] == names
        assert (await api.models.retrieve("plain")).parent == "base"
        texts, greedy = set(), {"extra_body": {"temperature": 0}}
        for name in ("base", "plain"):
            chat = await api.chat.completions.create(
                model=name, messages=talk, max_tokens=16, **greedy
            )
            response = await api.responses.create(
                model=name, input=talk, max_output_tokens=16, **greedy
            )
            message = await other.messages.create(
                model=name, messages=talk, max_tokens=16, **greedy
            )
            assert chat.model == response.model == message.model == name
            assert (
                chat.choices[0].message.content == response.output_text == message.content[0].text
            )
            texts.add(response.output_text)
    assert len(texts) == 2


async def test_four_adapters_in_one_batch_through_a_hand_off_and_a_kill(fleet, expected, faults):
    # A salt of their own, so that each is handed off.
    requests = [arguments(name, PROMPT, LONG) for name in expected]
    for request in requests:
        request["extra_body"]["cache_salt"] = "kill"
    handoffs = total(fleet, "decode", "handoffs")

    async def trouble():
        victim = busy(fleet, "decode")
        assert victim["requests"] == len(requests)
        assert total(fleet, "decode", "handoffs") == handoffs + len(requests)
        os.kill(victim["pid"], signal.SIGKILL)

    assert await stream_through(fleet, requests, faults, trouble) == list(expected.values())
    assert metric(fleet.url, "disagg_migrations_total") == len(requests)


async def test_with_ranks_drafts_tiers_and_too_few_slots(base, adapters, expected, tmp_path):
    settings = {
        "model.servedName": "base",
        "model.adapters": listed(adapters),
        "engine.lora": {"slots": 2, "maxRank": 16},
        "engine.speculation": {"method": "draft", "model": str(base)},
        "engine.kvCache": {"maxTokens": 256, "hostTokens": 256, "disk": {"path": str(tmp_path)}},
        "engine.maxSeqLen": 256,
        "engine.kernels": "cpu",
        "prefill.parallel.pipeline": 2,
        "decode.parallel.tensor": 2,
    }
    requests = [arguments(name, PROMPT, 40) for name in expected] * 2
    with deploy(base, settings=settings) as fleet:
        for _ in range(2):
            assert await all_at_once(fleet, requests) == [a[:40] for a in expected.values()] * 2


async def test_an_adapters_kv_moves_with_its_answer_and_comes_back_from_disk(
    base, adapters, expected, faults, tmp_path
):
    settings = {
        "model.adapters": listed(adapters),
        "engine.drainTimeout": "200ms",
        "engine.kvCache.disk": {"path": str(tmp_path), "maxDelay": "1m"},
    }
    with deploy(base, prefill=0, decode=2, settings=settings, env=faults.env) as fleet:

        async def trouble():
            os.kill(busy(fleet, "decode")["pid"], signal.SIGTERM)
            await until(fleet, lambda: metric(fleet.url, "disagg_migrations_total"))

        request = arguments("patterned", PROMPT, LONG)
        assert await stream_through(fleet, [request], faults, trouble) == [expected["patterned"]]
        assert metric(fleet.url, "disagg_moves_total") == 1

        # No pool has it any more, and only its own adapter finds it on disk.
        survivor = next(w for w in fleet.workers() if w["state"] == "ready")
        fleet.wait_for(lambda: not metric(survivor["probes"], "disagg_worker_disk_pending_blocks"))
        os.kill(survivor["pid"], signal.SIGKILL)
        fleet.wait_for(lambda: is_gone(fleet, survivor))
        assert await ask(fleet, "plain") == (expected["plain"][:12], 0)
        assert await ask(fleet, "patterned") == (expected["patterned"][:12], 32)
