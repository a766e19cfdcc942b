"""Downloads a model from the Hugging Face hub, or finds it in the hub's cache if that is down.

The hub client locks each file while it downloads, so processes may fetch one model at once.
"""

import io
import logging
import os
import re
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from tqdm import tqdm

from disagg_api.errors import ConfigError
from disagg_api.model_files.folder import (
    CONFIG,
    QUANTIZATION_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    weight_files,
)
from disagg_api.sizes import format_bytes

logger = logging.getLogger(__name__)

HUB_TIMEOUT_S = 10
# After the hub has failed, a complete cached copy is used for this long without asking again.
HUB_REST_S = 60

_SMALL_FILES = (
    "generation_config.json",
    QUANTIZATION_CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tiktoken.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TOKEN_FIX = "set HF_TOKEN to a token that may read it"

Progress = Callable[[str], None]

# By model and revision.
_hub_rests_until: dict[tuple[str, str | None], float] = {}


def follows_branch(name: str, revision: str | None) -> bool:
    """Whether a later start may find another commit under this name."""
    is_folder = name.startswith(("/", ".", "~")) or os.path.isdir(name)  # noqa: PTH112
    return not is_folder and not _COMMIT.fullmatch(revision or "")


def commit_of(folder: Path) -> str:
    """Returns a hub snapshot's commit, or "" for any other folder."""
    return (
        folder.name if folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name) else ""
    )


def hub_folder(name: str, revision: str | None, weights: bool, progress: Progress | None) -> Path:
    resting = time.monotonic() < _hub_rests_until.get((name, revision), 0)
    if resting and (folder := _cached_folder(name, revision, weights)):
        return folder
    _hub_rests_until.pop((name, revision), None)
    try:
        return _download(name, revision, weights, progress)
    except ConfigError:
        raise
    # The client passes on the errors of its HTTP and storage libraries, which share no base.
    except Exception as error:
        if refusal := _refusal(name, revision, error):
            raise ConfigError(refusal) from error
        cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        folder = _cached_folder(name, revision, weights)
        if folder is None:
            raise ConfigError(
                f"model.name: cannot download {name!r} from {hub.constants.ENDPOINT} ({cause}), "
                f"and it is not in {hub.constants.HF_HUB_CACHE}; check the network and that "
                "folder's space and permissions, or name a folder that has the model"
            ) from error
        logger.warning("Using the cached copy of %r, without the hub (%s)", name, cause)
        _hub_rests_until[name, revision] = time.monotonic() + HUB_REST_S
        return folder


def _refusal(name: str, revision: str | None, error: Exception) -> str | None:
    """Returns a message if the hub refused, or None if it did not answer."""
    if isinstance(error, errors.HFValidationError):
        return f"model.name: {name!r} is neither a folder nor a hub id, such as owner/model"
    if isinstance(error, errors.GatedRepoError):
        return f"model.name: {name!r} is gated; accept its terms on the hub, and {_TOKEN_FIX}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"model.revision: {name!r} has no branch, tag or commit {revision!r}; check it"
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return (
            f"model.name: {name!r} was not found, as a folder or on the hub (HTTP "
            f"{error.response.status_code}); check the spelling or, if it is private, {_TOKEN_FIX}"
        )
    return None


def _cached_folder(name: str, revision: str | None, weights: bool) -> Path | None:
    config = hub.try_to_load_from_cache(name, CONFIG, revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    complete = not weights or all(path.is_file() for path in weight_files(folder))
    return folder if complete else None


def _download(name: str, revision: str | None, weights: bool, progress: Progress | None) -> Path:
    info = hub.model_info(name, revision=revision, timeout=HUB_TIMEOUT_S)
    files = [sibling.rfilename for sibling in info.siblings or ()]
    if CONFIG not in files:
        raise ConfigError(f"model.name: {name!r} has no {CONFIG}; name a transformers model")
    if weights and WEIGHTS not in files and WEIGHTS_INDEX not in files:
        raise ConfigError(
            f"model.name: {name!r} has no {WEIGHTS} or {WEIGHTS_INDEX}; name a model or a "
            "revision with safetensors weights, since no other format is read"
        )

    def get(file: str, at: str | None = info.sha) -> Path:
        # Other files arrive too quickly for a progress line.
        told = progress if file.endswith(".safetensors") else None
        lines: Any = partial(_ProgressLines, file, told)
        return Path(hub.hf_hub_download(name, file, revision=at, tqdm_class=lines))

    for file in files:
        if any(fnmatchcase(file, pattern) for pattern in _SMALL_FILES):
            get(file)
    # The config comes last, so a cached folder that has it has the whole tokenizer too.
    folder = get(CONFIG).parent
    if weights:
        get(WEIGHTS if WEIGHTS in files else WEIGHTS_INDEX)
        shards = [path.name for path in weight_files(folder)]
        if missing := sorted(set(shards) - set(files)):
            raise ConfigError(f"model.name: {name!r} lacks {missing[0]}; try another revision")
        for shard in shards:
            get(shard)
    # Asking by branch or tag makes the cache remember its commit, for starts without the hub.
    get(CONFIG, revision)
    return folder


class _ProgressLines(tqdm):  # type: ignore[type-arg]
    """Turns the hub client's progress bar into a line of text, at most once a second."""

    monitor_interval = 0

    def __init__(self, file: str, progress: Progress | None, **bar: Any) -> None:
        self._file, self._progress = file, progress
        total, initial = bar.get("total"), bar.get("initial", 0)
        super().__init__(
            total=total, initial=initial, file=io.StringIO(), mininterval=1, miniters=1
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self._progress is not None and self.total:
            done, total = format_bytes(self.n), format_bytes(self.total)
            self._progress(f"downloading {self._file}: {done} of {total}")
