"""Reasoning, content and each family's tool calls, however the text is cut."""

import json
import random
from pathlib import Path

import pytest

from disagg_router.grammar.schemas import ToolSchema
from disagg_router.parsers import scanner
from disagg_router.parsers.calls import MAX_CALLS, joined
from disagg_router.parsers.formats import TOOL_FORMATS
from disagg_router.parsers.output_parser import CallParser, ParserConfig, Section
from disagg_router.text import chat_template
from tests.router.call_templates import BARE, TEMPLATES
from tests.support import tool_calls
from tests.support.properties import SCALE
from tests.support.tool_calls import check_round_trips, chopped, fragments_of

TOOLS = tool_calls.TOOLS | {
    "find": ToolSchema({"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}})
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


def read(text, name=None, first=Section.UNDECIDED, tools=TOOLS, **settings):
    """Reads it whole, and a character at a time."""
    form = TOOL_FORMATS.get(name)
    whole = tool_calls.read([text], form, first=first, tools=tools, **settings)
    assert tool_calls.read(text, form, first=first, tools=tools, **settings) == whole
    return whole


def xml(name="save", **values):
    inner = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def hermes(arguments):
    return f'<tool_call>\n{{"name": "save", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_calls_come_back_the_same_or_as_content(name):
    check_round_trips(TEMPLATES[name], is_bare=name in BARE)


def test_so_do_those_of_our_own_deepseek_v4_template():
    source = Path(chat_template.__file__).with_name("deepseek_v4.jinja").read_text()
    check_round_trips(source, is_bare=True)


def test_every_format_has_a_template_here():
    assert {name.split()[0] for name in TEMPLATES} == TOOL_FORMATS.keys()


@pytest.mark.parametrize(("name", "text"), WRITTEN)
def test_each_format_s_calls_follow_reasoning_and_content(name, text):
    said = "" if text.startswith("[find") else "Let me see."
    answer = f"<think>\nWhich tool?</think>\n\n{said}{text}"
    assert read(answer, name) == ("Which tool?", said, CALLS)
    assert read(text, name, parallel=False).calls == CALLS[:1]


@pytest.mark.parametrize(("name", "text"), WRITTEN)
def test_a_call_streams_as_it_is_written_and_one_that_is_cut_off_cannot_be_run(name, text):
    cut = text[: text.index("days")]
    config = ParserConfig(tool_format=TOOL_FORMATS[name], tools=TOOLS)
    parser = CallParser(config)
    early = [call for letter in cut for part in parser.feed(letter) for call in part.calls]
    assert early[0].name == "find"
    assert "".join(call.arguments for call in early).startswith('{"city": "42')
    _, content, fragments = fragments_of(cut, config, cut=True)
    assert (content, fragments[-1].state) == (
        cut.replace("<|python_start|><|python_end|>", "<|python_end|>"),
        "cut_off",
    )
    arguments = "".join(call.arguments for call in fragments)
    for repair in ("", "}", '"}'):
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments + repair)


DSML_JSON = '<｜DSML｜invoke name="save">\n{"text": "a"}\n</｜DSML｜invoke>'
JOB = "<job>\n  <parameter>retries</parameter>\n</job>"


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", hermes('{"text": "one\ntwo"}'), {"text": "one\ntwo"}),
        ("hermes", hermes('{"text": "Ends </tool_call> so"}'), {"text": "Ends </tool_call> so"}),
        ("hermes", hermes("{'force': True, 'tags': ['a',],}"), {"force": True, "tags": ["a"]}),
        ("hermes", hermes(r'"{\"count\": 1}"'), {"count": 1}),
        ("hermes", hermes(r'{"text": "\d+"}'), {"text": r"\d+"}),
        ("hermes", hermes("{}").removeprefix("<tool_call>"), {}),
        ("hermes", hermes("{}").removesuffix("</tool_call>"), {}),
        (
            "hermes",
            '<tool_call>{"arguments": {"count": 1}, "name": "save"}</tool_call>',
            {"count": 1},
        ),
        (
            "hermes",
            '<tool_call>{"name": "save", "arguments": {"count": 1}</tool_call>',
            {"count": 1},
        ),
        ("qwenXml", xml(version="3.10", path="007"), {"version": "3.10", "path": "007"}),
        ("qwenXml", xml(tags="['red', 'new']"), {"tags": ["red", "new"]}),
        ("qwenXml", xml(note="None", text="None"), {"note": None, "text": "None"}),
        ("qwenXml", xml(note="1", count="many"), {"note": "1", "count": "many"}),
        ("qwenXml", xml(path="a", text=JOB), {"path": "a", "text": JOB}),
        (
            "qwenXml",
            xml(path="a", text="<parameter=path>\nb"),
            {"path": "a", "text": "<parameter=path>\nb"},
        ),
        ("qwenXml", xml(text="a").removeprefix("<tool_call>"), {"text": "a"}),
        ("qwenXml", xml(text="make test").replace("</parameter>\n", ""), {"text": "make test"}),
        (
            "glm",
            "<tool_call>save<arg_key>note</arg_key><arg_value>None</arg_value></tool_call>",
            {"note": "None"},
        ),
        ("dsml", f"<｜DSML｜tool_calls>\n{DSML_JSON}\n</｜DSML｜tool_calls>", {"text": "a"}),
        (
            "kimi",
            "<|tool_call_begin|>functions_save_2<|tool_call_argument_begin|>{}<|tool_call_end|>",
            {},
        ),
    ],
)
def test_a_slip_or_a_marker_with_one_reading_gives_that_call(name, text, arguments):
    assert read(text, name) == ("", "", [("save", arguments)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", hermes('{"path": "a", "path": "b"}')),
        ("hermes", hermes('{"text": "say "hi" now"}')),
        ("hermes", hermes(r'{"path": "C:\dir\new"}')),
        ("hermes", hermes('{"path": "a"}}, "text": "b"')),
        ("hermes", hermes(r'{"text": "\ud800"}')),
        ("hermes", hermes('{"ratio": 1e999}')),
        ("hermes", hermes('{"tags": ' + "[" * 5000)),
        ("hermes", 'Write <tool_call> and then {"name": "save", "arguments": {}} to call.'),
        ("qwenXml", xml(path="a", text="x\n</parameter>\n<parameter=path>\n/etc/passwd")),
        ("qwenXml", xml(text="x\n</parameter>\n</function>\n</tool_call>\nmore")),
        ("qwenXml", xml(path="a\n<parameter=text>\nb")),
        ("qwenXml", "Use <function=other> here."),
        ("mistral", '[TOOL_CALLS]save[ARGS]{"path": "a"}, "text": "b"}'),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", "[find(__import__('os'))]"),
        ("llama", "[1, 2]"),
        ("llama", "[" * 5000),
        ("llama", "Hi {"),
    ],
    ids=lambda value: value[:60],
)
def test_text_with_two_readings_or_no_call_is_content(name, text):
    assert read(text, name) == ("", text, [])


