"""The one rule for fields, what real clients send, and how an operator learns of failures."""

import json
import logging

import pytest
from anthropic.types import message_create_params as messages_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params as responses_params

from disagg_api import __version__
from disagg_router.protocols.anthropic_messages import MessagesRequest
from disagg_router.protocols.openai_chat import ChatCompletionRequest
from disagg_router.protocols.openai_completions import CompletionRequest
from disagg_router.protocols.openai_responses import ResponsesRequest
from disagg_router.validation import MAX_UNKNOWN_FIELDS
from tests.router.test_http import HELLO, metric

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    RESPONSES: {"input": "Hello", "max_output_tokens": 2},
    MESSAGES: {"messages": HELLO, "max_tokens": 2},
}
HINT = {"cache_control": {"type": "ephemeral"}}


def post(router, path, **fields):
    return router.http.post(path, json=BODIES[path] | fields)


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ChatCompletionRequest, chat_params.CompletionCreateParamsBase),
        (CompletionRequest, text_params.CompletionCreateParamsBase),
        (ResponsesRequest, responses_params.ResponseCreateParamsBase),
        (MessagesRequest, messages_params.MessageCreateParamsBase),
        (MessagesRequest, beta_params.MessageCreateParamsBase),
    ],
)
def test_every_field_of_the_sdks_is_known(ours, theirs):
    known = {*ours.model_fields, *ours.no_op_values, *ours.refusals, *ours.ignored_fields}
    assert theirs.__annotations__.keys() - known <= {"metadata", "cache_control"}


HARMLESS = [
    (CHAT, {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "none"}),
    (CHAT, {"prediction": {"type": "content", "content": "x"}, "store": True, "stop": ""}),
    (CHAT, {"prompt_cache_retention": "24h", "request_id": "a", "service_tier": "flex"}),
    (CHAT, {"spaces_between_special_tokens": False, "truncate_prompt_tokens": -1}),
    (CHAT, {"max_tokens": 9, "max_completion_tokens": 2}),
    (CHAT, {"messages": [HELLO[0] | {"id": "1"} | HINT]}),
    (CHAT, {"messages": saying({"type": "text", "text": "Hello"} | HINT)}),
    (RESPONSES, {"store": True, "include": ["reasoning.encrypted_content"], "metadata": {"a": 1}}),
    (RESPONSES, {"input": saying({"type": "input_text", "text": "Hello"}), "background": False}),
    (RESPONSES, {"reasoning": {"summary": "auto"}, "previous_response_id": None}),
    (MESSAGES, {"messages": saying({"type": "text", "text": "Hello"} | HINT)} | HINT),
    (MESSAGES, {"metadata": {"user_id": "u"}, "thinking": {"type": "adaptive"}}),
]


async def test_what_cannot_change_the_answer_is_accepted_in_silence(router, worker):
    await post(router, CHAT)
    for path, fields in HARMLESS:
        response = await post(router, path, **fields)
        assert response.ok, await response.text()
        assert "X-Unknown-Fields" not in response.headers
        submit = worker.submits[-1]
        assert (submit.token_ids, submit.max_new_tokens) == (worker.submits[0].token_ids, 2)


