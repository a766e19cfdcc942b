"""Finds a model's files: in a folder, on the Hugging Face hub, or in the hub's local cache."""

from pathlib import Path

from disagg_api.errors import ConfigError
from disagg_api.model_files.folder import (
    CONFIG,
    QUANTIZATION_CONFIG,
    local_folder,
    read_json,
    require_weights,
    weight_files,
)
from disagg_api.model_files.hub import Progress, hub_folder

__all__ = [
    "CONFIG",
    "QUANTIZATION_CONFIG",
    "Progress",
    "fetch",
    "fetch_drafter",
    "read_json",
    "weight_files",
]

_DRAFTER_FIELDS = {
    "model.name": "engine.speculation.model",
    "model.revision": "engine.speculation.revision",
}


def fetch(
    name: str, revision: str | None, *, weights: bool, progress: Progress | None = None
) -> Path:
    """The folder with the model's configs and tokenizer and, if `weights`, its safetensors."""
    try:
        folder = local_folder(name, revision) or hub_folder(name, revision, weights, progress)
        if not (folder / CONFIG).is_file():
            raise ConfigError(f"model.name: {folder} has no {CONFIG}; name the model's own folder")
        if weights:
            require_weights(folder)
    except OSError as error:
        raise ConfigError(
            f"model.name: cannot get the files of {name!r}: {error}; check the path, its "
            "permissions and the free space (HF_HOME moves the hub's cache)"
        ) from error
    return folder


def fetch_drafter(
    name: str, revision: str | None, *, weights: bool, progress: Progress | None = None
) -> Path:
    """Like `fetch`, but errors name the drafter's fields."""
    try:
        return fetch(name, revision, weights=weights, progress=progress)
    except ConfigError as error:
        field, colon, rest = str(error).partition(":")
        raise ConfigError(f"{_DRAFTER_FIELDS.get(field, field)}{colon}{rest}") from error