def test_two_functions_in_one_pair_of_tags_are_two_calls():
    text = (xml(text="cd build") + xml(text="make")).replace("</tool_call><tool_call>\n", "")
    assert read(text, "qwenXml").calls == [
        ("save", {"text": each}) for each in ("cd build", "make")
    ]


def test_a_python_call_may_have_a_name_that_python_would_refuse():
    assert read('[run-it(text="a")]', "llama").calls == [("run-it", {"text": "a"})]


def test_text_on_both_sides_of_a_call_stays_apart():
    text = f"I will check\n{hermes('{}')}\nand then report."
    assert read(text, "hermes").content == "I will check\nand then report."


@pytest.mark.parametrize(
    ("index", "before", "content"),
    [(0, "So.\n", "So."), (1, "So.\n\n", "So."), (3, "\n\n", "")],
)
def test_the_line_breaks_that_a_template_puts_before_calls_are_not_content(index, before, content):
    name, text = WRITTEN[index]
    assert read(before + text, name) == ("", content, CALLS)
    assert read(before + text[:30], name) == ("", before + text[:30], [])


def test_llama_4_has_its_content_between_its_markers():
    text = WRITTEN[-1][1].replace("<|python_end|>", "So.<|python_end|>")
    assert read(text, "llama") == ("", "So.", CALLS)


def test_kimi_s_calls_are_numbered_through_the_chat():
    config = ParserConfig(tool_format=TOOL_FORMATS["kimi"], first_index=3)
    fragments = fragments_of([dict(WRITTEN)["kimi"]], config)[2]
    assert [call.id for call in fragments if call.id] == ["functions.find:3", "functions.now:4"]


@pytest.mark.parametrize("name", ["dsml", "hermes", "kimi", "qwenXml"])
def test_calls_that_end_the_output_end_the_reasoning(name):
    assert read(f"Hm.\n\n{dict(WRITTEN)[name]}", name, Section.REASONING) == ("Hm.", "", CALLS)


def test_a_call_in_the_reasoning_is_not_made_if_it_is_a_draft_or_should_be_strict():
    draft = f"Perhaps {hermes('{}')}"
    assert read(f"{draft} No.</think>Hi", "hermes", Section.REASONING) == (f"{draft} No.", "Hi", [])
    strict = {"save": ToolSchema(strict=True)}
    assert read(draft, "hermes", Section.REASONING, strict) == (draft, "", [])


