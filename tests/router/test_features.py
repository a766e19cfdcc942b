"""The API beyond plain text, through the `openai` client, streamed and whole."""

import asyncio
import json
import shutil
import threading
from contextlib import closing

import openai
import pytest
import tokenizers

from disagg_api.errors import Code, RequestError
from disagg_api.spec.router import Router
from disagg_api.tokens.grammars import grammar_vocabulary, start_matcher
from disagg_router.grammar import compiler
from disagg_router.grammar.compiler import GrammarCompiler
from disagg_router.grammar.spec import GrammarSpec
from disagg_router.processing import output_processor
from disagg_router.processing.input_processor import process_request
from disagg_router.protocols.base import GenerationRequest
from disagg_router.text.tokenizer import Tokenizer
from tests.router.test_http import END_OF_TURN, HELLO, MODEL, complete

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Call within <tool_call>.{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name + call.function.arguments }}{% endfor %}."
    "{% endfor %}{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}{# </think> #}"
)
PLACE = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
PARAMETERS = {"properties": {"at": {"$ref": "#/$defs/place"}}, "$defs": {"place": PLACE}}
TOOLS = [
    {"type": "function", "function": {"name": "find", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def thinker(model_folder, tmp_path_factory):
    """SmolLM2's tokenizer, with the markers of a model that thinks and calls tools."""
    folder = tmp_path_factory.mktemp("thinker")
    shutil.copy(model_folder / "tokenizer_config.json", folder)
    backend = tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    backend.add_special_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder, Router.model_validate({"chatTemplate": TEMPLATE}))


@pytest.fixture(scope="module")
def vocabulary(thinker):
    return grammar_vocabulary(tokenizers.Tokenizer.from_str(thinker.backend.to_str()))


@pytest.fixture(scope="module")
def follows(thinker, vocabulary):
    def check(grammar, text):
        matcher = start_matcher(vocabulary, grammar)
        return (
            matcher.consume_tokens(list(thinker.encode_prompt(text, 999)))
            and matcher.is_accepting()
        )

    return check


@pytest.fixture
async def chat(start_router, worker, thinker):
    """Has the worker say a text, and gives the choice as the client puts it together."""
    router = await start_router(worker, tokenizer=thinker)

    async def say(text, *, stream=False, messages=HELLO, **fields):
        worker.script = [*thinker.encode_prompt(text, 999), END_OF_TURN]
        request = {"model": MODEL, "messages": messages, "extra_body": fields}
        if not stream:
            return (await router.client.chat.completions.create(**request)).choices[0]
        async with router.client.chat.completions.stream(**request) as events:
            return (await events.get_final_completion()).choices[0]

    return say


def prompt_of(worker, thinker):
    return thinker.decode(worker.submits[-1].token_ids, skip_special_tokens=False)


@both_ways
async def test_reasoning_and_calls_come_apart_and_go_back_in(chat, worker, thinker, stream):
    call = '<tool_call>{"name": "find", "arguments": {"at": "Å"}}</tool_call>'
    choice = await chat(f"<think>Hm.</think>\n\nLooking.{call}", stream=stream, tools=TOOLS)
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Hm.", "Looking.")
    assert message.reasoning == "Hm."
    (made,) = message.tool_calls
    assert (made.function.name, made.function.arguments) == ("find", '{"at": "Å"}')
    assert choice.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": made.id, "content": "Rain"}
    await chat("Wet", messages=[*HELLO, message.model_dump(), result], tools=TOOLS)
    assert prompt_of(worker, thinker).endswith('Looking.find{"at": "Å"}.[tool]Rain.[assistant]')
    unread = await chat(call, stream=stream, tools=TOOLS, tool_choice="none")
    assert (unread.message.content, unread.finish_reason) == (call, "stop")


async def test_a_required_call_follows_its_tool_s_schema(chat, worker, follows):
    find = '{"name": "find", "arguments": {"at": {"city": "Oslo"}}}'
    now = '{"name": "now", "arguments": {}}'
    choice = await chat(f"[{find}, {now}]", stream=True, tools=TOOLS, tool_choice="required")
    assert [call.function.name for call in choice.message.tool_calls] == ["find", "now"]
    grammar = worker.submits[-1].logits_params.grammar
    assert follows(grammar, f"[{find}, {now}]")
    assert not any(follows(grammar, text) for text in ("[]", f"[{find}]".replace("Oslo", "Rome")))

    named = {"type": "function", "function": {"name": "now"}}
    await chat(f"[{now}]", tools=TOOLS, tool_choice=named)
    grammar = worker.submits[-1].logits_params.grammar
    texts = (f"[{now}]", f"[{find}]", f"[{now}, {now}]")
    assert [follows(grammar, text) for text in texts] == [True, False, False]


async def test_each_way_to_constrain_an_answer_leaves_the_reasoning_free(chat, worker, follows):
    oslo, gbnf = '{"city": "Oslo"}', 'root ::= "a" [0-9]+'
    for fields, good, bad in [
        ({"response_format": {"type": "json_object"}}, "{}", "[]"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": PLACE}}},
            oslo,
            "{}",
        ),
        ({"response_format": {"type": "json", "schema": PLACE}}, oslo, "{}"),
        ({"response_format": {"type": "regex", "regex": "a/\\d"}}, "a/1", "a/"),
        ({"response_format": {"type": "ebnf", "ebnf": gbnf}}, "a12", "b1"),
        ({"structured_outputs": {"choice": ["yes", 'n"😀']}}, 'n"😀', "no"),
        ({"guided_json": json.dumps(PLACE)}, oslo, "{}"),
        ({"guided_grammar": 'start: "x"+'}, "xx", "y"),
    ]:
        await chat(good, **fields)
        grammar = worker.submits[-1].logits_params.grammar
        texts = (good, f"<think>Any {{ words</think>\n\n{good}", bad, f"<think></think>{bad}")
        assert [follows(grammar, text) for text in texts] == [True, True, False, False], fields

    opened = {"chat_template_kwargs": {"opening": "<think>\n"}}
    choice = await chat("So.</think>a", guided_regex="a", **opened)
    assert (choice.message.reasoning_content, choice.message.content) == ("So.", "a")
    grammar = worker.submits[-1].logits_params.grammar
    assert [follows(grammar, text) for text in ("So.</think>a", "a")] == [True, False]


async def test_an_agent_with_tools_and_a_format_gets_a_call_or_an_answer(chat, worker, follows):
    oslo, call = '{"city": "Oslo"}', '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    agent = {"tools": TOOLS, "response_format": {"type": "json", "schema": PLACE}}
    for opening, thought in (("", "<think>So.</think>\n\n"), ("</think>", "")):
        choice = await chat(call, chat_template_kwargs={"opening": opening}, **agent)
        assert choice.message.tool_calls[0].function.name == "now"
        grammar = worker.submits[-1].logits_params.grammar
        assert all(follows(grammar, thought + text) for text in (oslo, call, f"{call}\n{call}"))
        assert not any(follows(grammar, thought + text) for text in ("{}", "Hi", oslo + call))
    await chat("[]", tool_choice="required", **agent)
    assert not follows(worker.submits[-1].logits_params.grammar, oslo)


CALL = '<tool_call>{"name": "find", "arguments": {"at": "the old town of Oslo"}}</tool_call>'


async def test_a_call_streams_in_pieces_and_a_lost_worker_changes_none_of_it(
    start_router, worker, thinker
):
    router = await start_router(worker, tokenizer=thinker)
    script = [*thinker.encode_prompt(CALL, 999), END_OF_TURN]
    worker.script, worker.hold_after, pieces = script, len(script) - 6, []
    request = {"model": MODEL, "messages": HELLO, "tools": TOOLS, "stream": True}
    async for chunk in await router.client.chat.completions.create(**request):
        pieces += (call.function.arguments for call in chunk.choices[0].delta.tool_calls or ())
        if worker.hold_after and "".join(pieces).endswith("town"):
            worker.script, worker.hold_after = script[worker.hold_after :], None
            worker.fail_all(Code.DRAINING, "shutting down")
    assert "".join(pieces) == '{"at": "the old town of Oslo"}'
    assert (len(worker.submits), chunk.choices[0].finish_reason) == (2, "tool_calls")


async def test_a_finished_call_survives_one_that_is_cut_off(chat, thinker):
    text = CALL + CALL[:-25]
    choice = await chat(text, tools=TOOLS, max_tokens=len(thinker.encode_prompt(text, 999)))
    assert (choice.finish_reason, choice.message.content) == ("length", CALL[:-25])
    assert [call.function.name for call in choice.message.tool_calls] == ["find"]


@both_ways
async def test_stop_strings_apply_to_the_answer_alone(chat, stream):
    choice = await chat("<think>Is it blue?</think>It is blue.", stream=stream, stop="blue")
    assert (choice.message.reasoning_content, choice.message.content) == ("Is it blue?", "It is ")


async def test_a_message_that_is_continued_in_its_reasoning_gives_reasoning(chat):
    begun = [*HELLO, {"role": "assistant", "content": "<think>\nFirst,"}]
    message = (await chat(" add.</think>4", messages=begun, continue_final_message=True)).message
    assert (message.reasoning_content, message.content) == (" add.", "4")


@pytest.mark.parametrize(("text", "count"), [("<think>a b</think>\n\nc d", 4), ("c d", 0)])
async def test_usage_counts_the_reasoning_s_tokens(start_router, worker, thinker, text, count):
    router = await start_router(worker, tokenizer=thinker)
    worker.script = [*thinker.encode_prompt(text, 999), END_OF_TURN]
    reply = await router.client.chat.completions.create(model=MODEL, messages=HELLO)
    assert reply.usage.completion_tokens_details.reasoning_tokens == count


def test_bans_reach_the_worker_as_tokens(tokenizer):
    def params(**fields):
        request = GenerationRequest(prompt=["Hi"], **fields)
        processed = process_request(request, tokenizer, 99, tenant=b"", traceparent="")
        return processed.engine_requests[0].logits_params

    words = params(bad_words=["old town"]).bad_words
    spelled = {tokenizer.decode(word.token_ids, skip_special_tokens=False) for word in words}
    assert spelled == {"old town", " old town"}
    assert params(allowed_token_ids=[5, 6]).allowed_token_ids == [5, 6]
    with pytest.raises(RequestError, match="outside the vocabulary"):
        params(allowed_token_ids=[49152])
    with pytest.raises(RequestError, match="has 17 tokens"):
        params(bad_words=["1" * 17])


async def test_what_lm_eval_and_litellm_add_to_messages_changes_no_prompt(chat, worker):
    plain = [*HELLO, {"role": "assistant", "content": "Hi"}]
    added = {"type": "text", "provider_specific_fields": {"refusal": None}, "images": None}
    await chat("a", messages=plain)
    await chat("a", messages=[message | added for message in plain], moderation=None)
    assert worker.submits[0].token_ids == worker.submits[1].token_ids


async def test_a_whole_reply_has_a_limit_on_logprobs_and_a_stream_has_none(chat, monkeypatch):
    monkeypatch.setattr(output_processor, "MAX_LOGPROBS", 9)
    scored = {"logprobs": True, "top_logprobs": 2}
    assert len((await chat("a b", **scored)).logprobs.content) == 3
    assert len((await chat("a b c", stream=True, **scored)).logprobs.content) == 4
    with pytest.raises(openai.BadRequestError, match="over 9; stream it"):
        await chat("a b c", **scored)


@pytest.fixture
def trials(monkeypatch, tokenizer):
    """A compiler whose trials are noted. Those of the regex `slow` end when the test says so."""
    noted, may_end = [], threading.Event()

    def ask(_, stage, source, tokenizer):
        noted.append((stage, source.text))
        if source.text.startswith("slow"):
            assert stage == 0 or may_end.wait(60)
            return compiler._CompileResult("", "it is slow", timed_out=True)
        return compiler._CompileResult("grammar", "", timed_out=False)

    def compile_(text, tenant=b""):
        work = grammars.compile(
            GrammarSpec("regex", text), "p", tokenizer, tenant=tenant, client=b""
        )
        return asyncio.ensure_future(work)

    monkeypatch.setattr(GrammarCompiler, "_compile_in_sandbox", ask)
    with closing(GrammarCompiler()) as grammars:
        yield compile_, noted, may_end
        may_end.set()


async def test_a_slow_grammar_is_tried_in_full_once_and_holds_up_no_quick_one(trials):
    compile_, noted, may_end = trials
    batch = [compile_("slow") for _ in range(5)]
    assert await compile_("quick") == "grammar"
    may_end.set()
    refusals = await asyncio.gather(*batch, return_exceptions=True)
    assert [refusal.message for refusal in refusals] == ["p: it is slow"] * 5
    assert noted.count((1, "slow")) == 1


async def test_tenants_do_not_share_compiled_grammars(trials):
    compile_, noted, _ = trials
    for tenant in (b"a", b"a", b"b"):
        await compile_("quick", tenant)
    assert len(noted) == 2


async def test_a_grammar_that_would_crash_or_hold_up_a_worker_never_reaches_one(router, worker):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)} | {"3000": {}}
    for fields, words in [
        ({"guided_json": {"$ref": "#/$defs/0", "$defs": chain}}, "nests too deeply"),
        ({"guided_regex": "a?" * 30000}, "takes over 1 s"),
        ({"guided_regex": "a" * 2**18}, "characters"),
        ({"guided_regex": "("}, "regex"),
        ({"guided_json": "{"}, "line 1 column 2"),
        ({"guided_json": {"type": "array", "contains": {"const": 1}}}, "contains"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as refusal:
            await complete(router, **fields)
        assert refusal.value.param in fields
    assert not worker.submits
    await complete(router, guided_regex="a+")
    assert "a+" in worker.submits[0].logits_params.grammar


async def test_a_grammar_needs_a_token_to_end_with(start_router, worker, model_folder, tmp_path):
    shutil.copy(model_folder / "tokenizer.json", tmp_path)
    router = await start_router(worker, tokenizer=Tokenizer(tmp_path))
    with pytest.raises(openai.BadRequestError, match="no end-of-text token"):
        await complete(router, guided_regex="a")


async def test_a_router_can_answer_to_any_model_s_name(start_router, worker):
    router = await start_router(worker, anyModel=True)
    assert (await router.client.completions.create(model="other", prompt="Hi")).model == MODEL


async def test_a_message_can_be_continued(chat, worker, thinker):
    begun = [*HELLO, {"role": "assistant", "content": "Well."}]
    await chat("Yes", messages=begun, continue_final_message=True)
    assert prompt_of(worker, thinker) == "[user]Hello.[assistant]Well."


async def test_logits_params_and_salt_reach_the_worker_and_plain_requests_have_none(router, worker):
    await complete(router, repetition_penalty=1, logit_bias={}, min_p=0)
    penalties = {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 2}
    await complete(router, min_p=0.25, logit_bias={"7": -100}, cache_salt="a", **penalties)
    await complete(router, [1, 2, 3, 4], cache_salt="b", truncate_prompt_tokens=2)
    plain, controlled, salted = worker.submits
    assert not plain.HasField("logits_params")
    assert {name: getattr(controlled.logits_params, name) for name in penalties} == penalties
    assert (controlled.logits_params.min_p, dict(controlled.logits_params.logit_bias)) == (
        0.25,
        {7: -100},
    )
    assert len({submit.cache_salt for submit in worker.submits}) == 3
    assert salted.token_ids == [3, 4]


@both_ways
async def test_chat_logprobs_spell_out_parts_of_characters(chat, worker, stream):
    entries = (await chat("a😀", stream=stream, logprobs=True, top_logprobs=2)).logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == "a😀<|im_end|>".encode()
    assert [entry.logprob for entry in entries] == [max(-token, -9999) for token in worker.script]
    assert entries[1].token.startswith("bytes:\\xf0")
    assert [(top.token, top.logprob) for top in entries[0].top_logprobs] == [
        ("<|im_end|>", -0.5),
        ("<repo_name>", -9999),
    ]


@both_ways
async def test_echo_scores_the_prompt_too_and_survives_a_migration(
    router, worker, tokenizer, stream
):
    worker.script = list(tokenizer.encode_prompt(" b b b", 99))
    worker.hold_after = 2
    worker.send = fail_after_two_tokens(worker)
    reply = await complete(router, "é a", stream=stream, echo=True, logprobs=1, max_tokens=3)
    choices = [chunk.choices[0] async for chunk in reply] if stream else reply.choices
    scores = {name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")}
    for choice in choices:
        for name, column in scores.items():
            column += getattr(choice.logprobs, name)
    assert "".join(choice.text for choice in choices) == "".join(scores["tokens"]) == "é a b b b"
    assert scores["text_offset"] == [0, 1, 3, 5, 7]
    assert scores["token_logprobs"] == [None, -253, *[-worker.script[0]] * 3]
    assert scores["top_logprobs"][:2] == [None, {"<|im_end|>": -0.5, " a": -253}]
    first, second = worker.submits
    assert (first.logits_params.prompt_logprobs, second.generated_tokens) == (1, 2)
    assert not second.logits_params.HasField("prompt_logprobs")


def fail_after_two_tokens(worker):
    send, sent = worker.send, []

    def counting(*outputs, **more):
        send(*outputs, **more)
        sent.extend(output for output in outputs if output.token_ids)
        if outputs and outputs[0].token_ids and len(sent) == 2:
            worker.fail_all(Code.DRAINING, "shutting down")

    return counting


async def test_a_prompt_can_be_scored_without_an_answer(router):
    reply = await complete(router, [[81, 253]] * 2, echo=True, max_tokens=0, prompt_logprobs=0)
    for choice in reply.choices:
        assert (choice.text, choice.token_ids, choice.finish_reason) == ("a a", [], "length")
        entry = {"253": {"logprob": -253, "rank": None, "decoded_token": " a"}}
        assert choice.prompt_logprobs == [None, entry]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 0)


async def test_stops_and_special_tokens_are_shown_on_request(router, worker, tokenizer):
    worker.script = [*tokenizer.encode_prompt("a<|im_start|> b. c", 99), END_OF_TURN]
    shown = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    for fields, text, cause in [
        ({"stop": "b."}, "a ", "b."),
        ({"stop": "b.", **shown}, "a<|im_start|> b.", "b."),
        ({"stop_token_ids": [1]}, "a", 1),
        (shown, "a<|im_start|> b. c<|im_end|>", None),
    ]:
        (choice,) = (await complete(router, **fields)).choices
        assert (choice.text, choice.stop_reason) == (text, cause)


async def test_tokenize_gives_what_a_request_would_use_and_detokenize_undoes_it(router, worker):
    async def post(path, **body):
        return await (await router.http.post(path, json=body)).json()

    await router.client.chat.completions.create(model=MODEL, messages=HELLO, max_tokens=1)
    counted = await post("/tokenize", messages=HELLO, return_token_strs=True)
    assert counted["tokens"] == worker.submits[0].token_ids
    assert (counted["token_strs"][0], counted["max_model_len"]) == ("<|im_start|>", 2048)
    text = "<|im_end|> é" * 2000
    counted = await post("/tokenize", prompt=text)
    assert counted["count"] > 2048
    assert await post("/detokenize", tokens=counted["tokens"]) == {"prompt": text}
    assert (await post("/detokenize", tokens=[49152]))["error"]["param"] == "tokens"


@both_ways
async def test_a_client_may_decline_the_reasoning(chat, stream):
    choice = await chat("<think>Hm, so.</think>It is 4.", stream=stream, include_reasoning=False)
    assert choice.message.content == "It is 4."
    assert not {"reasoning", "reasoning_content"} & choice.message.model_dump().keys()
