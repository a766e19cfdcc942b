"""The files in a model's folder."""

import json
import os
from pathlib import Path
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.sizes import format_bytes

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
QUANTIZATION_CONFIG = "hf_quant_config.json"
# AutoGPTQ's, which names no method.
GPTQ_CONFIG = "quantize_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_JSON_BYTES = 128 << 20


def read_json(path: Path) -> dict[str, Any]:
    """Reads an object in UTF-8, -16 or -32, with or without a byte order mark."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ConfigError(f"{path} is over {format_bytes(MAX_JSON_BYTES)}, the limit for JSON")
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}; fix or replace it") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object; fix or replace it")
    return value


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that make up the model. As in transformers, one whole file wins."""
    index = folder / WEIGHTS_INDEX
    if (folder / WEIGHTS).exists() or not index.exists():
        return [folder / WEIGHTS]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ConfigError(f"{index}: weight_map must give each tensor's file; replace the index")
    for shard in shards.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise ConfigError(f"{index}: weight_map names {shard!r}, which is not a file beside it")
    return [folder / shard for shard in sorted(set(shards.values()))]


def local_folder(name: str, revision: str | None, config: str = CONFIG) -> Path | None:
    """Returns the model's folder, or None if `name` can only be a hub id or a URL."""
    folder = Path.home() / name[2:] if name.startswith("~/") else Path(name)
    if folder.is_dir():
        if revision is not None:
            raise ConfigError(f"model.revision: {name!r} is a folder, which has none; remove it")
        return folder.resolve()
    if folder.exists():
        raise ConfigError(f"model.name: {name!r} is a file; name the folder that has {config}")
    if name.startswith(("/", ".", "~")):
        raise ConfigError(f"model.name: the folder {name!r} does not exist; check the path")
    return None


def require_weights(folder: Path) -> None:
    for path in weight_files(folder):
        if not path.is_file():
            # AutoGPTQ's own name, which has the bits and the group size in it.
            if path.name == WEIGHTS and (other := next(folder.glob("gptq_*.safetensors"), None)):
                raise ConfigError(f"model.name: {folder} has {other.name}; rename it to {WEIGHTS}")
            raise ConfigError(
                f"model.name: {folder} has no {path.name}; download it, or convert the weights "
                "if they are in another format, since only safetensors files are read"
            )


def is_folder(name: str) -> bool:
    """Whether the name is a path, be there anything or not. It never raises."""
    return name.startswith(("/", ".", "~")) or os.path.isdir(name)  # noqa: PTH112
