"""Strict validation of JSON bodies, with an error that names the first wrong field.

One rule holds for fields, at any depth. What cannot change the answer is accepted. A near miss of a
real field, or a known one that we cannot honour, is refused. Any other is accepted and reported.
"""

import codecs
import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import orjson
from pydantic import (
    BaseModel,
    ConfigDict,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from disagg_api.errors import Code, Reason, RequestError
from disagg_router.field_names import meant_field

MAX_QUOTED_CHARS = 80
# Allowed on top of one prompt of token ids that fills the context.
MAX_JSON_VALUES = 1 << 18
MAX_JSON_DEPTH = 64
MAX_UNKNOWN_FIELDS = 64
# Labels and caching hints, which clients put on objects of every kind.
_IGNORED_ANYWHERE = frozenset(
    {"id", "metadata", "cache_control", "prompt_cache_breakpoint", "provider_specific_fields"}
)


class Refusal(NamedTuple):
    """Why a field or a `type` is not served, what to send instead, and its harmless values."""

    advice: str
    reason: Reason = Reason.NOT_SUPPORTED
    no_op_values: tuple[object, ...] = ()

    def __str__(self) -> str:
        stateless = self.reason is Reason.NEEDS_STATE
        cause = "this server stores nothing" if stateless else "not supported by this server"
        return f"{cause}; {self.advice}"


NoOpValues: TypeAlias = Mapping[str, tuple[object, ...]]
# The unknown fields of one body, by model and name, each with any field that it is near.
UnknownFields: TypeAlias = dict[tuple[type["StrictModel"], str], str | None]


def quoted(text: str) -> str:
    """Quotes a client's text, shortened for an error message."""
    return repr(text[:MAX_QUOTED_CHARS])


class StrictModel(BaseModel):
    """A JSON object in which null means absent, and nothing that matters is dropped in silence."""

    model_config = ConfigDict(strict=True, frozen=True)

    # Fields that cannot change the answer, whatever their value.
    ignored_fields: ClassVar[tuple[str, ...]] = ()
    # Fields that are not implemented, each with the values at which it changes nothing.
    no_op_values: ClassVar[NoOpValues] = {}
    # Likewise, where there is better advice than to remove the field.
    refusals: ClassVar[Mapping[str, Refusal]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, data: object, info: ValidationInfo) -> object:
        if not isinstance(data, dict):
            raise PydanticCustomError("object_type", "must be a JSON object")
        known, unknown = _names_of(cls), {} if info.context is None else info.context
        for name, value in data.items():
            if name not in known and value is not None:
                cls._check_other_field(name[:MAX_QUOTED_CHARS], value, data, unknown)
        return {name: value for name, value in data.items() if name in known and value is not None}

    def check_combinations(self) -> None:
        """Raises a RequestError for a body whose fields are each right, but not together."""

    @classmethod
    def _check_other_field(
        cls, name: str, value: object, data: dict[str, Any], unknown: UnknownFields
    ) -> None:
        if name in cls.ignored_fields or name in _IGNORED_ANYWHERE:
            return
        if refusal := _refusals_of(cls).get(name):
            if not any(_same(value, allowed) for allowed in refusal.no_op_values):
                raise field_error(name, str(refusal), refusal.reason)
            return
        if (cls, name) not in unknown:
            if len(unknown) == MAX_UNKNOWN_FIELDS:
                raise ValueError(f"has over {MAX_UNKNOWN_FIELDS} unknown fields; remove them")
            unknown[cls, name] = meant_field(name, (*_names_of(cls), *_refusals_of(cls)))
        # Beside the real field, it is the client's own copy or something else altogether.
        if (meant := unknown[cls, name]) and data.get(meant) is None:
            context = {"field": name, "reason": Reason.MISNAMED, "meant": meant}
            raise PydanticCustomError("field", "unknown field; did you mean {meant}?", context)


def field_error(name: str, problem: str, reason: Reason = Reason.BAD_VALUE) -> PydanticCustomError:
    """Builds the error that a model validator raises about one of its fields."""
    context = {"field": name, "reason": reason, "problem": problem}
    return PydanticCustomError("field", "{problem}", context)


def by_type(
    models: Mapping[str, type[StrictModel]],
    default: str | None = None,
    refusals: Mapping[str, Refusal] | None = None,
) -> PlainValidator:
    """Validates an object as the model that its `type` names."""
    otherwise = Refusal(f"send {' or '.join(models)}")

    def validate(data: object, info: ValidationInfo) -> StrictModel:
        if not isinstance(data, dict):
            raise PydanticCustomError("object_type", "must be a JSON object")
        if not isinstance(kind := data.get("type") or default, str):
            raise field_error("type", f"must be {' or '.join(models)}", Reason.MISSING)
        if kind not in models:
            refusal = (refusals or {}).get(kind, otherwise)
            raise field_error("type", f"{quoted(kind)}: {refusal}", refusal.reason)
        return models[kind].model_validate(data, context=info.context)

    return PlainValidator(validate)


@functools.cache
def _names_of(model: type[StrictModel]) -> dict[str, None]:
    return dict.fromkeys(field.alias or name for name, field in model.model_fields.items())


@functools.cache
def _refusals_of(model: type[StrictModel]) -> dict[str, Refusal]:
    def removal(values: tuple[object, ...]) -> Refusal:
        other = f" or set it to {orjson.dumps(values[0]).decode()}" if values else ""
        return Refusal(f"remove it{other}", no_op_values=values)

    return {name: removal(values) for name, values in model.no_op_values.items()} | {
        **model.refusals
    }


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
        message = f"the body is not valid JSON: {error}"
        raise RequestError(Code.INVALID_REQUEST, message, reason=Reason.BAD_JSON) from None


def check_depth(value: object, levels: int = MAX_JSON_DEPTH) -> None:
    """Limits the nesting of free-form JSON, since the code that reads it recurses."""
    if isinstance(value, dict | list):
        if levels == 0:
            raise ValueError(f"nests more than {MAX_JSON_DEPTH} levels deep; flatten it")
        for each in value.values() if isinstance(value, dict) else value:
            check_depth(each, levels - 1)


def parse(kind: type[Body], data: object, unknown: UnknownFields | None = None) -> Body:
    """Validates a body, and adds its unknown fields to `unknown`."""
    try:
        body = kind.model_validate(data, context={} if unknown is None else unknown)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False)[0]) from None
    with refusing_for(Reason.CONFLICT):
        body.check_combinations()
    return body


