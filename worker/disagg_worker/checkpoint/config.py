"""Typed reading of config.json, with errors that name the file and the field."""

import math
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.model_files import CONFIG, QUANTIZATION_CONFIG, read_json

MAX_COUNT = 1 << 30


@dataclass(frozen=True, slots=True)
class Config:
    """A JSON object in which null means absent. A field with no default is required."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""

    def get(self, field: str, default: Any = None) -> Any:
        value = self.values.get(field)
        return default if value is None else value

    def has(self, field: str) -> bool:
        return self.get(field) is not None

    def count(
        self, field: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT
    ) -> int:
        value = self.get(field, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.error(field, f"it must be a whole number from {least} to {most}")
        return int(value)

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
        return Config(self.path, value, f"{self.prefix}{field}.")

    def error(self, field: str, fix: str) -> ConfigError:
        short = reprlib.Repr()
        short.maxstring = 80
        found = short.repr(self.values[field]) if self.has(field) else "missing"
        return ConfigError(f"{self.path}: {self.prefix}{field} is {found}; {fix}")


def read_config(folder_or_file: Path) -> Config:
    """Refuses quantized checkpoints."""
    path = folder_or_file / CONFIG if folder_or_file.is_dir() else folder_or_file
    config = Config(path, read_json(path))
    fix = "quantized checkpoints are not supported, so use the model's unquantized weights"
    for field in ("quantization_config", "compression_config", "quantization"):
        if config.get(field):
            raise config.error(field, fix)
    if (beside := path.with_name(QUANTIZATION_CONFIG)).exists():
        raise ConfigError(f"{beside} exists; {fix}")
    return config


def declared_dtype(config: Config) -> str:
    field = "dtype" if config.has("dtype") else "torch_dtype"
    return config.choice(field, ("bfloat16", "float16", "float32"), "float32")
