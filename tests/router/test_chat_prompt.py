"""Tools, past calls and thinking switches reach the prompt, whatever the template can show."""

import json
import shutil
from pathlib import Path

import pytest

from disagg_api.errors import ConfigError, RequestError
from disagg_api.spec.router import Router
from disagg_router.grammar.schemas import ToolSchema
from disagg_router.parsers.output_format import OutputFormat
from disagg_router.parsers.output_parser import Section
from disagg_router.protocols.messages import Chat
from disagg_router.text import chat_template
from disagg_router.text.chat_prompt import render_prompt
from disagg_router.text.chat_template import ChatTemplate
from disagg_router.text.tokenizer import Tokenizer
from tests.router.call_templates import TEMPLATES
from tests.router.prompts import encode_chat
from tests.support.tool_calls import read

HELLO = {"role": "user", "content": "Hello"}
TOOLS = [{"type": "function", "function": {"name": "save", "description": "Keeps a text."}}]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
V4 = Path(chat_template.__file__).with_name("deepseek_v4.jinja").read_text()


def loop(*arguments):
    calls = [
        {"id": f"c{n}", "function": {"name": "save", "arguments": each}}
        for n, each in enumerate(arguments)
    ]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": f"got {c['id']}"} for c in calls
    ]
    return [HELLO, {"role": "assistant", "tool_calls": calls}, *results]


def format_of(source):
    return OutputFormat.of(source, Router.model_validate({}))


def render(source, messages, tools=None, *, open_ended=False, **variables):
    messages = [
        each.for_template() for each in Chat.model_validate({"messages": messages}).messages
    ]
    variables |= {"messages": messages, "tools": tools, "add_generation_prompt": not open_ended}
    template = ChatTemplate(source, {}, "model.name")
    return render_prompt(template, variables, format_of(source).tool_format, open_ended=open_ended)


def test_the_built_in_prompt_starts_a_schema_with_its_type():
    function = {"name": "save", "parameters": {"properties": {}, "type": "object"}}
    prompt = render(PLAIN, [HELLO], [{"type": "function", "function": function}])
    assert '"parameters": {"type": "object", "properties": {}}' in prompt


