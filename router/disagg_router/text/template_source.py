"""Finds the chat template: the spec's, the model's, or ours for a family that has none."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.model_files import read_json
from disagg_api.spec.router import MAX_TEMPLATE_CHARS, Router
from disagg_api.spec_file.problems import shown
from disagg_router.text.chat_template import ChatTemplate

_FIELD = "router.chatTemplate"


def load_template(folder: Path | None, settings: Router) -> ChatTemplate | None:
    """Loads the template from the spec or the model's `folder`, if any. Raises ConfigError."""
    config = optional_json(folder, "tokenizer_config")
    tokens = named_tokens(folder)
    if settings.chat_template is not None:
        return ChatTemplate(given_source(settings.chat_template), tokens, _FIELD)
    source = _model_source(folder, config) if folder else None
    if source is None and optional_json(folder, "config").get("model_type") == "deepseek_v4":
        source = Path(__file__).with_name("deepseek_v4.jinja").read_text(encoding="utf-8")
    return None if source is None else ChatTemplate(source, tokens, "model.name")


def given_source(given: str) -> str:
    """Returns the spec's template. A value with no Jinja tag is the path of its file."""
    if "{{" in given or "{%" in given:
        return given
    path = Path(os.path.expanduser(given))  # noqa: PTH111, as Path's own can raise
    if not os.path.isfile(path):  # noqa: PTH113, likewise
        raise ConfigError(
            f"{_FIELD}: {shown(given)} is neither a Jinja template nor a file on this machine; "
            "correct the path, or give the template's text"
        )
    return _read(path, _FIELD)


def optional_json(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(path) if folder and (path := folder / f"{name}.json").is_file() else {}


def named_tokens(folder: Path | None) -> dict[str, str]:
    """Entries such as `bos_token`, which hold either the text or an object around it."""
    texts = [
        (name, value.get("content") if isinstance(value, dict) else value)
        for file in ("special_tokens_map", "tokenizer_config")
        for name, value in optional_json(folder, file).items()
        if name.endswith("_token")
    ]
    return {name: text for name, text in texts if isinstance(text, str)}


def _model_source(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    """The default template, from whichever of its three homes is the newest."""
    if (path := folder / "chat_template.jinja").is_file():
        return _read(path, "model.name")
    found = tokenizer_config.get("chat_template")
    if found is None:
        found = optional_json(folder, "chat_template").get("chat_template")
    if isinstance(found, list):
        found = {e.get("name"): e.get("template") for e in found if isinstance(e, dict)}
    if isinstance(found, dict):
        found = found.get("default")
    return found if isinstance(found, str) else None


def _read(path: Path, field: str) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            source = file.read(MAX_TEMPLATE_CHARS + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"{field}: cannot read {path} as UTF-8: {error}") from None
    if len(source) > MAX_TEMPLATE_CHARS:
        raise ConfigError(f"{field}: {path} has over {MAX_TEMPLATE_CHARS} characters; shorten it")
    return source
