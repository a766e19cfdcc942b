"""gpt-oss's calls. `parsers/channels.py` finds them, and gives each the template's own header."""

from collections.abc import Sequence

from disagg_router.grammar.lark import Lark
from disagg_router.grammar.spec import arguments_schema
from disagg_router.parsers.calls import CallWriter, NotACallError
from disagg_router.parsers.formats.base import (
    NAME,
    PastCall,
    ToolFormat,
    Tools,
    as_json,
    check_unmarked,
    expect_end,
)
from disagg_router.parsers.formats.json_objects import read_arguments
from disagg_router.parsers.scanner import Scanner, Steps

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
# Ends a message, and begins the next one's header.
NEXT = f"{END}{START}assistant"

_NAMESPACE = "functions."
_BEFORE_RECIPIENT, _AFTER_RECIPIENT = f"{START}assistant to=", f"{CHANNEL}commentary json{MESSAGE}"


def call_header(recipient: str) -> str:
    return _BEFORE_RECIPIENT + recipient + _AFTER_RECIPIENT


def header_end(lark: Lark) -> str:
    """The grammar of a header from after its channel, where it may say that JSON follows."""
    return f'(" json" | " "? {lark.literal(CONSTRAIN)} "json")? {lark.literal(MESSAGE)}'


class Harmony(ToolFormat):
    sign = CHANNEL
    openers = (_BEFORE_RECIPIENT,)
    markers = r"<\|(?:start|channel|constrain|message|end|call|return)\|>"
    has_channels = True
    stop_tokens = (CALL, RETURN)

    def read(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        yield from scanner.take(_BEFORE_RECIPIENT)
        is_function = yield from scanner.take(_NAMESPACE)
        name = yield from scanner.run(NAME)
        if not (yield from scanner.take(_AFTER_RECIPIENT)):
            raise NotACallError
        if not is_function:
            check_unmarked(calls, name)
        calls.begin(name)
        yield from read_arguments(scanner, calls)
        yield from expect_end(scanner, CALL)
        calls.finish()

    def write(self, calls: Sequence[PastCall]) -> str:
        return "".join(
            call_header(_NAMESPACE + name) + as_json(arguments) + CALL for name, arguments in calls
        )

    def grammar(self, lark: Lark, tools: Tools, *, parallel: bool) -> dict[str, str]:
        """One call, from after its role. The recipient may be before the channel or after it."""
        channel, calls = lark.literal(f"{CHANNEL}commentary"), []
        for name, tool in tools.items():
            to, arguments = lark.literal(f" to={_NAMESPACE}{name}"), arguments_schema(tool)
            header = f"({channel} {to} | {to} {channel}) {header_end(lark)}"
            calls.append(f"{header} {lark.json(arguments)}")
        return {"": lark.either(calls)}
