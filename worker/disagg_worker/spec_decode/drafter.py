"""What the host asks of any drafter, and which forward passes a neural one runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from disagg_worker.core.sequence import ForwardMode, ScheduledSeq, SeqOutput

if TYPE_CHECKING:
    from disagg_api.spec.speculation import Speculation


class Drafter(Protocol):
    def propose(
        self, seqs: Sequence[ScheduledSeq], outputs: Sequence[SeqOutput]
    ) -> list[list[int]]:
        """Returns at most `drafts_wanted` token ids for each sequence of the target's last pass."""


def with_drafts(
    drafter: Drafter, seqs: Sequence[ScheduledSeq], outputs: Sequence[SeqOutput]
) -> list[SeqOutput]:
    drafts = drafter.propose(seqs, outputs)
    return [output._replace(drafts=new) for output, new in zip(outputs, drafts, strict=True)]


def drafts_wanted(seq: ScheduledSeq, output: SeqOutput) -> int:
    goes_on = output.tokens and output.tokens[-1] not in seq.request.stop_tokens
    return seq.propose if goes_on else 0


def draft_modes(spec: Speculation, layers: int) -> list[ForwardMode]:
    """Returns the mode for each draft in turn. The last makes all further drafts too."""
    if not spec.looks_ahead:
        return [ForwardMode.DRAFT]
    count = max(2, layers) if spec.method == "mtp" else 2
    return [ForwardMode(ForwardMode.DRAFT + depth) for depth in range(count)]
