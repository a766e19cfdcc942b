"""Divides one choice's text into reasoning, content and tool calls, as it arrives.

The parts do not depend on how the text was cut on its way here. Calls come whole, with the end of
the answer: one that turns out to be broken or cut off is given back as content.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from tokenizers import Tokenizer

from disagg_api.spec.router import Router
from disagg_router.parsers.calls import CallDelta
from disagg_router.parsers.tool_calls import TOOL_FORMATS, ToolFormat, ToolSchemas

THINK_START, THINK_END = "<think>", "</think>"


class Section(Enum):
    # Nothing but blank space so far, and the model may yet begin to think.
    UNDECIDED = auto()
    REASONING = auto()
    # Nothing but blank space so far, in a format whose calls are known only by coming first.
    BEFORE_CONTENT = auto()
    CONTENT = auto()
    CALLS = auto()


@dataclass(slots=True)
class ParsedText:
    reasoning: str = ""
    content: str = ""
    calls: Sequence[CallDelta] = ()


@dataclass(frozen=True, slots=True)
class ParserConfig:
    """One request's parser settings."""

    first: Section = Section.BEFORE_CONTENT
    tool_format: ToolFormat | None = None
    tools: ToolSchemas = field(default_factory=dict)
    parallel: bool = True
    # The index of the first call, if the model's calls are `numbered`.
    first_index: int | None = None


class OutputParser:
    def __init__(self, parser_config: ParserConfig) -> None:
        self._parser_config = parser_config
        self._section = parser_config.first
        form = parser_config.tool_format
        openers = form.openers if form else ()
        self._ends_of_reasoning = (
            THINK_END,
            *(openers if form and form.ends_thinking else ()),
        )
        self._leading_openers = openers if form and form.leading else ()
        self._ends_of_content = () if self._leading_openers else openers
        self._initials = {marker[0] for marker in self._ends_of_reasoning + self._ends_of_content}
        self._held = ""
        # Templates put blank lines around the reasoning, which belong to neither part.
        self._trimming = parser_config.first is Section.REASONING

    def feed(self, text: str, *, last: bool) -> ParsedText:
        if not self._held and not self._trimming and self._initials.isdisjoint(text):
            # As with nearly every token, no marker can have begun.
            if self._section is Section.REASONING:
                return ParsedText(text)
            if self._section is Section.CONTENT:
                return ParsedText("", text)
        self._held += text
        parts = ParsedText()
        if self._section is Section.UNDECIDED:
            self._decide(last)
        if self._section is Section.REASONING:
            parts.reasoning, ended = self._take_until(self._ends_of_reasoning, last)
            if ended:
                self._enter(Section.BEFORE_CONTENT, after=THINK_END)
        if self._section is Section.BEFORE_CONTENT:
            self._look_for_leading_calls(last)
        if self._section is Section.CONTENT:
            parts.content, opened = self._take_until(self._ends_of_content, last)
            if opened:
                self._section = Section.CALLS
        if self._section is Section.CALLS and last:
            self._read_calls(parts)
        return parts

    def _enter(self, section: Section, *, after: str) -> None:
        self._held = self._held.lstrip().removeprefix(after)
        self._section, self._trimming = section, True

    def _decide(self, last: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(THINK_START):
            self._enter(Section.REASONING, after=THINK_START)
        elif last or not THINK_START.startswith(start):
            self._section = Section.BEFORE_CONTENT

    def _look_for_leading_calls(self, last: bool) -> None:
        start, openers = self._held.lstrip(), self._leading_openers
        if start.startswith(openers):
            self._section = Section.CALLS
        elif last or not any(opener.startswith(start) for opener in openers):
            self._section = Section.CONTENT

    def _take_until(self, markers: Sequence[str], last: bool) -> tuple[str, bool]:
        """Returns the text that surely precedes any marker, and whether a marker follows it."""
        text = self._held.lstrip() if self._trimming else self._held
        found = [at for marker in markers if (at := text.find(marker)) >= 0]
        end = min(found) if found else len(text) if last else _possible_start(text, markers)
        self._held = text[end:]
        self._trimming &= end == 0
        return text[:end], bool(found)

    def _read_calls(self, parts: ParsedText) -> None:
        parser_config = self._parser_config
        assert parser_config.tool_format is not None
        try:
            calls, rest = parser_config.tool_format.read(self._held, parser_config.tools)
        except (ValueError, RecursionError):
            calls, rest = [], ""
        if parser_config.first_index is not None:
            numbered = enumerate(calls, parser_config.first_index)
            calls = [call._replace(id=f"functions.{call.name}:{index}") for index, call in numbered]
        parts.calls = [
            CallDelta(position, call.id, call.name, call.arguments, "complete")
            for position, call in enumerate(calls if parser_config.parallel else calls[:1])
        ]
        unread = self._held.lstrip() if self._trimming else self._held
        parts.content += rest.strip() if calls else unread


def _possible_start(text: str, markers: Sequence[str]) -> int:
    starts = [len(text)]
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        if at >= 0:
            starts.append(at)
    return min(starts)


# A template ends within this many tokens of its last word on thinking.
_PROMPT_TAIL_TOKENS = 12


@dataclass(frozen=True, slots=True)
class OutputFormat:
    backend: Tokenizer
    thinks: bool
    tool_format: ToolFormat | None

    @classmethod
    def of(cls, backend: Tokenizer, template: str, settings: Router) -> Self:
        thinks = {"auto": THINK_END in template, "think": True, "none": False}
        signed = next((form for form in TOOL_FORMATS.values() if form.sign in template), None)
        tool_format = (
            signed if settings.tool_format == "auto" else TOOL_FORMATS[settings.tool_format]
        )
        return cls(backend, thinks[settings.reasoning], tool_format)

    def is_marker(self, spelling: str) -> bool:
        if self.thinks and spelling in (THINK_START, THINK_END):
            return True
        return bool(self.tool_format and re.fullmatch(self.tool_format.markers, spelling))

    def first_section(self, prompt: Sequence[int]) -> Section:
        """Finds the section where output starts, since a template may open or close the
        reasoning."""
        if not self.thinks:
            return Section.BEFORE_CONTENT
        tail = list(prompt[-_PROMPT_TAIL_TOKENS:])
        ending = self.backend.decode(tail, skip_special_tokens=False).rstrip()
        if ending.endswith(THINK_START):
            return Section.REASONING
        return Section.BEFORE_CONTENT if ending.endswith(THINK_END) else Section.UNDECIDED
