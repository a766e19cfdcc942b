"""A cursor over text that is still arriving.

Parsers are generators, written as if the text were whole. They yield where the answer depends on
text that has not come, so what they read never depends on how it was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Steps: TypeAlias = Generator[None, None, Result]
Write: TypeAlias = Callable[[str], object]

# Text that is parsed a second time is parsed all at once, while other streams wait.
MAX_REREAD_CHARS = 1 << 16

_SPACE = re.compile(r"\s*")
_HEAD_CHARS = 5


class MalformedError(Exception):
    """The text breaks its format, or has two readings."""


class Scanner:
    __slots__ = ("_at", "_offset", "_past", "_reread", "_text", "has_ended", "is_cut")

    def __init__(self) -> None:
        self._text, self._at = "", 0
        # The pieces before `_text`, kept apart so that a long call is not copied for each token.
        self._past: list[str] = []
        self._offset = self._reread = 0
        self.has_ended = False
        # The model had more to write.
        self.is_cut = False

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
            self._offset += self._at
        self._text, self._at = self._text[self._at :] + text, 0
        self.has_ended, self.is_cut = last, cut

    @property
    def position(self) -> int:
        return self._offset + self._at

    def rewind(self, position: int) -> None:
        pieces = [self._text]
        while self._offset > position:
            piece = self._past.pop()
            if before := piece[: max(0, position - self._offset + len(piece))]:
                self._past.append(before)
            pieces.append(piece[len(before) :])
            self._offset -= len(pieces[-1])
        self._text, self._at = "".join(reversed(pieces)), position - self._offset

    def reread(self, position: int) -> bool:
        """Rewinds after a long look ahead. Returns False if there have been too many."""
        self._reread += self.position - position
        self.rewind(position)
        return self._reread <= MAX_REREAD_CHARS

    def since(self, position: int) -> str:
        end = self.position
        self.rewind(position)
        start, self._at = self._at, end - self._offset
        return self._text[start : self._at]

    def peek(self, *options: str) -> Steps[str]:
        """Returns the longest of the options that comes next, or "" if none does."""
        for option in _longest_first(options):
            while not self._text.startswith(option, self._at):
                is_short = len(self._text) - self._at < len(option) and not self.has_ended
                if not (is_short and option.startswith(self._text[self._at :])):
                    break
                yield
            else:
                return option
        return ""

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Takes what matches in the text that has come. It is a short cut, and never waits."""
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def take(self, *options: str) -> Steps[str]:
        found = yield from self.peek(*options)
        self._at += len(found)
        return found

    def expect(self, *options: str) -> Steps[str]:
        """Takes one of the options, after any space."""
        yield from self.space()
        if not (found := (yield from self.take(*options))):
            raise MalformedError
        return found

    def characters(self, count: int) -> Steps[str]:
        while len(self._text) - self._at < count:
            if self.has_ended:
                raise MalformedError
            yield
        self._at += count
        return self._text[self._at - count : self._at]

    def at_end(self) -> Steps[bool]:
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._at == len(self._text)

    def run(self, pattern: re.Pattern[str]) -> Steps[str]:
        """Takes a run of the characters that a pattern of the form `[...]*` matches."""
        pieces = []
        while True:
            match = pattern.match(self._text, self._at)
            assert match is not None
            pieces.append(match[0])
            self._at = match.end()
            if self._at < len(self._text) or self.has_ended:
                return "".join(pieces)
            yield

    def space(self) -> Steps[str]:
        return self.run(_SPACE)

    def until(self, markers: tuple[str, ...], write: Write, *, keep: bool = True) -> Steps[str]:
        """Passes on the text before a marker, and returns that marker, or "" at the end.

        Without `keep`, the cursor can never go back to before the marker."""
        starts = _starts(markers)
        while True:
            match = starts.search(self._text, self._at)
            end = match.start() if match else len(self._text)
            if end > self._at:
                write(self._text[self._at : end])
                self._at = end
            if match is None:
                if self.has_ended:
                    return ""
                if not keep:
                    self._past.clear()
                yield
            elif marker := (yield from self.peek(*markers)):
                return marker
            else:
                write(self._text[self._at])
                self._at += 1


@functools.cache
def _longest_first(options: tuple[str, ...]) -> list[str]:
    return sorted(options, key=len, reverse=True)


@functools.cache
def _starts(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches where a marker may begin: at its first characters, or at fewer if the text ends."""
    heads = {marker[:_HEAD_CHARS] for marker in markers}
    cut = {re.escape(head[:end]) + r"\Z" for head in heads for end in range(1, len(head))}
    return re.compile("|".join({*map(re.escape, heads), *cut}) or "(?!)")


def read_whole(text: str, read: Callable[[Scanner], Steps[object]]) -> None:
    """Runs a parser on a text that it must use up. Raises MalformedError."""
    if len(text) > MAX_REREAD_CHARS:
        raise MalformedError
    scanner = Scanner()
    scanner.feed(text := text.strip(), last=True)
    next(read(scanner), None)
    if scanner.position < len(text):
        raise MalformedError


def discard(text: str) -> None:
    pass
