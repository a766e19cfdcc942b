"""The class that a tool-call format implements. To add one, list it in `TOOL_FORMATS`."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from disagg_router.grammar.lark import Lark
from disagg_router.grammar.schemas import ToolSchema
from disagg_router.parsers.calls import CallWriter, NotACallError
from disagg_router.parsers.scanner import MalformedError, Scanner, Steps

NAME = re.compile(r"[-.\w]*")

Tools: TypeAlias = Mapping[str, ToolSchema]


class PastCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


class ToolFormat(ABC):
    # A substring that identifies this format in a chat template.
    sign: str
    # Calls begin at one of these. The first is the usual one.
    openers: tuple[str, ...] = ()
    # Calls also begin at one of these, but only at the start of the answer.
    leading_openers: tuple[str, ...] = ()
    # Matches the special tokens that must reach `read` as text.
    markers = "(?!)"
    # The model is trained to go from its reasoning straight to its calls.
    ends_thinking = False
    # The model expects ids of the form `functions.NAME:INDEX`, counted through the whole chat.
    numbered = False
    # All output is in Harmony's messages, whose channels also say what is reasoning.
    has_channels = False
    # They end a turn, whether or not the model's configs list them.
    stop_tokens: tuple[str, ...] = ()

    @abstractmethod
    def read(self, scanner: Scanner, calls: CallWriter) -> Steps[None]:
        """Reads one or more calls, from their opener on. Raises MalformedError."""

    @abstractmethod
    def write(self, calls: Sequence[PastCall]) -> str:
        """Writes calls as the model would, for a template that cannot."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Tools, *, parallel: bool) -> dict[str, str]:
        """Returns, for each opener that triggers the grammar, the expression for what follows."""

    def for_template(self, source: str) -> "ToolFormat":
        """Returns the variant that a template uses."""
        return self


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def expect_call(scanner: Scanner, *starts: str) -> Steps[str]:
    """Returns which of these comes after an opener, without taking it."""
    yield from scanner.space()
    if not (found := (yield from scanner.peek(*starts))):
        raise NotACallError
    return found


def check_unmarked(calls: CallWriter, name: str) -> None:
    """Without its opener, only a known name makes a call, and no grammar has held it."""
    if name not in calls.tools or calls.tools[name].strict:
        raise NotACallError


def expect_end(scanner: Scanner, closer: str, *following: str) -> Steps[None]:
    """Takes a call's closer. It may be missing before one of `following`, or at the very end."""
    yield from scanner.space()
    if (yield from scanner.take(closer)) or (yield from scanner.peek(*following)):
        return
    yield from scanner.take(*(closer[:end] for end in range(1, len(closer))))
    if not (yield from scanner.at_end()):
        raise MalformedError
