"""The ways to ask for constrained output: OpenAI's, TensorRT-LLM's, and vLLM's old and new."""

import json
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self, TypeAlias

from pydantic import Discriminator, Field, Tag, model_validator

from disagg_router.grammar.spec import GrammarSpec
from disagg_router.protocols.messages import Json
from disagg_router.validation import NoOpValues, StrictModel, field_error

MAX_GUIDED_CHOICES = 4096

Schema: TypeAlias = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[Json, Tag("<object>")],
    Discriminator(lambda value: "<text>" if isinstance(value, str) else "<object>"),
]
Choices: TypeAlias = Annotated[
    list[str], Field(min_length=1, max_length=MAX_GUIDED_CHOICES, fail_fast=True)
]
ANY_OBJECT = {"type": "object"}
_NEEDED_FIELDS = {"json_schema": "json_schema", "json": "schema_", "regex": "regex", "ebnf": "ebnf"}


def json_source(schema: str | Json) -> GrammarSpec:
    return GrammarSpec("json", schema if isinstance(schema, str) else json.dumps(schema))


class _NamedSchema(StrictModel):
    name: str | None = None
    description: str | None = None
    # The schema is followed either way.
    strict: bool | None = None
    schema_: Json = Field(alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf"]
    json_schema: _NamedSchema | None = None
    schema_: Json | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        needed = _NEEDED_FIELDS.get(self.type)
        for name in _NEEDED_FIELDS.values():
            if (name in self.model_fields_set) != (name == needed):
                problem = "field required" if name == needed else f"is not for type {self.type}"
                raise field_error(name.rstrip("_"), problem)
        return self

    def sources(self) -> Iterator[GrammarSpec]:
        if self.type == "json_object":
            yield json_source(ANY_OBJECT)
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        yield from _sources(schema, self.regex, self.ebnf, None)


class StructuredOutputs(StrictModel):
    ignored_fields: ClassVar[tuple[str, ...]] = ("disable_fallback",)
    no_op_values: ClassVar[NoOpValues] = {
        **dict.fromkeys(("disable_additional_properties", "disable_any_whitespace"), (False,)),
        **dict.fromkeys(("structural_tag", "whitespace_pattern"), ()),
    }

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    grammar: str | None = None
    choice: Choices | None = None

    def sources(self) -> Iterator[GrammarSpec]:
        if self.json_object:
            yield json_source(ANY_OBJECT)
        yield from _sources(self.json_, self.regex, self.grammar, self.choice)


class Constrained(StrictModel):
    """The fields that constrain an answer."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: Choices | None = None

    def constraints(self) -> list[tuple[str, GrammarSpec]]:
        """Lists the requested grammars, each with the name of its field."""
        found = []
        for name in ("response_format", "structured_outputs"):
            if (section := getattr(self, name)) is not None:
                found += [(name, source) for source in section.sources()]
        guided = (self.guided_json, self.guided_regex, self.guided_grammar, self.guided_choice)
        return found + [(f"guided_{source.kind}", source) for source in _sources(*guided)]


def _sources(
    schema: str | Json | None, regex: str | None, grammar: str | None, choice: list[str] | None
) -> Iterator[GrammarSpec]:
    if schema is not None:
        yield json_source(schema)
    if regex is not None:
        yield GrammarSpec("regex", regex)
    if grammar is not None:
        yield GrammarSpec("grammar", grammar)
    if choice is not None:
        yield GrammarSpec("choice", json.dumps(choice))