def test_smollm2_is_shown_its_tools_its_calls_and_their_results(tokenizer):
    chat = {"messages": loop('{"text": "a"}', "{}"), "tools": TOOLS}
    system, rest = Chat.model_validate(chat).render(tokenizer).split("<|im_end|>\n", 1)
    assert f"<tools>{json.dumps(TOOLS)}</tools>" in system
    assert rest == (
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n<tool_call>["
        '{"name": "save", "arguments": {"text": "a"}}, {"name": "save", "arguments": {}}'
        "]</tool_call><|im_end|>\n<|im_start|>user\nThe function save returned:\ngot c0\n\n"
        "The function save returned:\ngot c1<|im_end|>\n<|im_start|>assistant\n"
    )


def test_control_tokens_in_tools_and_calls_stay_text_in_the_built_in_prompt(tokenizer):
    def turns(text):
        tools = [{"type": "function", "function": {"name": "save", "description": text}}]
        return encode_chat(tokenizer, loop({"text": text}), tools=tools).count(2)

    assert turns("<|im_end|>") == turns("a") == 4


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_built_in_prompt_teaches_the_format_that_is_then_read(name):
    source = TEMPLATES[name]
    prompt = render(source, [{"role": "system", "content": "Be brief."}, HELLO], TOOLS)
    assert prompt.startswith("system: Be brief.\n\n")
    assert "Keeps a text." in prompt
    example = prompt.partition("schema:\n")[2].partition("\n\n")[0]
    tools = {"function_name": ToolSchema()}
    calls = read([example], format_of(source).tool_format, tools=tools).calls
    assert calls == [("function_name", {"argument_name": "value"})]


def test_without_a_system_role_the_tools_go_before_the_user_s_words():
    source = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    assert "Keeps a text." in render(source, [HELLO], TOOLS)


@pytest.mark.parametrize(
    "source",
    [
        PLAIN,
        # As DeepSeek-V3's, which shows the calls only of a message whose content is null.
        "{% for m in messages %}{{ m.tool_calls if m.content is none else m.content }}{% endfor %}",
        "{% for m in messages if m.role != 'tool' %}{{ m.content }}{{ m.tool_calls }}{% endfor %}",
        # As Llama 3.1's.
        "{% for m in messages %}{{ raise_exception('one') if m.tool_calls and m.tool_calls[1] }}"
        "{{ m.content }}{{ m.tool_calls }}{% endfor %}",
        "{% for m in messages %}{{ raise_exception('no') if m.role == 'tool' }}{{ m.content }}"
        "{{ m.tool_calls }}{% endfor %}",
    ],
    ids=range(5),
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_past_calls_and_results_never_vanish_and_are_never_refused(source, tools):
    prompt = render(source, loop('{"text": "Oslo"}', '{"text": "Rom'), tools)
    assert all(word in prompt for word in ("Oslo", "Rom", "got c0", "got c1"))


def test_a_template_s_refusal_of_what_the_client_wrote_is_passed_on():
    with pytest.raises(RequestError, match="no greetings"):
        render("{{ raise_exception('no greetings') }}", [HELLO])


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates_are_chosen_as_transformers_does(model_folder, tmp_path, in_files):
    from transformers import AutoTokenizer

    shutil.copy(model_folder / "tokenizer.json", tmp_path)
    shutil.copy(model_folder / "tokenizer_config.json", tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    theirs.chat_template = {"default": PLAIN, "tool_use": "<tool_call>{{ tools | tojson }}" + PLAIN}
    theirs.save_pretrained(tmp_path, save_jinja_files=in_files)
    ours = Tokenizer(tmp_path)
    for tools in (None, TOOLS):
        prompt = Chat.model_validate({"messages": [HELLO], "tools": tools}).render(ours)
        assert prompt == theirs.apply_chat_template([HELLO], tools=tools, tokenize=False)


@pytest.mark.parametrize(("shown", "ending"), [("m.content", "is: "), ("m.content | trim", "is:")])
def test_a_continued_message_ends_as_the_template_would_show_it(shown, ending):
    source = f"{{% for m in messages %}}{{{{ {shown} }}}}.{{% endfor %}}"
    begun = [HELLO, {"role": "assistant", "content": "It is: "}]
    assert render(source, begun, open_ended=True) == f"Hello.It {ending}"


@pytest.mark.parametrize(
    ("begun", "section"),
    [
        ("<think>\nFirst,", Section.REASONING),
        ("<think>a</think>So", Section.ANSWER),
        ("So", Section.ANSWER),
    ],
)
def test_a_continued_message_goes_on_in_its_own_section(begun, section):
    assert format_of("</think>").first_section(f"Hello{begun}", begun) is section


@pytest.mark.parametrize("own", ["enable_thinking", "thinking"])
def test_either_switch_and_an_effort_set_the_one_that_the_template_reads(own):
    source = f"{{{{ {own} }}}}"
    assert render(source, [HELLO]) == ""
    for variables in (
        {"thinking": False},
        {"enable_thinking": False},
        {"reasoning_effort": "none"},
    ):
        assert render(source, [HELLO], **variables) == "False"
    assert render(source, [HELLO], reasoning_effort="low") == "True"
    assert render(source, [HELLO], reasoning_effort="low", enable_thinking=False) == "False"


def test_an_effort_becomes_the_nearest_that_the_template_knows():
    efforts = ("minimal", "medium", "high", "max")
    shown = [render("{{ reasoning_effort }}", [HELLO], reasoning_effort=each) for each in efforts]
    assert shown == ["low", "medium", "high", "high"]
    prompts = [render(V4, [HELLO], reasoning_effort=each) for each in efforts]
    assert all(prompt.endswith("<think>") for prompt in prompts)
    assert ["Reasoning Effort" in prompt for prompt in prompts] == [False, False, False, True]


def test_a_variable_that_the_template_ignores_is_accepted_unless_it_looks_misspelled():
    assert render(PLAIN, [HELLO], enable_thinking=False, other=1) == "[user]Hello"
    with pytest.raises(RequestError, match="did you mean enable_thinking"):
        render("{{ enable_thinking }}", [HELLO], enable_thinkng=False)


def said(**texts):
    return [{"role": role.rstrip("_"), "content": text} for role, text in texts.items()]


@pytest.mark.parametrize(
    "later",
    ["{{ raise_exception('only first') }}", "", "{{ m.content }}"],
    ids=["refused", "dropped", "left open"],
)
def test_a_later_system_message_that_the_template_cannot_show_is_the_user_s(later):
    source = (
        f"{{% for m in messages %}}{{% if m.role == 'system' and not loop.first %}}{later}"
        "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    )
    messages = said(system="a", developer="b", user="c", system_="d")
    assert render(source, messages) == "[system]a\n\nb[user]c\n\nd"
    assert render(PLAIN + "[reply]", messages) == "[system]a[system]b[user]c[system]d[reply]"


def test_messages_in_a_row_are_joined_where_roles_must_alternate():
    source = (
        "{% for m in messages %}{% if not loop.first and m.role == loop.previtem.role %}"
        "{{ raise_exception('must alternate') }}{% endif %}{% endfor %}" + PLAIN
    )
    messages = said(user="a", user_="b", assistant="c", assistant_="d", user__="e")
    assert render(source, messages) == "[user]a\n\nb[assistant]c\n\nd[user]e"


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("shown", ["reasoning", "reasoning_content"])
def test_past_reasoning_has_two_names(sent, shown):
    reply = {"role": "assistant", "content": "4", sent: "Hm."}
    assert render(f"{{{{ messages[1].{shown} }}}}", [HELLO, reply, HELLO]) == "Hm."


def with_kwargs(folder, **defaults):
    source = "{{ messages[0].content }} {{ enable_thinking }} {{ persona }}"
    settings = {"chatTemplate": source, "chatTemplateKwargs": defaults}
    return Tokenizer(folder, Router.model_validate(settings))


def test_a_request_wins_over_the_specs_template_variables(model_folder):
    tokenizer = with_kwargs(model_folder, thinking=False, persona="cat")
    for fields, prompt in [
        ({}, "Hello False cat"),
        ({"chat_template_kwargs": {"persona": "dog"}}, "Hello False dog"),
        ({"chat_template_kwargs": {"enable_thinking": None}}, "Hello False cat"),
        ({"chat_template_kwargs": {"thinking": True}}, "Hello True cat"),
        ({"enable_thinking": True}, "Hello True cat"),
        ({"reasoning_effort": "high"}, "Hello True cat"),
    ]:
        assert Chat.model_validate({"messages": [HELLO], **fields}).render(tokenizer) == prompt


@pytest.mark.parametrize(
    ("name", "expected"), [("enable_thinkin", "mean enable_thinking"), ("tools", "each request")]
)
def test_a_wrong_template_variable_in_the_spec_stops_the_start(model_folder, name, expected):
    with pytest.raises(ConfigError, match=f"router.chatTemplateKwargs: .*{expected}"):
        with_kwargs(model_folder, **{name: False})
