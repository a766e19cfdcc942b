"""Formats whose call is a JSON object with a name and arguments, and their families' variants."""

import re
from collections.abc import Sequence
from functools import partial

from disagg_router.grammar.lark import SPACE, Lark
from disagg_router.grammar.spec import arguments_schema, calls_schema
from disagg_router.parsers.calls import CallWriter, NotACallError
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
from disagg_router.parsers.literals import (
    Members,
    read_items,
    read_open_object,
    read_text,
    read_value,
)
from disagg_router.parsers.scanner import MalformedError, Scanner, Steps, read_whole

_ARGUMENT_KEYS = ("arguments", "parameters")
_SEPARATORS = re.compile(r"[\s;,]*")


def read_arguments(scanner: Scanner, calls: CallWriter) -> Steps[None]:
    """Reads an object, or a string that holds one."""
    yield from scanner.space()
    if (yield from scanner.peek('"')):
        text = (yield from read_text(scanner)) or "{}"
        read_whole(text, partial(read_open_object, write=calls.write))
    elif not (yield from scanner.take("null")):
        yield from read_open_object(scanner, calls.write)


def read_call(
    scanner: Scanner,
    calls: CallWriter,
    *,
    known: bool = False,
    held: bool = False,
    closer: str = "",
) -> Steps[str]:
    """Reads a call's object, returns its name, and leaves the call to be finished.

    With `known`, it needs arguments and a tool's name. With `held`, it is not even begun. Before
    `closer`, the object's own closing brace may be missing."""
    name, has_arguments, is_begun = None, False, held
    yield from scanner.expect("{")
    while True:
        key = yield from read_text(scanner)
        yield from scanner.expect(":")
        if is_arguments := key in _ARGUMENT_KEYS and not has_arguments:
            has_arguments = True
        elif key == "name" and name is None:
            name = yield from read_text(scanner)
            if known and name not in calls.tools:
                raise MalformedError
        elif key in ("type", "id"):
            yield from read_text(scanner)
        else:
            raise MalformedError
        if name is not None and not is_begun and (has_arguments or not known):
            calls.begin(name)
            is_begun = True
        if is_arguments:
            yield from read_arguments(scanner, calls)
        yield from scanner.space()
        if (yield from scanner.peek(closer)) or (yield from scanner.expect(",", "}")) == "}":
            break
        yield from scanner.space()
        if (yield from scanner.take("}")):
            break
    if name is None or (known and not has_arguments):
        raise MalformedError
    return name


def read_listed(scanner: Scanner, calls: CallWriter, read_one: Steps[object]) -> Steps[None]:
    """Finishes a list's call once it is clear that nothing more belongs to it."""
    yield from read_one
    yield from scanner.space()
    if not (yield from scanner.peek(",", "]")) and not (yield from scanner.at_end()):
        raise MalformedError
    calls.finish()


def read_list(scanner: Scanner, calls: CallWriter, *, known: bool = False) -> Steps[None]:
    def read_item() -> Steps[None]:
        return read_listed(scanner, calls, read_call(scanner, calls, known=known))

    yield from scanner.expect("[")
    yield from expect_call(scanner, "{")
    yield from read_items(scanner, read_item, "]")


def _finish_unclosed(scanner: Scanner, calls: CallWriter) -> Steps[None]:
    """Finishes a call that has no closer, unless what follows shows that it closed too early."""
    end = scanner.position
    yield from scanner.run(_SEPARATORS)
    if (yield from scanner.peek('"', "'", "}", "]")):
        raise MalformedError
    scanner.rewind(end)
    calls.finish()


def _objects(calls: Sequence[PastCall], key: str = "arguments") -> list[str]:
    return [as_json({"name": name, key: arguments}) for name, arguments in calls]


