"""Loads a tokenizer, with the amendments that transformers takes from tokenizer_config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from disagg_api.errors import ConfigError
from disagg_api.model_files import read_json
from disagg_api.tokens.kimi import RANKS_FILE, TOKENIZER_CLASS, load_kimi_tokenizer

_SPACE = "\u2581"
_OLD_SENTENCEPIECE_NORMALIZER = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": _SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    ],
}


def load_backend(folder: Path, config: Mapping[str, Any]) -> Tokenizer:
    path, added_tokens = folder / "tokenizer.json", config.get("added_tokens_decoder") or {}
    is_kimi = not path.is_file() and config.get("tokenizer_class") == TOKENIZER_CLASS
    if is_kimi:
        path = folder / RANKS_FILE
    if not path.is_file():
        raise ConfigError(
            f"model.name: {folder} has no {path.name}. Write a tokenizer.json with transformers: "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    try:
        if is_kimi:
            return load_kimi_tokenizer(path, added_tokens)
        backend = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        _add_missing_tokens(backend, added_tokens)
    except ConfigError:
        raise
    except Exception as error:  # The library raises no narrower type.
        raise ConfigError(f"model.name: cannot load the tokenizer, {path}: {error}") from None
    # Some files keep these settings from training, and they would change prompts in silence.
    backend.no_truncation()
    backend.no_padding()
    is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llama and read_json(path).get("normalizer") == _OLD_SENTENCEPIECE_NORMALIZER:
        _modernize_spaces(backend, config)
    return backend


def _add_missing_tokens(backend: Tokenizer, listed: Mapping[str, Mapping[str, Any]]) -> None:
    present = backend.get_added_tokens_decoder()
    for token_id in sorted(listed, key=int):
        if int(token_id) not in present:
            backend.add_tokens([AddedToken(**listed[token_id])])


def _modernize_spaces(backend: Tokenizer, config: Mapping[str, Any]) -> None:
    """Fixes Llama 2-era files, which add a space after every special token (`legacy` mode)."""
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