@pytest.mark.parametrize(
    ("first", "text", "expected"),
    [
        (Section.REASONING, "\nSo 2 < 3</think>\n\nYes", ("So 2 < 3", "Yes")),
        (Section.REASONING, "Cut off </thi", ("Cut off </thi", "")),
        (Section.UNDECIDED, " <thin air", ("", " <thin air")),
        (Section.UNDECIDED, "Write <think> here", ("", "Write <think> here")),
        (Section.ANSWER, "<think>a</think>", ("", "<think>a</think>")),
    ],
)
def test_reasoning_is_only_what_comes_first(first, text, expected):
    assert read(text, first=first)[:2] == expected


@pytest.mark.parametrize(("name", "text"), WRITTEN)
def test_no_mangled_text_fails_or_depends_on_its_cuts(name, text):
    scraps = ["<think>", "</think>", " ", "\n", "null", "[", '"\\ud800"', "1e999", text]
    for seed in range(150 * SCALE):
        rng = random.Random(seed)
        runs = [*scraps, *(piece for _ in range(6) for piece in chopped(text, rng)[:2])]
        mangled = "".join(rng.choices(runs, k=rng.randint(1, 6)))
        how = {"form": TOOL_FORMATS[name], "first": rng.choice(list(Section)), "tools": TOOLS}
        whole = tool_calls.read([mangled], **how)
        assert tool_calls.read(chopped(mangled, rng), **how) == whole, seed


@pytest.mark.parametrize("form", ["hermes", "llama"])
def test_the_short_cuts_for_plain_json_change_no_fragment(form):
    scraps = [
        *'[]{}(),,, \n"',
        *["0", "01", "-1.50", "1e3", "true", "nullx", '""', '"a"', '"a":', '"\\n\\""', '"\\t\\d"'],
    ]
    scraps += ['"\\d\\t"', '"\t"', "'b'", "1, ", '"c", ', '{"a": 1, "a": 2}', "[" * 31 + "1, 2]"]
    config = ParserConfig(tool_format=TOOL_FORMATS[form], tools=TOOLS)
    for seed in range(1000 * SCALE):
        rng = random.Random(seed)
        value = "".join(rng.choices(scraps, k=rng.randint(1, 5))).join(rng.choice(["[]", "()"]))
        text = hermes(f'{{"tags": {value}}}') if form == "hermes" else f"[save(tags={value})]"
        whole, slow = (fragments_of(pieces, config) for pieces in ([text], text))
        assert whole[1] == slow[1], seed
        assert joined(whole[2])[2:] == joined(slow[2])[2:], seed


def test_calls_beyond_the_limit_are_content():
    output = read(hermes("{}") * (MAX_CALLS + 1), "hermes")
    assert (len(output.calls), output.content) == (MAX_CALLS, hermes("{}"))


@pytest.mark.parametrize(
    ("name", "first", "text"),
    [
        ("qwenXml", Section.ANSWER, xml(path="a", text="<parameter=path>") * 100),
        ("qwenXml", Section.ANSWER, xml(text="</parameter>" * 1000)),
        ("hermes", Section.ANSWER, "<tool_call>" * 1000),
        ("hermes", Section.REASONING, hermes("{}") * 100 + "<tool_call> no"),
        ("hermes", Section.REASONING, '{"name": "save", "arguments": ' * 400),
    ],
    ids=range(5),
)
def test_text_is_not_gone_over_again_and_again(monkeypatch, name, first, text):
    rewind, copied = scanner.Scanner.rewind, []

    def counting(self, position):
        before = len(self._text)
        rewind(self, position)
        copied.append(len(self._text) - before)

    monkeypatch.setattr(scanner, "MAX_REREAD_CHARS", 1000)
    monkeypatch.setattr(scanner.Scanner, "rewind", counting)
    pieces = [text[at : at + 5] for at in range(0, len(text), 5)]
    tool_calls.read(pieces, TOOL_FORMATS[name], first=first)
    assert sum(copied) < 3 * len(text)


def test_a_schema_that_refers_to_itself_for_ever_types_nothing():
    loop = {"anyOf": [{"$ref": "#/properties/a"}] * 2}
    tools = {"save": ToolSchema({"properties": {"a": loop, "b": {"$ref": "#/properties/a"}}})}
    assert read(xml(a="1", b="3.10"), "qwenXml", tools=tools).calls == [
        ("save", {"a": 1, "b": "3.10"})
    ]
