"""Content that is a string or a list of parts, as every dialect has it."""

from typing import Annotated, ClassVar, TypeAlias

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationInfo

from disagg_router.validation import Refusal, StrictModel, by_type

MAX_CONTENT_PARTS = 1024
ONLY_TEXT = Refusal("send only text")


class TextPart(StrictModel):
    # What a reply's own part comes back with.
    ignored_fields: ClassVar[tuple[str, ...]] = (
        "type",
        "annotations",
        "citations",
        "logprobs",
        "parsed",
        "parsed_output",
    )

    text: str


_KINDS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIA = ("image", "image_url", "input_image", "input_audio", "file", "input_file", "document")
MEDIA_REFUSALS = dict.fromkeys(_MEDIA, ONLY_TEXT)
_Part: TypeAlias = Annotated[
    TextPart, by_type(dict.fromkeys(_KINDS, TextPart), refusals=MEDIA_REFUSALS)
]
_PARTS: TypeAdapter[list[TextPart]] = TypeAdapter(
    Annotated[list[_Part], Field(max_length=MAX_CONTENT_PARTS, fail_fast=True)]
)


def _joined(content: object, info: ValidationInfo) -> object:
    if not isinstance(content, list):
        return content
    return "\n".join(part.text for part in _PARTS.validate_python(content, context=info.context))


Text: TypeAlias = Annotated[str, BeforeValidator(_joined)]


def _in_words(part: object) -> object:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in _MEDIA:
        return {"type": "text", "text": f"[{kind} left out: this model reads only text]"}
    if isinstance(part, dict) and kind == "tool_reference":
        return {"type": "text", "text": f"The tool {part.get('tool_name')} can be called."}
    return part


def _all_in_words(content: object) -> object:
    return list(map(_in_words, content)) if isinstance(content, list) else content


# The model chose the tool, and its result comes back with every later turn. So a refusal of any
# part would end the chat for good.
ResultText: TypeAlias = Annotated[Text, BeforeValidator(_all_in_words)]
