"""How one model writes its reasoning and tool calls, as its templates and the spec tell."""

import re
from dataclasses import dataclass
from typing import Self

from disagg_api.spec.router import Router
from disagg_router.parsers.formats import TOOL_FORMATS
from disagg_router.parsers.formats.base import ToolFormat
from disagg_router.parsers.output_parser import THINK_TAGS, Section

_MISTRAL_THINK_TAGS = ("[THINK]", "[/THINK]")


@dataclass(frozen=True, slots=True)
class OutputFormat:
    thinks: bool
    think_tags: tuple[str, str]
    tool_format: ToolFormat
    # False if nothing names a format, so that it is the one which the built-in prompt asks for.
    is_tool_format_known: bool

    @classmethod
    def of(cls, template: str, settings: Router) -> Self:
        tags = _MISTRAL_THINK_TAGS if _MISTRAL_THINK_TAGS[1] in template else THINK_TAGS
        thinks = {"auto": tags[1] in template, "think": True, "none": False}[settings.reasoning]
        signed = next((form for form in TOOL_FORMATS.values() if form.sign in template), None)
        known = TOOL_FORMATS.get(settings.tool_format, signed)
        form = (known or TOOL_FORMATS["hermes"]).for_template(template)
        return cls(thinks, tags, form, known is not None)

    def is_marker(self, spelling: str) -> bool:
        if self.thinks and spelling in self.think_tags:
            return True
        return bool(re.fullmatch(self.tool_format.markers, spelling))

    def first_section(self, prompt: str, continued: str) -> Section:
        """Finds where the output begins. A template may open or close the reasoning, and so may
        the text of a `continued` message."""
        start, end = self.think_tags
        if self.tool_format.has_channels:
            return Section.UNDECIDED
        if not self.thinks:
            return Section.ANSWER
        if continued:
            is_open = continued.lstrip().startswith(start) and end not in continued
            return Section.REASONING if is_open else Section.ANSWER
        if (ending := prompt.rstrip()).endswith(start):
            return Section.REASONING
        return Section.ANSWER if ending.endswith(end) else Section.UNDECIDED
