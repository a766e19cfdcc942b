"""What drafters with weights share: EAGLE3 and MTP heads, and draft models.

A drafter lies in the first stage, its caches are numbered after the target's, and its logits have
the target's vocabulary, so that the same sampler and the same Gumbel noise serve both.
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

# The logit of a token that a drafter lacks. Finite, since other logits count as a failure.
ABSENT_LOGIT = -1e30

# Maps hidden states to the next draft's hidden states and to logits.
HeadStep: TypeAlias = "Callable[[ForwardContext, Tensor], tuple[Tensor, Tensor]]"


class DraftForwards(NamedTuple):
    # The hidden states that the target must keep for them.
    keep: KeptStates | None = None
    # A forward function per draft position. The last makes all further drafts too.
    forwards: Sequence[Callable[[ForwardContext], Tensor]] = ()


# Takes the most tokens in a step. Called only if the weights were really read.
BuiltDrafter: TypeAlias = Callable[["Ops", int], DraftForwards]


class DraftModel(Protocol):
    @property
    def token_width(self) -> int:
        """Estimated activation elements per token, kept hidden states included."""

    def caches(self, max_positions: int) -> tuple[CacheSpec, ...]: ...

    def build(self, b: Builder, model: Model) -> BuiltDrafter:
        """Builds the drafter, on every rank, from its own checkpoint and the built target."""


@dataclass(frozen=True, slots=True)
class HeadStates:
    """The hidden states that a draft head reads: the target's first, and then its own."""

    # See `KeptStates.layers`.
    aux_layers: tuple[int, ...]
    target_width: int
    own_width: int

    def forwards(self, steps: Sequence[HeadStep], ops: Ops, max_tokens: int) -> DraftForwards:
        """Allocates the buffers and chains `steps` through them. Later stages have no steps."""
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
