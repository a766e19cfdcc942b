"""One forward pass: the unit that every rank runs alike, on the host or on a device.

A plain step is one pass of the target. A step that drafts adds passes of the drafter. Only the
leader knows why; followers run the passes that they are sent.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from disagg_worker.core.sequence import ScheduledSeq

# Gets a number of layers, and what waits until the pass has written their KV on every rank.
OnLayers: TypeAlias = Callable[[int, Callable[[], None]], None]
ALL_ROWS = slice(None)


class ForwardMode(IntEnum):
    TARGET = 0
    # The drafter's first pass in a step. A head reads the features that the target kept.
    DRAFT = 1
    # Its later ones. A head reads the features that it kept itself.
    DRAFT_AGAIN = 2
    # Only a head of three or four MTP layers has these: each layer makes one of the drafts.
    DRAFT_THIRD = 3
    DRAFT_FOURTH = 4


class ForwardOutput(Protocol):
    """A launched pass. Its output rows are each chunk's last `outputs` rows, in order.

    Call `logits`, if at all, before the next launch, and `tokens` at any time. Each waits until
    every rank has written its KV, and may raise MemoryError or DeviceError. Where passes are
    asynchronous, another thread may call `tokens` while the next pass is launched."""

    def tokens(self) -> list[int | None]:
        """For each output row, the keyed sampler's pick for the position after it. None if the
        chunk has no `sampling`, or if the row's logits are not finite."""

    def logits(self, rows: slice = ALL_ROWS) -> NDArray[np.float32]:
        """[output row, vocabulary], writable. Valid only until the next launch. A device downloads
        only those rows."""


class ModelRunner(Protocol):
    """One rank's programs or, on a leader, those of its whole group. One thread launches."""

    @property
    def asynchronous(self) -> bool:
        """Whether `launch` returns before the pass has run. Only then may a chunk of the target
        still have `carried_from`, which needs the pass before it to be the target's too."""

    def launch(
        self, mode: ForwardMode, seqs: Sequence[ScheduledSeq], on_layers: OnLayers | None = None
    ) -> ForwardOutput: ...
