"""What the host's sampler and drafters keep for each request."""

from collections.abc import Callable
from typing import TypeVar, cast

from disagg_worker.core.sequence import ScheduledSeq

State = TypeVar("State")


def state_of(
    seq: ScheduledSeq, kind: type[State], make: Callable[[], State] | None = None
) -> State:
    """Returns the request's state of that type, which is made when it is first wanted.

    State that goes beyond `seq.settled`, or that a carried sequence has advanced, must be ready to
    go back: drafts may be rejected, and a step is dropped if the one before it has failed."""
    states = seq.request.state
    if kind not in states:
        states[kind] = (make or kind)()
    return cast(State, states[kind])
