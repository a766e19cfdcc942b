"""Typed reading of config.json, with errors that name the file and the field."""

import math
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from pathlib import Path
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.model_files import CONFIG, read_json

MAX_COUNT = 1 << 30


@dataclass(frozen=True, slots=True)
class Config:
    """A JSON object in which null means absent. A field with no default is required."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""
    # The fields that have been asked for, with their prefixes. Sections share it.
    asked: set[str] = dataclass_field(default_factory=set, compare=False)

    @property
    def text(self) -> "Config":
        """The language model's own fields, which a multimodal wrapper keeps in a section."""
        return self.section("text_config") if self.has("text_config") else self

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return replace(self, values={**defaults, **self.values})

    def get(self, field: str, default: Any = None) -> Any:
        self.asked.add(self.prefix + field)
        value = self.values.get(field)
        return default if value is None else value

    def ignore(self, *fields: str) -> None:
        """Marks fields as known to have no effect here, so that no warning names them."""
        self.asked.update(self.prefix + field for field in fields)

    def has(self, field: str) -> bool:
        return self.get(field) is not None

    def count(
        self, field: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT
    ) -> int:
        value = self.get(field, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.error(field, f"it must be a whole number from {least} to {most}")
        return int(value)

    def counts(
        self, field: str, default: Sequence[int] | None = None, *, least: int = 0
    ) -> tuple[int, ...]:
        values = self.get(field, default)
        if not isinstance(values, list | tuple) or not all(
            type(value) is int and least <= value <= MAX_COUNT for value in values
        ):
            raise self.error(field, f"it must be a list of whole numbers from {least}")
        return tuple(values)

    def texts(self, field: str) -> tuple[str, ...]:
        values = self.get(field, [])
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise self.error(field, "it must be a list of strings")
        return tuple(values)

    def number(self, field: str, default: float | None = None) -> float:
        value = self.get(field, default)
        if type(value) not in (int, float) or not 0 < value < math.ldexp(1, 127):
            raise self.error(field, "it must be a positive number")
        return float(value)

    def flag(self, field: str, default: bool = False) -> bool:
        value = self.get(field, default)
        if not isinstance(value, bool):
            raise self.error(field, "it must be true or false")
        return value

    def choice(self, field: str, supported: Collection[str], default: str | None = None) -> str:
        value = self.get(field, default)
        if not isinstance(value, str) or value not in supported:
            raise self.error(field, f"use a model with one of: {', '.join(supported)}")
        return value

    def section(self, field: str) -> "Config":
        value = self.get(field, {})
        if not isinstance(value, dict):
            raise self.error(field, "it must be an object")
        return Config(self.path, value, f"{self.prefix}{field}.", self.asked)

    def error(self, field: str, fix: str) -> ConfigError:
        short = reprlib.Repr()
        short.maxstring = 80
        found = short.repr(self.values[field]) if self.has(field) else "missing"
        return ConfigError(f"{self.path}: {self.prefix}{field} is {found}; {fix}")


def read_config(folder_or_file: Path) -> Config:
    path = folder_or_file / CONFIG if folder_or_file.is_dir() else folder_or_file
    return Config(path, read_json(path))


def declared_dtype(config: Config, default: str) -> str:
    for source in (config.text, config):
        for field in ("dtype", "torch_dtype"):
            if source.has(field):
                return source.choice(field, ("bfloat16", "float16", "float32"))
    return default
