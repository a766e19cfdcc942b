"""What the step asks of any drafter."""

from collections.abc import Sequence
from typing import Protocol

from disagg_worker.core.sequence import ScheduledSeq, SeqOutput
from disagg_worker.sampling.history import is_stop


class Drafter(Protocol):
    def propose(
        self, seqs: Sequence[ScheduledSeq], seq_outputs: Sequence[SeqOutput]
    ) -> list[list[int]]:
        """For each chunk, at most `drafts_wanted` ids of the target's vocabulary. It is called
        right after the target's pass over these chunks."""


def drafts_wanted(seq: ScheduledSeq, output: SeqOutput) -> int:
    goes_on = output.tokens and not is_stop(seq, output.tokens[-1])
    return seq.propose if goes_on else 0
