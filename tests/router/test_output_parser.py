"""Reasoning, content and each family's tool calls, however the text is cut."""

import json

import pytest
from disagg_router.parsers.tool_calls import TOOL_FORMATS
from hypothesis import given
from hypothesis import strategies as st

from disagg_router.parsers.output_parser import OutputParser, ParserConfig, Section
from tests.support.properties import seeded

TOOLS = {
    "find": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    "now": {"properties": {"zone": {"anyOf": [{"type": "string"}, {"type": "null"}]}}},
}
ARGUMENTS = '{"city": "42", "days": 3}'
CALLS = [("find", json.loads(ARGUMENTS)), ("now", {})]
WRITTEN = [
    (
        "hermes",
        f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    (
        "qwenXml",
        "<tool_call>\n<function=find>\n<parameter=city>\n42\n</parameter>\n<parameter=days>\n3\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n"
        "</tool_call>",
    ),
    (
        "deepseek",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n```json\n{ARGUMENTS}\n"
        "```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
    ),
    (
        "dsml",
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="find">\n'
        '<｜DSML｜parameter name="city" string="true">42</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
    ),
    (
        "kimi",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0"
        f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_call_begin|>"
        "functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "mistral",
        f'[TOOL_CALLS] [{{"name": "find", "arguments": {ARGUMENTS}}}, '
        '{"name": "now", "arguments": {}}]',
    ),
    ("mistral", f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}"),
    (
        "llama",
        f'<|python_tag|>{{"name": "find", "parameters": {ARGUMENTS}}}; '
        '{"name": "now", "parameters": {}}',
    ),
    ("llama", "<|python_start|>[find(city='42', days=3), now()]<|python_end|>"),
    ("llama", '[find(city="42", days=3), now()]'),
    (
        "llama",
        f'<|python_start|><|python_end|>{{"name": "find", "parameters": {ARGUMENTS}}}'
        '{"name": "now", "parameters": {}}',
    ),
]


def read(pieces, name=None, first=Section.UNDECIDED, **options):
    parser = OutputParser(ParserConfig(first, TOOL_FORMATS.get(name), TOOLS, **options))
    parts = [parser.feed(piece, last=False) for piece in pieces] + [parser.feed("", last=True)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


@pytest.mark.parametrize(("name", "text"), WRITTEN)
def test_each_format_s_calls_are_read_whole_or_a_character_at_a_time(name, text):
    said = "" if name == "llama" else "Let me see."
    answer = f"<think>\nWhich tool?</think>\n\n{said}{text}"
    assert read([answer], name) == read(answer, name) == ("Which tool?", said, CALLS)
    assert read([text], name, parallel=False)[2] == CALLS[:1]


@pytest.mark.parametrize(("name", "text"), WRITTEN)
def test_a_call_that_was_cut_off_comes_back_as_content(name, text):
    cut = text[: text.index("days")]
    assert read([cut], name) == ("", cut, [])


@pytest.mark.parametrize(
    ("index", "before", "content"),
    [(0, "So.\n", "So."), (1, "So.\n\n", "So."), (3, "\n\n", "")],
)
def test_the_line_breaks_that_a_template_puts_before_calls_are_not_content(index, before, content):
    name, text = WRITTEN[index]
    assert read([before + text], name) == read(before + text, name) == ("", content, CALLS)
    assert read([before + text[:30]], name) == ("", before + text[:30], [])


def test_llama_4_has_its_content_between_its_markers():
    text = WRITTEN[-1][1].replace("<|python_end|>", "So.<|python_end|>")
    assert read(text, "llama") == ("", "So.", CALLS)


def test_kimi_may_call_from_its_reasoning_and_its_calls_are_numbered():
    text = "Hm." + dict(WRITTEN)["kimi"]
    assert read(text, "kimi", Section.REASONING) == ("Hm.", "", CALLS)
    calls = (
        OutputParser(ParserConfig(tool_format=TOOL_FORMATS["kimi"], first_index=3))
        .feed(text, last=True)
        .calls
    )
    assert [call.id for call in calls] == ["functions.find:3", "functions.now:4"]


@pytest.mark.parametrize(("written", "value"), [("1", "1"), ("None", None)])
def test_qwen_s_bare_values_follow_an_optional_type(written, value):
    text = f"<tool_call><function=now><parameter=zone>\n{written}\n</parameter></tool_call>"
    assert read([text], "qwenXml")[2] == [("now", {"zone": value})]


@pytest.mark.parametrize(
    "text",
    ['{"name": "Ada", "parameters": {}}', "[1, 2]", "[find(__import__('os'))]", "[" * 5000, "Hi {"],
)
def test_llama_s_ordinary_json_and_lists_are_content(text):
    assert read([text], "llama") == ("", text, [])


@pytest.mark.parametrize(
    ("first", "text", "expected"),
    [
        (Section.REASONING, "\nSo 2 < 3</think>\n\nYes", ("So 2 < 3", "Yes")),
        (Section.REASONING, "Cut off </thi", ("Cut off </thi", "")),
        (Section.UNDECIDED, " <thin air", ("", " <thin air")),
        (Section.UNDECIDED, "Write <think> here", ("", "Write <think> here")),
        (Section.BEFORE_CONTENT, "<think>a</think>", ("", "<think>a</think>")),
    ],
)
def test_reasoning_is_only_what_comes_first(first, text, expected):
    assert read([text], first=first)[:2] == read(text, first=first)[:2] == expected


@seeded(400)
@given(st.data(), st.sampled_from(WRITTEN), st.sampled_from(list(Section)[:3]))
def test_no_mangled_text_fails_or_depends_on_its_cuts(data, written, first):
    name, text = written
    cuts = st.integers(0, len(text))
    scraps = st.sampled_from(["<think>", "</think>", " ", "\n", "null", "[", '"\\ud800"', "1e999"])
    pieces = data.draw(st.lists(scraps | st.builds(lambda a, b: text[a:b], cuts, cuts), max_size=6))
    whole = "".join(pieces)
    assert read(pieces, name, first) == read([whole], name, first) == read(whole, name, first)
