"""Every field of the spec by its path, with the types and choices that it takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, get_args, get_origin

from disagg_api.spec import Section, Spec

FieldPath: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Field:
    types: frozenset[type]
    choices: tuple[Any, ...] = ()

    @property
    def is_section(self) -> bool:
        return any(issubclass(each, Section) for each in self.types)


def _describe(annotation: Any) -> Field:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return Field(frozenset(map(type, arguments)), arguments)
    if origin is Annotated:
        return _describe(arguments[0])
    if origin in (None, dict, list, tuple):
        return Field(frozenset([origin or annotation]))
    parts = [_describe(argument) for argument in arguments]
    return Field(
        frozenset(each for part in parts for each in part.types),
        tuple(choice for part in parts for choice in part.choices),
    )


def _list_fields(path: FieldPath, annotation: Any) -> Iterator[tuple[FieldPath, Field]]:
    field = _describe(annotation)
    yield path, field
    for section in field.types:
        if issubclass(section, Section):
            for name, info in section.model_fields.items():
                yield from _list_fields((*path, info.alias or name), info.annotation)


ROOT = ("spec",)
FIELDS = dict(_list_fields(ROOT, Spec))
