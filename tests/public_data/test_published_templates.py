"""Tool calls and reasoning through the chat templates that models are published with."""

import pytest

from disagg_api.spec.router import Router
from disagg_router.parsers.formats import TOOL_FORMATS
from disagg_router.parsers.output_format import OutputFormat
from disagg_router.text.chat_prompt import render_prompt
from disagg_router.text.chat_template import ChatTemplate
from tests.support.tool_calls import SCHEMAS, check_round_trips

LLAMA, GPT_OSS = "meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b"
FORMATS = {
    "GLM-4.6": "glm",
    "GLM-5.2": "glm",
    "Kimi-K2-Thinking": "kimi",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwenXml",
    "Qwen3.5-4B": "qwenXml",
    "deepseek-ai-DeepSeek-V3.1": "deepseek",
    "deepseek-ai-DeepSeek-V3.2": "dsml",
    "deepseek-ai-DeepSeek-V4": "dsml",
    LLAMA: "llama",
    GPT_OSS: "harmony",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
}
HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture
def source(published, name):
    return (published.parent / "templates" / f"{name}.jinja").read_text()


def render(source, messages, tools=None, **variables):
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}, "model.name")
    form = OutputFormat.of(source, Router.model_validate({})).tool_format
    variables |= {"messages": messages, "tools": tools, "add_generation_prompt": True}
    return render_prompt(template, variables, form, open_ended=False)


@pytest.mark.parametrize("name", FORMATS)
def test_random_calls_come_back_the_same_or_as_content(source, name):
    form = OutputFormat.of(source, Router.model_validate({})).tool_format
    assert type(form) is type(TOOL_FORMATS[FORMATS[name]])
    is_bare = FORMATS[name] in ("glm", "qwenXml", "dsml")
    most_calls = 1 if name in (LLAMA, GPT_OSS) else 3
    check_round_trips(source, is_bare=is_bare, most_calls=most_calls, examples=300)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("content", ["", "Looking."])
def test_the_prompt_shows_the_tools_and_all_that_was_called_and_returned(source, content):
    calls = [
        {"id": f"abcdefgh{n}", "function": {"name": "run-it", "arguments": {"text": f"ASKED{n}"}}}
        for n in range(2)
    ]
    messages = [
        HELLO,
        {"role": "assistant", "content": ""},
        HELLO,
        {"role": "assistant", "content": content, "tool_calls": calls},
        *({"role": "tool", "content": f"GOT{n}", "tool_call_id": f"abcdefgh{n}"} for n in range(2)),
    ]
    tools = [
        {"type": "function", "function": {"name": "run-it", "parameters": SCHEMAS["run-it"]}},
        {"type": "function", "function": {"name": "UNUSED"}},
    ]
    prompt = render(source, messages, tools)
    assert all(word in prompt for word in ("UNUSED", "ASKED0", "ASKED1", "GOT0", "GOT1"))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "roles", ["system user system", "system system user user"], ids=["Claude Code", "Codex"]
)
def test_the_prompt_shows_every_message_that_a_coding_agent_opens_with(source, roles):
    messages = [{"role": role, "content": f"SAID{n}"} for n, role in enumerate(roles.split())]
    prompt = render(source, messages, [{"type": "function", "function": {"name": "now"}}])
    assert all(prompt.partition(each["content"])[2] for each in messages)


@pytest.mark.parametrize(
    ("name", "effort", "own"),
    [
        ("Qwen-Qwen3-0.6B", "none", {"enable_thinking": False}),
        ("Qwen3.5-4B", "none", {"enable_thinking": False}),
        ("GLM-4.6", "none", {"enable_thinking": False}),
        ("GLM-5.2", "high", {"reasoning_effort": "high"}),
        ("deepseek-ai-DeepSeek-V3.1", "low", {"thinking": True}),
        ("deepseek-ai-DeepSeek-V3.2", "medium", {"thinking": True}),
        ("deepseek-ai-DeepSeek-V4", "low", {"thinking": True}),
        ("deepseek-ai-DeepSeek-V4", "xhigh", {"thinking": True, "reasoning_effort": "max"}),
        (GPT_OSS, "minimal", {"reasoning_effort": "low"}),
    ],
)
def test_an_effort_becomes_the_template_s_own_switch(source, effort, own):
    template = ChatTemplate(source, {"bos_token": "<s>"}, "model.name")
    usual = {"messages": [HELLO], "tools": None, "add_generation_prompt": True}
    prompt = render(source, [HELLO], reasoning_effort=effort)
    assert prompt == template.render(usual | own) != template.render(usual)


@pytest.mark.parametrize("name", ["GLM-5.2"])
def test_less_effort_never_gets_more_thinking(source):
    for effort in ("minimal", "low", "medium"):
        assert "Reasoning Effort: High" in render(source, [HELLO], reasoning_effort=effort)


@pytest.mark.parametrize("name", [GPT_OSS])
def test_harmony_shows_each_result_under_its_own_call_and_loses_no_message(source):
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "ab"]
    messages = [
        HELLO,
        {"role": "system", "content": "LATER"},
        {"role": "assistant", "content": "SAID", "reasoning_content": "HM", "tool_calls": calls},
        *({"role": "tool", "content": name.upper(), "tool_call_id": name} for name in "ba"),
    ]
    loop = "".join(
        f"<|start|>assistant to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|>"
        f'<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>"{name.upper()}"'
        "<|end|>"
        for name in "ab"
    )
    prompt = render(source, messages)
    assert "# Instructions\n\nLATER" in prompt
    assert prompt.endswith(f"analysis<|message|>HM\nSAID<|end|>{loop}<|start|>assistant")
