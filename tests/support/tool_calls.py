"""Reads a model's output as the router does, and checks random calls through a chat template."""

import json
import random
import re
from itertools import pairwise
from typing import NamedTuple

from jinja2.sandbox import SandboxedEnvironment

from disagg_api.spec.router import Router
from disagg_router.grammar.schemas import ToolSchema
from disagg_router.parsers.calls import whole_calls
from disagg_router.parsers.output_format import OutputFormat
from disagg_router.parsers.output_parser import CallParser, ParserConfig, ReasoningParser
from tests.support.properties import SCALE

TEXT = {"type": "string"}
SCHEMAS = {
    "save": {
        "type": "object",
        "properties": {
            "path": TEXT,
            "text": TEXT,
            "version": {"$ref": "#/$defs/Version"},
            "note": {"anyOf": [TEXT, {"type": "null"}]},
            "count": {"type": "integer"},
            "ratio": {"type": "number"},
            "force": {"type": "boolean"},
            "tags": {"type": "array", "items": TEXT},
            "extra": {"type": "object"},
        },
        "$defs": {"Version": {"enum": ["3.10", "1e3", "true"]}},
    },
    "run-it": {"type": "object", "properties": {"text": TEXT}},
    "now": {"type": "object", "properties": {}},
}
TOOLS = {name: ToolSchema(schema) for name, schema in SCHEMAS.items()}
SCRAPS = [*"\"'\\\n\n\t <>{}[],:é😀\0", "\\n", "```", "word", "3.10", "007", "true", "</think>"]


class Output(NamedTuple):
    reasoning: str
    content: str
    calls: list


def fragments_of(pieces, config, *, cut=False):
    """Returns the reasoning, the content and the calls' fragments."""
    reasoner, parser = ReasoningParser(config), config.tool_format and CallParser(config)
    reasoning, content, fragments = [], [], []
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        thought, answer = reasoner.feed(piece, last=last)
        reasoning.append(thought)
        if not parser:
            content.append(answer)
            continue
        for part in parser.feed(answer, last=last, cut=cut and last):
            content.append(part.content)
            fragments += part.calls
    return "".join(reasoning), "".join(content), fragments


def read(pieces, form=None, *, cut=False, tools=TOOLS, **settings):
    config = ParserConfig(tool_format=form, tools=tools, **settings)
    reasoning, content, fragments = fragments_of(pieces, config, cut=cut)
    calls = [(call.name, json.loads(call.arguments)) for call in whole_calls(fragments)]
    return Output(reasoning, content, calls)


def chopped(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, len(text) // 3])))
    return [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]


def random_calls(rng, scraps, most):
    def text():
        return "".join(rng.choices(scraps, k=rng.randrange(5)))

    values = {
        "version": lambda: rng.choice(SCHEMAS["save"]["$defs"]["Version"]["enum"]),
        "note": lambda: rng.choice([None, text()]),
        "count": lambda: rng.choice([0, -7, 10**30]),
        "ratio": lambda: rng.choice([0.5, -1e-9, 3, 1.0]),
        "force": lambda: rng.random() < 0.5,
        "tags": lambda: [text() for _ in range(rng.randrange(3))],
        "extra": lambda: {text(): [{"a": None}, text()]},
    }
    calls = []
    for name in rng.choices(list(SCHEMAS), [4, 2, 1], k=rng.randint(1, most)):
        known = list(SCHEMAS[name]["properties"])
        keys = rng.sample(known, min(len(known), rng.randint(1, 4)))
        calls.append((name, {key: values.get(key, text)() for key in keys}))
    return calls


class Family:
    """Writes calls by a chat template, with none of the router's code."""

    def __init__(self, source):
        self.form = OutputFormat.of(source, Router.model_validate({})).tool_format
        jinja = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": False} | how
        )
        names = {"bos_token": "", "eos_token": "</s>", "strftime_now": str}
        self._template = jinja.from_string(source, names)
        self._end_of_turn = self._reply(content="ANSWER").rpartition("ANSWER")[2]

    def _reply(self, **reply):
        messages = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", **reply}]
        tools = [
            {
                "type": "function",
                "function": {"name": "f", "description": "", "parameters": SCHEMAS["now"]},
            }
        ]
        return self._template.render(messages=messages, tools=tools).partition("QUESTION")[2]

    def write(self, calls):
        listed = [
            {"id": f"functions.{name}:{n}", "function": {"name": name, "arguments": arguments}}
            for n, (name, arguments) in enumerate(calls)
        ]
        text = self._reply(content="", tool_calls=listed).rstrip()
        start = min(text.index(each) for each in (*self.form.openers, "{") if each in text)
        return text[start:].removesuffix(self._end_of_turn.strip()).rstrip()


def same(calls, others):
    """Unlike `==`, it tells 1 from 1.0 and from true."""
    return json.dumps(calls) == json.dumps(others)


def check_round_trips(source, *, is_bare, most_calls=3, examples=120):
    """`is_bare` says that the format escapes nothing, so its own tags may spoil a value."""
    family = Family(source)
    sample = family.write([("save", {"path": "\0", "text": "\0"})] * min(2, most_calls))
    # Whole runs of tags, as between two values or two calls, and each tag or line of them.
    runs = sample.replace("\\u0000", "\0").split("\0")
    markers = [*runs, *(line for run in runs for line in run.replace("<", "\n<").split("\n"))]
    outcomes = []
    for seed in range(examples * SCALE):
        rng, has_markers = random.Random(seed), seed % 2
        calls = random_calls(rng, SCRAPS + markers * has_markers, most_calls)
        text = family.write(calls)
        whole = read([text], family.form)
        assert read(chopped(text, rng), family.form) == whole, seed
        outcomes.append(same(whole.calls, calls) and not whole.content)
        if not outcomes[-1]:
            assert is_bare, (seed, text, whole)
            assert has_markers, (seed, text, whole)
            if not _is_inexpressible(family.form, calls, is_cut=False):
                assert _is_faithful(text, calls, whole), (seed, text, whole)
        start = text[: rng.randrange(len(text))]
        cut = read(chopped(start, rng), family.form, cut=True)
        if is_bare and has_markers:
            if not _is_inexpressible(family.form, calls, is_cut=True):
                assert _is_faithful(start, calls, cut), (seed, start, cut)
            continue
        assert same(cut.calls, calls[: len(cut.calls)]), (seed, start, cut)
        assert start.endswith(cut.content) if cut.calls else cut.content == start, seed
        finished = [n for n in range(1, len(calls)) if family.write(calls[:n]) in start]
        assert len(cut.calls) >= max(finished, default=0), (seed, start, cut)
    assert sum(outcomes[1::2]) > len(outcomes) / 4, "most values with markers should be read too"


def _is_faithful(text, calls, output):
    """Whether the calls are the first that were written, and the rest is content."""
    if not output.calls:
        return output.content == text
    return same(output.calls, calls[: len(output.calls)]) and text.endswith(output.content)


def _is_inexpressible(form, calls, *, is_cut):
    """The values that docs/tools.md names: they go on as a call would after its closing tag."""
    ends = "|".join(map(re.escape, (form.call_end, *form.section_ends)))
    next_call = "" if is_cut else f".*{form.call_start}"
    for _, arguments in calls:
        given = "" if is_cut else "|".join(key + form.key_end for key in arguments)
        new_key = form.key_start + (given and f"(?!{given})")
        pattern = rf"{form.value_end}\s*({new_key}|({ends}){next_call})"
        texts = (value for value in arguments.values() if isinstance(value, str))
        if any(re.search(pattern, text, re.DOTALL) for text in texts):
            return True
    return False