@contextmanager
def refusing_for(reason: Reason) -> Iterator[None]:
    """Gives this reason to the block's refusals that have none."""
    try:
        yield
    except RequestError as error:
        if error.code is Code.INVALID_REQUEST:
            error.reason = error.reason or reason
        raise


def _explain(error: ErrorDetails) -> RequestError:
    context: dict[str, Any] = error.get("ctx", {})
    steps = [step for step in error["loc"] if not str(step).startswith("<")]
    reason = Reason.WRONG_TYPE if error["type"].endswith("_type") else Reason.BAD_VALUE
    if error["type"] == "missing":
        reason = Reason.MISSING
    elif error["type"] == "field":
        steps.append(context["field"])
        reason = context["reason"]
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).removeprefix(".")
    problem = str(context.get("error", error["msg"]))
    if not path:
        return RequestError(Code.INVALID_REQUEST, f"the body: {problem}", reason=reason)
    # A single prompt was wrapped in a list, so an index would mislead.
    param = "prompt" if steps[0] == "prompt" else path
    refusal = invalid(param, problem[0].lower() + problem[1:], reason)
    if "meant" in context:
        refusal.field = path.removesuffix(context["field"]) + context["meant"]
    return refusal


def invalid(param: str, problem: str, reason: Reason | None = None) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{param}: {problem}", param, reason=reason)


def without_client_text(param: str) -> str:
    """Drops a path's indexes, and ends it with `*` at a name that the client made up."""
    steps = re.sub(r"\[\d+\]", "", param[: 4 * MAX_QUOTED_CHARS]).split(".")
    for place, step in enumerate(steps):
        if not is_field_name(step):
            return ".".join([*steps[:place], "*"])
    return ".".join(steps)


def is_field_name(name: str) -> bool:
    return name in _vocabulary()


@functools.cache
def _vocabulary() -> set[str]:
    names: set[str] = set()
    models = [StrictModel]
    while models:
        names.update(_names_of(model := models.pop()), _refusals_of(model))
        models += model.__subclasses__()
    return names