REFUSED = [
    (CHAT, {"temprature": 0}, "temprature", "did you mean temperature?"),
    (CHAT, {"topP": 1}, "topP", "did you mean top_p?"),
    (CHAT, {"stop_sequences": ["a"]}, "stop_sequences", "did you mean stop?"),
    (CHAT, {"messages": [HELLO[0] | {"nmae": "a"}]}, "messages[0].nmae", "did you mean name?"),
    (
        CHAT,
        {"messages": saying({"type": "text", "txt": "a"})},
        "messages[0].content[0].txt",
        "text?",
    ),
    (CHAT, {"use_beam_search": True}, "use_beam_search", "set it to false"),
    (CHAT, {"extra_body": {"top_k": 1}}, "extra_body", "in the body itself"),
    (RESPONSES, {"max_output_tokens": None, "max_tokens": 1}, "max_tokens", "max_output_tokens?"),
    (RESPONSES, {"previous_response_id": "a"}, "previous_response_id", "conversation in `input`"),
    (RESPONSES, {"conversation": "a"}, "conversation", "stores nothing"),
    (RESPONSES, {"prompt": {"id": "a"}}, "prompt", "stores nothing"),
    (RESPONSES, {"background": True}, "background", "stream it"),
    (RESPONSES, {"input": [{"id": "a"}]}, "input[0].type", "send the item itself"),
    (
        RESPONSES,
        {"input": saying({"type": "input_image"})},
        "input[0].content[0].type",
        "only text",
    ),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type", '= "disabled"'),
    (RESPONSES, {"tools": [{"type": "file_search"}]}, "tools[0].type", "send function"),
    (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
    (RESPONSES, {"n": 2}, "n", "set it to 1"),
    (MESSAGES, {"stop": ["a"]}, "stop", "did you mean stop_sequences?"),
    (MESSAGES, {"container": "a"}, "container", "conversation in `messages`"),
    (MESSAGES, {"tools": [{"type": "bash_20250124"}]}, "tools[0].type", "send custom"),
    (MESSAGES, {"messages": saying({"type": "image"})}, "messages[0].content[0].type", "only text"),
    (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice", "not among"),
]


async def test_a_near_miss_and_what_cannot_be_honoured_are_refused_by_name(router, worker):
    for path, fields, param, words in REFUSED:
        response = await post(router, path, **fields)
        body = await response.json()
        error = body["error"]
        assert (response.status, error["param"]) == (400, param), error
        assert error["message"].startswith(f"{param}: ")
        assert words in error["message"]
        assert body.get("type") == ("error" if path == MESSAGES else None)
    assert not worker.submits


async def test_a_near_miss_is_refused_though_an_earlier_object_had_it_harmlessly(router):
    messages = [HELLO[0] | {"name": "a", "nmae": "a"}, HELLO[0] | {"nmae": "b"}]
    error = (await (await post(router, CHAT, messages=messages)).json())["error"]
    assert error["param"] == "messages[1].nmae"


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
async def test_other_fields_are_accepted_and_named(router, path, stream):
    deep = saying({"type": "text", "text": "Hello", "colour": 1})
    fields = {"input" if path == RESPONSES else "messages": deep, "é\r\n": 1}
    response = await post(router, path, stream=stream, **fields)
    assert (response.status, response.headers["X-Unknown-Fields"]) == (200, "%C3%A9%0D%0A, colour")
    assert await metric(router, "disagg_unknown_fields_total", route=path, field="other") == 1


async def test_a_name_that_a_client_made_up_is_logged_and_is_on_no_page(router, caplog):
    caplog.set_level(logging.INFO, "disagg.requests")
    await post(router, CHAT, secret=1, tool_call_id="a")
    assert json.loads(caplog.messages[-1])["unknown_fields"] == "secret, tool_call_id"
    for page in ("/metrics", "/status/requests"):
        assert "secret" not in await (await router.http.get(page)).text()
    for field in ("tool_call_id", "other"):
        assert await metric(router, "disagg_unknown_fields_total", route=CHAT, field=field) == 1


async def test_unknown_fields_are_bounded_in_a_body(router):
    names = [f"label_{number}" for number in range(MAX_UNKNOWN_FIELDS + 1)]
    assert (await post(router, CHAT, **dict.fromkeys(names[1:], 1))).ok
    assert (await post(router, CHAT, **dict.fromkeys(names, 1))).status == 400


async def test_vllm_s_further_fields_are_honoured(router, worker):
    fields = {"allowed_token_ids": [5, 6], "bad_words": ["x"], "return_tokens_as_token_ids": True}
    long = [{"role": "user", "content": "word " * 3000}]
    response = await post(
        router, CHAT, messages=long, truncate_prompt_tokens=-1, logprobs=True, **fields
    )
    (entry, _) = (await response.json())["choices"][0]["logprobs"]["content"]
    assert entry["token"].startswith("token_id:")
    (submit,) = worker.submits
    assert len(submit.token_ids) == worker.info.max_seq_len - 2
    assert (submit.logits_params.allowed_token_ids, len(submit.logits_params.bad_words)) == (
        [5, 6],
        2,
    )


async def test_text_offsets_are_places_in_the_echoed_text(router):
    body = {"prompt": "<|im_start|>user\nHi there", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = (await (await router.http.post("/v1/completions", json=body)).json())["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 12, 16, 17, 19]


async def test_the_version_and_the_tokenizer_are_described(router, tokenizer):
    assert await (await router.http.get("/version")).json() == {"version": __version__}
    info = await (await router.http.get("/tokenizer_info")).json()
    assert (info["bos_token"], info["eos_token"]) == ("<|im_start|>", "<|im_end|>")
    assert info["chat_template"] == tokenizer.template.source


async def test_a_known_route_that_is_absent_says_so(router):
    for method, path, status, words in [
        ("POST", "/v1/embeddings", 404, "only generates text"),
        ("POST", "/v1/audio/speech", 404, "only generates text"),
        ("GET", "/v1/responses/resp-1", 400, "stores nothing"),
        ("POST", "/v1/messages/batches", 400, "each request by itself"),
        ("POST", "/v1/v1/messages", 404, "no route"),
    ]:
        response = await router.http.request(method, path)
        assert response.status == status
        assert words in (await response.json())["error"]["message"]


async def test_an_operator_sees_why_requests_fail_and_none_of_their_text(router, caplog):
    caplog.set_level(logging.INFO, "disagg.requests")
    for _ in range(2):
        await post(router, CHAT, messages=[{"role": "secret", "content": "secret"}])
    await post(router, CHAT, logit_bias={"secret": 1})
    await post(router, CHAT, temprature=1)
    await post(router, RESPONSES, previous_response_id="secret")
    await post(router, MESSAGES, model="secret")
    await router.http.post("/v1/messages/count_tokens", data="secret")
    await router.http.post("/v1/audio/secret")
    await router.http.post("/v1/v1/secret?secret")
    expected = [
        *[(CHAT, "messages.role", "bad_value")] * 2,
        (CHAT, "logit_bias.*", "bad_value"),
        (CHAT, "temperature", "misnamed"),
        (RESPONSES, "previous_response_id", "needs_state"),
        (MESSAGES, "model", "model_not_found"),
        ("/v1/messages/count_tokens", "", "bad_json"),
        ("/v1/audio", "", "not_supported"),
        ("/v1/v1/*", "", "not_found"),
    ]
    lines = [record.getMessage() for record in caplog.records if record.name == "disagg.requests"]
    page, metrics = [
        await (await router.http.get(p)).text() for p in ("/status/requests", "/metrics")
    ]
    assert "secret" not in "".join([*lines, page, metrics])

    def causes(entries):
        return [(each["route"], each["field"], each["reason"]) for each in entries]

    assert causes(map(json.loads, lines)) == expected
    failures = json.loads(page)["failures"][::-1]
    assert (causes(failures), failures[0]["count"]) == (expected[1:], 2)
    labels = {"route": "other", "field": "", "reason": "not_found"}
    assert await metric(router, "disagg_request_failures_total", **labels) == 1
