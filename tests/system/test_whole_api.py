"""Each feature of the API through the `openai` client and real workers.

Every request goes whole and streamed to two deployments, and the four answers must be equal. One is
a single plain worker. The other is split, with chunked prompts, overlap and n-gram drafts.
"""

import asyncio
import os
import re
import signal
from typing import Literal

import openai
import pydantic
import pytest
import tokenizers

from tests.support.deployment import deploy
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.traffic import client, metric, total
from tests.support.trouble import held_streams, until

END_OF_THINKING = SMALL_VOCABULARY + 1
END_OF_TEXT = [0, 2]
TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"
    "<|im_start|>{{ '<think>' if thinking else '</think>' }}"
)
SPLIT = {
    "engine.maxBatchTokens": 24,
    "engine.speculation.method": "ngram",
    "engine.speculation.ngram.minMatch": 1,
}
PROMPT = list(range(70, 90)) * 2 + [5, 6, 7]
ASKED = [{"role": "user", "content": "Where shall we go, and for how long?"}]
GREEDY = {"prompt": PROMPT, "temperature": 0, "max_tokens": 40, "ignore_eos": True}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.1, "repetition_penalty": 1.1}
NEAR = 1e-3


class Trip(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Åre", "東京"]
    note: str = pydantic.Field(max_length=6)
    days: list[Literal[1, 22, 333]] = pydantic.Field(min_length=5, max_length=8)


TRIP = {"type": "json_schema", "json_schema": {"name": "trip", "schema": Trip.model_json_schema()}}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """It has a padded vocabulary, two end-of-text tokens, and the markers of reasoning."""
    config = {"vocab_size": SMALL_VOCABULARY + 13, "eos_token_id": END_OF_TEXT, "dtype": "float32"}
    folder = tiny_model(tmp_path_factory.mktemp("thinker"), small_vocabulary=True, **config)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def both(thinker, faults):
    simplest = {"engine.kvCache.prefixReuse": False, "engine.overlap": False}
    with (
        deploy(thinker, prefill=0, settings=simplest, wait=False) as single,
        deploy(thinker, settings=SPLIT, env=faults.env) as split,
    ):
        single.wait_until_ready()
        yield single, split


@pytest.fixture(scope="module")
def reference(thinker):
    """transformers' logits after each of the tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(thinker, dtype=torch.float32).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0]


async def answer(api, *, stream, choices=None, **fields):
    """The choices as plain data, put together if they are streamed, and the counts of tokens."""
    route, needed = api.completions, "prompt"
    if "messages" in fields:
        route, needed = api.chat.completions, "messages"
    request = {needed: fields.pop(needed), "model": (await api.models.list()).data[0].id}
    request["extra_body"] = {"seed": 1, "return_token_ids": True, **fields}
    if stream:
        request |= {"stream": True, "stream_options": {"include_usage": True}}
    reply, choices = await route.create(**request), {} if choices is None else choices
    async for part in reply if stream else just(reply):
        for choice in part.to_dict()["choices"]:
            choice["message"] = choice.pop("delta", None) or choice.get("message")
            if calls := (choice["message"] or {}).get("tool_calls"):
                # By their places, so that a streamed call's fragments merge.
                by_place = {call.pop("index", n): call["function"] for n, call in enumerate(calls)}
                choice["message"]["tool_calls"] = by_place
            merge(choices.setdefault(choice.pop("index"), {}), choice)
    assert not (stream and part.choices), "usage comes last, in a chunk of its own"
    usage = part.usage.prompt_tokens, part.usage.completion_tokens
    return [choices[index] for index in range(len(choices))], usage


async def just(reply):
    yield reply


def merge(whole, part):
    for key, value in part.items():
        if isinstance(value, dict):
            merge(whole.setdefault(key, {}), value)
        elif value:
            whole[key] = whole[key] + value if key in whole else value


@pytest.fixture
async def ask(both):
    async with client(both[0]) as single, client(both[1]) as split:

        async def ask(**fields):
            ways = [(api, stream) for api in (single, split) for stream in (False, True)]
            first, *others = await asyncio.gather(*(answer(a, stream=s, **fields) for a, s in ways))
            assert others == [first] * 3
            choices, (_, generated) = first
            assert generated == sum(len(choice.get("token_ids", ())) for choice in choices)
            return choices

        yield ask


async def test_n_choices_of_each_prompt_differ_and_come_in_order(ask):
    prompts, fields = [PROMPT, PROMPT[::-1]], {"n": 2, "ignore_eos": True}
    together = await ask(prompt=prompts, **fields)
    assert together == [choice for each in prompts for choice in await ask(prompt=each, **fields)]
    assert len({tuple(choice["token_ids"]) for choice in together}) == 4


async def test_logprobs_are_the_model_s_own_whatever_steers_the_answer(ask, reference):
    steered = GREEDY | PENALTIES | {"temperature": 1.5, "top_k": 9}
    (choice,) = await ask(**steered, logprobs=0, prompt_logprobs=3)
    tokens = PROMPT + choice["token_ids"]
    exact = reference(tokens).log_softmax(-1)
    own = [float(row[token]) for row, token in zip(exact, tokens[1:], strict=False)]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(own[len(PROMPT) - 1 :], abs=NEAR)
    first, *scored = choice["prompt_logprobs"]
    assert first is None
    for row, token, entries in zip(exact[: len(PROMPT) - 1], PROMPT[1:], scored, strict=True):
        wanted = {str(each): float(row[each]) for each in (token, *row.topk(3).indices.tolist())}
        assert {key: e["logprob"] for key, e in entries.items()} == pytest.approx(wanted, abs=NEAR)


async def test_a_greedy_token_s_logprob_equals_the_first_of_its_top_list(ask):
    (choice,) = await ask(
        messages=ASKED, temperature=0, max_tokens=30, logprobs=True, top_logprobs=5
    )
    assert len(choice["logprobs"]["content"]) == len(choice["token_ids"])
    for entry in choice["logprobs"]["content"]:
        top = entry.pop("top_logprobs")
        assert (entry, len(top)) == (top[0], 5)
        assert top == sorted(top, key=lambda each: -each["logprob"])


@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_echo_scores_the_prompt_as_an_evaluation_harness_asks(ask, reference, max_tokens):
    (choice,) = await ask(**GREEDY | {"max_tokens": max_tokens}, echo=True, logprobs=1)
    tokens, scores = PROMPT + choice.get("token_ids", []), choice["logprobs"]
    assert choice["text"].startswith("".join(scores["tokens"][: len(PROMPT)]))
    exact = reference(tokens).log_softmax(-1)
    own = [float(row[token]) for row, token in zip(exact, tokens[1:], strict=False)]
    assert scores["token_logprobs"] == pytest.approx([None, *own], abs=NEAR)


@pytest.mark.parametrize(
    "control",
    [
        {"presence_penalty": -1.5},
        {"frequency_penalty": 0.7},
        {"repetition_penalty": 1.6},
        {"logit_bias": {"80": 3.5, "81": 3}},
        PENALTIES | {"logit_bias": {"80": 4}},
    ],
    ids="+".join,
)
async def test_bias_and_penalties_pick_what_the_reference_picks(ask, reference, control):
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    (plain,), (choice,) = await ask(**GREEDY), await ask(**GREEDY, **control)
    tokens = choice["token_ids"]
    assert tokens != plain["token_ids"]
    repetition = RepetitionPenaltyLogitsProcessor(control.get("repetition_penalty", 1.0))
    for index, logits in enumerate(reference(PROMPT + tokens[:-1])[len(PROMPT) - 1 :]):
        for token, bias in control.get("logit_bias", {}).items():
            logits[int(token)] += bias
        (row,) = repetition(torch.tensor([PROMPT + tokens[:index]]), logits[None])
        counts = torch.tensor(tokens[:index], dtype=torch.long).bincount(minlength=len(row))
        row -= control.get("frequency_penalty", 0) * counts
        row -= control.get("presence_penalty", 0) * (counts > 0)
        assert row[tokens[index]] > row.max() - NEAR


async def test_min_p_keeps_to_the_tokens_that_transformers_keeps(ask, reference):
    from transformers import MinPLogitsWarper

    async def strays(min_p, least):
        (choice,) = await ask(**GREEDY | {"temperature": 1.5}, min_p=min_p)
        tokens = choice["token_ids"]
        kept = MinPLogitsWarper(least)(None, reference(PROMPT + tokens)[len(PROMPT) - 1 :] / 1.5)
        return any(row[token].isinf() for row, token in zip(kept, tokens, strict=False))

    assert not await strays(0.3, 0.3 - NEAR)
    assert await strays(0.3, 0.45)


async def test_a_stop_token_ends_the_answer_and_is_named(ask):
    (free,) = await ask(**GREEDY)
    stop = free["token_ids"][9]
    (choice,) = await ask(**GREEDY, stop_token_ids=[stop])
    assert choice["token_ids"] == free["token_ids"][: free["token_ids"].index(stop) + 1]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)


async def test_answers_follow_a_json_schema_and_the_client_parses_them(ask, both, thinker):
    fields = {"messages": ASKED, "n": 3, "max_tokens": 600, "seed": 1}
    choices = await ask(**fields, response_format=TRIP)
    trips = [Trip.model_validate_json(choice["message"]["content"]) for choice in choices]
    assert {choice["token_ids"][-1] for choice in choices} <= set(END_OF_TEXT)
    async with client(both[1]) as api:
        reply = await api.chat.completions.parse(model=str(thinker), response_format=Trip, **fields)
    assert [choice.message.parsed for choice in reply.choices] == trips


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"guided_regex": r"[0-9]{3}-(é|ab){4,9}"}, r"[0-9]{3}-(é|ab){4,9}"),
        ({"guided_grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"structured_outputs": {"grammar": 'start: ("a" | "bc")~9 "."'}}, r"(a|bc){9}\."),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
    ],
)
async def test_answers_follow_a_regex_a_grammar_or_a_choice(ask, constraint, pattern):
    for choice in await ask(prompt=PROMPT, n=2, max_tokens=200, **constraint):
        assert re.fullmatch(pattern, choice["text"])
        assert choice["text"].count("(") == choice["text"].count(")")
        assert choice["finish_reason"] == "stop"


async def test_a_grammar_that_fails_on_the_worker_is_a_400_for_its_request_alone(ask, both):
    stuck = {"prompt": PROMPT, "guided_regex": "a", "stop_token_ids": [3 + ord("a") - ord("!")]}
    bystander = asyncio.create_task(ask(**GREEDY))
    async with client(both[1]) as api:
        with pytest.raises(openai.BadRequestError, match="change stop_token_ids"):
            await answer(api, stream=True, **stuck)
    assert len((await bystander)[0]["token_ids"]) == GREEDY["max_tokens"]


async def test_a_required_call_follows_its_tool_s_schema(ask):
    tools = [
        {
            "type": "function",
            "function": {"name": "go", "parameters": TRIP["json_schema"]["schema"]},
        }
    ]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = await ask(messages=ASKED, max_tokens=800, **fields)
    (call,) = choice["message"]["tool_calls"].values()
    assert (choice["finish_reason"], call["name"]) == ("tool_calls", "go")
    Trip.model_validate_json(call["arguments"])


async def test_thinking_ends_with_its_budget(ask):
    fields = {
        "reasoning_effort": "low",
        "logit_bias": dict.fromkeys([END_OF_THINKING, *END_OF_TEXT], -100),
    }
    (choice,) = await ask(messages=ASKED, thinking_token_budget=5, max_tokens=12, **fields)
    assert choice["token_ids"].index(END_OF_THINKING) == 5


@pytest.mark.parametrize("constraint", [{}, {"guided_regex": "[0-9]{5}"}], ids=["free", "regex"])
async def test_reasoning_comes_apart_and_is_free_of_the_grammar(ask, constraint):
    bias = {END_OF_THINKING: 5} | dict.fromkeys(END_OF_TEXT, -100)
    fields = {"chat_template_kwargs": {"thinking": True}, "logit_bias": bias, "max_tokens": 120}
    (choice,) = await ask(messages=ASKED, **fields, **constraint)
    message = choice["message"]
    assert choice["token_ids"].index(END_OF_THINKING) > 0
    assert re.search("[^0-9]", message["reasoning_content"])
    assert "</think>" not in message["reasoning_content"]
    assert re.fullmatch(constraint.get("guided_regex", "(?s).+"), message["content"])


async def test_tokenize_gives_the_prompt_that_a_chat_gets(ask, both):
    async with client(both[1]) as api:
        url = both[1].url
        counted = await api.post(f"{url}/tokenize", cast_to=object, body={"messages": ASKED})
        tokens = counted["tokens"]
        text = await api.post(f"{url}/detokenize", cast_to=object, body={"tokens": tokens})
    assert ASKED[0]["content"] in text["prompt"]
    (chat,), (plain,) = (
        await ask(messages=ASKED, max_tokens=9),
        await ask(prompt=tokens, max_tokens=9),
    )
    assert chat["token_ids"] == plain["token_ids"]


@pytest.mark.parametrize("stream", [False, True])
async def test_an_image_is_refused_in_so_many_words(both, stream):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    async with client(both[1]) as api:
        with pytest.raises(openai.BadRequestError, match=r"image_url.* not supported"):
            await answer(api, stream=stream, messages=[{"role": "user", "content": [image]}])


async def cached_tokens(deployment, model, salt):
    async with client(deployment) as api:
        reply = await api.completions.create(
            model=str(model), prompt="A secret. " * 9, max_tokens=1, extra_body={"cache_salt": salt}
        )
    return reply.usage.prompt_tokens_details.cached_tokens


async def test_requests_share_cached_blocks_only_within_a_salt(both, thinker):
    """After a hand-off the count is the prefill worker's, so the decode worker is asked too."""
    split = both[1]
    before = total(split, "decode", "reused_tokens")
    counts = [await cached_tokens(split, thinker, salt) for salt in ("a", "b", None, "a", None)]
    assert counts == [0, 0, 0, 80, 80]
    assert total(split, "decode", "reused_tokens") - before == 160


async def test_a_kill_in_the_middle_of_three_json_answers_changes_nothing(
    ask, both, faults, thinker
):
    split, begun = both[1], {}
    fields = {"messages": ASKED, "n": 3, "max_tokens": 600, "response_format": TRIP, "seed": 7}
    fields |= PENALTIES | {"min_p": 0.01, "logprobs": True, "top_logprobs": 2}
    expected = await ask(**fields)
    await cached_tokens(split, thinker, "kept")
    assert total(split, "decode", "handoffs")
    assert total(split, "decode", "accepted_tokens")

    def all_are_under_way():
        return sum(len(c.get("token_ids", ())) > 12 for c in list(begun.values())) == 3

    (decode,) = split.workers("decode")
    async with client(split) as api:
        stream = answer(api, stream=True, choices=begun, **fields)
        async with held_streams(split, faults, 20, [stream], choices=3) as running:
            await until(split, all_are_under_way)
            os.kill(decode["pid"], signal.SIGKILL)
        (streamed,) = await running
        assert streamed[0] == expected
    assert metric(split.url, "disagg_migrations_total") == 3
    for choice in expected:
        Trip.model_validate_json(choice["message"]["content"])
    # The new decode worker has seen neither salt, so these are the prefill worker's counts.
    assert [await cached_tokens(split, thinker, salt) for salt in ("kept", "new")] == [80, 0]