class Required(ToolFormat):
    """The JSON list that a grammar forces on any model when `tool_choice` requires a call."""

    leading_openers = ("[",)

    def read(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        return read_list(scanner, calls)

    def write(self, calls: Sequence[PastCall]) -> str:
        return f"[{', '.join(_objects(calls))}]"

    def grammar(self, lark: Lark, tools: Tools, *, parallel: bool) -> dict[str, str]:
        return {"": lark.json(calls_schema(tools, parallel=parallel, shape="list"))}


class Hermes(ToolFormat):
    """An object between tags or, as SmolLM2 has it, a list of them."""

    sign = _START = "<tool_call>"
    _END = "</tool_call>"
    openers = (_START, '{"name"')
    markers = "</?tool_call>"

    def __init__(self, *, listed: bool = False) -> None:
        self._listed = listed

    def for_template(self, source: str) -> ToolFormat:
        return Hermes(listed=self.sign not in source)

    def read(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        if not (yield from scanner.take(self._START)):
            yield from self._read_unopened(scanner, calls)
        elif (yield from expect_call(scanner, "{", "[")) == "[":
            yield from read_list(scanner, calls)
            yield from expect_end(scanner, self._END, self._START)
        else:
            while (yield from scanner.peek("{")):
                yield from read_call(scanner, calls, closer=self._END)
                yield from scanner.space()
                yield from scanner.take("}")
                yield from scanner.run(_SEPARATORS)
                is_last = not (yield from scanner.peek("{"))
                if is_last:
                    yield from expect_end(scanner, self._END, self._START)
                calls.finish()
                if is_last:
                    break

    def _read_unopened(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        """Only the closing tag tells such a call from JSON in an answer."""
        try:
            name = yield from read_call(scanner, calls, known=True, held=True)
            yield from scanner.expect(self._END)
        except MalformedError:
            raise NotACallError from None
        check_unmarked(calls, name)
        calls.begin(name)
        calls.finish()

    def write(self, calls: Sequence[PastCall]) -> str:
        if self._listed:
            return f"{self._START}[{', '.join(_objects(calls))}]{self._END}"
        return "\n".join(f"{self._START}\n{each}\n{self._END}" for each in _objects(calls))

    def grammar(self, lark: Lark, tools: Tools, *, parallel: bool) -> dict[str, str]:
        body = lark.json(calls_schema(tools, parallel=parallel, shape="either"))
        return {self._START: f"{SPACE} {body} {SPACE} {lark.literal(self._END)}"}


class Mistral(ToolFormat):
    """A JSON list or, from tokenizer 11 on, `name[ARGS]{...}` for each call."""

    sign = _START = "[TOOL_CALLS]"
    openers = (_START,)
    markers = r"\[(?:TOOL_CALLS|ARGS|CALL_ID)\]"

    def __init__(self, *, listed: bool = True) -> None:
        self._listed = listed

    def for_template(self, source: str) -> ToolFormat:
        return Mistral(listed="[ARGS]" not in source)

    def read(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        yield from scanner.expect(self._START)
        yield from scanner.space()
        if (yield from scanner.peek("[")):
            return (yield from read_list(scanner, calls))
        name = yield from scanner.run(NAME)
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.run(NAME)
        yield from expect_call(scanner, "[ARGS]", "{")
        yield from scanner.take("[ARGS]")
        calls.begin(name)
        yield from read_arguments(scanner, calls)
        yield from _finish_unclosed(scanner, calls)

    def write(self, calls: Sequence[PastCall]) -> str:
        if self._listed:
            return f"{self._START}[{', '.join(_objects(calls))}]"
        return "".join(f"{self._START}{name}[ARGS]{as_json(values)}" for name, values in calls)

    def grammar(self, lark: Lark, tools: Tools, *, parallel: bool) -> dict[str, str]:
        listed = lark.json(calls_schema(tools, parallel=parallel, shape="list"))
        if self._listed:
            return {self._START: f"{SPACE} {listed}"}
        call_id = f"({lark.literal('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        arguments = f"{call_id} {lark.literal('[ARGS]')}"
        named = (
            f"{lark.literal(name)} {arguments} {lark.json(arguments_schema(tool))}"
            for name, tool in tools.items()
        )
        return {self._START: lark.either(named)}


class Llama(ToolFormat):
    """JSON objects, or a Python list of calls. With no marker, their names must be known."""

    sign = "ipython"
    openers = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")
    leading_openers = ("{", "[")
    markers = r"<\|python_(?:tag|start|end)\|>"

    def read(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        opener = yield from scanner.take(*self.openers)
        start = scanner.position
        yield from scanner.space()
        is_text = not (yield from scanner.peek("{", "[")) and not (yield from scanner.at_end())
        if opener == "<|python_start|>" and is_text:
            # Llama 4's template has the content between its two markers, and JSON after them.
            return scanner.rewind(start)
        if (yield from expect_call(scanner, "{", "[")) == "{":
            yield from self._read_objects(scanner, calls)
        else:
            yield from scanner.expect("[")
            yield from read_items(scanner, partial(self._read_item, scanner, calls), "]")
            if calls.read_to < start:
                raise NotACallError
        yield from scanner.space()
        yield from scanner.take("<|python_end|>")

    def _read_objects(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        while (yield from scanner.peek("{")):
            yield from read_call(scanner, calls, known=True)
            yield from _finish_unclosed(scanner, calls)
            yield from scanner.run(_SEPARATORS)

    def _read_item(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        is_json = yield from scanner.peek("{")
        read = partial(read_call, known=True) if is_json else self._read_python
        yield from read_listed(scanner, calls, read(scanner, calls))

    def _read_python(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        members = Members(calls.write)

        def read_argument() -> Steps[None]:
            if not (key := (yield from scanner.run(NAME))):
                raise MalformedError
            yield from scanner.expect("=")
            members.add(key)
            yield from read_value(scanner, calls.write, python=True)

        name = yield from scanner.run(NAME)
        if name not in calls.tools or not (yield from scanner.take("(")):
            raise NotACallError
        calls.begin(name)
        calls.write("{")
        yield from read_items(scanner, read_argument, ")")

    def write(self, calls: Sequence[PastCall]) -> str:
        return "; ".join(_objects(calls, "parameters"))

    def grammar(self, lark: Lark, tools: Tools, *, parallel: bool) -> dict[str, str]:
        body = lark.json(calls_schema(tools, parallel=parallel, shape="either", key="parameters"))
        call = f"{SPACE} {body}"
        closed = f"{call} ({lark.literal('<|python_end|>')})?"
        return {"": call, "<|python_tag|>": call, "<|python_start|>": closed}
