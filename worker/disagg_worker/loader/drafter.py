"""From the spec to a drafter's weights and programs. It imports no torch, for sizing's sake."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.config import Config
from disagg_worker.executor.interface import ForwardMode
from disagg_worker.layers.context import ForwardContext
from disagg_worker.models.architecture import Architecture
from disagg_worker.models.draft_model import describe_small_model
from disagg_worker.models.drafting import BuiltDrafter, DraftModel, DraftPasses
from disagg_worker.models.eagle3_config import describe_eagle3
from disagg_worker.models.model import Model
from disagg_worker.models.mtp import describe_mtp
from disagg_worker.ops.interface import Kernels

if TYPE_CHECKING:
    from torch import Tensor

    from disagg_api.spec.speculation import Speculation

# Its second argument is `after_kv` of `Model.forward`.
ProgramForward: TypeAlias = "Callable[[ForwardContext, Callable[[int], None]], Tensor]"


def describe_drafter(
    spec: Speculation, target: Architecture, config: Config | None
) -> DraftModel | None:
    """`config` is that of `spec.model`. None for a drafter without weights."""
    _check_markers(spec, target.vocab_size)
    if config is None:
        return describe_mtp(target) if spec.method == "mtp" else None
    describe = describe_eagle3 if spec.method == "eagle3" else describe_small_model
    try:
        return describe(config, target)
    except ConfigError as error:
        raise ConfigError(f"engine.speculation.model: {error}") from error


def programs_of(
    model: Model, drafter: BuiltDrafter | None, kernels: Kernels, max_rows: int
) -> dict[ForwardMode, ProgramForward]:
    """Past the first stage there is only the target's."""
    keep, passes = drafter(kernels, max_rows) if drafter else DraftPasses()
    programs: dict[ForwardMode, ProgramForward] = {
        ForwardMode.TARGET: partial(model.forward, keep=keep)
    }
    for number, forward in enumerate(passes, ForwardMode.DRAFT):
        programs[ForwardMode(number)] = partial(_unreported, forward)
    return programs


def check_tokenizers(spec: Speculation, target_folder: Path, draft_folder: Path) -> None:
    """A drafter with other ids would do no harm, and never be right. Heads bring no tokenizer."""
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


def _unreported(
    forward: Callable[[ForwardContext], Tensor],
    ctx: ForwardContext,
    after_kv: Callable[[int], None],
) -> Tensor:
    """A drafter's layers come last, so they are handed off when the step is over."""
    return forward(ctx)
