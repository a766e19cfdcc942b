"""Describes the spec's drafter, and checks it against the target. It imports no torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.config import Config
from disagg_worker.models.architecture import Architecture
from disagg_worker.models.draft_model import describe_small_model
from disagg_worker.models.drafting import DraftModel
from disagg_worker.models.eagle3_config import describe_eagle3
from disagg_worker.models.mtp import describe_mtp

if TYPE_CHECKING:
    from disagg_api.spec.speculation import Speculation


def describe_drafter(
    spec: Speculation, target: Architecture, config: Config | None
) -> DraftModel | None:
    """Describes the drafter from `spec.model`'s config, or returns None if it has no weights."""
    _check_markers(spec, target.vocab_size)
    if config is None:
        return describe_mtp(target) if spec.method == "mtp" else None
    describe = describe_eagle3 if spec.method == "eagle3" else describe_small_model
    try:
        return describe(config, target)
    except ConfigError as error:
        raise ConfigError(f"engine.speculation.model: {error}") from error


def check_tokenizers(spec: Speculation, target_folder: Path, draft_folder: Path) -> None:
    """Refuses a draft model with other token ids, whose drafts would never be accepted."""
    paths = [folder / "tokenizer.json" for folder in (target_folder, draft_folder)]
    if not all(path.is_file() for path in paths):
        return
    ours, theirs = map(_ordinary_tokens, paths)
    # A chat model often adds special tokens to those of its base.
    if differing := sum(theirs.get(token, index) != index for token, index in ours.items()):
        raise ConfigError(
            f"engine.speculation.model: the tokenizer.json of {spec.model!r} numbers {differing} "
            "tokens otherwise than the model's; use a drafter that has the model's tokenizer"
        )


def _ordinary_tokens(path: Path) -> dict[str, int]:
    from tokenizers import Tokenizer  # No other part of a worker needs it.

    try:
        vocabulary: dict[str, int] = Tokenizer.from_file(str(path)).get_vocab(False)
    except Exception as error:  # The library raises no narrower kind.
        raise ConfigError(f"{path} is no tokenizer ({error}); replace it") from error
    return vocabulary


def _check_markers(spec: Speculation, vocab_size: int) -> None:
    for field, token in (
        ("beginThinkingToken", spec.relaxed.begin_thinking_token),
        ("endThinkingToken", spec.relaxed.end_thinking_token),
    ):
        if token is not None and token >= vocab_size:
            raise ConfigError(
                f"engine.speculation.relaxed.{field}: {token} is beyond the model's vocabulary of "
                f"{vocab_size}; give the id that its own tokenizer has"
            )
