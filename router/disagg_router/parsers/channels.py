"""Divides gpt-oss's Harmony messages into reasoning and an answer, by their headers.

A header names a channel and, for a call, a recipient. Text comes here a token at a time, so only
a marker's own token has an effect. A marker that the model spells out is text.
"""

import re
from enum import Enum, auto

from disagg_router.parsers.formats.harmony import (
    CALL,
    CHANNEL,
    END,
    MARKERS,
    MESSAGE,
    RETURN,
    START,
    call_header,
)

# Room for the longest name of a tool. A longer header is an answer that has none.
MAX_HEADER_CHARS = 256

_RECIPIENT = re.compile(r"to=([^\s<]+)")
_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")
_WORDS = ("assistant", "analysis", "commentary", "final", "json", "to=")
_HEADER = re.compile(rf"(?:\s*(?:<\|\w+\|>|to=[^\s<]*(?: \w+)?|(?:{'|'.join(_WORDS)})\b))*\s*")


class _Part(Enum):
    HEADER = auto()
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()


class ChannelParser:
    """The analysis channel is reasoning. Any other is the answer, and so is each call."""

    def __init__(self, *, is_continued: bool) -> None:
        self._part = _Part.CONTENT if is_continued else _Part.HEADER
        self._header = self._reasoning = self._answer = ""
        self._seen = {self._part}
        self._answer_chars = 0
        # Where in the answer a call begins.
        self.call_starts: set[int] = set()
        self.has_reasoned = False

    @property
    def is_done(self) -> bool:
        return self._part in (_Part.CONTENT, _Part.CALL)

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """Takes one token's text. Returns the new reasoning, and the new part of the answer."""
        # Before a marker there may be what is left of an unfinished character.
        marker = text[text.rindex("<") :] if text.endswith(MARKERS) else ""
        self._write(text.removesuffix(marker))
        if marker:
            self._take(marker)
        if self._part is _Part.HEADER and (last or len(self._header) > MAX_HEADER_CHARS):
            self._give_up_header()
        parts, self._reasoning, self._answer = (self._reasoning, self._answer), "", ""
        return parts

    def _take(self, marker: str) -> None:
        if self._part is _Part.HEADER:
            if marker == MESSAGE:
                return self._open()
            if marker not in (END, CALL, RETURN):
                return self._write(marker)
            self._give_up_header()
        if marker in (START, CHANNEL, END, CALL, RETURN):
            self._write(CALL if self._part is _Part.CALL else "")
            self.has_reasoned &= not self.is_done
            self._part, self._header = _Part.HEADER, marker
        return None

    def _open(self) -> None:
        recipient = _RECIPIENT.search(self._header)
        if recipient and recipient[1] != "assistant":
            self._part = _Part.CALL
            self.call_starts.add(self._answer_chars)
            self._write(call_header(recipient[1]))
        else:
            self._begin(_Part.REASONING if _ANALYSIS.search(self._header) else _Part.CONTENT)

    def _give_up_header(self) -> None:
        """Whatever is in it that no header has, nor the start of one, is content."""
        text, self._header = self._header, ""
        if text.lstrip().startswith((*MARKERS, "to=")):
            text = _HEADER.sub("", text, count=1)
            text = "" if any(word.startswith(text) for word in _WORDS) else text
        if text:
            self._begin(_Part.CONTENT)
            self._write(text)

    def _begin(self, part: _Part) -> None:
        self._part = part
        self.has_reasoned |= part is _Part.REASONING
        self._write("\n" if part in self._seen else "")
        self._seen.add(part)

    def _write(self, text: str) -> None:
        if self._part is _Part.HEADER:
            self._header += text
        elif self._part is _Part.REASONING:
            self._reasoning += text
        else:
            self._answer += text
            self._answer_chars += len(text)
