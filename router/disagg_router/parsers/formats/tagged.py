"""Formats that put each argument between tags, with text written bare.

Nothing is escaped, so a value may hold the format's own tags. A closing tag ends a value only
where the call goes on after it. Where that leaves two readings, the call is malformed.
"""

import json
import re
from collections.abc import Sequence
from functools import partial

from disagg_router.grammar.lark import SPACE, Lark, quoted
from disagg_router.grammar.schemas import (
    ALL_TYPES,
    Schema,
    ToolSchema,
    is_plain_text,
    rebased,
    type_of,
    types_of,
)
from disagg_router.parsers.calls import CallWriter, NotACallError
from disagg_router.parsers.formats.base import (
    NAME,
    PastCall,
    ToolFormat,
    Tools,
    as_json,
    expect_call,
)
from disagg_router.parsers.literals import Members, escaped, read_open_object, read_value
from disagg_router.parsers.scanner import MalformedError, Scanner, Steps, Write, discard, read_whole

_KEY = re.compile(r'[^<>"\n]*')
_NULLS = ("null", "None")
_TEXT, _NOT_TEXT = frozenset({"string"}), ALL_TYPES - {"string"}


class _Tagged(ToolFormat):
    # Around a group of calls, if the format has one. The first is the usual spelling.
    section_starts: tuple[str, ...] = ()
    section_ends: tuple[str, ...] = ()
    call_start: str
    name_end: str
    call_end: str
    key_start: str
    key_end: str
    # What opens a value that is text, and one that is JSON.
    value_starts: tuple[str, ...] = ("", "")
    value_end: str
    # A line break, if a value is on lines of its own.
    padding = ""
    # Whether a section is meant to hold more than one call.
    shares_section = False
    # Whether its template writes `True` and `None`.
    writes_python = False

    def read(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        is_opened = (yield from scanner.take(*self.section_starts)) or not self.section_starts
        yield from expect_call(scanner, self.call_start)
        while (yield from scanner.take(self.call_start)):
            yield from scanner.space()
            name = yield from scanner.run(NAME)
            follows = (self.name_end,) if self.name_end else (self.key_start, self.call_end)
            yield from expect_call(scanner, *follows)
            if not name or not (is_opened or name in calls.tools):
                raise NotACallError
            yield from scanner.take(self.name_end)
            calls.begin(name)
            yield from _CallReader(self, scanner, calls, calls.tools.get(name, ToolSchema())).read()
            calls.finish()
            yield from scanner.space()
        yield from scanner.take(*self.section_ends)

    def write(self, calls: Sequence[PastCall]) -> str:
        written = []
        for name, arguments in calls:
            lines = [self.call_start + name + self.name_end]
            for key, value in arguments.items():
                is_text = isinstance(value, str)
                text = value if is_text else as_json(value)
                lines.append(self.value_head(key, is_text) + text + self.padding + self.value_end)
            written.append("\n".join([*lines, self.call_end]))
        groups = ["\n".join(written)] if self.shares_section else written
        starts, ends = self.section_starts[:1], self.section_ends[:1]
        return "\n".join(line for group in groups for line in (*starts, group, *ends))

    def value_head(self, key: str, is_text: bool) -> str:
        return self.key_start + key + self.key_end + self.value_starts[not is_text] + self.padding

    def grammar(self, lark: Lark, tools: Tools, *, parallel: bool) -> dict[str, str]:
        body = lark.either(
            f"{lark.literal(name + self.name_end)} {SPACE} {self._arguments(lark, tool)}"
            for name, tool in tools.items()
        )
        rest = f"{body} {lark.literal(self.call_end)}"
        if not self.section_starts:
            return {self.call_start: rest}
        start = lark.literal(self.call_start)
        more = f"({start} {rest} {SPACE})*" if parallel and self.shares_section else ""
        rest = lark.rule(
            f"{rest} {SPACE} {more} {lark.either(map(lark.literal, self.section_ends))}"
        )
        return {self.call_start: rest} | dict.fromkeys(
            self.section_starts, f"{SPACE} {start} {rest}"
        )

    def _arguments(self, lark: Lark, tool: ToolSchema) -> str:
        if not tool.strict:
            key = f"/{_KEY.pattern[:-1]}+/ {lark.literal(self.key_end)}"
            starts = (
                lark.either(map(lark.literal, self.value_starts)) if self.value_starts[0] else ""
            )
            value = lark.through(lark.text([self.value_end]), self.value_end)
            return f"({lark.literal(self.key_start)} {key} {self._gap} {starts} {value} {SPACE})*"
        root = tool.for_grammar()
        if not _has_simple_keys(root):
            return f"{lark.json(root)} {SPACE}"
        required = root.get("required", ())
        return " ".join(
            f"({self._parameter(lark, tool, key, root)} {SPACE}){'' if key in required else '?'}"
            for key in root.get("properties", ())
        )

    @property
    def _gap(self) -> str:
        return SPACE if self.value_starts[0].startswith("<") else ""

    def _parameter(self, lark: Lark, tool: ToolSchema, key: str, root: Schema) -> str:
        """Text is bare where a grammar can hold it so. Any other value is JSON."""
        options, closer = tool.options_of(key), self.padding + self.value_end
        as_text, as_value = (lark.literal(start + self.padding) for start in self.value_starts)
        if is_plain_text(options):
            values = [
                f"{as_text} {lark.through(lark.text([closer], pattern), closer)}"
                for option in options
                if (pattern := _text_pattern(option))
            ]
            if any(map(_allows_null, options)):
                nulls = _NULLS[: 1 + self.writes_python]
                values += (f"{as_value} {lark.literal(null + closer)}" for null in nulls)
        else:
            schema = {"allOf": [rebased(root["properties"][key], "#/$defs/0")]}
            definitions = {"0": rebased(root, "#/$defs/0")} if "$ref" in as_json(schema) else {}
            value = lark.json({"$defs": definitions, **schema})
            values = [f"{as_value} {value} {lark.literal(closer)}"]
        head = lark.literal(self.key_start + key + self.key_end)
        return f"{head} {self._gap} {lark.either(values)}"


def _has_simple_keys(root: Schema) -> bool:
    """Whether each parameter can be held to its own schema, whatever the others are."""
    known = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
    properties, required = root.get("properties", {}), root.get("required", [])
    return (
        root.keys() <= known
        and (bool(properties) or root.get("additionalProperties") is False)
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(key and _KEY.fullmatch(key) for key in properties)
    )


def _constants(option: Schema) -> list[object] | None:
    listed = [option["const"]] if "const" in option else option.get("enum")
    return listed if isinstance(listed, list) else None


def _text_pattern(option: Schema) -> str:
    if "string" not in types_of([option]):
        return ""
    if (constants := _constants(option)) is not None:
        texts = " | ".join(quoted(each) for each in constants if isinstance(each, str))
        return texts and f"({texts})"
    least, most = (
        limit if type(limit := option.get(key)) is int else "" for key in ("minLength", "maxLength")
    )
    return f"/(?s:.{{{least or 0},{most}}})/"


def _allows_null(option: Schema) -> bool:
    return "null" in types_of([option]) and None in (_constants(option) or [None])


class _CallReader:
    """Reads one call, from after its name."""

    def __init__(
        self, form: _Tagged, scanner: Scanner, calls: CallWriter, tool: ToolSchema
    ) -> None:
        self._form, self._scanner, self._tool = form, scanner, tool
        self._write, self._members = calls.write, Members(calls.write)
        self._ends = (form.call_end, *form.section_ends)
        # The keys whose opening tags were inside a value.
        self._mentioned: set[str] = set()

    def read(self) -> Steps[None]:
        form, scanner = self._form, self._scanner
        yield from scanner.space()
        if (yield from scanner.peek("{")):
            yield from read_open_object(scanner, self._write)
        else:
            self._write("{")
            while (yield from scanner.take(form.key_start)):
                yield from self._read_parameter()
                yield from scanner.space()
        yield from scanner.expect(*self._ends)
        if self._tool.strict:
            return
        # Such a tag may have begun a parameter, after one that was left open.
        unwritten, declared = self._mentioned - self._members.keys, self._tool.property_names
        if unwritten & declared if declared else unwritten:
            raise MalformedError
        end = scanner.position
        yield from self._check_rest()
        if not scanner.reread(end):
            raise MalformedError

    def _check_rest(self) -> Steps[None]:
        """A stray closing tag further on shows that the call's end was only text in a value."""
        form, is_in_call = self._form, False
        markers = (form.call_start, form.call_end, form.value_end)
        while marker := (yield from self._scanner.until(markers, discard)):
            # If a value quoted a call, then the next call may be quoted too.
            if marker == form.call_start and not self._mentioned:
                return
            if marker == form.value_end and not is_in_call:
                raise MalformedError
            is_in_call = (yield from self._scanner.take(marker)) != form.call_end

    def _read_parameter(self) -> Steps[None]:
        form, scanner = self._form, self._scanner
        key = yield from scanner.run(_KEY)
        yield from scanner.expect(form.key_end)
        if not self._tool.allows(key):
            raise MalformedError
        self._members.add(key)
        options = self._tool.options_of(key)
        types = _NOT_TEXT if self._tool.strict and not is_plain_text(options) else types_of(options)
        if form.value_starts[0]:
            start = yield from scanner.expect(*form.value_starts)
            if len(set(form.value_starts)) > 1:
                types = _TEXT if start == form.value_starts[0] else _NOT_TEXT
        closer = (yield from scanner.take(form.padding)) + form.value_end
        if "string" not in types and (yield from scanner.peek("[", "{", '"')):
            yield from read_value(scanner, self._write)
            yield from scanner.space()
            if not (yield from scanner.peek(*self._ends)):
                yield from scanner.expect(form.value_end)
        elif types - {"null"} == _TEXT and not (yield from scanner.peek(*_NULLS)):
            self._write('"')
            yield from self._read_text(closer, lambda text: self._write(escaped(text)))
            self._write('"')
        else:
            pieces: list[str] = []
            yield from self._read_text(closer, pieces.append)
            self._write(_typed("".join(pieces), types, python=form.writes_python))

    def _read_text(self, closer: str, write: Write) -> Steps[None]:
        form, scanner = self._form, self._scanner
        if self._tool.strict:  # The grammar has kept the closing tag out of the text.
            yield from scanner.until((closer,), write)
            if not (yield from scanner.take(closer)):
                raise MalformedError
            return
        start, has_call_end = scanner.position, False
        ends = (*self._ends, *(form.padding + end for end in self._ends))
        markers = (closer, form.value_end, form.key_start, form.call_start, *ends)
        while marker := (yield from scanner.until(markers, write)):
            at = scanner.position
            closes = marker == closer or (marker == form.value_end and at == start)
            if (yield from self._is_closed(marker) if closes else self._is_last()):
                return
            scanner.rewind(at + len(marker))
            if marker == form.key_start:
                self._mentioned.add((yield from scanner.run(_KEY)))
                scanner.rewind(at + len(marker))
            elif marker == form.call_start and has_call_end:
                break  # This may be the next call, after a value that was left open.
            has_call_end |= marker in ends
            write(marker)
        raise MalformedError

    def _is_closed(self, marker: str) -> Steps[bool]:
        yield from self._scanner.take(marker)
        yield from self._scanner.space()
        return bool((yield from self._scanner.peek(self._form.key_start, *self._ends)))

    def _is_last(self) -> Steps[bool]:
        """Whether the whole answer ends here, which closes a value whose own tag is amiss."""
        form, scanner = self._form, self._scanner
        yield from scanner.take(form.value_end)
        yield from scanner.space()
        end = scanner.position
        if not (yield from scanner.take(form.call_end)):
            return False
        yield from scanner.space()
        yield from scanner.take(*form.section_ends)
        yield from scanner.space()
        is_last = (yield from scanner.at_end()) and not scanner.is_cut
        scanner.rewind(end)
        return is_last


def _typed(text: str, types: frozenset[str], *, python: bool) -> str:
    """Returns a bare value as JSON. It stays text unless it spells another type that fits."""
    pieces: list[str] = []
    try:
        read_whole(text, partial(read_value, write=pieces.append))
    except MalformedError:
        return as_json(text)
    literal = "".join(pieces)
    if "string" not in types:
        return literal
    value = json.loads(literal)
    kinds = {type_of(value), *(["integer"] if type(value) is int else [])} - _TEXT
    # Where text fits too, `3.10` is text, since no template writes a number so.
    is_usual = isinstance(value, list | dict) or text == as_json(value)
    is_usual |= python and text == str(value)
    return literal if kinds & types and is_usual else as_json(text)


class QwenXml(_Tagged):
    sign = key_start = "<parameter="
    section_starts, section_ends = ("<tool_call>",), ("</tool_call>",)
    call_start, name_end, call_end = "<function=", ">", "</function>"
    key_end, value_end, padding = ">", "</parameter>", "\n"
    openers = (*section_starts, call_start)
    markers = "</?tool_call>"
    writes_python = True


class Dsml(_Tagged):
    """V3.2 has `function_calls` where V4 has `tool_calls`."""

    sign = markers = "｜DSML｜"
    section_starts = ("<｜DSML｜tool_calls>", "<｜DSML｜function_calls>")
    section_ends = ("</｜DSML｜tool_calls>", "</｜DSML｜function_calls>")
    call_start, name_end, call_end = '<｜DSML｜invoke name="', '">', "</｜DSML｜invoke>"
    key_start, key_end = '<｜DSML｜parameter name="', '" string="'
    value_starts, value_end = ('true">', 'false">'), "</｜DSML｜parameter>"
    openers = (*section_starts, call_start)
    shares_section = True


class Glm(_Tagged):
    sign = key_start = "<arg_key>"
    call_start, name_end, call_end = "<tool_call>", "", "</tool_call>"
    key_end, value_starts, value_end = "</arg_key>", ("<arg_value>",) * 2, "</arg_value>"
    openers = (call_start,)
    markers = "</?(?:tool_call|arg_key|arg_value)>"


class MiniMax(_Tagged):
    sign = "<minimax:tool_call>"
    section_starts, section_ends = (sign,), ("</minimax:tool_call>",)
    call_start, name_end, call_end = '<invoke name="', '">', "</invoke>"
    key_start, key_end, value_end = '<parameter name="', '">', "</parameter>"
    openers = (sign, call_start)
    markers = "</?minimax:tool_call>"
    shares_section = True
