"""Where a model's files come from: what the hub, an object store and a peer have in common."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol, TypeAlias

from disagg_api.model_files.folder import CONFIG, GPTQ_CONFIG, QUANTIZATION_CONFIG

Progress: TypeAlias = Callable[[str], None]
# Called with a file's bytes so far, and its size.
OnBytes: TypeAlias = Callable[[int, int], None]

COMMIT = re.compile(r"[0-9a-f]{40}")
TEMPLATES = "additional_chat_templates"
MAX_FILES = 10_000

_FILE_NAME = re.compile(rf"({TEMPLATES}/)?[^/\\\x00-\x1f.][^/\\\x00-\x1f]{{0,254}}")
_CONFIG_FILES = (
    CONFIG,
    "generation_config.json",
    QUANTIZATION_CONFIG,
    GPTQ_CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tiktoken.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    f"{TEMPLATES}/*.jinja",
)


def is_config_file(name: str) -> bool:
    """Whether it is a config or a part of the tokenizer, which routers need too."""
    return any(fnmatchcase(name, pattern) for pattern in _CONFIG_FILES)


class File(NamedTuple):
    # 0 if the origin does not say, as some mirrors of the hub do not.
    size_bytes: int = 0
    # Changes with the content: the hub's digest, or an object's ETag. It may be empty.
    etag: str = ""


@dataclass(frozen=True, slots=True)
class Listing:
    """One version of a model. Its commit and names are safe to use in a path."""

    commit: str
    files: Mapping[str, File]

    @classmethod
    def of(cls, commit: str, files: Mapping[str, File]) -> "Listing":
        """Leaves out the files that lie elsewhere than a model's do. Raises ValueError."""
        if not COMMIT.fullmatch(commit):
            raise ValueError(f"{commit[:80]!r} is not a commit")
        kept = {name: file for name, file in files.items() if _FILE_NAME.fullmatch(name)}
        if len(kept) > MAX_FILES:
            raise ValueError(f"it lists {len(kept)} files, and the limit is {MAX_FILES}")
        return cls(commit, kept)


class UnavailableError(Exception):
    """A source has failed in a way that may pass."""

    def __init__(self, cause: str, *, retry_after_s: float = 0, busy: bool = False) -> None:
        super().__init__(cause)
        self.retry_after_s = retry_after_s
        # It is at work for others, so waiting for it has no time limit.
        self.busy = busy


class Source(Protocol):
    """Both calls raise UnavailableError, or ConfigError if asking again cannot help."""

    def listing(self, commit: str) -> Listing:
        """Lists that commit or, given "", the one that the spec's revision stands for."""

    def download(self, listing: Listing, name: str, on_bytes: OnBytes) -> None:
        """Puts a file in the cache, whole or not at all."""
