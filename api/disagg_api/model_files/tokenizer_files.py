"""The files that decide a model's tokens, kept as they were when its weights were loaded."""

import hashlib
import io
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from disagg_api.errors import ConfigError
from disagg_api.model_files.folder import CONFIG, MAX_JSON_BYTES

_VOCABULARIES = ("tokenizer.json", "tiktoken.model")
_NAMES = (
    *_VOCABULARIES,
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


def tokenizer_digest(folder: Path) -> str:
    """Hashes the tokenizer's files. Returns "" if there are none."""
    if not any((folder / name).is_file() for name in _VOCABULARIES):
        return ""
    whole = hashlib.sha256()
    for path in _files_in(folder):
        with _reading(path), path.open("rb") as file:
            whole.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:32]


def pack(folder: Path) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in _files_in(folder):
            with _reading(path):
                # With no timestamp, since zip cannot hold every file's date.
                archive.writestr(path.name, path.read_bytes())
    return packed.getvalue()


@contextmanager
def unpacked(packed: bytes) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="disagg-tokenizer-") as folder:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            for member in archive.infolist():
                if member.filename in _NAMES and member.file_size <= MAX_JSON_BYTES:
                    archive.extract(member, folder)
        yield Path(folder)


def _files_in(folder: Path) -> list[Path]:
    return [path for name in _NAMES if (path := folder / name).is_file()]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"model.name: cannot read {path}: {error.strerror}") from error
