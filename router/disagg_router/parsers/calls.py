"""A tool call, or a streamed fragment of one."""

from typing import Literal, NamedTuple


class CallDelta(NamedTuple):
    """A call's fragments come in order, and the last is `complete` or `broken`.

    A fragment cannot be taken back, so the arguments' closing brace is withheld until the whole
    call has been read. One that is cut off or malformed ends as `broken`, and what the model wrote
    of it follows as text. An unstreamed reply has only that text.
    """

    # Counts the choice's calls from 0.
    position: int
    # Both are set on a call's first fragment, and empty on the others.
    id: str
    name: str
    # A piece of the text of a JSON object. A `broken` fragment's piece spoils that text for clients
    # that repair partial JSON and run it. A dialect whose clients would raise on it may drop it.
    arguments: str
    state: Literal["open", "complete", "broken"]
