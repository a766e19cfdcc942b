"""Tool calls as streamed fragments, and the writer that a format's parser fills."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Literal, NamedTuple

from disagg_router.grammar.schemas import ToolSchema
from disagg_router.parsers.scanner import MalformedError, Scanner

# As many as a message may have when it is sent back.
MAX_CALLS = 128
_NAME = re.compile(r"[-.\w]{1,128}")
_STRING = re.compile(r'"[^"]*"')
_ESCAPE = re.compile(r"\\.")


class CallDelta(NamedTuple):
    """A call's fragments come in order, and the last is `complete`, `cut_off` or `broken`.

    A fragment cannot be taken back, so the arguments' closing brace is withheld until the whole
    call has been read. If it is cut off, or is malformed and so `broken`, what the model wrote of
    it follows as text. An unstreamed reply has only that text.
    """

    # Counts the choice's calls from 0.
    position: int
    # Both are set on a call's first fragment, and empty on the others.
    id: str
    name: str
    # A piece of the text of a JSON object. An unfinished call's last spoils that text for clients
    # that repair partial JSON and run it. A dialect whose clients would raise on it may drop it.
    arguments: str
    state: Literal["open", "complete", "cut_off", "broken"]


def whole_calls(fragments: Iterable[CallDelta]) -> Iterator[CallDelta]:
    for _, group in groupby(fragments, lambda fragment: fragment.position):
        if (call := joined(list(group))).state == "complete":
            yield call


def joined(fragments: list[CallDelta]) -> CallDelta:
    arguments = "".join(fragment.arguments for fragment in fragments)
    return fragments[0]._replace(arguments=arguments, state=fragments[-1].state)


class NotACallError(MalformedError):
    """A marker was only mentioned, so a call may still follow."""


class CallWriter:
    """Turns the names and arguments that a parser reads into fragments."""

    def __init__(
        self,
        scanner: Scanner,
        tools: Mapping[str, ToolSchema],
        emit: Callable[[CallDelta], object],
        *,
        most: int = MAX_CALLS,
        first_index: int | None = None,
    ) -> None:
        """Calls after the first `most` are read and dropped. `first_index` gives Kimi's ids."""
        self.tools = tools
        self._scanner, self._emit = scanner, emit
        self._most, self._first_index = most, first_index
        self.count = 0
        # Where the last finished call ended.
        self.read_to = 0
        self.has_broken_call = False
        self._is_open = False
        self._arguments: list[str] = []

    def begin(self, name: str) -> None:
        """Sends the name, and any arguments that came before it."""
        if not _NAME.fullmatch(name) or self.count == MAX_CALLS:
            raise MalformedError
        if self.count < self._most:
            # Mistral's templates take only nine letters and digits, and most others take anything.
            call_id = secrets.token_hex(5)[:9]
            if self._first_index is not None:
                call_id = f"functions.{name}:{self._first_index + self.count}"
            self._is_open = True
            self._emit(CallDelta(self.count, call_id, name, "".join(self._arguments), "open"))

    def write(self, text: str) -> None:
        self._arguments.append(text)
        if self._is_open and text:
            self._emit(CallDelta(self.count, "", "", text, "open"))

    def finish(self) -> None:
        self._close("}" if self._arguments else "{}", "complete")
        self.count, self.read_to = self.count + 1, self._scanner.position

    def abandon(self) -> None:
        self.has_broken_call |= self._is_open
        ending = _spoiler("".join(self._arguments))
        self._close(ending, "cut_off" if self._scanner.is_cut else "broken")

    def _close(self, text: str, state: Literal["complete", "cut_off", "broken"]) -> None:
        if self._is_open:
            self._emit(CallDelta(self.count, "", "", text, state))
        self._is_open, self._arguments = False, []


def _spoiler(arguments: str) -> str:
    """Returns an ending with a bracket that closes nothing, which no repair can undo."""
    outside, quote, _ = _STRING.sub("", _ESCAPE.sub("", arguments)).partition('"')
    return quote + "]" * (1 + outside.count("[") - outside.count("]"))
