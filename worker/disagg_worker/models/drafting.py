"""A drafter that has weights: a head on the target's features, or a small model of its own.

It lies in the first stage, its caches are numbered after the target's, and its logits have the
target's vocabulary, so that the same sampler and the same noise serve both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.layers.builder import Builder
from disagg_worker.layers.context import ForwardContext
from disagg_worker.models.model import KeptStates, Model

if TYPE_CHECKING:
    from torch import Tensor

    from disagg_worker.ops.table import Ops

# For a token that a drafter lacks. It is finite, since logits that are not mean a broken pass.
ABSENT_LOGIT = -1e30

# From features to the next draft's features, both of all rows, and the output rows' logits.
HeadStep: TypeAlias = "Callable[[ForwardContext, Tensor], tuple[Tensor, Tensor]]"


class DraftForwards(NamedTuple):
    # What the target's pass must leave for them.
    keep: KeptStates | None = None
    # For each draft in turn, a pass that gives logits. The last makes all further drafts too.
    forwards: Sequence[Callable[[ForwardContext], Tensor]] = ()


# Takes the most rows in a pass. Only a drafter whose weights were really read is called.
BuiltDrafter: TypeAlias = Callable[["Ops", int], DraftForwards]


class DraftModel(Protocol):
    @property
    def token_width(self) -> int:
        """About how many values each row takes in its passes, kept features included."""

    def caches(self, max_positions: int) -> tuple[CacheSpec, ...]: ...

    def build(self, b: Builder, model: Model) -> BuiltDrafter:
        """On every rank, with a builder over the drafter's checkpoint and the built target."""


@dataclass(frozen=True, slots=True)
class HeadStates:
    """What flows into a head: from the target into its first step, and from step to step."""

    # See `KeptStates.layers`.
    aux_layers: tuple[int, ...]
    target_width: int
    own_width: int

    def forwards(self, steps: Sequence[HeadStep], ops: Ops, max_tokens: int) -> DraftForwards:
        """There are no steps past the first stage."""
        if not steps:
            return DraftForwards(KeptStates(None, self.aux_layers))
        target = ops.hidden_states(max_tokens, self.target_width)
        own = ops.hidden_states(max_tokens, self.own_width)
        forwards = [partial(_run, step, own if i else target, own) for i, step in enumerate(steps)]
        return DraftForwards(KeptStates(target, self.aux_layers), forwards)


def _run(step: HeadStep, source: Tensor, kept: Tensor, ctx: ForwardContext) -> Tensor:
    hidden, logits = step(ctx, ctx.ops.load_hidden(source, ctx.batch))
    ctx.ops.store_hidden(hidden, kept)
    return logits
