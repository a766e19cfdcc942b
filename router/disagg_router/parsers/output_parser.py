"""Divides one choice's text into reasoning, content and tool calls, as it arrives.

The parts do not depend on how the text was cut on its way here. A call is exactly what the model
wrote, or it comes back as content.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby

from disagg_router.grammar.schemas import ToolSchema
from disagg_router.parsers.calls import MAX_CALLS, CallDelta, CallWriter, NotACallError, joined
from disagg_router.parsers.channels import ChannelParser
from disagg_router.parsers.formats.base import ToolFormat
from disagg_router.parsers.scanner import MalformedError, Scanner, Steps

THINK_TAGS = ("<think>", "</think>")


class Section(Enum):
    """Where the output begins."""

    # The model may begin to think, or to answer.
    UNDECIDED = auto()
    REASONING = auto()
    ANSWER = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class ParserConfig:
    """One request's parser settings."""

    first: Section = Section.ANSWER
    # The prompt ends in the middle of that section's text.
    is_continued: bool = False
    think_tags: tuple[str, str] = THINK_TAGS
    # Harmony's channels take the place of the tags.
    has_channels: bool = False
    tool_format: ToolFormat | None = None
    tools: Mapping[str, ToolSchema] = field(default_factory=dict)
    parallel: bool = True
    # The index of the first call, if the model's calls are `numbered`.
    first_index: int | None = None

    @property
    def has_strict_tools(self) -> bool:
        return any(tool.strict for tool in self.tools.values())

    @property
    def openers(self) -> tuple[str, ...]:
        """Includes the line breaks that templates add, which would pile up if they came back."""
        openers = self.tool_format.openers if self.tool_format else ()
        return tuple(gap + opener for opener in openers for gap in ("", "\n", "\n\n"))


class ReasoningParser:
    """Takes the reasoning off the front of the text."""

    def __init__(self, config: ParserConfig) -> None:
        self._config, self._scanner = config, Scanner()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._steps = self._read()
        self.has_reasoned = config.first is Section.REASONING
        self.is_done = False

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """Returns the new reasoning, and the new part of the answer."""
        self._scanner.feed(text, last=last)
        next(self._steps, None)
        parts = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return parts

    def _read(self) -> Steps[None]:
        config, scanner = self._config, self._scanner
        if config.first is Section.UNDECIDED:
            yield from scanner.space()
            self.has_reasoned = bool((yield from scanner.take(config.think_tags[0])))
            if not self.has_reasoned:
                scanner.rewind(0)
        # Templates put blank lines around the reasoning, which belong to neither part.
        if self.has_reasoned:
            if not config.is_continued:
                yield from scanner.space()
            yield from self._read_reasoning()
            yield from scanner.take(config.think_tags[1])
        self.is_done = True
        if self.has_reasoned:
            yield from scanner.space()
        yield from scanner.until((), self._answer.append, keep=False)

    def _read_reasoning(self) -> Steps[None]:
        config, scanner, write = self._config, self._scanner, self._reasoning.append
        end, form = config.think_tags[1], config.tool_format
        # No grammar holds a call that is only tried, so it cannot be a strict tool's.
        may_call = form and (form.ends_thinking or not config.has_strict_tools)
        markers = (end, *(config.openers if may_call else ()))
        while (marker := (yield from scanner.until(markers, write, keep=False))) not in (end, ""):
            assert form is not None
            if form.ends_thinking:
                return
            start, error = scanner.position, None
            try:
                yield from self._try_calls(form)
            except MalformedError as raised:
                error = type(raised)
            if not scanner.reread(start) or error is MalformedError:
                markers = (end,)
            elif error is None:
                return
            write((yield from scanner.take(marker)))

    def _try_calls(self, form: ToolFormat) -> Steps[None]:
        """A model may draft a call as it thinks. Only calls that end its output are meant."""
        scanner = self._scanner
        calls = CallWriter(scanner, self._config.tools, lambda _: None)
        yield from scanner.space()
        while (yield from scanner.peek(*form.openers)):
            yield from form.read(scanner, calls)
            yield from scanner.space()
        if not calls.count or not (yield from scanner.at_end()):
            raise MalformedError


@dataclass(slots=True)
class AnswerPart:
    """Content, and the call fragments that follow it."""

    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class CallParser:
    """Divides an answer into content and calls."""

    def __init__(self, config: ParserConfig, call_starts: Container[int] | None = None) -> None:
        """With `call_starts`, an opener at any other place in the answer is text."""
        assert config.tool_format is not None
        self._call_starts = call_starts
        self._config, self._form, self._scanner = config, config.tool_format, Scanner()
        self._output: list[str | CallDelta] = []
        self.calls = CallWriter(
            self._scanner,
            config.tools,
            self._output.append,
            most=MAX_CALLS if config.parallel else 1,
            first_index=config.first_index,
        )
        self._has_content = False
        # Keeps the content after a call apart from that before it.
        self._separator = ""
        self._steps = self._read()

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> list[AnswerPart]:
        """Returns at least one part. `cut` says that the model had more to write."""
        self._scanner.feed(text)
        next(self._steps, None)
        if last:  # Apart from the text, so that only a call which needed more counts as cut off.
            self._scanner.feed("", last=True, cut=cut)
            next(self._steps, None)
        parts = [AnswerPart()]
        for position, group in groupby(self._output, lambda each: getattr(each, "position", None)):
            pieces = list(group)
            if position is not None:
                parts[-1].calls.append(joined([p for p in pieces if isinstance(p, CallDelta)]))
                continue
            if parts[-1].calls:
                parts.append(AnswerPart())
            parts[-1].content = "".join(map(str, pieces))
        self._output.clear()
        return parts

    def _say(self, text: str) -> None:
        if text:
            self._output.append(self._separator + text)
            self._has_content, self._separator = True, ""

    def _read(self) -> Steps[None]:
        config, scanner = self._config, self._scanner
        openers, may_go_on = config.openers, True
        is_midway = config.is_continued and config.first is Section.ANSWER
        if self._form.leading_openers and not is_midway:
            yield from scanner.space()
            is_call = yield from scanner.peek(*self._form.leading_openers)
            scanner.rewind(0)
            if is_call:
                may_go_on = yield from self._read_calls()
        while may_go_on and (yield from scanner.until(openers, self._say, keep=False)):
            may_go_on = yield from self._read_calls()
        yield from scanner.until((), self._say, keep=False)

    def _read_calls(self) -> Steps[bool]:
        """Returns False after a malformed call: a later opener may be in one of its values."""
        scanner, calls = self._scanner, self.calls
        start, count = scanner.position, calls.count
        yield from scanner.space()
        opener = scanner.position
        try:
            if self._call_starts is not None and opener not in self._call_starts:
                raise NotACallError
            yield from self._form.read(scanner, calls)
        except MalformedError as error:
            calls.abandon()
            if calls.count > count:
                self._separator = "\n" * self._has_content
                self._say(scanner.since(calls.read_to).lstrip(", \n"))
                return False
            if scanner.position == opener:
                yield from scanner.characters(1)
            self._say(scanner.since(start))
            return isinstance(error, NotACallError)
        if calls.count > count:
            self._separator = "\n" * self._has_content
            yield from scanner.space()
        return True


def parsers_for(config: ParserConfig) -> tuple[ReasoningParser | ChannelParser, CallParser | None]:
    """Returns one choice's parsers. The second reads the answer that the first gives."""
    channels = ChannelParser(is_continued=config.is_continued) if config.has_channels else None
    starts = channels.call_starts if channels else None
    calls = CallParser(config, starts) if config.tool_format else None
    return channels or ReasoningParser(config), calls
