"""Whether a model thinks aloud and how it calls tools, as its chat template shows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tokenizers import Tokenizer

from disagg_api.spec.router import Router
from disagg_router.chat.calls import FORMATS, CallFormat
from disagg_router.chat.reader import END_OF_THINKING, START_OF_THINKING, Section

# A template ends within this many tokens of its last word on thinking.
_PROMPT_TAIL_TOKENS = 12


@dataclass(frozen=True, slots=True)
class Dialect:
    backend: Tokenizer
    thinks: bool
    call_format: CallFormat | None

    @classmethod
    def of(cls, backend: Tokenizer, template: str, settings: Router) -> Self:
        thinks = {"auto": END_OF_THINKING in template, "think": True, "none": False}
        signed = next((form for form in FORMATS.values() if form.sign in template), None)
        call_format = signed if settings.tool_format == "auto" else FORMATS[settings.tool_format]
        return cls(backend, thinks[settings.reasoning], call_format)

    def is_marker(self, spelling: str) -> bool:
        if self.thinks and spelling in (START_OF_THINKING, END_OF_THINKING):
            return True
        return bool(self.call_format and re.fullmatch(self.call_format.markers, spelling))

    def first_section(self, prompt: Sequence[int]) -> Section:
        """A template may open the reasoning for the model, or close it."""
        if not self.thinks:
            return Section.BEFORE_CONTENT
        tail = list(prompt[-_PROMPT_TAIL_TOKENS:])
        ending = self.backend.decode(tail, skip_special_tokens=False).rstrip()
        if ending.endswith(START_OF_THINKING):
            return Section.REASONING
        return Section.BEFORE_CONTENT if ending.endswith(END_OF_THINKING) else Section.UNDECIDED
