"""Strict validation of JSON bodies, with an error that names the first wrong field."""

import codecs
import difflib
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from disagg_api.errors import Code, RequestError

MAX_QUOTED_CHARS = 80
# Allowed on top of one prompt of token ids that fills the context.
MAX_JSON_VALUES = 1 << 18
MAX_JSON_DEPTH = 64

NoOpValues: TypeAlias = Mapping[str, tuple[object, ...]]


def quoted(text: str) -> str:
    """Quotes a client's text, shortened for an error message."""
    return repr(text[:MAX_QUOTED_CHARS])


class StrictModel(BaseModel):
    """A JSON object in which null means absent, and nothing is ignored in silence."""

    model_config = ConfigDict(strict=True, frozen=True)

    # Fields that are not implemented, each with the values at which it changes nothing.
    no_op_values: ClassVar[NoOpValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, data: object) -> object:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        known = _names_of(cls)
        for name, value in data.items():
            if name not in known and value is not None:
                cls._check_other_field(name, value)
        return {name: value for name, value in data.items() if name in known and value is not None}

    def check_combinations(self) -> None:
        """Raises a RequestError for a body whose fields are each right, but not together."""

    @classmethod
    def _check_other_field(cls, name: str, value: object) -> None:
        name = name[:MAX_QUOTED_CHARS]
        if name not in cls.no_op_values:
            nearest = difflib.get_close_matches(name, [*_names_of(cls), *cls.no_op_values], n=1)
            problem = "unknown field; " + (
                f"did you mean {nearest[0]}?" if nearest else "remove it"
            )
        elif any(_same(value, allowed) for allowed in cls.no_op_values[name]):
            return
        else:
            allowed = orjson.dumps(next(iter(cls.no_op_values[name]), None)).decode()
            problem = f"not supported by this server; remove it or set it to {allowed}"
        raise field_error(name, problem)


def field_error(name: str, problem: str) -> PydanticCustomError:
    """Builds the error that a model validator raises about one of its fields."""
    return PydanticCustomError("field", "{problem}", {"problem": problem, "field": name})


@functools.cache
def _names_of(model: type[StrictModel]) -> dict[str, None]:
    return dict.fromkeys(field.alias or name for name, field in model.model_fields.items())


def _same(left: object, right: object) -> bool:
    return left == right and isinstance(left, bool) == isinstance(right, bool)


Body = TypeVar("Body", bound=StrictModel)


def load_json(raw: bytearray, max_seq_len: int) -> object:
    # Parsing holds the GIL for a time that grows with the number of values, not of bytes.
    limit = MAX_JSON_VALUES + max_seq_len
    if len(raw) > limit and sum(map(raw.count, b",[{")) > limit:
        raise RequestError(
            Code.BODY_TOO_LARGE,
            f"the body has more than {limit} commas and opening brackets; send fewer or shorter "
            f"prompts (the maximum context length is {max_seq_len} tokens)",
        )
    try:
        # orjson refuses NaN, lone surrogates, bad UTF-8 and deep nesting.
        return orjson.loads(raw[len(codecs.BOM_UTF8) :] if raw.startswith(codecs.BOM_UTF8) else raw)
    except orjson.JSONDecodeError as error:
        raise RequestError(Code.INVALID_REQUEST, f"the body is not valid JSON: {error}") from None


def check_depth(value: object, levels: int = MAX_JSON_DEPTH) -> None:
    """Limits the nesting of free-form JSON, since the code that reads it recurses."""
    if isinstance(value, dict | list):
        if levels == 0:
            raise ValueError(f"nests more than {MAX_JSON_DEPTH} levels deep; flatten it")
        for each in value.values() if isinstance(value, dict) else value:
            check_depth(each, levels - 1)


def parse(kind: type[Body], data: object) -> Body:
    try:
        body = kind.model_validate(data)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False)[0]) from None
    body.check_combinations()
    return body


def _explain(error: ErrorDetails) -> RequestError:
    context: dict[str, Any] = error.get("ctx", {})
    steps = [step for step in error["loc"] if not str(step).startswith("<")]
    if error["type"] == "field":
        steps.append(context["field"])
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).removeprefix(".")
    problem = str(context.get("error", error["msg"]))
    if not path:
        return RequestError(Code.INVALID_REQUEST, f"the body: {problem}")
    # A single prompt was wrapped in a list, so an index would mislead.
    param = "prompt" if steps[0] == "prompt" else path
    return invalid(param, problem[0].lower() + problem[1:])


def invalid(param: str, problem: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{param}: {problem}", param)
