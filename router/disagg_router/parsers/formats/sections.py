"""Formats with a section of calls, each a name and JSON arguments between control tokens."""

import re
from abc import abstractmethod
from collections.abc import Sequence

from disagg_router.grammar.lark import SPACE, Lark
from disagg_router.grammar.spec import arguments_schema
from disagg_router.parsers.calls import CallWriter
from disagg_router.parsers.formats.base import (
    NAME,
    PastCall,
    ToolFormat,
    Tools,
    as_json,
    check_unmarked,
    expect_call,
    expect_end,
)
from disagg_router.parsers.formats.json_objects import read_arguments
from disagg_router.parsers.scanner import MalformedError, Scanner, Steps


class _Section(ToolFormat):
    section_end: str
    call_start: str
    call_end: str

    @abstractmethod
    def _read_name(self, scanner: Scanner, calls: CallWriter) -> Steps[str]:
        """Reads all that lies between a call's start and its arguments."""

    @abstractmethod
    def _write_call(self, index: int, call: PastCall) -> str: ...

    @abstractmethod
    def _call_grammar(self, lark: Lark, name: str, arguments: str) -> str: ...

    def read(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        is_opened = yield from scanner.take(self.sign)
        yield from expect_call(scanner, self.call_start)
        while (yield from scanner.take(self.call_start)):
            yield from scanner.space()
            name = yield from self._read_name(scanner, calls)
            if not is_opened:
                check_unmarked(calls, name)
            calls.begin(name)
            yield from scanner.space()
            if not (yield from scanner.peek(self.call_end)):
                yield from scanner.take("```json")
                yield from read_arguments(scanner, calls)
                yield from scanner.space()
                yield from scanner.take("`", "``", "```")
            yield from expect_end(scanner, self.call_end, self.call_start, self.section_end)
            calls.finish()
            yield from scanner.space()
        yield from scanner.take(self.section_end)

    def write(self, calls: Sequence[PastCall]) -> str:
        each = (self.call_start + self._write_call(*it) + self.call_end for it in enumerate(calls))
        return self.sign + "".join(each) + self.section_end

    def grammar(self, lark: Lark, tools: Tools, *, parallel: bool) -> dict[str, str]:
        body = lark.either(
            self._call_grammar(lark, name, lark.json(arguments_schema(tool)))
            for name, tool in tools.items()
        )
        call = f"{lark.literal(self.call_start)} {body} {lark.literal(self.call_end)} {SPACE}"
        return {self.sign: f"{SPACE} ({call}){'+' * parallel} {lark.literal(self.section_end)}"}


class DeepSeek(_Section):
    """V3 and R1 write `function<sep>name` and fenced JSON. V3.1 writes `name<sep>` and JSON."""

    sign, section_end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    call_start, call_end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    _SEPARATOR = "<｜tool▁sep｜>"
    openers = (sign, call_start)
    markers = "<｜tool▁.*"

    def __init__(self, *, fenced: bool = False) -> None:
        self._fenced = fenced

    def for_template(self, source: str) -> ToolFormat:
        return DeepSeek(fenced="```json" in source)

    def _read_name(self, scanner: Scanner, calls: CallWriter) -> Steps[str]:
        name = yield from scanner.run(NAME)
        yield from scanner.expect(self._SEPARATOR)
        return (name == "function" and (yield from scanner.run(NAME))) or name

    def _write_call(self, index: int, call: PastCall) -> str:
        if self._fenced:
            return f"function{self._SEPARATOR}{call.name}\n```json\n{as_json(call.arguments)}\n```"
        return call.name + self._SEPARATOR + as_json(call.arguments)

    def _call_grammar(self, lark: Lark, name: str, arguments: str) -> str:
        if not self._fenced:
            return f"{lark.literal(name + self._SEPARATOR)} {arguments}"
        before, after = f"function{self._SEPARATOR}{name}\n```json\n", "\n```"
        return f"{lark.literal(before)} {arguments} {lark.literal(after)}"


class Kimi(_Section):
    sign, section_end = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    call_start, call_end = "<|tool_call_begin|>", "<|tool_call_end|>"
    _SEPARATOR = "<|tool_call_argument_begin|>"
    _ID = re.compile(r"[-.:\w]*")
    openers = (sign, call_start)
    markers = r"<\|tool_call.*"
    ends_thinking = numbered = True

    def _read_name(self, scanner: Scanner, calls: CallWriter) -> Steps[str]:
        """The name is part of an id, which the model may spell as a client's ids were spelled."""
        call_id = yield from scanner.run(self._ID)
        yield from scanner.expect(self._SEPARATOR)
        if usual := re.fullmatch(r"functions\.(.+):[0-9]+", call_id):
            return usual[1]
        heads = {call_id, re.sub("^functions[._]", "", call_id)}
        names = heads | {re.sub("[:_][0-9]+$", "", head) for head in heads}
        if len(names := names & calls.tools.keys()) != 1:
            raise MalformedError
        return names.pop()

    def _write_call(self, index: int, call: PastCall) -> str:
        return f"functions.{call.name}:{index}{self._SEPARATOR}{as_json(call.arguments)}"

    def _call_grammar(self, lark: Lark, name: str, arguments: str) -> str:
        call_id = f"{lark.literal(f'functions.{name}:')} /[0-9]{{1,6}}/"
        return f"{call_id} {lark.literal(self._SEPARATOR)} {arguments}"
